"""The weights that a run starts from."""

from pathlib import Path
from typing import cast

import mlx.core as mx
import mlx.nn as nn

from fedmlx.config.tables import Model
from fedmlx.errors import FedmlxError, listing
from fedmlx.layout import mismatches
from fedmlx.learning import tensors


def apply(model: nn.Module, settings: Model) -> None:
    if settings.weights is not None:
        tensors.assign(model, _from_file(model, Path(settings.weights)))
    elif settings.init != "own":
        trainable = tensors.flatten(model.trainable_parameters())
        tensors.assign(model, {name: _drawn(settings.init, name, value) for name, value in trainable.items()})
    mx.eval(model.state)


def _drawn(kind: str, name: str, value: mx.array) -> mx.array:
    if kind in ("zeros", "ones"):
        return mx.full(value.shape, float(kind == "ones"), value.dtype)
    if value.ndim < 2:  # a norm's scale keeps its ones
        return mx.zeros_like(value) if name.endswith("bias") else value
    if kind == "normal":
        return nn.init.normal(std=0.02, dtype=value.dtype)(value)
    if kind == "xavier":
        return nn.init.glorot_uniform(value.dtype)(value, 1.0)
    return nn.init.he_normal(value.dtype)(value, "fan_in", 2**0.5)  # MLX's own gain, 1, is not He's


def _from_file(model: nn.Module, path: Path) -> tensors.Tensors:
    form = path.suffix.lower().removeprefix(".")
    if form not in ("safetensors", "npz") or not path.is_file():
        raise FedmlxError(f"model.weights is {path}; it must be a .safetensors or .npz file that exists")
    try:
        mx.eval(found := cast(tensors.Tensors, mx.load(str(path), format=form)))
    except (RuntimeError, ValueError) as error:
        raise FedmlxError(f"cannot read model.weights, {path}: {error}") from None
    own = tensors.flatten(model.parameters())
    needed = found.keys() | tensors.flatten(model.trainable_parameters()).keys()  # frozen tensors may be left out
    ours = {name: list(value.shape) for name, value in own.items() if name in needed}
    if wrong := mismatches(ours, {name: list(value.shape) for name, value in found.items()}, f"in {path}"):
        raise FedmlxError(f"model.weights does not fit the task's model: {listing(wrong, separator='; ')}")
    return {name: tensors.as_array(value).astype(own[name].dtype) for name, value in found.items()}
