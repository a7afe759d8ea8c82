"""A command as a process: how it runs, and how it stops."""

import asyncio
import faulthandler
import logging
import os
import signal
import sys
import threading
from collections.abc import Coroutine, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

from fedmlx.cli import log, logs

T = TypeVar("T")

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # as in malloc.h
_STOP_WITHIN = 5.0


def _exit(status: int) -> NoReturn:
    """Without waiting for the MLX thread, which may be deep in a task's own code. All that matters is on disk."""
    import multiprocessing

    logging.shutdown()  # takes the bars down
    sys.stdout.flush()
    for worker in multiprocessing.active_children():  # of `simulate --workers`
        worker.kill()
    os._exit(status)


@contextmanager
def despite_a_hung_task() -> Iterator[None]:
    """End the process after this block even if the task never returns, which Python would wait for as it exits."""

    def hung() -> bool:
        from fedmlx.learning.runtime.thread import executor

        return not wait([executor.submit(int)], _STOP_WITHIN).done

    try:
        yield
    except (Exception, SystemExit) as error:
        if hung():
            logs.uncaught(error)
            _exit(error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1)
        raise
    if hung():
        log.warning("the task has not returned, and is left unfinished")
        _exit(0)


def _keep_freed_memory() -> None:
    """glibc would hand each round's buffers back to the kernel, which has to zero them again for the next round.

    These are the highest thresholds that it would choose by itself.
    """
    if sys.platform == "linux":
        import ctypes

        for option, size in ((_M_MMAP_THRESHOLD, 32 * 2**20), (_M_TRIM_THRESHOLD, 64 * 2**20)):
            ctypes.CDLL(None).mallopt(option, size)


def run(main: Coroutine[Any, Any, T], *, daemon: bool = False) -> T:
    """Run to the end, or until SIGTERM or Ctrl-C. For a `daemon`, SIGTERM is a normal way to end."""
    _keep_freed_memory()
    if not faulthandler.is_enabled() and sys.__stderr__:
        faulthandler.enable(sys.__stderr__)  # so that a segmentation fault or an abort says where it happened

    def leave(number: int) -> NoReturn:
        _exit(0 if daemon and number == signal.SIGTERM else 128 + number)

    async def supervised() -> T:
        task, received = asyncio.ensure_future(main), list[int]()

        def interrupt(number: int) -> None:
            if received:
                leave(number)
            received.append(number)
            log.info("stopping")
            task.cancel()
            threading.Timer(_STOP_WITHIN, leave, [number]).start()

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, interrupt, number)
        try:
            return await task
        finally:
            if received:
                leave(received[0])

    return asyncio.run(supervised())
