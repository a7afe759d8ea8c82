"""Reading a spooled update a stretch at a time. `safetensors` maps whole files, which then count as memory in use."""

import math
import os
from pathlib import Path

import msgspec
import numpy as np

from fedmlx.layout import Shape

_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "I8": "i1", "U32": "<u4"}


class _Entry(msgspec.Struct):
    dtype: str = ""
    shape: Shape = ()
    data_offsets: tuple[int, int] = (0, 0)


class TensorFile:
    """A file that `safetensors` has found well formed. It is not kept open, so a round can read thousands."""

    def __init__(self, path: Path) -> None:
        self._path = os.fspath(path)
        with path.open("rb") as file:
            header = file.read(int.from_bytes(file.read(8), "little"))
        entries = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        entries.pop("__metadata__", None)
        self._entries = {name: msgspec.json.decode(raw, type=_Entry) for name, raw in entries.items()}
        self._data = 8 + len(header)
        self.shapes = {name: entry.shape for name, entry in self._entries.items()}
        self.dtypes = {name: entry.dtype for name, entry in self._entries.items()}

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        """Those of a tensor's numbers, in C order, that lie from `start` to `stop`."""
        entry = self._entries[name]
        values = np.empty(min(stop, math.prod(entry.shape)) - start, _DTYPES[entry.dtype])
        descriptor = os.open(self._path, os.O_RDONLY)
        try:
            found = os.preadv(descriptor, [values.data], self._data + entry.data_offsets[0] + start * values.itemsize)
        finally:
            os.close(descriptor)
        if found != values.nbytes:
            raise ValueError(f"{self._path} is cut short")
        return values
