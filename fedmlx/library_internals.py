"""Every use of a library's private parts and every patch to one, with the reason. This file imports no library.

tests/test_library_internals.py checks each against the installed version. pyproject.toml keeps paho, amqtt and Dask to
the versions that were checked. MLX is free to be upgraded, so what is here for MLX does without a part that has gone.
"""

import asyncio
import gc
import logging
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeAlias

log = logging.getLogger(__name__)


def mend_partial_writes(websocket: Any) -> None:
    """paho's WebSocket returns 0 for a frame that has left only in part, upon which paho drops the packet."""
    send = websocket.send

    def send_or_wait(data: bytes) -> int:
        if not (sent := int(send(data))):
            raise BlockingIOError
        return sent

    websocket.send = send_or_wait


class BroadcastQueue:
    """Goes before amqtt's `Broker` among the bases, and stands at the queue through which that sends every packet.

    A plugin hears of no will, cannot make a sender wait, and cannot tell when a packet has been written. amqtt also
    formats each payload for a debug line even when none is logged, so it is handed a view, which does not print.
    """

    _broadcast_queue: asyncio.Queue[Any]
    _queued = 0

    async def received(self, session: Any, topic: str, packet: bytes) -> bool:
        """Called in the task that serves the sender, for its packets and its will. Whether to pass this one on."""
        raise NotImplementedError

    async def _broadcast_message(self, session: Any, topic: Any, data: Any, force_qos: int | None = None) -> None:
        if session is None or await self.received(session, topic, data or b""):
            self._queued += 1
            await super()._broadcast_message(session, topic, memoryview(data or b""), force_qos)  # type: ignore[misc]

    async def written(self) -> None:
        """Wait until what is queued now has been handed to its subscribers' sockets."""
        last = self._queued
        while self._queued - self._broadcast_queue.qsize() < last:
            await asyncio.sleep(0)
        await asyncio.sleep(0)  # each write is a task


def dask_client_and_options(executor: Any) -> tuple[Any, dict[str, Any]]:
    """Dask's executor tells neither, and only its client can count workers, or make one call depend on another."""
    return executor._client, executor._kwargs


# Where MLX's modules and optimizers keep their own books. A renamed one would only keep a step from being compiled.
MODULE_BOOKKEEPING = {"_training", "_no_grad"}
OPTIMIZER_BOOKKEEPING = {"_state", "_initialized"}


def frozen_keys(module: dict[str, Any]) -> Collection[str]:
    """MLX does not tell whether a key that starts with an underscore is frozen. In doubt all are, and draw no blame."""
    return getattr(module, "_no_grad", module.keys())


def scheduled_names(optimizer: Any) -> Collection[str]:
    """MLX tells which of an optimizer's numbers follow a schedule only by taking a step."""
    return getattr(optimizer, "_schedulers", ())


# What each of `mlx.nn.losses` calls last. Wrapping the losses themselves would miss those that a task imported by name.
END_OF_EVERY_LOSS = "_reduce"

Place: TypeAlias = tuple[Any, str]  # a module or class, and a name in it
_originals: dict[Place, Any] = {}
_inside, _lock = Counter[Place](), threading.Lock()


@contextmanager
def wrapped(wrappers: Mapping[Place, Callable[..., Any]]) -> Iterator[None]:
    """Have calls of MLX's functions, which have no hooks, go to `wrapper(original, ...)` for a while.

    Each is wrapped once, however many are inside: a thread that was given up as hung may never leave.
    """

    def around(wrapper: Callable[..., Any], original: Any) -> Callable[..., Any]:
        return lambda *arguments, **options: wrapper(original, *arguments, **options)

    places = [place for place in wrappers if _exists(place)]
    with _lock:
        for place in places - _originals.keys():
            _originals[place] = getattr(*place)
            setattr(*place, around(wrappers[place], _originals[place]))
        _inside.update(places)
    try:
        yield
    finally:
        with _lock:
            _inside.subtract(places)
            for place in (place for place in places if not _inside[place]):
                setattr(*place, _originals.pop(place))


@cache
def _exists(place: Place) -> bool:
    if not hasattr(*place):
        log.warning("this version of MLX has no %s, so some wrong labels go unnoticed; upgrade fedmlx", place[1])
    return hasattr(*place)


def hidden_contents(wrapper: object) -> list[object]:
    """What `mx.compile`, `mx.grad`, `functools.cache` or an iterator keeps. They show it only to the collector."""
    return gc.get_referents(wrapper)
