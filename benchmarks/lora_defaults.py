"""Which settings teach the `lora` template's twelve facts soonest: A trained or frozen, and the server's optimizer.

    python benchmarks/lora_defaults.py [--rounds 12] [--only NAME ...]

docs/language-models.md has the output. Two things make a run short enough for a CPU: the chats have an empty system
message, and the frozen blocks below the adapters remember their results, which changes no number.
"""

import argparse
import asyncio
import dataclasses
import json
import tempfile
import tomllib
from pathlib import Path

import fedmlx  # isort: skip  (before MLX, which then uses the system's OpenBLAS)
import numpy as np

from fedmlx import lm, templates

FEDAVG = {"optimizer": "sgd"}
ADAM = {"optimizer": "adam", "learning_rate": 1e-3, "eps": 1e-5}
# Whether A is frozen, the clients' learning rate, and [server].
SETTINGS = {
    "adam": (False, 1e-4, ADAM),
    "fedavg": (False, 3e-4, FEDAVG),
    "frozen-adam": (True, 1e-4, ADAM),
    "frozen-fedavg": (True, 1e-3, FEDAVG),
}


def remembering(task: fedmlx.Task, adapted_layers: int, memory: dict) -> fedmlx.Task:
    def model():
        built = task.model()
        for depth, block in enumerate(built.whole.layers[:-adapted_layers]):

            class Remembering(type(block)):
                def __call__(self, x, *arguments, depth=depth, **keywords):
                    if (key := (depth, hash(np.asarray(x).tobytes()))) not in memory:
                        memory[key] = super().__call__(x, *arguments, **keywords)
                    return memory[key]

            block.__class__ = Remembering
        return built

    return dataclasses.replace(task, model=model)


def chats(file: Path) -> str:
    records = map(json.loads, file.read_text(encoding="utf-8").splitlines())
    turns = [(("system", ""), ("user", r["prompt"]), ("assistant", r["completion"])) for r in records]
    return "".join(json.dumps({"messages": [{"role": r, "content": c} for r, c in turn]}) + "\n" for turn in turns)


async def compare(folder: Path, names: list[str], rounds: int) -> None:
    templates.write("lora", folder)
    config = tomllib.loads((folder / "fedmlx.toml").read_text(encoding="utf-8"))
    shards, memory = {name: folder / f"{name}.jsonl" for name in "abc"}, {}
    for name, path in shards.items():
        path.write_text(chats(folder / "data" / name / "train.jsonl"), encoding="utf-8")
    (everything := folder / "all.jsonl").write_bytes(b"".join(path.read_bytes() for path in shards.values()))
    for name in names:
        freeze_a, rate, server = SETTINGS[name]
        task = remembering(lm.task(config["options"] | {"freeze_a": freeze_a}), config["options"]["layers"], memory)
        settings = {
            "rounds": {"total": rounds},
            "server": server,
            "client": config["client"] | {"learning_rate": rate, "compile": False},
            "evaluation": {"data": everything},
        }
        history = [row["metrics"] for row in (await fedmlx.simulate(task, shards, settings)).history]
        recalled = " ".join(f"{12 * metrics['exact_match']:2.0f}" for metrics in history)
        print(f"{name:24} loss {history[-1]['loss']:.3f}  facts recalled, round by round: {recalled}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--only", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(compare(Path(scratch), arguments.only, arguments.rounds))
