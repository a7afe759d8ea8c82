"""usage: fleet.py CLIENTS. A simulation in which each client's 600 rows take 1.9 MB, and 100 clients train a round."""

import asyncio
import json
import resource
import sys
import time
from pathlib import Path

import fedmlx  # isort: skip  (before MLX, which then uses the system's OpenBLAS)
import mlx.nn as nn
import numpy as np
from measures import peak_megabytes, steady


def load(path: Path) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(int(path.name))
    return rng.random((600, 784), np.float32), rng.integers(0, 10, 600)


task = fedmlx.Task(
    lambda: nn.Linear(784, 10), lambda model, x, y: nn.losses.cross_entropy(model(x), y, reduction="mean"), load=load
)
shards = {f"c{n}": str(n) for n in range(int(sys.argv[1]))}
began = time.time()
history = asyncio.run(fedmlx.simulate(task, shards, {"rounds": {"total": 5}, "client": {"batch_size": 50}})).history
ends = [row["finished"] for row in history]
peak = peak_megabytes(resource.getrusage(resource.RUSAGE_SELF))
print(json.dumps([steady(ends), peak, 0, 0, ends[0] - began]))
