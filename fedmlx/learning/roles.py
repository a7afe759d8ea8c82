"""Building a task's model, and deciding what becomes of each of its tensors."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

import mlx.core as mx
import mlx.nn as nn

from fedmlx.errors import FedmlxError, listing
from fedmlx.layout import Layout, Role, Tensor
from fedmlx.learning import tensors
from fedmlx.task import Task


def build(task: Task, seed: int) -> nn.Module:
    mx.random.seed(seed)
    model = task.model()
    if not isinstance(model, nn.Module):
        raise FedmlxError(f"the task's model() returns a {type(model).__name__}; it must return an mlx.nn.Module")
    for module in model.modules():  # MLX counts an integer buffer as trainable, and then cannot differentiate it
        integers = [key for key, value in module.items() if isinstance(value, mx.array) and not tensors.floating(value)]
        module.freeze(recurse=False, keys=integers)
    mx.eval(model.state)
    return model


def _matching(patterns: Sequence[str], names: Sequence[str], setting: str) -> set[str]:
    """The names that match a shell-style pattern, or lie in a layer that does."""
    found: set[str] = set()
    for pattern in patterns:
        matches = [name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
        if not matches:
            raise FedmlxError(
                f"the {setting} pattern {pattern!r} matches no tensor; the model has {listing(names, 12)}"
            )
        found.update(matches)
    return found


def describe(task: Task, model: nn.Module, also_personal: Sequence[str]) -> Layout:
    parameters = tensors.flatten(model.parameters())
    trainable = tensors.flatten(model.trainable_parameters())
    personal = _matching([*task.personal, *also_personal], list(parameters), "personal")
    averaged = _matching(task.averaged, list(parameters), "averaged")

    def role(name: str) -> Role:
        if name in personal:
            return "personal"
        if not tensors.floating(parameters[name]):
            return "fixed"
        if name in averaged or name.rpartition(".")[2] in ("running_mean", "running_var"):
            return "averaged"
        return "trained" if name in trainable else "fixed"

    def entry(name: str, value: mx.array) -> Tensor:
        stays = role(name) in ("fixed", "personal")
        return Tensor(
            tuple(value.shape), tensors.dtype_name(value), role(name), tensors.digest(value) if stays else None
        )

    extras = {name: tuple(shape) for name, shape in task.extras(model).items()} if task.extras else {}
    facts = {name: str(value) for name, value in task.fingerprint(model).items()} if task.fingerprint else {}
    layout = Layout({name: entry(name, value) for name, value in parameters.items()}, extras, facts)
    if not layout.named("trained", "averaged"):
        raise FedmlxError("the model has nothing to federate: every tensor is frozen or personal")
    return layout
