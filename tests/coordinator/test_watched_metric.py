"""The best round, early stopping and `on_round`, when figures come late or are not numbers."""

import math

import pytest

from fedmlx import Task, parameters, simulate
from fedmlx.coordinator import reports
from fedmlx.coordinator.storage import chain
from fedmlx.coordinator.storage.folder import StateFolder
from fedmlx.coordinator.storage.store import open_store
from tests.support.failing import ROWS, SHARDS, Failing, count
from tests.support.rig import rig, until, virtual


def measuring(evaluate):
    counter = Failing().task()
    return Task(counter.model, train=counter.train, evaluate=lambda model, data: evaluate(model.w.item(), data))


def config(total, **tables):
    return {"rounds": {"total": total}, "server": {"optimizer": "sgd"}} | tables


def uneven(total, seed, **evaluation):
    """Each client likes other weights, and reports at its own pace."""
    task = measuring(lambda w, data: {"loss": abs(w - data[0][0].item())})
    shards = {name: (ROWS[0] * liked, ROWS[1]) for name, liked in {"a": 12, "b": 0, "c": 2}.items()}
    tables = {"aggregation": {"mode": "buffered", "buffer": 1}, "simulation": {"speed_spread": 1}, "seed": seed}
    return task, shards, config(total, evaluation={"validation": 0.5, **evaluation}, **tables)


@pytest.mark.parametrize("seed", range(3))
async def test_late_figures_change_neither_the_best_round_nor_what_on_round_sees(tmp_path, seed):
    task, shards, settings = uneven(10, seed)
    rows = []
    await simulate(task, shards, settings | {"checkpoints": {"keep": 99}}, state=tmp_path / "all")
    settings |= {"checkpoints": {"keep": 1}, "on_round": rows.append}
    assert (await simulate(task, shards, settings, state=tmp_path / "one")).history == rows
    assert count(tmp_path / "one", "best") == count(tmp_path / "all", "best")
    assert len(list((tmp_path / "one" / "checkpoints").iterdir())) <= 6


@pytest.mark.parametrize("seed", range(3))
async def test_early_stopping_waits_for_late_figures(tmp_path, seed):
    task, shards, settings = uneven(40, seed, patience=3)
    history = (await simulate(task, shards, settings | {"checkpoints": {"keep": 1}}, state=tmp_path)).history
    # Up to the stop, a run that does not stop is the same. Nothing that it learns later may undo the reason to stop.
    whole = (await simulate(*uneven(len(history) + 10, seed), state=tmp_path / "whole")).history
    async with open_store(StateFolder(tmp_path)) as store:
        best = (await reports.status(store))["best_round"]
    assert best + 3 <= len(history) < 40
    assert [row["metrics"] for row in history[: best + 3]] == [row["metrics"] for row in whole[: best + 3]]


@virtual
async def test_on_round_gets_each_round_once_with_its_validation_across_restarts(tmp_path):
    code, task = Failing(), measuring(lambda w, data: {"loss": 10 * w})
    settings = code.config(4, evaluation={"data": None, "validation": 0.5})
    async with rig(tmp_path, task=task) as fleet:
        async with fleet.coordinator(settings):
            for name, data in SHARDS.items():
                await fleet.agent(name, data, seconds=5, stay=True)
            await until(lambda: fleet.rounds_done() == 2)
        for _ in range(2):
            async with fleet.coordinator(settings):
                await fleet.running
    assert [(row["round"], row["metrics"]["val_loss"]) for row in code.rows] == [(1, 10), (2, 20), (3, 30), (4, 40)]


@pytest.mark.parametrize("prefix", ["", "val_", "train_"])
async def test_a_watched_metric_may_be_nan_at_first_and_for_good(tmp_path, prefix):
    def score(w, data=None):
        return {"other": 1.0, "score": {2: 5.0, 3: 7.0}.get(w, math.nan)}

    def train(model, data, context):
        model.w = model.w + 1
        return score(model.w.item())

    task = Task(Failing().task().model, train=train, evaluate=measuring(score).evaluate)
    evaluation = {"best": f"max:{prefix}score", "patience": 3} | {"": {"data": ROWS}, "val_": {"validation": 0.5}}.get(
        prefix, {}
    )
    result = await simulate(task, SHARDS, config(None, evaluation=evaluation, checkpoints={"keep": 1}), state=tmp_path)
    assert (count(tmp_path, "best"), len(result.history)) == (3, 6 + (prefix == "val_"))


async def test_a_simulation_with_only_a_patience_ends_though_its_metric_is_never_a_number(caplog):
    settings = config(None, evaluation={"data": ROWS, "patience": 1})
    assert len((await simulate(measuring(lambda w, data: {"loss": math.nan}), SHARDS, settings)).history) == 10
    assert "loss has not been a number" in caplog.text


@virtual
async def test_a_real_run_outlives_a_misspelt_metric_that_shows_only_after_a_round(tmp_path, caplog):
    settings = config(2, evaluation={"validation": 0.5, "best": "min:val_los"})
    async with rig(tmp_path, settings, measuring(lambda w, data: {"loss": w})) as fleet:
        for name, data in SHARDS.items():
            await fleet.agent(name, data)
        await fleet.running
    assert count(fleet.state) == 2 and caplog.text.count("did you mean val_loss") == 1


async def test_best_says_so_when_a_better_round_is_no_longer_kept(tmp_path, caplog):
    task = measuring(lambda w, data: {"loss": [9, 2, 8, 7, 1][int(w)]})
    await simulate(task, SHARDS, config(4, evaluation={"data": ROWS}, checkpoints={"keep": 2}), state=tmp_path)
    async with open_store(StateFolder(tmp_path)) as store:
        await chain.rollback(store, 3)
    assert parameters(tmp_path, "best")["w"].item() == 3 and "round 1 had a better loss" in caplog.text
