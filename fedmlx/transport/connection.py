"""One MQTT connection: a paho client, run on the asyncio loop through paho's interface for outside event loops.

aiomqtt does the same, but spends a task, an event and several turns of the loop on each packet, which costs more than
encrypting it.
"""

import asyncio
import secrets
import socket
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import socks
from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from fedmlx.concurrency import race, within
from fedmlx.config.addresses import dialled
from fedmlx.library_internals import mend_partial_writes
from fedmlx.protocol.invites import BrokerAccess
from fedmlx.transport.diagnosis import HungUp, LoginRefused, UnsuitableBroker
from fedmlx.transport.route import Route

KEEP_ALIVE = 30
_LOGIN_WITHIN = 10  # nothing later has a limit: a slow link is no failure, and the keep-alive finds a dead one
_AT_ONCE = 16  # packets that are read before anything else gets a turn


class _TlsSocket(ssl.SSLSocket):
    """Under TLS 1.3 a client certificate is refused after the handshake, by an alert that paho discards."""

    alert: ssl.SSLError | None = None

    def recv(self, buflen: int = 1024, flags: int = 0) -> bytes:
        try:
            return super().recv(buflen, flags)
        except ssl.SSLError as error:
            if error.errno == ssl.SSL_ERROR_SSL:
                self.alert = self.alert or error
            raise


def _client(access: BrokerAccess, route: Route, will: tuple[str, bytes] | None) -> Client:
    address = dialled(access.url)
    client = Client(
        CallbackAPIVersion.VERSION2,
        client_id=secrets.token_hex(11),  # whoever knows an id can cut its owner off
        transport="websockets" if address.scheme.startswith("ws") else "tcp",
        reconnect_on_failure=False,
    )
    client.ws_set_options(address.path or "/mqtt")
    if access.username is not None:
        client.username_pw_set(access.username, access.password)
    if will:
        client.will_set(*will)
    if address.tls:
        context = route.tls(access)
        context.sslsocket_class = _TlsSocket
        client.tls_set_context(context)
    if proxy := route.proxy:
        client.proxy_set(
            proxy_type=socks.HTTP if proxy.address.scheme == "http" else socks.SOCKS5,
            proxy_addr=proxy.address.host,
            proxy_port=proxy.address.port,
            proxy_username=proxy.username,
            proxy_password=proxy.password,
            proxy_rdns=True,  # the proxy looks up the broker's name, which a machine behind one often cannot
        )
    return client


class Connection:
    """Good for one `run`. After the login, calls reach the broker in the order in which they are made."""

    def __init__(self, access: BrokerAccess, route: Route, will: tuple[str, bytes] | None) -> None:
        self._address, self._client = dialled(access.url), _client(access, route, will)
        self._loop = asyncio.get_running_loop()
        self._socket: Any = None  # while it is open
        self._failure: Exception = ConnectionError("the connection was lost")
        self._answered, self._drained, self._closed = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._drained.set()
        self._unconfirmed: dict[int | None, str] = {}  # topics, by the id of the request to subscribe
        self._arrivals: list[MQTTMessage] = []

    def send(self, topic: str, packet: bytes) -> None:
        self._client.publish(topic, packet)
        self._write()

    async def drained(self) -> None:
        await self._drained.wait()

    def subscribe(self, topic: str) -> None:
        _, request = self._client.subscribe(topic)
        self._unconfirmed[request] = topic
        self._answered.clear()
        self._write()

    async def answered(self) -> None:
        """Wait until the broker has accepted the login, and every subscription since. A refusal ends `run`."""
        await self._answered.wait()

    def unsubscribe(self, topic: str) -> None:
        self._client.unsubscribe(topic)
        self._write()

    async def run(self, arrived: Callable[[str, bytes], bool], room: Callable[[], Awaitable[object]]) -> None:
        """Raises when the connection ends. Whenever `arrived` is false, packets are left at the broker until `room`."""
        try:
            await self._dial()
            await race(self._closed.wait(), self._read(arrived, room), self._keep_alive())
            raise self._failure
        finally:
            await self._disconnect()

    async def _dial(self) -> None:
        client, address = self._client, self._address
        client.on_socket_register_write = lambda *_: None  # or paho would write by itself, even from the thread
        dialling = self._loop.run_in_executor(None, client.connect, address.host, address.port, KEEP_ALIVE)

        def abandon(_: object) -> None:
            if not dialling.exception() and (opened := client.socket()):
                opened.close()

        try:
            await asyncio.wait([dialling])
        except asyncio.CancelledError:  # which does not stop the thread
            dialling.add_done_callback(abandon)
            raise
        dialling.result()
        self._socket = client.socket()
        if client.transport == "websockets":
            mend_partial_writes(self._socket)
        else:
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client.on_connect, client.on_subscribe = self._on_connect, self._on_subscribe
        client.on_message = lambda client, _, message: self._arrivals.append(message)
        client.on_socket_close = lambda *_: self._close()
        self._write()

    def _on_connect(self, client: Client, _: object, flags: object, code: ReasonCode, *more: object) -> None:
        if code.is_failure:
            self._close(LoginRefused(code.value, str(code)))
        else:
            self._answered.set()

    def _on_subscribe(self, client: Client, _: object, request: int, codes: list[ReasonCode], *more: object) -> None:
        topic = self._unconfirmed.pop(request, None)
        if topic and any(code.is_failure for code in codes):
            self._close(UnsuitableBroker(f"refused a subscription to {topic}; its access rules must allow fedmlx/#"))
        elif not self._unconfirmed:
            self._answered.set()

    async def _keep_alive(self) -> None:
        if not await within(_LOGIN_WITHIN, self._answered.wait()):
            raise TimeoutError("timed out")
        while True:
            await asyncio.sleep(KEEP_ALIVE / 10)
            self._guarded(self._client.loop_misc)
            self._write()

    def _write(self) -> None:
        """Send what paho has queued, at once unless the socket is known to be full."""
        if self._drained.is_set() and self._client.want_write():
            self._guarded(self._client.loop_write)
            if self._socket and self._client.want_write():
                self._drained.clear()
                self._loop.add_writer(self._socket.fileno(), self._writable)

    def _writable(self) -> None:
        self._guarded(self._client.loop_write)
        if self._socket and not self._client.want_write():
            self._loop.remove_writer(self._socket.fileno())
            self._drained.set()

    async def _read(self, arrived: Callable[[str, bytes], bool], room: Callable[[], Awaitable[object]]) -> None:
        full = asyncio.Event()

        def readable() -> None:
            for count in range(_AT_ONCE):
                self._guarded(self._client.loop_read)
                if len(self._arrivals) <= count:
                    break
            self._write()
            arrivals, self._arrivals = self._arrivals, []
            if not all([arrived(message.topic, bytes(message.payload)) for message in arrivals]):  # noqa: C419
                full.set()
            elif getattr(self._socket, "pending", int)():
                self._loop.call_soon(readable)  # TLS has decrypted more, of which the socket no longer knows

        while self._socket:
            self._loop.add_reader(self._socket.fileno(), readable)
            readable()
            await full.wait()
            if self._socket:
                self._loop.remove_reader(self._socket.fileno())
            await room()
            full.clear()

    def _guarded(self, step: Callable[[], object]) -> None:
        try:
            if self._socket:
                step()
        except Exception:  # paho raises many kinds for what a broker should not have sent
            self._close()

    async def _disconnect(self) -> None:
        """Take leave, so that the broker keeps the will to itself."""
        try:
            if self._socket:
                self._client.disconnect()
                self._write()
                await within(1, self._closed.wait())
        finally:
            self._close()

    def _close(self, failure: Exception | None = None) -> None:
        if not (closing := self._socket):
            return
        if not failure and not self._client.is_connected():
            with suppress(OSError):
                closing.recv(1)  # if it was a write that failed, an alert is yet to be read
            failure = HungUp(getattr(closing, "alert", None))
        self._socket, self._failure = None, failure or self._failure
        self._loop.remove_reader(closing.fileno())
        self._loop.remove_writer(closing.fileno())
        closing.close()
        self._drained.set()
        self._closed.set()
