"""One aiomqtt connection, with a short way to the socket for packets.

aiomqtt spends a task, an event and several turns of the loop on each packet, which costs more than encrypting it. So
packets go through the paho client inside it, by paho's own interface for outside event loops. Connecting, subscribing,
the keep-alive and errors remain aiomqtt's. This is the one file that reaches into either library.
"""

import asyncio
import math
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

import aiomqtt
from paho.mqtt.client import Client, MQTTMessage

_AT_ONCE = 16  # packets that are read before anything else gets a turn

T = TypeVar("T")


def _mend_partial_writes(websocket: Any) -> None:
    """paho's WebSocket returns 0 for a frame that has left only in part, upon which paho drops the packet."""
    send = websocket.send

    def send_or_wait(data: bytes) -> int:
        if not (sent := int(send(data))):
            raise BlockingIOError
        return sent

    websocket.send = send_or_wait


class HungUp(aiomqtt.MqttError):
    """The other end closed the connection without answering the login."""


class Connection(aiomqtt.Client):
    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        self._loop, self._drained = asyncio.get_running_loop(), asyncio.Event()
        self._drained.set()
        self._arrivals: list[MQTTMessage] = []
        paho = self._client
        paho.on_message, paho.on_publish = lambda client, _, message: self._arrivals.append(message), None
        paho.on_socket_register_write = self._write_from_thread
        self._alert: ssl.SSLError | None = None
        vars(paho).update(_sock_recv=self._receive_noting_alert, _sock_send=self._send_noting_alert)
        connecting = asyncio.ensure_future(self.__aenter__())  # on a thread, which cannot be stopped
        try:
            await asyncio.shield(connecting)
        except BaseException:
            connecting.add_done_callback(self._close)
            raise
        try:
            del paho._sock_recv, paho._sock_send
            paho.on_socket_register_write = self._write_soon
            if self._client.transport == "websockets":
                _mend_partial_writes(paho.socket())
            self.timeout = math.inf  # a slow link is no failure: the keep-alive finds a dead one
            yield
        finally:
            self.timeout = 1
            try:
                with suppress(aiomqtt.MqttError):
                    await self.__aexit__(None, None, None)
            finally:
                self._close(connecting)

    def _receive_noting_alert(self, size: int) -> bytes:
        """Under TLS 1.3 a client certificate is refused after the handshake, by an alert that paho discards."""
        try:
            return Client._sock_recv(self._client, size)
        except ssl.SSLError as error:
            self._alert = error
            raise

    def _send_noting_alert(self, data: bytes) -> int:
        try:
            return Client._sock_send(self._client, data)
        except (ssl.SSLError, ConnectionError):
            self._receive_noting_alert(1)
            raise

    def _on_disconnect(self, *details: Any, **named: Any) -> None:
        """aiomqtt would wait out its timeout for the answer of a broker that has hung up."""
        super()._on_disconnect(*details, **named)
        if not self._connected.done():
            error = HungUp("it hung up")
            error.__context__ = self._alert
            self._connected.set_exception(error)

    def _close(self, connecting: asyncio.Future[Any]) -> None:
        """After an error aiomqtt leaves the socket open, and the error unread, which asyncio would print."""
        self._client._sock_close()
        self._drained.set()
        for future in (connecting, self._connected, self._disconnected):
            future.add_done_callback(lambda done: done.cancelled() or done.exception())

    async def _wait_for(self, fut: Awaitable[T], timeout: float | None) -> T:
        """In place of `asyncio.wait_for`, which on Python 3.11 loses a cancellation that comes with the result."""
        seconds = self.timeout if timeout is None else timeout
        try:
            async with asyncio.timeout(None if seconds == math.inf else seconds):
                return await fut
        except TimeoutError:
            raise aiomqtt.MqttError("timed out") from None

    async def until_lost(self) -> None:
        await anext(self.messages)  # yields nothing, as packets go another way, but raises when the link breaks

    def send(self, topic: str, packet: bytes) -> None:
        self._client.publish(topic, packet)

    async def drained(self) -> None:
        await self._drained.wait()

    def _write_from_thread(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._write)

    def _write_soon(self, *_: object) -> None:
        self._drained.clear()
        self._loop.call_soon(self._write)

    def _write(self) -> None:
        self._guarded(self._client.loop_write)
        if (socket := self._client.socket()) and self._client.want_write():
            self._loop.add_writer(socket.fileno(), self._write)  # aiomqtt removes it once paho has no more to write
        else:
            self._drained.set()

    def _guarded(self, step: Callable[[], object]) -> None:
        try:
            step()
        except Exception as error:
            if not self._disconnected.done():
                self._disconnected.set_exception(error)

    async def read(self, arrived: Callable[[str, bytes], bool], room: Callable[[], Awaitable[object]]) -> None:
        """Hand on packets until cancelled. Whenever `arrived` is false, leave the rest at the broker until `room`."""
        full = asyncio.Event()

        def readable() -> None:
            for count in range(_AT_ONCE):
                self._guarded(self._client.loop_read)
                if len(self._arrivals) <= count:
                    break
            arrivals, self._arrivals = self._arrivals, []
            if not all([arrived(message.topic, bytes(message.payload)) for message in arrivals]):  # noqa: C419
                full.set()
            elif (socket := self._client.socket()) and getattr(socket, "pending", int)():
                self._loop.call_soon(readable)  # TLS has decrypted more, of which the socket no longer knows

        while socket := self._client.socket():
            self._loop.add_reader(socket.fileno(), readable)
            readable()
            await full.wait()
            if socket := self._client.socket():
                self._loop.remove_reader(socket.fileno())
            await room()
            full.clear()
        await self.until_lost()
