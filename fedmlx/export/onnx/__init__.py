"""From a model to the bytes of an ONNX file: trace it, free the batch size, and convert each step.

Importing this package needs the `onnx` extra.
"""

from collections.abc import Mapping

import mlx.core as mx
import mlx.nn as nn
import onnx
from onnx import helper

from fedmlx.errors import FedmlxError, listing
from fedmlx.export.onnx import arithmetic_ops, convolution_ops, shape_ops
from fedmlx.export.onnx.dynamic_batch import for_any_batch
from fedmlx.export.onnx.graph import Graph
from fedmlx.export.onnx.primitives import Program, refusal, unsupported
from fedmlx.export.onnx.tracing import trace, traceable

# Fixed, because onnx defaults to its newest versions, which runtimes take months to accept.
OPSET = 18
IR_VERSION = 8

CONVERTERS = arithmetic_ops.CONVERTERS | shape_ops.CONVERTERS | convolution_ops.CONVERTERS
# uint64 does not fit the int64 in which integers are computed.
_FOREIGN_TYPES = {"complex64", "uint64"}


def to_onnx(model: nn.Module, example: mx.array, metadata: Mapping[str, str]) -> bytes:
    """`model`, which is in eval mode, as a serialized ONNX model that takes any number of rows.

    Only the type of `example` and the shape of its rows matter. Floats of every width become float32.

    Raises:
        FedmlxError: If ONNX cannot express an operation, or the graph depends on the batch size.
    """
    if example.ndim == 0:
        raise FedmlxError("the example for an ONNX export is a single number; it must be a batch of rows")
    with traceable(model):
        program = for_any_batch(lambda rows: _convertible(trace(model, example, rows)))
    graph = Graph(program)
    for step in program.steps:
        names = CONVERTERS[step.operation](graph, step)
        for tensor, name in zip(step.outputs, [names] if isinstance(names, str) else names, strict=True):
            graph[tensor] = name
    exported = helper.make_model(
        graph.finish(), producer_name="fedmlx", ir_version=IR_VERSION, opset_imports=[helper.make_opsetid("", OPSET)]
    )
    helper.set_model_props(exported, dict(metadata))
    serialized: bytes = exported.SerializeToString()
    try:
        onnx.checker.check_model(serialized, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise refusal(f"ONNX's checker rejects its graph ({str(error).strip()})") from error
    return serialized


def _convertible(program: Program) -> Program:
    """Checked before the traces are compared, which would report a random mask as a matter of batch size."""
    operations = {step.operation for step in program.steps} - CONVERTERS.keys()
    types = {tensor.dtype.name for step in program.steps for tensor in step.inputs + step.outputs} & _FOREIGN_TYPES
    if operations or types:
        raise unsupported(listing(sorted(operations or types)))
    size = sum(value.nbytes for value in program.constants.values())
    if size > onnx.checker.MAXIMUM_PROTOBUF:
        raise refusal(f"its weights take {size / 1e9:.1f} GB, and an ONNX file holds at most 2 GB")
    return program
