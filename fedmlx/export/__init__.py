"""Writing a whole model in the format that a path asks for."""

import io
import tempfile
import zipfile
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import msgspec
import numpy as np

from fedmlx import files
from fedmlx.errors import FedmlxError, needs_extra
from fedmlx.learning import datasets, tensors
from fedmlx.task import Task

_SUFFIXES = (".safetensors", ".npz", ".onnx")


def check(out: Path, task: Task | None) -> None:
    """Refuse a path that `write` could not serve. Without a `task`, check what can be known before there is one."""
    suffix = out.suffix.lower()
    if suffix not in _SUFFIXES and (suffix or (task is not None and task.export is None)):
        raise FedmlxError(
            f"cannot tell a format from {out}; end it in {', '.join(_SUFFIXES)}, "
            "or name a folder and give the task an export function"
        )
    if out.exists() and out.is_dir() == bool(suffix):
        raise FedmlxError(f"{out} is a {'folder' if suffix else 'file'} already; choose another path")
    if suffix == ".onnx" and find_spec("onnx") is None:
        raise needs_extra("ONNX", "onnx")


def write(task: Task, model: nn.Module, out: Path, metadata: Mapping[str, str], data: Callable[[], Any]) -> None:
    """`data()` is called only for ONNX, which needs to see an input."""
    check(out, task)
    model.eval()
    parameters = tensors.flatten(model.parameters())
    with files.writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
    match out.suffix.lower():
        case ".safetensors":
            mx.save_safetensors(buffer := io.BytesIO(), parameters, {"format": "mlx", **metadata})
            content = buffer.getvalue()
        case ".npz":
            content = _npz(parameters, metadata)
        case ".onnx":
            from fedmlx.export.onnx import to_onnx

            if (batch := next(datasets.batches(task, data(), 2, np.random.default_rng(0)), None)) is None:
                raise FedmlxError("ONNX needs an example of the model's input, and the data is empty")
            if not isinstance(batch[0], mx.array):
                raise FedmlxError(f"ONNX needs a model whose input is one array, not a {type(batch[0]).__name__}")
            content = to_onnx(model, batch[0], metadata)
        case _:
            return _fill_folder(task, model, out)
    return files.write(out, content, mode=0o666)


def _npz(parameters: tensors.Tensors, metadata: Mapping[str, str]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:  # `mx.savez` takes names as keywords, and has one called `file`
        for name, value in parameters.items():
            mx.save(entry := io.BytesIO(), value)
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), entry.getvalue())
        # As an array of its own, it would trip `load_weights`.
        archive.comment = msgspec.json.encode(metadata)
    return buffer.getvalue()


def _fill_folder(task: Task, model: nn.Module, out: Path) -> None:
    """Each file is replaced whole, and others in the folder are left alone."""
    assert task.export is not None
    with files.writing(out):
        out.mkdir(exist_ok=True)
        staging = tempfile.TemporaryDirectory(prefix=".partial-", dir=out)
    with staging as folder:
        task.export(model, Path(folder))
        with files.writing(out):
            for path in sorted(Path(folder).rglob("*")):
                target = out / path.relative_to(folder)
                if path.is_dir():
                    target.mkdir(exist_ok=True)
                else:
                    path.replace(target)
