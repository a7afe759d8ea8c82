"""The log as JSON and as bars, and how the command fits a shell."""

import json
import os
import pty
import re
import subprocess
import sys
import tomllib
from contextlib import suppress

import pytest
from typer.testing import CliRunner

from fedmlx.cli import app
from tests.support.processes import ROOT, program

START = """
import logging, os, sys, threading, warnings
from fedmlx.cli import logs, process
log = logging.getLogger("fedmlx.test")
"""
# Two rounds of ten, then a quarter of the training for the next, with a clock that gives each step a minute.
ROUNDS = f"""{START}
import fcntl, termios, rich.console
now = 0
rich.console.monotonic = lambda: now
if sys.argv[1] == "front":
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
logs.to_stderr()
for number in (4, 5):
    now += 60
    log.info("committed", extra={{"facts": {{"event": "round", "round": number, "total": 10}}}})
for done in (0, 0.25):
    now += 60
    log.debug("hidden", extra={{"facts": {{"event": "progress", "round": 6, "progress": {{"done": done, "[/b]": 2}}}}}})
log.warning("[red]careful\\x1b[2J")
print("result")
"""


def on_a_terminal(place, **environment):
    """What reaches the terminal, and what reaches a piped stdout."""
    ours, theirs = pty.openpty()
    environment = {"PYTHONPATH": str(ROOT), "TERM": "xterm", "COLUMNS": "100"} | environment
    options = {"stdin": theirs, "stderr": theirs, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-c", ROUNDS, place], env=environment, **options) as child:
        os.close(theirs)
        shown = b""
        with suppress(OSError), os.fdopen(ours, "rb", 0) as terminal:  # Linux ends a terminal with an error
            while chunk := terminal.read(4096):
                shown += chunk
        assert child.wait() == 0, shown
        return shown.decode(), child.stdout.read().decode()


def test_a_terminal_gets_bars_with_the_time_remaining_below_the_lines():
    shown, result = on_a_terminal("front")
    text = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", shown)
    assert re.search(r"round 5/10 .* 50% 0:05:00", text) and re.search(r"training .* 25% 0:03:00 \[/b\] 2", text)
    assert "warning: [red]careful [2J" in text and "hidden" not in text and result == "result\n"
    assert "\x1b[33m" in shown


def test_no_color_leaves_the_bars_without_colour():
    shown, _ = on_a_terminal("front", NO_COLOR="1")
    assert "round 5/10" in shown and not re.search(r"\x1b\[(\d+;)*[349]\d[\d;]*m", shown)


@pytest.mark.parametrize(("place", "terminal"), [("behind", "xterm"), ("front", "dumb")])
def test_a_background_job_and_a_dumb_terminal_get_lines_alone(place, terminal):
    shown, _ = on_a_terminal(place, TERM=terminal)
    assert shown.count("committed") == 2 and "%" not in shown and "hidden" not in shown


def test_everything_on_stderr_is_one_json_object_a_line():
    script = f"""{START}
logs.to_stderr("json")
log.debug("hidden")
log.info("a\\nb\\u2028\\udc80", extra={{"facts": {{"event": "round", "metrics": {{"loss": float("nan")}}}}}})
logging.getLogger("library").info("hidden")
logging.getLogger("library").warning("careful")
warnings.warn("old")
thread = threading.Thread(target=lambda: [][0])
thread.start()
thread.join()
1 / 0
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    first, library, warning, thread, last = map(json.loads, done.stderr.splitlines())
    assert (first["message"], first["event"], first["metrics"]) == ("a\nb\u2028\udc80", "round", {"loss": None})
    assert (library["logger"], library["level"], warning["level"]) == ("library", "warning", "warning")
    assert "IndexError" in thread["traceback"] and last["traceback"].endswith("ZeroDivisionError: division by zero")
    assert done.returncode == 1


def test_a_mistake_is_a_json_error_with_no_traceback(processes):
    entry = json.loads(processes.complaint("coordinator", "nowhere", "--log-format=json"))
    assert entry["level"] == "error" and "fedmlx init" in entry["message"] and "traceback" not in entry


def test_the_version_is_the_packages():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert CliRunner().invoke(app, ["--version"]).stdout == f"fedmlx {version}\n"


def test_bash_completes_commands_and_flags():
    script = """
        eval "$(fedmlx --show-completion)"
        COMP_WORDS=(fedmlx cli) COMP_CWORD=1; _fedmlx_completion fedmlx; echo "${COMPREPLY[@]}"
        COMP_WORDS=(fedmlx history . --c) COMP_CWORD=3; _fedmlx_completion fedmlx; echo "${COMPREPLY[@]}"
    """
    environment = os.environ | {"PATH": os.pathsep.join([sys.prefix + "/bin", os.environ["PATH"]])}
    done = subprocess.run([program("bash"), "-c", script], env=environment, capture_output=True, text=True)
    assert done.stdout == "client clients\n--csv\n", done.stderr
