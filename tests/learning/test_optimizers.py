"""Optimizers, schedules and the rest of the training stack, on the server and on clients."""

import platform

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest

from fedmlx import FedmlxError, Task, parameters, simulate
from fedmlx.config import parse
from fedmlx.config.optimizers import OPTIONS
from fedmlx.learning import schedules
from fedmlx.learning.optimizers import Yogi
from tests.support import linear

X, Y = linear.SHARDS["c"]
ALONE = {"min_clients": 1}


async def alone(client, total=1, task=linear.task, **tables):
    """Under plain averaging, one client's federation is its own training."""
    result = await simulate(task, {"c": (X, Y)}, linear.config(total, client=client, rounds=ALONE, **tables))
    return linear.vector(result.model), result.history


def descend(rates, start=linear.START, gradient=lambda w: linear.gradient(w, X, Y)):
    for rate in rates:
        start = start - rate * gradient(start)
    return start


def adamw(rounds, keep, rate=0.01, decay=0.1):
    """Algorithm 2 of Loshchilov and Hutter, as PyTorch implements it, for two steps a round."""
    w = linear.START
    for number in range(rounds):
        if not keep or not number:
            m = v = t = 0
        for _ in range(2):
            g, t = linear.gradient(w, X, Y), t + 1
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            w = w * (1 - rate * decay) - rate * (m / (1 - 0.9**t)) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
    return w


def test_yogi_equals_reddi_et_al_worked_by_hand():
    yogi, w = Yogi(0.1, betas=(0.5, 0.75), eps=0.5), {"w": mx.array([1.0])}
    # v starts at 0.25. g = 2: m = 1, and v < g², so v = 0.25 + 0.25 * 4 = 1.25.
    w = yogi.apply_gradients({"w": mx.array([2.0])}, w)
    assert w["w"].item() == pytest.approx(first := 1 - 0.1 * 1 / (1.25**0.5 + 0.5))
    # g = -0.5: m = 0.25, and v > g², so v = 1.25 - 0.25 * 0.25 = 1.1875.
    w = yogi.apply_gradients({"w": mx.array([-0.5])}, w)
    assert w["w"].item() == pytest.approx(first - 0.1 * 0.25 / (1.1875**0.5 + 0.5))


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("name", OPTIONS)
async def test_with_each_optimizer_a_resumed_run_equals_one_that_never_stopped(tmp_path, name, dtype):
    def model():
        layers = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
        layers.set_dtype(dtype)
        return layers

    async def run(total, state):
        table = {"optimizer": name, "schedule": {"kind": "cosine", "rounds": 6, "warmup": 2}}
        table |= {"momentum": 0.5} if name == "sgd" else {}
        config = {"rounds": {"total": total}, "server": table, "client": table | {"keep_optimizer": True, "steps": 3}}
        await simulate(Task(model, linear.loss), linear.SHARDS, config, state=tmp_path / state)
        return parameters(tmp_path / state)

    halfway = await run(2, "stopped")
    resumed, straight = await run(4, "stopped"), await run(4, "straight")
    assert all(value.dtype == dtype and mx.array_equal(value, straight[key]) for key, value in resumed.items())
    assert not all(mx.array_equal(value, halfway[key]) for key, value in resumed.items())


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("keep", [False, True])
async def test_client_adamw_corrects_bias_decouples_decay_and_starts_fresh_unless_kept(keep, compiled):
    client = {"optimizer": "adamw", "learning_rate": 0.01, "weight_decay": 0.1, "keep_optimizer": keep}
    np.testing.assert_allclose((await alone(client | {"compile": compiled}, 3))[0], adamw(3, keep), atol=2e-6)
    assert np.abs(adamw(3, keep) - adamw(3, not keep)).max() > 2e-5


async def test_clients_start_fresh_even_when_the_task_hands_out_one_optimizer():
    shared = optim.SGD(0.05, momentum=0.9)
    own = await simulate(Task(linear.model, linear.loss, optimizer=lambda: shared), linear.SHARDS, linear.config(1))
    changes = []
    for x, y in linear.SHARDS.values():
        first = linear.gradient(linear.START, x, y)
        changes.append(-0.05 * len(x) * (1.9 * first + linear.gradient(linear.START - 0.05 * first, x, y)))
    np.testing.assert_allclose(linear.vector(own.model), linear.START + sum(changes) / 18, atol=1e-6)


@pytest.mark.parametrize(
    ("schedule", "reference"),
    [
        ({"kind": "step", "factor": 0.5, "every": 3}, optim.step_decay(0.1, 0.5, 3)),
        ({"kind": "exponential", "factor": 0.9}, optim.exponential_decay(0.1, 0.9)),
        ({"kind": "cosine", "end": 0.01}, optim.cosine_decay(0.1, 12, 0.01)),
        ({"kind": "linear", "rounds": 8}, optim.linear_schedule(0.1, 0, 8)),
        (
            {"kind": "cosine", "warmup": 4},
            optim.join_schedules([optim.linear_schedule(0.025, 0.1, 3), optim.cosine_decay(0.1, 8)], [4]),
        ),
        (
            [{"kind": "linear", "rounds": 5, "end": 0.04}, {"kind": "constant", "rounds": 2}, {"kind": "cosine"}],
            optim.join_schedules([optim.linear_schedule(0.1, 0.04, 5), optim.cosine_decay(0.04, 5)], [7]),
        ),
    ],
)
def test_schedules_agree_with_mlxs(schedule, reference):
    config = parse({"rounds": {"total": 12}, "server": {"learning_rate": 0.1, "schedule": schedule}})
    rates = [schedules.rate(schedules.spanning(config.server, 12), done) for done in range(12)]
    np.testing.assert_allclose(rates, [reference(mx.array(done)).item() for done in range(12)], atol=1e-7)


@pytest.mark.parametrize("compiled", [False, True])
async def test_a_client_schedule_advances_with_each_step_also_inside_the_compiled_step(compiled):
    weights, _ = await alone({"steps": 2, "learning_rate": 0.08, "schedule": "linear", "compile": compiled}, total=2)
    np.testing.assert_allclose(weights, descend([0.08, 0.06, 0.04, 0.02]), atol=1e-6)


async def test_a_server_schedule_scales_each_rounds_step():
    weights, _ = await alone(
        {"epochs": 1}, 3, server={"optimizer": "sgd", "schedule": {"kind": "exponential", "factor": 0.5}}
    )
    np.testing.assert_allclose(weights, descend([0.05, 0.025, 0.0125]), atol=1e-6)


async def test_clipping_goes_by_the_global_norm_which_is_logged_on_both_sides():
    gradient = linear.gradient(linear.START, X, Y)
    direction = gradient / np.linalg.norm(gradient)
    weights, (row,) = await alone({"epochs": 1, "clip_norm": 0.5})
    np.testing.assert_allclose(weights, linear.START - 0.05 * 0.5 * direction, atol=1e-6)
    assert row["metrics"]["train_grad_norm"] == pytest.approx(np.linalg.norm(gradient), rel=1e-5)
    weights, (row,) = await alone({"epochs": 1}, server={"optimizer": "sgd", "clip_norm": 0.01})
    np.testing.assert_allclose(weights, linear.START - 0.01 * direction, atol=1e-6)
    assert row["metrics"]["server_grad_norm"] == pytest.approx(0.05 * np.linalg.norm(gradient), rel=1e-5)


async def test_accumulated_batches_of_unequal_size_make_one_full_batch():
    np.testing.assert_allclose((await alone({"batch_size": 4, "accumulate": 3}))[0], descend([0.05] * 2), atol=1e-6)


@pytest.mark.parametrize("compiled", [False, True])
async def test_fedprox_pulls_towards_each_rounds_own_start(compiled):
    expected = linear.START
    for _ in range(2):
        expected = descend([0.05] * 2, expected, lambda w, w0=expected: linear.gradient(w, X, Y) + 3 * (w - w0))
    np.testing.assert_allclose((await alone({"proximal": 3, "compile": compiled}, 2))[0], expected, atol=1e-6)


async def test_mixed_precision_computes_in_bfloat16_and_keeps_steps_too_small_for_it():
    seen = set()

    def loss(model, x, y):
        seen.add(model(x).dtype)
        return linear.loss(model, x, y)

    weights, _ = await alone({"mixed_precision": True, "learning_rate": 1e-5}, task=Task(linear.model, loss))
    np.testing.assert_allclose(weights - linear.START, descend([1e-5] * 2) - linear.START, rtol=0.03)
    assert seen == {mx.bfloat16}


async def test_steps_run_across_epochs_and_the_short_last_batch_is_kept():
    sizes = []

    def loss(model, x, y):
        sizes.append(len(x))
        return linear.loss(model, x, y)

    await alone({"steps": 5, "batch_size": 4, "compile": False}, task=Task(linear.model, loss))
    assert sizes == [4, 4, 3, 4, 4]


async def test_a_loss_that_cannot_be_compiled_trains_uncompiled(monkeypatch):
    monkeypatch.setattr("fedmlx.learning.local.trainer._STEPS_BEFORE_COMPILING", 2)
    task = Task(linear.model, lambda model, x, y: linear.loss(model, x, y) * (x.max().item() > -9))
    np.testing.assert_allclose((await alone({}, 3, task))[0], descend([0.05] * 6), atol=1e-6)


async def test_compiling_changes_no_bit_on_a_cpu_with_dropout_batch_norm_and_momentum():
    task = Task(lambda: nn.Sequential(nn.Linear(3, 4), nn.BatchNorm(4), nn.Dropout(0.3), nn.Linear(4, 1)), linear.loss)

    async def run(compiled):
        config = linear.config(3, client={"momentum": 0.9, "compile": compiled, "device": "cpu"})
        return [row["metrics"] for row in (await simulate(task, linear.SHARDS, config)).history]

    if platform.machine() != "x86_64":
        pytest.skip("only x86 changes over to a compiled step in mid-run")
    assert await run(True) == await run(False)


async def test_asking_for_a_gpu_gets_one_or_says_that_there_is_none():
    if mx.is_available(mx.Device(mx.gpu)):
        np.testing.assert_allclose((await alone({"device": "gpu"}))[0], descend([0.05] * 2), atol=1e-5)
    else:
        with pytest.raises(FedmlxError, match="finds no GPU"):
            await alone({"device": "gpu"})
