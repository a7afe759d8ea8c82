"""The policy for a user's code on the coordinator, and who is blamed when a round diverges."""

import asyncio
import math
import os
import subprocess
import sys
import threading

import mlx.core as mx
import numpy as np
import pytest

from fedmlx import Agent, Coordinator, FedmlxError, Task, simulate
from fedmlx.coordinator import control, reports
from fedmlx.learning.runtime import time_limits
from fedmlx.learning.runtime.thread import compute
from tests.support import failing, linear, scripted
from tests.support.failing import ROWS, SHARDS, Failing, count
from tests.support.processes import ROOT
from tests.support.rig import query, rig, until, virtual

ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT)}
REFUSED = "SELECT client, reason FROM assignments WHERE verdict = 'refused'"


async def agents(fleet, **options):
    return [await fleet.agent(name, data, stay=True, **options) for name, data in SHARDS.items()]


@pytest.mark.parametrize("way", ["raises", "blocks"])
@virtual
async def test_a_run_resumes_from_weights_that_its_evaluation_fails_on(tmp_path, monkeypatch, way):
    failing.quick_watchdog(monkeypatch)
    code = Failing("evaluate", way, round=2)
    async with rig(tmp_path, task=code.task()) as fleet:
        async with fleet.coordinator(code.config(2)):
            await agents(fleet)
            await fleet.running
        async with fleet.coordinator(code.config(3)):
            assert code.failures == 1
            code.mend()
            await fleet.running
            assert [row["metrics"].get("loss") for row in await fleet.history()] == [-1, None, -3]


@pytest.mark.parametrize("command", [("resume", {}), ("set", {"server.learning_rate": 1})], ids=["resume", "set"])
@virtual
async def test_a_coordinator_that_stays_is_halted_by_its_rule_and_tries_again_when_told(tmp_path, command):
    code = Failing("rule", round=2)
    async with rig(tmp_path, task=code.task()) as fleet, fleet.coordinator(code.config(3), stay=True):
        await agents(fleet)
        await fleet.daemon.loop.halted.wait()
        await asyncio.sleep(30)
        status = await reports.status(fleet.run.store)
        assert (status["round"], status["paused"], code.failures) == (1, True, 3)
        assert "the aggregation rule failed: ValueError: the cause" in status["waiting_for"]
        code.mend()
        await control.request(fleet.run.store, *command)
        await fleet.daemon.loop.finished.wait()
    assert count(tmp_path / "state") == 3 and not query(fleet.state, REFUSED)


async def test_waiting_for_a_halted_run_raises(tmp_path):
    code = Failing("rule")
    config = code.config(1, broker={"listen": "127.0.0.1:0"}, rounds={"min_clients": 1})
    async with (
        Coordinator(code.task(), config, state=tmp_path / "state", stay=True) as coordinator,
        Agent(code.task(), ROWS, invite=await coordinator.invite(), name="a", home=tmp_path / "a"),
    ):
        with pytest.raises(FedmlxError, match="halted: the aggregation rule failed: ValueError"):
            await coordinator.wait()


async def test_the_status_names_a_slow_on_round_and_not_the_clients(tmp_path):
    called, release = threading.Event(), threading.Event()
    config = Failing().config(2, broker={"listen": "127.0.0.1:0"}, rounds={"min_clients": 1})
    config["on_round"], task = lambda row: (called.set(), release.wait(60)), Failing().task()
    async with (
        Coordinator(task, config, state=tmp_path / "state") as coordinator,
        Agent(task, ROWS, invite=await coordinator.invite(), name="a", home=tmp_path / "a"),
    ):
        await until(called.is_set)
        status = await coordinator.status()
        release.set()
    assert status["waiting_for"] == "on_round to return"


async def test_a_restart_does_not_meet_the_updates_that_the_rule_failed_on(tmp_path):
    def rule(updates, context):
        return {name: [1 / u.delta(name).item() for u in updates][:1] for name in context.names}

    task, config = scripted.task(2), scripted.config(1, aggregation={"rule": rule})
    with pytest.raises(ZeroDivisionError):
        await simulate(task, {"a": scripted.shard([0, 0])}, config, state=tmp_path)
    result = await simulate(task, {"a": scripted.shard([2, 4])}, config, state=tmp_path)
    assert scripted.vector(result.model).tolist() == [0.5, 0.25]


@virtual
async def test_one_enormous_update_cannot_halt_a_run_by_tripping_its_rule(tmp_path):
    def rule(updates, context):
        return {name: [max(math.log(math.exp(u.delta(name).item())) for u in updates)] for name in context.names}

    config = scripted.config(2, rounds={"start_with": 3}, aggregation={"rule": rule})
    async with rig(tmp_path, config, scripted.task(2)) as fleet:
        for name, size in {"a": 1, "b": 1e9, "c": 2}.items():
            await fleet.agent(name, scripted.shard([size, size]))
        await fleet.running
        assert scripted.vector((await fleet.run.result()).model).tolist() == [2, 2]
    assert [client for client, _ in query(fleet.state, REFUSED)] == ["b"]


def test_an_evaluation_that_kills_the_process_is_left_out_at_the_third_start(tmp_path):
    (tmp_path / "crash.py").write_text(
        "import os\n"
        "from tests.support.failing import *\n"
        "from tests.support.rig import rig, virtual\n"
        "def evaluate(model, data):\n"
        "    return os._exit(9) if model.w.item() == 1 else {'loss': model.w.item()}\n"
        "@virtual\n"
        "async def main(folder):\n"
        "    task = Task(Failing().task().model, train=Failing().task().train, evaluate=evaluate)\n"
        "    async with rig(folder, Failing().config(2), task) as fleet:\n"
        "        for name, data in SHARDS.items():\n"
        "            await fleet.agent(name, data)\n"
        "        await fleet.running\n"
        "        print([row['metrics'].get('loss') for row in await fleet.history()])\n"
        "main(__import__('pathlib').Path('run'))\n"
    )
    starts = [
        subprocess.run([sys.executable, "crash.py"], cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True)
        for _ in range(3)
    ]
    assert [start.returncode for start in starts] == [9, 9, 0]
    assert starts[2].stdout == "[None, None]\n" and "died in the task's evaluation" in starts[2].stderr


async def test_a_hang_is_given_up_by_the_real_clock(monkeypatch):
    monkeypatch.setattr(time_limits, "_LEAST", 0.1)
    release, limits = threading.Event(), time_limits.TimeLimits()

    def wait():
        with limits.calling("it", timeout=0.01):
            release.wait()

    with pytest.raises(FedmlxError, match=r"it hung: .* line \d+ of .*test_user_code.py; .* raise rounds.timeout"):
        await compute(wait)
    assert await compute(lambda: (mx.ones(2) + 1).tolist()) == [2, 2]
    release.set()


@pytest.mark.parametrize(
    ("field", "content", "message"),
    [
        ("shared", {"note": "text"}, r"context.shared\['note'\] is 'text', but it must be a number"),
        ("state", {"last": None}, r"context.state\['last'\] is None, but it must be a number"),
        ("state", {1: np.ones(1)}, "context.state has the key 1"),
        ("shared", {"c": np.array([np.nan])}, "the aggregation rule would leave NaN or infinity in shared/c"),
    ],
)
async def test_what_a_rule_cannot_keep_is_named(field, content, message):
    def rule(updates, context):
        getattr(context, field).update(content)
        return {name: updates[0].delta(name) for name in context.names}

    with pytest.raises(FedmlxError, match=message):
        await simulate(linear.task, linear.SHARDS, linear.config(1, aggregation={"rule": rule}))


async def test_an_on_round_that_is_async_is_run():
    rounds = []

    async def on_round(row):
        await asyncio.sleep(0)
        rounds.append(row["round"])

    await simulate(linear.task, linear.SHARDS, linear.config(2, on_round=on_round))
    assert rounds == [1, 2]


@pytest.mark.parametrize(
    ("server", "keep"),
    [
        ({"optimizer": "sgd", "learning_rate": 1e20}, 10),
        ({"optimizer": "sgd", "learning_rate": 3e4}, 1),
        ({"optimizer": "adam", "learning_rate": 1e20}, 10),
    ],
)
async def test_training_that_diverges_from_where_the_server_stepped_blames_the_server(tmp_path, server, keep):
    config = linear.config(50, server, checkpoints={"keep": keep})
    with pytest.raises(FedmlxError, match=r"lower server\.learning_rate"):
        await simulate(linear.task, linear.SHARDS, config, state=tmp_path)
    assert all("server.learning_rate" in why and "client.learning" not in why for _, why in query(tmp_path, REFUSED))


@pytest.mark.parametrize("server", [linear.FEDAVG["server"], linear.ADAM["server"]], ids=["fedavg", "adam"])
async def test_training_that_diverges_by_itself_in_a_later_round_does_not(server):
    def train(model, data, context):
        model.bias = model.bias + (1e-3 if context.round < 3 else math.nan)

    with pytest.raises(FedmlxError, match=r"round 3 .* lower client\.learning_rate"):
        await simulate(Task(linear.model, train=train), linear.SHARDS, linear.config(5, server))


@virtual
async def test_a_server_step_that_overflows_refuses_nobody_and_a_lower_rate_gets_past_it(tmp_path):
    config = scripted.config(2, server={"optimizer": "sgd", "learning_rate": 1e30})
    async with rig(tmp_path, task=scripted.task(2)) as fleet, fleet.coordinator(config, stay=True):
        for name in "ab":
            await fleet.agent(name, scripted.shard([2.0**40, 0]), stay=True)
        await until(fleet.daemon.loop.halted.is_set)
        assert "lower server.learning_rate, which is 1e+30" in (await reports.status(fleet.run.store))["waiting_for"]
        await control.request(fleet.run.store, "set", {"server.learning_rate": 0.5})
        await fleet.daemon.loop.finished.wait()
        assert scripted.vector((await fleet.run.result()).model).tolist() == [2.0**39, 0]
    assert not query(fleet.state, REFUSED)


@pytest.mark.parametrize(
    ("in_file", "expected"), [([7.0], 7), ([0.0], 8), (None, 8)], ids=["set", "as built", "left out"]
)
async def test_prepare_keeps_what_a_warm_start_has_set_even_after_a_restart(tmp_path, caplog, in_file, expected):
    mx.savez(
        path := str(tmp_path / "start.npz"), w=mx.array([5.0]), **({"total": mx.array(in_file)} if in_file else {})
    )
    code = Failing("statistics", times=1)
    config = code.config(1, model={"weights": path})
    with pytest.raises(ValueError, match="the cause"):
        await simulate(code.task(), SHARDS, config, state=tmp_path / "state")
    model = (await simulate(code.task(), SHARDS, config, state=tmp_path / "state")).model
    assert (model.w.item(), model.total.item()) == (6, expected)
    assert any("prepare" in line and "model.weights" in line and "total" in line for line in caplog.messages)
