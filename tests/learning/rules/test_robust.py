"""The aggregation rules beside plain NumPy, and under attack."""

import math

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from fedmlx import FedmlxError, Task, simulate
from fedmlx.config import parse
from tests.support import linear, scripted
from tests.support.rig import rig, virtual

RULES = ["median", "trimmed_mean", "krum"]


def expected(rule, rows, f):
    rows, n = np.array(rows, np.float64), len(rows)
    if rule == "median":
        return np.median(rows, axis=0)
    if rule == "trimmed_mean":
        return np.array([np.mean(sorted(column)[f : n - f]) for column in rows.T])
    scores = [sum(sorted(((rows[i] - rows[j]) ** 2).sum() for j in range(n) if j != i)[: n - f - 2]) for i in range(n)]
    return rows[sorted(range(n), key=lambda i: (scores[i], i))[: n - f]].mean(axis=0)


CASES = {
    "odd": (np.random.default_rng(0).normal(size=(7, 6)), 2),
    "even": (np.random.default_rng(1).normal(size=(6, 6)), 1),
    "ten": (np.random.default_rng(2).normal(size=(10, 3)), 3),
    "repeated values": (np.random.default_rng(3).integers(-1, 2, size=(8, 5)), 2),
    "two equally far out": ([[0, 0], [9, 0], [0, 1], [0, -1], [-9, 0]], 1),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("rule", RULES)
async def test_each_rule_matches_numpy_whatever_counts_are_claimed(rule, case):
    rows, hostile = CASES[case]
    result = await scripted.run(rows, examples=[10**n for n in range(len(rows))], aggregation={"rule": rule})
    np.testing.assert_allclose(scripted.vector(result.model), expected(rule, rows, hostile), atol=1e-6)


@pytest.mark.parametrize(
    ("rule", "code"), [("median", "int8"), ("trimmed_mean", "int4"), ("krum", "topk:0.5"), ("median", "none")]
)
async def test_rules_hold_across_blocks_of_compressed_updates(rule, code):
    """Every value here is one that the code carries exactly."""
    largest, size = {"int8": 127}.get(code, 7), 150_001
    rows = np.random.default_rng(0).integers(1, largest + 1, size=(5, size)) * np.array([[1], [1], [-1], [1], [1]])
    rows[:, 0], rows[:, 1::256] = largest, largest
    if code.startswith("topk"):
        rows[:, 2::2] = 0
    result = await scripted.run(rows, aggregation={"rule": rule}, client={"compression": code})
    plain = np.median(rows, 0) if rule == "median" else np.sort(rows, 0)[1:4].mean(0)
    np.testing.assert_allclose(
        scripted.vector(result.model), expected(rule, rows, 1) if rule == "krum" else plain, rtol=1e-6
    )


def own_rule(updates, context):
    return {name: sum(update.delta(name) for update in updates) / len(updates) for name in context.names}


@pytest.mark.parametrize("rule", ["uniform", "median", own_rule])
async def test_clipping_comes_before_any_rule_and_the_log_shows_the_norm_before_it(rule):
    result = await scripted.run([[3, 4], [0, 0.5], [-600, 800]], aggregation={"rule": rule, "clip_norm": 1})
    np.testing.assert_allclose(scripted.vector(result.model), [0, 0.8 if rule == "median" else 0.7], atol=1e-6)
    clients = result.history[0]["clients"]
    assert [client["norm"] for client in clients] == pytest.approx([5, 0.5, 1000])
    tilt = math.degrees(math.atan(3 / 4))
    assert [client["angle"] for client in clients] == pytest.approx([tilt, 0, tilt], abs=0.05)


async def test_an_update_of_nothing_has_no_angle():
    clients = (await scripted.run([[0, 0], [1, 1]])).history[0]["clients"]
    assert (clients[0]["norm"], clients[0]["angle"]) == (0, None)


@pytest.mark.parametrize("rule", RULES)
async def test_one_client_cannot_wreck_the_model_through_batchnorms_statistics(rule):
    def train(model, data, context):
        model.running_var = mx.full((2,), float(data[0]))

    shards = {name: [value] for name, value in zip("abcde", (2, 2, -1e12, 2, 2), strict=True)}
    config = scripted.config(5, aggregation={"rule": rule})
    assert (await simulate(Task(lambda: nn.BatchNorm(2), train=train), shards, config)).model.running_var.tolist() == [
        2,
        2,
    ]


@pytest.mark.parametrize(
    ("aggregation", "complaint"),
    [
        ({"rule": "median"}, "at least 3 updates .* rounds.min_clients is 2"),
        ({"rule": "krum", "mode": "buffered", "buffer": 4}, "at least 5 updates .* aggregation.buffer is 4"),
    ],
)
def test_too_few_clients_for_a_rule_is_an_error_at_the_start(aggregation, complaint):
    with pytest.raises(FedmlxError, match=complaint):
        parse({"aggregation": aggregation})


@virtual
async def test_a_fast_client_has_one_place_in_a_robust_buffer_and_stale_updates_count_less(tmp_path):
    config = scripted.config(2, 3, {"start_with": 4}, aggregation={"rule": "median", "mode": "buffered", "buffer": 3})
    async with rig(tmp_path, config, scripted.task(2)) as fleet:
        for name, seconds in zip("abcd", (1, 10, 11, 15), strict=True):
            await fleet.agent(name, scripted.shard([1, ord(name)]), seconds=seconds)
        await fleet.running
        history, model = await fleet.history(), (await fleet.run.result()).model
    assert all(len({client["name"] for client in row["clients"]}) == 3 for row in history)
    assert any(client["staleness"] for row in history for client in row["clients"])
    steps = [[np.array([1, ord(c["name"])]) / math.sqrt(1 + c["staleness"]) for c in row["clients"]] for row in history]
    np.testing.assert_allclose(scripted.vector(model), np.median(steps, axis=1).sum(axis=0), rtol=1e-5)


@pytest.mark.parametrize(("attack", "mean"), [("signs:10", -1.75), ("scale:5", 2), ("count:1000", 1)])
async def test_a_share_of_simulated_clients_attacks(attack, mean):
    result = await scripted.run([[1, 2]] * 4, simulation={"hostile": 0.25, "attack": attack})
    np.testing.assert_allclose(scripted.vector(result.model), [mean, 2 * mean], rtol=1e-6)
    counts = sorted(client["examples"] for client in result.history[0]["clients"])
    assert counts == [1, 1, 1, 1000 if attack.startswith("count") else 1]


async def test_a_noisy_attacker_points_nowhere_in_particular():
    result = await scripted.run(
        [np.ones(10_000)] * 3, aggregation={"rule": "median"}, simulation={"hostile": 0.3, "attack": "noise:3"}
    )
    odd = max(result.history[0]["clients"], key=lambda client: client["norm"])
    assert odd["norm"] == pytest.approx(300, rel=0.05) and odd["angle"] == pytest.approx(90, abs=5)


async def test_labels_are_flipped_among_the_classes_of_the_whole_fleet():
    seen = {}
    task = Task(linear.model, train=lambda model, data, context: seen.update({context.name: data[1].tolist()}))
    shards = {name: (np.zeros((2, 3)), np.array(labels)) for name, labels in {"a": [0, 1], "b": [4, 1]}.items()}
    await simulate(task, shards, scripted.config(2, simulation={"hostile": 0.99, "attack": "labels"}))
    assert seen == {"a": [4, 3], "b": [0, 3]}
    with pytest.raises(FedmlxError, match="whole numbers"):
        await simulate(linear.task, linear.SHARDS, linear.config(simulation={"hostile": 0.5, "attack": "labels"}))
