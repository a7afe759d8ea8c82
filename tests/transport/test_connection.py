"""Running paho on the event loop, against real Mosquitto and against brokers that a test scripts."""

import asyncio
import re
import socket
import time
from contextlib import asynccontextmanager, suppress

import psutil
import pytest

from fedmlx import FedmlxError
from fedmlx.concurrency import race, stop
from fedmlx.protocol.invites import BrokerAccess
from fedmlx.transport import connection
from fedmlx.transport.link import Status
from fedmlx.transport.mqtt import MqttLink
from tests.support.rig import until

CONNECT, SUBSCRIBE, PINGREQ = 0x10, 0x82, 0xC0  # first bytes, from the MQTT 3.1.1 standard
ACCEPTED, UNAVAILABLE = b"\x20\2\0\0", b"\x20\2\0\3"


@asynccontextmanager
async def scripted(answers):
    """A link, and the first bytes that its broker hears. The broker answers by `answers`, and hangs up for None."""
    heard = []

    async def serve(reader, writer):
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                kind, length = await reader.readexactly(2)
                await reader.readexactly(length)
                heard.append(kind)
                if (answer := answers.get(kind, b"")) is None:
                    break
                writer.write(answer)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield MqttLink(BrokerAccess(f"mqtt://127.0.0.1:{server.sockets[0].getsockname()[1]}")), heard


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (b"", "(timed out); is it, or the coordinator, running?"),
        (None, "(it hung up); is it still starting, or does it demand mqtts://?"),
        (UNAVAILABLE, "([code:136] Server unavailable); is it"),
    ],
)
async def test_a_login_that_comes_to_nothing_is_named_and_tried_again(monkeypatch, caplog, answer, message):
    if answer == b"":
        monkeypatch.setattr(connection, "_LOGIN_WITHIN", 0.05)
    async with scripted({CONNECT: answer}) as (link, heard):
        await race(link.run(), until(lambda: heard.count(CONNECT) >= 2))
    assert message in caplog.text


async def test_a_refused_subscription_is_named():
    async with scripted({CONNECT: ACCEPTED, SUBSCRIBE: b"\x90\3\0\1\x80"}) as (link, _):
        link.subscribe("t")
        with pytest.raises(FedmlxError, match="refused a subscription to t; its access rules must allow"):
            await link.run()


async def test_a_broker_that_stops_answering_is_found_by_the_keep_alive(monkeypatch):
    monkeypatch.setattr(connection, "KEEP_ALIVE", 1)
    async with scripted({CONNECT: ACCEPTED}) as (link, heard):
        task = asyncio.create_task(link.run())
        try:
            assert [await link.inbox.get() for _ in range(3)] == [Status.UP, Status.DOWN, Status.UP]
        finally:
            await stop(task)
    assert heard[:3] == [CONNECT, PINGREQ, CONNECT]


async def test_a_link_stops_and_closes_its_socket_at_whichever_turn_it_is_cancelled(mosquitto):
    broker = mosquitto()
    for turns in range(60):
        link = MqttLink(BrokerAccess(broker.url))
        link.subscribe("t")
        task = asyncio.create_task(link.run())
        for _ in range(turns // 2):
            await asyncio.sleep(0)
            time.sleep(0.001)  # for the broker, so that its answers arrive in the same turn as the cancellation
        task.cancel()
        assert (await asyncio.wait([task], timeout=20))[0], turns
    while any(each.raddr and each.raddr.port == broker.port for each in psutil.Process().net_connections()):
        await asyncio.sleep(0.01)


async def test_a_websocket_that_takes_part_of_a_packet_loses_none(mosquitto):
    broker = mosquitto(scheme="ws")
    plain = re.search(r"listener (\d+)", (broker.folder / "mosquitto.conf").read_text())[1]
    receiver, sender = (MqttLink(BrokerAccess(url)) for url in (f"mqtt://127.0.0.1:{plain}", broker.url))
    receiver.subscribe("t")
    tasks = [asyncio.create_task(link.run()) for link in (receiver, sender)]
    try:
        assert [await link.inbox.get() for link in (receiver, sender)] == [Status.UP] * 2
        sender._up._client.socket()._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 65536)
        for packet in (sent := [bytes([n]) * 2**18 for n in range(4)]):
            sender.publish("t", packet)
        for packet in sent:
            assert await receiver.inbox.get() == packet
    finally:
        await stop(*tasks)
