"""An ONNX graph under construction."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from fedmlx.export.onnx.primitives import PerRow, Program, Shape, Step, Tensor

INPUT = "input"


class Graph:
    """Every method that adds something returns the ONNX name of its result. `graph[tensor]` is a tensor's name."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._numbers = count()
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, np.ndarray] = {}
        self._names = {name: self.constant(value) for name, value in program.constants.items()}
        self._names[program.input.name] = INPUT
        self._broadcast_from = {step.output: step.inputs[0] for step in program.steps if step.operation == "Broadcast"}
        self._rows = self.node("Shape", INPUT, end=1)

    def __getitem__(self, tensor: Tensor) -> str:
        return self._names[tensor.name]

    def __setitem__(self, tensor: Tensor, name: str) -> None:
        self._names[tensor.name] = name

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operator}_{next(self._numbers)}"
        self._nodes.append(helper.make_node(operator, inputs, [name], name=name, **attributes))
        return name

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> str:
        name = f"constant_{next(self._numbers)}"
        self._constants[name] = np.asarray(value, dtype)
        return name

    def real(self, value: float) -> str:
        return self.constant(value, np.float32)

    def integers(self, values: ArrayLike) -> str:
        return self.constant(values, np.int64)

    def cast(self, name: str, source: DTypeLike, target: DTypeLike) -> str:
        if np.dtype(source) == np.dtype(target):
            return name
        return self.node("Cast", name, to=helper.np_dtype_to_tensor_dtype(np.dtype(target)))

    def read(self, tensor: Tensor, dtype: DTypeLike) -> str:
        return self.cast(self[tensor], tensor.dtype, dtype)

    def shape(self, shape: Shape) -> str:
        """`shape` as a vector, worked out from the input's rows when the graph runs."""
        fixed = self.integers([0 if isinstance(size, PerRow) else size for size in shape])
        per_row = [size.count if isinstance(size, PerRow) else 0 for size in shape]
        if not any(per_row):
            return fixed
        return self.node("Add", fixed, self.node("Mul", self._rows, self.integers(per_row)))

    def reshape(self, name: str, shape: Shape) -> str:
        sizes = [-1 if isinstance(size, PerRow) else size for size in shape]
        # A constant shape, where one will do, lets a runtime plan ahead.
        constant = sizes.count(-1) <= 1 and 0 not in sizes
        return self.node("Reshape", name, self.integers(sizes) if constant else self.shape(shape), allowzero=1)

    def unbroadcast(self, tensor: Tensor) -> Tensor:
        """`tensor` before MLX broadcast it. In ONNX that is a copy, and most operators broadcast anyway."""
        return self._broadcast_from.get(tensor, tensor)

    def operands(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The inputs of an elementwise step, unbroadcast but for one that gives the result its shape."""
        operands = [self.unbroadcast(tensor) for tensor in tensors]
        if all(operand.shape != tensors[0].shape for operand in operands):
            operands[0] = tensors[0]
        return operands

    def finish(self) -> onnx.GraphProto:
        """The graph, without the nodes and constants that no output needs."""
        outputs = self._program.outputs
        nodes = [helper.make_node("Identity", [self[tensor]], [name], name=name) for name, tensor in outputs.items()]
        needed = {node.input[0] for node in nodes}
        for node in reversed(self._nodes):
            if node.output[0] in needed:
                needed.update(node.input)
                nodes.append(node)
        return helper.make_graph(
            nodes[::-1],
            "model",
            [_declaration(INPUT, self._program.input)],
            [_declaration(name, tensor) for name, tensor in outputs.items()],
            [numpy_helper.from_array(value, name) for name, value in self._constants.items() if name in needed],
        )


# Adds the nodes for a step, and returns the name of its output or the names of its outputs.
Converter: TypeAlias = Callable[[Graph, Step], str | list[str]]


def _declaration(name: str, tensor: Tensor) -> onnx.ValueInfoProto:
    shape = [_dimension(size) if isinstance(size, PerRow) else size for size in tensor.shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(tensor.dtype), shape)


def _dimension(size: PerRow) -> str:
    return "batch" if size.count == 1 else f"batch_times_{size.count}"
