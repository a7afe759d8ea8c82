"""Any piece of a user's code fails, in any way and any round, and the run is started again as a service would be."""

import asyncio
import math
import random
import re
import traceback

import pytest

from fedmlx import simulate
from fedmlx.concurrency import stop, within
from fedmlx.coordinator import reports
from tests.support import failing
from tests.support.failing import SHARDS, WAYS, Failing, count
from tests.support.rig import query, rig, virtual

TOTAL = 3
ON_COORDINATOR = ("evaluate", "prepare", "rule", "on_round")
CAUSES = {
    "raises": "ValueError: the cause",
    "runs dry": "StopIteration",
    "exits": r"called sys\.exit\(0\)",
    "spins": r"hung: .* at line \d+ of .*failing\.py",
    "blocks": r"hung: .* at line \d+ of .*failing\.py",
    "nan": "NaN or infinity|nan examples",
}
WRONG_TYPE = {
    "evaluate": "metrics as a list",
    "metrics": "metrics as a str",
    "prepare": "prepare must store mx.arrays",
    "rule": r"rule's result\['w'\] is .* must be a number",
    "train": "training removed or reshaped w",
}
HARMLESS = {("on_round", "nan"), ("on_round", "wrong type"), ("evaluate", "nan"), ("metrics", "nan")}


def drawn(piece, ways, number, seed):
    rng = random.Random(seed)
    for way in rng.sample(ways, number):
        code = Failing(piece, way, rng.randrange(TOTAL), rng.choice([1, math.inf, math.inf]))
        tables = {"aggregation": rng.choice([{}, {"mode": "buffered", "buffer": 2}]), "checkpoints": {"keep": 1}}
        if piece in ("loss", "batches"):  # in training, and not in an evaluation that comes first
            tables["evaluation"] = {"data": None}
        elif piece == "metrics":  # on the clients
            tables["evaluation"] = {"data": None, "validation": 0.5}
        elif piece != "evaluate":
            tables["evaluation"] = {"validation": rng.choice([0, 0.5])}
        print(code, tables)
        yield code, code.config(TOTAL, **tables)


def assert_named(code, said):
    assert code.failures
    if (code.piece, code.way) not in HARMLESS:
        cause = CAUSES.get(code.way) or WRONG_TYPE.get(code.piece, f"task's {code.piece}")
        assert re.search(cause, said), said
        assert code.piece not in ON_COORDINATOR or code.piece.removesuffix("e") in said


def told(error):
    return "".join(traceback.format_exception(error))


@pytest.fixture(autouse=True)
def quick_watchdog(monkeypatch):
    failing.quick_watchdog(monkeypatch)


@pytest.mark.parametrize("piece", failing.SPOILT)
async def test_a_simulation_ends_with_the_cause_and_once_that_is_mended_with_the_right_model(
    tmp_path, caplog, thorough, piece
):
    for seed in range(3 if thorough else 1):
        for code, config in drawn(piece, WAYS, len(WAYS) if thorough else 2, f"{piece} {seed}"):
            caplog.clear()
            state, said = tmp_path / f"{code.way} {seed}", ""
            try:
                await simulate(code.task(), SHARDS, config, state=state)
            except Exception as error:
                said = told(error)
            finally:
                code.mend()
            assert_named(code, said + str(query(state, "SELECT reason FROM assignments")))
            result = await simulate(code.task(), SHARDS, config, state=state)
            assert (len(result.history), count(state)) == (TOTAL, TOTAL)


@pytest.mark.parametrize("piece", failing.SPOILT)
def test_a_coordinator_exits_at_most_once_and_goes_on_or_says_what_to_mend(tmp_path, caplog, thorough, piece):
    # Here the agents share the coordinator's process, which one that hangs or exits would take with it.
    ways = WAYS if piece in ON_COORDINATOR else [way for way in WAYS if way not in ("exits", "spins", "blocks")]
    for seed in range(3 if thorough else 1):
        for code, config in drawn(piece, ways, len(ways) if thorough else len(ways) // 2, f"real {piece} {seed}"):
            caplog.clear()
            try:
                as_a_service(tmp_path / f"{code.way} {seed}", code, config, caplog)
            finally:
                code.mend()


@virtual
async def as_a_service(folder, code, config, caplog):
    async def start():
        """Returns what the status says once the run is over, or has had time to be."""
        async with fleet.coordinator(config):
            agents[:] = agents or [await fleet.agent(name, data, stay=True) for name, data in SHARDS.items()]
            await within(15, asyncio.shield(fleet.running))
            return await reports.status(fleet.run.store)

    async with rig(folder, task=code.task()) as fleet:
        agents, said = [], ""
        try:
            status = await start()
        except Exception as error:
            said, status = told(error), await start()
        assert_named(code, said + caplog.text + str(query(fleet.state, "SELECT reason FROM assignments")))
        lasting = code.times > 1 or (code.piece, code.way) == ("train", "wrong type")  # which spoils the agent's model
        if code.piece in ("evaluate", "on_round") or not lasting:
            assert status["finished"]
        elif not status["finished"]:
            assert code.piece in status["waiting_for"] if code.piece in ON_COORDINATOR else status["refusals"]
            code.mend()
            await stop(*(agents.pop() for _ in SHARDS))
            assert (await start())["finished"]
        assert (fleet.rounds_done(), count(fleet.state)) == (TOTAL, TOTAL)
        if code.piece in ON_COORDINATOR:
            assert not query(fleet.state, "SELECT * FROM assignments WHERE verdict = 'refused'")
        assert [row["round"] for row in code.rows] == [1, 2, 3]


@pytest.mark.parametrize(
    ("piece", "way"),
    [("metrics", "runs dry"), ("weight", "wrong type"), ("batches", "wrong type"), ("statistics", "wrong type")],
)
async def test_what_the_draws_have_found_stays_named(piece, way):
    code = Failing(piece, way)
    with pytest.raises(Exception) as caught:
        await simulate(code.task(), SHARDS, code.config(1))
    assert_named(code, told(caught.value))
