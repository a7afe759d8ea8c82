"""A model as a list of MLX primitives, and the errors for one that ONNX cannot hold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from fedmlx.errors import FedmlxError


@dataclass(frozen=True)
class PerRow:
    """A size that is `count` times the number of rows in the batch."""

    count: int


Shape: TypeAlias = tuple[int | PerRow, ...]


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: Shape
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class Step:
    """One primitive. `arguments` is its `state()`, in the order of MLX's primitives.h."""

    operation: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    arguments: tuple[Any, ...]

    @property
    def output(self) -> Tensor:
        return self.outputs[0]


@dataclass(frozen=True)
class Program:
    """`outputs` is keyed by the names that the user will see."""

    input: Tensor
    constants: Mapping[str, np.ndarray]
    steps: Sequence[Step]
    outputs: Mapping[str, Tensor]


def refusal(cause: str) -> FedmlxError:
    return FedmlxError(f"cannot export this model to ONNX: {cause}. Export its weights to a .safetensors file instead")


def unsupported(operation: str) -> FedmlxError:
    return refusal(f"it uses {operation}, which the exporter cannot express")


def batch_dependent(how: str) -> FedmlxError:
    return refusal(f"its graph depends on the batch size ({how})")
