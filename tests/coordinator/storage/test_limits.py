"""A machine that allows few open files, and a state folder that may not be written."""

import json
import os
import resource
import shutil
import sys

import numpy as np
import pytest

from fedmlx import files
from tests.support import linear
from tests.support.processes import ROOT, program
from tests.support.rig import rig, until, virtual


def last_line(processes, monkeypatch, script, *words, before=()):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    process = processes.spawn([*before, sys.executable, "-c", script, *words])
    process.succeeds()
    return json.loads(process.output.splitlines()[-1]), process.output


def test_the_soft_limit_rises_as_far_as_a_mac_lets_it(monkeypatch):
    limits = [(256, resource.RLIM_INFINITY)]

    def set_limit(kind, wanted):
        if wanted[0] > 10240:
            raise ValueError("current limit exceeds maximum limit")
        limits.append(wanted)

    monkeypatch.setattr(resource, "getrlimit", lambda kind: limits[-1])
    monkeypatch.setattr(resource, "setrlimit", set_limit)
    assert files.raise_open_limit() == files.raise_open_limit() == 10240
    assert limits[1:] == [(10240, resource.RLIM_INFINITY)]


# The crowd fills the broker before the coordinator's own link connects, and from a process with files of its own.
FEW_FILES = """
import asyncio, json, resource, subprocess, sys
import fedmlx
from tests.support import linear

CROWD = '''
import socket
port = int(input())
crowd = [socket.create_connection(("127.0.0.1", port)) for _ in range(150)]
print(flush=True)
input()
'''

async def main():
    crowd = subprocess.Popen([sys.executable, "-c", CROWD], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    resource.setrlimit(resource.RLIMIT_NOFILE, (32, 72))
    shards = {f"c{n}": linear.SHARDS["a"] for n in range(75)}
    simulated = await fedmlx.simulate(linear.task, shards, linear.config(1, simulation={"train_seconds": 1}))
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]

    class Crowded(fedmlx.Coordinator):
        async def _broker(self, stack):
            access = await super()._broker(stack)
            print(access.url.rpartition(":")[2], file=crowd.stdin, flush=True)
            crowd.stdout.readline()
            return access

    config = linear.config(2, rounds={"min_clients": 1}, broker={"listen": "127.0.0.1:0"})
    async with Crowded(linear.task, config, state="state") as coordinator:
        async with fedmlx.Agent(linear.task, linear.SHARDS["a"], invite=await coordinator.invite(), home="a"):
            real = await coordinator.wait()
    crowd.communicate("\\n")
    print(json.dumps([soft, len(simulated.history[0]["clients"]), len(real.history)]))

asyncio.run(main())
"""


def test_more_clients_than_open_files_are_simulated_and_a_crowd_at_the_broker_is_named_and_survived(
    processes, monkeypatch
):
    found, output = last_line(processes, monkeypatch, FEW_FILES)
    assert found == [72, 75, 2]
    assert output.count("turning clients away: 72 open files") == 1 and "ulimit -n" in output


READERS = """
import asyncio, json, os, sys
from pathlib import Path
import aiohttp
from typer.testing import CliRunner
import fedmlx
from fedmlx.cli import app
from fedmlx.dashboard import access, advice, server

async def dashboard(state):
    endpoint = access.listen("127.0.0.1:0", None, "", "")
    with server.in_thread(Path(state), endpoint, advice.Commands(Path())):
        async with aiohttp.ClientSession(endpoint.url.rstrip("/")) as http:
            return [(await http.get(path)).status for path in ("/page.json", "/metrics", "/checkpoints/3")]

def read(state):
    def run(*words):
        return CliRunner().invoke(app, [words[0], ".", *words[1:], "--state", state])

    def report(name):
        return json.loads(run(name, "--json").stdout)

    return {
        "writable": os.access(f"{state}/fedmlx.db", os.W_OK) and os.access(state, os.W_OK),
        "history": len(report("history")),
        "status": [report("status")[key] for key in ("round", "running")],
        "clients": [client["updates"] for client in report("clients")["clients"]],
        "audit": report("audit")["updates"],
        "export": run("export", "out.npz").stdout,
        "bias": fedmlx.parameters(state)["bias"].item(),
        "dashboard": asyncio.run(dashboard(state)),
        "refused": [type(run(*each.split()).exception).__name__ for each in ("pause", "invite", "rollback --round=0")],
    }

print(json.dumps({state: read(state) for state in sys.argv[1:]}))
"""


def test_every_reader_sees_every_round_of_a_read_only_state_folder(tmp_path, processes, monkeypatch):
    (tmp_path / "fedmlx.toml").write_text('task = "tests.support.linear:task"\n')
    # Root passes over file modes, unless it gives that right up.
    unprivileged = [program("setpriv"), "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []
    copies = ["closed", "killed", "killed, no index #?%", "only the files", "only the folder"]

    def protect(*paths):
        for path in paths:
            path.chmod(path.stat().st_mode & ~0o222)

    def listed():
        return {path: path.stat().st_mtime_ns for copy in copies for path in (tmp_path / copy).rglob("*")}

    @virtual
    async def run():
        config = linear.config(3, rounds={"start_with": 3})
        async with rig(tmp_path) as fleet:
            async with fleet.coordinator(config, stay=True):
                for name in "abc":
                    await fleet.agent(name)
                await until(fleet.daemon.loop.finished.is_set)
                shutil.copytree(fleet.state, tmp_path / "killed")
            for copy in ("closed", "only the files", "only the folder"):
                shutil.copytree(fleet.state, tmp_path / copy)
            shutil.copytree(tmp_path / "killed", tmp_path / copies[2], ignore=shutil.ignore_patterns("*-shm"))
            assert (tmp_path / "killed/fedmlx.db").stat().st_size < (tmp_path / "killed/fedmlx.db-wal").stat().st_size
            for copy in copies:
                protect(*[tmp_path / copy] * (copy != "only the files"))
                protect(*(tmp_path / copy).rglob("*") if copy != "only the folder" else ())
            before = listed()
            async with fleet.coordinator(config, stay=True):
                protect(fleet.state, *fleet.state.rglob("*"))
                try:
                    found, _ = last_line(processes, monkeypatch, READERS, *copies, "state", before=unprivileged)
                finally:
                    for path in tmp_path.rglob("*"):
                        path.chmod(path.stat().st_mode | 0o200)
        assert {path: at for path, at in listed().items() if path.suffix != ".lock"} == {
            path: at for path, at in before.items() if path.suffix != ".lock"
        }
        for state in (*copies, "state"):
            assert found[state] == {
                "writable": False,
                "history": 3,
                "status": [3, state == "state"],
                "clients": [3, 3, 3],
                "audit": 9,
                "export": "Wrote round 3 to out.npz\n",
                "bias": pytest.approx(np.array(linear.FEDAVG["after_each_round"][2])[-1], abs=1e-6),
                "dashboard": [200] * 3,
                "refused": ["FedmlxError"] * 3,
            }, state

    run()
