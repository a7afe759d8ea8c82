"""The executors that `fedmlx simulate` can make."""

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager

from fedmlx.errors import FedmlxError, needs_extra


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
        try:
            client = Client(dask, timeout=10, set_as_default=False)
        except (OSError, ValueError) as error:
            raise FedmlxError(f"no Dask scheduler answers at {dask}: {error}") from None
        with client:
            yield client.get_executor(pure=False)
    else:
        yield None
