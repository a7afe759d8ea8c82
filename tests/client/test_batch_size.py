"""`--batch-size`: a device holds fewer rows at once, and the run comes to the same, or the owner is told."""

import asyncio
from collections import namedtuple
from dataclasses import dataclass, replace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from fedmlx import Agent, Coordinator, FedmlxError, Task, simulate
from fedmlx.learning import tensors
from tests.support import linear
from tests.support.rig import rig, virtual

X = np.random.default_rng(0).normal(size=(29, 3))
DATA = X, X[:, :1] ** 2
CONFIG = linear.config(2, client={"batch_size": 9}, rounds={"min_clients": 1}, evaluation={"validation": 0.3})


def capped(folder, task, data, most, config=CONFIG):
    results = []

    @virtual
    async def run():
        async with rig(folder, config, task) as fleet:
            await asyncio.gather(await fleet.agent("a", data, batch_size=most), fleet.running)
            results.append(await fleet.run.result())

    run()
    return results[0]


def assert_as_uncapped(result, task, data, config=CONFIG):
    whole = asyncio.run(simulate(task, {"a": data}, config))
    for name, value in tensors.flatten(whole.model.trainable_parameters()).items():
        np.testing.assert_allclose(tensors.flatten(result.model.parameters())[name], value, atol=2e-6)
    for ours, theirs in zip(result.history, whole.history, strict=True):
        assert ours["metrics"] == pytest.approx(theirs["metrics"], abs=1e-5) and "val_loss" in ours["metrics"]
        assert ours["clients"][0]["steps"] == theirs["clients"][0]["steps"]


async def test_an_agent_holds_no_more_rows_in_training_or_validation_and_gives_the_uncapped_result(tmp_path, caplog):
    held = set()

    def loss(model, x, y):
        held.add((model.training, len(x)))
        return linear.loss(model, x, y)

    task = Task(linear.model, loss, metrics=lambda model, x, y: {"error": mx.abs(model(x) - y).mean()})
    client = CONFIG["client"] | {"accumulate": 2, "clip_norm": 0.5, "momentum": 0.9, "proximal": 0.1}
    config = CONFIG | {"client": client, "broker": {"listen": "127.0.0.1:0"}}
    async with (
        Coordinator(task, config, state=tmp_path / "state") as coordinator,
        Agent(task, DATA, invite=await coordinator.invite(), name="a", batch_size=4),
    ):
        result = await coordinator.wait()
    assert {(True, 3), (False, 3)} <= held and max(rows for _, rows in held) == 3 and "--batch-size" not in caplog.text
    await asyncio.to_thread(assert_as_uncapped, result, task, DATA, config)


@dataclass(frozen=True)
class Labels:
    y: mx.array
    scale: mx.array  # the same for every row


Inputs = namedtuple("Inputs", "columns names")


def test_a_tasks_own_batches_are_cut_however_they_are_nested(tmp_path, caplog):
    def batches(data, size, rng):
        for rows in np.array_split(rng.permutation(len(data[0])), -(-len(data[0]) // size)):
            x, y = (part[mx.array(rows)] for part in data)
            yield {"inputs": Inputs(list(x.T), list(map(str, rows)))}, Labels(y, mx.array([2.0]))

    def loss(model, given, labels):
        assert len(given["inputs"].names) == len(labels.y)
        return linear.loss(model, mx.stack(given["inputs"].columns, 1), labels.y * labels.scale)

    task, data = Task(linear.model, loss, batches=batches), tuple(mx.array(part, mx.float32) for part in DATA)
    assert_as_uncapped(capped(tmp_path, task, data, 2), task, data)
    assert "--batch-size" not in caplog.text


def test_a_mean_over_some_of_the_terms_is_right_with_a_loss_count_and_warned_of_without(tmp_path, caplog):
    def loss(model, x, y):
        return (mx.square(model(x) - x) * (x > 0)).sum() / mx.maximum((x > 0).sum(), 1)

    task = Task(lambda: nn.Linear(3, 3), loss, loss_count=lambda x, y: (x > 0).sum())
    assert_as_uncapped(capped(tmp_path / "counted", task, DATA, 4), task, DATA)
    assert "--batch-size" not in caplog.text
    capped(tmp_path / "not", replace(task, loss_count=None), DATA, 4)
    assert caplog.text.count("not a mean over rows. If it is one over tokens, give a loss_count") == 1


@pytest.mark.parametrize("most", [1, 4])
def test_a_summed_loss_is_warned_of_at_any_cap(tmp_path, caplog, most):
    capped(tmp_path, Task(linear.model, lambda model, x, y: len(x) * linear.loss(model, x, y) / 100), DATA, most)
    assert caplog.text.count("not a mean over rows") == 1


def test_batch_norm_trains_on_pieces_of_two_rows_or_more_and_is_warned_of(tmp_path, caplog):
    result = capped(tmp_path, Task(lambda: nn.Sequential(nn.BatchNorm(3), nn.Linear(3, 1)), linear.loss), DATA, 1)
    assert len(result.history) == 2 and caplog.text.count("BatchNorm then normalises each piece") == 1


@pytest.mark.parametrize(
    ("task", "most", "complaint"),
    [
        (linear.task, 0, "--batch-size is 0; it must be a whole number, at least 1"),
        (linear.task, 2.5, "--batch-size is 2.5"),
        (Task(linear.model, train=lambda *_: None), 2, "--batch-size cannot cap a task's own train"),
    ],
)
async def test_what_cannot_be_capped_is_refused_before_joining(tmp_path, task, most, complaint):
    async with rig(tmp_path, CONFIG) as fleet:
        invite = (await fleet.invite()).encode()
    with pytest.raises(FedmlxError, match=complaint):
        await Agent(task, DATA, invite=invite, batch_size=most).__aenter__()
