"""Converters for the primitives that slide a window: convolution, and the strided view behind pooling."""

import math
from typing import cast

import numpy as np

from fedmlx.export.onnx.graph import Converter, Graph
from fedmlx.export.onnx.primitives import PerRow, Step, unsupported


def _convolution(graph: Graph, step: Step) -> str:
    """ONNX convolves with the channels first. Runtimes cancel the transposes between one layer and the next."""
    x, weight = step.inputs
    strides, low, high, dilations, input_dilations, groups, flip = step.arguments
    last = len(x.shape) - 1
    spatial = range(1, last)
    image = graph.node("Transpose", graph[x], perm=[0, last, *spatial])
    if flip:
        result = _transposed_convolution(graph, step, image)
    elif max(input_dilations) > 1 or min(*low, *high) < 0:
        raise unsupported("Convolution with input dilation or negative padding")
    else:
        kernel = graph.node("Transpose", graph[weight], perm=[0, last, *spatial])
        result = graph.node(
            "Conv", image, kernel, strides=strides, pads=[*low, *high], dilations=dilations, group=groups
        )
    return graph.node("Transpose", result, perm=[0, *range(2, last + 1), 1])


def _transposed_convolution(graph: Graph, step: Step, image: str) -> str:
    """MLX writes one as a flipped kernel over a dilated input. It counts padding added, and ONNX output removed."""
    weight = step.inputs[1]
    strides, low, high, dilations, input_dilations, groups, _ = step.arguments
    last = len(weight.shape) - 1
    reach = (np.array(weight.shape[1:-1]) - 1) * dilations
    before, after = reach - low, reach - high
    extra = np.maximum(-after, 0)
    if groups > 1 or max(strides) > 1 or before.min() < 0 or (extra >= input_dilations).any():
        raise unsupported("Convolution with a flipped kernel and groups, a stride or surplus padding")
    return graph.node(
        "ConvTranspose",
        image,
        graph.node("Transpose", graph[weight], perm=[last, *range(last)]),
        strides=input_dilations,
        dilations=dilations,
        pads=[*before.tolist(), *(after + extra).tolist()],
        output_padding=extra.tolist(),
    )


def _as_strided(graph: Graph, step: Step) -> str:
    """A view that stays within each row, as a gather. Pooling then reduces it."""
    (x,) = step.inputs
    shape, strides, offset = step.arguments
    refused = unsupported("AsStrided across the rows of a batch")
    if not shape or shape[:1] != x.shape[:1]:
        raise refused
    if any(isinstance(value, PerRow) for value in (*x.shape[1:], *shape[1:], *strides, offset)):
        raise refused
    row = math.prod(cast(tuple[int, ...], x.shape[1:]))
    # Taking all the channels of a pixel at once keeps the table of positions small.
    channels = shape[-1]
    whole = len(shape) > 1 and strides[-1] == 1 and all(each % channels == 0 for each in (*strides[:-1], offset))
    run, axes = (channels, slice(1, -1)) if whole else (1, slice(1, None))
    steps = (np.arange(size) * stride for size, stride in zip(shape[axes], strides[axes], strict=True))
    positions = np.asarray(offset + sum(np.ix_(*steps)))
    if strides[0] != row or positions.min() < 0 or positions.max() + run > row:
        raise refused
    runs = graph.reshape(graph[x], (x.shape[0], row // run, run))
    return graph.reshape(graph.node("Gather", runs, graph.constant(positions // run, np.int32), axis=1), shape)


CONVERTERS: dict[str, Converter] = {"AsStrided": _as_strided, "Convolution": _convolution}
