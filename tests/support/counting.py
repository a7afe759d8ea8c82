"""A real federation whose every sum is exact, so that its bits are known whatever befalls it on the way."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from fedmlx import Agent, Coordinator, Task

ADDS = {"a": 1, "b": 5}


class Counting:
    """In each round a client doubles the weights and adds its own number. `training(round)` is called before that."""

    def __init__(self, folder, size=100, training=lambda number: None):
        self.folder, self._size = folder, size

        def model():
            module = nn.Module()
            module.w = mx.arange(size, dtype=mx.float32)
            return module

        def train(model, data, context):
            training(context.round)
            model.w = 2 * model.w + data[0]

        self.task = Task(model, train=train)

    def coordinator(self, broker, total, **options):
        config = {"broker": broker, "rounds": {"total": total}, "server": {"optimizer": "sgd"}}
        return Coordinator(self.task, config, state=self.folder / "state", **options)

    @asynccontextmanager
    async def agents(self, invite, **options):
        async with AsyncExitStack() as stack:
            yield [
                await stack.enter_async_context(
                    Agent(self.task, range(adds, adds + 4), invite=invite, name=n, home=self.folder / n, **options)
                )
                for n, adds in ADDS.items()
            ]

    async def finish(self, coordinator, agents=()):
        """Wait for the end, and check the weights. Returns the number of rounds."""
        result, *_ = await asyncio.gather(coordinator.wait(), *(agent.wait() for agent in agents))
        scale = 2 ** len(result.history)
        expected = scale * np.arange(self._size) + (scale - 1) * np.mean(list(ADDS.values()))
        assert np.array(result.model.w).tobytes() == expected.astype(np.float32).tobytes()
        return len(result.history)

    async def run(self, broker, total=1, **options):
        """From start to end. Returns the invite."""
        async with self.coordinator(broker, total) as coordinator:
            invite = await coordinator.invite(uses=2)
            async with self.agents(invite, **options) as agents:
                assert await self.finish(coordinator, agents) == total
        return invite
