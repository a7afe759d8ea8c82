"""usage: heartbeats.py INVITE. A member that never gets ready, and prints how long each heartbeat waits."""

import asyncio
import json
import secrets
import sys
import time

from fedmlx.client.session import Session
from fedmlx.protocol import packets
from fedmlx.protocol.invites import Invite
from fedmlx.protocol.keys import Identity
from fedmlx.protocol.messages import Heartbeat, Orders
from fedmlx.transport.mqtt import MqttLink


async def main(invite: Invite) -> None:
    session, link = Session(Identity(), "heartbeats", invite), MqttLink(invite.broker)
    # Each heartbeat asks about a made-up token, whose verdict shows which of them the orders answer.
    sent: dict[str, float] = {}

    async def beat() -> None:
        while True:
            message = session.hello
            if session.welcome:
                sent[token := secrets.token_hex(16)] = time.time()
                message = Heartbeat(awaiting=[token])
            link.publish(session.topics.coordinator, session.pack(message))
            await asyncio.sleep(0.25)

    async def listen() -> None:
        while True:
            packet = await link.inbox.get()
            signed = isinstance(packet, bytes) and packet != packets.NUDGE_PACKET
            if signed and isinstance(orders := session.open(packet), Orders):
                while sent.keys() & orders.verdicts.keys():  # one that was lost has waited until now too
                    began = sent.pop(next(iter(sent)))
                    print(json.dumps({"time": began, "waited": time.time() - began}), flush=True)

    link.subscribe(session.topics.client(session.identity.public.id))
    await asyncio.gather(link.run(), beat(), listen())


asyncio.run(main(Invite.decode(sys.argv[1])))
