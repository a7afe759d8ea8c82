"""What a user's objects refer to. Every search of a task or its data follows what this file lists, and nothing else."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator, MappingView
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from types import MemberDescriptorType as Slot
from typing import Any

from fedmlx.library_internals import hidden_contents

CONTAINERS: tuple[Any, ...] = (dict, list, tuple, set, frozenset, deque)
_LIBRARIES = sys.stdlib_module_names | {"mlx", "mlx_lm", "numpy", "fedmlx", "pytest", "_pytest"}
_PLAIN = {bool, int, float, str, bytes, type(None)}


def module_of(item: object) -> str:
    if isinstance(item, ModuleType):
        return item.__name__
    return str(getattr(item, "__module__", "")) if callable(item) else ""


def is_library(item: object) -> bool:
    return module_of(item).partition(".")[0] in _LIBRARIES


def contents(item: Any, most: int | None = None) -> dict[Any, Any]:
    """The items of a container, or what a partial or a bound method was made from."""
    for kind in CONTAINERS:
        if issubclass(type(item), kind):  # whose own way to iterate runs no code of a subclass
            return dict(islice(dict.items(item) if kind is dict else enumerate(kind.__iter__(item)), most))
    if isinstance(item, partial):
        return {"func": item.func, "args": item.args, **item.keywords}
    if isinstance(item, MethodType):
        return {"func": item.__func__, "self": item.__self__}
    return {"self": item.__self__} if isinstance(item, BuiltinMethodType) else {}


def attributes(item: Any, library_slots: bool) -> dict[str, Any]:
    found = dict(getattr(item, "__dict__", {})) if type(item).__dictoffset__ else {}
    for slot in _slots(type(item), library_slots):  # type: ignore[arg-type]
        with suppress(AttributeError):  # it is not set
            found[slot.__name__] = slot.__get__(item)
    return found


@lru_cache(1024)
def _slots(kind: type, of_libraries: bool) -> list[Slot]:
    bases = [base for base in kind.__mro__ if of_libraries or not is_library(base)]
    return [member for base in bases for member in vars(base).values() if isinstance(member, Slot)]


def captured(function: FunctionType) -> dict[str, Any]:
    found: dict[str, Any] = {"defaults": (function.__defaults__, function.__kwdefaults__)}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is empty
            found[name] = cell.cell_contents
    return found


def reachable(roots: Iterable[object]) -> Iterator[object]:
    """Each object that code could come to from `roots`, once."""
    seen: dict[int, object] = {}
    pending = list(roots)
    while pending:
        if type(item := pending.pop()) not in _PLAIN and id(item) not in seen:
            seen[id(item)] = item
            yield item
            pending += _parts(item)


def _parts(item: Any) -> Iterable[object]:
    if type(item) in (list, tuple):  # most of any data, so they go the short way
        return item  # type: ignore[no-any-return]
    if isinstance(item, ModuleType):
        return []
    if isinstance(item, type):
        return [] if is_library(item) else [*vars(item).values(), *item.__bases__]
    if isinstance(item, FunctionType):
        return [*captured(item).values(), *([] if is_library(item) else _named(item))]
    inside = contents(item)
    parts = [type(item), *inside, *inside.values(), *attributes(item, library_slots=True).values()]
    if callable(item) or isinstance(item, Iterator | MappingView | MappingProxyType | CellType):
        parts += hidden_contents(item)
    return parts


def _named(function: FunctionType) -> list[object]:
    """Only the globals and the members of modules that the code names, or this would be the whole program."""
    names = set(_names(function.__code__))
    named = [function.__globals__[name] for name in names & function.__globals__.keys()]
    modules = [vars(value) for value in named if isinstance(value, ModuleType)]
    return named + [module[name] for module in modules for name in names & module.keys()]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
