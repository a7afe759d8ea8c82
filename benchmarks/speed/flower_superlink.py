"""usage: flower_superlink.py CLIENTS MEGABYTES ROUNDS. Flower as it recommends: a SuperLink, SuperNodes, `flwr run`."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from measures import steady

APP = Path(__file__).resolve().parent / "flower_app"
HOST = "127.0.0.1"
ENVIRONMENT = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",  # Flower starts its own programs by name
    "no_proxy": HOST,
}


def free_ports(count: int) -> list[int]:
    with ExitStack() as probes:  # all open at once, so that they differ
        return [probes.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def end(group: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a group of zombies
        os.killpg(group, signal.SIGKILL)


def measure(home: Path, clients: int, megabytes: float, rounds: int) -> float:
    link, *nodes = free_ports(1 + clients)  # the SuperLink serves all three of its APIs on one port
    report, settings = home / "ends.json", home / "run.toml"
    settings.write_text(f"{clients=}\n{megabytes=}\n{rounds=}\nreport={json.dumps(str(report))}\n")
    (home / "config.toml").write_text(f'[superlink.bench]\naddress = "{HOST}:{link}"\ninsecure = true\n')
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("FLWR_")}
    servers: list[subprocess.Popen[bytes]] = []

    def start(folder: Path, *words: object) -> subprocess.Popen[bytes]:
        environment = inherited | ENVIRONMENT | {"FLWR_HOME": str(folder)}
        process = subprocess.Popen([*map(str, words)], env=environment, stdout=sys.stderr, start_new_session=True)
        started.callback(process.wait)
        started.callback(end, process.pid)
        return process

    def serve(program: str, port: int, *words: str) -> None:
        servers.append(start(home / str(port), program, "--insecure", "--host", HOST, "--port", port, *words))

    def wait(done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + 60 * clients * rounds  # a stuck client would hold FedAvg for an hour
        while not done():
            if dead := [server.args for server in servers if server.poll() is not None]:
                sys.exit(f"ended before the run did: {dead}")
            if time.monotonic() > deadline:
                sys.exit("Flower is stuck; its log is above")
            time.sleep(0.5)

    with ExitStack() as started:
        serve("flower-superlink", link)
        wait(lambda: listening(link))
        # The SuperLink's child, which runs the ServerApp, leads a group of its own.
        started.callback(end, int(subprocess.check_output(["pgrep", "-P", str(servers[0].pid)])))
        for port in nodes:
            serve("flower-supernode", port, "--superlink", f"{HOST}:{link}")
        run = start(home, "flwr", "run", APP, "bench", "--stream", "--run-config", settings)
        wait(lambda: run.poll() is not None)
    if not report.exists():  # `flwr run` exits with 0 even when the ServerApp fails
        sys.exit("the run failed; Flower's log is above")
    return steady(json.loads(report.read_text()))


if len(sys.argv) != 4 or int(sys.argv[1]) < 1 or int(sys.argv[3]) < 2:
    sys.exit(f"{__doc__} It takes at least 1 client and 2 rounds.")
for stop in (signal.SIGTERM, signal.SIGHUP):  # unwind as on Ctrl-C, which ends the processes
    signal.signal(stop, signal.default_int_handler)
with tempfile.TemporaryDirectory() as temporary:
    print(json.dumps([measure(Path(temporary), int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3]))]))
