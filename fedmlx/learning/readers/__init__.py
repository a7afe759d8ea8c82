"""The default loader: a client's file or folder as a tuple of arrays."""

from pathlib import Path

import numpy as np

from fedmlx.task import Schema


def read(path: Path, schema: Schema) -> tuple[np.ndarray, ...]:
    with np.load(path) as arrays:
        return arrays["x"], arrays["y"]
