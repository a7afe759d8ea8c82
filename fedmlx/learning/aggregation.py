"""From many clients' changes to one."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from safetensors import safe_open

from fedmlx.layout import EXTRAS, Shape
from fedmlx.learning.compression import Codec


class Update:
    """One client's answer, as an aggregation rule sees it. Its tensors are read from disk when they are asked for.

    Attributes:
        name: The client's name.
        examples: Its example count, after the cap of `aggregation.max_examples`.
        staleness: How many rounds were committed between its assignment and this one; 0 in synchronous mode.
    """

    def __init__(
        self, name: str, examples: float, staleness: int, path: Path, codecs: Mapping[str, tuple[Codec, Shape]]
    ) -> None:
        self.name, self.examples, self.staleness = name, examples, staleness
        self._path, self._codecs = path, codecs
        self._file: Any = None

    def delta(self, name: str) -> np.ndarray:
        """The client's change to one trained tensor, in float32."""
        code, shape = self._codecs[name]
        return np.asarray(code.decode(lambda suffix: self._opened().get_tensor(name + suffix), shape))

    @property
    def extras(self) -> dict[str, np.ndarray]:
        """What the client's `train` put in `context.extras`."""
        return {name.removeprefix(EXTRAS): self.delta(name) for name in self._codecs if name.startswith(EXTRAS)}

    def _opened(self) -> Any:
        self._file = self._file or safe_open(self._path, "numpy")
        return self._file


@dataclass(frozen=True, kw_only=True)
class RuleContext:
    """What an aggregation rule is given beside the updates.

    Attributes:
        round: The number of the round that is being committed.
        clients: How many members the federation has.
        names: The trained tensors, for each of which the rule returns a change.
        state: The rule's own arrays, to change in place. They are saved in the checkpoint.
        shared: Likewise, and they reach every client's `train` with the next version.
    """

    round: int
    clients: int
    names: Sequence[str]
    state: dict[str, np.ndarray]
    shared: dict[str, np.ndarray]


Rule: TypeAlias = Callable[[Sequence[Update], RuleContext], Mapping[str, Any]]


def weighted_sum(updates: Sequence[Update], shares: Sequence[float], names: Sequence[str]) -> dict[str, np.ndarray]:
    """Σ shareᵢ Δᵢ, in the order given and with one update open at a time, so memory does not grow with the fleet."""
    total: dict[str, np.ndarray] = {}
    for update, share in zip(updates, shares, strict=True):
        for name in names:
            term = update.delta(name)
            term *= share
            total[name] = np.add(total[name], term, out=total[name]) if name in total else term
        update._file = None
    return total


def weighted(updates: Sequence[Update], context: RuleContext) -> dict[str, np.ndarray]:
    """Σ nᵢ Δᵢ / √(1 + sᵢ) / Σ nᵢ. The discount is left out of the divisor, so stale updates make a smaller step."""
    total = sum(update.examples for update in updates)
    shares = [update.examples / total / math.sqrt(1 + update.staleness) for update in updates]
    return weighted_sum(updates, shares, context.names)
