"""What hostile clients do in a simulation. They are members, so all of it is well formed and signed."""

import math
import random
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fedmlx.config import Config
from fedmlx.errors import FedmlxError
from fedmlx.learning import datasets
from fedmlx.learning.local.changes import Alteration
from fedmlx.learning.local.learner import LocalResult, Work


def hostile(config: Config, names: Collection[str]) -> list[str]:
    count = round(config.simulation.hostile * len(names))
    return sorted(random.Random(f"hostile {config.seed}").sample(sorted(names), count))


@dataclass(frozen=True)
class Attack:
    kind: str = ""  # none
    factor: float = 1.0
    classes: int = 0

    def on_data(self, data: Any) -> Any:
        """Label y becomes classes - 1 - y."""
        return datasets.relabelled(data, self.classes - 1 - datasets.columns(data)[-1]) if self.classes else data

    def on_work(self, work: Work) -> Work:
        altering = self.kind in ("signs", "scale", "noise")
        return replace(work, alter=partial(self._changed, work.alter, work.seed)) if altering else work

    def on_result(self, result: LocalResult) -> LocalResult:
        return replace(result, examples=result.examples * self.factor) if self.kind == "count" else result

    def _changed(self, honest: Alteration | None, seed: int, changes: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        changes = honest(changes) if honest else changes
        if self.kind != "noise":
            return {name: (-self.factor if self.kind == "signs" else self.factor) * c for name, c in changes.items()}
        rng, size = np.random.default_rng(seed), sum(change.size for change in changes.values())
        deviation = self.factor * math.sqrt(sum(float(np.square(c).sum()) for c in changes.values()) / size)
        return {name: deviation * rng.standard_normal(change.shape, np.float32) for name, change in changes.items()}


def attack(setting: str, shards: Any) -> Attack:
    """`shards` yields every client's data, and is read only if the attack must know the classes."""
    kind, _, factor = setting.partition(":")
    if kind != "labels":
        return Attack(kind, float(factor))
    highest = 0
    for data in shards:
        if len(arrays := datasets.columns(data)) < 2 or (labels := np.asarray(arrays[-1])).dtype.kind not in "iu":
            raise FedmlxError('simulation.attack is "labels", which needs data whose last array holds whole numbers')
        highest = max(highest, int(labels.max(initial=0)))
    return Attack(kind, classes=highest + 1)
