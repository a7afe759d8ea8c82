"""A simulated client's training on an executor of the user's: another thread, process or machine."""

from dataclasses import dataclass, replace
from pathlib import Path

import cloudpickle

from fedmlx.learning.local.learner import Learner, Product, Work
from fedmlx.learning.runtime import thread

ADVICE = "It may have run out of memory, or crashed in the task; with no workers, the simulation shows which"

_learners: dict[str, Learner] = {}  # in a worker: one model and compiled step, for the simulation that it is serving


@dataclass(frozen=True)
class Parcel:
    """All that a worker needs, pickled, so that nothing is unpacked before it is on the worker's MLX thread."""

    key: str
    learner: bytes
    work: bytes


def _unheard(*arguments: object, **numbers: object) -> None:
    """Nobody reads the progress of a simulated client."""


def pack(key: str, learner: bytes, work: Work) -> Parcel:
    weights = work.weights.read_bytes() if isinstance(work.weights, Path) else work.weights
    return Parcel(key, learner, cloudpickle.dumps(replace(work, weights=weights, progress=_unheard)))


def perform(parcel: Parcel) -> Product:
    def unpacked() -> Product:
        if parcel.key not in _learners:
            _learners.clear()
            _learners[parcel.key] = cloudpickle.loads(parcel.learner)()
        return _learners[parcel.key].perform(cloudpickle.loads(parcel.work))

    return thread.executor.submit(unpacked).result()
