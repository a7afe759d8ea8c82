"""The one thread that does a process's MLX work. Streams, the random state and the compile cache belong to a thread."""

import asyncio
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import ParamSpec, TypeVar

import mlx.core as mx

from fedmlx.learning.runtime.executor import WatchedThread

P = ParamSpec("P")
T = TypeVar("T")


class _Streams:
    """Frees the thread's MLX state as it ends. Left to C++, that races with the interpreter's exit and can abort it."""

    def __del__(self) -> None:
        mx.clear_streams()


_local = threading.local()
executor = WatchedThread("fedmlx-mlx", initializer=lambda: setattr(_local, "streams", _Streams()))
_LIBRARIES = sys.stdlib_module_names | {"mlx", "numpy", "fedmlx", "pytest", "_pytest"}


async def compute(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    return await asyncio.get_running_loop().run_in_executor(executor, partial(function, *args, **kwargs))


def settle(*roots: object) -> None:
    """Evaluate the lazy arrays that `roots` can reach, which no other thread than the caller's could do."""
    seen: dict[int, object] = {}
    pending = list(roots)
    while pending:
        item = pending.pop()
        if isinstance(item, mx.array):
            mx.eval(item)
        elif id(item) not in seen and not isinstance(item, str | bytes | int | float | ModuleType):
            seen[id(item)] = item
            pending.extend(_reachable(item))


def _reachable(item: object) -> list[object]:
    if not isinstance(item, FunctionType | type):
        return gc.get_referents(item)
    ours = str(item.__module__).partition(".")[0] not in _LIBRARIES
    if isinstance(item, type):
        return [*vars(item).values(), *item.__bases__] if ours else []
    captured: list[object] = [item.__closure__, item.__defaults__, item.__kwdefaults__]
    if not ours:
        return captured
    # Only the globals that the code names, or this would walk the whole program.
    names = set(_names(item.__code__))
    named = [item.__globals__[name] for name in names & item.__globals__.keys()]
    modules = [vars(value) for value in named if isinstance(value, ModuleType)]
    return captured + named + [module[name] for module in modules for name in names & module.keys()]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
