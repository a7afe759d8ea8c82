"""Arrays saved as .npz or .safetensors."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.lib.npyio import NpzFile

from fedmlx.data.readers.name_matching import class_indices, locate, normalized, quoted
from fedmlx.data.schema_fields import SchemaFields
from fedmlx.errors import FedmlxError
from fedmlx.text import printable


def read(path: Path, schema: SchemaFields) -> tuple[np.ndarray, ...]:
    x, *labels = _load(path, "y", optional=True)
    return _numbers(path, "x", x), *(_labels(path, y, schema.classes) for y in labels)


def column(path: Path, schema: SchemaFields, name: str) -> list[str]:
    return _texts(path, name, _load(path, name)[1])


def _load(path: Path, other: str, optional: bool = False) -> list[np.ndarray]:
    """`x` and one other array, which has as many rows."""

    def pick(found: Sequence[str], fetch: Callable[[str], np.ndarray]) -> list[np.ndarray]:
        wanted = ["x"] if optional and other not in map(normalized, found) else ["x", other]
        return [np.asarray(fetch(found[locate([name], found, str(path), "array")[0]])) for name in wanted]

    with path.open("rb") as file:
        try:
            if path.suffix.lower() == ".npz":
                with NpzFile(file, allow_pickle=False) as archive:
                    arrays = pick(archive.files, archive.__getitem__)
            else:
                with safetensors.safe_open(path, framework="np") as tensors:
                    arrays = pick(tensors.keys(), lambda name: _tensor(path, tensors, name))
        except FedmlxError:
            raise
        except Exception as error:  # zipfile, zlib, NumPy and safetensors each raise several kinds
            if "allow_pickle" in str(error):
                raise FedmlxError(
                    f"{path} holds Python objects, which fedmlx never unpickles; "
                    "save them with astype(np.float32), or labels with astype(str)"
                ) from None
            raise FedmlxError(
                f"{path} cannot be read as {path.suffix.lower()} ({printable(str(error), 200)}); save or copy it again"
            ) from error
    for name, array in zip(("x", other), arrays, strict=False):
        if array.ndim == 0:
            raise FedmlxError(f"{path}: {name} is a single value; give an array with one row an example")
        if len(array) != len(arrays[0]):
            raise FedmlxError(f"{path}: x has {len(arrays[0])} rows and {name} has {len(array)}; they must agree")
    return arrays


def _tensor(path: Path, tensors: safetensors.safe_open, name: str) -> Any:
    if tensors.get_slice(name).get_dtype() != "BF16":
        return tensors.get_tensor(name)
    # NumPy has no bfloat16, but it is the upper half of a float32.
    tensor = dict(safetensors.deserialize(path.read_bytes()))[name]
    return (np.frombuffer(tensor["data"], "<u2").astype(np.uint32) << 16).view(np.float32).reshape(tensor["shape"])


def _numbers(path: Path, name: str, array: np.ndarray) -> np.ndarray:
    """`array` in a type that MLX computes with on every device."""
    if array.dtype.kind not in "biuf":
        raise FedmlxError(f"{path}: {name} holds {array.dtype.name}, not real numbers; convert it before saving")
    dtype = array.dtype.newbyteorder("=")
    if dtype == np.int64 and array.min(initial=0) >= -(2**31) and array.max(initial=0) < 2**31:
        dtype = np.dtype(np.int32)
    if dtype.kind == "f" and dtype.itemsize > 4:
        dtype = np.dtype(np.float32)
    with np.errstate(over="ignore"):
        narrow = array.astype(dtype, order="C", copy=False)
    if dtype.kind == "f" and not (finite := np.isfinite(narrow)).all():
        place = np.unravel_index(finite.argmin(), finite.shape)
        raise FedmlxError(
            f"{path}: {name}[{place[0]}] holds {array[place]}, which is not a finite float32; mend or delete that row"
        )
    return narrow


def _labels(path: Path, y: np.ndarray, classes: Sequence[object]) -> np.ndarray:
    if y.dtype.kind in "US":
        labels = _texts(path, "y", y)
        if labels and not classes:
            raise FedmlxError(
                f"{path}: y holds text, so the task must declare every client's labels: "
                f"Task(..., schema=Schema(classes=[...])). Labels found: {quoted(sorted(set(labels)))}"
            )
        return class_indices(labels, classes, lambda row: f"{path}, y[{row}]")
    y = _numbers(path, "y", y)
    # MLX does not check indices, so a class beyond the last would train on whatever lies there.
    if classes and y.ndim == 1 and y.dtype.kind in "iu" and (outside := (y < 0) | (y >= len(classes))).any():
        row = outside.argmax()
        raise FedmlxError(
            f"{path}: y[{row}] is {y[row]}; give a position in Schema's classes, 0 to {len(classes) - 1}, "
            f"or save the labels as text: {quoted(classes)}"
        )
    return y


def _texts(path: Path, name: str, array: np.ndarray) -> list[str]:
    if array.size != len(array):
        raise FedmlxError(f"{path}: {name} has the shape {array.shape}; give it one value a row")
    return [item.decode(errors="backslashreplace") if isinstance(item, bytes) else str(item) for item in array.flat]
