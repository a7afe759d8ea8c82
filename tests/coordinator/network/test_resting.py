"""A client that rests is online, but no part of any round."""

import asyncio

import numpy as np
import pytest

from fedmlx.causes import Cause
from fedmlx.concurrency import stop
from fedmlx.coordinator import reports
from fedmlx.protocol.messages import Heartbeat
from tests.support import linear
from tests.support.rig import rig, until, virtual

ON_BATTERY = Cause("on_battery", "on battery")


async def shown(fleet, name):
    await asyncio.sleep(1.5)
    (client,) = [client for client in (await reports.status(fleet.run.store))["clients"] if client["name"] == name]
    return client["online"], client["activity"], client["resting"]


@virtual
async def test_a_resting_client_is_shown_as_resting_and_is_not_drawn_until_it_wakes(tmp_path):
    async with rig(tmp_path, linear.config(6)) as fleet:
        lender = await fleet.agent("c", seconds=20)
        lender.worker.rest(ON_BATTERY)
        await fleet.agent("a", seconds=20)
        await asyncio.sleep(100)  # far longer than the silence after which a client is lost
        assert await shown(fleet, "c") == (True, "resting", "on battery")
        assert not fleet.rounds_done()  # it makes no quorum
        await fleet.agent("b", seconds=20)
        await until(lambda: fleet.rounds_done() == 2)
        assert not hasattr(lender.training, "performed")
        lender.worker.rest(None)
        assert (await shown(fleet, "c"))[::2] == (True, None)
        await fleet.running
        cohorts = await fleet.cohorts()
        assert (cohorts[:2], cohorts[3:]) == (["ab"] * 2, ["abc"] * 3)


@virtual
async def test_a_round_does_not_wait_for_a_client_that_rests_in_the_middle_of_it(tmp_path):
    async with rig(tmp_path, linear.config(2, rounds={"start_with": 3})) as fleet:
        *_, lender = [await fleet.agent(name, seconds=500 if name == "c" else 1) for name in "abc"]
        await until(lambda: hasattr(lender.training, "performed"))
        lender.worker.rest(ON_BATTERY)
        await asyncio.wait_for(asyncio.gather(fleet.running, lender), 5)  # it also hears that the run is over
        assert await fleet.cohorts() == ["ab", "ab"]
        assert await fleet.refusals() == []


@virtual
async def test_a_round_that_needs_a_resting_client_goes_on_when_it_wakes_even_past_the_timeout(tmp_path):
    async with rig(tmp_path, linear.config(1, rounds={"min_clients": 3, "timeout": 30})) as fleet:
        *_, lender = [await fleet.agent(name, seconds=5) for name in "abc"]
        await until(lambda: hasattr(lender.training, "performed"))
        lender.worker.rest(ON_BATTERY)
        await asyncio.sleep(100)
        assert not fleet.rounds_done()
        lender.worker.rest(None)
        np.testing.assert_allclose(await fleet.weights(), linear.FEDAVG["after_each_round"][0], atol=1e-6)


@virtual
async def test_a_restarted_coordinator_does_not_wait_for_a_resting_client_and_sees_it_rest(tmp_path):
    async with rig(tmp_path) as fleet:
        async with fleet.coordinator(linear.config(1), stay=True):
            lender = await fleet.agent("c", stay=True)
            lender.worker.rest(ON_BATTERY)
            for name in "ab":
                await fleet.agent(name, stay=True)
            await until(fleet.rounds_done)
        async with fleet.coordinator(linear.config(2), stay=True):
            await asyncio.wait_for(until(lambda: fleet.rounds_done() == 2), 5)
            await asyncio.sleep(30)
            assert (await shown(fleet, "c"))[::2] == (True, "on battery")
            assert await fleet.cohorts() == ["ab", "ab"]


@virtual
async def test_a_reason_stays_one_short_line_and_a_resting_client_that_falls_silent_is_lost(tmp_path):
    async with rig(tmp_path, linear.config(1)) as fleet:
        puppet = await fleet.puppet("c")
        puppet.send(Heartbeat(ready=puppet.profile.content, activity="resting", resting="\x1b[2J\n" + "z" * 500))
        assert await shown(fleet, "c") == (True, "resting", " [2J " + "z" * 114 + "…")
        await asyncio.sleep(60)
        assert await shown(fleet, "c") == (False, None, None)


@pytest.mark.parametrize("lost", ["link", "coordinator"])
@virtual
async def test_a_client_that_cannot_deliver_finishes_training_and_then_lets_its_machine_sleep(tmp_path, lost):
    async with rig(tmp_path, linear.config(2, rounds={"min_clients": 1})) as fleet:
        lender = await fleet.agent("a", seconds=100)
        await until(lambda: hasattr(lender.training, "performed"))
        lender.link.cut(3600) if lost == "link" else await stop(fleet.running)
        await asyncio.sleep(90)
        assert lender.worker._working
        await asyncio.sleep(20)
        assert not lender.worker._working
