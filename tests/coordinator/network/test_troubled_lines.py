"""Transfers when things go wrong on modelled lines: lost and reordered chunks, vanished clients, a restart."""

import asyncio
import random

import numpy as np
import pytest

from fedmlx import Task
from fedmlx.causes import Cause
from fedmlx.protocol import packets
from fedmlx.simulation.network import Line
from tests.coordinator.network.test_slow_lines import OUTSIDE, TASK, PacedLink, chunks, config, line, model, now, train
from tests.support.rig import bits, query, rig, until, virtual


@virtual
async def test_the_coordinator_stays_for_a_follower_whose_line_still_holds_an_earlier_version(tmp_path):
    async with rig(tmp_path, config(1, 3, start_with=2, max_clients=1), TASK) as fleet:
        await fleet.agent("a", range(3), seconds=5, output=tmp_path / "a.npz")
        slow = await fleet.agent("b", range(3), output=tmp_path / "b.npz", link=fleet.broker.link(*line(100)))
        await fleet.running
        await asyncio.wait_for(slow, 5)
    assert np.load(tmp_path / "b.npz")["w"].tobytes() == bits(fleet.state)["w"]


@virtual
async def test_a_deadline_allows_for_an_earlier_version_that_is_still_crossing(tmp_path):
    """b is never idle: its line carries version 1 for 100 s, and only then its next assignment."""
    async with rig(tmp_path, config(1, 2, start_with=2, max_clients=1, spare_clients=1, timeout=20), TASK) as fleet:
        fast = await fleet.agent("a", range(3), seconds=5)
        await fleet.agent("b", range(3), link=fleet.broker.link(*line(100)))
        await until(fleet.rounds_done)
        fast.link.cut(3600)
        await asyncio.sleep(60)
        assert fleet.daemon.loop._rounds.waiting_for(now()).words == "updates from b"


@pytest.mark.parametrize("embedded", [False, True])
@virtual
async def test_clients_that_vanish_in_mid_upload_do_not_hold_up_one_that_is_there(tmp_path, embedded):
    size, broker = 4096 * 25, ({} if embedded else OUTSIDE) | {"chunk_size": 4096}
    async with rig(tmp_path, config(1, 1, broker, start_with=31), Task(lambda: model(size), train=train)) as fleet:
        site = [[Line(4096 * 8 / 1e6 / 0.1, 0.02)] for _ in "io"]  # ten chunks a second, shared by thirty
        gone = [await fleet.agent(f"c{n}", range(3), link=fleet.broker.link(*site)) for n in range(30)]
        late = await fleet.agent("z", range(3), seconds=400)
        await until(lambda: chunks(fleet)[0] > 100)
        for agent in gone:
            agent.link.cut(3600)
        await asyncio.sleep(10)
        late.training.seconds = 0
        late.worker.rest(Cause("on_battery", "a moment"))
        late.worker.rest(None)
        began = now()
        await until(fleet.rounds_done)
        assert now() - began < 20  # its own line takes no time at all


@virtual
async def test_a_long_heartbeat_does_not_let_probes_use_up_the_rate(tmp_path):
    broker = OUTSIDE | {"max_rate": 2, "heartbeat": 60}
    async with (
        rig(tmp_path, task=Task(lambda: model(80_000), train=train)) as fleet,
        fleet.coordinator(config(30, 1, broker), link=PacedLink(fleet.broker)),
    ):
        for n in range(30):
            await fleet.agent(f"c{n}", range(3), link=PacedLink(fleet.broker))
        await asyncio.wait_for(until(fleet.rounds_done), 400)  # with a probe every few seconds it takes 600
        assert len((await fleet.history())[0]["clients"]) == 30


@virtual
async def test_after_a_restart_a_difference_still_crosses_once(tmp_path):
    settings = config(6, 3) | {"server": {"compression": "int8"}}
    async with rig(tmp_path, task=TASK) as fleet:
        async with fleet.coordinator(settings):
            for name in "abcdef":
                await fleet.agent(name, range(3), seconds=5)
            await until(fleet.rounds_done)
            await asyncio.sleep(2)
        fleet.broker.traffic.clear()
        async with fleet.coordinator(settings):
            await fleet.running
    assert chunks(fleet)[1:] == (7, 0)


@virtual
async def test_the_coordinator_stays_for_a_slow_follower_that_missed_two_chunks_of_the_broadcast(tmp_path):
    async with rig(tmp_path, config(1, start_with=2, max_clients=1), TASK) as fleet:
        link = fleet.broker.link(*line(100))
        await fleet.agent("a", range(3), seconds=200, output=tmp_path / "a.npz")
        slow = await fleet.agent("b", range(3), seconds=200, output=tmp_path / "b.npz", link=link)
        await asyncio.sleep(150)
        deliver, lost = link.deliver, {1, 3}

        def lossy(packet):
            number = int.from_bytes(packet[18:22])
            lost.remove(number) if packet[1] == packets.CHUNK and number in lost else deliver(packet)

        link.deliver = lossy
        await fleet.running
        await asyncio.wait_for(slow, 5)


@virtual
async def test_an_honest_client_of_a_broker_that_reorders_is_no_flood(tmp_path):
    size, rng = 1024 * 4000, random.Random(1)
    async with rig(
        tmp_path, config(1, 1, OUTSIDE | {"chunk_size": 1024}), Task(lambda: model(size), train=train)
    ) as fleet:
        fleet.broker._delays = lambda topic, packet: (rng.random() * 0.005,)
        await fleet.agent("a", range(3), link=fleet.broker.link(*[[Line(8, 0.005)] for _ in "io"]))
        await fleet.running
        await fleet.daemon.housekeeping.save()
        assert query(fleet.state, "SELECT reason FROM refusals") == []
