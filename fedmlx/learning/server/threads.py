"""A second thread for NumPy's work on a round, during which every client waits."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
T = TypeVar("T")


def in_halves(work: Callable[[Sequence[Item]], T], items: Sequence[Item], at_once: bool) -> tuple[T, T]:
    """What `work`, which must not use MLX, gives for each half. That does not depend on whether they run `at_once`."""
    first, second = items[: len(items) // 2], items[len(items) // 2 :]
    if not at_once:
        return work(first), work(second)
    with ThreadPoolExecutor(1, "fedmlx-half") as pool:
        other = pool.submit(work, second)
        return work(first), other.result()
