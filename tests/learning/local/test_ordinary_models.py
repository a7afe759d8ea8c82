"""Trees, frozen parts, state, batches and schemas that MLX allows, and that are honoured or named."""

import itertools
import random
from dataclasses import dataclass
from random import gauss

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import msgspec
import numpy as np
import pytest

from fedmlx import FedmlxError, Schema, Task, export, parameters, simulate
from fedmlx.layout import Layout
from fedmlx.learning import tensor_roles
from fedmlx.learning.local.learner import Learner
from tests.learning.test_model_state import changed, flat
from tests.learning.test_optimizers import X, Y, alone, descend
from tests.support import linear
from tests.support.rig import rig, virtual


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


async def federated(task, total=1, data=(X, Y), **tables):
    return await simulate(task, {"c": data}, linear.config(total, rounds={"min_clients": 1}, **tables))


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({"z": lambda: mx.array([1j])}, "z is complex"),
        ({"z": lambda: mx.zeros(1, mx.float64, stream=mx.cpu)}, "z is float64"),
        ({"z": lambda: {"a.b": mx.zeros(1), "a": {"b": mx.zeros(1)}}}, r"z\.a\.b is the name of two tensors"),
        ({"shared/z": lambda: mx.zeros(1)}, "shared/z has a name that fedmlx keeps"),
        ({"z:places": lambda: mx.zeros(1)}, "z:places has a name that fedmlx keeps"),
        ({"z": lambda: (nn.Linear(1, 1, bias=False),)}, r"z\.0\.weight is in a tuple"),
    ],
)
async def test_a_tensor_that_cannot_be_federated_is_refused_by_name(extra, words):
    with pytest.raises(FedmlxError, match=words):
        await federated(Task(changed(**extra), linear.loss))


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({"_z": lambda: nn.Linear(1, 1, bias=False)}, "_z.weight will not be trained"),
        ({"z": lambda: (mx.zeros(1),)}, "z.0 will not be trained"),
        ({"z": lambda: [mx.zeros(1)] * 2}, "z.0 and z.1 start as one array"),
        ({"z": lambda: (nn.Linear(1, 1).freeze(), 3), "y": lambda: nn.SinusoidalPositionalEncoding(4)}, None),
        ({"z": lambda: [nn.Linear(1, 1)] * 2}, None),
    ],
)
async def test_what_mlx_leaves_out_or_unties_is_named_once(caplog, extra, words):
    await simulate(Task(changed(**extra), linear.loss), linear.SHARDS, linear.config(2))
    assert [words in warning for warning in warnings(caplog)] == ([True] if words else [])


@pytest.mark.parametrize("compression", ["none", "int4", "topk:0.5"])
async def test_odd_names_and_shapes_are_trained_compressed_and_exported(tmp_path, compression):
    odd = {"file": mx.ones(()), "step": mx.ones(1), "z": {"2020": mx.ones(1), 5: mx.ones(1), "a.b/c": mx.ones((0, 2))}}
    odd["packed"] = nn.QuantizedLinear(64, 2)

    def loss(model, x, y):
        return model.file + model.step.sum() + model.z["2020"].sum() + model.z[5].sum() + model.z["a.b/c"].sum()

    task = Task(changed(**{name: lambda value=value: value for name, value in odd.items()}), loss)
    packed, lossy = flat(odd["packed"]), {"compression": compression}
    model = (await federated(task, client=lossy, server={"optimizer": "sgd"} | lossy)).model
    for suffix in ("npz", "safetensors"):
        export.write(task, model, path := tmp_path / f"model.{suffix}", {}, None)
        found = mx.load(str(path))
        assert [found[name].item() for name in ("file", "step", "z.2020", "z.5")] == pytest.approx([0.9] * 4)
        assert found["z.a.b/c"].shape == (0, 2)
        assert all(mx.array_equal(found[f"packed.{name}"], value) for name, value in packed.items())


async def test_a_layer_that_is_personal_under_one_of_its_names_never_leaves_the_client(tmp_path):
    def model():
        layer = nn.Linear(3, 3)
        return nn.Sequential(layer, layer, nn.Linear(3, 1))

    await simulate(Task(model, linear.loss, personal="layers.0"), linear.SHARDS, linear.config(1), state=tmp_path)
    assert mx.array_equal(*(parameters(tmp_path, number)["layers.1.weight"] for number in (0, 1)))


def pretrained(rest):
    def model():
        norm = nn.BatchNorm(3)
        norm.running_mean = mx.array([0.1, 0.2, 0.3])
        return nn.Sequential(nn.Linear(3, 3).freeze(), rest(norm), nn.Linear(3, 1))

    return model


@pytest.mark.parametrize(
    "tables",
    [
        {"client": {"optimizer": "adamw", "weight_decay": 0.5, "mixed_precision": True, "compression": "int8"}},
        {"server": {"optimizer": "adamw", "weight_decay": 0.5, "compression": "int4"}},
        {"privacy": {"clip_norm": 1, "denominator": 1, "noise_multiplier": 1}},
        {"privacy": {"clip_norm": 1, "denominator": 1, "noise_multiplier": 1, "noise": "client"}},
    ],
)
async def test_frozen_layers_keep_every_bit_with_their_statistics(tmp_path, tables):
    config = linear.config(2, rounds={"min_clients": 1}, **tables)
    await simulate(Task(pretrained(nn.Module.freeze), linear.loss), {"c": (X, Y)}, config, state=tmp_path)
    first, final = parameters(tmp_path, 0), parameters(tmp_path)
    assert [name for name in first if not mx.array_equal(first[name], final[name])] == [
        "layers.2.bias",
        "layers.2.weight",
    ]


async def test_a_layer_put_in_eval_mode_stays_in_it_and_a_pattern_thaws_frozen_statistics():
    norm = (await federated(Task(pretrained(nn.Module.eval), linear.loss))).model.layers[1]
    assert norm.running_var.tolist() == [1, 1, 1] and norm.weight.tolist() != [1, 1, 1]
    norm = (await federated(Task(pretrained(nn.Module.freeze), linear.loss, averaged="*.running_*"))).model.layers[1]
    assert norm.running_var.tolist() != [1, 1, 1] and norm.weight.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("make", "keep", "words"),
    [
        (lambda: optim.SGD(optim.step_decay(0.05, 0.5, 100)), False, "learning_rate"),
        (lambda: optim.Adam(0.01), False, "m, step, v"),
        (lambda: optim.SGD(0.05), False, None),
        (lambda: optim.Adam(0.01), True, None),
    ],
)
async def test_an_optimizer_of_the_tasks_own_that_starts_again_is_named_once(caplog, make, keep, words):
    task = Task(linear.model, linear.loss, optimizer=make)
    await simulate(task, linear.SHARDS, linear.config(2, client={"keep_optimizer": keep}))
    assert [words in each and "keep_optimizer" in each for each in warnings(caplog)] == ([True] if words else [])


async def test_a_kept_optimizer_carries_its_schedule_on_and_its_own_update_is_called():
    class Halving(optim.SGD):
        def update(self, model, gradients):
            super().update(model, {name: value / 2 for name, value in gradients.items()})

    task = Task(linear.model, linear.loss, optimizer=lambda: Halving(optim.exponential_decay(0.16, 0.5)))
    weights, _ = await alone({"keep_optimizer": True}, 2, task)
    np.testing.assert_allclose(weights, descend([0.08, 0.04, 0.02, 0.01]), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "start"), [("count", lambda: mx.array(0)), ("_count", lambda: mx.array(0)), ("count", int)]
)
async def test_a_counter_that_is_not_kept_is_named_once(caplog, name, start):
    def loss(model, x, y):
        setattr(model, name, getattr(model, name) + 1)
        return linear.loss(model, x, y)

    await simulate(Task(changed(**{name: start}), loss), linear.SHARDS, linear.config(2))
    (warning,) = warnings(caplog)
    assert f"{name}, which" in warning


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(("start", "personal"), [(0.0, ()), (0, "count")])
async def test_a_counter_that_is_trainable_or_personal_counts_on(caplog, start, personal, mixed):
    def loss(model, x, y):
        model.count += 1
        return 0 * linear.loss(model, x, y) + mx.stop_gradient(model.count)

    task = Task(changed(count=lambda: mx.array(start)), loss, personal=personal)
    history = (await federated(task, 3, client={"mixed_precision": mixed})).history
    assert [row["metrics"]["train_loss"] for row in history] == [1.5, 3.5, 5.5] and not warnings(caplog)


@pytest.mark.parametrize("own", [False, True])
async def test_a_row_that_is_left_over_joins_the_batch_before_it_under_batch_norm(own):
    def batches(data, size, rng):
        return ({"x": data[0][rows], "y": data[1][rows]} for rows in (slice(10), slice(10, None)))

    def loss(model, *batch):
        return linear.loss(model, *(batch[0].values() if own else batch))

    task = Task(
        lambda: nn.Sequential(nn.BatchNorm(3, momentum=1.0), nn.Linear(3, 1)), loss, batches=batches if own else None
    )
    norm = (await federated(task, data=(mx.array(X), mx.array(Y)), client={"batch_size": 10})).model.layers[0]
    np.testing.assert_allclose([norm.running_mean, norm.running_var], [X.mean(0), X.var(0, ddof=1)], atol=1e-6)
    with pytest.raises(FedmlxError, match="client c has only batches of one row"):
        await federated(Task(task.model, linear.loss), client={"batch_size": 1})


@pytest.mark.parametrize("name", ["adam", "adamw", "adamax", "rmsprop", "adagrad", "adadelta", "adafactor"])
async def test_float16_trains_as_float32_does_under_optimizers_that_square_the_gradient(name):
    async def trained(dtype):
        task = Task(lambda: linear.model().apply(lambda value: value.astype(dtype)), linear.loss)
        client = {"optimizer": name, "learning_rate": 0.01, "keep_optimizer": True}
        return (await federated(task, 2, (X * [1, 1e-4, 0], Y), client=client)).model

    half = await trained(mx.float16)
    assert half.weight.dtype == mx.float16
    np.testing.assert_allclose(linear.vector(half), linear.vector(await trained(mx.float32)), atol=2e-3)


@dataclass
class Rows:
    x: mx.array
    y: mx.array


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x, y: {"scale": mx.ones(2), "in": {"x": x}, "y": y}, lambda batch: (batch["in"]["x"], batch["y"])),
        (lambda x, y: ([x, x], y), lambda both, y: (both[0], y)),
        (lambda x, y: (0.5, "name", x, y), lambda _, __, x, y: (x, y)),
        (Rows, lambda batch: (batch.x, batch.y)),
    ],
)
async def test_nested_batches_weigh_by_their_rows(wrap, unwrap):
    task = Task(
        linear.model,
        lambda model, *batch: linear.loss(model, *unwrap(*batch)),
        metrics=lambda model, *batch: {"y": unwrap(*batch)[1].mean()},
        batches=lambda data, *_: (
            wrap(*(mx.array(part[rows]) for part in data)) for rows in (slice(8), slice(8, None))
        ),
    )
    result = await federated(task, client={"accumulate": 2}, evaluation={"data": (X, Y)})
    np.testing.assert_allclose(linear.vector(result.model), descend([0.05] * 2), atol=1e-6)
    assert result.history[0]["metrics"]["y"] == pytest.approx(Y.mean())


async def test_nested_data_is_counted_and_held_out_by_rows():
    def train(model, data, context):
        return {"aligned": data["in"]["text"] == [str(row) for row in data["y"]]}

    data = {"in": {"text": [str(row) for row in range(20)]}, "y": np.arange(20)}
    (row,) = (await federated(Task(linear.model, train=train), data=data, evaluation={"validation": 0.25})).history
    assert row["clients"][0]["examples"] == 15 and row["metrics"]["train_aligned"] == 1


def noises():
    generator, counter, calls = np.random.default_rng(0), itertools.count(), []

    def imported():
        import secrets

        return secrets.randbits(20)

    @dataclass(slots=True)
    class Annealed:
        steps: int = 0

        def __call__(self):
            self.steps += 1
            return self.steps

    return {
        "numpy": lambda: np.random.rand(),
        "fresh": lambda: np.random.default_rng().random(),
        "generator": lambda: generator.random(),
        "module": lambda: random.random(),
        "function": lambda: gauss(0, 1),
        "imported": imported,
        "iterator": lambda: next(counter),
        "list": lambda: calls.append(0) or len(calls),
        "attribute": Annealed(),
    }


@pytest.fixture
def compiles_soon(monkeypatch):
    monkeypatch.setattr("fedmlx.learning.local.trainer._STEPS_BEFORE_COMPILING", 0)
    monkeypatch.setattr("platform.machine", lambda: "x86_64")


@pytest.mark.parametrize("kind", noises())
async def test_auto_does_not_compile_a_loss_that_python_makes_differ(compiles_soon, kind):
    noise = noises()[kind]
    task = Task(linear.model, lambda model, x, y: 0 * linear.loss(model, x, y) + noise())
    history = (await federated(task, 4)).history
    assert len({row["metrics"]["train_loss"] for row in history}) == 4


async def test_auto_notices_a_value_that_other_code_changes_between_rounds(compiles_soon):
    level, epochs = {"now": 0}, itertools.count()

    def batches(data, size, rng):
        yield data
        level["now"] = max(0, next(epochs) - 2)

    task = Task(linear.model, lambda model, x, y: 0 * linear.loss(model, x, y) + level["now"], batches=batches)
    history = (await federated(task, 6, client={"epochs": 1})).history
    losses = [row["metrics"]["train_loss"] for row in history]
    assert losses[:3] == [0, 0, 0] and losses[3] < losses[4] < losses[5]


async def test_auto_compiles_a_model_that_only_starts_from_numpy(compiles_soon, caplog):
    class Options(dict):
        __getattr__ = dict.__getitem__

    options = Options(scale=2)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.drop = mx.array(np.random.default_rng(0).normal(size=(3, 1))), nn.Dropout(0.1)

        def __call__(self, x):
            return self.drop(x) @ self.weight / np.sqrt(options.scale).item()

    caplog.set_level("INFO")
    await federated(Task(Model, linear.loss), 2)
    assert "round 2" in caplog.text and "without mx.compile" not in caplog.text


async def test_compiling_on_request_says_what_it_freezes(caplog):
    await alone({"compile": True}, 2, Task(linear.model, lambda *given: linear.loss(*given) + np.random.rand()))
    (warning,) = warnings(caplog)
    assert "client.compile is true" in warning and "numpy.random" in warning


OURS = {"features": ["age", "dose", "sex"], "label": "cured", "classes": [0, 1]}


@pytest.mark.parametrize(
    ("theirs", "words"),
    [
        ({"features": ["dose", "age", "sex"]}, r"features\[0\] is 'dose' here but 'age' at the coordinator"),
        ({"classes": [0, 1, 2]}, r"classes\[2\] is '2' here but missing"),
        ({"label": "died"}, "label is 'died' here but 'cured'"),
        ({"sequence": 8}, "sequence is '8' here"),
        ({"features": ("Age", "dose ", "sex"), "classes": np.array([0.0, 1.0])}, None),
    ],
)
@virtual
async def test_a_client_whose_schema_means_something_else_is_told_how(tmp_path, theirs, words):
    ours, theirs = (Task(linear.model, linear.loss, schema=Schema(**OURS | more)) for more in ({}, theirs))
    async with rig(tmp_path, linear.config(1, rounds={"min_clients": 1}), ours) as fleet:
        agent = await fleet.agent("c", task=theirs)
        if words:
            with pytest.raises(FedmlxError, match=words):
                await agent
        else:
            await agent
        assert await fleet.cohorts() == ([] if words else ["c"])


def test_a_layout_from_a_release_that_sends_no_schema_still_matches():
    task = Task(linear.model, linear.loss, schema=Schema(**OURS))
    sent = msgspec.to_builtins(tensor_roles.describe(task, linear.model(), []))
    del sent["schema"]
    assert Learner(task, 0, []).compare(msgspec.convert(sent, Layout), []) == []


@pytest.mark.parametrize("value", ["text", None, {"m": mx.zeros(1)}, [[1], [1, 2]], 10**30])
@pytest.mark.parametrize("place", ["state", "extras", "shared", "statistic"])
async def test_what_is_no_array_is_refused_by_its_key(place, value):
    def train(model, data, context):
        if place in ("state", "extras"):
            getattr(context, place)["note"] = value

    def rule(updates, context):
        context.shared["note"] = value if place == "shared" else 0
        return {name: updates[0].delta(name) for name in context.names}

    sums = {"note": value if place == "statistic" else 0}
    task = Task(linear.model, train=train, statistics=lambda data: sums, prepare=lambda *_: None)
    with pytest.raises(FedmlxError, match=rf"{place}.'note'.* must be a number or an array"):
        await federated(task, aggregation={"rule": rule})
