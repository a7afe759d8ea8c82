"""`fedmlx doctor`: how well this machine trains, and how well it reaches a federation's broker."""

import os
import statistics
import time
from typing import Annotated

import typer

from fedmlx.cli import logs, process
from fedmlx.cli.options import CertFile, KeyFile, ProxyUrl
from fedmlx.concurrency import race, within
from fedmlx.errors import FedmlxError
from fedmlx.protocol.invites import Invite
from fedmlx.protocol.keys import PublicKeys
from fedmlx.protocol.topics import Topics
from fedmlx.transport.mqtt import MqttLink
from fedmlx.transport.route import Route

_AGREEMENT = 1e-2  # wide enough for a GPU that multiplies with a shorter mantissa
_PACKET = 32 * 1024  # any broker that serves a federation carries this
_MOST_AT_ONCE = 64  # packets
_PATIENCE = 15


def doctor(
    invite: Annotated[
        str | None,
        typer.Option(metavar="CODE", envvar="FEDMLX_INVITE", help="Also time its broker. It is not used up."),
    ] = None,
    cert_file: CertFile = None,
    key_file: KeyFile = None,
    proxy: ProxyUrl = None,
) -> None:
    """Check the device, the BLAS, the step rate and, with an invite, the broker."""
    logs.to_stderr()
    process.run(_examine(None if invite is None else Invite.decode(invite), Route.checked(cert_file, key_file, proxy)))


async def _examine(invite: Invite | None, route: Route) -> None:
    import mlx.core as mx
    import numpy as np

    from fedmlx import blas
    from fedmlx.learning.local import checkup
    from fedmlx.learning.runtime import hardware
    from fedmlx.learning.runtime.thread import compute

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
        await _time_broker(invite, route)


async def _time_broker(invite: Invite, route: Route) -> None:
    link, topics = MqttLink(invite.broker, route=route), Topics(PublicKeys(invite.coordinator).id)
    link.subscribe(topic := topics.client(os.urandom(16)))
    link.pace(invite.broker.max_rate)

    async def echo(size: int, count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            link.publish(topic, bytes(size))
        while count:
            if not isinstance(packet := await within(_PATIENCE, link.inbox.get()), bytes):
                raise FedmlxError(
                    f"the broker at {link.brokers[0].url} loses packets; check its access rules, and that "
                    "broker.max_rate is within its limits"
                )
            count -= len(packet) == size
        return time.perf_counter() - began

    async def until_subscribed() -> None:
        """Some brokers confirm a subscription before it is live."""
        while await within(1, link.inbox.get()) is None:
            link.publish(topic, b"")

    async def measure() -> None:
        if await within(_PATIENCE * len(link.brokers), link.inbox.get()) is None:
            urls = " or ".join(node.url for node in invite.broker.nodes())
            raise FedmlxError(f"no broker answers at {urls}; is it, or the coordinator, running?")
        link.publish(topic, b"")
        await within(_PATIENCE, until_subscribed())
        latency = statistics.median([await echo(1, 1) for _ in range(15)])
        carried, seconds, count = 0, 0.0, 1
        while seconds < 1:  # up to the bytes that a transfer keeps in flight
            seconds, carried = seconds + await echo(_PACKET, count), carried + count * _PACKET
            count = min(2 * count, _MOST_AT_ONCE)
        print(f"broker      {1000 * latency:.1f} ms there and back; {carried / seconds / 1e6:.1f} MB a second each way")

    await race(link.run(), measure())
