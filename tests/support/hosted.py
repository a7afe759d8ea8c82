"""A relay that gives a real broker the habits that hosted ones document."""

import asyncio
import ssl
from collections import deque
from contextlib import suppress

from fedmlx.concurrency import race, stop

_PUBLISH, _SUBSCRIBE, _SUBACK = 3, 8, 9


async def _packet(reader):
    """An MQTT packet's type, its bytes, and its body."""
    head, length = await reader.readexactly(1), 0
    while len(head) == 1 or head[-1] & 128:
        head += await reader.readexactly(1)
        length |= (head[-1] & 127) << 7 * (len(head) - 2)
    body = await reader.readexactly(length)
    return head[0] >> 4, head + body, body


class Hosted:
    """`async with Hosted(mosquitto(), rate=10) as hosted`, and then dial `hosted.url`.

    rate: of one connection's publishes, those above this many in any second are dropped, and counted in `dropped`.
    subscription_delay: a subscription is confirmed at once, and live this many seconds later.
    large_delay: a publish of over 1,000 bytes is held for this many seconds, so that small ones overtake it.
    alpn, certificates: serve TLS from that folder, and hang up on whoever does not name this protocol.
    """

    def __init__(self, broker, rate=None, subscription_delay=0, large_delay=0, alpn=None, certificates=None):
        self._port, self._rate, self._alpn, self._tls = broker.port, rate, alpn, None
        self._subscription_delay, self._large_delay = subscription_delay, large_delay
        self.passed = self.dropped = 0
        if alpn:
            self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self._tls.load_cert_chain(certificates / "server.pem", certificates / "server.key")
            self._tls.set_alpn_protocols([alpn])

    async def __aenter__(self):
        self._loop = asyncio.get_running_loop()
        self._turns = deque([self._loop.time()], maxlen=6)
        self._tasks = [asyncio.create_task(self._note_turns())]
        self._server = await asyncio.start_server(
            lambda *ends: self._tasks.append(asyncio.create_task(self._serve(*ends))), "127.0.0.1", 0, ssl=self._tls
        )
        self.url = f"{'mqtts' if self._tls else 'mqtt'}://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *details):
        self._server.close()
        await stop(*self._tasks)

    async def _note_turns(self):
        """A packet is dated from a few turns of the loop before it is read, so that a busy machine drops none."""
        while True:
            await asyncio.sleep(0.005)
            self._turns.append(self._loop.time())

    async def _serve(self, reader, writer):
        try:
            if self._alpn and writer.get_extra_info("ssl_object").selected_alpn_protocol() != self._alpn:
                return
            from_broker, to_broker = await asyncio.open_connection("127.0.0.1", self._port)
            try:
                with suppress(asyncio.IncompleteReadError, OSError):
                    await race(self._inward(reader, writer, to_broker), self._outward(from_broker, writer))
            finally:
                to_broker.close()
        finally:
            writer.close()

    async def _inward(self, reader, to_client, to_broker):
        recent = deque(maxlen=self._rate or 0)
        while True:
            kind, packet, body = await _packet(reader)
            delay = 0
            if kind == _SUBSCRIBE and (delay := self._subscription_delay):
                to_client.write(bytes([_SUBACK << 4, 3]) + body[:2] + b"\0")
            elif kind == _PUBLISH:
                if len(recent) == self._rate and self._loop.time() - recent[0] < 1:
                    self.dropped += 1
                    continue
                recent.append(self._turns[0])
                self.passed += 1
                delay = self._large_delay if len(body) > 1000 else 0
            if delay:
                self._loop.call_later(delay, lambda late: to_broker.is_closing() or to_broker.write(late), packet)
            else:
                to_broker.write(packet)

    async def _outward(self, from_broker, to_client):
        while True:
            kind, packet, _ = await _packet(from_broker)
            if kind != _SUBACK or not self._subscription_delay:
                to_client.write(packet)
