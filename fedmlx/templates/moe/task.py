"""A mixture-of-experts transformer that predicts the next byte of a text. [options] in fedmlx.toml sets its size."""

import math
from functools import partial

import mlx.core as mx
import mlx.nn as nn

from fedmlx import FedmlxError, Schema, Task

DEFAULTS = {"experts": 4, "experts_per_token": 2, "width": 64, "heads": 2, "layers": 2, "sequence": 32, "balance": 0.01}


class Attention(nn.Module):
    """Each token attends to those before it, with rotary positions."""

    def __init__(self, options):
        super().__init__()
        width, self.heads = options["width"], options["heads"]
        self.project = nn.Linear(width, 3 * width, bias=False)
        self.rope = nn.RoPE(width // self.heads)
        self.out = nn.Linear(width, width, bias=False)

    def __call__(self, x):
        q, k, v = self.project(x).reshape(*x.shape[:2], 3 * self.heads, -1).swapaxes(1, 2).split(3, axis=1)
        y = mx.fast.scaled_dot_product_attention(
            self.rope(q), self.rope(k), v, scale=q.shape[-1] ** -0.5, mask="causal"
        )
        return self.out(y.swapaxes(1, 2).flatten(2))


def feed_forward(width):
    return nn.Sequential(nn.Linear(width, width, bias=False), nn.ReLU(), nn.Linear(width, width, bias=False))


class Mixture(nn.Module):
    """A router sends each token to its top few experts, and weights their outputs by its probabilities."""

    def __init__(self, options):
        super().__init__()
        width, count = options["width"], options["experts"]
        self.per_token = options["experts_per_token"]
        self.router = nn.Linear(width, count, bias=False)
        self.experts = [feed_forward(width) for _ in range(count)]

    def __call__(self, x):
        probabilities = mx.softmax(self.router(x), axis=-1)
        ranks = mx.argsort(mx.argsort(-mx.stop_gradient(probabilities)))
        chosen = ranks < self.per_token
        gates = probabilities * chosen
        # Every expert sees every token, and a gate of 0 drops the result. With many experts, use mx.gather_mm.
        y = sum(gates[..., i, None] * expert(x) for i, expert in enumerate(self.experts))
        shares = chosen.mean(axis=(0, 1)) / self.per_token
        # The Switch Transformer's load-balancing loss: 1 when use is even, and more as the router picks favourites.
        imbalance = len(self.experts) * (shares * probabilities.mean(axis=(0, 1))).sum()
        return y, shares, imbalance


class Block(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.attention_norm = nn.RMSNorm(options["width"])
        self.attention = Attention(options)
        self.mixture_norm = nn.RMSNorm(options["width"])
        self.mixture = Mixture(options)

    def __call__(self, x):
        x = x + self.attention(self.attention_norm(x))
        y, shares, imbalance = self.mixture(self.mixture_norm(x))
        return x + y, shares, imbalance


class Model(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.tokens = nn.Embedding(256, options["width"])
        self.blocks = [Block(options) for _ in range(options["layers"])]
        self.norm = nn.RMSNorm(options["width"])
        self.head = nn.Linear(options["width"], 256)

    def __call__(self, tokens):
        """The logits, each expert's share of use as [layers, experts], and the mean load-balancing loss."""
        x = self.tokens(tokens)
        shares, imbalances = [], []
        for block in self.blocks:
            x, share, imbalance = block(x)
            shares.append(share)
            imbalances.append(imbalance)
        return self.head(self.norm(x)), mx.stack(shares), mx.stack(imbalances).mean()


def loss(model, x, y, balance):
    logits, _, imbalance = model(x)
    return nn.losses.cross_entropy(logits, y, reduction="mean") + balance * imbalance


def evaluate(model, data):
    """Perplexity is e to the whole set's mean cross-entropy, so it cannot be averaged batch by batch."""
    x, y = data
    entropy, use = 0, 0
    for start in range(0, len(x), 64):
        logits, shares, _ = model(x[start : start + 64])
        part = len(logits) / len(x)
        entropy += part * nn.losses.cross_entropy(logits, y[start : start + 64], reduction="mean")
        use += part * shares
        mx.eval(entropy, use)
    experts = {f"expert_{layer}_{i}": share for layer, row in enumerate(use.tolist()) for i, share in enumerate(row)}
    return {"loss": entropy, "perplexity": mx.exp(entropy), **experts}


def check(options):
    for name, value in options.items():
        if name not in DEFAULTS:
            raise FedmlxError(f"options.{name} is not an option of this task. Valid: {', '.join(DEFAULTS)}")
        if name == "balance" and not (type(value) in (int, float) and 0 <= value < math.inf):
            raise FedmlxError(f"options.balance is {value!r}; it must be a number, at least 0")
        if name != "balance" and not (type(value) is int and value >= 1):
            raise FedmlxError(f"options.{name} is {value!r}; it must be a whole number, at least 1")
    if (count := options["experts_per_token"]) > options["experts"]:
        raise FedmlxError(
            f"options.experts_per_token is {count}; it must be at most options.experts, {options['experts']}"
        )
    if (width := options["width"]) % (2 * options["heads"]):
        raise FedmlxError(f"options.width is {width}; it must be an even multiple of options.heads, {options['heads']}")


def task(options):
    """Every client is sent the coordinator's [options], so all build the same model."""
    options = DEFAULTS | options
    check(options)
    return Task(
        model=partial(Model, options),
        loss=partial(loss, balance=options["balance"]),
        evaluate=evaluate,
        schema=Schema(sequence=options["sequence"]),
    )
