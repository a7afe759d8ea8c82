"""A TCP relay on loopback that behaves like a slow, distant line. It loses nothing: a full line makes senders wait.

"Out" is towards the target, and "back" is from it. It prints a line of JSON once it listens, and another whenever its
counts have changed: the time, the bytes that it has taken each way, and the stalls so far.
"""

import argparse
import asyncio
import json
import math
import socket
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

QUEUE = 0.05  # seconds of data that wait at the line, so that it stays full when this process is woken late
PIECE = 0.005  # seconds of data that are relayed at once


class Line:
    """When bytes get through. A stall stops both directions."""

    def __init__(self, options: argparse.Namespace, counts: dict[str, int]) -> None:
        self.rates = {"out": options.mbit[0] * 1e6 / 8, "back": options.mbit[-1] * 1e6 / 8}
        self.delay = options.ms / 2000
        self._stall, self._counts = options.stall, counts
        self._until_stall = {"out": options.stall_out[0], "back": options.stall_back[0]}
        self._between_stalls = {"out": options.stall_out[1], "back": options.stall_back[1]}
        self._busy_until = {"out": 0.0, "back": 0.0}

    def book(self, way: str, size: int, now: float) -> float:
        """Returns the time by which these bytes will have left."""
        left = self._busy_until[way] = max(now, self._busy_until[way]) + size / self.rates[way]
        self._counts[way] += size
        self._until_stall[way] -= size
        if self._until_stall[way] <= 0:
            self._until_stall[way] += self._between_stalls[way]
            self._counts["stalls"] += 1
            self._busy_until = {each: max(busy, left + self._stall) for each, busy in self._busy_until.items()}
        return left


class End(asyncio.BufferedProtocol):
    """One of a connection's two sockets. What it reads goes `way` over the line, and is written by the `other`."""

    other: "End"
    transport: asyncio.Transport

    def __init__(self, line: Line, way: str) -> None:
        self._line, self._way, self._loop = line, way, asyncio.get_running_loop()
        self._buffer = memoryview(bytearray(max(1024, min(int(PIECE * line.rates[way]), 2**18))))
        self._under_way: deque[bytes | None] = deque()  # None closes the connection
        self._left = 0.0
        self._holds = 1  # reasons not to read. The first lasts until both sockets are there.

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        transport.pause_reading()
        # Or the kernel would take megabytes from a sender, and hide from it that the line is full.
        room = max(2**16, 4 * len(self._buffer))
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, room)

    def hold(self) -> None:
        self._holds += 1
        self.transport.pause_reading()

    def release(self) -> None:
        self._holds -= 1
        if not self._holds:
            self.transport.resume_reading()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._left = self._line.book(self._way, nbytes, now := self._loop.time())
        self._dispatch(bytes(self._buffer[:nbytes]))
        if self._left > now + QUEUE:
            self.hold()
            self._loop.call_at(self._left - QUEUE, self.release)

    def connection_lost(self, exc: Exception | None) -> None:
        self._left = max(self._left, self._loop.time())
        self._dispatch(None)

    def pause_writing(self) -> None:
        self.other.hold()

    def resume_writing(self) -> None:
        self.other.release()

    def _dispatch(self, piece: bytes | None) -> None:
        self._under_way.append(piece)  # since timers that are due together may fire in any order
        self._loop.call_at(self._left + self._line.delay, self._arrive)

    def _arrive(self) -> None:
        if (piece := self._under_way.popleft()) is None:
            self.other.transport.close()
        elif not self.other.transport.is_closing():
            self.other.transport.write(piece)


async def relay(listener: socket.socket, target: int, line: Callable[[], Line]) -> None:
    loop = asyncio.get_running_loop()
    while True:
        caller, _ = await loop.sock_accept(listener)
        near, far = End(shared := line(), "out"), End(shared, "back")
        near.other, far.other = far, near
        try:
            await loop.create_connection(lambda far=far: far, "127.0.0.1", target)
        except OSError:
            caller.close()
            continue
        caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await loop.connect_accepted_socket(lambda near=near: near, caller)
        near.release()
        far.release()


async def publish(counts: dict[str, int]) -> None:
    printed = None
    while True:
        if counts != printed:
            print(json.dumps({"time": time.time()} | (printed := dict(counts))), flush=True)
        await asyncio.sleep(0.05)


async def main(options: argparse.Namespace) -> None:
    counts = {"out": 0, "back": 0, "stalls": 0}
    new_line = partial(Line, options, counts)
    shared = new_line()
    with socket.create_server(("127.0.0.1", options.port)) as listener:
        listener.setblocking(False)
        await asyncio.gather(
            relay(listener, options.target, new_line if options.each else lambda: shared), publish(counts)
        )


def marks(text: str) -> tuple[float, float]:
    first, _, every = text.partition(":")
    return float(first), float(every or math.inf)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int, help="to listen on")
    parser.add_argument("target", type=int, help="the port to relay to")
    parser.add_argument("--mbit", type=float, nargs="+", required=True, help="both ways, or out and then back")
    parser.add_argument("--ms", type=float, default=0, help="the round trip")
    parser.add_argument("--each", action="store_true", help="give each connection a line of its own")
    parser.add_argument("--stall", type=float, default=3, help="the seconds that a stall lasts")
    for way in ("out", "back"):
        parser.add_argument(
            f"--stall-{way}",
            type=marks,
            default="inf",
            metavar="FIRST[:EVERY]",
            help=f"stall when FIRST bytes have gone {way}, and again after EVERY more",
        )
    asyncio.run(main(parser.parse_args()))
