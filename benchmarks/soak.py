"""Does anything grow over a long run? A coordinator and two agents, as real processes over the embedded broker."""

import argparse
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil

FEDMLX = [sys.executable, "-m", "fedmlx"]


def megabytes(folder: Path) -> float:
    while True:
        try:
            return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6
        except FileNotFoundError:  # it was pruned as we looked
            continue


def soak(folder: Path, rounds: int) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        # An agent's one-off compilation would be taken for growth.
        settings = [f"--set=broker.listen=127.0.0.1:{probe.getsockname()[1]}", "--set=client.compile=false"]
    subprocess.run([*FEDMLX, "init", folder], check=True, capture_output=True)
    invite = subprocess.check_output([*FEDMLX, "invite", folder, "--uses=2", *settings], text=True).strip()
    commands = [["coordinator", ".", "--stay", f"--set=rounds.total={rounds}", *settings]] + [
        [
            "client",
            f"--invite={invite}",
            "--task=task:task",
            f"--data=data/{n}.npz",
            f"--name={n}",
            f"--home={n}",
            "--stay",
        ]
        for n in "ab"
    ]
    processes = [psutil.Popen([*FEDMLX, *words], cwd=folder, stderr=subprocess.DEVNULL) for words in commands]
    try:
        print("round  coordinator MB  agent MB  open files  checkpoints MB  home MB  database MB")
        with closing(sqlite3.connect(folder / "state/fedmlx.db")) as db:
            for mark in (rounds // 10, rounds // 4, rounds // 2, 3 * rounds // 4, rounds):
                while (db.execute("SELECT round FROM versions ORDER BY id DESC LIMIT 1").fetchall() or [[0]])[0][
                    0
                ] < mark:
                    if any(process.poll() is not None for process in processes):
                        sys.exit("a process ended")
                    time.sleep(0.2)
                coordinator, agent = (process.memory_info().rss / 1e6 for process in processes[:2])
                files = f"{processes[0].num_fds()}, {processes[1].num_fds()}"
                checkpoints, home = megabytes(folder / "state/checkpoints"), megabytes(folder / "a")
                database = (folder / "state/fedmlx.db").stat().st_size / 1e6
                print(
                    f"{mark:<6} {coordinator:<15.1f} {agent:<9.1f} {files:11} "
                    f"{checkpoints:<15.2f} {home:<8.2f} {database:.1f}"
                )
    finally:
        for process in processes:
            process.kill()
            process.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2000)
    with tempfile.TemporaryDirectory() as scratch:
        soak(Path(scratch), parser.parse_args().rounds)
