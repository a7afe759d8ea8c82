import asyncio
import socket
from contextlib import asynccontextmanager, suppress

import aiomqtt
import psutil
import pytest

from fedmlx import FedmlxError
from fedmlx.concurrency import stop
from fedmlx.config.addresses import listening
from fedmlx.protocol.invites import BrokerAccess
from fedmlx.transport.embedded import embedded_broker
from fedmlx.transport.link import Status
from fedmlx.transport.mqtt import MqttLink
from tests.support.counting import Counting
from tests.support.processes import free_port
from tests.support.rig import until

LOOPBACK = listening("127.0.0.1:0")


@asynccontextmanager
async def listening_port(**options):
    async with embedded_broker(LOOPBACK, "u", "p", 1024, **options) as broker:
        yield broker.port


def access(port):
    return BrokerAccess(f"mqtt://127.0.0.1:{port}", "u", "p")


@asynccontextmanager
async def running(link):
    link.subscribe("t")
    task = asyncio.create_task(link.run())
    try:
        assert await link.inbox.get() is Status.UP
        yield link
    finally:
        await stop(task)


@asynccontextmanager
async def own_link():
    async with (
        embedded_broker(LOOPBACK, "u", "p", 1024) as broker,
        running(MqttLink(access(broker.port), embedded=broker)) as link,
    ):
        yield broker, link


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


def client(port, **options):
    return aiomqtt.Client("127.0.0.1", port, username="u", password="p", **options)


@pytest.mark.parametrize("login", [("u", "wrong"), ("other", "p"), (None, None)])
async def test_the_login_is_required(login):
    async with listening_port() as port:
        with pytest.raises(FedmlxError, match=r"refused .*login"):
            await MqttLink(BrokerAccess(f"mqtt://127.0.0.1:{port}", *login)).run()


async def test_a_port_in_use_is_named_with_the_way_out():
    async with listening_port() as port:
        with pytest.raises(FedmlxError, match=rf"127.0.0.1:{port}: Address already in use.*broker.listen"):
            async with embedded_broker(listening(f"127.0.0.1:{port}"), "u", "p", 1024):
                pass


async def test_a_client_that_sleeps_mid_transfer_is_evicted_before_its_backlog_grows_large():
    async with listening_port(silence=3600) as port, client(port) as sender:
        await sender.subscribe("wills")
        with await sleeper(port):
            for _ in range(100):  # 26 MB: more than the bound of 4 MB and the kernel's buffers together
                await sender.publish("t", bytes(2**18))
            assert (await anext(sender.messages)).payload == b"evicted"


async def test_a_silent_client_is_evicted():
    async with listening_port(silence=0.5) as port:
        with await sleeper(port) as connection:
            assert await asyncio.get_running_loop().sock_recv(connection, 100) == b""


@pytest.mark.parametrize(
    "junk",
    [b"GET / HTTP/1.1\r\n\r\n" * 9, b"\x10\xff\xff\xff\x7f" + b"?" * 70_000, b"\0\0"],
    ids=["http", "huge", "reserved"],
)
async def test_junk_costs_only_its_own_connection(junk, caplog):
    async with listening_port() as port, client(port) as honest:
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
    async with listening_port(silence=3600) as port, client(port) as watcher:
        await watcher.subscribe("wills")
        with await sleeper(port) as connection:
            connection.send(b"\x30\xff\xff\xff\x7f" + field(b"t"))  # 256 MB to follow
            assert (await asyncio.wait_for(anext(watcher.messages), 30)).payload == b"evicted"


async def test_nothing_is_retained():
    async with listening_port() as port, client(port) as link:
        await link.subscribe("barrier")
        await link.publish("t", b"junk", retain=True)
        await link.publish("barrier")
        await anext(link.messages)
        await link.subscribe("t")
        await link.publish("t", b"live")
        assert (await anext(link.messages)).payload == b"live"


async def test_another_client_may_listen_to_both_ways_with_a_wildcard():
    async with own_link() as (broker, own), client(broker.port) as listener:
        await listener.subscribe("#")
        await listener.publish("t", b"in")
        assert await own.inbox.get() == b"in"
        own.publish("elsewhere", b"out")
        assert [(await anext(listener.messages)).payload for _ in range(2)] == [b"in", b"out"]


async def test_packets_keep_their_order_across_topics_and_sizes_both_ways():
    sent = [(f"t{n % 3}", bytes([n]) * (2**18 if n % 4 == 0 else 1)) for n in range(60)]
    async with own_link() as (broker, own), running(MqttLink(access(broker.port))) as agent:
        for sender, receiver in ((agent, own), (own, agent)):
            for topic, _ in sent[:3]:
                sender.unsubscribe(topic)
                receiver.subscribe(topic)
            receiver.publish("t", b"ready")
            assert await sender.inbox.get() == await receiver.inbox.get() == b"ready"
            for each in sent:
                sender.publish(*each)
            assert [await receiver.inbox.get() for _ in sent] == [payload for _, payload in sent]


async def test_a_burst_of_subscriptions_stands_before_the_packet_behind_it():
    async with own_link() as (broker, own):
        with await sleeper(broker.port) as connection:
            burst = [packet(0x82, b"\0\2" + field(b"blob%d" % n) + b"\0") for n in range(50)]
            connection.send(b"".join(burst) + packet(0x30, field(b"t") + b"fetch"))
            assert await own.inbox.get() == b"fetch" and broker.has_subscriber("blob49")


@pytest.mark.parametrize("crowded", [False, True])
async def test_a_burst_arrives_whole_though_its_sender_leaves_at_once(crowded):
    async with own_link() as (broker, own):
        ahead = [bytes(2**21)] * 3 * crowded
        for each in ahead:
            own.inbox.put(each)
        with await sleeper(broker.port) as connection:
            sent = [bytes([n]) for n in range(50)]
            connection.send(b"".join(packet(0x30, field(b"t") + each) for each in sent) + b"\xe0\0")
            for _ in range(1000):
                await asyncio.sleep(0)
            async with asyncio.timeout(30):
                assert [await own.inbox.get() for _ in ahead + sent] == ahead + sent


async def test_topics_that_everyone_has_left_are_forgotten():
    async with embedded_broker(LOOPBACK, "u", "p", 1024) as broker, client(broker.port) as link:
        await link.subscribe("old")
        await link.unsubscribe("old")
        await link.subscribe("new")
        assert list(broker.subscriptions) == ["new"]


async def test_senders_wait_while_the_coordinators_inbox_is_crowded_and_then_take_turns():
    async with own_link() as (broker, own), client(broker.port) as quiet:
        flood, chunk = await sleeper(broker.port), bytes(2**18)
        flood.send(packet(0xA2, b"\0\2" + field(b"t")))  # unsubscribes
        _, writer = await asyncio.open_connection(sock=flood)
        writer.write(300 * (b"\x30\x83\x80\x10" + field(b"t") + chunk))  # more than the 64 MiB that an inbox takes
        await until(lambda: own.inbox.crowded)
        await quiet.publish("t", b"heartbeat")
        for _ in range(3000):
            await asyncio.sleep(0)
        assert writer.transport.get_write_buffer_size() > 100 * 2**18
        arrived = [await own.inbox.get() == chunk for _ in range(301)]
        assert arrived.count(True) == 300 and arrived.index(False) < 40
        writer.close()


def dialled(port):
    return [each for each in psutil.Process().net_connections() if each.raddr and each.raddr.port == port]


async def test_with_no_url_the_coordinator_dials_nothing(tmp_path):
    async with Counting(tmp_path).coordinator({"listen": f"127.0.0.1:{(port := free_port())}"}, 1) as coordinator:
        await until(lambda: coordinator._daemon.link._up)
        assert not dialled(port)


async def test_the_address_of_the_embedded_broker_is_probed_and_watched_but_carries_no_packets(caplog):
    carried, writers = [], []

    async def pipe(reader, writer):
        writers.append(writer)
        while data := await reader.read(2**16):
            carried.append(data)
            writer.write(data)

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", broker.port)
        await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer), return_exceptions=True)

    async with embedded_broker(LOOPBACK, "u", "p", 1024) as broker:
        proxy = await asyncio.start_server(relay, "127.0.0.1", 0)
        link = MqttLink(access(proxy.sockets[0].getsockname()[1]), ("probe", 5000), embedded=broker)
        async with running(link):
            for _ in range(2):
                link.publish("t", b"packet")
                assert await link.inbox.get() == b"packet"
                while writers:
                    writers.pop().close()
                assert [await link.inbox.get(), await link.inbox.get()] == [Status.DOWN, Status.UP]
        proxy.close()
        for writer in writers:
            writer.close()
    assert bytes(5000) in b"".join(carried) and b"packet" not in b"".join(carried)
    assert "lost the broker at" in caplog.text


async def test_a_url_that_leads_to_another_broker_is_used_in_place_of_the_embedded_one(tmp_path, mosquitto):
    await Counting(tmp_path).run({"listen": "127.0.0.1:0", "url": mosquitto().url})


async def test_the_coordinator_keeps_to_a_rate_on_its_own_broker():
    async with own_link() as (_, link):
        link.pace(1)
        link.publish("t", b"paced")
        link.inbox.put(b"ahead")
        link.pace(None)
        assert [await link.inbox.get(), await link.inbox.get()] == [b"ahead", b"paced"]
