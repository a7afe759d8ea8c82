"""Stopping, resuming, rolling back, and what can go wrong with a state folder."""

import asyncio
import errno
import gc

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import psutil
import pytest

from fedmlx import Coordinator, FedmlxError, Task, parameters, simulate
from fedmlx.coordinator import reports
from fedmlx.coordinator.storage import chain, checkpoints
from fedmlx.coordinator.storage.folder import StateFolder
from fedmlx.coordinator.storage.store import open_store
from tests.support import linear
from tests.support.rig import query, rig, until, virtual

ADAM = linear.ADAM["server"]
AFTER = linear.ADAM["after_each_round"]


async def run(state, total, server=ADAM, **tables):
    return await simulate(linear.task, linear.SHARDS, linear.config(total, server, **tables), state=state)


async def rollback(state, number):
    async with open_store(StateFolder(state)) as store:
        await chain.rollback(store, number)
        return await reports.history(store)


def kept(state):
    return [
        number
        for (number,) in query(state, "SELECT round FROM versions JOIN checkpoints c ON c.id = checkpoint WHERE kept")
    ]


async def test_a_larger_total_continues_with_adams_moments_and_step_count(tmp_path):
    await run(tmp_path, 2)
    result = await run(tmp_path, 5)
    np.testing.assert_allclose(linear.vector(result.model), AFTER[4], atol=1e-6)
    assert [row["round"] for row in result.history] == [1, 2, 3, 4, 5]


async def test_a_changed_learning_rate_applies_from_the_next_round(tmp_path):
    await run(tmp_path, 2)
    result = await run(tmp_path, 3, ADAM | {"learning_rate": 0.03})
    np.testing.assert_allclose(linear.vector(result.model), AFTER[1] + 3 * np.subtract(AFTER[2], AFTER[1]), atol=1e-6)


async def test_a_changed_architecture_is_refused_by_tensor_name(tmp_path):
    await run(tmp_path, 1)
    with pytest.raises(FedmlxError, match=r"weight is trained float32 \[1, 4\] here but .* \[1, 3\] in the stored run"):
        await simulate(Task(lambda: nn.Linear(4, 1), linear.loss), linear.SHARDS, linear.config(), state=tmp_path)


async def test_the_start_the_last_few_and_the_best_are_kept(tmp_path):
    def closeness(model, data):
        return {"loss": float(np.abs(linear.vector(model) - AFTER[1]).sum())}

    task = Task(linear.model, linear.loss, evaluate=closeness)
    config = linear.config(7, ADAM, checkpoints={"keep": 2}, evaluation={"data": linear.SHARDS["a"]})
    await simulate(task, linear.SHARDS, config, state=tmp_path)
    assert kept(tmp_path) == [0, 2, 6, 7] and len(list((tmp_path / "checkpoints").iterdir())) == 8
    np.testing.assert_allclose(linear.vector(parameters(tmp_path, "best")), AFTER[1], atol=1e-6)
    with pytest.raises(FedmlxError, match="round 3 is not kept; there are rounds 0, 2, 6, 7"):
        parameters(tmp_path, 3)


async def test_a_rollback_appends_a_version_and_brings_back_that_rounds_moments(tmp_path):
    await run(tmp_path, 2)
    await run(tmp_path, 4, ADAM | {"learning_rate": 5})
    assert [row["round"] for row in await rollback(tmp_path, 2)] == [1, 2]
    result = await run(tmp_path, 5)
    np.testing.assert_allclose(linear.vector(result.model), AFTER[4], atol=1e-6)
    assert [row["round"] for row in result.history] == [1, 2, 3, 4, 5]
    assert query(tmp_path, "SELECT id, parent, kind FROM versions WHERE id IN (6, 7)") == [
        (6, 3, "rollback"),
        (7, 6, "train"),
    ]


@pytest.mark.parametrize("part", ["weights", "training"])
async def test_a_corrupt_checkpoint_is_named_and_the_round_before_is_whole(tmp_path, part):
    await run(tmp_path, 3)
    path = tmp_path / f"checkpoints/000004-{part}.safetensors"
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.raises(FedmlxError, match=rf"round 3 is damaged: .*{path.name}.*fedmlx rollback"):
        await run(tmp_path, 5)
    await rollback(tmp_path, 2)
    np.testing.assert_allclose(linear.vector((await run(tmp_path, 5)).model), AFTER[4], atol=1e-6)


@pytest.mark.parametrize("part", ["weights", "training"])
@virtual
async def test_a_failed_save_announces_nothing_and_loses_nothing(tmp_path, monkeypatch, part):
    create = checkpoints._create

    def full_disk(path):
        file = create(path)
        if path.name == f"000004-{part}.safetensors":
            file.write(b"ten bytes.")
            file.flush()
            file.writelines = no_space
        return file

    def no_space(pieces):
        raise OSError(errno.ENOSPC, "No space left on device")

    config = linear.config(5, ADAM, rounds={"start_with": 3})
    async with rig(tmp_path) as fleet:
        with monkeypatch.context() as patch:
            patch.setattr(checkpoints, "_create", full_disk)
            async with fleet.coordinator(config):
                agents = [await fleet.agent(name) for name in "abc"]
                with pytest.raises(FedmlxError, match="No space left on device"):
                    await fleet.running
        np.testing.assert_allclose(linear.vector(parameters(fleet.state)), AFTER[1], atol=1e-6)
        assert query(fleet.state, "SELECT max(round) FROM assignments") == [(3,)]
        async with fleet.coordinator(config):
            np.testing.assert_allclose(await fleet.weights(), AFTER[4], atol=1e-6)
        assert [agent.training.performed for agent in agents] == [5, 5, 5]


@virtual
async def test_a_full_database_is_a_clear_error_and_the_run_resumes(tmp_path):
    config = linear.config(40, rounds={"start_with": 3})
    async with rig(tmp_path) as fleet:
        async with fleet.coordinator(config):
            async with fleet.run.store.writing() as db:
                await db.run(f"PRAGMA max_page_count = {(await db.one('PRAGMA page_count'))[0] + 3}")
            for name in "abc":
                await fleet.agent(name)
            with pytest.raises(FedmlxError, match="database or disk is full"):
                await fleet.running
        async with fleet.coordinator(config):
            np.testing.assert_allclose(await fleet.weights(), linear.replay(await fleet.history()), atol=1e-5)
            assert await fleet.cohorts() == ["abc"] * 40


@pytest.mark.parametrize("damaged", [False, True])
@virtual
async def test_a_restart_keeps_held_updates_and_open_assignments(tmp_path, damaged):
    config = linear.config(1, rounds={"min_clients": 3})
    async with rig(tmp_path) as fleet:
        async with fleet.coordinator(config):
            agents = [
                await fleet.agent(name, seconds=seconds) for name, seconds in zip("abc", (1, 100, 200), strict=True)
            ]
            await until(lambda: query(fleet.state, "SELECT * FROM updates"))
        if damaged:
            held = next((fleet.state / "spool").iterdir())
            held.write_bytes(held.read_bytes()[:-1] + b"?")
        await asyncio.sleep(150)
        async with fleet.coordinator(config):
            np.testing.assert_allclose(await fleet.weights(), linear.FEDAVG["after_each_round"][0], atol=1e-6)
        assert [agent.training.performed for agent in agents] == [1 + damaged, 1, 1]


@pytest.mark.parametrize("mode", ["sync", "buffered"])
@virtual
async def test_neither_side_keeps_an_object_or_a_file_for_each_round(tmp_path, mode):
    async def census(number):
        await until(lambda: fleet.rounds_done() >= number)
        fleet.broker.traffic.clear()
        gc.collect()
        return np.array([len(gc.get_objects()), psutil.Process().num_fds(), len(list(tmp_path.rglob("*")))])

    config = linear.config(None, ADAM | {"compression": "int8"}, aggregation={"mode": mode, "buffer": 2})
    async with rig(tmp_path, config) as fleet:
        for name in "ab":
            await fleet.agent(name, seconds=0.1)
        early, late = await census(40), await census(240)
    assert (late - early < [150, 10, 10]).all()  # each less than one a round


async def test_one_coordinator_at_a_time_holds_a_folder(tmp_path):
    config = {"broker": {"listen": "127.0.0.1:0"}}
    async with Coordinator(linear.task, config, state=tmp_path):
        with pytest.raises(FedmlxError, match="a coordinator is running on"):
            await Coordinator(linear.task, config, state=tmp_path).__aenter__()
        with pytest.raises(FedmlxError, match="stop it first"):
            await rollback(tmp_path, 0)
    with pytest.raises(FedmlxError, match="holds a real run, which a simulation never touches"):
        await run(tmp_path, 1)


async def test_a_database_from_a_newer_release_is_left_alone(tmp_path):
    await run(tmp_path, 1)
    assert query(tmp_path, "PRAGMA user_version") == [(2,)] and query(tmp_path, "PRAGMA journal_mode") == [("wal",)]
    query(tmp_path, "PRAGMA user_version = 99")
    with pytest.raises(FedmlxError, match="newer fedmlx"):
        await run(tmp_path, 2)


async def test_parameters_come_all_or_by_name(tmp_path):
    await run(tmp_path, 1)
    assert list(parameters(tmp_path)) == ["bias", "weight"]
    assert mx.array_equal(parameters(tmp_path, 0, ["bias"])["bias"], mx.array([0.1]))
    with pytest.raises(FedmlxError, match="no tensor bais; it has bias, weight"):
        parameters(tmp_path, names=["bais"])
