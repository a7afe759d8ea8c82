"""An event loop whose time jumps to the next timer, so that an hour of waiting takes none and runs repeat exactly."""

import asyncio
import queue
import selectors
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, wait
from contextlib import contextmanager
from contextvars import Context
from typing import Any, TypeVar

T = TypeVar("T")


class _Idle(selectors.SelectSelector):
    """Nothing in a simulation has a socket, so where a loop would wait for one, it calls `wait`."""

    def __init__(self, wait: Callable[[float | None], None]) -> None:
        super().__init__()
        self._wait = wait

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None or timeout > 0:
            self._wait(timeout)
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """Other threads' work takes no virtual time, and is heard of only when all else is idle: always in one order."""

    def __init__(self) -> None:
        self._now = 0.0
        self._holds = 0
        self._works: deque[tuple[Future[Any], asyncio.Future[None]]] = deque()
        self._from_threads: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        super().__init__(_Idle(self._wait))

    def time(self) -> float:
        return self._now

    @contextmanager
    def hold_clock(self) -> Iterator[None]:
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1

    async def when_idle(self, work: Future[T]) -> T:
        """The result of work that runs beside the loop, in no virtual time. Results come in the order asked for."""
        self._works.append((work, turn := self.create_future()))
        await turn
        return work.result()

    def _wait(self, timeout: float | None) -> None:
        if self._works and not self._holds and self._from_threads.empty():
            work, turn = self._works.popleft()
            if not turn.cancelled():
                wait([work])
                turn.set_result(None)
            return
        try:
            self._from_threads.get(block=self._holds > 0 or timeout is None)()
        except queue.Empty:
            self._now += max(timeout or 0.0, self._now * 1e-15)  # never less than a float can show

    def call_soon_threadsafe(self, callback: Any, *args: Any, context: Context | None = None) -> asyncio.Handle:  # type: ignore[override]
        self._from_threads.put(lambda: self.call_soon(callback, *args, context=context))
        return asyncio.Handle(callback, args, self, context)

    def run_in_executor(self, executor: Executor | None, func: Any, *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        future = self.create_future()
        try:
            future.set_result(executor.submit(func, *args).result() if executor else func(*args))
        except Exception as error:
            future.set_exception(error)
        return future
