"""The `federation` fixture, which pytest finds once fedmlx is installed."""

import asyncio
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

import fedmlx
from fedmlx.task import TaskSource

if TYPE_CHECKING:
    from fedmlx import Result


@pytest.fixture
def federation(tmp_path: Path) -> Callable[..., "Result"]:
    """`federation(task, shards, config)` runs a federation to its end, as `fedmlx.simulate` does, with no `await`.

    It runs 3 rounds unless `config` gives a `rounds.total`. The run's state is kept under the test's `tmp_path`.
    """

    def run(task: TaskSource, shards: Mapping[str, Any], config: Mapping[str, Any] | None = None) -> "Result":
        from fedmlx.learning.runtime.thread import settle

        settle(task, shards, config)
        rounds = {"total": 3, "min_clients": min(2, len(shards))}
        settings = {**(config or {}), "rounds": rounds | dict((config or {}).get("rounds", {}))}
        folder = Path(tempfile.mkdtemp(prefix="federation-", dir=tmp_path))
        running = fedmlx.simulate(task, shards, settings, state=folder)
        with ThreadPoolExecutor(1) as thread:  # an async test's own loop is running on this one
            return thread.submit(asyncio.run, running).result()

    return run
