"""The few asyncio habits that the coordinator and the agent share."""

import asyncio
from collections.abc import Awaitable, Coroutine, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, TypeVar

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


@contextmanager
def ungrouped() -> Iterator[None]:
    """Raise the first error of a task group as itself, which is what callers catch."""
    try:
        yield
    except ExceptionGroup as group:
        first: Exception = group
        while isinstance(first, ExceptionGroup):
            first = first.exceptions[0]
    else:
        return
    raise first from first.__cause__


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
