"""The folders that `fedmlx init` writes: each template's files, and sample data made on the spot."""

import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fedmlx import files
from fedmlx.errors import FedmlxError, listing, suggest
from fedmlx.templates import patients, sentences, uci_digits

_HALVES = {"a": range(5), "b": range(5, 10)}

# What fills each template's `data` folder.
SAMPLES: dict[str, Callable[[Path], None]] = {
    "digits": partial(uci_digits.write, clients=_HALVES),
    "table": patients.write,
    "cnn": partial(uci_digits.write, clients=_HALVES, shape=(8, 8, 1)),
    "moe": sentences.write,
}


def write(template: str, folder: Path, broker: str = "") -> None:
    """Write a federation's folder, with `broker` at the end of its configuration. No file is overwritten."""
    if template not in SAMPLES:
        raise FedmlxError(f"there is no template {template!r}; {suggest(template, SAMPLES)}")
    with files.writing(folder), tempfile.TemporaryDirectory() as scratch:
        staged = Path(scratch)
        for path in Path(__file__).with_name(template).iterdir():
            if path.is_file():
                shutil.copyfile(path, staged / path.name)
        with (staged / "fedmlx.toml").open("a", encoding="utf-8") as config:
            config.write(broker)
        (staged / "data").mkdir()
        SAMPLES[template](staged / "data")
        names = sorted(path.relative_to(staged) for path in staged.rglob("*") if path.is_file())
        if taken := [str(name) for name in names if (folder / name).exists()]:
            raise FedmlxError(f"{folder} already has {listing(taken)}; choose a new folder")
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(staged / name, folder / name)
