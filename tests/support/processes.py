"""Real processes, and the programs that they need."""

import copy
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def lacking(what):
    """Skip for want of something, except in CI, where nothing may be skipped."""
    if os.environ.get("CI"):
        pytest.fail(f"CI must provide {what}")
    pytest.skip(f"needs {what}")


def program(name):
    search = os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/opt/homebrew/sbin"])
    return shutil.which(name, path=search) or lacking(name)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(condition, seconds=90):
    """Another process can be watched only by looking again."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


class Process(subprocess.Popen):
    def __init__(self, command, log, **options):
        self.log = log
        with log.open("ab") as file:
            super().__init__(list(map(str, command)), stdin=subprocess.DEVNULL, stdout=file, stderr=file, **options)

    @property
    def output(self):
        return self.log.read_text()

    def succeeds(self, seconds=120):
        assert self.wait(seconds) == 0, self.output
        assert "Traceback" not in self.output, self.output

    def crash(self):
        self.kill()
        self.wait()


class Processes:
    """Starts `fedmlx` commands in a folder, and ends whichever are left."""

    def __init__(self, folder):
        self.folder, self.python, self._started = folder, [sys.executable], []

    def __enter__(self):
        return self

    def __exit__(self, *details):
        for process in self._started:
            process.crash()

    def under(self, *python):
        """The same, for the `fedmlx` of another interpreter. Its processes end with these."""
        other = copy.copy(self)
        other.python = list(python)
        return other

    def spawn(self, command, **options):
        log = self.folder / f"process-{len(self._started)}.log"
        self._started.append(Process(command, log, **{"cwd": self.folder} | options))
        return self._started[-1]

    def start(self, *words, **options):
        return self.spawn([*self.python, "-m", "fedmlx", *words], **options)

    def client(self, invite, name, *words):
        data = ("--data", f"data/{name}.npz", "--name", name, "--home", f"home-{name}")
        return self.start("client", *(("--invite", invite) if invite else ()), "--task", "task:task", *data, *words)

    def run(self, *words):
        command = [*self.python, "-m", "fedmlx", *map(str, words)]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True, timeout=120)

    def output(self, *words):
        done = self.run(*words)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def json(self, *words):
        return json.loads(self.output(*words, "--json"))

    def complaint(self, *words):
        """The one message with which a user's mistake ends a command."""
        done = self.run(*words)
        assert done.returncode != 0 and "Traceback" not in done.stderr, done.stderr
        return done.stderr.strip().splitlines()[-1]
