"""A simulation always ends, and a resumed run says how its settings differ."""

import json
import math
import multiprocessing
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from fedmlx import Coordinator, FedmlxError, Task, simulate
from fedmlx.coordinator import control
from fedmlx.coordinator.storage.folder import StateFolder
from fedmlx.coordinator.storage.store import open_store
from tests.support import failing, linear, scripted
from tests.support.failing import ROWS, SHARDS, Failing, count
from tests.support.rig import query, rig, virtual

TASK = Failing().task()
FACTS = "SELECT * FROM run WHERE key IN ('config', 'optimizer', 'best', 'model', 'total', 'privacy') ORDER BY key"


def config(total, rate=1.0, **tables):
    return {"rounds": {"total": total}, "server": {"optimizer": "sgd", "learning_rate": rate}} | tables


async def ask(state, kind, settings=None):
    async with open_store(StateFolder(state)) as store:
        await control.request(store, kind, settings or {})


@pytest.mark.parametrize(("rule", "clients"), [("median", 3), ("trimmed_mean", 4), ("krum", 5)])
async def test_a_buffer_that_needs_a_diverging_client_ends_the_simulation(rule, clients):
    changes = [[1, 1]] * (clients - 1) + [[math.nan, 1]]
    aggregation = {"mode": "buffered", "buffer": clients, "rule": rule}
    with pytest.raises(FedmlxError, match=f"cannot get aggregation.buffer = {clients} updates.*NaN"):
        await scripted.run(changes, rounds={"min_clients": 2}, aggregation=aggregation)


@pytest.mark.usefixtures("either_way")
async def test_a_paused_simulation_ends_and_says_how_to_go_on(tmp_path):
    def pause_once(row):
        if row["round"] == 1:
            query(tmp_path, "INSERT INTO changes (kind, settings, requested) VALUES ('pause', '{}', 0)")

    for _ in range(2):  # while it runs, and when it is resumed
        with pytest.raises(FedmlxError, match="paused after round 2; to go on, run `fedmlx resume"):
            await simulate(TASK, SHARDS, config(4, on_round=pause_once), state=tmp_path)
    await ask(tmp_path, "resume")
    await simulate(TASK, SHARDS, config(4), state=tmp_path)
    assert count(tmp_path) == 4


@pytest.mark.usefixtures("either_way")
async def test_a_simulation_that_waits_for_what_cannot_come_ends(tmp_path, monkeypatch):
    monkeypatch.setattr("fedmlx.simulation.watchdog._HEARTBEATS", 10)

    def ask_for_more(row):
        settings = json.dumps({"rounds.min_clients": 3, "rounds.start_with": 3})
        query(tmp_path, f"INSERT INTO changes (kind, settings, requested) VALUES ('set', '{settings}', 0)")

    with pytest.raises(FedmlxError, match=r"stuck after round 2: .* for 1 more client"):
        await simulate(TASK, SHARDS, config(4, on_round=ask_for_more), state=tmp_path)


async def test_a_task_that_hangs_in_a_worker_process_ends_the_simulation():
    def train(model, data, context):
        failing.let_a_year_pass()
        multiprocessing.Event().wait()

    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        pytest.raises(FedmlxError, match=r"in a's train job, hung"),
    ):
        await simulate(Task(linear.model, train=train), SHARDS, config(1), executor=pool)


@pytest.mark.parametrize("piece", ["load", "holdout", "load, before the split"])
async def test_a_task_that_hangs_on_its_data_ends_the_simulation(monkeypatch, piece):
    failing.quick_watchdog(monkeypatch)
    code, name = Failing("train", "blocks"), piece.partition(",")[0]
    task = Task(TASK.model, train=TASK.train, **{"load": lambda path: ROWS, name: lambda *_: code.gives("train", None)})
    data = {"shards": ["a", "b"]} if name == piece else {"data": "all", "clients": 2}
    with pytest.raises(FedmlxError, match=f"the task's {name}.* hung"):
        await simulate(task, None, config(1, simulation=data, evaluation={"validation": 0.5}))
    code.mend()


@pytest.mark.parametrize(
    ("other", "said"),
    [
        (config(2, 0.25), "server.learning_rate was 0.5 and is 0.25"),
        (config(1, 0.5), "rounds.total was 2 and is 1"),
        (config(2, 0.5, seed=3), "seed was 0 and is 3"),
        (config(2, 0.5, options={"depth": 2}), "options.depth was not set and is 2"),
        (config(2, server={"optimizer": "sgd", "learning_rate": 0.5, "momentum": 0.9}), "server.momentum was not set"),
        (config(2, server={"optimizer": "adam"}), 'server.optimizer was "sgd" and is "adam"'),
        (config(2, 0.5, evaluation={"validation": 0.5, "best": "max:val_loss"}), "evaluation.validation was 0.0"),
    ],
)
async def test_a_finished_simulation_refuses_other_settings_and_keeps_its_own(tmp_path, other, said):
    await simulate(TASK, SHARDS, config(2, 0.5), state=tmp_path)
    before = query(tmp_path, FACTS)
    with pytest.raises(FedmlxError, match=f"already over after round 2, .*{said}"):
        await simulate(TASK, SHARDS, other, state=tmp_path)
    assert query(tmp_path, FACTS) == before and count(tmp_path) == 1


async def test_the_same_settings_from_elsewhere_are_no_change(tmp_path, caplog, monkeypatch):
    folder = tmp_path / "here"
    folder.mkdir()
    np.savez(folder / "test.npz", *ROWS)
    (folder / "fedmlx.toml").write_text(
        '[rounds]\ntotal = 2\n[server]\noptimizer = "sgd"\nmomentum = 0.0\n[evaluation]\ndata = "test.npz"\n'
    )
    task = Task(TASK.model, train=TASK.train, load=lambda path: ROWS)
    await simulate(task, SHARDS, folder / "fedmlx.toml", state=folder / "state")
    monkeypatch.chdir(shutil.move(folder, tmp_path / "there"))
    assert (await simulate(task, SHARDS, ".", state="state")).model.w.item() == 2
    assert "already over after round 2, so nothing is trained" in caplog.text


async def test_a_half_done_simulation_says_what_has_changed_and_stores_it_with_the_next_round(tmp_path, caplog):
    def stored_rate():
        return query(tmp_path, "SELECT value ->> '$.server.learning_rate' FROM run WHERE key = 'config'")

    code = Failing("train", round=3)
    for rate in (0.5, 2.0):
        with pytest.raises(ValueError, match="the cause"):
            await simulate(code.task(), SHARDS, config(3, rate), state=tmp_path)
        assert stored_rate() == [(0.5,)]
    await simulate(TASK, SHARDS, config(3, 4.0), state=tmp_path)
    assert (count(tmp_path), stored_rate()) == (5, [(4.0,)])
    assert "resuming after round 2 with other settings: server.learning_rate was 0.5 and is 4.0" in caplog.messages
    assert query(tmp_path, "SELECT kind, settings, round FROM changes") == [
        ("restart", f'{{"server.learning_rate":{rate}}}', 2) for rate in (2.0, 4.0)
    ]


@virtual
async def test_a_real_run_says_so_too_and_takes_a_set_by_the_settings_in_force(tmp_path, caplog):
    async with rig(tmp_path, task=TASK) as fleet:
        async with fleet.coordinator(config(1, rounds={"total": 1, "min_clients": 3}, aggregation={"rule": "median"})):
            pass
        async with fleet.coordinator(config(1, rounds={"total": 1, "min_clients": 3})):
            await control.request(fleet.run.store, "set", {"rounds.min_clients": 1})  # too few for a median
            await fleet.agent("a", ROWS)
            await fleet.running
    assert count(fleet.state) == 1 and 'aggregation.rule was "median" and is "weighted"' in caplog.text


async def test_a_finished_private_run_keeps_the_terms_that_it_had(tmp_path, caplog):
    def private(multiplier):
        privacy = {"clip_norm": 1, "denominator": 2, "noise_multiplier": multiplier}
        return config(1, privacy=privacy, broker={"listen": "127.0.0.1:0"})

    await simulate(TASK, SHARDS, private(1), state=tmp_path)
    before = query(tmp_path, FACTS)
    async with Coordinator(TASK, private(9), state=tmp_path):
        assert "no round has run with these settings: privacy.noise_multiplier was 1.0 and is 9.0" in caplog.text
    assert query(tmp_path, FACTS) == before


async def test_a_config_file_names_paths_and_functions_from_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    (tmp_path / "beside_the_file.py").write_text("def rule(updates, context):\n    return {'w': [7.0]}\n")
    (path := tmp_path / "trial.toml").write_text(
        '[broker]\nlisten = "127.0.0.1:0"\n[rounds]\ntotal = 2\n[server]\noptimizer = "sgd"\n'
        '[aggregation]\nrule = "beside_the_file:rule"\n'
    )
    assert (await simulate(TASK, SHARDS, str(path))).model.w.item() == 14
    async with Coordinator(TASK, path, state=tmp_path / "state") as coordinator:
        assert (await coordinator.status())["total"] == 2
    for wrong, message in [(tmp_path / "none.toml", "there is no .*none.toml"), ([1], "config is a list")]:
        with pytest.raises(FedmlxError, match=message):
            await simulate(TASK, SHARDS, wrong)
