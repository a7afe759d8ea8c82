import mlx.core as mx
import mlx.nn as nn
import numpy as np
import onnx
import onnxruntime
import pytest
from mlx.utils import tree_flatten, tree_map

from fedmlx.errors import FedmlxError
from fedmlx.export.onnx import to_onnx
from fedmlx.learning.runtime.compiling import is_compiling


class Model(nn.Module):
    """Calls `function(x, *parts)`, where the parts are layers or arrays of the model."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function = function
        self.parts = list(parts)

    def __call__(self, x):
        return self.function(x, *self.parts)


@pytest.fixture(autouse=True)
def uncompiled():
    """MLX's own answers would otherwise wait for the C++ compiler, once for each activation."""
    compiling = is_compiling()
    mx.disable_compile()
    yield
    (mx.enable_compile if compiling else mx.disable_compile)()


def trained(model):
    """Moves every array off its initial value: zero biases and unit variances would hide mistakes."""
    model = model if isinstance(model, nn.Module) else Model(model)
    rng = np.random.default_rng(0)
    model.update(tree_map(lambda a: a * 0.5 + mx.array(rng.uniform(-0.3, 0.3, a.shape)), model.parameters()))
    return model.eval()


def batch(rows, shape, dtype=np.float32):
    rng = np.random.default_rng(rows)
    return (rng.normal(size=(rows, *shape)) if dtype == np.float32 else rng.integers(0, 9, (rows, *shape))).astype(
        dtype
    )


def session(serialized):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(serialized, options, providers=["CPUExecutionProvider"])


def assert_agrees(serialized, model, shape, dtype=np.float32, sizes=(1, 5)):
    runtime = session(serialized)
    for rows in sizes:
        x = batch(rows, shape, dtype)
        expected = model(mx.array(x))
        expected = [expected] if isinstance(expected, mx.array) else expected
        for got, wanted in zip(runtime.run(None, {"input": x}), expected, strict=True):
            np.testing.assert_allclose(got, np.array(wanted), rtol=1e-4, atol=1e-4, strict=True)


def assert_exports(model, shape, dtype=np.float32, sizes=(1, 5)):
    model = trained(model)
    assert_agrees(to_onnx(model, mx.array(batch(2, shape, dtype)), {}), model, shape, dtype, sizes)


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))


def cnn():
    layers = [nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm(4), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.5)]
    return nn.Sequential(*layers, lambda x: x.reshape(x.shape[0], -1), nn.Linear(64, 10))


def table():
    model = Model(lambda x, mean, scale, net: net((x - mean) / scale), mx.arange(6.0), mx.full(6, 3.0), mlp())
    return model.freeze()


def causal_transformer():
    def forward(x, encoder):
        return encoder(x, nn.MultiHeadAttention.create_additive_causal_mask(x.shape[1]))

    return Model(forward, nn.TransformerEncoder(2, 8, 2, 16))


def grouped_attention(x):
    return mx.fast.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], scale=0.5, mask="causal")


@pytest.mark.parametrize(("build", "shape"), [(mlp, (6,)), (cnn, (8, 8, 1)), (table, (6,))])
def test_the_templates_agree_with_mlx_from_one_row_to_500(build, shape):
    assert_exports(build(), shape, sizes=(1, 3, 500))


LAYERS = {
    "linear on sequences": (lambda: nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 2, bias=False)), (3, 4)),
    "conv1d": (lambda: nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2, groups=2), (11, 4)),
    "conv2d": (lambda: nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2), (9, 8, 4)),
    "conv3d": (lambda: nn.Conv3d(2, 3, 2), (3, 4, 5, 2)),
    "transposed conv1d": (lambda: nn.ConvTranspose1d(2, 3, 3, stride=2, output_padding=1), (5, 2)),
    "transposed conv2d": (lambda: nn.ConvTranspose2d(2, 3, (3, 4), (2, 3), (1, 0), (2, 1)), (4, 5, 2)),
    "overlapping max pool": (lambda: nn.MaxPool2d((3, 2), (2, 1), 1), (7, 6, 3)),
    "max pool with a remainder": (lambda: nn.MaxPool1d(2), (7, 1)),
    "average pools": (lambda: nn.Sequential(nn.AvgPool2d(2), nn.AvgPool2d(3, 2, 1)), (8, 10, 3)),
    "batch norm": (lambda: nn.BatchNorm(4), (3, 4)),
    "layer, rms and instance norm": (lambda: nn.Sequential(nn.LayerNorm(4), nn.RMSNorm(4), nn.InstanceNorm(4)), (5, 4)),
    "group norms": (lambda: nn.Sequential(nn.GroupNorm(2, 6), nn.GroupNorm(3, 6, pytorch_compatible=True)), (3, 2, 6)),
    "upsampling": (lambda: nn.Sequential(nn.Upsample(2), nn.Upsample(1.5, "linear")), (3, 4, 2)),
    "transformer": (causal_transformer, (5, 8)),
    "grouped attention": (lambda: grouped_attention, (4, 3, 2)),
    "positions": (lambda: nn.Sequential(nn.RoPE(4), nn.RoPE(2, traditional=True)), (3, 4)),
    "sinusoids": (lambda: nn.SinusoidalPositionalEncoding(8), (3,)),
    "lstm": (lambda: nn.LSTM(4, 3), (3, 4)),
    "gru": (lambda: nn.GRU(4, 3), (3, 4)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_agrees_with_mlx(name):
    build, shape = LAYERS[name]
    assert_exports(build(), shape)


ACTIVATIONS = """celu elu gelu gelu_approx gelu_fast_approx glu hard_shrink hard_tanh hardswish leaky_relu log_sigmoid
log_softmax mish relu relu2 relu6 selu sigmoid silu softmax softmin softplus softshrink softsign step tanh"""
UNARY = "abs arcsinh arctan ceil cos cosh erf exp expm1 floor negative round sign sin sinh square"
ON_FRACTIONS = "arccos arcsin arctanh log log10 log1p log2 reciprocal rsqrt sqrt tan"
BINARY = """add divide equal floor_divide greater greater_equal less less_equal logaddexp logical_and logical_or maximum
minimum multiply not_equal remainder subtract"""
REDUCTIONS = "all any argmax argmin cumsum logsumexp max mean min prod softmax std sum var"

FUNCTIONS = {
    "activations": lambda x: [getattr(nn, name)(scale * x) for name in ACTIVATIONS.split() for scale in (1, 50)],
    "unary": lambda x: [getattr(mx, name)(x) for name in UNARY.split()] + [mx.arccosh(x * x + 2), x**3, 2**x],
    "on fractions": lambda x: [getattr(mx, name)(mx.sigmoid(x)) for name in ON_FRACTIONS.split()],
    "binary": lambda x: [getattr(mx, name)(x, x[:, :1] + 0.3) for name in BINARY.split()],
    "integers": lambda x: [getattr(mx, name)((x * 9).astype(mx.int8), -3) for name in BINARY.split()],
    "near multiples": lambda x: [x.round() // 0.1, x.round() % 0.1, x.abs() % 1e6],
    "reductions": lambda x: [getattr(mx, name)(x, axis) for name in REDUCTIONS.split() for axis in (1, -1)],
    "masks": lambda x: [(x > 0) & (x < 1), (x > 0) | ~(x < -1), (x > 0).sum((1, 2)), mx.where(x > 0, x > 1, x < -1)],
    "infinities": lambda x: [mx.logaddexp(mx.where(x > 0, x, -mx.inf), -mx.inf), mx.nan_to_num(mx.log(x))],
    "slices": lambda x: [x[:, -1], x[:, ::-1], x[:, 1::2, :-1], x[..., -2::-2], x[:, None, 1:], *mx.split(x, [1], -1)],
    "shapes": lambda x: [x.reshape(-1, 2), x.flatten(), x.transpose(2, 0, 1), mx.tile(x, (1, 2, 1)), x[:, :0]],
    "joins": lambda x: [mx.concatenate([x, -x], 1), mx.stack([x, -x]), mx.pad(x, [(0, 0), (1, 2), (0, 1)])],
    "indexing": lambda x: [x[:, mx.array([2, -1])], mx.take_along_axis(x, x.argmax(1, keepdims=True), 1)],
    "indexing by row": lambda x: x[mx.arange(x.shape[0]), x[..., 0].argmax(1)],
    "fills": lambda x: [mx.ones_like(x), mx.zeros((x.shape[0], 2)), x[:, :, :1] + mx.arange(1, 2, 0.25)],
    "products": lambda x: [mx.addmm(x[..., :1], x, x.swapaxes(1, 2), 2, 3), mx.einsum("bij,bkj->bik", x, x)],
    "pairs of rows": lambda x: (x[:, 0] @ x[:, 1].T)[..., None],
    "scans": lambda x: mx.cumsum(x, 1, reverse=True, inclusive=False),
    "strided views": lambda x: mx.as_strided(x, (x.shape[0], 2, 3), (12, 1, 4), 1),
    "stopped gradients": lambda x: x + mx.stop_gradient(x),
    "repeated outputs": lambda x: (x, x, x + 1, x + 1, mx.array([1.0, 2.0])),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_operations_agree_with_mlx(name):
    assert_exports(FUNCTIONS[name], (3, 4))


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.int64])
def test_an_embedding_takes_tokens_of_the_examples_type(dtype):
    assert_exports(Model(lambda x, words: words.as_linear(words(x)), nn.Embedding(9, 4)), (3,), dtype)


def test_compiled_functions_are_opened_up_and_compilation_is_left_as_it_was():
    model = trained(Model(lambda x, scale: nn.gelu(x) * nn.silu(scale), mx.ones(4)))
    to_onnx(model, mx.zeros((1, 4)), {})
    assert not is_compiling()
    mx.enable_compile()
    serialized = to_onnx(model, mx.zeros((1, 4)), {})
    assert is_compiling()
    mx.disable_compile()
    assert_agrees(serialized, model, (4,))


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
def test_a_half_precision_model_is_exported_in_float32_and_left_unchanged(dtype):
    model = trained(nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.LayerNorm(8)))
    model.set_dtype(dtype)
    serialized = to_onnx(model, mx.zeros((2, 6), dtype), {})
    assert {array.dtype for _, array in tree_flatten(model.parameters())} == {dtype}
    model.set_dtype(mx.float32)
    assert_agrees(serialized, model, (6,))


def test_the_file_names_its_input_and_output_and_carries_the_metadata():
    runtime = session(to_onnx(trained(cnn()), mx.zeros((1, 8, 8, 1)), {"round": "7"}))
    assert [(each.name, each.shape) for each in runtime.get_inputs()] == [("input", ["batch", 8, 8, 1])]
    assert [(each.name, each.shape) for each in runtime.get_outputs()] == [("output", ["batch", 10])]
    assert runtime.get_modelmeta().custom_metadata_map == {"round": "7"}


def test_the_outputs_of_a_tuple_are_numbered():
    runtime = session(to_onnx(Model(lambda x: (x + 1, x * 2)), mx.zeros((1, 2)), {}))
    assert [each.name for each in runtime.get_outputs()] == ["output_0", "output_1"]


def test_biases_and_statistics_are_not_copied_for_every_row():
    graph = onnx.load_from_string(to_onnx(trained(cnn()), mx.zeros((1, 8, 8, 1)), {})).graph
    assert "Expand" not in {node.op_type for node in graph.node}


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: mx.sort(x, -1), "Sort"),
        (lambda x: mx.fft.rfft(x).real, "FFT"),
        (lambda x: mx.cummax(x, 1), "Scan"),
        (lambda x: x.astype(mx.int32) << 1, "BitwiseBinary"),
        (lambda x: x.astype(mx.uint64), "uint64"),
        (lambda x: mx.as_strided(x, x.shape, (1, 1)), "AsStrided"),
        (mx.checkpoint(lambda x: x * 2), "CustomTransforms"),
        (nn.Dropout(0.5), "RandomBits"),
        (lambda x: x * x.max().item(), r"\.item\(\)"),
        (lambda x: {"logits": x}, "dict"),
        (nn.Linear(3, 2), "input of shape"),
    ],
)
def test_what_cannot_be_expressed_is_refused_by_name(function, named):
    with pytest.raises(FedmlxError, match=rf"{named}.*\.safetensors"):
        to_onnx(Model(lambda x, inner: inner(x), function), mx.zeros((2, 4)), {})


BATCH_DEPENDENT = {
    "a mean over the batch": lambda x: x - x.mean(0),
    "the first rows": lambda x: x[:16],
    "all rows but one": lambda x: x[1:],
    "the rows reversed": lambda x: x[::-1],
    "a split of the rows": lambda x: mx.split(mx.concatenate([x, -x]), 2),
    "a loop over rows": lambda x: mx.stack([row * 2 for row in x]),
    "a branch for large batches": lambda x: x * 2 if x.shape[0] > 256 else x + 2,
    "a branch for one row": lambda x: x * 2 if x.shape[0] == 1 else x * 3,
    "batch statistics": nn.BatchNorm(4, track_running_stats=False),
}


@pytest.mark.parametrize("name", BATCH_DEPENDENT)
def test_a_graph_that_depends_on_the_batch_size_is_refused(name):
    with pytest.raises(FedmlxError, match=r"depends on the batch size.*\.safetensors"):
        to_onnx(trained(BATCH_DEPENDENT[name]), mx.zeros((2, 4)), {})
