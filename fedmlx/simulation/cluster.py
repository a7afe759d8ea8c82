"""Simulated clients on a Dask cluster, which may have no workers, or lose them or its scheduler."""

import operator
import pickle
import threading
import time
import warnings
from concurrent.futures import CancelledError, Executor, Future, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import Any

import dask.config
from dask.utils import parse_timedelta
from distributed import KilledWorker

from fedmlx.errors import FedmlxError
from fedmlx.learning.local.learner import LocalResult
from fedmlx.library_internals import dask_client_and_options
from fedmlx.simulation import log, remote

_PATIENCE = 30.0  # seconds without a worker, unless Dask's own setting says otherwise
_SILENCE = 60.0  # seconds without an answer from the scheduler
_LOOK_EVERY = 1.0


class Cluster(Executor):
    """Stands in for Dask's executor, to which it gives only bytes and built-ins, so the scheduler needs no fedmlx.

    The task and the frozen base go to the scheduler once, as a call on whose result all others depend. Workers copy
    that from each other, and the scheduler makes it again if all who had it are lost.
    """

    def __init__(self, executor: Any) -> None:
        self._client, options = dask_client_and_options(executor)
        self._options = options | {"pure": False}
        self._where = f"the Dask scheduler at {self._client.scheduler.address if self._client.scheduler else '?'}"
        self._trainer: Any = None
        self._calls: set[Future[LocalResult]] = set()
        self._failure: FedmlxError | None = None
        self._over = threading.Event()
        threading.Thread(target=self._watch, name="fedmlx-dask", daemon=True).start()

    def submit(self, function: Any, simulation: str, setup: bytes, work: bytes, /) -> Future[LocalResult]:  # type: ignore[override]
        assert function is remote.perform
        future = Future[LocalResult]()
        self._calls.add(future)
        future.add_done_callback(self._calls.discard)
        if self._failure:
            raise self._failure
        try:
            theirs = self._sent(simulation, setup, work)
        except Exception as error:  # of many kinds, by how far the client has got in closing
            raise self._lost() from error
        theirs.add_done_callback(partial(self._finish, future))
        future.add_done_callback(lambda _: theirs.release())
        return future

    def _sent(self, simulation: str, setup: bytes, work: bytes) -> Any:
        if self._trainer is not None and self._trainer.cancelled():
            raise CancelledError
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")  # a model is large, and scattering does not last
            if self._trainer is None:
                trainer = pickle.dumps(partial(remote.perform, simulation, setup))
                self._trainer = self._client.submit(pickle.loads, trainer, **self._options)
            return self._client.submit(operator.call, self._trainer, work, **self._options)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._over.set()
        self._trainer = None

    def _finish(self, future: Future[LocalResult], theirs: Any) -> None:
        with suppress(InvalidStateError):  # it is no longer needed, or has been given up
            try:
                future.set_result(theirs.result())
            except BaseException as error:
                future.set_exception(self._explained(error, raised_there=theirs.status == "error"))

    def _explained(self, error: BaseException, raised_there: bool) -> BaseException:
        if isinstance(error, KilledWorker):
            return FedmlxError(f"a worker died while a client trained, and so did each that took over. {remote.ADVICE}")
        if isinstance(error, ModuleNotFoundError):
            return FedmlxError(
                f"a Dask worker lacks {error.name}; install fedmlx and what the task imports on each one"
            )
        return error if raised_there and not isinstance(error, CancelledError) else self._lost()

    def _lost(self) -> FedmlxError:
        return FedmlxError(
            f"{self._where} was lost, or dropped the work. Once it is back, resume with the run's folder as --state"
        )

    def _watch(self) -> None:
        """Dask lets a call wait for ever, and the simulation's clock stands still while one does."""
        patience = parse_timedelta(dask.config.get("distributed.scheduler.no-workers-timeout", None)) or _PATIENCE
        none_since = None
        while not self._failure and not self._over.wait(_LOOK_EVERY):
            try:
                workers = not self._calls or self._client.nthreads(callback_timeout=_SILENCE)
            except Exception:
                self._failure = self._lost()
                break
            if workers:
                none_since = None
            elif none_since is None:
                none_since = time.monotonic()
                log.warning("%s has no workers; waiting for one, which `dask worker ADDRESS` starts", self._where)
            # A cluster that this process manages may have asked a queue for workers, which can take hours.
            elif time.monotonic() > none_since + patience and not getattr(self._client.cluster, "plan", None):
                self._failure = FedmlxError(
                    f"{self._where} has had no workers for {patience:g} s. Start one with `dask worker ADDRESS`, or "
                    "wait longer with DASK_DISTRIBUTED__SCHEDULER__NO_WORKERS_TIMEOUT=1h"
                )
        for future in list(self._calls) if self._failure else ():
            with suppress(InvalidStateError):
                future.set_exception(self._failure)
