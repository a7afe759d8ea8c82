"""The last release, installed from this repository's history. The `released` fixture runs its commands."""

import functools
import re
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from tests.support.processes import ROOT, lacking, program

COMMIT = re.search(r"^RELEASE = (\w+)", (ROOT / "Makefile").read_text(), re.M)[1]
ENVIRONMENT = ROOT / ".venv-released"


@functools.cache
def released_python():
    """The words that start its interpreter. -I keeps out PYTHONPATH and the current folder."""
    if subprocess.run([program("git"), "cat-file", "-e", COMMIT], cwd=ROOT, capture_output=True).returncode:
        lacking(f"the released commit {COMMIT[:7]}, which an sdist or a shallow clone does not have")
    with FileLock(f"{ENVIRONMENT}.lock"):  # `make test` has built it already, but pytest alone has not
        command = [program("make"), f"{ENVIRONMENT.name}/installed", f"PYTHON={sys.executable}"]
        built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    return ENVIRONMENT / "bin/python", "-I"


def report_origin(task):
    """Make a task's file say which fedmlx imports it, for `ran_released`."""
    with task.open("a") as file:
        file.write('\nimport sys, fedmlx\nprint("fedmlx is", fedmlx.__file__, file=sys.stderr)\n')


def ran_released(process):
    origin = Path(re.search(r"^fedmlx is (.*)", process.output, re.M)[1])
    return origin.resolve().is_relative_to(ENVIRONMENT.resolve())
