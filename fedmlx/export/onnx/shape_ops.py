"""Converters for the primitives that make, rearrange and pick from arrays."""

from itertools import accumulate, pairwise
from typing import cast

import numpy as np

from fedmlx.export.onnx.graph import Converter, Graph
from fedmlx.export.onnx.primitives import PerRow, Step, batch_dependent, unsupported


def _copy(graph: Graph, step: Step) -> str:
    return graph.read(step.inputs[0], step.output.dtype)


def _reshape(graph: Graph, step: Step) -> str:
    return graph.reshape(graph[step.inputs[0]], step.output.shape)


def _arange(graph: Graph, step: Step) -> str:
    start, _, stride = step.arguments
    if isinstance(start, PerRow) or isinstance(stride, PerRow):
        raise batch_dependent("the start or step of Arange changes with the number of rows")
    length = graph.node("Squeeze", graph.shape(step.output.shape))
    dtype = np.float32 if step.output.dtype.kind == "f" else np.int64
    counts = graph.cast(graph.node("Range", graph.integers(0), length, graph.integers(1)), np.int64, dtype)
    values = graph.node("Add", graph.node("Mul", counts, graph.constant(stride, dtype)), graph.constant(start, dtype))
    return graph.cast(values, dtype, step.output.dtype)


def _slice(graph: Graph, step: Step) -> str:
    (x,) = step.inputs
    starts, _, strides = step.arguments
    cuts = []
    for axis, (size, kept, start, stride) in enumerate(zip(x.shape, step.output.shape, starts, strides, strict=True)):
        if kept == size and stride == 1:
            continue
        if any(isinstance(value, PerRow) for value in (size, kept, start, stride)):
            raise batch_dependent("Slice picks among the rows")
        first = slice(start, None, stride).indices(cast(int, size))[0] if kept else 0
        end = first + kept * stride
        # A negative end would count from the far side, when it means to run off the near one.
        cuts.append((first, end if end >= 0 else np.iinfo(np.int64).min, axis, stride))
    return graph.node("Slice", graph[x], *map(graph.integers, zip(*cuts, strict=True))) if cuts else graph[x]


def _split(graph: Graph, step: Step) -> list[str]:
    _, axis = step.arguments
    (x,) = step.inputs
    # The lengths are fixed: a split among the rows has been refused for its dependence on the batch size.
    edges = [0, *accumulate(cast(int, part.shape[axis]) for part in step.outputs)]
    return [
        graph.node("Slice", graph[x], graph.integers([start]), graph.integers([end]), graph.integers([axis]))
        for start, end in pairwise(edges)
    ]


def _pad(graph: Graph, step: Step) -> str:
    x, value = step.inputs
    axes, low, high = step.arguments
    return graph.node("Pad", graph[x], graph.integers([*low, *high]), graph[value], graph.integers(axes))


def _gather(graph: Graph, step: Step) -> str:
    x, *indices = step.inputs
    axes, sizes = step.arguments
    if not axes or tuple(sizes) != tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)):
        raise unsupported("Gather of partial slices")
    # MLX puts the dimensions of the indices first, which ONNX does only for leading axes.
    order = [*axes, *(axis for axis in range(len(x.shape)) if axis not in axes)]
    source = graph[x] if order == sorted(order) else graph.node("Transpose", graph[x], perm=order)
    positions = [graph.read(index, np.int64) for index in indices]
    if len(positions) == 1:
        picked = graph.node("Gather", source, *positions)
    else:
        columns = [graph.node("Unsqueeze", position, graph.integers([-1])) for position in positions]
        picked = graph.node("GatherND", source, graph.node("Concat", *columns, axis=-1))
    return graph.reshape(picked, step.output.shape)


def _gather_axis(graph: Graph, step: Step) -> str:
    x, indices = step.inputs
    return graph.node("GatherElements", graph[x], graph.read(indices, np.int64), axis=step.arguments[0])


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("AsType", "Contiguous", "Copy", "Full", "StopGradient"), _copy),
    **dict.fromkeys(("ExpandDims", "Flatten", "Reshape", "Squeeze", "Unflatten"), _reshape),
    "Arange": _arange,
    "Broadcast": lambda graph, step: graph.node("Expand", graph[step.inputs[0]], graph.shape(step.output.shape)),
    "Concatenate": lambda graph, step: graph.node("Concat", *(graph[x] for x in step.inputs), axis=step.arguments[0]),
    "Gather": _gather,
    "GatherAxis": _gather_axis,
    "Pad": _pad,
    "Slice": _slice,
    "Split": _split,
    "Transpose": lambda graph, step: graph.node("Transpose", graph[step.inputs[0]], perm=step.arguments[0]),
}
