"""The 1,797 handwritten digits that fedmlx bundles."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

CREDIT = """\
These files hold "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998), from the UCI Machine
Learning Repository, under CC BY 4.0: https://archive.ics.uci.edu/dataset/80
They are its 1,797 test images as scikit-learn carries them, with pixels scaled to 0..1, and dealt out by digit.
"""


def write(folder: Path, clients: Mapping[str, Sequence[int]], shape: tuple[int, ...] = (64,)) -> None:
    """Write a fifth of the images as test.npz, and the rest as a file for each client with just its digits."""
    table = np.loadtxt(Path(__file__).with_name("digits.csv.gz"), delimiter=",", dtype=np.float32)
    x, y = (table[:, :-1] / 16).reshape(-1, *shape), table[:, -1].astype(np.int32)
    held_out = np.random.default_rng(0).permutation(len(y)) < len(y) // 5
    parts = {"test": held_out} | {name: ~held_out & np.isin(y, digits) for name, digits in clients.items()}
    for name, rows in parts.items():
        np.savez_compressed(folder / f"{name}.npz", x=x[rows], y=y[rows])
    (folder / "CREDIT.txt").write_text(CREDIT)
