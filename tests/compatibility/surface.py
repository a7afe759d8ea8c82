"""Prints what programs may rely on in the fedmlx that runs this, one fact a line. A later version only adds facts."""

import dataclasses
import inspect
from pathlib import Path
from typing import Literal, get_args, get_origin

import msgspec
import msgspec.inspect as types
import typer

import fedmlx
from fedmlx.cli import app
from fedmlx.config import Config, optimizers, parse
from fedmlx.dashboard.server import application
from fedmlx.layout import Job
from fedmlx.protocol.invites import Invite
from fedmlx.protocol.messages import KINDS, Profile

_PROTOCOLS = {"__aenter__", "__aexit__", "__enter__", "__exit__", "__call__", "__iter__", "__getitem__", "__len__"}


def shown(default):
    """A default that is itself a record may gain fields, and those are listed under its own name."""
    return type(default).__name__ if dataclasses.is_dataclass(default) else repr(default)


def signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    yield f"{name} is {'async' if inspect.iscoroutinefunction(function) else 'plain'}"
    for place, each in enumerate(parameters):
        if each.kind <= each.VAR_POSITIONAL:
            yield f"{name} takes {each.name} in place {place}"
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY, each.VAR_KEYWORD):
            yield f"{name} takes {each.name} by name"
        if each.default is not each.empty:
            yield f"{name} has {each.name} = {shown(each.default)}"
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    yield f"{name} needs only {[each.name for each in named if each.default is each.empty]}"


def names():
    for name in fedmlx.__all__:
        value = getattr(fedmlx, name)
        if isinstance(value, type) and issubclass(value, Exception):
            yield from (f"{name} is a {base.__name__}" for base in value.__mro__)
            continue
        yield from signature(name, value)
        if dataclasses.is_dataclass(value):
            yield from (f"{name} has the field {field.name}" for field in dataclasses.fields(value))
        for member, content in inspect.getmembers(value) if isinstance(value, type) else ():
            if member in _PROTOCOLS or not member.startswith("_"):
                yield f"{name} has the member {member}"
                yield from signature(f"{name}.{member}", content) if inspect.isfunction(content) else ()


def commands():
    root = typer.main.get_command(app)
    for name, command in {"fedmlx": root, **{f"fedmlx {name}": each for name, each in root.commands.items()}}.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        called = {each: [f"argument {arguments.index(each)}"] for each in arguments}
        for each in command.params:
            choices = get_args(kind) if get_origin(kind := each.type_descriptor.annotation) is Literal else ()
            for word in called.setdefault(each, [*each.opts, *each.secondary_opts]):
                takes = "no value" if getattr(each, "is_flag", False) else f"{each.nargs} values"
                yield f"{name} {word} takes {takes}, {'often' if each.multiple else 'once'}"
                yield f"{name} {word} defaults to {each.default!r}"
                yield from (f"{name} {word} may be {choice}" for choice in choices)
                yield from [f"{name} {word} reads {each.envvar}"] if each.envvar else ()
        yield f"{name} needs only {[called[each][0] for each in command.params if each.required]}"


def structure(path, kind):
    """The fields, defaults and choices of a msgspec type, by the names that are written down or sent."""
    match kind:
        case types.StructType():
            yield f"{path} needs only {sorted(field.encode_name for field in kind.fields if field.required)}"
            for place, field in enumerate(kind.fields):
                inner = f"{path}.{field.encode_name}"
                yield f"{inner} is in place {place}" if kind.array_like else f"{inner} is a field"
                default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
                if not field.required and not isinstance(default, msgspec.Struct):
                    yield f"{inner} defaults to {default!r}"
                yield from structure(inner, field.type)
        case types.UnionType():
            for option in kind.types:
                yield from structure(path, option)
        case types.ListType(item_type=item) | types.DictType(value_type=item):
            yield from structure(f"{path}[]", item)
        case types.LiteralType():
            yield from (f"{path} may be {value!r}" for value in kind.values)


def configuration():
    yield from structure("fedmlx.toml", types.type_info(Config))
    yield f"an empty file listens on {parse({}).broker.listen}"
    for side in ("server", "client"):
        yield f"an empty file's {side} steps with {getattr(parse({}), side).optimizer}"
        for name, options in optimizers.OPTIONS.items():
            yield from (f"{name} takes {option}" for option in options)
            table = getattr(parse({side: {"optimizer": name}}), side)
            yield f"the {side}'s {name} defaults to {table.learning_rate} and {sorted(table.options.items())}"


def messages():
    yield from (f"{message.__name__} is of kind {kind}" for message, kind in KINDS.items())
    yield from (f"Orders.assignment.job may be {job!r}" for job in get_args(Job))  # any other is refused by name
    for message in (*KINDS, Profile, Invite):
        yield from structure(message.__name__, types.type_info(message))


def routes():
    for route in application(Path(), None, None).router.routes():
        yield f"the dashboard serves {route.method} {route.resource.canonical}"


if __name__ == "__main__":
    print(*names(), *commands(), *configuration(), *messages(), *routes(), sep="\n")
