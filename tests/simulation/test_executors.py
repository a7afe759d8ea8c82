"""Wherever simulated clients train, the bits are the same."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress

import mlx.nn as nn
import psutil
import pytest

from fedmlx import Task, simulate, templates
from tests.support import linear
from tests.support.mosquitto import accepting
from tests.support.processes import eventually, free_port
from tests.support.rig import bits


@pytest.mark.parametrize("kind", ["threads", "processes"])
async def test_any_executor_gives_the_same_bits_with_personal_layers_faults_and_closures(tmp_path, kind):
    rate = 0.2
    task = Task(
        lambda: nn.Sequential(nn.Linear(3, 8), nn.Dropout(rate), nn.Linear(8, 1)), linear.loss, personal="layers.2.bias"
    )
    faults = {"speed_spread": 1, "message_loss": 0.05}
    config = linear.config(
        5, client={"compression": "int8"}, aggregation={"mode": "buffered", "buffer": 2}, simulation=faults
    )
    await simulate(task, linear.SHARDS, config, state=tmp_path / "here")
    with (
        ThreadPoolExecutor(2)
        if kind == "threads"
        else ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool
    ):
        await simulate(task, linear.SHARDS, config, state=tmp_path / "there", executor=pool)
        with pytest.raises(ZeroDivisionError):
            await simulate(Task(linear.model, lambda *_: 1 / 0), linear.SHARDS, config, executor=pool)
    assert bits(tmp_path / "here") == bits(tmp_path / "there")


def test_workers_and_a_dask_cluster_that_lacks_the_task_give_the_same_bits(tmp_path, processes):
    templates.write("digits", tmp_path / "federation")
    port, quiet = free_port(), ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
    no_fedmlx = "import sys; sys.modules['fedmlx'] = None; from distributed.cli.dask_scheduler import main; main()"
    processes.spawn([sys.executable, "-c", no_fedmlx, f"--port={port}", *quiet])
    for _ in range(2):
        processes.spawn(
            [sys.executable, "-m", "distributed.cli.dask_worker", f"127.0.0.1:{port}", "--no-nanny", *quiet]
        )
    eventually(lambda: accepting(port))
    here, pooled, clustered = (
        bits(tmp_path / processes.output("simulate", "federation", "--set=rounds.total=3", *flags))
        for flags in ((), ("--workers=2",), (f"--dask=tcp://127.0.0.1:{port}",))
    )
    assert here == pooled == clustered


def test_a_simulation_that_is_stopped_leaves_no_worker(tmp_path, processes):
    templates.write("digits", tmp_path)
    simulation = processes.start("simulate", ".", "--workers=2", "--set=rounds.total=1000000")
    eventually(lambda: "round 1/" in simulation.output)
    children = psutil.Process(simulation.pid).children()
    simulation.terminate()

    def ended(child):
        with suppress(psutil.NoSuchProcess):
            return child.status() == psutil.STATUS_ZOMBIE
        return True

    assert len(children) >= 2 and eventually(lambda: all(map(ended, children)))


async def test_only_the_shards_of_clients_that_are_drawn_are_loaded():
    loaded = []
    task = Task(linear.model, linear.loss, load=lambda path: loaded.append(path.name) or linear.SHARDS["a"])
    result = await simulate(task, {f"c{n}": f"c{n}" for n in range(50)}, linear.config(2, rounds={"max_clients": 2}))
    assert sorted(loaded) == sorted({client["name"] for row in result.history for client in row["clients"]})
