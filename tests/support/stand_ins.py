"""Programs that only record how they were called, for those that a test must not really run."""

import os


class StandIns:
    def __init__(self, folder, monkeypatch):
        self.folder = folder
        folder.mkdir()
        (folder / "calls").touch()
        monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")

    def add(self, name, then=""):
        """`then` is what the shell does after recording the call."""
        (self.folder / name).write_text(f'#!/bin/sh\necho "{name} $*" >>"${{0%/*}}/calls"\n{then}\n')
        (self.folder / name).chmod(0o755)

    @property
    def calls(self):
        return (self.folder / "calls").read_text().splitlines()
