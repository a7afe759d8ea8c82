"""Whole runs, with mlx-lm as the judge of what comes out."""

import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import fedmlx  # isort: skip  (before MLX, which then uses the system's OpenBLAS)
import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from huggingface_hub import snapshot_download
from mlx.utils import tree_flatten
from mlx_lm import fuse, lora
from safetensors.numpy import load_file

from fedmlx import config, lm
from fedmlx.cli.commands.init import init
from fedmlx.coordinator.storage.folder import StateFolder
from fedmlx.learning.local import trainer
from tests.client.test_batch_size import assert_as_uncapped, capped
from tests.lm import tiny
from tests.support.processes import eventually, free_port, lacking

REAL, SECOND = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
UNCOMPILED = "client.compile=false"  # compiling a whole model takes a CPU longer than these tests do
TOKENS = [[3, 5, 6, 7, 1, 4]]


def settings(rounds, rate=2e-3, **client):
    return {
        "rounds": {"total": rounds},
        "server": {"optimizer": "sgd"},
        "client": {"optimizer": "adam", "learning_rate": rate, "steps": 3, "batch_size": 4, **client},
    }


def answers(base, adapter=None):
    model, tokenizer = mlx_lm.load(str(base), adapter_path=adapter and str(adapter))
    chats = {name: [{"role": "user", "content": f"where is {name}"}] for name in tiny.FACTS}
    prompts = {name: tokenizer.apply_chat_template(chat, add_generation_prompt=True) for name, chat in chats.items()}
    return {name: mlx_lm.generate(model, tokenizer, prompt, max_tokens=3).strip() for name, prompt in prompts.items()}


def mlx_lm_command(monkeypatch, module, *words):
    monkeypatch.setattr(sys, "argv", ["mlx_lm", *map(str, words)])
    module.main()


def arrays(model):
    return {name: np.array(value) for name, value in tree_flatten(model.parameters())}


@pytest.mark.parametrize(
    ("which", "options"),
    [
        ("base", {}),
        ("four_bit", {}),
        ("base", {"freeze_a": True}),
        ("four_bit", {"fine_tune_type": "dora"}),
    ],
    ids=str,
)
async def test_mlx_lm_recalls_every_clients_facts_plain_and_fused(request, tmp_path, monkeypatch, which, options):
    base = request.getfixturevalue(which)
    task = lm.task({"model": base, **options})
    result = await fedmlx.simulate(task, tiny.shards(tmp_path), settings(25, 4e-3 if "freeze_a" in options else 2e-3))
    task.export(result.model, tmp_path)
    assert answers(base) != tiny.FACTS == answers(base, tmp_path)
    where = "--model", base, "--adapter-path", tmp_path, "--save-path", tmp_path / "fused"
    mlx_lm_command(monkeypatch, fuse, *where, *(["--dequantize"] if which == "four_bit" else []))
    assert answers(tmp_path / "fused") == tiny.FACTS


async def test_rank_scale_layers_and_keys_reach_the_adapter(base, tmp_path):
    options = {"rank": 2, "scale": 3.0, "layers": 1, "keys": ["mlp.up_proj", "lm_head"], "dtype": "stored"}
    task = lm.task({"model": base, **options})
    result = await fedmlx.simulate(task, tiny.shards(tmp_path), settings(2, 0.05))
    task.export(result.model, tmp_path)
    assert {name: value.shape for name, value in load_file(tmp_path / "adapters.safetensors").items()} == {
        "model.layers.1.mlp.up_proj.lora_a": (32, 2),
        "model.layers.1.mlp.up_proj.lora_b": (2, 64),
        "lm_head.lora_a": (32, 2),
        "lm_head.lora_b": (2, 32),
    }
    theirs, _ = mlx_lm.load(base, adapter_path=str(tmp_path))
    assert theirs.lm_head.scale == 3.0
    assert mx.array_equal(theirs(mx.array(TOKENS)), result.model(mx.array(TOKENS)))


@pytest.mark.parametrize("freeze_a", [True, False])
async def test_averaging_is_exact_only_with_a_frozen(base, tmp_path, freeze_a):
    task, shards = lm.task({"model": base, "freeze_a": freeze_a}), tiny.shards(tmp_path)

    async def product(names):
        run = settings(1, 0.01) | {"rounds": {"total": 1, "min_clients": 1}}
        layer = (await fedmlx.simulate(task, {name: shards[name] for name in names}, run)).model.whole.layers[1].mlp
        return np.array(layer.up_proj.lora_a) @ np.array(layer.up_proj.lora_b)

    assert np.allclose(await product("ab"), (await product("a") + await product("b")) / 2, atol=1e-6) == freeze_a


async def test_checkpointing_changes_no_weight_and_no_other_model(base, tmp_path, monkeypatch):
    calls, checkpoint = [], mx.checkpoint
    monkeypatch.setattr(mx, "checkpoint", lambda function: calls.append(1) or checkpoint(function))

    async def trained(saving):
        calls.clear()
        task = lm.task({"model": base, "grad_checkpoint": saving, "dtype": "float32"})
        model = (await fedmlx.simulate(task, tiny.shards(tmp_path), settings(2))).model
        assert bool(calls) == saving
        return arrays(model)

    saved, plain = await trained(True), await trained(False)
    assert all(np.allclose(saved[name], plain[name], atol=1e-4) for name in plain)


async def test_a_compiled_step_as_on_a_mac_trains_like_a_plain_one(base, tmp_path):
    task = lm.task({"model": base, "keys": ["lm_head"], "grad_checkpoint": True, "dtype": "float32"})
    losses = []
    for compiled in (True, False):
        result = await fedmlx.simulate(
            task, tiny.shards(tmp_path), settings(3, 1e-3, optimizer="sgd", compile=compiled)
        )
        losses.append([row["metrics"]["train_loss"] for row in result.history])
    assert losses[0] == pytest.approx(losses[1], rel=1e-4) and losses[0][-1] < losses[0][0]


async def test_only_adapters_travel_and_are_stored(base, tmp_path):
    task, state = lm.task({"model": base, "rank": 64}), tmp_path / "state"
    result = await fedmlx.simulate(task, tiny.shards(tmp_path), settings(2), state=state)
    adapter = 2 * 64 * (4 * (32 + 32) + 3 * (32 + 64)) * 4  # blocks, rank, each layer's two widths, bytes
    assert all(2 * adapter < row["bytes_up"] < 2 * 1.1 * adapter for row in result.history)
    assert all(row["bytes_down"] < 2 * 1.1 * adapter for row in result.history)
    stored = [name for file in state.rglob("*.safetensors") for name, value in load_file(file).items() if value.ndim]
    assert stored and all(".lora_" in name for name in stored)


def test_progress_gives_the_learnt_tokens_a_second(base, tmp_path, monkeypatch):
    task, reports = lm.task({"model": base}), []
    data, client = task.load(tiny.shards(tmp_path)["a"]), config.parse(settings(1)).client
    monkeypatch.setattr(trainer, "time", SimpleNamespace(perf_counter=iter([10, 12, 13, 19]).__next__))
    context = fedmlx.Context(
        round=1,
        name="a",
        rng=np.random.default_rng(0),
        settings={},
        progress=lambda share, **report: reports.append(report),
    )
    trainer.Trainer(task, task.model(), client).train(data, context, {}, {})
    assert [(report["step"], report["tokens_per_second"]) for report in reports] == [
        (1, 6 / 2),
        (2, 12 / 3),
        (3, 18 / 9),
    ]


async def test_a_run_starts_from_an_adapter_that_mlx_lm_trained(base, tmp_path, monkeypatch):
    tiny.jsonl(tmp_path / "data" / "train.jsonl", map(tiny.fact, tiny.FACTS))
    (tmp_path / "lora.yaml").write_text("lora_parameters: {rank: 3, scale: 7.0, dropout: 0.0, keys: [mlp.up_proj]}")
    monkeypatch.chdir(tmp_path)
    training = "--train", "--data=data", "--iters=3", "--learning-rate=0.1", "--num-layers=1", "--config=lora.yaml"
    mx.disable_compile()  # which takes a CPU many seconds
    try:
        mlx_lm_command(monkeypatch, lora, "--model", base, *training)
    finally:
        mx.enable_compile()
    init(tmp_path / "fleet", template="lora", adapter=Path("adapters"))
    monkeypatch.chdir(tmp_path / "data")
    still = "rounds.total=1", "client.learning_rate=0", "options.freeze_a=true", "options.dtype=stored", UNCOMPILED
    result = await fedmlx.simulate(
        lm.task, tiny.shards(tmp_path), config.load(tmp_path / "fleet", (*still, "rounds.start_with=2"))
    )
    ours, tokens = result.model(mx.array(TOKENS)), mx.array(TOKENS)
    assert mx.array_equal(ours, mlx_lm.load(base, adapter_path=str(tmp_path / "adapters"))[0](tokens))
    assert not mx.array_equal(ours, mlx_lm.load(base)[0](tokens))


@pytest.mark.parametrize(
    ("flags", "content", "message"),
    [
        ({"template": "digits", "model": "a/b"}, None, "add --template lora"),
        ({"model": "."}, None, "has no config.json"),
        ({"adapter": Path()}, None, "is not an adapter"),
        ({"adapter": Path()}, '{"fine_tune_type": "full"}', "only LoRA and DoRA"),
        ({"adapter": Path()}, '{"r": 8, "lora_alpha": 16}', "lacks 'num_layers'"),
    ],
)
def test_init_refuses_a_wrong_model_or_adapter_and_writes_nothing(tmp_path, monkeypatch, flags, content, message):
    monkeypatch.chdir(tmp_path)
    for name in ("adapter_config.json", "adapters.safetensors") if content else ():
        (tmp_path / name).write_text(content)
    with pytest.raises(fedmlx.FedmlxError, match=message):
        init(tmp_path / "fleet", **{"template": "lora"} | flags)
    assert not (tmp_path / "fleet").exists()


def test_processes_over_a_broker_report_progress_and_keep_the_exported_adapter(processes, tmp_path):
    base = tiny.build(tmp_path / "my model", bits=4)
    shards = tiny.shards(tmp_path)
    processes.output("init", "fleet", "--template=lora", "--model=my model")
    listen = f"--set=broker.listen=127.0.0.1:{free_port()}"
    invite = processes.output("invite", "fleet", "--uses=2", listen)
    run = "broker.heartbeat=0.1", "rounds.total=2", "rounds.start_with=2", "client.steps=60", UNCOMPILED
    (elsewhere := tmp_path / "elsewhere").mkdir()
    started = [processes.start("coordinator", "../fleet", listen, *(f"--set={s}" for s in run), cwd=elsewhere)]
    for name, path in shards.items():
        own = f"--data={path}", f"--name={name}", f"--home=home-{name}", f"--output=kept-{name}"
        started.append(processes.start("client", "--invite", invite, "--task=fedmlx.lm:task", *own, cwd=elsewhere))
    live = StateFolder(tmp_path / "fleet" / "state").status  # what `fedmlx status` prints, without its start-up time

    def progress():
        assert started[0].poll() is None, started[0].output
        clients = json.loads(live.read_text())["clients"].values() if live.exists() else ()
        return next((client["progress"] for client in clients if client["progress"]), None)

    assert eventually(progress).keys() == {"done", "step", "loss", "tokens_per_second"}
    for process in started:
        process.succeeds()
    processes.output("export", "fleet", "adapters")
    exported, kept = (load_file(f / "adapters.safetensors") for f in (tmp_path / "adapters", elsewhere / "kept-a"))
    np.testing.assert_equal(kept, exported)
    assert answers(base, elsewhere / "kept-b") == answers(base, tmp_path / "adapters") != answers(base)


def pretrained(folder):
    """The template's own model or, from a hub that lacks that, GPT-2 with a chat template."""
    files = ["*.json", "*.txt", "model*.safetensors"]
    with suppress(Exception):
        snapshot_download(REAL, allow_patterns=files)
        return REAL
    try:
        shutil.copytree(snapshot_download(SECOND, allow_patterns=files), folder, copy_function=os.symlink)
    except Exception:
        lacking(f"a download of {REAL} or {SECOND}")
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    return str(folder)


async def test_one_short_round_of_the_template_teaches_the_real_model(tmp_path, tmp_path_factory):
    real = pretrained(tmp_path_factory.mktemp("models") / "second")
    init(tmp_path, template="lora")
    short = "rounds.total=1", "client.steps=1", "evaluation.validation=0", UNCOMPILED
    short += 'simulation.shards=["data/a", "data/b"]', "rounds.start_with=2"
    assert config.load(tmp_path, short).options["model"] == REAL
    run = config.load(tmp_path, (*short, f"options.model={real}"))
    task = lm.task(run.options)
    result = await fedmlx.simulate(task, config=run)
    task.export(result.model, tmp_path)
    model, _ = mlx_lm.load(real, adapter_path=str(tmp_path))
    model.set_dtype(mx.float32)
    tokens, counted = map(mx.array, next(task.batches(task.load(tmp_path / "data/a"), 4, np.random.default_rng(0))))
    assert task.loss(model, tokens, counted) < task.loss(task.model(), tokens, counted) - 0.1


def test_a_device_that_holds_one_row_at_a_time_still_takes_the_mean_over_a_batchs_tokens(base, tmp_path):
    texts = [{"text": " ".join(list(tiny.FACTS)[:count])} for count in (1, 6, 2, 5, 3, 4)]
    task, data = lm.task({"model": base}), tiny.jsonl(tmp_path / "a.jsonl", texts)
    config = settings(1, 0.05, optimizer="sgd") | {"evaluation": {"validation": 0.2}}
    config["rounds"]["min_clients"] = 1
    assert_as_uncapped(capped(tmp_path, task, data, 1, config), task, data, config)
