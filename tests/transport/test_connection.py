"""Where aiomqtt and paho need mending, over real Mosquitto."""

import asyncio
import re
import socket
import time

import psutil

from fedmlx.concurrency import stop
from fedmlx.protocol.invites import BrokerAccess
from fedmlx.transport.link import Status
from fedmlx.transport.mqtt import MqttLink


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
