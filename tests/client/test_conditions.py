"""Mains power, hours, the memory cap and sleep."""

import asyncio
import os
import threading
from datetime import datetime
from types import SimpleNamespace

import mlx.core as mx
import psutil
import pytest

from fedmlx import Agent, Coordinator, FedmlxError, Task
from fedmlx.causes import Cause
from fedmlx.client import conditions
from fedmlx.client.conditions import Conditions, Hours, memory_size
from fedmlx.learning.runtime import hardware
from tests.support import linear
from tests.support.rig import until
from tests.support.stand_ins import StandIns

ROOM = 100 * 2**20  # for an agent, above what the tests' process holds already


@pytest.mark.parametrize(
    ("hours", "inside", "outside"),
    [
        ("22:00-07:00", "22:00 23:59 00:00 06:59", "07:00 12:00 21:59"),
        ("9:30 \N{EN DASH} 17:00", "09:30 16:59", "09:29 17:00 00:00"),
        ("18:00-00:00", "18:00 23:59", "00:00 17:59"),
        ("24:00-06:00", "00:00 05:59", "06:00 23:59"),
        ("00:00-24:00", "00:00 23:59", ""),
    ],
)
def test_hours_include_their_start_exclude_their_end_and_may_span_midnight(hours, inside, outside):
    moments = f"{inside} {outside}".split()
    assert [time for time in moments if datetime.strptime(time, "%H:%M") in Hours.parse(hours)] == inside.split()


@pytest.mark.parametrize(
    "hours", ["", "22:00", "9-5", "10pm-7am", "25:00-07:00", "22:60-07:00", "24:30-01:00", "7:00-07:00"]
)
def test_hours_that_are_unclear_are_refused(hours):
    with pytest.raises(FedmlxError, match="--hours is"):
        Agent(linear.task, None, home="unused", hours=hours)


def test_hours_are_local_and_follow_a_change_of_time_zone(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "AAA+6")
        hour = conditions._now().hour
        limits = Conditions(False, f"{hour:02}:00-{(hour + 2) % 24:02}:00", None)
        assert limits.unmet() is None
        patch.setenv("TZ", "BBB-6")
        assert limits.unmet().words.startswith(f"outside its hours, {hour:02}:00-")
    conditions._now()  # back to the machine's zone


def test_a_memory_size_needs_a_unit():
    sizes = [memory_size(size) for size in ("4GB", "1.5 g", "500MiB", 123)]
    assert sizes == [4_294_967_296, 1_610_612_736, 524_288_000, 123]
    for size in ("4", "0GB", "-1GB", "1,5GB", "lots", 0, 4.5):
        with pytest.raises(FedmlxError, match="as in 4GB"):
            memory_size(size)


def test_only_a_battery_that_is_known_to_be_unplugged_means_rest(monkeypatch):
    def reason(sensor):
        monkeypatch.setattr(psutil, "sensors_battery", sensor)
        return Conditions(True, None, None).unmet()

    def no_power_supplies():
        raise FileNotFoundError

    assert reason(lambda: SimpleNamespace(power_plugged=False)) == Cause("on_battery", "on battery")
    assert reason(lambda: SimpleNamespace(power_plugged=None)) is None
    assert reason(lambda: None) is None and reason(no_power_supplies) is None


@pytest.fixture
async def federation(tmp_path, monkeypatch):
    """A coordinator that needs one update, and a way to make its one agent."""
    monkeypatch.setattr(conditions, "_INTERVAL", 0.02)
    config = {"broker": {"listen": "127.0.0.1:0", "heartbeat": 0.1}, "rounds": {"min_clients": 1, "total": 1}}
    async with Coordinator(linear.task, config, state=tmp_path / "state", stay=True) as coordinator:
        code = await coordinator.invite()

        def agent(train, **options):
            return Agent(
                Task(linear.model, train=train), range(3), invite=code, name="a", home=tmp_path / "a", **options
            )

        async def resting():
            while not any(reasons := [client["resting"] for client in (await coordinator.status())["clients"]]):
                await asyncio.sleep(0.05)
            return reasons[0]

        yield SimpleNamespace(agent=agent, resting=resting, history=coordinator.history)


async def test_unplugging_stops_training_and_the_mac_is_kept_awake_only_while_it_works(
    federation, tmp_path, monkeypatch
):
    battery, finish, pids = SimpleNamespace(power_plugged=True), threading.Event(), tmp_path / "pids"
    monkeypatch.setattr(psutil, "sensors_battery", lambda: battery)
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    programs = StandIns(tmp_path / "bin", monkeypatch)
    programs.add("caffeinate", f"echo $$ >>'{pids}'; exec sleep 300")
    pids.touch()

    def holders():
        return [psutil.pid_exists(int(pid)) for pid in pids.read_text().split()]

    def train(model, data, context):
        while not finish.wait(0.01):
            context.progress()

    async with federation.agent(train, mains_only=True, stay=True) as agent:
        await until(lambda: holders() == [True])
        battery.power_plugged = False
        assert await federation.resting() == "on battery"
        assert holders() == [False]
        battery.power_plugged = True
        await until(lambda: holders() == [False, True])
        finish.set()
        await agent.wait()
        assert holders() == [False, False] and len(await federation.history()) == 1
    assert programs.calls == [f"caffeinate -i -w {os.getpid()}"] * 2


async def test_training_that_breaks_the_cap_stops_and_says_so_here_and_at_the_coordinator(federation, caplog):
    attempts, cap = [], hardware.idle_memory() + ROOM

    def greedy(model, data, context):
        attempts.append(context.round)
        mx.eval(hoard := mx.ones(cap // 4 + 1))
        while hoard.size and not threading.Event().wait(0.01):
            context.progress()

    async with federation.agent(greedy, max_memory=cap):
        assert "over its memory cap of" in await federation.resting()
        await until(lambda: mx.get_active_memory() < cap)
        assert mx.set_memory_limit(cap) < cap  # the call gives the limit before it
    assert attempts == [1] and "raise --max-memory" in caplog.text


async def test_an_agent_that_is_over_its_cap_at_rest_ends(federation):
    hoard, cap = [], hardware.idle_memory() + ROOM

    def leaky(model, data, context):
        hoard.append(mx.ones(cap // 4 + 1))
        mx.eval(hoard)
        while not threading.Event().wait(0.01):
            context.progress()

    with pytest.raises(FedmlxError, match="without training, over its cap of 1 MB; raise --max-memory"):
        await federation.agent(leaky, max_memory="1MB").__aenter__()
    async with federation.agent(leaky, max_memory=cap) as agent:
        with pytest.raises(FedmlxError, match="without training"):
            await agent.wait()
    hoard.clear()
