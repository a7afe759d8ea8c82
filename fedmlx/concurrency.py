"""The few asyncio habits that the coordinator and the agent share."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Coroutine
from contextlib import AbstractContextManager, AsyncExitStack, nullcontext, suppress
from typing import Any, Self, TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")


def outside_work() -> AbstractContextManager[object]:
    """Marks a wait for a library's own thread, during which a simulation's clock must stand still."""
    hold = getattr(asyncio.get_running_loop(), "hold_clock", nullcontext)
    return hold()


async def within(seconds: float | None, awaitable: Awaitable[T]) -> T | None:
    """The result of `awaitable`, or None if it takes longer than `seconds`."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            return await awaitable
    return None


async def stop(*tasks: asyncio.Task[Any]) -> None:
    """Cancel `tasks` and wait until they have cleaned up."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def race(*coroutines: Coroutine[Any, Any, object]) -> None:
    """Run all until one of them returns or raises, then stop the others."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            if task.done():
                task.result()
    finally:
        await stop(*tasks)


class Tasks:
    """Tasks that come and go. The first to fail makes `run` fail, and all end with it."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()
        self._failures: asyncio.Queue[BaseException] = asyncio.Queue()

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(coroutine)
        self._running.add(task)
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._failures.put_nowait(error)

    async def run(self) -> None:
        try:
            raise await self._failures.get()
        finally:
            await stop(*self._running)


class Service(ABC):
    """Runs in the background for the length of an `async with` block. An error that ends it is never lost."""

    @abstractmethod
    async def _open(self, stack: AsyncExitStack) -> Coroutine[Any, Any, None]:
        """Acquire what is needed on `stack`, and return what to run."""

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            self._main = asyncio.create_task(await self._open(stack))
            self._watched = self._reported = False
            self._main.add_done_callback(self._ended)
            stack.push_async_callback(stop, self._main)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, kind: object, *details: object) -> None:
        await self._stack.aclose()
        if kind is None and not self._reported and not self._main.cancelled():
            self._main.result()

    def _ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()) and not self._watched:
            log.error("%s stopped: %s", type(self).__name__, error)

    async def _until(self, event: asyncio.Event | None = None) -> None:
        """Wait for the end, or for `event`, and raise the error that the service has ended with."""
        self._watched = True
        try:
            await race(asyncio.wait([self._main]), (event or asyncio.Event()).wait())
        finally:
            self._watched = False
        if self._main.done():
            self._reported = True
            self._main.result()


async def serve(service: Service) -> None:
    """Run a service for as long as it runs by itself, which for one that stays is until it is cancelled."""
    async with service:
        await service._until()
