"""What becomes of each kind of tensor."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

from fedmlx import FedmlxError, Task, parameters, simulate
from tests.support import linear
from tests.support.rig import rig, virtual

ADAM = linear.ADAM["server"]
FINAL = linear.FEDAVG["after_each_round"][-1]


def flat(model):
    return dict(tree_flatten(model.parameters()))


def changed(**attributes):
    """The linear model, with more to it."""

    def model():
        made = linear.model()
        for name, make in attributes.items():
            setattr(made, name, make())
        return made

    return model


async def test_batch_norm_statistics_are_the_weighted_mean_and_bypass_the_optimizer():
    task = Task(lambda: nn.Sequential(nn.BatchNorm(3, momentum=1.0), nn.Linear(3, 1)), linear.loss)
    norm = (await simulate(task, linear.SHARDS, linear.config(3, ADAM | {"learning_rate": 1}))).model.layers[0]
    inputs = [x for x, _ in linear.SHARDS.values()]
    np.testing.assert_allclose(norm.running_mean, np.vstack(inputs).mean(axis=0), atol=1e-6)
    np.testing.assert_allclose(norm.running_var, sum(len(x) * x.var(axis=0, ddof=1) for x in inputs) / 18, atol=1e-6)


async def test_an_integer_buffer_keeps_its_dtype_and_is_never_stepped():
    def loss(model, x, y):
        return linear.loss(model, x[:, model.order], y)

    model = (await simulate(Task(changed(order=lambda: mx.arange(3)), loss), linear.SHARDS, linear.config())).model
    assert model.order.dtype == mx.int32 and model.order.tolist() == [0, 1, 2]
    np.testing.assert_allclose(linear.vector(model), FINAL, atol=1e-6)


async def test_what_training_does_to_a_fixed_tensor_leaks_to_no_other_client_or_round():
    def train(model, data, context):
        model.count += 1
        return {"count": model.count}

    result = await simulate(Task(changed(count=lambda: mx.array(0)), train=train), linear.SHARDS, linear.config(2))
    assert [row["metrics"]["train_count"] for row in result.history] == pytest.approx([1, 1])


@virtual
async def test_tensors_in_another_order_are_matched_by_name(tmp_path):
    def reordered():
        model = linear.model()
        model["weight"] = model.pop("weight")
        return model

    assert list(flat(reordered())) != list(flat(linear.model()))
    async with rig(tmp_path, linear.config(rounds={"start_with": 3})) as fleet:
        for name in "abc":
            await fleet.agent(name, task=Task(reordered, linear.loss) if name == "b" else None)
        np.testing.assert_allclose(await fleet.weights(), FINAL, atol=1e-6)


@pytest.mark.parametrize("fetchable", [True, False])
@virtual
async def test_a_frozen_tensor_that_differs_is_fetched_once_or_else_named(tmp_path, monkeypatch, fetchable):
    def frozen_bias(value):
        return Task(lambda: changed(bias=lambda: mx.array([value]))().freeze(keys="bias"), linear.loss)

    monkeypatch.setattr("fedmlx.learning.server.global_model.BASE_LIMIT", 4 if fetchable else 3)
    async with rig(tmp_path, linear.config(2, rounds={"min_clients": 1}), frozen_bias(0.5)) as fleet:
        agent = await fleet.agent("c", task=frozen_bias(-7.0), output=tmp_path / "out.safetensors")
        if fetchable:
            await agent
            assert mx.load(str(tmp_path / "out.safetensors"))["bias"].item() == (await fleet.weights())[-1] == 0.5
        else:
            with pytest.raises(FedmlxError, match="too large to fetch: bias"):
                await agent


async def test_tied_weights_stay_tied_and_train_as_on_one_machine():
    def model():
        layer = nn.Linear(3, 3)
        return nn.Sequential(layer, nn.Tanh(), layer)

    x = mx.array(linear.SHARDS["c"][0])
    result = await simulate(Task(model, linear.loss), {"c": (x, x)}, linear.config(2, rounds={"min_clients": 1}))
    mx.random.seed(0)
    local = model()
    for _ in range(4):
        gradients = nn.value_and_grad(local, linear.loss)(local, x, x)[1]["layers"][2]
        local.layers[0].update({name: local.layers[0][name] - 0.05 * g for name, g in gradients.items()})
    assert result.model.layers[0] is result.model.layers[2]
    np.testing.assert_allclose(result.model(x), local(x), atol=1e-5)


async def test_a_bfloat16_model_gathers_steps_too_small_for_it_in_float32_masters(tmp_path):
    def model():
        return changed(bias=lambda: mx.ones(1))().apply(lambda value: value.astype(mx.bfloat16))

    task = Task(model, train=lambda model, data, context: setattr(model, "bias", model.bias + 0.125))
    config = linear.config(8, {"optimizer": "sgd", "learning_rate": 2**-7})  # 2⁻¹⁰ a round; bfloat16 counts in 2⁻⁷
    result = await simulate(task, linear.SHARDS, config, state=tmp_path)
    assert [parameters(tmp_path, number)["bias"].item() for number in (1, 8)] == [1, 1 + 2**-7]
    assert result.model.bias.dtype == mx.bfloat16


@pytest.mark.usefixtures("either_way")
async def test_a_list_of_thousands_of_tensors_federates():
    def train(model, data, context):
        model.many = [value + index for index, value in enumerate(model.many)]

    task = Task(changed(many=lambda: [mx.zeros(()) for _ in range(3000)]), train=train)
    result = await simulate(task, linear.SHARDS, linear.config(1, broker={"chunk_size": 1024}))
    np.testing.assert_allclose([value.item() for value in result.model.many], range(3000), rtol=1e-6)


@virtual
async def test_personal_layers_never_leave_their_client_and_are_in_its_output(tmp_path):
    async with rig(tmp_path, linear.config(3, rounds={"start_with": 3}, model={"personal": ["bias"]})) as fleet:
        for name in "abc":
            await fleet.agent(name, output=tmp_path / f"{name}.safetensors")
        final = await fleet.weights()
    weight, biases = linear.START[:3], dict.fromkeys("abc", linear.START[3])
    for _ in range(3):
        changes = {name: linear.change(np.append(weight, biases[name]), name) for name in "abc"}
        weight = weight + np.average([change[:3] for change in changes.values()], axis=0, weights=[2, 5, 11])
        biases = {name: biases[name] + changes[name][3] for name in "abc"}
    np.testing.assert_allclose(final, [*weight, 0.1], atol=1e-6)
    for name in "abc":
        np.testing.assert_allclose(
            linear.vector(mx.load(str(tmp_path / f"{name}.safetensors"))), [*weight, biases[name]], atol=1e-6
        )


@pytest.mark.usefixtures("either_way")
async def test_a_clients_state_is_kept_only_when_its_update_is_accepted():
    def train(model, data, context):
        context.state["count"] = count = context.state.get("count", mx.array(0)) + 1
        model.bias = model.bias + (mx.nan if (context.name, context.round) == ("a", 2) else 0)
        return {context.name: count}

    result = await simulate(Task(linear.model, train=train), linear.SHARDS, linear.config(3))
    assert result.history[-1]["metrics"] == {"train_a": 2, "train_b": 3, "train_c": 3}


async def test_in_buffered_mode_a_clients_state_follows_on_from_its_held_update():
    def train(model, data, context):
        context.state["count"] = count = context.state.get("count", mx.array(0)) + 1
        return {"count": count}

    config = linear.config(2, rounds={"min_clients": 1}, aggregation={"mode": "buffered", "buffer": 3})
    result = await simulate(Task(linear.model, train=train), {"a": range(1)}, config)
    assert [row["metrics"]["train_count"] for row in result.history] == pytest.approx([2, 5])


async def test_a_pattern_that_matches_nothing_is_refused():
    with pytest.raises(FedmlxError, match="pattern 'head' matches no tensor; the model has weight, bias"):
        await simulate(Task(linear.model, linear.loss, personal="head"), linear.SHARDS, linear.config())


async def test_dropout_differs_by_client_round_and_seed_and_repeats_otherwise():
    def train(model, data, context):
        assert model.training
        return {context.name: (nn.Dropout(0.5)(mx.arange(99.0))).sum() + context.rng.random()}

    async def draws(seed):
        history = (await simulate(Task(linear.model, train=train), linear.SHARDS, linear.config(2, seed=seed))).history
        return [value for row in history for value in row["metrics"].values()]

    first = await draws(0)
    assert first == await draws(0) and len({*first, *await draws(1)}) == 12


@pytest.mark.parametrize(
    ("kind", "mean", "deviation"),
    [
        ("zeros", 0, 0),
        ("ones", 1, 0),
        ("normal", 0, 0.02),
        ("xavier", 0, (2 / 500) ** 0.5),
        ("he", 0, (2 / 400) ** 0.5),
    ],
)
async def test_starting_weights_can_be_drawn(tmp_path, kind, mean, deviation):
    task = Task(lambda: nn.Linear(400, 100), train=lambda *arguments: None)
    await simulate(task, linear.SHARDS, linear.config(1, model={"init": kind}), state=tmp_path)
    start = {name: np.array(value) for name, value in parameters(tmp_path, 0).items()}
    assert (start["weight"].mean(), start["weight"].std()) == pytest.approx((mean, deviation), abs=0.002)
    assert (start["bias"] == mean).all()


@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
async def test_starting_weights_can_come_from_a_file_that_fits(tmp_path, suffix):
    linear.model().save_weights(str(path := tmp_path / f"start{suffix}"))
    config = linear.config(model={"weights": path})
    result = await simulate(Task(lambda: nn.Linear(3, 1), linear.loss), linear.SHARDS, config)
    np.testing.assert_allclose(linear.vector(result.model), FINAL, atol=1e-6)
    with pytest.raises(FedmlxError, match=r"weight is \[1, 4\] here but \[1, 3\] in"):
        await simulate(Task(lambda: nn.Linear(4, 1), linear.loss), linear.SHARDS, config)
    path.write_bytes(b"not weights")
    with pytest.raises(FedmlxError, match=r"cannot read model\.weights"):
        await simulate(linear.task, linear.SHARDS, config)


async def test_a_step_that_would_overflow_the_model_is_not_committed(tmp_path):
    def model():
        return linear.model().apply(lambda value: value.astype(mx.float16))

    with pytest.raises(FedmlxError, match="would leave NaN or infinity in weight"):
        config = linear.config(1, {"optimizer": "sgd", "learning_rate": 1e9})
        await simulate(Task(model, linear.loss), linear.SHARDS, config, state=tmp_path)
    np.testing.assert_allclose(linear.vector(parameters(tmp_path)), linear.START, atol=1e-4)
