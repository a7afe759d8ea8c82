"""Tasks that end their agent's process, or never let it end."""

import asyncio
import signal
import sys

import numpy as np
import pytest

from fedmlx import Coordinator, FedmlxError, Task, simulate
from tests.client.test_agent import LOCAL, killed
from tests.coordinator.rounds.test_stragglers import notices, said
from tests.support import linear
from tests.support.processes import ROOT
from tests.support.rig import query, rig, until, virtual

THREE = {"start_with": 3}


async def crash(fleet, agent, name="c"):
    """End an agent in the middle of its training, with its home as a kill would leave it."""
    await until(lambda: hasattr(agent.training, "performed"))
    left = (note := fleet.folder / f"home-{name}/running.json").read_bytes()
    agent.link.cut(3600)
    await killed(fleet, agent)
    note.write_bytes(left)
    fleet.broker.meddle = lambda topic, packet: [packet]


@virtual
async def test_sys_exit_in_training_is_a_failure_that_both_sides_name_and_the_agent_outlives(tmp_path, caplog):
    leaving = Task(linear.model, lambda model, x, y: sys.exit("no licence"))
    async with rig(tmp_path, linear.config(2, rounds=THREE)) as fleet:
        await asyncio.gather(*[await fleet.agent(name, task=leaving if name == "c" else None) for name in "abc"])
        assert await fleet.cohorts() == ["ab", "ab"]
    assert query(fleet.state, "SELECT client, reason FROM refusals") == [
        ("c", "its task called sys.exit('no licence')")
    ]
    assert "round 1: the task called sys.exit('no licence')" in caplog.text


@virtual
async def test_sys_exit_while_the_model_is_built_is_an_error_and_the_coordinator_hears_of_it(tmp_path):
    async with rig(tmp_path, linear.config()) as fleet:
        with pytest.raises(FedmlxError, match=r"sys.exit\(0\) while loading"):
            await (await fleet.agent("a", task=Task(lambda: sys.exit(0), linear.loss)))
        await asyncio.sleep(1)
        assert "sys.exit while loading" in (await notices(fleet))["a"]


async def test_sys_exit_in_a_simulation_is_an_error_and_not_the_end_of_the_program():
    with pytest.raises(FedmlxError, match=r"sys.exit\(3\)"):
        await simulate(Task(linear.model, lambda model, x, y: sys.exit(3)), linear.SHARDS, linear.config())


@virtual
async def test_the_coordinator_names_a_client_that_dies_at_work_and_never_returns(tmp_path, caplog):
    async with rig(tmp_path, linear.config(1, rounds=THREE)) as fleet:
        *_, doomed = [await fleet.agent(name, seconds=1) for name in "abc"]
        await crash(fleet, doomed)
        await fleet.running
        assert list(await notices(fleet)) == ["c"]
    (warning,) = said(caplog, "coordinator")
    assert warning.startswith("c: it vanished while at work on round 1") and "crashed" in warning


@virtual
async def test_after_one_kill_both_sides_say_so_and_the_work_is_done_again_at_once(tmp_path, caplog):
    async with rig(tmp_path, linear.config(1, rounds=THREE)) as fleet:
        *_, doomed = [await fleet.agent(name, seconds=1) for name in "abc"]
        await crash(fleet, doomed)
        await (await fleet.agent("c"))
        np.testing.assert_allclose(await fleet.weights(), linear.FEDAVG["after_each_round"][0], atol=1e-6)
        assert await notices(fleet) == {} and not (tmp_path / "home-c/running.json").exists()
    for side in ("client", "coordinator"):
        (warning,) = said(caplog, side)
        assert "died while training in round 1" in warning and "memory" in warning


@virtual
async def test_an_agent_that_is_restarted_into_the_same_crash_rests_ever_longer_and_holds_up_no_round(tmp_path):
    clock, starts = asyncio.get_running_loop().time, []
    async with rig(tmp_path, linear.config(None, rounds=THREE)) as fleet:
        for name in "ab":
            await fleet.agent(name, seconds=4)
        for _ in range(4):
            await crash(fleet, await fleet.agent("c", seconds=1))
            starts.append(clock())
        assert np.diff(starts) == pytest.approx([0, 5 + 2, 20 + 2], abs=4)
        assert fleet.rounds_done() >= starts[-1] // 4 - 2
        await fleet.agent("c")
        await asyncio.sleep(2)
        assert "4 times in a row" in (await notices(fleet))["c"]


@virtual
async def test_an_agent_that_was_stopped_in_good_order_is_not_said_to_have_died(tmp_path, caplog):
    async with rig(tmp_path, linear.config(1, rounds={"min_clients": 1})) as fleet:
        agent = await fleet.agent("a", seconds=100)
        await until(lambda: hasattr(agent.training, "performed"))
        agent.cancel()
        await asyncio.sleep(60)
        await (await fleet.agent("a"))
    assert said(caplog, "") == []


FAULTY = """
import ctypes, pathlib, threading
import fedmlx
from tests.support import linear

def read_address_zero(model, data, context):
    if not (mark := pathlib.Path("crashed")).exists():
        mark.touch()
        ctypes.string_at(0)
    threading.Event().wait()

task = fedmlx.Task(linear.model, train=read_address_zero)
"""


async def test_a_real_segfault_is_named_on_both_sides_and_a_hung_task_does_not_keep_its_agent_from_ending(
    tmp_path, processes, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    (tmp_path / "task.py").write_text(FAULTY)
    (tmp_path / "data").mkdir()
    np.savez(tmp_path / "data/c.npz", x=np.zeros((4, 3), "f4"), y=np.zeros((4, 1), "f4"))
    config = linear.config(1, rounds={"min_clients": 1}, broker=LOCAL)
    async with Coordinator(linear.task, config, state=tmp_path / "state") as coordinator:
        first = processes.client(await coordinator.invite(), "c")
        assert await asyncio.to_thread(first.wait, 90) == -signal.SIGSEGV
        assert "Segmentation fault" in first.output and "in read_address_zero" in first.output
        second = processes.client(None, "c")
        async with asyncio.timeout(90):
            while True:
                (client,) = (await coordinator.status())["clients"]
                if client["activity"] == "training" and "died while training in round 1" in (client["notice"] or ""):
                    break
                await asyncio.sleep(0.05)
        await coordinator.revoke("c")
        assert await asyncio.to_thread(second.wait, 90) == 1
    assert "died while training in round 1" in second.output and second.output.endswith("was revoked\n")
