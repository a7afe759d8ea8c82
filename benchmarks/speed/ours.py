"""fedmlx as users run it: real processes, signed and sealed, with the Adam step and a durable commit."""

import getpass
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from measures import Measure, peak_megabytes, steady

HERE = Path(__file__).parent
FEDMLX = [sys.executable, "-m", "fedmlx"]


@contextmanager
def started(command: Sequence[str], folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    with (folder / "log").open("ab") as log:
        environment = os.environ | {"PYTHONPATH": str(HERE)}
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def rounds(
    clients: int, megabytes: float, count: int, compression: str = "none", embedded: bool = False, crowd: bool = False
) -> Measure:
    """With `crowd`, the agents share one process, though each still has its own keys, home and connection."""
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folder = Path(scratch)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        broker = f'listen = "127.0.0.1:{port}"' if embedded else f'url = "mqtt://127.0.0.1:{port}"'
        (folder / "fedmlx.toml").write_text(
            f'task = "idle:task"\n[options]\nmegabytes = {megabytes}\n[broker]\n{broker}\n'
            f"[rounds]\ntotal = {count}\nmin_clients = {clients}\nmax_clients = {clients}\n"
            f'[server]\ncompression = "{compression}"\n[client]\ncompression = "{compression}"\n'
        )
        if not embedded:
            settings = (
                f"user {getpass.getuser()}\nlistener {port} 127.0.0.1\nallow_anonymous true\nset_tcp_nodelay true\n"
            )
            (folder / "mosquitto.conf").write_text(settings)
            program = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin") or sys.exit("install Mosquitto")
            stack.enter_context(started([program, "-c", "mosquitto.conf"], folder))
        invite = subprocess.check_output([*FEDMLX, "invite", folder, f"--uses={clients}"], text=True).strip()
        coordinator = stack.enter_context(started([*FEDMLX, "coordinator", "."], folder))
        agent = [*FEDMLX, "client", f"--invite={invite}", "--task=idle:task", "--data=."]
        for command in (
            [[sys.executable, str(HERE / "crowd.py"), invite, str(clients)]]
            if crowd
            else [[*agent, f"--name=c{n}", f"--home=c{n}"] for n in range(clients)]
        ):
            stack.enter_context(started(command, folder))
        _, status, usage = os.wait4(coordinator.pid, 0)
        if status:
            sys.exit((folder / "log").read_text()[-3000:])
        history = json.loads(subprocess.check_output([*FEDMLX, "history", folder, "--json"]))
    if [len(row["clients"]) for row in history] != [clients] * count:
        sys.exit("not every client took part in every round")
    seconds = steady([row["finished"] for row in history])
    return Measure(seconds, peak_megabytes(usage), history[-1]["bytes_up"], history[-1]["bytes_down"])
