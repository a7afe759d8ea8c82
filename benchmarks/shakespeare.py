"""The `moe` template on Shakespeare, with a client for each speaker: federated, and each client alone.

    python benchmarks/shakespeare.py PATH_TO_TEXT

docs/how-to/templates.md has the output. The text is public-domain Shakespeare, as gathered in Andrej Karpathy's
char-rnn (data/tinyshakespeare/input.txt): speeches with blank lines between them, each under a line such as "ROMEO:".
"""

import argparse
import asyncio
import dataclasses
import math
import runpy
import tempfile
import tomllib
from collections import defaultdict
from pathlib import Path
from typing import Any

import fedmlx  # isort: skip  (before MLX, which then uses the system's OpenBLAS)
import mlx.core as mx
import numpy as np

TEMPLATE = Path(fedmlx.__file__).with_name("templates") / "moe"
HELD_OUT = 0.1
RATE_ALONE = 0.004  # without averaging to damp the noise, a lower rate does better than the template's

Rows = tuple[mx.array, ...]
Metrics = dict[str, float]


def speeches(text: str, speakers: int) -> dict[str, list[str]]:
    """The speeches of those who have most to say, without the lines that name them."""
    spoken = defaultdict(list)
    for paragraph in text.split("\n\n"):
        name, _, lines = paragraph.strip().partition("\n")
        if name.endswith(":") and lines:
            spoken[name.removesuffix(":").lower().replace(" ", "-")].append(lines + "\n")
    return dict(sorted(spoken.items(), key=lambda pair: -sum(map(len, pair[1])))[:speakers])


def rows(schema: fedmlx.Schema, texts: list[str]) -> Rows:
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "speeches.txt")).write_text("".join(texts), encoding="utf-8")
        return tuple(map(mx.array, schema.read(path)))


def split(schema: fedmlx.Schema, spoken: dict[str, list[str]]) -> tuple[dict[str, Rows], dict[str, Rows]]:
    """Each speaker's rows to train on, and those of whole speeches that are held out at random."""
    rng, train, test = np.random.default_rng(0), {}, {}
    for name, texts in spoken.items():
        shuffled, count = [texts[i] for i in rng.permutation(len(texts))], math.ceil(HELD_OUT * len(texts))
        train[name], test[name] = rows(schema, shuffled[count:]), rows(schema, shuffled[:count])
    return train, test


def by_speaker(task: fedmlx.Task, test: dict[str, Rows]) -> fedmlx.Task:
    """The task, measuring each speaker's held-out perplexity as well as that of all the held-out text."""
    total = sum(len(x) for x, _ in test.values())

    def evaluate(model: Any, _: Any) -> Metrics:
        assert task.evaluate is not None
        metrics: Metrics = defaultdict(float)
        for name, data in test.items():
            own = task.evaluate(model, data)
            metrics[name] = float(own["perplexity"])
            for key, mean in own.items():
                metrics[key] += len(data[0]) / total * float(mean)
        return metrics | {"perplexity": math.exp(metrics["loss"])}

    return dataclasses.replace(task, evaluate=evaluate)


def run(task: fedmlx.Task, shards: dict[str, Rows], config: dict[str, Any]) -> list[Metrics]:
    return [row["metrics"] for row in asyncio.run(fedmlx.simulate(task, shards, config)).history]


def compare(text: str, speakers: int, layers: int, rounds: int, steps: int, seed: int) -> None:
    template = tomllib.loads((TEMPLATE / "fedmlx.toml").read_text(encoding="utf-8"))
    options = template["options"] | {"layers": layers}
    task = runpy.run_path(str(TEMPLATE / "task.py"))["task"](options)
    spoken = speeches(text, speakers)
    if len(spoken) < speakers:
        raise SystemExit(f"the text has {len(spoken)} speakers, and --speakers is {speakers}")
    train, test = split(task.schema, spoken)
    task = by_speaker(task, test)
    together = {
        "seed": seed,
        "rounds": {"total": rounds, "min_clients": 1},
        "server": template["server"],
        "client": template["client"] | {"steps": steps},
        "evaluation": {"data": next(iter(test.values()))},  # any, since `by_speaker` has its own
    }
    # One client that keeps its moments, under FedAvg, is ordinary AdamW training.
    apart = together | {"client": together["client"] | {"learning_rate": RATE_ALONE}}

    federated = run(task, train, together)[-1]
    print(f"Held-out perplexity after {rounds * steps} steps a client")
    print(f"{'':27}{'on all speakers':24}on its own speeches")
    print(f"{'client':18}{'bytes':9}{'alone':7}{'best':7}{'federated':10}{'alone':7}{'best':7}federated")
    for name, shard in train.items():
        alone, line = run(task, {name: shard}, apart), f"{name:18}{shard[0].size:<9}"
        for key in ("perplexity", name):
            line += f"{alone[-1][key]:<7.2f}{min(row[key] for row in alone):<7.2f}{federated[key]:<10.2f}"
        print(line.rstrip(), flush=True)
    for layer in range(layers):
        shares = (federated[f"expert_{layer}_{i}"] for i in range(options["experts"]))
        print(f"Federated expert use in layer {layer}:", *(f"{share:.1%}" for share in shares))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, metavar="PATH_TO_TEXT")
    parser.add_argument("--speakers", type=int, default=8, help="how many clients")
    parser.add_argument("--layers", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--steps", type=int, default=20, help="each client's steps in a round")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    compare(**vars(arguments) | {"text": arguments.text.read_text(encoding="utf-8")})
