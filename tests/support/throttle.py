"""The benchmarks' throttle, as a process in front of a loopback port."""

import json
import sys

from tests.support.processes import ROOT, eventually, free_port


class Throttle:
    def __init__(self, processes, target, *flags):
        self.port = free_port()
        self.url = f"mqtt://127.0.0.1:{self.port}"
        script = ROOT / "benchmarks/speed/throttle.py"
        self._process = processes.spawn([sys.executable, script, self.port, target, *flags])
        eventually(lambda: "\n" in self._process.output)
        assert self._process.output.startswith("{"), self._process.output

    @property
    def counts(self):
        """The bytes so far `out` to the target and `back`, and the `stalls`."""
        latest = json.loads(self._process.output.split("\n")[-2])
        return latest["out"], latest["back"], latest["stalls"]
