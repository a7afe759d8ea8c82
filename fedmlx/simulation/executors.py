"""The executors on which simulated clients train."""

import logging
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor
from contextlib import contextmanager

from fedmlx.errors import FedmlxError, needs_extra
from fedmlx.simulation.remote import ADVICE


@contextmanager
def chosen(workers: int | None, dask: str | None) -> Iterator[Executor | None]:
    if workers and dask:
        raise FedmlxError("--workers and --dask each choose where clients train; give one of them")
    if workers:
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:  # MLX does not survive a fork
            yield pool
    elif dask:
        try:
            from distributed import Client
        except ImportError:
            raise needs_extra("--dask", "dask") from None
        for name in ("distributed", "distributed.client"):  # they log tracebacks for what `Cluster` says in a line
            logging.getLogger(name).setLevel(logging.CRITICAL)
        try:
            client = Client(dask, timeout=10, set_as_default=False)
        except (OSError, ValueError) as error:
            raise FedmlxError(f"no Dask scheduler answers at {dask}: {error}") from None
        with client:
            yield client.get_executor(pure=False)
    else:
        yield None


@contextmanager
def watched(executor: Executor | None) -> Iterator[Executor | None]:
    """`executor`, for one simulation. A job that it loses ends with the cause."""
    if executor is not None and type(executor).__module__ == "distributed.cfexecutor":
        from fedmlx.simulation.cluster import Cluster

        with Cluster(executor) as cluster:
            yield cluster
        return
    try:
        yield executor
    except BrokenExecutor as error:
        raise FedmlxError(f"a worker died while a client trained ({str(error).rstrip('.')}). {ADVICE}") from None
