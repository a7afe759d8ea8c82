"""Labels and indices that a loss cannot mean are named, and those that it can are left alone."""

import threading

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx.nn.losses import binary_cross_entropy, cross_entropy

from fedmlx import FedmlxError, Task, simulate
from fedmlx.learning.local import label_hooks
from tests.support import linear

X = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)
GOOD = np.array([0, 1, 2, 0, 1, 2])
ONE_HOT = np.eye(3)[GOOD]


def last(value, labels=GOOD):
    return np.array([*labels[:-1], value])


def model():
    layer = nn.Linear(3, 3, bias=False)
    layer.weight = mx.zeros((3, 3))
    return layer


def entropy(model, x, y):
    return cross_entropy(model(x), y).mean()


def by_hand(model, x, y):
    return -nn.log_softmax(model(x))[mx.arange(len(y)), y].mean()


def along_axis(model, x, y):
    return -mx.take_along_axis(nn.log_softmax(model(x)), y[:, None], axis=1).mean()


def masked(loss):
    return lambda model, x, y: (loss(model(x), y) * (y != y.min())).sum() / (y != y.min()).sum()


async def run(task, data, client=(), **tables):
    config = linear.config(1, client={"epochs": 1, "learning_rate": 1, **dict(client)}, rounds={"min_clients": 1})
    return await simulate(task, {"oslo": data}, config | tables)


def first_step(x, y):
    """From zero weights every class has a third, so the gradient is (1/3 - one-hot)ᵀx / n."""
    return (np.eye(3)[y] - 1 / 3).T @ x / len(x)


MISTAKES = {
    "too large": (entropy, last(3), r"label 3, .* 0 to 2"),
    "negative": (entropy, last(-1), "label -1,"),
    "fractional": (entropy, last(1.5), r"label 1\.5,"),
    "NaN": (entropy, last(np.nan), "label nan,"),
    "a column": (entropy, GOOD[:, None], r"labels of a shape .*\(6, 1\)"),
    "one-hot too wide": (entropy, np.eye(4)[GOOD], r"labels of a shape .*\(6, 4\)"),
    "two-hot": (entropy, last([1, 1, 0], ONE_HOT), r"label \[1\. 1\. 0\.\], .* sum to 1"),
    "nll": (lambda m, x, y: nn.losses.nll_loss(m(x), y, reduction="mean"), last(7), "label 7,"),
    "by hand": (by_hand, last(3), "label or index 3,"),
    "by hand, negative": (by_hand, last(-1), "label or index -1,"),
    "along an axis": (along_axis, last(-4), "label or index -4,"),
    "scattered": (
        lambda m, x, y: entropy(m, x, mx.put_along_axis(mx.zeros((len(y), 3)), y[:, None], mx.array(1.0), 1)),
        last(3),
        "label or index 3,",
    ),
    "shifted": (lambda m, x, y: entropy(m, x, y - 1), GOOD, "label -1,"),
    "binary": (lambda m, x, y: binary_cross_entropy(m(x)[:, 0], y), last(2, GOOD % 2), "label 2, .* 0 to 1"),
    "hinge": (lambda m, x, y: nn.losses.hinge_loss(m(x)[:, 0], y).mean(), GOOD % 2, "label 0, .* -1 and 1"),
    "regression": (lambda m, x, y: mx.square(m(x)[:, 0] - y).mean(), last(np.nan), "label nan,"),
    "huber": (lambda m, x, y: nn.losses.huber_loss(m(x)[:, :1], y).mean(), GOOD, r"labels of shape \[6\], .*\[6, 1\]"),
    "crossed": (lambda m, x, y: mx.square(m(x)[:, :1] - y).mean(), GOOD, r"labels of shape \[6\], .*\[6, 1\]"),
}


@pytest.mark.parametrize("place", ["training", "validation", "evaluation"])
@pytest.mark.parametrize("mistake", MISTAKES)
async def test_a_label_that_the_loss_cannot_mean_is_named_with_its_owner(mistake, place):
    loss, y, words = MISTAKES[mistake]
    idle = None if place == "training" else lambda *arguments: None
    task = Task(model, loss, train=idle, holdout=lambda data, *_: (data, data))
    whose, evaluation = {
        "training": ("client oslo's data", {}),
        "validation": ("client oslo's held-out data", {"validation": 0.5}),
        "evaluation": ("evaluation.data", {"data": (X, y)}),
    }[place]
    with pytest.raises(FedmlxError, match=f"{whose} has .*{words}"):
        await run(task, (X, y), evaluation=evaluation)


@pytest.mark.parametrize("mistake", ["too large", "by hand", "crossed", "one-hot too wide"])
async def test_a_compiled_step_is_checked_before_it_runs(mistake):
    loss, y, words = MISTAKES[mistake]
    with pytest.raises(FedmlxError, match=f"client oslo's data has .*{words}"):
        await run(Task(model, loss), (X, y), {"compile": True})


async def test_a_compiled_step_is_checked_at_every_batch_and_not_only_when_traced():
    task = Task(model, entropy, batches=lambda data, *_: [(X, GOOD), (X, GOOD), data])
    with pytest.raises(FedmlxError, match="label 3,"):
        await run(task, (X, last(3)), {"compile": True})


@pytest.mark.parametrize("wrap", [lambda step, state: step, lambda step, state: mx.compile(step, state, state)])
@pytest.mark.parametrize("label", [3, -1])
async def test_a_loop_of_the_tasks_own_is_checked_too(wrap, label):
    def train(model, data, context):
        sgd = optim.SGD(1.0)
        step = wrap(lambda x, y: sgd.update(model, nn.value_and_grad(model, entropy)(model, x, y)[1]), [model.state])
        step(*data)

    with pytest.raises(FedmlxError, match=f"client oslo's data has the label {label},"):
        await run(Task(model, train=train), (X, last(label)))


@pytest.mark.parametrize("index", [3, -1, -9])
async def test_an_index_outside_an_embedding_is_named(index):
    with pytest.raises(FedmlxError, match=f"client oslo's data has the label or index {index}, .* one of 3 entries"):
        await run(Task(lambda: nn.Embedding(3, 3), entropy), (last(index), GOOD))


@pytest.mark.parametrize(
    ("loss", "padding", "compiled"),
    [
        (cross_entropy, -100, False),
        (cross_entropy, -1, True),
        (lambda logits, y: -nn.log_softmax(logits)[mx.arange(len(y)), y], -1, False),
    ],
)
async def test_padding_that_the_loss_masks_out_is_no_mistake(loss, padding, compiled):
    data = X, last(padding)
    result = await run(Task(model, masked(loss)), data, {"compile": compiled}, evaluation={"data": data})
    np.testing.assert_allclose(result.model.weight, weight := first_step(X[:5], GOOD[:5]), atol=1e-6)
    logits = X[:5] @ weight.T
    expected = np.mean(np.log(np.exp(logits).sum(1)) - logits[range(5), GOOD[:5]])
    assert result.history[0]["metrics"]["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (entropy, GOOD.astype(float)),
        (entropy, ONE_HOT),
        (lambda m, x, y: entropy(m, x, y - 1), GOOD + 1),
        (lambda m, x, y: by_hand(m, x, y - 3), GOOD),
        (lambda m, x, y: entropy(m, x, y) + 0 * (y[:, None] == y).sum(), GOOD),
    ],
    ids=["whole floats", "one-hot", "from 1", "from the end", "pairs"],
)
async def test_labels_that_the_loss_can_mean_are_learnt(loss, y):
    np.testing.assert_allclose((await run(Task(model, loss), (X, y))).model.weight, first_step(X, GOOD), atol=1e-6)


async def test_labels_that_mixed_precision_would_round_are_refused():
    with pytest.raises(FedmlxError, match="cannot tell 300 classes apart"):
        await run(Task(lambda: nn.Linear(3, 300), entropy), (X, last(257.0)), {"mixed_precision": True})


async def test_a_metric_that_sets_every_row_against_every_label_is_refused():
    task = Task(model, entropy, metrics=lambda m, x, y: {"accuracy": (m(x).argmax(1, keepdims=True) == y).mean()})
    with pytest.raises(FedmlxError, match="each row meets every row's label"):
        await run(task, (X, GOOD), evaluation={"data": (X, GOOD)})


async def test_a_simulation_goes_on_without_a_client_whose_label_is_nan(caplog):
    x, y = linear.SHARDS["a"]
    result = await simulate(linear.task, linear.SHARDS | {"a": (x, y * np.nan)}, linear.config(1))
    assert [client["name"] for client in result.history[0]["clients"]] == ["b", "c"]
    assert "client a's data has the label nan," in caplog.text


async def test_mlx_is_left_as_it_was():
    def functions():
        return [mx.take, mx.take_along_axis, mx.array.__getitem__, mx.array.__sub__, nn.losses._reduce]

    before = functions()
    with pytest.raises(FedmlxError):
        await run(Task(model, entropy), (X, last(3)))
    assert functions() == before


async def test_a_call_that_was_given_up_as_hung_does_not_spoil_later_checks():
    inside, over = threading.Event(), threading.Event()

    def hung():
        with label_hooks.checking(None, "another", training=True), label_hooks.checking_shapes((X, X)):
            inside.set()
            over.wait()

    (thread := threading.Thread(target=hung)).start()
    try:
        inside.wait()
        await run(Task(model, entropy), (X, GOOD.astype(np.float32)))
        with pytest.raises(FedmlxError, match="oslo's data has the label 3, but the model has 3 outputs"):
            await run(Task(model, entropy), (X, last(3)))
    finally:
        over.set()
        thread.join()
