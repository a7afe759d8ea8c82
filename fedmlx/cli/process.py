"""A command as a process: its log, and how it stops."""

import asyncio
import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Coroutine
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")

_STOP_WITHIN = 5.0


class _Lines(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return f"{self.formatTime(record, '%H:%M:%S')} {level}{record.message}"


def log_to_stderr(form: str = "text", *quiet: str) -> None:
    """The `quiet` loggers show only warnings."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines())
    log = logging.getLogger("fedmlx")
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    for name in quiet:
        logging.getLogger(name).setLevel(logging.WARNING)


def run(main: Coroutine[Any, Any, T], *, daemon: bool = False) -> T:
    """Run to the end, or until SIGTERM or Ctrl-C. For a `daemon`, SIGTERM is a normal way to end."""

    def leave(number: int) -> NoReturn:
        """Without waiting for the MLX thread, which may be deep in a task's own code. All that matters is on disk."""
        sys.stdout.flush()
        for worker in multiprocessing.active_children():  # of `simulate --workers`
            worker.kill()
        os._exit(0 if daemon and number == signal.SIGTERM else 128 + number)

    async def supervised() -> T:
        task, received = asyncio.ensure_future(main), list[int]()

        def interrupt(number: int) -> None:
            if received:
                leave(number)
            received.append(number)
            logging.getLogger(__name__).info("stopping")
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
