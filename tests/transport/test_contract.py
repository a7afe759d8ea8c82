"""What every link must do, whichever broker is behind it."""

import asyncio
import os
import socket
from contextlib import AsyncExitStack

import pytest

from fedmlx.concurrency import stop
from fedmlx.config.addresses import listening
from fedmlx.protocol.invites import BrokerAccess
from fedmlx.transport.embedded import embedded_broker
from fedmlx.transport.link import Status
from fedmlx.transport.memory import MemoryBroker
from fedmlx.transport.mqtt import MqttLink


class SeverableLink(MqttLink):
    def cut(self, seconds):
        self._up._client.socket().shutdown(socket.SHUT_RDWR)


@pytest.fixture(params=["memory", "embedded", "embedded, first in process", "embedded, second in process", "mosquitto"])
async def connect(request, mosquitto):
    async with AsyncExitStack() as stack:
        if request.param.startswith("embedded"):
            broker = await stack.enter_async_context(embedded_broker(listening("127.0.0.1:0"), "u", "p", 2**18))
            access = BrokerAccess(f"mqtt://127.0.0.1:{broker.port}", "u", "p")
        elif request.param == "mosquitto":
            access = BrokerAccess(mosquitto().url)
        memory, places = MemoryBroker(), iter(["first", "second", "third"])

        async def connect(*topics, will=None):
            own = broker if next(places) in request.param and not will else None  # which cannot break
            link = memory.link() if request.param == "memory" else SeverableLink(access, embedded=own)
            for topic in topics:
                link.subscribe(topic)
            link.task = asyncio.create_task(link.run(will))
            stack.push_async_callback(stop, link.task)
            assert await link.inbox.get() is Status.UP
            return link

        yield connect


async def test_packets_arrive_whole_and_in_order(connect):
    receiver, sender = await connect("t"), await connect()
    sent = [b"", b"\0", os.urandom(2**20), *(bytes([n]) for n in range(100))]
    for packet in sent:
        sender.publish("t", packet)
    assert [await receiver.inbox.get() for _ in sent] == sent


async def test_a_slow_reader_loses_nothing_of_a_burst(connect):
    receiver, sender = await connect("t"), await connect()
    sent = [bytes([n]) * 2**18 for n in range(64)]
    for packet in sent:
        sender.publish("t", packet)
    while not receiver.inbox.crowded:
        await asyncio.sleep(0.01)
    assert [await receiver.inbox.get() for _ in sent] == sent


async def test_each_subscriber_gets_a_copy_and_nobody_else_does(connect):
    one, two, other = await connect("t"), await connect("t"), await connect("u")
    one.publish("t", b"for t")
    one.publish("u", b"for u")
    assert [await link.inbox.get() for link in (one, two, other)] == [b"for t", b"for t", b"for u"]


async def test_subscriptions_take_effect_in_order_with_packets(connect):
    link = await connect("end")
    link.publish("t", b"before")
    link.publish("end", b"barrier")
    assert await link.inbox.get() == b"barrier"
    link.subscribe("t")
    link.publish("t", b"during")
    assert await link.inbox.get() == b"during"
    link.unsubscribe("t")
    link.publish("t", b"after")
    link.publish("end", b"end")
    assert await link.inbox.get() == b"end"


async def test_a_broken_link_leaves_its_will_and_comes_back_subscribed(connect):
    watcher, link = await connect("wills"), await connect("t", will=("wills", b"gone"))
    link.cut(0.01)
    assert await watcher.inbox.get() == b"gone"
    assert [await link.inbox.get(), await link.inbox.get()] == [Status.DOWN, Status.UP]
    watcher.publish("t", b"welcome back")
    assert await link.inbox.get() == b"welcome back"


async def test_a_link_that_stops_delivers_what_it_flushed_and_leaves_no_will(connect):
    watcher, link = await connect("wills"), await connect(will=("wills", b"gone"))
    link.publish("wills", b"goodbye")
    await link.flush()
    await stop(link.task)
    assert await watcher.inbox.get() == b"goodbye"
    (await connect()).publish("wills", b"end")
    assert await watcher.inbox.get() == b"end"
