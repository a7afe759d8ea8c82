"""Reading an update a stretch at a time. `safetensors` maps whole files, which then count as memory in use."""

import math
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import TypeAlias

import msgspec
import numpy as np
from safetensors import SafetensorError, deserialize, safe_open

from fedmlx.files import Buffer
from fedmlx.layout import Shape

Source: TypeAlias = Path | Buffer  # a file, or its content

_DTYPES = {f"{dtype.kind.upper()}{8 * dtype.itemsize}": dtype for dtype in map(np.dtype, "efdbhiqBHIQ")}  # as "F32"
_LONGEST_HEADER = 10**8  # that the format allows
_LONGEST_KEPT = 2**22  # some 40,000 tensors


class Unreadable(Exception):
    """What was given is not in safetensors form."""


class Entry(msgspec.Struct):
    dtype: str = ""
    shape: Shape = ()
    data_offsets: tuple[int, int] = (0, 0)


class Header:
    """Where a file's tensors lie. The files that begin with the same bytes share one, and what is known of it."""

    def __init__(self, text: bytes) -> None:
        raw = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        raw.pop("__metadata__", None)
        entries = {name: msgspec.json.decode(entry, type=Entry) for name, entry in raw.items()}
        self.shapes = {name: entry.shape for name, entry in entries.items()}
        self.dtypes = {name: entry.dtype for name, entry in entries.items()}
        self.spans = {name: slice(*(8 + len(text) + at for at in e.data_offsets)) for name, e in entries.items()}
        self.sound_size: int | None = None  # of a file with this header that `safetensors` has found well formed
        self._runs: dict[tuple[tuple[str, ...], str], list[slice]] = {}

    def runs(self, names: tuple[str, ...], suffix: str) -> list[slice]:
        """The bytes of these tensors, in one piece if each follows the last."""
        if (names, suffix) not in self._runs:
            spans = [self.spans[name + suffix] for name in names]
            adjoining = all(a.stop == b.start for a, b in pairwise(spans))
            self._runs[names, suffix] = [slice(spans[0].start, spans[-1].stop)] if adjoining else spans
        return self._runs[names, suffix]


_known_header = lru_cache(maxsize=4)(Header)


class TensorFile:
    """A well-formed safetensors file, on disk or in memory. Each read opens it, so a round can read thousands."""

    def __init__(self, source: Source) -> None:
        self._source = source if isinstance(source, Path) else np.frombuffer(source, np.uint8)
        self._size = self._source.stat().st_size if isinstance(self._source, Path) else self._source.size
        self._descriptor: int | None = None
        length = int.from_bytes(self._numbers(0, 8, _DTYPES["U8"]).tobytes(), "little")
        if length > min(self._size, _LONGEST_HEADER):
            raise ValueError("its header is too long")
        text = self._numbers(8, length, _DTYPES["U8"]).tobytes()
        self.header = _known_header(text) if length <= _LONGEST_KEPT else Header(text)
        self.shapes, self.dtypes = self.header.shapes, self.header.dtypes

    @classmethod
    def checked(cls, source: Source) -> "TensorFile":
        """For content that nobody has looked at yet. Whether it is well formed depends only on its header and size."""
        try:
            file = cls(source)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            _verify(source)  # whose words are better
            raise Unreadable(error) from None
        if file.header.sound_size != file._size:
            _verify(source)
            file.header.sound_size = file._size
        return file

    @contextmanager
    def kept_open(self) -> Iterator[None]:
        """For many reads, by any threads."""
        self._descriptor = os.open(self._source, os.O_RDONLY) if isinstance(self._source, Path) else None
        try:
            yield
        finally:
            descriptor, self._descriptor = self._descriptor, None
            if descriptor is not None:
                os.close(descriptor)

    def whole(self, name: str) -> np.ndarray:
        """A copy of a tensor."""
        return self.read(name, 0, math.prod(self.shapes[name])).reshape(self.shapes[name]).copy()

    def read(self, name: str, start: int, stop: int, out: np.ndarray | None = None) -> np.ndarray:
        """Those of a tensor's numbers, in C order, that lie from `start` to `stop`.

        They are put in `out`, which has their size and dtype. Without one, they may be a view that must not be changed.
        """
        span, dtype = self.header.spans[name], _DTYPES[self.dtypes[name]]
        count = min(stop, (span.stop - span.start) // dtype.itemsize) - start
        return self._numbers(span.start + start * dtype.itemsize, count, dtype, out)

    def joined(self, names: tuple[str, ...], suffix: str = "", out: np.ndarray | None = None) -> np.ndarray:
        """Likewise all the numbers of several small tensors of one dtype, end to end. `suffix` ends each name."""
        runs, dtype = self.header.runs(names, suffix), _DTYPES[self.dtypes[names[0] + suffix]]
        if len(runs) == 1:
            return self._numbers(runs[0].start, (runs[0].stop - runs[0].start) // dtype.itemsize, dtype, out)
        if isinstance(self._source, Path):  # mapped for a moment, which spares a system call for each
            with self._source.open("rb", 0) as file, mmap.mmap(file.fileno(), self._size, prot=mmap.PROT_READ) as data:
                content = b"".join(map(data.__getitem__, runs))
        else:
            content = b"".join(map(self._source.data.__getitem__, runs))
        return _put(np.frombuffer(content, dtype), out)

    def _numbers(self, offset: int, count: int, dtype: np.dtype, out: np.ndarray | None = None) -> np.ndarray:
        if not isinstance(self._source, Path):
            return _put(np.frombuffer(self._source, dtype, count, offset), out)
        values = np.empty(count, dtype) if out is None else out
        descriptor = os.open(self._source, os.O_RDONLY) if self._descriptor is None else self._descriptor
        try:
            found = os.preadv(descriptor, [values.data], offset)
        finally:
            if self._descriptor is None:
                os.close(descriptor)
        if found != count * dtype.itemsize:
            raise ValueError(f"{self._source} is cut short")
        return values


def _put(values: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    if out is None:
        return values
    out[:] = values
    return out


def _verify(source: Source) -> None:
    try:
        safe_open(source, "numpy") if isinstance(source, Path) else deserialize(bytes(source))
    except (SafetensorError, ValueError) as error:
        raise Unreadable(error) from None
