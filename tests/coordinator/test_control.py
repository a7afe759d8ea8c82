"""Steering a run, and hearing of its rounds."""

import asyncio

import numpy as np
import pytest

from fedmlx import FedmlxError, simulate
from fedmlx.concurrency import stop
from fedmlx.coordinator import control, reports
from fedmlx.privacy.local import LocalPrivacy
from tests.support import linear, scripted
from tests.support.rig import query, rig, until, virtual

TASK, DATA = scripted.task(2), scripted.shard([1, 1])


async def agents(fleet, **options):
    return [await fleet.agent(name, DATA, seconds=10, **options) for name in "ab"]


async def ask(fleet, kind, **settings):
    await control.request(fleet.run.store, kind, {key.replace("__", "."): value for key, value in settings.items()})


async def inside_round(fleet, number):
    await until(lambda: query(fleet.state, f"SELECT 1 FROM assignments WHERE round = {number}"))
    await asyncio.sleep(3)


@pytest.mark.parametrize("aggregation", [{}, {"mode": "buffered", "buffer": 2}])
@virtual
async def test_a_pause_lets_the_round_end_and_outlasts_a_restart(tmp_path, aggregation):
    config = scripted.config(2, 4, aggregation=aggregation)
    async with rig(tmp_path, task=TASK) as fleet:
        async with fleet.coordinator(config):
            await agents(fleet)
            await inside_round(fleet, 2)
            await ask(fleet, "pause")
            await asyncio.sleep(100)
            assert fleet.rounds_done() == 2
        async with fleet.coordinator(config):
            await asyncio.sleep(100)
            status = await reports.status(fleet.run.store)
            assert (status["round"], status["paused"], status["waiting_for"]) == (2, True, "`fedmlx resume`")
            await ask(fleet, "resume")
            await fleet.running
            assert fleet.rounds_done() == 4
    assert query(fleet.state, "SELECT kind, round FROM changes") == [("pause", 2), ("resume", 2)]


@virtual
async def test_a_stop_ends_the_run_for_all_after_this_round_until_it_is_taken_back(tmp_path):
    async with rig(tmp_path, task=TASK) as fleet:
        async with fleet.coordinator(config := scripted.config(2, 4)):
            running = await agents(fleet)
            await inside_round(fleet, 2)
            await ask(fleet, "stop")
            await asyncio.gather(fleet.running, *running)
        async with fleet.coordinator(config):
            await fleet.running
            assert fleet.rounds_done() == 2
            await ask(fleet, "resume")
        async with fleet.coordinator(config):
            await asyncio.gather(fleet.running, *await agents(fleet))
            assert fleet.rounds_done() == 4


@virtual
async def test_a_setting_applies_from_the_next_round_and_holds_until_the_file_changes(tmp_path):
    def config(rate):
        return scripted.config(2, 9, server={"optimizer": "sgd", "learning_rate": rate})

    async def model():
        await asyncio.gather(fleet.running, *await agents(fleet))
        return scripted.vector((await fleet.run.result()).model)[0]

    async with rig(tmp_path, task=TASK) as fleet:
        async with fleet.coordinator(config(1)):
            running = await agents(fleet)
            await inside_round(fleet, 2)
            await ask(fleet, "set", server__learning_rate=10, client__learning_rate=0.5, rounds__total=3)
            await asyncio.gather(fleet.running, *running)
            await ask(fleet, "set", rounds__total=4)
        async with fleet.coordinator(config(1)):
            assert await model() == 1 + 1 + 10 + 10
            await ask(fleet, "set", rounds__total=5)
        async with fleet.coordinator(config(100)):
            assert await model() == 22 + 100
    rates = "SELECT DISTINCT round, settings ->> 'learning_rate' FROM assignments"
    assert query(fleet.state, rates) == [(1, 0.05), (2, 0.05), (3, 0.5), (4, 0.5), (5, 0.5)]


@virtual
async def test_a_round_that_is_stuck_takes_a_setting_at_once(tmp_path):
    async with rig(tmp_path, scripted.config(3, 2), TASK) as fleet:
        await agents(fleet)
        await asyncio.sleep(100)
        await ask(fleet, "set", rounds__min_clients=2)
        await fleet.running
        assert await fleet.cohorts() == ["ab", "ab"]


@virtual
async def test_a_coordinator_that_stays_goes_on_when_the_total_is_raised(tmp_path):
    async with rig(tmp_path, task=TASK) as fleet, fleet.coordinator(scripted.config(2, 1), stay=True):
        await agents(fleet, stay=True)
        await fleet.daemon.loop.finished.wait()
        await ask(fleet, "set", rounds__total=3)
        await inside_round(fleet, 2)
        assert not (await reports.status(fleet.run.store))["finished"]
        await fleet.daemon.loop.finished.wait()
        assert fleet.rounds_done() == 3


@pytest.mark.parametrize("floor", [None, LocalPrivacy(0.01, 1)])
@virtual
async def test_the_last_validation_does_not_wait_for_clients_that_are_gone_or_refuse_it(tmp_path, floor):
    async with rig(tmp_path, linear.config(9, evaluation={"validation": 0.3})) as fleet:
        running = [await fleet.agent(name, seconds=10, floor=floor) for name in "bc"]
        await inside_round(fleet, 2)
        await ask(fleet, "stop")
        if floor is None:
            await stop(*running)
        await fleet.running
        assert fleet.rounds_done() == (2 if floor else 1)


@virtual
async def test_a_bad_setting_is_refused_at_once_and_never_logged(tmp_path):
    async with rig(tmp_path, scripted.config(3, 2, aggregation={"rule": "median"}), TASK) as fleet:
        for settings, complaint in [
            ({"rounds__totl": 3}, "did you mean rounds.total"),
            ({"privacy__epsilon": 3}, "cannot be set during a run"),
            ({"server__learning_rate": -1}, "must be a number, at least 0"),
            ({"rounds__min_clients": 2}, "median needs at least 3"),
        ]:
            with pytest.raises(FedmlxError, match=complaint):
                await ask(fleet, "set", **settings)
    assert not query(fleet.state, "SELECT * FROM changes")


async def test_on_round_is_given_each_row_of_the_history():
    rows = []
    assert (await simulate(linear.task, linear.SHARDS, linear.config(3, on_round=rows.append))).history == rows
    assert len(rows) == 3


@virtual
async def test_an_error_in_on_round_does_not_stop_a_real_run(tmp_path, caplog):
    async with rig(tmp_path, scripted.config(2, 2, on_round=lambda row: 1 / 0), TASK) as fleet:
        await agents(fleet)
        await fleet.running
        np.testing.assert_equal(scripted.vector((await fleet.run.result()).model), [2, 2])
    assert "ZeroDivisionError" in caplog.text
