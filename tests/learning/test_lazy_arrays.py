"""An array that a user's thread left lazy works on fedmlx's thread, wherever the task or its data keeps it."""

import itertools
from collections import OrderedDict, UserList, defaultdict, deque, namedtuple
from dataclasses import dataclass
from functools import cache, partial
from types import FunctionType, MappingProxyType, ModuleType, SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import msgspec
import pytest

from fedmlx.learning.runtime.thread import compute, settle


@dataclass(eq=False)
class Plain:
    value: object

    def get(self):
        return self.value


@dataclass(slots=True)
class Slotted:
    value: object


class Heir(Slotted):
    __slots__ = ("unset",)


class Struct(msgspec.Struct):
    value: object


class Endless(list):
    def __iter__(self):
        raise AssertionError("the search ran the user's code")


def naming(code, **names):
    return FunctionType(code.__code__, {"__name__": "task", **names})


def module(**members):
    vars(made := ModuleType("constants")).update(members)
    return made


def layer(key, value):
    setattr(made := nn.Linear(1, 1), key, value)
    return made


def cached(array):
    waiting = [array]
    (function := cache(lambda: waiting.pop()))()
    return function


def cycle(array):
    (items := [array]).append(items)
    return items


KEEPERS = {
    "closure": lambda a: lambda: a,
    "default": lambda a: lambda value=a: value,
    "keyword default": lambda a: lambda *, value=a: value,
    "global": lambda a: naming(lambda: TABLE, TABLE=a),  # noqa: F821
    "global of an inner function": lambda a: naming(lambda: lambda: TABLE, TABLE=a),  # noqa: F821
    "member of a module": lambda a: naming(lambda: constants.TABLE, constants=module(TABLE=a)),  # noqa: F821
    "partial": lambda a: partial(max, a),
    "partial by keyword": lambda a: partial(max, default=a),
    "bound method": lambda a: Plain(a).get,
    "built-in method": lambda a: {"a": a}.get,
    "slot wrapper": lambda a: [a].__len__,
    "dataclass": Plain,
    "slots": Slotted,
    "inherited slots": Heir,
    "struct": Struct,
    "namespace": lambda a: SimpleNamespace(value=a),
    "class attribute": lambda a: type("Model", (type("Base", (), {"table": a}),), {})(),
    "constructor": lambda a: type("Model", (), {"__init__": lambda self: a}),
    "property": lambda a: type("Data", (), {"rows": property(lambda self: a)})(),
    "class method": lambda a: type("Data", (), {"rows": classmethod(lambda cls: a)}),
    "model attribute": partial(layer, "table"),
    "hidden model attribute": lambda a: layer("_config", Plain(a)),
    "end of a long list": lambda a: [*range(200_000), {"x": (a,)}],
    "key": lambda a: {Plain(a): 1},
    "containers": lambda a: OrderedDict(x=deque([UserList([frozenset([Plain(a)])])])),
    "named tuple": namedtuple("Row", "x"),
    "subclass of list": lambda a: Endless([a]),
    "cycle": cycle,
    "default factory": lambda a: defaultdict(lambda: a),
    "views": lambda a: MappingProxyType({"x": {"y": a}.values()}),
    "iterator": lambda a: itertools.cycle(zip([a], [0], strict=True)),
    "generator": lambda a: (a for _ in range(2)),
    "functools.cache": cached,
    "mx.compile": lambda a: mx.compile(lambda x: x * a),
    "mx.grad": lambda a: mx.grad(lambda x: x * a),
    "mx.custom_function": lambda a: mx.custom_function(lambda x: x * a),
}


@pytest.mark.parametrize("keep", KEEPERS.values(), ids=KEEPERS)
async def test_a_lazy_array_is_found(keep):
    array = mx.ones(1) * 3
    settle(keep(array))
    assert await compute(array.item) == 3


async def test_an_array_that_the_code_does_not_name_is_left_lazy():
    array = mx.ones(1) * 3
    settle(naming(lambda: constants.OTHER, TABLE=array, constants=module(LARGE=array)))  # noqa: F821
    with pytest.raises(RuntimeError, match="There is no Stream"):
        await compute(mx.eval, array)
