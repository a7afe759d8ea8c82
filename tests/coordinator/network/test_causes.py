"""A cause's code travels and is stored beside its words, and nothing that a client puts in one does harm."""

import json
import math

import numpy as np
import pytest

from fedmlx import FedmlxError
from fedmlx.causes import Cause
from fedmlx.coordinator import reports
from fedmlx.protocol.messages import Failure, Goodbye
from tests.support import linear
from tests.support.rig import query, rig, tensors, until, virtual

ALONE = linear.config(2, rounds={"min_clients": 1})


def stored(fleet, table):
    rows = query(fleet.state, f"SELECT reason, cause FROM {table} WHERE reason != ''")
    return [(words, cause and json.loads(cause)) for words, cause in rows]


@virtual
async def test_a_refusal_has_its_code_and_values_on_the_wire_in_both_tables_and_after_a_restart(tmp_path):
    words, coded = "it was made from version 7, not from 1 as assigned", {"version": 7, "assigned": 1}
    async with rig(tmp_path) as fleet:
        async with fleet.coordinator(ALONE):
            puppet = await fleet.puppet("a")
            puppet.send(puppet.update(assignment := await puppet.assignment(), version=7))
            verdict = await puppet.verdict(assignment.token)
            assert (verdict.reason, verdict.cause) == (words, Cause("wrong_version", values=coded))
            await fleet.refusals()
        for table in ("assignments", "refusals"):
            assert stored(fleet, table) == [(words, {"code": "wrong_version", "values": coded})]
        async with fleet.coordinator(ALONE):
            puppet.session._restart()
            await puppet.join()
            puppet.beat(assignment.token)
            assert await puppet.verdict(assignment.token) == verdict


@virtual
async def test_a_value_out_of_range_names_its_tensor_and_size(tmp_path):
    async with rig(tmp_path, ALONE) as fleet:
        puppet = await fleet.puppet("a")
        assignment = await puppet.assignment()
        puppet.send(puppet.update(assignment, tensors(bias=np.full(1, -(2.0**70), np.float32))))
        cause = (await puppet.verdict(assignment.token)).cause
        assert cause == Cause("diverged", values={"tensor": "bias", "size": 2.0**70})


CLAIMS = [
    (None, None),  # as from release 0.1
    (Cause("from_a_later_release", values={"n": 3}), {"code": "from_a_later_release", "values": {"n": 3}}),
    (Cause("diverged", "other words", {"tensor": [1], "size": "x"}), {"code": "diverged", "values": {"size": "x"}}),
    (Cause("diverged", values={"size": math.nan, "raw": b"\0"}), {"code": "diverged", "values": {"size": None}}),
    (Cause("\x1b" + "c" * 999, values={"\n": "v" * 999}), {"code": f" {'c' * 62}…", "values": {" ": f"{'v' * 63}…"}}),
    (Cause("long", values={str(n): "\N{SNOWMAN}" * 64 for n in range(2)}), {"code": "long"}),
    (Cause("many", values={str(n): n for n in range(999)}), {"code": "many", "values": {str(n): n for n in range(8)}}),
]


@pytest.mark.parametrize(("claimed", "kept"), CLAIMS)
@virtual
async def test_a_clients_own_cause_is_kept_within_bounds(tmp_path, claimed, kept):
    async with rig(tmp_path, ALONE) as fleet:
        puppet = await fleet.puppet("a")
        puppet.send(Failure((token := (await puppet.assignment()).token), "it failed", claimed))
        assert (await puppet.verdict(token)).reason == "it failed"
        assert stored(fleet, "assignments") == [("it failed", kept)]


@virtual
async def test_the_status_has_the_codes_for_waiting_resting_and_trouble(tmp_path):
    async def status():
        await fleet.refusals()  # by when it has been written again
        found = await reports.status(fleet.run.store)
        return found["waiting_cause"], *found["clients"]

    async with rig(tmp_path, linear.config(1)) as fleet:
        puppet = await fleet.puppet("a", resting="on battery", resting_cause=Cause("on_battery"))
        waiting, client = await status()
        assert waiting == {"code": "too_few_clients", "values": {"short": 2, "online": 0}}
        assert (client["resting"], client["resting_cause"]["code"]) == ("on battery", "on_battery")
        puppet.send(Goodbye("it broke", Cause("agent_stopped")))
        _, client = await status()
        assert (client["notice"], client["notice_cause"]["code"]) == ("it broke", "agent_stopped")


@virtual
async def test_a_stranger_that_is_turned_away_is_stored_with_the_code(tmp_path):
    async with rig(tmp_path, ALONE) as fleet:
        await fleet.puppet("a", invite := await fleet.invite())
        with pytest.raises(FedmlxError, match="used up"):
            await fleet.puppet("b", invite)
        ((_, cause),) = await until(lambda: stored(fleet, "refusals"))
        assert cause == {"code": "invite_used_up"}
