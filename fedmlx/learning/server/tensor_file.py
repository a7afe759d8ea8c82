"""Reading an update a stretch at a time. `safetensors` maps whole files, which then count as memory in use."""

import io
import math
import os
from pathlib import Path

import msgspec
import numpy as np
from safetensors import SafetensorError, deserialize, safe_open

from fedmlx.layout import Shape

_DTYPES = {f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "fiu" for size in (1, 2, 4, 8)}  # as "F32": "<f4"


class Unreadable(Exception):
    """What was given is not in safetensors form."""


class _Entry(msgspec.Struct):
    dtype: str = ""
    shape: Shape = ()
    data_offsets: tuple[int, int] = (0, 0)


class TensorFile:
    """A well-formed safetensors file, on disk or in memory. It is not kept open, so a round can read thousands."""

    def __init__(self, source: Path | bytes) -> None:
        self._source = source if isinstance(source, bytes) else os.fspath(source)
        with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
            header = file.read(int.from_bytes(file.read(8), "little"))
        entries = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        entries.pop("__metadata__", None)
        self._entries = {name: msgspec.json.decode(raw, type=_Entry) for name, raw in entries.items()}
        self._data = 8 + len(header)
        self.shapes = {name: entry.shape for name, entry in self._entries.items()}
        self.dtypes = {name: entry.dtype for name, entry in self._entries.items()}

    @classmethod
    def checked(cls, source: Path | bytes) -> "TensorFile":
        """For content that nobody has looked at yet."""
        try:
            deserialize(source) if isinstance(source, bytes) else safe_open(source, "numpy")
            return cls(source)
        except (SafetensorError, ValueError, msgspec.DecodeError) as error:
            raise Unreadable(error) from None

    def whole(self, name: str) -> np.ndarray:
        return self.read(name, 0, math.prod(self.shapes[name])).reshape(self.shapes[name])

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        """A copy of those of a tensor's numbers, in C order, that lie from `start` to `stop`."""
        entry = self._entries[name]
        values = np.empty(min(stop, math.prod(entry.shape)) - start, _DTYPES[entry.dtype])
        offset = self._data + entry.data_offsets[0] + start * values.itemsize
        if isinstance(self._source, bytes):
            values[:] = np.frombuffer(self._source, values.dtype, values.size, offset)
            return values
        descriptor = os.open(self._source, os.O_RDONLY)
        try:
            found = os.preadv(descriptor, [values.data], offset)
        finally:
            os.close(descriptor)
        if found != values.nbytes:
            raise ValueError(f"{self._source} is cut short")
        return values
