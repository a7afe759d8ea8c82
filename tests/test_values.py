"""Settings as programs compute them, and files that are nested beyond reason."""

import re
from collections import deque, namedtuple
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from fedmlx import Agent, Coordinator, FedmlxError, Schema, parameters, simulate
from fedmlx.config import load, parse
from fedmlx.config.parsing import assigned
from fedmlx.coordinator.reports import export
from fedmlx.coordinator.storage.folder import StateFolder
from fedmlx.coordinator.storage.store import open_store
from tests.support import linear

WRITTEN = {
    "seed": 7,
    "rounds": {"total": 20, "timeout": 30.0, "max_clients": 1000},
    "server": {"betas": [0.5, 0.75], "eps": 0.25, "schedule": [{"kind": "cosine", "warmup": 2}]},
    "client": {"optimizer": "adam", "learning_rate": 0.125, "batch_size": 16, "compile": False, "proximal": 0.5},
    "aggregation": {"mode": "buffered", "rule": "uniform"},
    "model": {"personal": ["head"]},
    "simulation": {"shards": ["a.npz", "b.npz"]},
    "options": {"widths": [8, 4], "rate": 0.5, "on": True, "file": "v.txt", "grid": [[0, 1]], "by": {1: [0, 1]}},
}
COMPUTED = {
    "seed": np.uint8(7),
    "rounds": {"total": np.linspace(10, 20, 2)[1], "timeout": np.int16(30), "max_clients": Decimal("1e3")},
    "server": {
        "betas": np.array([0.5, 0.75], np.float16),
        "eps": np.longdouble(0.25),
        "schedule": ({"kind": np.str_("cosine"), "warmup": np.array(2)},),
    },
    "client": {
        "optimizer": np.array(["adam"])[0],
        "learning_rate": mx.array(0.125, mx.bfloat16),
        "batch_size": mx.array([16])[0],
        "compile": np.False_,
        "proximal": Fraction(1, 2),
    },
    "aggregation": {np.str_("mode"): np.str_("buffered"), "rule": np.str_("uniform")},
    "model": {"personal": {"head": 0}.keys()},
    "simulation": {"shards": (Path("a.npz"), Path("b.npz"))},
    "options": {
        "widths": deque([np.int64(8), 4]),
        "rate": np.float64(0.5),
        "on": np.True_,
        "file": Path("v.txt"),
        "grid": mx.array([[0, 1]]),
        "by": {np.int32(1): range(2)},
    },
}


def test_computed_settings_give_the_configuration_that_written_ones_do():
    assert repr(parse(COMPUTED)) == repr(parse(WRITTEN))  # which tells 20 from 20.0, and both from NumPy's


def test_loaded_data_and_options_that_were_plain_already_are_left_as_they_are():
    data, size = (np.zeros((2, 3)), mx.zeros(2)), namedtuple("Size", "height width")(2, 3)
    config = parse({"evaluation": {"data": data}, "options": {"size": size, "shape": (np.int64(2), 3)}})
    assert config.evaluation.data is data and config.options["size"].width == 3 and config.options["shape"] == (2, 3)
    texts = ["see https://example.org/", "./run", ""]
    assert parse({"evaluation": {"data": texts}}).evaluation.data == texts


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        ({"rounds": {"total": np.float32(2.5)}}, "rounds.total is 2.5; it must be a whole number"),
        ({"rounds": {"total": np.True_}}, "rounds.total is true; it must be a whole number"),
        ({"rounds": {"total": np.inf}}, "rounds.total is inf"),
        ({"client": {"compile": 1.0}}, "client.compile is 1.0"),
        ({"client": {"learning_rate": np.array([0.5, 0.25])}}, "client.learning_rate is [0.5, 0.25]"),
        ({"client": {"optimizer": np.array(["sgd", "adam"])}}, "client.optimizer is ['sgd', 'adam']"),
        ({"aggregation": {"rule": np.zeros(2)}}, "aggregation.rule is [0.0, 0.0]"),
        ({"seed": 16**5000}, "seed holds a number of over 300 digits"),
        ({"options": {"id": 2**70}}, "Change 'id'"),
        ({"options": {"text": "\udc80"}}, "Change 'text'"),
        ({"options": {"activation": np.tanh}}, "Change 'activation'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_value_that_cannot_be_meant_is_refused_by_key(raw, message):
    with pytest.raises(FedmlxError, match=re.escape(message)):
        parse(raw)


async def test_a_coordinator_and_an_agent_take_numpy_arguments(tmp_path):
    def task(options):
        seen.append(options)
        return linear.task

    seen, options = [], {"widths": np.array([8, 4]), "rate": np.float32(0.5)}
    config = linear.config(np.int64(1), rounds={"min_clients": 1}, broker={"listen": "127.0.0.1:0"}, options=options)
    limits = {"noise_multiplier": np.float64(1e-9), "clip_norm": np.float32(100), "max_memory": np.int64(2**40)}
    async with Coordinator(task, config, state=tmp_path / "state") as coordinator:
        invite = await coordinator.invite(uses=np.int64(1), expires=np.float32(3600))
        async with Agent(task, linear.SHARDS["a"], invite=invite, name="a", home=tmp_path / "a", **limits) as agent:
            await agent.wait()
    assert seen == [{"widths": [8, 4], "rate": 0.5}] * 2
    weights = linear.vector(parameters(tmp_path / "state", np.int64(1)))
    np.testing.assert_allclose(weights, linear.START + linear.change(linear.START, "a"), atol=1e-5)


async def test_an_export_builds_the_task_with_options_that_json_cannot_hold(tmp_path):
    config = linear.config(1, task=f"{__name__}:bounded", options={"bound": np.inf})
    await simulate(bounded, linear.SHARDS, config, state=tmp_path)
    async with open_store(StateFolder(tmp_path)) as store:
        await export.write(store, parse(config), Path(), tmp_path / "model.npz", None, None)
    expected = linear.FEDAVG["after_each_round"][0]
    np.testing.assert_allclose(linear.vector(np.load(tmp_path / "model.npz")), expected, atol=1e-6)


def bounded(options):
    assert options["bound"] > 1e300
    return linear.task


def test_a_schema_takes_its_columns_and_classes_from_arrays(tmp_path):
    (tmp_path / "rows.csv").write_text("b,a,kind\n1,2,7\n3,4,5\n")
    x, y = Schema(features=np.array(["a", "b"]), label="kind", classes=np.unique([7, 5, 7])).read(tmp_path / "rows.csv")
    assert (x.tolist(), y.tolist()) == ([[2, 1], [4, 3]], [1, 0])


NESTINGS = {
    "lists": lambda n: "a = " + "[" * n + "]" * n,
    "tables": lambda n: "a = " + "{b = " * n + "1" + "}" * n,
    "dotted key": lambda n: "a" + ' . "b"' * n + " = 1",
    "inline dotted key": lambda n: "a = {c = 1, b" + ".b" * (n - 1) + " = 1}",
    "header": lambda n: "[options" + ".b" * n + "]",
}


@pytest.mark.parametrize("nesting", NESTINGS.values(), ids=NESTINGS)
def test_a_file_is_read_at_any_sensible_depth_and_refused_in_words_beyond(tmp_path, nesting):
    def loaded(depth):
        (tmp_path / "fedmlx.toml").write_text(f'task = "t:t"\n[options]\n{nesting(depth)}\n')
        return load(tmp_path)

    assert sum(map(repr(loaded(60).options).count, "[{")) == 61
    for depth in (150, 400, 100_000):
        with pytest.raises(FedmlxError, match="is nested too deeply"):
            loaded(depth)


def test_flags_and_dicts_are_held_to_the_same_depth(tmp_path):
    (tmp_path / "fedmlx.toml").write_text('task = "t:t"')
    endless = {}
    endless["again"] = endless
    for attempt in (
        lambda: assigned(["rounds.total=" + "[" * 5000]),
        lambda: assigned(["rounds.total=" + "[" * 300 + "]" * 300]),
        lambda: load(tmp_path, ["options" + ".a" * 5000 + "=1"]),
        lambda: parse({"options": endless}),
    ):
        with pytest.raises(FedmlxError, match=r"(rounds.total|options\.a\w*) is nested too deeply"):
            attempt()


def test_a_number_too_long_for_python_and_a_tilde_that_names_no_user_give_no_traceback(tmp_path):
    (tmp_path / "fedmlx.toml").write_text('task = "t:t"\nevaluation.data = "~no one.csv"')
    assert load(tmp_path).evaluation.data == str(tmp_path / "~no one.csv")
    (tmp_path / "fedmlx.toml").write_text("seed = " + "9" * 5000)
    with pytest.raises(FedmlxError, match="is not valid TOML"):
        load(tmp_path)
