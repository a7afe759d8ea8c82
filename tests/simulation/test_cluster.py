"""A real Dask scheduler on loopback, with too few workers or none, and losing them or itself."""

import asyncio
import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack, suppress
from types import SimpleNamespace

import dask
import mlx.core as mx
import numpy as np
import pytest
from distributed import Client, Scheduler, SchedulerPlugin, Worker

from fedmlx import FedmlxError, Task, simulate
from fedmlx.simulation import cluster
from tests.support import linear
from tests.support.rig import until

LOOPBACK = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
FEDAVG = linear.FEDAVG["after_each_round"]


@pytest.fixture
async def dask_rig(monkeypatch):
    """A scheduler with no workers yet, and a client that reaches it through a relay that counts what is sent."""
    monkeypatch.setattr(cluster, "_LOOK_EVERY", 0.02)
    async with AsyncExitStack() as stack:
        scheduler = await stack.enter_async_context(Scheduler(port=0, **LOOPBACK))
        rig = SimpleNamespace(scheduler=scheduler, sent=0, frozen=False)

        async def pipe(reader, writer, counted):
            with suppress(OSError):
                while data := await reader.read(2**16):
                    rig.sent += counted * len(data)
                    await until(lambda: not rig.frozen)
                    writer.write(data)
            writer.close()

        async def relay(reader, writer):
            with suppress(OSError):
                back, onward = await asyncio.open_connection("127.0.0.1", port)
                await asyncio.gather(pipe(reader, onward, True), pipe(back, writer, False))
            writer.close()

        port, server = scheduler.port, await asyncio.start_server(relay, "127.0.0.1", 0)
        stack.callback(server.close)
        address = f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        client = await stack.enter_async_context(Client(address, asynchronous=True, set_as_default=False, timeout=2))
        rig.worker = lambda: stack.enter_async_context(Worker(scheduler.address, nthreads=1, **LOOPBACK))
        rig.simulate = lambda task=linear.task, total=2, **more: asyncio.create_task(
            simulate(task, linear.SHARDS, linear.config(total), executor=client.get_executor(), **more)
        )
        stack.callback(setattr, rig, "frozen", False)
        yield rig


def when_training(scheduler, times):
    """An event that is set once that many jobs have been given to workers."""

    class Counter(SchedulerPlugin):
        count = 0

        def transition(self, key, start, finish, *arguments, **details):
            self.count += finish == "processing"
            if self.count >= times:
                event.set()

    event = asyncio.Event()
    scheduler.add_plugin(Counter())
    return event


async def test_a_lack_of_workers_is_logged_and_the_first_to_come_does_the_work(dask_rig, caplog):
    running = dask_rig.simulate()
    await until(lambda: "has no workers; waiting" in caplog.text or running.done())
    await dask_rig.worker()
    np.testing.assert_allclose(linear.vector((await running).model), FEDAVG[1], atol=1e-6)


async def test_the_wait_for_workers_has_an_end(dask_rig):
    with (
        dask.config.set({"distributed.scheduler.no-workers-timeout": "100ms"}),
        pytest.raises(FedmlxError, match=r"127\.0\.0\.1:\d+ has had no workers for 0.1 s.*dask worker"),
    ):
        await dask_rig.simulate()


async def test_a_run_outlives_the_only_worker_that_held_its_task(dask_rig):
    first, busy = await dask_rig.worker(), when_training(dask_rig.scheduler, 3)
    running = dask_rig.simulate(total=5)
    await busy.wait()
    await first.close()
    assert not running.done()
    await dask_rig.worker()
    np.testing.assert_allclose(linear.vector((await running).model), FEDAVG[4], atol=1e-6)


@pytest.mark.parametrize("how", ["closes", "falls silent"])
async def test_a_lost_scheduler_is_named_and_the_run_resumes(dask_rig, tmp_path, monkeypatch, how):
    await dask_rig.worker()
    busy, running = when_training(dask_rig.scheduler, 5), dask_rig.simulate(total=5, state=tmp_path)
    await busy.wait()
    if how == "closes":
        await dask_rig.scheduler.close()
    else:
        monkeypatch.setattr(cluster, "_SILENCE", 0.1)
        dask_rig.frozen = True
    with pytest.raises(FedmlxError, match=r"Dask scheduler at tcp://127\.0\.0\.1:\d+ was lost"):
        await running
    result = await simulate(linear.task, linear.SHARDS, linear.config(5), state=tmp_path)
    np.testing.assert_allclose(linear.vector(result.model), FEDAVG[4], atol=1e-6)


async def test_the_frozen_base_goes_to_the_scheduler_once(dask_rig):
    def model():
        made = linear.model()
        made.table = mx.random.normal([250_000])  # 1 MB that no compression shrinks much
        made.freeze(keys="table")
        return made

    for _ in range(2):
        await dask_rig.worker()
    result = await dask_rig.simulate(Task(model, linear.loss), total=3)
    np.testing.assert_allclose(linear.vector(result.model), FEDAVG[2], atol=1e-6)
    assert 0.5e6 < dask_rig.sent < 1.5e6  # for nine jobs


async def test_an_error_in_the_task_comes_back_as_it_is_and_a_missing_package_by_name(dask_rig):
    await dask_rig.worker()
    with pytest.raises(ZeroDivisionError):
        await dask_rig.simulate(Task(linear.model, lambda *_: 1 / 0))
    with pytest.raises(FedmlxError, match="a Dask worker lacks only_at_home"):
        await dask_rig.simulate(Task(linear.model, lambda *_: __import__("only_at_home")))


async def test_a_job_that_takes_its_workers_down_is_given_up(dask_rig):
    dask_rig.scheduler.allowed_failures = 0
    worker = await dask_rig.worker()
    over = threading.Event()
    worker.executor.submit(over.wait, 60)  # so that it is given jobs, and finishes none
    busy, running = when_training(dask_rig.scheduler, 1), dask_rig.simulate()
    await busy.wait()
    await dask_rig.scheduler.remove_worker(worker.address, stimulus_id="crash")
    over.set()
    with pytest.raises(FedmlxError, match="a worker died while a client trained"):
        await running


async def test_a_process_of_a_pool_that_dies_is_reported_in_words():
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=os._exit, initargs=(1,))
    with pool, pytest.raises(FedmlxError, match="a worker died while a client trained"):
        await simulate(linear.task, linear.SHARDS, linear.config(1), executor=pool)
