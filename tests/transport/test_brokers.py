"""Whole federations over Mosquitto, set up as people run it."""

import asyncio
from contextlib import AsyncExitStack

import aiomqtt
import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from fedmlx import Agent, Coordinator, FedmlxError, Task
from fedmlx.protocol.invites import Invite
from fedmlx.protocol.keys import PublicKeys
from tests.support.mosquitto import certificates
from tests.support.processes import free_port

MARK = np.float32(0.123456789)


def marked(size):
    """Weights that are easy to spot."""
    model = nn.Module()
    model.w = mx.full((size,), MARK)
    return model


def train(model, data, context):
    model.w = model.w * 2  # so that the update is the same number again
    return {"telltale_metric": 1.0}


def task(options):
    return Task(lambda: marked(options.get("size", 1)), train=train)


async def federate(folder, broker, before=None, size=250_000):
    config = {
        "broker": broker,
        "rounds": {"total": 1},
        "server": {"optimizer": "sgd"},
        "options": {"a": "telltale_option", "size": size},
    }
    async with Coordinator(task, config, state=folder / "state") as coordinator, AsyncExitStack() as stack:
        invite = await coordinator.invite(uses=2)
        if before:
            await before(Invite.decode(invite))
        agents = [Agent(task, range(5), invite=invite, name=f"telltale_{n}", home=folder / n) for n in "ab"]
        waits = [(await stack.enter_async_context(agent)).wait() for agent in agents]
        result, *_ = await asyncio.gather(coordinator.wait(), *waits)
    assert (np.array(result.model.w) == 2 * MARK).all()
    return Invite.decode(invite)


async def failure(folder, broker):
    with pytest.raises(FedmlxError) as raised:
        async with Coordinator(task, {"broker": broker}, state=folder / "state") as coordinator:
            await coordinator.wait()
    return str(raised.value)


def login(folder, password):
    (folder / "password").write_text(f"{password}\r\n")
    return {"username": "fleet", "password_file": folder / "password"}


@pytest.mark.parametrize("scheme", ["mqtt", "mqtts", "ws", "wss"])
async def test_the_invite_carries_the_login_and_the_private_ca(tmp_path, mosquitto, scheme):
    broker = mosquitto(scheme=scheme, login=("fleet", "open sesame"))
    ca = {"ca_file": broker.ca} if scheme in ("mqtts", "wss") else {}
    # Four chunks, and no more: an idle Mosquitto 2.0.11 sends only 40 KB a second over a WebSocket.
    settings = {"url": broker.url, "chunk_size": 8192, **login(tmp_path, "open sesame"), **ca}
    await federate(tmp_path, settings, size=8000)


async def test_a_packet_cap_of_128_kb_is_enough(tmp_path, mosquitto):
    await federate(tmp_path, {"url": mosquitto("max_packet_size 131072").url, "chunk_size": 130_000})


@pytest.mark.parametrize("cap", ["max_packet_size", "message_size_limit"])  # one hangs up, the other drops
async def test_too_small_a_cap_is_named(tmp_path, mosquitto, cap):
    assert "lower broker.chunk_size" in await failure(tmp_path, {"url": mosquitto(f"{cap} 131072").url})


async def test_a_refused_login_is_named(tmp_path, mosquitto):
    url = mosquitto(login=("fleet", "right")).url
    assert "refused the login of 'fleet'" in await failure(tmp_path, {"url": url, **login(tmp_path, "wrong")})


async def test_a_certificate_from_another_ca_is_named(tmp_path, mosquitto):
    broker = {"url": mosquitto(scheme="mqtts").url, "ca_file": certificates(tmp_path / "other")}
    assert "certificate that cannot be trusted" in await failure(tmp_path, broker)


async def test_a_missing_broker_is_named_and_waited_for(tmp_path, caplog):
    url = f"mqtt://127.0.0.1:{free_port()}"
    async with Coordinator(task, {"broker": {"url": url}}, state=tmp_path) as coordinator:
        while f"cannot reach the broker at {url}" not in caplog.text:
            await asyncio.sleep(0.01)
        assert (await coordinator.status())["waiting_for"] == "the broker"


async def test_a_subscriber_to_everything_learns_nothing_and_its_retained_junk_does_no_harm(tmp_path, mosquitto):
    broker = mosquitto()
    async with aiomqtt.Client("127.0.0.1", broker.port) as spy:
        await spy.subscribe("#")

        async def litter(invite):
            await spy.publish(f"fedmlx/{PublicKeys(invite.coordinator).id.hex()}/coordinator", b"junk", retain=True)

        invite = await federate(tmp_path, {"url": broker.url}, litter)
        await spy.publish("end")
        seen = b""
        while (message := await anext(spy.messages)).topic.value != "end":
            seen += message.topic.value.encode() + message.payload
    assert len(seen) > 3_000_000  # the model once, and two updates
    for secret in (MARK.tobytes() * 2, invite.secret, invite.secret.hex().encode(), b"telltale"):
        assert secret not in seen
