"""Converters for the primitives that compute: elementwise operations, reductions and matrix products."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from fedmlx.export.onnx.graph import Converter, Graph
from fedmlx.export.onnx.primitives import Step, Tensor, unsupported

# Takes the graph, the step and the names of its operands.
Formula: TypeAlias = Callable[..., str]


def _working_type(tensor: Tensor) -> np.dtype[Any]:
    """onnxruntime has few kernels for booleans and narrow integers. Casting back from int64 wraps as they would."""
    return tensor.dtype if tensor.dtype.kind == "f" else np.dtype(np.int64)


def _widened(formula: Formula, result: type | None = None) -> Converter:
    """Casts the operands, applies `formula`, and casts back. `result` is the type that it gives, if not theirs."""

    def convert(graph: Graph, step: Step) -> str:
        dtype = _working_type(step.inputs[0])
        operands = [graph.read(tensor, dtype) for tensor in graph.operands(step.inputs)]
        return graph.cast(formula(graph, step, *operands), result or dtype, step.output.dtype)

    return convert


def _operator(operator: str) -> Formula:
    return lambda graph, step, *operands: graph.node(operator, *operands)


def _logical(operator: str) -> Converter:
    return lambda graph, step: graph.node(operator, *(graph.read(each, bool) for each in graph.operands(step.inputs)))


def _sqrt(graph: Graph, step: Step, x: str) -> str:
    (reciprocal,) = step.arguments
    root = graph.node("Sqrt", x)
    return graph.node("Reciprocal", root) if reciprocal else root


def _log(graph: Graph, step: Step, x: str) -> str:
    base = (2, 10, None)[step.arguments[0]]
    natural = graph.node("Log", x)
    return graph.node("Div", natural, graph.real(math.log(base))) if base else natural


def _log_add_exp(graph: Graph, step: Step, a: str, b: str) -> str:
    """max + softplus(min - max), which cannot overflow. Equal infinities would subtract to NaN."""
    high = graph.node("Max", a, b)
    gap = graph.node("Sub", graph.node("Min", a, b), high)
    gap = graph.node("Where", graph.node("Equal", a, b), graph.real(0), gap)
    return graph.node("Add", high, graph.node("Softplus", gap))


def _remainder(graph: Graph, step: Step, a: str, b: str) -> str:
    if step.output.dtype.kind != "f":
        return graph.node("Mod", a, b)
    # For floats ONNX offers only the dividend's sign, and MLX gives the divisor's.
    rest = graph.node("Mod", a, b, fmod=1)
    opposed = graph.node("Less", graph.node("Mul", rest, graph.node("Sign", b)), graph.real(0))
    return graph.node("Where", opposed, graph.node("Add", rest, b), rest)


def _floor_divide(graph: Graph, step: Step, a: str, b: str) -> str:
    if step.output.dtype.kind == "f":
        return graph.node("Floor", graph.node("Div", a, b))
    # Div truncates integers, so the remainder goes first.
    return graph.node("Div", graph.node("Sub", a, graph.node("Mod", a, b)), b)


def _equal(graph: Graph, step: Step, a: str, b: str) -> str:
    if any(step.arguments):
        raise unsupported("Equal with equal_nan")
    return graph.node("Equal", a, b)


def _bitwise(graph: Graph, step: Step) -> str:
    (kind,) = step.arguments
    if step.output.dtype.kind != "b" or kind > 2:
        raise unsupported("BitwiseBinary (a shift, or &, | or ^ on integers)")
    return graph.node(("And", "Or", "Xor")[kind], *(graph[each] for each in graph.operands(step.inputs)))


def _select(graph: Graph, step: Step) -> str:
    condition, *choices = graph.operands(step.inputs)
    dtype = _working_type(step.output)
    chosen = graph.node("Where", graph[condition], *(graph.read(choice, dtype) for choice in choices))
    return graph.cast(chosen, dtype, step.output.dtype)


def _reduce(graph: Graph, step: Step) -> str:
    kind, axes = step.arguments
    # The first two are `all` and `any`: the least and the greatest truth value.
    operator = ("ReduceMin", "ReduceMax", "ReduceSum", "ReduceProd", "ReduceMin", "ReduceMax")[kind]
    dtype = _working_type(step.output)
    x = graph.cast(graph.read(step.inputs[0], step.output.dtype), step.output.dtype, dtype)
    return graph.cast(graph.node(operator, x, graph.integers(axes)), dtype, step.output.dtype)


def _arg_reduce(graph: Graph, step: Step, x: str) -> str:
    kind, axis = step.arguments
    return graph.node(("ArgMin", "ArgMax")[kind], x, axis=axis)


def _scan(graph: Graph, step: Step, x: str) -> str:
    kind, axis, reverse, inclusive = step.arguments
    if kind != 2:
        raise unsupported("Scan other than cumsum")
    return graph.node("CumSum", x, graph.integers(axis), reverse=int(reverse), exclusive=int(not inclusive))


def _add_matmul(graph: Graph, step: Step) -> str:
    a, b, c = step.inputs
    alpha, beta = step.arguments
    addend = graph[graph.unbroadcast(c)]
    if len(a.shape) == len(b.shape) == 2:
        return graph.node("Gemm", graph[a], graph[b], addend, alpha=alpha, beta=beta)
    product = graph.node("Mul", graph.node("MatMul", graph[a], graph[b]), graph.real(alpha))
    return graph.node("Add", product, graph.node("Mul", addend, graph.real(beta)))


_TRIGONOMETRIC = ("Cos", "Cosh", "Sin", "Sinh", "Tan", "Tanh")
_SAME_NAME = ("Abs", "Add", "Ceil", "Erf", "Exp", "Floor", "Round", "Sigmoid", "Sign", *_TRIGONOMETRIC)
_RENAMED = {
    **{f"Arc{name}": f"A{name.lower()}" for name in _TRIGONOMETRIC},  # MLX's ArcCos is ONNX's Acos
    "Divide": "Div",
    "Maximum": "Max",
    "Minimum": "Min",
    "Multiply": "Mul",
    "Negative": "Neg",
    "Power": "Pow",
    "Subtract": "Sub",
}

CONVERTERS: dict[str, Converter] = {
    **{name: _widened(_operator(name)) for name in _SAME_NAME},
    **{name: _widened(_operator(operator)) for name, operator in _RENAMED.items()},
    "Expm1": _widened(lambda graph, step, x: graph.node("Sub", graph.node("Exp", x), graph.real(1))),
    "FloorDivide": _widened(_floor_divide),
    "Log": _widened(_log),
    "Log1p": _widened(lambda graph, step, x: graph.node("Log", graph.node("Add", x, graph.real(1)))),
    "LogAddExp": _widened(_log_add_exp),
    "Remainder": _widened(_remainder),
    "Sqrt": _widened(_sqrt),
    "Square": _widened(lambda graph, step, x: graph.node("Mul", x, x)),
    "Equal": _widened(_equal, bool),
    "NotEqual": _widened(lambda graph, step, a, b: graph.node("Not", graph.node("Equal", a, b)), bool),
    "Greater": _widened(_operator("Greater"), bool),
    "GreaterEqual": _widened(_operator("GreaterOrEqual"), bool),
    "Less": _widened(_operator("Less"), bool),
    "LessEqual": _widened(_operator("LessOrEqual"), bool),
    "LogicalAnd": _logical("And"),
    "LogicalNot": _logical("Not"),
    "LogicalOr": _logical("Or"),
    "BitwiseBinary": _bitwise,
    "Select": _select,
    "ArgReduce": _widened(_arg_reduce, np.int64),
    "LogSumExp": _widened(lambda graph, step, x: graph.node("ReduceLogSumExp", x, graph.integers([-1]))),
    "Reduce": _reduce,
    "Scan": _widened(_scan),
    "Softmax": _widened(_operator("Softmax")),
    "AddMM": _add_matmul,
    "Matmul": lambda graph, step: graph.node("MatMul", *(graph[tensor] for tensor in step.inputs)),
}
