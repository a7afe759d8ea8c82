"""Central and federated evaluation, early stopping, pooled statistics and rules of the user's own."""

import mlx.core as mx
import numpy as np
import pytest

from fedmlx import FedmlxError, Task, parameters, simulate
from fedmlx.coordinator.storage import chain
from fedmlx.coordinator.storage.folder import StateFolder
from fedmlx.coordinator.storage.store import open_store
from tests.support import linear

TEST = {"data": linear.SHARDS["c"]}


def error(w, x, y):
    return np.mean((x @ w[:3] + w[3] - y[:, 0]) ** 2)


async def test_batch_means_are_weighted_by_rows_in_eval_mode_and_joined_by_whole_set_metrics():
    task = Task(
        linear.model,
        linear.loss,
        metrics=lambda model, x, y: {"y": y.mean(), "training": model.training},
        evaluate=lambda model, data: {"median": np.median(data[1]), "broken": float("nan")},
    )
    result = await simulate(task, linear.SHARDS, linear.config(1, evaluation=TEST | {"batch_size": 4}))
    x, y = TEST["data"]
    expected = {"loss": error(linear.vector(result.model), x, y), "y": y.mean(), "training": 0, "median": np.median(y)}
    metrics = result.history[0]["metrics"]
    assert metrics.pop("broken") is None and metrics == pytest.approx(expected | {"train_loss": metrics["train_loss"]})


async def test_validation_stays_on_the_clients_and_describes_each_rounds_own_model(tmp_path):
    def last_rows(data, fraction, rng):
        cut = len(data[0]) // 2
        return tuple(part[:cut] for part in data), tuple(part[cut:] for part in data)

    task, config = Task(linear.model, linear.loss, holdout=last_rows), linear.config(3, evaluation={"validation": 0.5})
    for row in (await simulate(task, linear.SHARDS, config, state=tmp_path)).history:
        w = linear.vector(parameters(tmp_path, row["round"]))
        losses = [error(w, *last_rows(data, 0, None)[1]) for data in linear.SHARDS.values()]
        mean = np.average(losses, weights=[1, 3, 6])
        spread = np.sqrt(np.average((losses - mean) ** 2, weights=[1, 3, 6]))
        assert (row["metrics"]["val_loss"], row["metrics"]["val_loss_std"]) == pytest.approx((mean, spread), rel=1e-5)
        assert [client["examples"] for client in row["clients"]] == [1, 2, 5]


async def test_the_default_split_never_trains_on_a_validation_row():
    rows = {True: set(), False: set()}

    def loss(model, x, y):
        rows[model.training].update(y.flatten().tolist())
        return linear.loss(model, x, y)

    data = {"a": (np.zeros((20, 3)), np.arange(20.0)[:, None])}
    config = linear.config(3, rounds={"min_clients": 1}, client={"compile": False}, evaluation={"validation": 0.25})
    await simulate(Task(linear.model, loss), data, config)
    assert len(rows[False]) == 5 and rows[True] == set(range(20)) - rows[False]


@pytest.mark.parametrize(
    ("evaluation", "rounds"),
    [
        (TEST | {"best": "max:score"}, 5),
        ({"validation": 0.5, "best": "max:val_score"}, 6),
    ],  # clients report a round later
)
async def test_a_run_stops_early_and_keeps_its_best_round(tmp_path, evaluation, rounds):
    task = Task(
        linear.model,
        train=lambda model, data, context: setattr(model, "bias", model.bias + 1),
        evaluate=lambda model, data: {"score": -abs(model.bias.item() - 3)},
    )
    config = linear.config(50, evaluation=evaluation | {"patience": 2}, checkpoints={"keep": 1})
    for _ in range(2):  # starting it again changes nothing
        assert len((await simulate(task, linear.SHARDS, config, state=tmp_path)).history) == rounds
    assert parameters(tmp_path, "best")["bias"].item() == pytest.approx(3.1)


@pytest.mark.parametrize("metric", ["los", "train_los", "val_los"])
async def test_a_misspelt_metric_is_refused(metric):
    config = linear.config(evaluation=TEST | {"best": f"min:{metric}", "validation": 0.3})
    with pytest.raises(FedmlxError, match=f"watches {metric}, which is not measured; did you mean {metric}s"):
        await simulate(linear.task, linear.SHARDS, config)


async def test_one_clients_nan_does_not_blank_a_pooled_metric():
    def train(model, data, context):
        return {"figure": np.nan if context.name == "a" else model(data[0]).size}  # the shards were NumPy's

    result = await simulate(Task(linear.model, train=train), linear.SHARDS, linear.config(1))
    assert result.history[0]["metrics"] == {"train_figure": (5 * 5 + 11 * 11) / 16}


def centred(statistics):
    def model():
        made = linear.model()
        made.mean = mx.zeros(3)
        return made.freeze(keys="mean")

    def prepare(model, totals):
        model.mean = mx.array(totals["sum"] / totals["rows"])

    def loss(model, x, y):
        return linear.loss(model, x - model.mean, y)

    return Task(model, loss, statistics=statistics, prepare=prepare)


async def test_statistics_are_pooled_over_all_clients_before_round_one(tmp_path):
    task = centred(lambda data: {"sum": data[0].sum(axis=0), "rows": len(data[0])})
    config = linear.config(1, rounds={"min_clients": 1, "max_clients": 1})
    result = await simulate(task, linear.SHARDS, config, state=tmp_path)
    mean = np.vstack([x for x, _ in linear.SHARDS.values()]).mean(axis=0)
    np.testing.assert_allclose([result.model.mean, parameters(tmp_path, 0)["mean"]], [mean, mean], atol=1e-7)
    (x, y), w = linear.SHARDS[result.history[0]["clients"][0]["name"]], linear.START
    for _ in range(2):
        w = w - 0.05 * linear.gradient(w, x - mean, y)
    np.testing.assert_allclose(linear.vector(result.model), w, atol=1e-6)


@pytest.mark.parametrize("odd", [np.zeros(2), np.full(3, np.nan), np.full(3, 1e99)])
async def test_odd_statistics_are_left_out(odd):
    task = centred(lambda data: {"sum": odd if len(data[0]) == 2 else data[0].sum(axis=0), "rows": len(data[0])})
    model = (await simulate(task, linear.SHARDS, linear.config(1))).model
    np.testing.assert_allclose(model.mean, np.vstack([linear.SHARDS[name][0] for name in "bc"]).mean(axis=0), atol=1e-7)


async def test_statistics_that_two_clients_dispute_are_asked_for_again_even_after_a_rollback(tmp_path):
    shards = {name: linear.SHARDS[name] for name in "ab"}
    with pytest.raises(FedmlxError, match="a's is refused: its statistics have other names or shapes"):
        await simulate(centred(lambda data: {"sum": data[0]}), shards, linear.config(1), state=tmp_path)
    async with open_store(StateFolder(tmp_path)) as store:
        await chain.rollback(store, 0)
    task = centred(lambda data: {"sum": mx.ones(3), "rows": 1})
    assert (await simulate(task, shards, linear.config(1), state=tmp_path)).model.mean.tolist() == [1, 1, 1]


async def test_the_uniform_rule_counts_every_client_the_same():
    result = await simulate(linear.task, linear.SHARDS, linear.config(1, aggregation={"rule": "uniform"}))
    expected = linear.START + np.mean([linear.change(linear.START, name) for name in "abc"], axis=0)
    np.testing.assert_allclose(linear.vector(result.model), expected, atol=1e-6)


async def test_a_rule_of_the_users_own_sees_the_updates_and_must_fit_the_model():
    def biggest(updates, context):
        assert [(update.name, update.examples, update.staleness) for update in updates] == [
            ("a", 2, 0),
            ("b", 5, 0),
            ("c", 11, 0),
        ]
        return {name: updates[-1].delta(name) for name in context.names}

    result = await simulate(linear.task, linear.SHARDS, linear.config(1, aggregation={"rule": biggest}))
    np.testing.assert_allclose(linear.vector(result.model), linear.START + linear.change(linear.START, "c"), atol=1e-6)
    with pytest.raises(FedmlxError, match=r"bias is \[1\] here but missing in the rule's result"):
        await simulate(linear.task, linear.SHARDS, linear.config(1, aggregation={"rule": lambda updates, context: {}}))
