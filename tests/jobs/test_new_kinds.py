"""What a kind of job that is added later can count on."""

import sys
from types import SimpleNamespace
from typing import Literal

import numpy as np
import pytest
import safetensors.numpy

from fedmlx import jobs, simulate
from fedmlx.causes import Cause
from fedmlx.coordinator import reports
from fedmlx.coordinator.reports import audit
from fedmlx.coordinator.storage.folder import StateFolder
from fedmlx.coordinator.storage.store import open_store
from fedmlx.jobs.kind import JobKind
from fedmlx.learning.local.learner import LocalResult
from fedmlx.learning.server.step import Combined
from fedmlx.learning.server.tensor_file import TensorFile
from fedmlx.protocol import abilities
from tests.support import linear
from tests.support.rig import query


class Rows(JobKind):
    when, refuses = "after", False

    def perform(self, learner, work, examples):
        return LocalResult(examples=examples, metrics={"other": 1}, update=safetensors.numpy.save({"n": np.array([7])}))

    def size_limit(self, layout, compression):
        return 1000

    def compare(self, contributions):
        assert contributions
        return {c.token: Cause("wrong_shapes", "no") for c in contributions if self.refuses}

    def combine(self, round):
        return Combined(
            round.before, {"sum": sum(TensorFile(c.tensors).whole("n").item() for c in round.contributions)}
        )


@pytest.fixture
def kind(monkeypatch):
    monkeypatch.setitem(sys.modules, "fedmlx.jobs.rows", SimpleNamespace(KIND=(made := Rows())))
    monkeypatch.setattr("fedmlx.coordinator.planning.Job", Literal["statistics", "train", "evaluate", "rows"])
    monkeypatch.setattr(abilities, "OWN", (*abilities.OWN, "job:rows"))
    yield made
    jobs.kind.cache_clear()


async def metrics_and_kinds(state):
    async with open_store(StateFolder(state)) as store:
        report = await audit.examine(store)
        assert report.problems == []
        return (await reports.status(store))["metrics"], [entry.kind for entry in report.versions]


@pytest.mark.usefixtures("either_way")
async def test_one_that_comes_after_runs_at_each_end_and_adds_to_the_figures(tmp_path, kind):
    for total in (1, 2):
        config = linear.config(total, evaluation={"validation": 0.3})
        last = (await simulate(linear.task, linear.SHARDS, config, state=tmp_path)).history[-1]["metrics"]
    metrics, kinds = await metrics_and_kinds(tmp_path)
    assert "val_loss" in last and metrics == last | {"sum": 21}
    assert kinds == ["start", *["train", "evaluate", "rows"] * 2]


@pytest.mark.usefixtures("either_way")
async def test_one_that_comes_before_runs_once_and_is_not_taken_for_a_round(tmp_path, kind):
    kind.when = "before"
    for total in (1, 5):
        config = linear.config(total, evaluation={"best": "min:train_loss"})
        result = await simulate(linear.task, linear.SHARDS, config, state=tmp_path)
    np.testing.assert_allclose(linear.vector(result.model), linear.FEDAVG["after_each_round"][4], atol=1e-6)
    assert (await metrics_and_kinds(tmp_path))[1] == ["start", "rows", *["train"] * 5]


async def test_one_that_comes_after_ends_even_if_every_update_is_refused(tmp_path, kind):
    kind.refuses = True
    await simulate(linear.task, linear.SHARDS, linear.config(1), state=tmp_path)
    assert query(tmp_path, "SELECT verdict FROM assignments WHERE job = 'rows'") == [("refused",)] * 3
    assert "sum" not in (await metrics_and_kinds(tmp_path))[0]
