"""What `client.seconds` and `client.overlap` do to learning, in simulation. docs/results.md has the output.

    python benchmarks/uneven.py sooner       virtual time to 80% on Fashion-MNIST, with devices 1 to 5 times as fast
    python benchmarks/uneven.py bias         accuracy on each device's classes, when speed and data go together
    python benchmarks/uneven.py overlap PATH_TO_TEXT   a character model's held-out loss

The text is the one that shakespeare.py takes.
"""

import argparse
import asyncio
from contextlib import suppress
from pathlib import Path
from typing import Any

import fedmlx  # isort: skip  (before MLX, which then uses the system's OpenBLAS)
import mlx.core as mx
import mlx.nn as nn
import numpy as np
from fashion_mnist import FOLDER, Bench, accuracy, mlp

SPEEDS = [1, 2, 3, 4, 5]
STEPS = 12  # an epoch of a hundredth of the images, which takes the slowest device 3 s and the mean one 1 s
UNEVEN = {"train_seconds": 3, "speeds": SPEEDS}
WAYS = {"equal steps": {}, "same work": {"seconds": 1}, "same length": {"seconds": 3}}
SERVERS = {
    "Nesterov": {"optimizer": "sgd", "learning_rate": 0.7, "momentum": 0.9, "nesterov": True},
    "Nesterov-0.8": {"optimizer": "sgd", "learning_rate": 0.7, "momentum": 0.8, "nesterov": True},
    "FedAvg": {"optimizer": "sgd"},
    "Adam": {},
}
LETTERS = 8
MODELS = {  # the hidden layer's activation, and the clients' settings
    "relu": (nn.ReLU, {"batch_size": 32, "keep_optimizer": True}),
    "tanh": (nn.Tanh, {"batch_size": 64}),
}


class Reached(Exception):
    pass


def cross_entropy(model: nn.Module, x: mx.array, y: mx.array) -> mx.array:
    return nn.losses.cross_entropy(model(x), y, reduction="mean")


def time_to_80(bench: Bench, way: str, server: str = "Adam", seed: int = 0) -> float:
    """In virtual seconds. A round of the "same work" has as many steps in all as one of equal steps."""
    rows = []

    def on_round(row: dict[str, Any]) -> None:
        rows.append(row)
        if accuracy(row) >= 80:
            raise Reached

    config = {
        "seed": seed,
        "on_round": on_round,
        "rounds": {"total": 200, "max_clients": 10},
        "server": SERVERS[server],
        "client": {"batch_size": 50, "steps": STEPS, **WAYS[way]},
        "simulation": {"clients": 100, "split": "dirichlet:0.5", **UNEVEN},
    }
    with suppress(Reached):
        bench.run(mlp, config)
    return rows[-1]["finished"] - rows[0]["started"] if accuracy(rows[-1]) >= 80 else np.inf


def sooner(bench: Bench, servers: list[str], seeds: int) -> None:
    print(f"{'server':8}{'seed':6}" + "".join(f"{way:16}" for way in WAYS))
    for server in servers or ("Adam", "FedAvg"):
        for seed in range(seeds):
            equal, *timed = (time_to_80(bench, way, server, seed) for way in WAYS)
            cells = [f"{equal:.0f} s", *(f"{seconds:.0f} s, {equal / seconds:.1f}x" for seconds in timed)]
            print(f"{server:8}{seed:<6}" + "".join(f"{cell:16}" for cell in cells), flush=True)


def bias(bench: Bench) -> None:
    """Five devices have two classes each. The model is linear, so that the right answer is one point."""
    shards = {f"c{n}": tuple(part[bench.train[1] // 2 == n] for part in bench.train) for n in range(5)}

    def evaluate(model: nn.Module, data: Any) -> dict[str, float]:
        x, y = data
        right = np.array(model(x).argmax(axis=1) == y)
        return {"accuracy": right.mean()} | {name: right[np.array(y) // 2 == n].mean() for n, name in enumerate(shards)}

    task = fedmlx.Task(lambda: nn.Linear(784, 10), cross_entropy, evaluate=evaluate)

    def undivided(updates: Any, context: Any) -> dict[str, np.ndarray]:
        """Undoes the weighting: times the mean of the steps, this is the plain mean of the whole changes."""
        shares = list(zip(np.divide(SPEEDS, sum(SPEEDS)), updates, strict=True))
        return {name: sum(share * update.delta(name) for share, update in shares) for name in context.names}

    timed = WAYS["same work"]
    ways = {"equal": ({}, "weighted"), "seconds": (timed, "weighted"), "seconds, unweighted": (timed, undivided)}
    print(f"{'rate':7}{'steps':22}{'loss':7}{'all':7}" + "".join(f"{name:7}" for name in shards))
    for rate in (0.001, 0.01):
        for way, (client, rule) in ways.items():
            config = {
                "rounds": {"total": 100},
                "aggregation": {"rule": rule},
                "server": {"optimizer": "sgd", "learning_rate": 0.01 / rate},  # so that both rates go as far
                "client": {"batch_size": 50, "steps": STEPS, "learning_rate": rate, **client},
                "evaluation": {"data": bench.test, "batch_size": 10_000},
                "simulation": UNEVEN,
            }
            last = asyncio.run(fedmlx.simulate(task, shards, config)).history[-1]["metrics"]
            cells = "".join(f"{last[name]:<7.1%}" for name in ("accuracy", *shards))
            print(f"{rate:<7}{way:22}{last['loss']:<7.3f}{cells}", flush=True)


def overlap(text: str, kind: str, servers: list[str], seeds: int) -> None:
    """Four clients each have a quarter of the first nine tenths of the text, and the rest is held out."""
    activation, settings = MODELS[kind]
    alphabet, codes = np.unique(list(text), return_inverse=True)
    windows = np.lib.stride_tricks.sliding_window_view(codes.astype(np.int32), LETTERS + 1)
    train, held_out = np.split(windows, [len(windows) * 9 // 10])
    shards = {f"c{n}": (part[:, :-1], part[:, -1]) for n, part in enumerate(np.array_split(train, 4))}

    def model() -> nn.Module:
        hidden = nn.Linear(LETTERS * 16, 192), activation(), nn.Linear(192, len(alphabet))
        return nn.Sequential(nn.Embedding(len(alphabet), 16), lambda x: mx.flatten(x, 1), *hidden)

    def loss(server: str, share: float, seed: int) -> float:
        client = {
            "optimizer": "adam",
            "learning_rate": 0.003,
            "steps": 50,
            "overlap": share,
            "compile": True,
        } | settings
        config = {"seed": seed, "rounds": {"total": 40}, "server": SERVERS[server], "client": client}
        trained = asyncio.run(fedmlx.simulate(fedmlx.Task(model, cross_entropy), shards, config)).model
        return float(cross_entropy(trained, mx.array(held_out[:, :-1]), mx.array(held_out[:, -1])))

    print(f"{'server':14}{'seed':6}{'none':7}half ahead")
    for seed in range(seeds):
        for server in servers or SERVERS:
            none, half = (loss(server, share, seed) for share in (0, 0.5))
            print(f"{server:14}{seed:<6}{none:<7.3f}{half:<7.3f}{half / none - 1:+.2%}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiment", choices=("sooner", "bias", "overlap"))
    parser.add_argument("text", type=Path, nargs="?", metavar="PATH_TO_TEXT")
    parser.add_argument("--model", choices=MODELS, default="relu", help="of characters")
    parser.add_argument("--server", action="append", default=[], choices=SERVERS, help="only this server step")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--data", type=Path, default=FOLDER, help="the folder of IDX files, downloaded if missing")
    arguments = parser.parse_args()
    if arguments.experiment == "sooner":
        sooner(Bench(arguments.data), arguments.server, arguments.seeds)
    elif arguments.experiment == "bias":
        bias(Bench(arguments.data))
    else:
        path = arguments.text or parser.error("overlap needs the PATH_TO_TEXT")
        overlap(path.read_text(encoding="utf-8"), arguments.model, arguments.server, arguments.seeds)
