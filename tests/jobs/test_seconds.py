"""`client.seconds`, against FedNova in NumPy."""

import asyncio
import itertools
from types import SimpleNamespace

import mlx.nn as nn
import numpy as np
import pytest

from fedmlx import FedmlxError, Task, simulate
from fedmlx.config import parse
from fedmlx.config.parsing import changed
from fedmlx.coordinator import control
from fedmlx.learning.local import trainer
from fedmlx.privacy import noise
from fedmlx.privacy.local import LocalPrivacy
from tests.support import linear
from tests.support.rig import query, rig, virtual

STEPS = {"a": 3, "b": 6, "c": 15}
SPEEDS = {"train_seconds": 2, "speeds": [1, 2, 5]}  # for the two epochs, of one batch each, of the golden runs
COUNTS = [len(x) for x, _ in linear.SHARDS.values()]


def one_step(w, name, steps):
    """The mean change in one of a client's steps."""
    own = w
    for _ in range(steps):
        own = own - 0.05 * linear.gradient(own, *linear.SHARDS[name])
    return (own - w) / steps


def clipped(changes, bound):
    return [change * min(1, bound / np.linalg.norm(change)) for change in changes]


def weighted(values):
    return np.average(values, axis=0, weights=COUNTS)


@pytest.mark.parametrize(
    ("tables", "combine"),
    [
        ({}, lambda changes, steps: weighted(steps) * weighted(changes)),
        ({"aggregation": {"rule": "uniform"}}, lambda changes, steps: 8 * np.mean(changes, axis=0)),
        ({"aggregation": {"rule": "median"}}, lambda changes, steps: 6 * np.median(changes, axis=0)),
        (
            {"aggregation": {"clip_norm": 0.05}},
            lambda changes, steps: weighted(steps) * weighted(clipped(changes, 0.05)),
        ),
        (
            {"privacy": {"clip_norm": 0.05, "denominator": 4, "noise_multiplier": 2, "steps": 7}},
            lambda changes, steps: 7 * (sum(clipped(changes, 0.05)) + 2 * 0.05) / 4,
        ),
    ],
    ids=["weighted", "uniform", "median", "clipped", "private"],
)
async def test_changes_are_divided_by_their_steps_and_their_mean_is_scaled_back(tables, combine, monkeypatch):
    monkeypatch.setattr(noise, "add", lambda values, deviation: values.__iadd__(deviation))  # one that is known
    config = linear.config(3, client={"seconds": 3}, rounds={"min_clients": 3}, simulation=SPEEDS, **tables)
    result, w = await simulate(linear.task, linear.SHARDS, config), linear.START
    for _ in range(3):
        w = w + combine([one_step(w, *each) for each in STEPS.items()], list(STEPS.values()))
    np.testing.assert_allclose(linear.vector(result.model), w, atol=1e-5)
    for row in result.history:
        assert [c["steps"] for c in row["clients"]] == ([None] * 3 if "privacy" in tables else list(STEPS.values()))
        assert row["finished"] - row["started"] == pytest.approx(3, abs=0.01)  # virtual seconds


async def test_what_compression_lost_of_one_step_is_added_to_the_next_rounds_one_step():
    config = linear.config(4, client={"seconds": 3, "compression": "topk:0.3"}, simulation=SPEEDS)
    result, w, lost = await simulate(linear.task, linear.SHARDS, config), linear.START, dict.fromkeys(STEPS, 0)
    for _ in range(4):
        owed = {name: one_step(w, name, steps) + lost[name] for name, steps in STEPS.items()}
        sent = {name: linear.largest(change) for name, change in owed.items()}
        lost = {name: owed[name] - sent[name] for name in STEPS}
        w = w + weighted(list(STEPS.values())) * weighted(list(sent.values()))
    np.testing.assert_allclose(linear.vector(result.model), w, atol=1e-5)


async def test_a_simulation_of_buffered_rounds_with_drawn_speeds_repeats_bit_for_bit():
    tables = {"simulation": {"speed_spread": 1}, "aggregation": {"mode": "buffered", "buffer": 2}}
    config = linear.config(4, client={"seconds": 3}, **tables)
    one, other = [await simulate(linear.task, linear.SHARDS, config) for _ in range(2)]
    assert linear.vector(one.model).tobytes() == linear.vector(other.model).tobytes()
    assert len({client["steps"] for row in one.history for client in row["clients"]}) > 1


@virtual
async def test_an_agent_stops_at_the_first_step_that_ends_after_the_time_and_one_with_a_floor_withholds_its_steps(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(trainer, "time", SimpleNamespace(perf_counter=itertools.count().__next__))  # 1 s a step
    monkeypatch.setattr(noise, "add", lambda values, deviation: None)
    async with rig(tmp_path, linear.config(1, client={"seconds": 4.5, "steps": 2})) as fleet:
        await fleet.agent("a")
        await fleet.agent("b", floor=LocalPrivacy(1, 100))
        expected = linear.START + 5 * (one_step(linear.START, "a", 5) + one_step(linear.START, "b", 5)) / 2
        np.testing.assert_allclose(await fleet.weights(), expected, atol=1e-6)
        assert [client["steps"] for client in (await fleet.history())[0]["clients"]] == [5, None]


async def claiming(fleet, claims):
    """Each puppet sends a change of 0.25 in every weight, and claims so many steps."""
    puppets = [await fleet.puppet(f"p{n}", version="9", can=["setting:seconds"]) for n in range(len(claims))]

    async def deliver(puppet, steps):
        assignment = await puppet.assignment()
        puppet.send(puppet.update(assignment, steps=steps))
        return await puppet.verdict(assignment.token)

    return await asyncio.gather(*map(deliver, puppets, claims))


@pytest.mark.parametrize(("rule", "scale"), [("weighted", (2 + 4 + 20 * 4) / 3), ("median", 4)])
@virtual
async def test_a_count_of_steps_is_refused_out_of_range_and_bounded_within_it(tmp_path, rule, scale):
    rounds = {"min_clients": 3, "start_with": 5}
    async with rig(
        tmp_path, linear.config(1, client={"seconds": 1}, rounds=rounds, aggregation={"rule": rule})
    ) as fleet:
        *_, none, too_many = await claiming(fleet, [2, 4, 10**9, 0, 10**9 + 1])
        assert none.cause.code == too_many.cause.code == "bad_count" and "claims 0 steps" in none.reason
        np.testing.assert_allclose(await fleet.weights(), linear.START + 0.25 * scale, rtol=1e-6)


@virtual
async def test_a_restart_that_turns_it_off_drops_the_updates_of_one_step_that_are_held(tmp_path):
    async with rig(tmp_path) as fleet:
        async with fleet.coordinator(linear.config(1, client={"seconds": 1e-9})):
            await fleet.agent("a")
            await fleet.agent("b", seconds=50)
            await asyncio.sleep(20)
            assert len(query(fleet.state, "SELECT * FROM updates")) == 1
        async with fleet.coordinator(linear.config(1)):
            weights, history = await fleet.weights(), await fleet.history()
    np.testing.assert_allclose(weights, linear.replay(history), atol=1e-6)
    assert [client["steps"] for client in history[0]["clients"]] == [2, 2]


@pytest.mark.parametrize("client", [{"seconds": 1}, {"overlap": 0.5}], ids=str)
async def test_a_tasks_own_train_is_refused_by_name(client):
    with pytest.raises(FedmlxError, match=f"client.{next(iter(client))} does not go with a task's own train"):
        await simulate(Task(linear.model, train=lambda *_: None), linear.SHARDS, linear.config(client=client))


@pytest.mark.parametrize(
    "clipping",
    [{"aggregation": {"clip_norm": 1}}, {"privacy": {"clip_norm": 1, "denominator": 3, "noise_multiplier": 1}}],
)
async def test_clipping_is_refused_where_a_rounds_statistics_would_crowd_out_a_steps_change(clipping):
    task = Task(lambda: nn.Sequential(nn.BatchNorm(3), nn.Linear(3, 1)), linear.loss)
    with pytest.raises(FedmlxError, match=r"client.seconds does not go with a clip_norm .*running_mean"):
        await simulate(task, linear.SHARDS, linear.config(client={"seconds": 1}, **clipping))


@virtual
async def test_turning_it_on_keeps_whatever_else_was_set(tmp_path):
    async with rig(tmp_path) as fleet:
        async with fleet.coordinator(linear.config(1)):
            await control.request(fleet.run.store, "set", {"client.steps": 5, "client.learning_rate": 0.001})
            await asyncio.sleep(3)
        async with fleet.coordinator(linear.config(1, client={"seconds": 1})):
            assert (fleet.run.config.client.learning_rate, fleet.run.config.client.steps) == (0.001, None)


def test_set_changes_the_seconds_but_not_between_seconds_and_steps():
    timed = parse({"client": {"seconds": 5}})
    assert changed(timed, {"client.seconds": 9}).client.seconds == 9
    for config, settings, complaint in (
        (timed, {"client.steps": 9}, "client.steps cannot be set in a run with client.seconds"),
        (parse({}), {"client.seconds": 9}, "client.seconds cannot be set in a run without client.seconds"),
        (timed, {"client.seconds": 600}, "rounds.timeout is 600; it must be above client.seconds, 600"),
    ):
        with pytest.raises(FedmlxError, match=complaint):
            changed(config, settings)
