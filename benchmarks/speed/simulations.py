"""usage: simulations.py SIDE BATCH ROUNDS. The Fashion-MNIST setting, on random numbers of the same shape.

100 clients hold 600 rows each, and 10 train in a round. The side `fedmlx` is `simulate()` with its step compiled,
`defaults` leaves `client.compile` alone, and `command` is `fedmlx simulate` with its state folder. `workers` is
that command with `--workers 2`, and `bare` is the compiled steps and nothing else.
"""

import asyncio
import ctypes
import json
import shutil
import sys
import time
from functools import partial
from typing import Any

import ours
from measures import steady

if sys.platform == "linux":  # the same OpenBLAS, on one thread, for every side
    ctypes.CDLL("libopenblas.so.0", ctypes.RTLD_GLOBAL).openblas_set_num_threads(1)

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np

RNG = np.random.default_rng(0)
SHARDS = {f"c{n}": (RNG.random((600, 784), np.float32), RNG.integers(0, 10, 600, np.int32)) for n in range(100)}


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = [nn.Linear(784, 200), nn.Linear(200, 200), nn.Linear(200, 10)]

    def loss(self, x: mx.array, y: mx.array) -> mx.array:
        first, second, last = self.layers
        return nn.losses.cross_entropy(last(nn.relu(second(nn.relu(first(x))))), y, reduction="mean")

    def metrics(self, *batch: mx.array) -> dict[str, Any]:  # which pfl asks for
        return {}


def task(options: dict[str, Any]) -> Any:
    import fedmlx

    return fedmlx.Task(Network, Network.loss)


def with_fedmlx(batch: int, rounds: int, **client: bool) -> list[float]:
    import fedmlx

    config = {"rounds": {"total": rounds, "max_clients": 10}, "client": {"batch_size": batch, **client}}
    return [row["finished"] for row in asyncio.run(fedmlx.simulate(task, SHARDS, config)).history]


def with_command(batch: int, rounds: int, flags: tuple[str, ...] = ()) -> list[float]:
    with ours.scratch() as place:
        for name, (x, y) in SHARDS.items():
            np.savez(place.folder / name, x=x, y=y)
        for script in ("simulations.py", "measures.py", "ours.py"):
            shutil.copy(ours.HERE / script, place.folder)
        (place.folder / "fedmlx.toml").write_text(
            f'task = "simulations:task"\nrounds = {{total = {rounds}, max_clients = 10}}\n'
            f"client = {{batch_size = {batch}, compile = true}}\nsimulation.shards = {[f'{n}.npz' for n in SHARDS]}"
        )
        if place.start(*ours.FEDMLX, "simulate", ".", "--state=state", *flags).wait():
            place.fail()
        return [row["finished"] for row in ours.history(place)]


def with_pfl(batch: int, rounds: int) -> list[float]:
    from pfl import hyperparam
    from pfl.aggregate import simulate, weighting
    from pfl.algorithm import base, federated_averaging
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data import federated_dataset, sampling
    from pfl.metrics import Metrics
    from pfl.model.mlx import MLXModel

    ends = []

    class Clock(TrainingProcessCallback):
        def after_central_iteration(self, *_: object, **__: object) -> tuple[bool, Metrics]:
            ends.append(time.perf_counter())
            return False, Metrics()

    sampler = sampling.get_user_sampler("random", list(SHARDS))
    users = federated_dataset.FederatedDataset.from_slices({name: list(data) for name, data in SHARDS.items()}, sampler)
    federated_averaging.FederatedAveraging().run(
        base.NNAlgorithmParams(rounds, evaluation_frequency=10**9, train_cohort_size=10, val_cohort_size=0),
        simulate.SimulatedBackend(users, None, postprocessors=[weighting.WeightByDatapoints()]),
        MLXModel(Network(), optim.SGD(0.05), optim.Adam(0.01, (0.9, 0.99), 1e-3, bias_correction=True)),
        hyperparam.NNTrainHyperParams(local_learning_rate=0.05, local_num_epochs=1, local_batch_size=batch),
        hyperparam.NNEvalHyperParams(local_batch_size=None),
        callbacks=[Clock()],
    )
    return ends


def bare(batch: int, rounds: int) -> list[float]:
    model, optimizer, ends = Network(), optim.SGD(0.05), []
    optimizer.init(model.trainable_parameters())
    state, (x, y) = [model.state, optimizer.state], (mx.array(part[:batch]) for part in SHARDS["c0"])
    step = mx.compile(lambda x, y: optimizer.update(model, nn.value_and_grad(model, model.loss)(x, y)[1]), state, state)
    for _ in range(rounds):
        for _ in range(6000 // batch):
            step(x, y)
            mx.eval(state)
        ends.append(time.perf_counter())
    return ends


if __name__ == "__main__":
    sides = {"fedmlx": partial(with_fedmlx, compile=True), "defaults": with_fedmlx, "command": with_command}
    simulator = (sides | {"workers": partial(with_command, flags=("--workers=2",)), "pfl": with_pfl, "bare": bare})[
        sys.argv[1]
    ]
    print("\n" + json.dumps([steady(simulator(int(sys.argv[2]), int(sys.argv[3])))]))
