"""The real coordinator and agents over modelled lines, in virtual time. Ideal times are bytes over the rate."""

import asyncio
import json
from collections import Counter

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from fedmlx import FedmlxError, Task, simulate
from fedmlx.concurrency import race, stop
from fedmlx.protocol import packets
from fedmlx.protocol.messages import Orders, Want
from fedmlx.simulation.network import Line
from fedmlx.transport.memory import MemoryLink
from fedmlx.transport.pacing import PacedQueue
from tests.support.rig import bits, query, rig, until, virtual

CHUNK, CHUNKS = 65536, 25  # a quarter of the usual chunk, so a line here stands for one of four times its speed
SIZE = CHUNK * CHUNKS - 200
OUTSIDE = {"url": "mqtt://broker.invalid"}


def model(size=SIZE):
    made = nn.Module()
    made.w = mx.zeros(size // 4)
    return made


def train(model, data, context):
    model.w = model.w + mx.random.normal(model.w.shape)


TASK = Task(model, train=train)


def config(clients, total=1, broker=OUTSIDE, **rounds):
    return {"broker": {"chunk_size": CHUNK, **broker}, "rounds": {"total": total, "min_clients": clients, **rounds}}


def line(seconds, round_trip=0.04):
    """Both directions of one on which the model takes this long."""
    return [[Line(SIZE * 8 / 1e6 / seconds, round_trip / 2)] for _ in "io"]


def chunks(fleet):
    """How many went up, out to all, and out to one client."""
    kinds = Counter(topic.split("/")[2] for topic, packet in fleet.broker.traffic if packet[1] == packets.CHUNK)
    return kinds["coordinator"], kinds["blob"], kinds["client"]


def now():
    return asyncio.get_running_loop().time()


def shown(fleet):
    return json.loads((fleet.state / "status.json").read_text())["clients"]


async def durations(fleet):
    """Of each round but the first, to the end of the run."""
    ends = []
    for number in range(1, fleet.run.config.rounds.total + 1):
        await until(lambda number=number: fleet.rounds_done() >= number)
        ends.append(now())
    await fleet.running
    return np.diff(ends)


@pytest.mark.parametrize("embedded", [False, True])
@virtual
async def test_ten_clients_on_one_slow_line_all_commit_stay_online_and_send_nothing_twice(tmp_path, embedded):
    inward, outward = line(25)  # a second a chunk, as at 2 Mbit/s
    offline = []

    async def watch():
        await until(lambda: len(shown(fleet)) == 10 and all(client["online"] for client in shown(fleet).values()))
        while fleet.rounds_done() < 2:
            offline.extend(name for name, client in shown(fleet).items() if not client["online"])
            await asyncio.sleep(1)

    async with rig(tmp_path, task=TASK) as fleet:
        own = None if embedded else fleet.broker.link(inward, outward)
        async with fleet.coordinator(config(2, 2, {} if embedded else OUTSIDE, start_with=10, timeout=30), link=own):
            for n in range(10):
                await fleet.agent(f"{n}", range(3), link=fleet.broker.link(outward, inward) if embedded else None)
            fleet.spawn(watch())
            (second,) = await durations(fleet)
            assert await fleet.cohorts() == ["0123456789"] * 2 and not offline
    up, to_all, to_one = chunks(fleet)
    assert up == 20 * CHUNKS and 10 * to_all + to_one == 20 * CHUNKS + 10  # and each client's profile
    assert to_all < 5 if embedded else to_one == 10
    assert second < 1.15 * 25 * (20 if embedded else 11)


@virtual
async def test_a_heartbeat_is_answered_promptly_while_the_line_is_full(tmp_path):
    async with rig(tmp_path, task=TASK) as fleet:
        own = fleet.broker.link(*line(2.5))  # as at 20 Mbit/s
        async with fleet.coordinator(config(12, 2), link=own):
            puppet, waits = await fleet.puppet("p"), []
            puppet.beat(resting="watching")
            for n in range(12):
                await fleet.agent(f"c{n}", range(3))
            while fleet.rounds_done() < 2:
                began, token = now(), f"{len(waits):032}"
                puppet.beat(token, resting="watching")
                await puppet.verdict(token)
                waits.append(now() - began)
                await asyncio.sleep(0.2)
    assert len(waits) > 40 and 0.3 < max(waits) < 2


@pytest.mark.parametrize("upward", [False, True])
@virtual
async def test_a_stall_repeats_nothing(tmp_path, upward):
    async with rig(tmp_path, config(2), TASK) as fleet:
        inward, outward = line(5)
        for name in "ab":
            await fleet.agent(name, range(3), link=fleet.broker.link(inward, outward))
        await until(lambda: chunks(fleet)[0 if upward else 1] > 10)
        for (each,) in (inward, outward):
            each.free_at = max(each.free_at, now()) + 12
        await fleet.running
    assert chunks(fleet) == (2 * CHUNKS, CHUNKS, 2)


@pytest.mark.parametrize("side", ["agent", "coordinator"])
@pytest.mark.parametrize("upward", [False, True])
@virtual
async def test_after_a_reconnection_a_transfer_goes_on_at_once_from_where_it_was(tmp_path, upward, side):
    async with rig(tmp_path, task=TASK) as fleet, fleet.coordinator(config(2), link=fleet.broker.link(*line(0.1))):
        agent, _ = [await fleet.agent(name, range(3), link=fleet.broker.link(*line(25))) for name in "ab"]
        await until(lambda: chunks(fleet)[0 if upward else 1] > 10)
        (agent.link if side == "agent" else fleet.link).cut(3)
        await asyncio.sleep(2.99)
        files = [tmp_path / "home-a/model.safetensors"] if not upward else list((fleet.state / "spool").iterdir())
        before, began = [path.read_bytes() for path in files], now()
        await until(lambda: all(path.read_bytes() != old for path, old in zip(files, before, strict=True)))
        assert now() - began < 1.6  # of which a chunk takes 1
        await fleet.running
    up, to_all, to_one = chunks(fleet)
    assert up <= 2 * CHUNKS + 6 and to_all == CHUNKS and to_one <= 2 + 8


@virtual
async def test_the_time_of_a_moving_transfer_does_not_count_against_the_timeout(tmp_path):
    async with rig(tmp_path, config(1, 2, start_with=3, timeout=20), TASK) as fleet:
        await fleet.agent("a", range(3))
        await fleet.agent("b", range(3), seconds=15, link=fleet.broker.link(*line(100)))
        await fleet.agent("c", range(3), seconds=150, link=fleet.broker.link(*line(100)))  # which is really too slow
        await fleet.running
        assert await fleet.cohorts() == ["ab", "ab"]


@virtual
async def test_a_client_that_keeps_starting_its_transfer_anew_does_not_hold_up_the_round(tmp_path):
    async with rig(tmp_path, config(1, start_with=2, timeout=20), TASK) as fleet:
        await fleet.agent("a", range(3))
        puppet = await fleet.puppet("p")
        assignment, began = await puppet.assignment(), now()
        while not fleet.rounds_done():
            puppet.beat(activity="fetching")
            puppet.send(Want(assignment.model.blob.id, [0, 1]))
            puppet.send(puppet.update(assignment))
            await asyncio.sleep(2)
            assert now() - began < 90
        assert await fleet.cohorts() == ["a"]


@virtual
async def test_the_coordinator_stays_until_a_slow_client_has_the_final_model(tmp_path):
    async with rig(tmp_path, config(1, timeout=10), TASK) as fleet:
        await fleet.agent("a", range(3), seconds=5)
        await until(lambda: query(fleet.state, "SELECT * FROM assignments"))
        slow = await fleet.agent("b", range(3), output=tmp_path / "b.npz", link=fleet.broker.link(*line(500)))
        await fleet.running
        await asyncio.wait_for(slow, 1)
    assert np.load(tmp_path / "b.npz")["w"].tobytes() == bits(fleet.state)["w"]


@virtual
async def test_the_coordinator_does_not_stay_for_a_client_that_has_stopped_fetching(tmp_path, caplog):
    async with rig(tmp_path, config(1), TASK) as fleet:
        agent = await fleet.agent("a", range(3), output=tmp_path / "a.npz", link=fleet.broker.link(*line(25)))
        await until(fleet.rounds_done)
        await asyncio.sleep(10)
        agent.link.cut(3600)
        await asyncio.wait_for(fleet.running, 90)
        await stop(agent)


@virtual
async def test_the_model_crosses_once_for_all_who_fetch_it_whether_drawn_slow_or_only_following(tmp_path):
    async with rig(tmp_path, config(2, 3, start_with=5, max_clients=2), TASK) as fleet:
        agents = [
            await fleet.agent(
                name, range(3), seconds=60, output=tmp_path / f"{name}.npz", link=fleet.broker.link(*line(n))
            )
            for name, n in zip("abcde", (0.1, 1, 5, 20, 50), strict=True)
        ]
        await asyncio.gather(*agents)
    assert chunks(fleet)[1:] == (4 * CHUNKS, 5)  # and a profile for each
    assert {np.load(tmp_path / f"{name}.npz")["w"].tobytes() for name in "abcde"} == {bits(fleet.state)["w"]}


@virtual
async def test_an_agent_that_restarts_in_mid_broadcast_catches_up_at_the_speed_of_its_line(tmp_path):
    async with rig(tmp_path, config(2), TASK) as fleet:
        await fleet.agent("a", range(3))
        first = await fleet.agent("b", range(3), link=fleet.broker.link(*line(5)))
        await until(lambda: chunks(fleet)[1] > 4)
        await stop(first)
        await asyncio.sleep(3)
        await fleet.agent("b", range(3), link=fleet.broker.link(*line(5)))
        await asyncio.wait_for(fleet.running, 11.5)


@virtual
async def test_an_older_agent_is_not_sent_again_what_is_still_on_its_way(tmp_path):
    async with rig(tmp_path, config(1), TASK) as fleet:
        puppet = await fleet.puppet("p")
        blob = (await puppet.assignment()).model.blob.id

        async def sent_for(again):
            before = chunks(fleet)[2]
            puppet.send(Want(blob, list(range(8)), again))
            await asyncio.sleep(2)
            return chunks(fleet)[2] - before

        assert [await sent_for(again) for again in (False, True, True)] == [8, 0, 0]
        fleet.broker.inject(fleet.topics.coordinator, packets.will(puppet.session.identity.public.id))
        assert [await sent_for(again) for again in (True, True)] == [8, 0]
        puppet.beat()
        await puppet.receive(lambda message: isinstance(message, Orders))  # and no probe, which it could not read
    assert {packet[1] for _, packet in fleet.broker.traffic}.isdisjoint({26, 27})


MEGABYTE = Task(lambda: model(10**6), train=train)
FOUR = {name: range(3) for name in "abcd"}


@pytest.mark.parametrize(
    ("lines", "broker", "seconds"),
    [
        ({"client_mbit": 8}, OUTSIDE, 1 + 1),
        ({"client_mbit": 8, "client_up_mbit": 2}, OUTSIDE, 1 + 4),
        ({"coordinator_mbit": 8}, OUTSIDE, 1 + 4),
        ({"coordinator_mbit": 8, "coordinator_up_mbit": 1}, OUTSIDE, 8 + 4),
        ({"coordinator_mbit": 80, "coordinator_up_mbit": 8}, {}, 4 + 0.1),
        ({"round_trip_ms": 300}, OUTSIDE, 3 * 0.3),
    ],
)
async def test_a_simulated_round_takes_as_long_as_its_bytes_and_gives_the_same_bits(lines, broker, seconds):
    settings = {"rounds": {"total": 3}, "broker": broker}
    slow, plain = [await simulate(MEGABYTE, FOUR, settings | {"simulation": each}) for each in (lines, {})]
    assert slow.history[-1]["finished"] - slow.history[-1]["started"] == pytest.approx(seconds, rel=0.1)
    assert mx.array_equal(slow.model.w, plain.model.w)


async def test_a_simulation_shows_what_compression_buys():
    async def last_round(code):
        tables = {"rounds": {"total": 3}, "broker": OUTSIDE, "simulation": {"client_mbit": 2}}
        result = await simulate(MEGABYTE, FOUR, tables | {side: {"compression": code} for side in ("server", "client")})
        return result.history[-1]["finished"] - result.history[-1]["started"]

    assert await last_round("none") / await last_round("int8") == pytest.approx(4, rel=0.05)


async def test_a_speed_of_nothing_is_refused():
    with pytest.raises(FedmlxError, match=r"simulation.client_mbit is 0; it must be a number, at least 0.1"):
        await simulate(MEGABYTE, FOUR, {"rounds": {"total": 1}, "simulation": {"client_mbit": 0}})


@virtual
async def test_under_a_limit_on_the_rate_answers_to_heartbeats_take_a_quarter_of_it(tmp_path):
    async with rig(tmp_path, config(21, broker=OUTSIDE | {"max_rate": 2}), TASK) as fleet:
        for n in range(20):
            await fleet.agent(f"c{n}", range(3))
        await asyncio.sleep(100)
        fleet.broker.traffic.clear()
        await asyncio.sleep(200)
        assert sum("/client/" in topic for topic, _ in fleet.broker.traffic) == pytest.approx(100, rel=0.2)  # not 800
        assert all(client["online"] for client in shown(fleet).values())


class PacedLink(MemoryLink):
    """Keeps to a rate as the MQTT link does."""

    def __init__(self, broker):
        super().__init__(broker, [Line(delay=0.02)], [Line(delay=0.02)])
        self._queue = PacedQueue()
        self.pace, self.publish, self.flush = self._queue.set_rate, self._queue.put, self._queue.flush

    async def run(self, will=None):
        await race(super().run(will), self._queue.run(super().publish, super().flush))


@virtual
async def test_fifty_clients_that_start_at_once_train_within_ten_packets_a_second(tmp_path, caplog):
    async with rig(tmp_path, task=Task(lambda: model(80_000), train=train)) as fleet:
        async with fleet.coordinator(config(50, 2, OUTSIDE | {"max_rate": 10}), link=PacedLink(fleet.broker)):
            agents = [await fleet.agent(f"c{n}", range(3), link=PacedLink(fleet.broker)) for n in range(50)]
            await asyncio.wait_for(fleet.running, 200)
            assert [len(row["clients"]) for row in await fleet.history()] == [50, 50]
        await asyncio.wait_for(asyncio.gather(*agents), 5)
    assert chunks(fleet)[0] == 2 * 50 * 2 and "did not hear" not in caplog.text
