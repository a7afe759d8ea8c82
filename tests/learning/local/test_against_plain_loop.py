"""Under plain averaging, a federation of one client is that client's own training loop, whatever the model."""

import asyncio
import random

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map, tree_map_with_path

from fedmlx import Task, parameters, simulate

WIDTH = 3
KEYS = ["a", "0", "7", "2020", "b.c", "d/e", "f g", "é", "step", "learning_rate", "weight", "state", "[x]", "v"]
OPTIMIZERS = {
    "sgd": [{}, {"momentum": 0.9}, {"momentum": 0.5, "weight_decay": 0.1}],
    "adam": [{"bias_correction": True, "eps": 0.01}],
    "adamw": [{"bias_correction": False, "weight_decay": 0.1, "eps": 0.01}],
    "rmsprop": [{"eps": 0.01}],
    "adagrad": [{"eps": 0.01}],
}
CLASSES = {name.lower(): kind for name, kind in vars(optim).items()}


class Counting(nn.Module):
    """Its buffer moves in the forward pass, in place or not."""

    def __init__(self, in_place):
        super().__init__()
        self.seen, self.in_place = mx.zeros(()), in_place

    def __call__(self, x):
        if self.training and self.in_place:
            self.seen += 1
        elif self.training:
            self.seen = self.seen + 1
        return x * (1 + 0.01 * mx.stop_gradient(self.seen))


class Nest(nn.Module):
    def __init__(self, rng, dtype, depth, made):
        super().__init__()
        self.parts = part(rng, dtype, depth, made)
        self.second = part(rng, dtype, depth, made)
        if rng.random() < 0.3:  # single arrays, by their keys
            self.freeze(recurse=False, keys=[key for key, _ in tree_flatten(dict(self), is_leaf=self.is_module)][:1])

    def __call__(self, x):
        return through(dict(self), x)


def part(rng, dtype, depth, made):
    kind = rng.choice(["list", "dict", "module"] * depth + ["layer", "layer", "array"])
    if kind == "list":
        return [part(rng, dtype, depth - 1, made) for _ in range(rng.randrange(3))]
    if kind == "dict":
        return {key: part(rng, dtype, depth - 1, made) for key in rng.sample(KEYS, rng.randrange(3))}
    if kind == "module":
        return Nest(rng, dtype, depth - 1, made)
    if kind == "array":
        arrays = [mx.array(0.5, dtype), mx.ones(WIDTH, dtype), mx.zeros((0, 2), dtype), mx.ones((1, 1, WIDTH), dtype)]
        return rng.choice([*arrays, mx.array([2, 0, 1]), mx.array([True, False, True]), None, "note"])
    layer = rng.choice([nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False), nn.LayerNorm(WIDTH), *made])
    layer.set_dtype(dtype)
    made.append(layer.freeze() if rng.random() < 0.25 else layer)
    return rng.choice([layer] * 4 + [nn.BatchNorm(WIDTH), Counting(rng.random() < 0.5)])


def through(tree, x):
    if isinstance(tree, nn.Module):
        return mx.tanh(tree(x))
    if isinstance(tree, list | dict):
        for each in tree.values() if isinstance(tree, dict) else tree:
            x = through(each, x)
    elif isinstance(tree, mx.array):
        if not tree.size:
            return x + tree.sum()
        if tree.dtype == mx.int32:
            return x[:, tree]
        return mx.where(tree, x, -x) if tree.dtype == mx.bool_ else x * tree.reshape(-1)
    return x


def drawn_model(seed, dtype):
    rng = random.Random(seed)
    mx.random.seed(seed)
    model = Nest(rng, dtype, 2, [])
    model[rng.choice(KEYS)] = nn.Linear(WIDTH, WIDTH)
    return model


def plain_loop(model, loss, batches, make_optimizer, client, rounds):
    """As MLX's manual has it, but on a flat dict of the floating-point arrays, which are stepped in float32."""

    def weights():
        trainable = tree_flatten(model.trainable_parameters())
        return {f"/{key}": w.astype(mx.float32) for key, w in trainable if mx.issubdtype(w.dtype, mx.floating)}

    def put(flat):
        model.update(
            tree_map_with_path(lambda key, old: flat.get(f"/{key}", old).astype(old.dtype), model.parameters())
        )

    def objective(flat, x, y, share):
        put(flat)
        return share * loss(model, x, y)

    for number in range(rounds):
        if not number or not client["keep_optimizer"]:
            optimizer = make_optimizer()
        for first in [*range(0, len(batches), client["accumulate"])] * client["epochs"]:
            group = batches[first : first + client["accumulate"]]
            parts = [mx.grad(objective)(weights(), x, y, len(x) / sum(len(x) for x, _ in group)) for x, y in group]
            gradients = tree_map(lambda *each: sum(each), *parts)
            if "clip_norm" in client:
                gradients = optim.clip_grad_norm(gradients, client["clip_norm"])[0]
            put(optimizer.apply_gradients(gradients, weights()))
            mx.eval(model.state, optimizer.state)
    return model


def compare(seed, state):
    rng = random.Random(f"settings {seed}")
    dtype, classify = rng.choice([mx.float32] * 4 + [mx.bfloat16, mx.float16]), rng.random() < 0.5
    name, rounds = rng.choice(list(OPTIMIZERS)), rng.randint(1, 3)
    options = rng.choice(OPTIMIZERS[name]) | {"learning_rate": 0.02}
    client = {"epochs": rng.randint(1, 2), "accumulate": rng.randint(1, 2), "keep_optimizer": rng.random() < 0.5}
    client |= rng.choice([{}, {}, {"clip_norm": 0.3}])
    batches = [
        (mx.array(x, mx.float32), mx.array(x.argmax(1)) if classify else mx.array(x[:, ::-1] ** 2, mx.float32))
        for x in (
            np.random.default_rng([seed, k]).normal(size=(rng.randint(4, 9), WIDTH)) for k in range(rng.randint(1, 3))
        )
    ]

    def loss(model, x, y):
        return (nn.losses.cross_entropy if classify else nn.losses.mse_loss)(model(x), y, reduction="mean")

    def make_optimizer():
        return CLASSES[name](**options)

    wrap, unwrap = rng.choice(
        [
            (lambda x, y: (x, y), lambda x, y: (x, y)),
            (lambda x, y: {"y": y, "x": x}, lambda batch: (batch["x"], batch["y"])),
            (lambda x, y: ((x, {"y": y}),), lambda batch: (batch[0], batch[1]["y"])),
        ]
    )
    start = dict(tree_flatten(drawn_model(seed, dtype).parameters()))
    own_optimizer = rng.random() < 0.3
    task = Task(
        lambda: drawn_model(seed, dtype),
        lambda model, *batch: loss(model, *unwrap(*batch)),
        batches=lambda data, size, rng: (wrap(*batch) for batch in data),
        optimizer=make_optimizer if own_optimizer else None,
        averaged=[key for key in start if key.endswith("seen")],  # which may have been frozen
    )
    config = {
        "rounds": {"total": rounds, "min_clients": 1},
        "server": {"optimizer": "sgd"},
        "client": client if own_optimizer else client | options | {"optimizer": name},
    }
    result = asyncio.run(simulate(task, {"a": batches}, config, state=state)).model
    expected = plain_loop(drawn_model(seed, dtype), loss, batches, make_optimizer, client, rounds)
    trainable = dict(tree_flatten(expected.trainable_parameters()))
    stored, expected = parameters(state), dict(tree_flatten(expected.parameters()))
    assert stored.keys() == expected.keys()
    # Narrow weights are rounded at other moments: once a round, and not once a step.
    tolerance = {mx.float32: 1e-4, mx.float16: 0.02, mx.bfloat16: 0.08}[dtype]
    for key, value in tree_flatten(result.parameters()):
        assert value.dtype == expected[key].dtype and mx.array_equal(value, stored[key]), key
        if key not in trainable and mx.array_equal(expected[key], start[key]):
            assert mx.array_equal(value, start[key]), key
        ours, theirs = (np.array(each.astype(mx.float32)) for each in (value, expected[key]))
        np.testing.assert_allclose(ours, theirs, atol=tolerance, rtol=tolerance, err_msg=key)


@pytest.mark.parametrize("group", range(4))
def test_one_client_trains_any_model_as_a_plain_loop_does(tmp_path, group, thorough):
    for seed in range(group, 600 if thorough else 40, 4):
        try:
            compare(seed, tmp_path / str(seed))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
