"""The troubles of a real fleet, drawn from the run's seed."""

import asyncio
import random
from pathlib import Path
from typing import Any

from fedmlx.client.training import Training
from fedmlx.config import Config
from fedmlx.learning.learner import Learner, Product
from fedmlx.protocol.messages import Assignment
from fedmlx.task import Task
from fedmlx.transport.memory import MemoryBroker, MemoryLink


def timed(config: Config) -> bool:
    """Whether the simulation models time at all."""
    settings = config.simulation
    return any((settings.train_seconds, settings.speed_spread, settings.dropout, settings.message_delay))


def faulty_broker(config: Config) -> MemoryBroker:
    settings, rng = config.simulation, random.Random(f"network {config.seed}")

    def delays(topic: str, packet: bytes) -> list[float]:
        copies = 0 if rng.random() < settings.message_loss else 1 + (rng.random() < settings.message_duplication)
        return [rng.uniform(0, settings.message_delay) for _ in range(copies)]

    return MemoryBroker(delays)


class SimulatedTraining(Training):
    """Real training that takes virtual time, on a client that may drop off the network meanwhile."""

    def __init__(
        self, config: Config, link: MemoryLink, name: str, task: Task, data: Any, learners: dict[str, Learner]
    ) -> None:
        super().__init__(task, data, name, learners)
        self._settings, self._link = config.simulation, link
        self._rng = random.Random(f"client {config.seed} {name}")
        typical = self._settings.train_seconds or float(self._settings.speed_spread > 0)
        self._seconds = typical * self._rng.lognormvariate(0, self._settings.speed_spread)

    async def perform(self, assignment: Assignment, weights: Path, state: Path | None) -> Product:
        if self._rng.random() < self._settings.dropout:
            self._link.cut(self._rng.expovariate(1 / self._settings.dropout_seconds))
        await asyncio.sleep(self._seconds)
        return await super().perform(assignment, weights, state)
