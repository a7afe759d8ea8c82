"""The log on a terminal: its lines, and below them bars that follow the records' `facts`."""

import logging
import math
import os
import sys
from typing import Any

from rich.console import Console
from rich.control import Control
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.segment import ControlType
from rich.table import Column

from fedmlx.text import figures

_STYLES = {logging.WARNING: "yellow", logging.ERROR: "red", logging.CRITICAL: "red"}


def _in_front() -> bool:
    """Only one process can draw on a terminal. A job that was started with & does not have it as its input."""
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


class Bars(logging.Handler):
    """One bar for the rounds and, while a client trains, one for that."""

    def __init__(self, level: int) -> None:
        super().__init__(level)
        self._console = Console(stderr=True)
        self._bars: dict[str, TaskID] = {}
        self._training: int | None = None
        self._progress = Progress(
            TextColumn("{task.description}"),
            BarColumn(24),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[detail]}", markup=False, table_column=Column(no_wrap=False)),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=math.inf,  # a round can take hours
            redirect_stdout=sys.stdout.isatty(),  # a result that is piped must stay on stdout
        )

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._follow(getattr(record, "facts", {}))
            if not (self._bars and self._console.is_interactive and _in_front()):
                self._progress.live.stop()
            elif not self._progress.live.is_started:
                self._progress.start()
                self._console.show_cursor()  # or a process that is killed or suspended would leave it hidden
            if record.levelno >= logging.INFO:
                if not self._progress.live.is_started:  # another process's bar may be on this line
                    self._console.control(Control(ControlType.CARRIAGE_RETURN, (ControlType.ERASE_IN_LINE, 2)))
                self._progress.refresh()
                self._console.out(self.format(record), style=_STYLES.get(record.levelno), highlight=False)
        except Exception:
            self.handleError(record)

    def close(self) -> None:
        self._progress.live.stop()
        super().close()

    def _follow(self, facts: dict[str, Any]) -> None:
        match facts:
            case {"event": "round" | "update", "round": int(number)}:
                self._drop("training")
                total = facts.get("total")
                label = f"round {min(number, total)}/{total}" if total else f"round {number}"
                self._show("rounds", label, number, total or None, "")
            case {"event": "pause"}:  # or its time remaining would be wrong, now and after it
                self._drop("rounds")
            case {"event": "progress", "round": int(number), "progress": dict(numbers)}:
                if number != self._training:  # the work before it was called off
                    self._drop("training")
                self._training, done = number, numbers.get("done", math.nan)
                detail = figures({name: value for name, value in numbers.items() if name != "done"})
                known = 0 <= done <= 1
                self._show("training", "training", done if known else 0, 1 if known else None, detail)

    def _show(self, name: str, label: str, done: float, total: float | None, detail: str) -> None:
        if name not in self._bars:
            self._bars[name] = self._progress.add_task(label, total=total, detail=detail)
            self._progress.update(self._bars[name], completed=done)
            self._progress.advance(self._bars[name], 0)  # the pace is measured from here, even in a resumed run
        self._progress.update(self._bars[name], description=label, completed=done, total=total, detail=detail)

    def _drop(self, name: str) -> None:
        if name in self._bars:
            self._progress.remove_task(self._bars.pop(name))
