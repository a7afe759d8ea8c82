"""Whether the coordinator is alive, from its lock and from the status that it rewrites every second."""

import time
from typing import Literal, TypeAlias

from fedmlx.coordinator.storage.folder import StateFolder

Health: TypeAlias = Literal["ok", "starting", "stuck", "stopped"]

SILENCE = 30.0  # seconds


def simulated(folder: StateFolder) -> bool:
    return (folder.path / "simulated").is_dir()


def health(folder: StateFolder) -> Health:
    if not folder.database.is_file() or not folder.in_use:
        return "stopped"
    try:
        age = time.time() - folder.status.stat().st_mtime
    except FileNotFoundError:
        return "starting"
    return "ok" if age < SILENCE or simulated(folder) else "stuck"  # a virtual second can take any time
