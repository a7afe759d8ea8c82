"""A link over MQTT 3.1.1.

Everything goes at QoS 0 in a clean session. The protocol repeats what matters, so a broker's own retries would only
add copies, and paho resends an oversized QoS 1 packet for ever.
"""

import asyncio
import logging
import math
import random
import secrets
import socket
import ssl

import aiomqtt
from aiomqtt.exceptions import MqttConnectError

from fedmlx.concurrency import Tasks, race, within
from fedmlx.config.addresses import dialled
from fedmlx.errors import FedmlxError
from fedmlx.protocol.invites import BrokerAccess
from fedmlx.transport.connection import Connection
from fedmlx.transport.link import Inbox, Status

log = logging.getLogger(__name__)
_library_log = logging.Logger("aiomqtt", logging.CRITICAL + 1)  # failures are reported here, once, with their remedy

KEEP_ALIVE = 30
_TIMEOUT = 10
_LONGEST_PAUSE = 4.0
_REMINDER = 60
_BAD_LOGIN = (134, 135)  # paho's codes for "bad user name or password" and "not authorized"
_PROBE_TRIES = 3


class _Misfit(Exception):
    """The broker is there, but will not serve as it is set up."""


class MqttLink:
    """With `probe`, a topic and a size, the link first makes sure that the broker carries packets of that size."""

    def __init__(self, access: BrokerAccess, probe: tuple[str, int] | None = None) -> None:
        self.inbox = Inbox()
        self._access, self._address, self._probe = access, dialled(access.url), probe
        self._topics: set[str] = set()
        self._up: Connection | None = None
        self._calls = Tasks()
        self._echoes: asyncio.Queue[int] = asyncio.Queue()
        self._failed_probes = 0
        self._ever_up = self._complained = False
        try:
            self._tls = ssl.create_default_context(cadata=access.ca) if self._address.tls else None
        except (ssl.SSLError, ValueError, TypeError):
            raise FedmlxError("broker.ca_file holds no certificate in PEM form") from None

    def subscribe(self, topic: str) -> None:
        self._topics.add(topic)
        if self._up:
            self._calls.spawn(self._subscribe(self._up, topic))

    def unsubscribe(self, topic: str) -> None:
        self._topics.discard(topic)
        if self._up:
            self._calls.spawn(self._up.unsubscribe(topic))

    def publish(self, topic: str, packet: bytes) -> None:
        if self._up:  # a turn later, like the calls above, so that all keep their order
            asyncio.get_running_loop().call_soon(self._up.send, topic, packet)

    async def flush(self) -> None:
        await asyncio.sleep(0)
        if self._up:
            await self._up.drained()

    def pace(self, per_second: float | None) -> None:
        pass

    def move_on(self) -> None:
        pass

    async def run(self, will: tuple[str, bytes] | None = None) -> None:
        """A broker that refuses us from the start is an error. One that served before may be mended, so we wait."""
        clock, pause, reported = asyncio.get_running_loop().time, 0.1, -math.inf
        complaint = ""
        while True:
            try:
                await self._connection(will)
            except (aiomqtt.MqttError, _Misfit) as error:
                misfit = self._misfit(error)
                if misfit and not self._ever_up:
                    raise FedmlxError(misfit) from None
                cause = (
                    misfit
                    or f"cannot reach the broker at {self._address} ({error}); is it, or the coordinator, running?"
                )
                if self._up:
                    pause, cause = 0.1, f"lost the broker at {self._address}."
                if cause != complaint or clock() > reported + _REMINDER:
                    log.warning("%s Trying again", cause if cause[-1] in ".?" else f"{cause}.")
                    complaint, reported, self._complained = cause, clock(), True
            finally:
                self._go_down()
            await asyncio.sleep(pause * random.uniform(0.5, 1.0))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _misfit(self, error: Exception) -> str | None:
        where = f"the broker at {self._address}"
        if isinstance(error, _Misfit):
            return f"{where} {error}"
        if isinstance(error, MqttConnectError) and error.rc in _BAD_LOGIN:
            who = f"the login of {self._access.username!r}" if self._access.username else "a connection with no login"
            return (
                f"{where} refused {who}. A client needs a new invite after the coordinator's login or state folder "
                "has changed. For the coordinator, check broker.url, broker.username and broker.password_file"
            )
        if isinstance(cause := error.__context__, ssl.SSLCertVerificationError):
            return (
                f"{where} shows a certificate that cannot be trusted ({cause.verify_message}). broker.ca_file must "
                "hold its CA, and broker.url the name in the certificate; after a change, clients need a new invite"
            )
        return None

    def _go_down(self) -> None:
        if self._up:
            self._up = None
            self.inbox.put(Status.DOWN)

    async def _connection(self, will: tuple[str, bytes] | None) -> None:
        client, self._calls = self._client(will), Tasks()
        async with client.opened():
            await race(client.until_lost(), client.read(self._arrived, self.inbox.room), self._serve(client))

    def _client(self, will: tuple[str, bytes] | None) -> Connection:
        websockets = self._address.scheme.startswith("ws")
        return Connection(
            self._address.host,
            self._address.port,
            username=self._access.username,
            password=self._access.password,
            identifier=secrets.token_hex(11),  # whoever knows an id can cut its owner off
            protocol=aiomqtt.ProtocolVersion.V311,
            clean_session=True,
            will=aiomqtt.Will(*will) if will else None,
            transport="websockets" if websockets else "tcp",
            websocket_path=(self._address.path or "/mqtt") if websockets else None,
            tls_context=self._tls,
            keepalive=KEEP_ALIVE,
            timeout=_TIMEOUT,
            socket_options=[(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)],
            logger=_library_log,
        )

    def _arrived(self, topic: str, packet: bytes) -> bool:
        if self._probe and topic == self._probe[0]:
            self._echoes.put_nowait(len(packet))
        else:
            self.inbox.put(packet)
        return not self.inbox.crowded

    async def _serve(self, client: Connection) -> None:
        if self._probe:
            await self._check_packet_size(client, *self._probe)
            self._probe = None
        subscribed: set[str] = set()
        while missing := self._topics - subscribed:
            for topic in missing:
                await self._subscribe(client, topic)
            subscribed |= missing
        if self._complained:
            log.info("reached the broker")
            self._complained = False
        self._up, self._ever_up = client, True
        self.inbox.put(Status.UP)
        await self._calls.run()

    @staticmethod
    async def _subscribe(client: Connection, topic: str) -> None:
        if any(getattr(code, "is_failure", False) for code in await client.subscribe(topic)):
            raise _Misfit(f"refused a subscription to {topic}; its access rules must allow fedmlx/#")

    async def _check_packet_size(self, client: Connection, topic: str, size: int) -> None:
        """Brokers drop an oversized packet or hang up, without a word. So echo one, between two small ones."""

        async def echo(*sizes: int) -> list[int]:
            self._echoes = asyncio.Queue()
            for length in sizes:
                client.send(topic, bytes(length))
            heard = [await self._echoes.get()]
            while heard[-1] != sizes[-1]:
                heard.append(await self._echoes.get())
            return heard

        if self._failed_probes >= _PROBE_TRIES:
            raise _Misfit(
                f"does not carry packets of {size} bytes; lower broker.chunk_size to 1,000 bytes below its packet cap, "
                "or raise the cap, which must be at least 34,000 bytes"
            )
        await self._subscribe(client, topic)
        if await within(_TIMEOUT, echo(1)) is None:
            raise _Misfit(f"does not pass on packets to {topic}; its access rules must allow fedmlx/#")
        self._failed_probes += 1  # stays counted if the broker hangs up
        if size not in await echo(size, 2):
            raise aiomqtt.MqttError("a large packet was dropped")
        await client.unsubscribe(topic)
