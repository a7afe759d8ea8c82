"""Clients that hang, or whose work always comes too late."""

import asyncio

import numpy as np
import pytest

from fedmlx.coordinator import reports
from fedmlx.coordinator.rounds.events import Gone, Online, Tick
from tests.coordinator.rounds.test_state_machine import Machine
from tests.support import linear
from tests.support.rig import query, rig, until, virtual

FOR_EVER = 10**6


async def notices(fleet):
    fleet.daemon.housekeeping.write_status()
    clients = (await reports.status(fleet.run.store))["clients"]
    return {client["name"]: client["notice"] for client in clients if client["notice"]}


def said(caplog, side):
    return [r.getMessage() for r in caplog.records if r.levelname == "WARNING" and r.name.startswith(f"fedmlx.{side}")]


def timing_out_twice(online="abc", **settings):
    """c is on trial in round 3, which has opened at 100 s."""
    machine = Machine(online, start_with=len(online), timeout=50, **settings)
    for moment in (50, 100):
        machine.deliver(online.replace("c", "")).feed(Tick(), at=moment).commit()
    return machine


@virtual
async def test_a_hung_client_costs_two_timeouts_and_is_waited_for_again_once_it_is_well(tmp_path, caplog):
    clock = asyncio.get_running_loop().time
    async with rig(tmp_path, linear.config(22, rounds={"start_with": 3, "timeout": 20})) as fleet:
        *_, hung = [await fleet.agent(name, seconds=FOR_EVER if name == "c" else 2) for name in "abc"]
        await until(lambda: fleet.rounds_done() == 8)
        assert clock() == pytest.approx(2 * 20 + 6 * 2, abs=3)
        assert "rounds.timeout = 20 s" in (await notices(fleet))["c"]
        hung.training.seconds = 7  # well, but still the slowest: it can win no race against the others
        np.testing.assert_allclose(await fleet.weights(), linear.replay(await fleet.history()), atol=1e-5)
        cohorts = await fleet.cohorts()
        assert (cohorts[:8], cohorts[-4:]) == (["ab"] * 8, ["abc"] * 4)
        assert await notices(fleet) == {}
    for side in ("client", "coordinator"):
        (warning,) = said(caplog, side)
        assert "c: its work is lost" in warning and "rounds.timeout" in warning and "hangs" in warning
    assert query(fleet.state, "SELECT * FROM assignments WHERE verdict IS NULL") == []


@pytest.mark.parametrize(
    ("tables", "setting"),
    [
        ({"rounds": {"start_with": 3, "timeout": 5}}, "rounds.timeout = 5"),
        ({"rounds": {"start_with": 3, "max_clients": 2, "spare_clients": 1}}, "rounds.max_clients = 2"),
        ({"aggregation": {"mode": "buffered", "buffer": 2, "max_staleness": 1}}, "aggregation.max_staleness = 1"),
    ],
)
@virtual
async def test_both_sides_are_told_what_to_change_for_a_client_that_is_always_late(tmp_path, caplog, tables, setting):
    async with rig(tmp_path, linear.config(7, **tables)) as fleet:
        await asyncio.gather(*[await fleet.agent(name, seconds=8 if name == "c" else 1) for name in "abc"])
        assert set(await fleet.cohorts()) == {"ab"}
        assert {name: setting in notice for name, notice in (await notices(fleet)).items()} == {"c": True}
    assert [[setting in line for line in said(caplog, side)] for side in ("client", "coordinator")] == [[True]] * 2


def test_one_late_round_changes_nothing():
    machine = Machine("abc", start_with=3, timeout=50)
    for moment in (50, 100, 150):
        assert not machine.deliver("ab").committing
        machine.feed(Tick(), at=moment).commit().deliver("abc").commit()
    assert not machine.deliver("ab").committing


def test_a_client_that_was_offline_is_not_taken_for_a_slow_one():
    machine = Machine("abc", start_with=3, timeout=50)
    for moment in (60, 120):
        machine.feed(Gone("c"), Tick(), at=moment).deliver("ab").feed(Online("c"), Gone("c")).commit()
        machine.feed(Online("c")).deliver("ab").commit()
    assert not machine.deliver("ab").committing


def test_work_on_trial_counts_if_its_round_is_open_and_never_in_a_later_one():
    assert timing_out_twice().deliver("cab").committing == "abc"
    machine = timing_out_twice().deliver("ab").commit()
    assert machine.deliver("c").closed == {"c": "not_needed"} and machine.deliver("ab").committing == "ab"
    assert machine.commit().drawn == "abc" and not machine.deliver("ab").committing


def test_a_round_that_needs_the_client_on_trial_gets_it():
    machine = timing_out_twice().deliver("ab").commit().deliver("a").feed(Gone("b"))
    assert machine.feed(Tick(), at=150).drawn == "c"
    assert machine.deliver("c").committing == "ac"


@pytest.mark.parametrize(("fewest", "most"), [(1, 1), (2, 2), (2, 3)])
def test_the_cohorts_are_those_that_waiting_out_every_timeout_would_give(monkeypatch, fewest, most):
    def cohorts():
        machine, found = Machine("abcd", start_with=4, timeout=50, min_clients=fewest, max_clients=most), []
        while len(found) < 40:
            if machine.committing:
                found.append(machine.committing)
                machine.commit()
            elif working := [t.client for t in machine.rounds.assignments.values() if not t.held and t.client != "c"]:
                machine.now += 1
                machine.deliver(working[0])
            else:
                machine.feed(Tick(), at=machine.rounds.wake_at(machine.now))
        return found, machine.now

    quick, quick_seconds = cohorts()
    monkeypatch.setattr("fedmlx.coordinator.rounds.stragglers._TIMEOUTS", 1000)
    patient, patient_seconds = cohorts()
    assert quick == patient and quick_seconds <= 2 * 50 + 40 * most < patient_seconds
