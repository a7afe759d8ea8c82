"""An executor with one thread, which it replaces if a call outstays a time limit. Python cannot kill a thread."""

import atexit
import ctypes
import math
import queue
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, ParamSpec, TypeVar

from fedmlx.errors import FedmlxError

P = ParamSpec("P")
T = TypeVar("T")

_TICK = 0.2  # seconds. Time is counted in ticks, so that a process which was suspended is not blamed for it.


class Hung(FedmlxError):
    """A call was given up."""


class WatchedThread(Executor):
    def __init__(self, name: str, initializer: Callable[[], None]) -> None:
        self._name, self._initializer = name, initializer
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._watchdog: threading.Thread | None = None
        self._running: Future[Any] | None = None
        self._left, self._complaint = math.inf, ""
        atexit.register(self._join)

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future = Future[T]()
        self._calls.put((future, partial(function, *args, **kwargs)))
        with self._lock:
            if self._thread is None:
                self._start()
        return future

    @contextmanager
    def limit(self, seconds: float, complaint: str) -> Iterator[None]:
        """For a call to enter. If it stays longer, its future fails with `Hung`, and later calls get a new thread."""
        with self._lock:
            self._left, self._complaint = seconds, complaint
            if self._watchdog is None:
                self._watchdog = threading.Thread(target=self._watch, name=f"{self._name}-watchdog", daemon=True)
                self._watchdog.start()
        try:
            yield
        finally:
            with self._lock:
                if self._thread is not threading.current_thread():
                    raise SystemExit  # it was given up, and the model is another thread's now
                self._left = math.inf

    def _start(self) -> None:
        # A daemon, since Python would wait for any other as it exits.
        self._thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        self._initializer()
        with suppress(SystemExit):
            while self._thread is threading.current_thread() and (call := self._calls.get()):
                self._run(*call)
                del call  # which may hold a model's worth of arrays

    def _run(self, future: Future[T], function: Callable[[], T]) -> None:
        if not future.set_running_or_notify_cancel():
            return
        self._running = future
        try:
            finish = partial(future.set_result, function())
        except StopIteration as error:  # which asyncio cannot put in a future, and would wait on for ever
            (raised := RuntimeError("StopIteration")).__cause__ = error
            finish = partial(future.set_exception, raised)
        except BaseException as error:
            finish = partial(future.set_exception, error)
        if self._thread is threading.current_thread():
            self._running = None
            finish()

    def _watch(self) -> None:
        while True:
            time.sleep(_TICK)
            with self._lock:
                self._left -= _TICK
                if self._left >= 0:
                    continue
                assert self._thread and self._thread.ident and self._running
                stuck, future, self._left = self._thread.ident, self._running, math.inf
                error = Hung(self._complaint.replace("{where}", _whereabouts(stuck)))
                self._start()
                # This ends a loop at once, and a function that blocks if it ever returns.
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(stuck), ctypes.py_object(SystemExit))
            future.set_exception(error)

    def _join(self) -> None:
        if self._thread:
            self._calls.put(None)
            self._thread.join()
            self._thread = None


def _whereabouts(thread: int) -> str:
    """The innermost line that is not a library's."""
    libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    stack = traceback.extract_stack(sys._current_frames()[thread])
    frame = next((frame for frame in reversed(stack) if not frame.filename.startswith(libraries)), stack[-1])
    return f"line {frame.lineno} of {frame.filename}"
