import asyncio
import socket
from contextlib import suppress

import aiomqtt
import pytest

from fedmlx import FedmlxError
from fedmlx.config.addresses import listening
from fedmlx.protocol.invites import BrokerAccess
from fedmlx.transport.embedded import embedded_broker
from fedmlx.transport.mqtt import MqttLink

LOOPBACK = listening("127.0.0.1:0")


def field(text):
    return len(text).to_bytes(2) + text


def packet(first_byte, body):
    return bytes([first_byte, len(body)]) + body


async def sleeper(port):
    """A bare connection that logs in with a will, subscribes to "t", and then neither reads nor writes."""
    connection, loop = socket.create_connection(("127.0.0.1", port)), asyncio.get_running_loop()
    connection.setblocking(False)
    login = b"".join(map(field, (b"sleeper", b"wills", b"evicted", b"u", b"p")))
    for request in (
        packet(0x10, field(b"MQTT") + b"\x04\xc6\0\0" + login),
        packet(0x82, b"\0\1" + field(b"t") + b"\0"),
    ):
        await loop.sock_sendall(connection, request)
        await loop.sock_recv(connection, 100)
    return connection


def client(port):
    return aiomqtt.Client("127.0.0.1", port, username="u", password="p")


@pytest.mark.parametrize("login", [("u", "wrong"), ("other", "p"), (None, None)])
async def test_the_login_is_required(login):
    async with embedded_broker(LOOPBACK, "u", "p", 1024) as port:
        with pytest.raises(FedmlxError, match=r"refused .*login"):
            await MqttLink(BrokerAccess(f"mqtt://127.0.0.1:{port}", *login)).run()


async def test_a_port_in_use_is_named_with_the_way_out():
    async with embedded_broker(LOOPBACK, "u", "p", 1024) as port:
        with pytest.raises(FedmlxError, match=rf"127.0.0.1:{port}: Address already in use.*broker.listen"):
            async with embedded_broker(listening(f"127.0.0.1:{port}"), "u", "p", 1024):
                pass


async def test_a_client_that_sleeps_mid_transfer_is_evicted_before_its_backlog_grows_large():
    async with embedded_broker(LOOPBACK, "u", "p", 1024, silence=3600) as port, client(port) as sender:
        await sender.subscribe("wills")
        with await sleeper(port):
            for _ in range(100):  # 26 MB: more than the bound of 4 MB and the kernel's buffers together
                await sender.publish("t", bytes(2**18))
            assert (await anext(sender.messages)).payload == b"evicted"


async def test_a_silent_client_is_evicted():
    async with embedded_broker(LOOPBACK, "u", "p", 1024, silence=0.5) as port:
        with await sleeper(port) as connection:
            assert await asyncio.get_running_loop().sock_recv(connection, 100) == b""


@pytest.mark.parametrize(
    "junk",
    [b"GET / HTTP/1.1\r\n\r\n" * 9, b"\x10\xff\xff\xff\x7f" + b"?" * 70_000, b"\0\0"],
    ids=["http", "huge", "reserved"],
)
async def test_junk_costs_only_its_own_connection(junk, caplog):
    async with embedded_broker(LOOPBACK, "u", "p", 1024) as port, client(port) as honest:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(junk)
        writer.write_eof()
        with suppress(ConnectionError):
            await reader.read()  # until the broker has dealt with it, and hung up
        writer.close()
        await honest.subscribe("t")
        await honest.publish("t", b"still here")
        assert (await anext(honest.messages)).payload == b"still here"
    assert not caplog.records


async def test_an_oversized_packet_is_refused_from_its_header():
    # With the usual silence, a broker that waited for the rest would evict the sender too, only later.
    async with embedded_broker(LOOPBACK, "u", "p", 1024, silence=3600) as port, client(port) as watcher:
        await watcher.subscribe("wills")
        with await sleeper(port) as connection:
            connection.send(b"\x30\xff\xff\xff\x7f" + field(b"t"))  # 256 MB to follow
            assert (await asyncio.wait_for(anext(watcher.messages), 30)).payload == b"evicted"


async def test_nothing_is_retained():
    async with embedded_broker(LOOPBACK, "u", "p", 1024) as port, client(port) as link:
        await link.subscribe("barrier")
        await link.publish("t", b"junk", retain=True)
        await link.publish("barrier")
        await anext(link.messages)
        await link.subscribe("t")
        await link.publish("t", b"live")
        assert (await anext(link.messages)).payload == b"live"
