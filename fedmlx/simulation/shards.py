"""The simulated clients' data, as `[simulation]` describes it."""

import os
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedmlx.config import Config
from fedmlx.data import readers, splits
from fedmlx.errors import FedmlxError
from fedmlx.learning import datasets
from fedmlx.task import Task
from fedmlx.text import client_name


@dataclass(frozen=True)
class Rows:
    """A client's share of one data set, which is not copied out of it until it is needed."""

    data: Any
    rows: np.ndarray

    def taken(self) -> Any:
        return datasets.take(self.data, self.rows)


class ReadAhead:
    """Reads a client's file of arrays while the clients before it train. No code of the task's runs there."""

    _thread = ThreadPoolExecutor(1, "fedmlx-read-ahead")

    def __init__(self, task: Task, shard: Any) -> None:
        self._task, self._shard = task, shard
        self._reading: Future[Any] | None = None

    def begin(self) -> None:
        """Only before the first `read`, since what that gave is most often still in memory."""
        shard, self._shard = self._shard, None
        plain = isinstance(shard, str | os.PathLike) and not self._task.load
        if plain and (path := Path(shard)).suffix in (".npz", ".safetensors") and path.is_file():
            self._reading = self._thread.submit(readers.read, path, self._task.schema)

    def read(self, path: Path, schema: Any) -> Any:
        reading, self._reading, self._shard = self._reading, None, None
        return reading.result() if reading else readers.read(path, schema)


def by_name(shards: Mapping[Any, Any]) -> dict[str, Any]:
    """Under their clients' names, for which two keys such as 1 and "1", or two spellings of an accent, may stand."""
    keys: dict[str, Any] = {}
    for key in shards:
        if (name := client_name(str(key))) in keys:
            raise FedmlxError(f"the shards {keys[name]!a} and {key!a} both name the client {name}; rename one")
        keys[name] = key
    return {name: shards[key] for name, key in keys.items()}


def from_config(task: Task, config: Config) -> Mapping[str, Any]:
    settings = config.simulation
    if bool(settings.shards) == (settings.data is not None):
        raise FedmlxError("a simulation needs either simulation.shards, or simulation.data with simulation.clients")
    if settings.data is None:
        named = {Path(path).stem: path for path in settings.shards}
        if len(named) < len(settings.shards):
            raise FedmlxError("two of simulation.shards have the same stem, which names the client; rename one")
        return named
    data = datasets.load(task, settings.data)
    kind, _, column = settings.split.partition(":")
    if kind == "column":
        values = readers.column(Path(settings.data), task.schema, column)
        if len(values) != datasets.size(data):
            raise FedmlxError(
                f"the task's load does not keep the rows of {settings.data}, so it cannot be split by {column}"
            )
        return {value: Rows(data, rows) for value, rows in splits.by_value(values).items()}
    if settings.clients is None:
        raise FedmlxError("simulation.data needs simulation.clients, the number of clients to deal it out to")

    def labels() -> np.ndarray:
        if len(arrays := datasets.columns(data)) < 2:
            raise FedmlxError(f'simulation.split is {settings.split!r}, which needs data with labels; try "iid"')
        return np.asarray(arrays[-1])

    parts = splits.deal(settings.split, datasets.size(data), labels, settings.clients, config.seed)
    digits = len(str(len(parts) - 1))
    return {f"client-{index:0{digits}}": Rows(data, rows) for index, rows in enumerate(parts)}
