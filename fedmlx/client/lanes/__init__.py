"""An agent works in two lanes, so that each can go on while the other waits: one for transfers, and one for MLX."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import NamedTuple

from fedmlx.concurrency import Tasks
from fedmlx.protocol.messages import Activity


class Step(NamedTuple):
    """Two are the same step if their activities and keys are equal. One with nothing to `run` waits."""

    activity: Activity
    key: Hashable = None
    run: Callable[[], Awaitable[object]] | None = None


class Lane:
    """Takes one step at a time, for as long as that step is called for. `done` is told when one has run to its end."""

    def __init__(self, tasks: Tasks, done: Callable[[], None]) -> None:
        self._tasks, self._done = tasks, done
        self._step: Step | None = None
        self.running: asyncio.Task[None] | None = None

    def is_at(self, step: Step | None) -> bool:
        return (step and step[:2]) == (self._step and self._step[:2])

    def follow(self, step: Step | None) -> None:
        if self.is_at(step):
            return
        if self.running:
            self.running.cancel()
        self._step, self.running = step, self._tasks.spawn(self._take(step.run)) if step and step.run else None

    async def _take(self, run: Callable[[], Awaitable[object]]) -> None:
        await run()
        self._step = self.running = None
        self._done()
