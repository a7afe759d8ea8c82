"""The log on stderr: plain lines, lines above progress bars, or JSON."""

import json
import logging
import sys
import threading
import traceback

import msgspec

from fedmlx.cli import log
from fedmlx.errors import FedmlxError
from fedmlx.text import printable


class _Lines(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return f"{self.formatTime(record, '%H:%M:%S')} {level}{_printable(record.message)}"


class _Objects(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": record.created,
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **msgspec.json.decode(msgspec.json.encode(getattr(record, "facts", {}))),  # NaN becomes null
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)  # in ASCII, so that nothing in it can end a line or steer a terminal


def _printable(message: str) -> str:
    return "\n".join(printable(line, len(line)) for line in message.rstrip().split("\n"))


def to_stderr(log_format: str = "text", *quiet: str) -> None:
    """The `quiet` loggers show only warnings."""
    handler: logging.Handler = logging.StreamHandler()
    handler.setLevel(logging.INFO)
    if log_format == "text" and sys.stderr.isatty():
        from fedmlx.cli.progress_bars import Bars

        handler = Bars(logging.DEBUG)  # the bars also follow records that are not shown
    handler.setFormatter(_Objects() if log_format == "json" else _Lines())
    for logger in map(logging.getLogger, ("fedmlx", "py.warnings")):
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(handler.level)
    for name in quiet:
        logging.getLogger(name).setLevel(logging.WARNING)
    logging.lastResort = handler  # for libraries' warnings; the root logger is left for a task to set up
    logging.captureWarnings(True)
    sys.excepthook = lambda kind, error, trace: uncaught(error)
    threading.excepthook = lambda raised: uncaught(raised.exc_value)
    sys.unraisablehook = lambda raised: uncaught(raised.exc_value)


def uncaught(error: BaseException | None) -> None:
    """Report an error that nothing dealt with, in the log's format. A user's mistake has no traceback."""
    if error is None or isinstance(error, SystemExit):
        return
    mistake = isinstance(error, FedmlxError)
    if not any(isinstance(each.formatter, _Objects) for each in logging.getLogger("fedmlx").handlers):
        sys.stderr.write(
            f"error: {_printable(str(error))}\n" if mistake else "".join(traceback.format_exception(error))
        )
    elif mistake:
        log.error("%s", error)
    else:
        log.error("%s: %s", type(error).__name__, error, exc_info=error)
