"""Keeping a Mac from sleeping in the middle of a round."""

import logging
import os
import platform
import subprocess

log = logging.getLogger(__name__)


class Awake:
    """Holds off idle sleep only: the display still sleeps, and so does a Mac whose lid is closed."""

    def __init__(self) -> None:
        self._able = platform.system() == "Darwin"
        self._holder: subprocess.Popen[bytes] | None = None

    def keep(self, awake: bool) -> None:
        if awake and self._able and self._holder is None:
            try:
                # With -w it ends when this process does, even by SIGKILL.
                self._holder = subprocess.Popen(["caffeinate", "-i", "-w", str(os.getpid())], stdin=subprocess.DEVNULL)
            except OSError as error:
                self._able = False
                log.warning("this Mac may sleep during a round, since caffeinate does not start: %s", error)
        elif not awake and self._holder is not None:
            self._holder.kill()
            self._holder.wait()
            self._holder = None
