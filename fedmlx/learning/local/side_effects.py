"""The Python state that a task's code can reach. `mx.compile` runs that code once, and freezes all of it."""

import dis
import functools
import logging
import random
import zlib
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np

from fedmlx.learning.runtime import references
from fedmlx.learning.runtime.references import is_library
from fedmlx.library_internals import MODULE_BOOKKEEPING, OPTIMIZER_BOOKKEEPING

# What gives another answer at every call, or is called for its effect.
_MODULES = ("numpy.random", "random", "secrets", "uuid", "time", "datetime", "logging")
_NAMES = ("print", "urandom")
_OBJECTS = (np.random.Generator, np.random.RandomState, random.Random, logging.Logger, Iterator)
_PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic)
_MOST = 1000  # items of a container, or numbers of an array, that are looked at
_MOST_OBJECTS = 100_000


class Snapshot:
    """All that can be reached from `roots`, but for the arrays of models and optimizers, which MLX carries itself.

    Attributes:
        values: Something to compare, by the name under which each was found.
        sources: What the code names that is random or has an effect, like `np.random` and `print`.
    """

    def __init__(self, roots: Mapping[str, Any], code: bool = True) -> None:
        self.values = defaultdict[str, list[object]](list)
        self.sources: list[str] = []
        self._code, self._pending = code, deque((name, root, False) for name, root in roots.items())
        # A member of a class or module counts once some code names it. So what only `__init__` uses does not.
        self._named = {"__call__", "apply_single", "apply_gradients"}
        self._spaces: list[tuple[str, Mapping[str, Any]]] = []
        self._seen: dict[int, object] = {}
        while self._pending and len(self._seen) < _MOST_OBJECTS:
            self._visit(*self._pending.popleft())

    def changes(self, earlier: "Snapshot") -> list[str]:
        return [name for name, value in self.values.items() if earlier.values.get(name) != value]

    def _visit(self, name: str, item: Any, carried: bool) -> None:
        if isinstance(item, _PLAIN):
            self.values[name].append(item if item == item else "nan")
        elif isinstance(item, mx.array):
            if not carried:
                self.values[name].append(_contents(item))
        elif id(item) not in self._seen:
            self._seen[id(item)] = item
            if isinstance(item, _OBJECTS) or _is_source(references.module_of(item)):
                self.sources.append(name)
            elif isinstance(item, np.ndarray):
                self.values[name].append(zlib.crc32(item.flat[:: max(1, item.size // _MOST)].tobytes()))
            elif isinstance(item, FunctionType):
                self._function(item)
            elif isinstance(item, type | ModuleType):
                self._space(item)
            else:
                self._object(name, item, carried)

    def _object(self, name: str, item: Any, carried: bool) -> None:
        if isinstance(item, references.CONTAINERS) and not isinstance(item, nn.Module):
            self.values[name].append(len(item))
        parts, attributes = references.contents(item, _MOST), references.attributes(item, library_slots=False)
        inside = carried or isinstance(item, nn.Module)
        self._pending.extend((f"{name}.{key}", value, inside) for key, value in parts.items())
        own = OPTIMIZER_BOOKKEEPING if isinstance(item, optim.Optimizer) else MODULE_BOOKKEEPING
        self._pending.extend((f"{name}.{key}", value, False) for key, value in attributes.items() if key not in own)
        self._pending.append((name, type(item), False))

    def _space(self, item: type | ModuleType) -> None:
        if not self._code or (isinstance(item, type) and is_library(item)):
            return
        if isinstance(item, type):
            self._pending.extend((base.__name__, base, False) for base in item.__bases__)
        elif item.__name__ != "numpy" and is_library(item):
            return
        self._spaces.append(space := (item.__name__, vars(item)))
        self._members(self._named, [space])

    def _members(self, names: set[str], spaces: list[tuple[str, Mapping[str, Any]]]) -> None:
        for owner, space in spaces:
            for name in sorted(name for name in names if name in space):
                member = space[name]
                member = member.__func__ if isinstance(member, staticmethod | classmethod) else member
                member = member.fget if isinstance(member, property) else member
                self._pending.append((f"{owner}.{name}", member, False))

    def _function(self, function: FunctionType) -> None:
        if not self._code:
            return
        found = {f"{function.__name__}'s {name}": value for name, value in references.captured(function).items()}
        if not is_library(function):
            used, space = _used(function.__code__), function.__globals__
            found |= {f"{function.__module__}.{name}": space[name] for name in used["GLOBAL"] if name in space}
            self.sources += [name for name in used["IMPORT"] if _is_source(name)]
            self.sources += [name for name in _NAMES if name in used["GLOBAL"] + used["ATTR"]]
            if "numpy" in used["IMPORT"]:
                found["numpy"] = np
            self._members(fresh := set(used["ATTR"]) - self._named, self._spaces)
            self._named |= fresh
        self._pending.extend((name, value, False) for name, value in found.items())


@functools.cache
def _is_source(module: str) -> bool:
    return any(f"{module}.".startswith(f"{source}.") for source in _MODULES)


def _contents(array: mx.array) -> object:
    with suppress(ValueError):  # one that a trace left behind has none
        if array.size <= _MOST:
            return repr(array.tolist())
    return id(array)


@functools.lru_cache(1024)
def _used(code: CodeType) -> Mapping[str, list[str]]:
    """The names of the globals, attributes and imports in a function and in those that it defines."""
    used: dict[str, list[str]] = {"GLOBAL": [], "ATTR": [], "IMPORT": []}
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, CodeType):
            for kind, names in _used(instruction.argval).items():
                used[kind] += names
        elif instruction.opcode in dis.hasname:
            kinds = {"LOAD_GLOBAL": "GLOBAL", "STORE_GLOBAL": "GLOBAL", "IMPORT_NAME": "IMPORT"}
            used[kinds.get(instruction.opname, "ATTR")].append(instruction.argval)
    return used
