import asyncio
import math

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from fedmlx import FedmlxError, Task, parameters, simulate
from fedmlx.concurrency import stop
from fedmlx.learning.compression import codec, compress
from tests.support import linear
from tests.support.rig import rig, until, virtual

SETTINGS = ["fp16", "int8", "int4", "topk:0.05"]
ALONE = {"min_clients": 1}


def seen(setting, values):
    return compress(codec(setting), "w", np.asarray(values, np.float32))[1]


def test_the_codes_give_what_is_worked_by_hand():
    values = [14, -14, 2.9, -3.1, 0.9]
    assert seen("int4", values).tolist() == [14, -14, 2, -4, 0]
    assert seen("int8", [254, 2.9, -3.1]).tolist() == [254, 2, -4]
    assert seen("topk:0.5", values).tolist() == pytest.approx([14, -14, 0, -3.1, 0])
    assert seen("fp16", [1 + 2**-12]).tolist() == [1]
    assert seen("int4", [7000] + [0] * 255 + [7, 1]).tolist()[-2:] == [7, 1]  # each block has its own scale


@given(
    arrays(
        np.float32,
        array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=40),
        elements=st.floats(-1e4, 1e4, width=32),
    ),
    st.sampled_from(SETTINGS),
)
def test_any_tensor_is_coded_in_the_declared_parts_within_the_codes_error(values, setting):
    parts, result = compress(codec(setting), "", values)
    assert {name: part.shape for name, part in parts.items()} == {
        n: s for n, (s, _) in codec(setting).parts(values.shape).items()
    }
    step = {"fp16": 2**-11, "int8": 0.5 / 127, "int4": 0.5 / 7, "topk:0.05": 1}[setting]
    assert result.shape == values.shape and result.dtype == np.float32
    assert np.abs(result - values).max(initial=0) <= 1.001 * step * np.abs(values).max(initial=0) + 1e-7


@pytest.mark.parametrize("bad", [mx.nan, mx.inf])
@pytest.mark.parametrize("setting", SETTINGS)
async def test_compression_does_not_hide_a_diverged_update(setting, bad):
    task = Task(linear.model, train=lambda model, *_: setattr(model, "weight", mx.array([[1, bad, 2]])))
    with pytest.raises(FedmlxError, match=r"weight.* holds NaN or infinity"):
        await simulate(task, linear.SHARDS, linear.config(client={"compression": setting}))


@virtual
async def test_a_place_outside_the_tensor_is_refused(tmp_path):
    async with rig(tmp_path, linear.config(rounds=ALONE, client={"compression": "topk:0.1"})) as fleet:
        parts = {f"{name}:places": np.array([place], np.uint32) for name, place in (("weight", 3), ("bias", 0))}
        parts |= {f"{name}:values": np.ones(1, np.float32) for name in ("weight", "bias")}
        puppet = await fleet.puppet("p")
        puppet.send(update := puppet.update(await puppet.assignment(), safetensors.numpy.save(parts)))
        assert "weight:places holds a value of size 3" in (await puppet.verdict(update.token)).reason


@virtual
@pytest.mark.usefixtures("either_way")
async def test_error_feedback_survives_a_restart_and_a_refused_update(tmp_path):
    calls = []

    def train(model, data, context):
        calls.append(context.round)
        model.weight = model.weight + mx.array([[7, 3, math.nan if len(calls) == 3 else 0]])

    # Only the largest entry is sent, and the second is owed 3, 6, and then 9, which is more than 7.
    config = linear.config(3, rounds=ALONE, client={"compression": "topk:0.1"})
    async with rig(tmp_path, config, Task(linear.model, train=train)) as fleet:
        agent = await fleet.agent("a", seconds=1)
        await until(fleet.rounds_done)
        await stop(agent)
        await fleet.agent("a")
        np.testing.assert_allclose(await fleet.weights() - linear.START, [14, 9, 0, 0], atol=1e-5)
    assert calls == [1, 2, 3, 3]


def wandering(dtype, received):
    def model():
        made = nn.Sequential(nn.Linear(200, 200), nn.BatchNorm(200))
        made.set_dtype(dtype)
        return made

    def train(model, data, context):
        received[context.round, context.name] = model.layers[0].weight, model.layers[1].running_mean
        model.apply(lambda value: value + (0.01 * mx.random.normal(value.shape)).astype(dtype))

    return Task(model, train=train)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("setting", SETTINGS)
async def test_every_client_holds_exactly_the_published_weights_however_far_behind(tmp_path, caplog, setting, dtype):
    received, server = {}, {"optimizer": "sgd", "compression": setting}
    await simulate(
        wandering(dtype, received), linear.SHARDS, linear.config(8, server, rounds={"max_clients": 2}), state=tmp_path
    )
    for (number, _), (weight, mean) in received.items():
        published = parameters(tmp_path, number - 1)
        assert mx.array_equal(weight, published["layers.0.weight"]) and mx.array_equal(
            mean, published["layers.1.running_mean"]
        )
    assert {(number - 1, name) in received for number, name in received if number > 1} == {True, False}
    assert not caplog.records


@pytest.mark.usefixtures("either_way")
async def test_int4_sends_seven_times_fewer_bytes_each_way():
    async def last_round(setting):
        config = linear.config(3, {"compression": setting}, client={"compression": setting})
        return (
            await simulate(
                Task(lambda: nn.Linear(400, 400), train=lambda m, *_: m.apply(mx.sin) and None), linear.SHARDS, config
            )
        ).history[-1]

    plain, coded = await last_round("none"), await last_round("int4")
    assert plain["bytes_up"] > 7 * coded["bytes_up"] and plain["bytes_down"] > 7 * coded["bytes_down"] > 0


@pytest.mark.usefixtures("either_way")
async def test_what_the_difference_loses_is_sent_later_even_after_a_restart(tmp_path):
    task = Task(linear.model, train=lambda model, *_: setattr(model, "weight", model.weight + mx.array([[7, 3, 0]])))
    for total in (1, 3):
        config = linear.config(total, {"optimizer": "sgd", "compression": "topk:0.1"})
        result = await simulate(task, linear.SHARDS, config, state=tmp_path)
    np.testing.assert_allclose(linear.vector(result.model) - linear.START, [14, 9, 0, 0], atol=1e-5)


@virtual
async def test_a_client_whose_copy_is_damaged_fetches_the_whole_model(tmp_path, caplog):
    config = linear.config(2, {"optimizer": "sgd", "compression": "int8"}, rounds=ALONE)
    async with rig(tmp_path, config) as fleet:
        agent = await fleet.agent("a", seconds=1, output=tmp_path / "out.npz")
        await asyncio.sleep(0.5)
        mx.save_safetensors(str(tmp_path / "home-a/model.safetensors"), {"weight": mx.ones((1, 3)), "bias": mx.ones(1)})
        await agent
        np.testing.assert_array_equal(linear.vector(mx.load(str(tmp_path / "out.npz"))), await fleet.weights())
    assert "fetching the whole model" in caplog.text


@pytest.mark.parametrize("share", [0.0001, 0.3, 1.0])
def test_any_stretch_of_a_top_k_tensor_can_be_decoded_alone(share):
    code, values = codec(f"topk:{share}"), np.random.default_rng(0).standard_normal(30_000, np.float32)
    parts = code.encode(values)
    expected = np.where(np.isin(np.arange(values.size), parts[":places"]), values, 0)
    for start in range(0, values.size, 256):
        stop = min(start + 512, values.size)
        found = code.decode(lambda suffix, a, b: parts[suffix][a:b], values.size, start, stop)
        np.testing.assert_array_equal(found, expected[start:stop])
