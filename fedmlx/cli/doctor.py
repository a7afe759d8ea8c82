"""`fedmlx doctor`: how well this machine trains, and how well it reaches a federation's broker."""

import os
import statistics
import time
from typing import Annotated

import typer

from fedmlx.cli import process
from fedmlx.concurrency import race, within
from fedmlx.errors import FedmlxError
from fedmlx.protocol.invites import Invite
from fedmlx.protocol.keys import PublicKeys
from fedmlx.protocol.limits import FIRST_WINDOW
from fedmlx.protocol.topics import Topics

_AGREEMENT = 1e-2  # wide enough for a GPU that multiplies with a shorter mantissa
_PACKET = 32 * 1024  # any broker that serves a federation carries this
_PATIENCE = 15


def doctor(
    invite: Annotated[
        str | None,
        typer.Option(metavar="CODE", envvar="FEDMLX_INVITE", help="Also time its broker. It is not used up."),
    ] = None,
) -> None:
    """Check the device, the BLAS, the step rate and, with an invite, the broker."""
    process.log_to_stderr()
    process.run(_examine(None if invite is None else Invite.decode(invite)))


async def _examine(invite: Invite | None) -> None:
    import mlx.core as mx
    import numpy as np

    from fedmlx import blas
    from fedmlx.learning import checkup, hardware
    from fedmlx.learning.thread import compute

    print(f"device      {hardware.describe().partition(';')[0]}\nBLAS        {blas.describe()}")
    cpu = await compute(checkup.trial, "cpu")
    print(f"CPU         {cpu.steps_per_second:.0f} steps a second, of a 784-200-200-10 network at batch 50")
    if hardware.device().type == mx.gpu:
        gpu = await compute(checkup.trial, "gpu")
        gap = np.linalg.norm(gpu.change - cpu.change) / np.linalg.norm(cpu.change)
        print(f"GPU         {gpu.steps_per_second:.0f} steps a second; a step is off the CPU's by a share of {gap:.0e}")
        if not gap < _AGREEMENT:
            raise FedmlxError(
                'the GPU and the CPU disagree on a training step; upgrade MLX, or set client.device = "cpu"'
            )
    else:
        print("GPU         none, so there is nothing to compare the CPU with")
    if invite:
        await _time_broker(invite)


async def _time_broker(invite: Invite) -> None:
    from fedmlx.transport.mqtt import MqttLink

    link, topic = MqttLink(invite.broker), Topics(PublicKeys(invite.coordinator).id).client(os.urandom(16))
    link.subscribe(topic)

    async def echo(size: int, count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            link.publish(topic, bytes(size))
        for _ in range(count):
            if not isinstance(await within(_PATIENCE, link.inbox.get()), bytes):
                raise FedmlxError(f"the broker at {invite.broker.url} loses packets; check its limits and access rules")
        return time.perf_counter() - began

    async def measure() -> None:
        if await within(_PATIENCE, link.inbox.get()) is None:
            raise FedmlxError(f"no broker answers at {invite.broker.url}; is it, or the coordinator, running?")
        latency = statistics.median([await echo(1, 1) for _ in range(15)])
        carried, seconds, count = 0, 0.0, 1
        while seconds < 1:  # up to the bytes that a transfer keeps in flight
            seconds, carried = seconds + await echo(_PACKET, count), carried + count * _PACKET
            count = min(2 * count, 8 * FIRST_WINDOW)
        print(f"broker      {1000 * latency:.1f} ms there and back; {carried / seconds / 1e6:.1f} MB a second each way")

    await race(link.run(), measure())
