"""Made-up patients of three unlike clinics."""

from pathlib import Path

import numpy as np

NOTE = "These patients are made up: fedmlx drew them at random, with a fixed seed. They say nothing about medicine.\n"

_FEATURES = "age,blood_pressure,glucose,platelets,smoker"
# Each clinic's number of patients, their mean age and glucose, and the share of them who smoke.
_CLINICS = {"campus": (300, 30, 4.9, 0.1), "city": (600, 50, 5.6, 0.4), "coast": (200, 70, 6.6, 0.2)}


def _draw(rng: np.random.Generator, count: int, mean_age: float, mean_glucose: float, smokers: float) -> np.ndarray:
    age = rng.normal(mean_age, 9, count).clip(18, 99)
    pressure = rng.normal(100 + age / 2, 14)
    glucose = rng.normal(mean_glucose, 0.8, count)
    platelets = rng.normal(260_000, 50_000, count)  # on a scale that ruins training without standardisation
    smoker = rng.random(count) < smokers
    risk = (age - 50) / 20 + (pressure - 125) / 12 + (glucose - 5.6) + (platelets - 260_000) / 40_000 + 1.5 * smoker
    return np.column_stack([age, pressure, glucose, platelets, smoker, rng.logistic(1.5, size=count) < risk])


def _save(path: Path, rows: np.ndarray, header: str) -> None:
    formats = ["%.0f", "%.0f", "%.1f", "%.0f", "%d", "%d"][: rows.shape[1]]
    np.savetxt(path, rows, formats, delimiter=",", header=header, comments="")


def write(folder: Path) -> None:
    """Write a file for each clinic, test.csv with patients of all three, and new.csv, which has no labels."""
    rng = np.random.default_rng(0)
    tables = {name: _draw(rng, *clinic) for name, clinic in _CLINICS.items()}
    tables["test"] = np.concatenate([_draw(rng, 150, *clinic[1:]) for clinic in _CLINICS.values()])
    for name, rows in tables.items():
        _save(folder / f"{name}.csv", rows, f"{_FEATURES},readmitted")
    new = np.concatenate([_draw(rng, 2, *clinic[1:]) for clinic in _CLINICS.values()])
    _save(folder / "new.csv", new[:, :-1], _FEATURES)
    (folder / "README").write_text(NOTE)
