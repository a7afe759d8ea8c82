"""From a client's trained weights to the tensors of its update."""

from collections.abc import Callable
from typing import TypeAlias

import mlx.core as mx
import numpy as np

from fedmlx.errors import FedmlxError, listing
from fedmlx.layout import EXTRAS, Layout
from fedmlx.learning import tensors
from fedmlx.learning.compression import codec, compress
from fedmlx.learning.tensors import Tensors

# What is done to all the changes before they are sent: a client's own noise, or a simulated attack.
Alteration: TypeAlias = Callable[[dict[str, np.ndarray]], dict[str, np.ndarray]]


def outgoing(
    layout: Layout,
    received: Tensors,
    now: Tensors,
    extras: Tensors,
    *,
    divisor: float = 1,
    alter: Alteration | None,
    compression: str,
    owed: Tensors,
) -> tuple[bytes, Tensors]:
    """The update, and what compression has lost. `owed` is what it lost the last time.

    The change to each trained tensor is divided by `divisor` before anything else is done to it.
    """
    names = layout.named("trained", "averaged")
    if wrong := [name for name in names if name not in now or now[name].shape != received[name].shape]:
        raise FedmlxError(f"training removed or reshaped {listing(wrong)}")
    update = {name: now[name] for name in names} | tensors.prefixed(EXTRAS, extras)
    update, lost = {name: value.astype(mx.float32) for name, value in update.items()}, Tensors()
    update |= {name: (update[name] - received[name]) / divisor for name in layout.named("trained")}
    if alter:
        update = _altered(layout, update, received, alter)
    if compression != "none":
        # An altered update has no error feedback, which would smuggle earlier changes past its noise.
        update, lost = _compressed(layout, update, compression, {} if alter else owed)
    return tensors.to_bytes(update), {} if alter else lost


def _altered(layout: Layout, update: Tensors, received: Tensors, alter: Alteration) -> Tensors:
    origins = {name: received[name].astype(mx.float32) for name in layout.named("averaged")}
    changes = alter({name: np.asarray(value - origins.get(name, 0)) for name, value in update.items()})
    return {name: mx.array(change) + origins.get(name, 0) for name, change in changes.items()}


def _compressed(layout: Layout, update: Tensors, setting: str, owed: Tensors) -> tuple[Tensors, Tensors]:
    """Error feedback: what the code loses is kept with the client's state, and added to its next change."""
    code, coded, lost = codec(setting), dict(update), Tensors()
    for name in layout.named("trained"):  # one at a time, so that the same memory serves each
        change = np.asarray(coded.pop(name)) + (np.asarray(owed.pop(name)) if name in owed else np.float32(0))
        parts, seen = compress(code, name, np.asarray(change))
        coded |= tensors.prefixed("", parts)
        with np.errstate(invalid="ignore"):
            lost[name] = mx.array(np.subtract(change, seen, out=seen))
    return coded, lost
