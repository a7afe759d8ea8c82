"""Small tensors are screened, folded and stepped in bundles, which must come to the same as one at a time."""

import json
import resource

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import psutil
import pytest

from fedmlx import Task
from fedmlx.config import parse
from fedmlx.config.optimizers import OPTIONS
from fedmlx.learning import compression, optimizers, tensors
from fedmlx.learning.server import screening, step
from fedmlx.learning.server.contribution import Contribution
from fedmlx.learning.server.global_model import Diverged, GlobalModel
from fedmlx.learning.server.tensor_file import TensorFile

SMALL = {"a": (3, 5), "b": (257,), "mean": (4,), "one": (), "c": (2, 3, 7), "d": (256,), "e": (256,), "f": (3,)}
# Enough for two threads, with one number left over after its last whole block.
SHAPES = SMALL | {"large": (2**20 + 1,)}
SGD = {"optimizer": "sgd"}


def drawn(rng, shapes):
    return {name: np.asarray(rng.standard_normal(shape, np.float32)) for name, shape in shapes.items()}


def model(shapes, **tables):
    """It starts at zero. `mean` is averaged, and the others are trained."""

    def made():
        module = nn.Module()
        for name, shape in shapes.items():
            module[name] = mx.zeros(shape)
        return module

    return GlobalModel(Task(made, lambda model, x: x, averaged=["mean"]), parse(tables))


def packed(arrays, backwards=False):
    """A safetensors file with its data in a chosen order."""
    header, data = {}, b""
    for name, array in reversed(arrays.items()) if backwards else arrays.items():
        dtype, offsets = f"{array.dtype.kind.upper()}{8 * array.itemsize}", [len(data), len(data) + array.nbytes]
        header[name], data = {"dtype": dtype, "shape": array.shape, "data_offsets": offsets}, data + array.tobytes()
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def coded(changes, setting):
    """The arrays of an update, and the changes that they stand for."""
    parts, seen = {}, {}
    for name, change in changes.items():
        own, seen[name] = compression.compress(compression.codec("none" if name == "mean" else setting), name, change)
        parts |= own
    return parts, seen


def taken(server, sources, setting="none", before=None, number=1, scale=1.0):
    usual = {"round": number, "version": 1, "compression": setting, "examples": 1, "metrics": {}, "validation": {}}
    usual |= {"size": 0, "signed": b"", "offered": 0, "seconds": 0}
    sent = [Contribution(client=str(n), token=str(n), tensors=source, **usual) for n, source in enumerate(sources)]
    return step.take(step.Round(number, server, before or server.begin()[0], sent, len(sent), 0.0), scale)


@pytest.mark.parametrize("setting", ["none", "fp16", "int8", "int4", "topk:0.3"])
def test_the_fold_has_the_bits_of_one_tensor_at_a_time_in_whatever_order_they_lie(tmp_path, setting):
    rng, sources, seen = np.random.default_rng(0), [], []
    for n in range(11):
        parts, changes = coded(drawn(rng, SHAPES), setting)
        (path := tmp_path / str(n)).write_bytes(content := packed(parts, backwards=n % 2))
        sources.append(path if n % 3 else memoryview(content))
        seen.append(changes)
    combined = taken(model(SHAPES, server=SGD), sources, setting)
    stacks, shares = [np.stack([own[name].reshape(-1) for own in seen]) for name in SHAPES], np.full(11, 1 / 11, "f4")
    for name, stack in zip(SHAPES, stacks, strict=True):
        blocks = [stack[:, start : start + 2**16].copy() for start in range(0, stack.shape[1], 2**16)]
        mean = np.concatenate([np.einsum("i,ij->j", shares, block) for block in blocks])
        np.testing.assert_array_equal(combined.checkpoint.weights[name], mean.reshape(SHAPES[name]), strict=True)
    rows = np.concatenate(stacks, axis=1, dtype=np.float64)
    norms, mean = np.linalg.norm(rows, axis=1), rows.mean(axis=0)
    angles = np.degrees(np.arccos(rows @ mean / norms / np.linalg.norm(mean)))
    np.testing.assert_allclose(combined.alignments, np.stack([norms, angles], axis=1), rtol=1e-4)


@pytest.mark.parametrize(
    "table",
    [{"optimizer": name} for name in OPTIONS] + [SGD | {"momentum": 0.9}, {"bias_correction": False}, {"clip_norm": 1}],
    ids=str,
)
def test_the_step_has_the_bits_of_the_optimizer_on_the_models_own_tensors(table):
    rng, server, checkpoint = np.random.default_rng(0), model(SHAPES, server=table), None
    settings, weights = server.config.server, {name: mx.zeros(SHAPES[name]) for name in SHAPES if name != "mean"}
    optimizer = optimizers.build(settings, settings.learning_rate)
    for number in (1, 2, 3):
        changes = drawn(rng, SHAPES)
        checkpoint = taken(server, [packed(changes)], before=checkpoint, number=number).checkpoint
        with mx.stream(mx.cpu):
            gradients = {name: -mx.array(changes[name]) for name in weights}
            gradients = optim.clip_grad_norm(gradients, 1)[0] if "clip_norm" in table else gradients
            weights = optimizer.apply_gradients({"tensors": gradients}, {"tensors": weights})["tensors"]
    state = tensors.prefixed(f"optimizer/{settings.optimizer}/", tensors.flatten(optimizer.state))
    assert checkpoint.training.keys() == state.keys()
    for name, value in (weights | state).items():
        np.testing.assert_array_equal((checkpoint.weights | checkpoint.training)[name], value, name, strict=True)


def test_a_scale_multiplies_the_change_to_trained_tensors_alone():
    changes = drawn(np.random.default_rng(0), SMALL)
    weights = taken(model(SMALL, server=SGD), [packed(changes)], scale=4).checkpoint.weights
    for name, change in changes.items():
        np.testing.assert_array_equal(weights[name], change if name == "mean" else 4 * change)


def test_a_step_that_overflows_names_the_tensor_within_its_bundle():
    changes = {name: np.full(shape, 1e14 if name == "d" else 0, np.float32) for name, shape in SMALL.items()}
    with pytest.raises(Diverged, match="would leave NaN or infinity in d;"):
        taken(model(SMALL, server=SGD | {"learning_rate": 1e30}), [packed(changes)])


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize(
    ("setting", "part", "value", "words"),
    [
        ("none", "e", np.nan, "e holds NaN or infinity"),
        ("none", "e", -1e16, "e holds a value of size 1e+16"),
        ("int8", "e:scales", 1e14, "e:scales holds a value of size 1e+14"),
        ("topk:0.3", "e:places", 256, "e:places holds a value of size 256"),
        ("topk:0.3", "e:places", 0, "e:places is not in rising order"),
    ],
)
def test_a_fault_within_a_bundle_is_found_and_named_under_a_header_that_is_known(
    setting, part, value, words, backwards
):
    layout, (parts, _) = model(SMALL).layout, coded(drawn(np.random.default_rng(0), SMALL), setting)
    assert screening.fault_of_update(TensorFile.checked(packed(parts, backwards)), layout, setting) is None
    parts[part][-1] = value
    assert str(screening.fault_of_update(TensorFile.checked(packed(parts, backwards)), layout, setting)).startswith(
        words
    )


def test_a_round_may_have_more_updates_than_the_process_may_open_files(tmp_path):
    paths, shapes = [tmp_path / str(n) for n in range(256)], {"mean": (2,), "a": (2,), "b": (2,)}
    for n, path in enumerate(paths):
        path.write_bytes(packed({name: np.full(2, n, np.float32) for name in shapes}, backwards=n % 2))
    server, limits = model(shapes, server=SGD), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 64, limits[1]))
    try:
        weights = taken(server, paths).checkpoint.weights
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert weights["b"].tolist() == [127.5, 127.5]
