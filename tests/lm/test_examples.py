"""From JSON Lines to a loss. Expected tokens are written out in the tiny model's words."""

import json

import fedmlx  # isort: skip  (before MLX, which then uses the system's OpenBLAS)
import mlx.core as mx
import numpy as np
import pytest

from fedmlx import lm
from tests.lm import tiny

ANN = tiny.fact("ann")
CHAT = {"messages": [{"role": "user", "content": "where is ann"}, {"role": "assistant", "content": "oslo"}]}


def words(tokens):
    return " ".join(tiny.WORDS[token] for token in tokens)


@pytest.fixture
def read(base, tmp_path):
    def task_and_data(records, **options):
        task = lm.task({"model": base, **options})
        return task, task.load(tiny.jsonl(tmp_path / "train.jsonl", records))

    return task_and_data


@pytest.mark.parametrize(
    ("record", "options", "given", "learnt"),
    [
        (ANN, {}, "user where is ann <end> assistant", "oslo <end>"),
        (CHAT, {}, "user where is ann <end> assistant", "oslo <end>"),
        (CHAT, {"mask_prompt": False}, "user", "where is ann <end> assistant oslo <end>"),
        ({"text": "ann is oslo"}, {}, "ann", "is oslo <end>"),
        ({"body": "ann is oslo"}, {"text_feature": "body"}, "ann", "is oslo <end>"),
        ({"text": "ann is oslo bob is lima"}, {"max_seq_length": 4}, "ann", "is oslo bob"),
    ],
)
def test_each_format_learns_the_right_tokens(read, record, options, given, learnt):
    _, [example] = read([record], **options)
    assert (words(example.tokens[: example.start]), words(example.tokens[example.start :])) == (given, learnt)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "ann"', "whole JSON object"),
        ('["ann"]', "whole JSON object"),
        ('{"text": "\\ud83d"}', "whole JSON object"),
        ('{"prompt": "ann"}', "it has 'prompt'; it needs"),
        ('{"prompt": "ann", "completion": null}', '"completion" is null'),
        ('{"messages": []}', "list of messages"),
        ('{"messages": [{"from": "human", "value": "ann"}]}', "message 1 is"),
        ('{"messages": [{"role": "user", "content": "ann"}]}', "end the chat on a reply"),
        ('{"messages": [{"role": "bot", "content": "ann"}]}', "no such role"),
    ],
)
def test_a_bad_line_is_named_with_its_number(base, tmp_path, line, cause):
    (path := tmp_path / "mine.jsonl").write_text(f"{json.dumps(ANN)}\n\n{line}\n")
    with pytest.raises(fedmlx.FedmlxError, match=f"mine.jsonl, line 3: .*{cause}"):
        lm.task({"model": base}).load(path)


def test_a_file_from_windows_reads_the_same(base, tmp_path):
    (path := tmp_path / "mine.jsonl").write_bytes('\ufeff{"text": "ann\u2028is"}\r\n\r\n{"text": "bob"}'.encode())
    assert [words(example.tokens) for example in lm.task({"model": base}).load(path)] == ["ann is <end>", "bob <end>"]


def test_a_chat_needs_a_model_with_a_template(tmp_path):
    task = lm.task({"model": tiny.build(tmp_path / "model", template=None)})
    with pytest.raises(fedmlx.FedmlxError, match="line 1: the model has no chat template"):
        task.load(tiny.jsonl(tmp_path / "train.jsonl", [ANN]))


def test_a_folder_without_train_jsonl_is_refused(base, tmp_path):
    with pytest.raises(fedmlx.FedmlxError, match=r"there is no .*train\.jsonl"):
        lm.task({"model": base}).load(tmp_path)


def test_examples_with_nothing_to_predict_are_named_and_skipped(read, caplog):
    masked = {"prompt": "where is " * 9, "completion": "oslo"}
    task, data = read([masked, ANN, {"text": ""}], max_seq_length=8)
    assert len(data) == 1 and "line 1, 3" in caplog.text
    assert np.isfinite(task.evaluate(task.model(), data)["loss"])
    with pytest.raises(fedmlx.FedmlxError, match="nothing to learn from"):
        read([masked], max_seq_length=8)


def test_a_client_weighs_its_examples_or_its_learnt_tokens(read):
    for weight, expected in (("examples", 2), ("tokens", 2 + 3)):
        task, data = read([ANN, {"text": "ann is oslo"}], weight=weight)
        assert task.weight(data) == expected


def test_validation_is_valid_jsonl_or_else_a_share_that_spares_small_clients(read, tmp_path):
    rng = np.random.default_rng(0)
    task, three = read([ANN] * 3)
    assert task.holdout(three, 0.2, rng) == (three, None)
    assert [len(part) for part in task.holdout(read([ANN] * 10)[1], 0.2, rng)] == [8, 2]
    tiny.jsonl(tmp_path / "valid.jsonl", [{"text": "bob"}])
    train, [valid] = task.holdout(task.load(tmp_path), 0.2, rng)
    assert len(train) == 10 and words(valid.tokens) == "bob <end>"


def test_an_epoch_has_every_example_once(read):
    task, data = read([{"text": "ann " * length} for length in range(1, 72)])
    batches = task.batches(data, 2, np.random.default_rng(0))
    assert sorted(int(row.sum()) for _, counted in batches for row in counted) == list(range(1, 72))


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_the_loss_is_the_mean_over_answers_whatever_the_padding(read, monkeypatch, as_on_a_gpu):
    task, data = read([ANN, {"prompt": "bob", "completion": "is lima rome kyiv bern"}], dtype="float32")
    model, losses = task.model(), []
    for text, answer in (("user where is ann", "oslo <end>"), ("user bob", "is lima rome kyiv bern <end>")):
        tokens = [tiny.WORDS.index(word) for word in f"{text} <end> assistant {answer}".split()]
        logits = np.array(model(mx.array([tokens])))[0]
        odds = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
        losses += [-odds[place - 1, tokens[place]] for place in range(len(tokens))[-len(answer.split()) :]]
    with monkeypatch.context() as patch:
        patch.setattr(mx, "default_device", lambda: mx.Device(mx.gpu if as_on_a_gpu else mx.cpu))
        [batch] = task.batches(data, 4, np.random.default_rng(0))
    assert batch[0].shape == (2, 33 if as_on_a_gpu else 10)
    assert float(task.loss(model, *map(mx.array, batch))) == pytest.approx(np.mean(losses), rel=1e-4)
    assert task.evaluate(model, data)["loss"] == pytest.approx(np.mean(losses), rel=1e-4)
    assert task.throughput(*batch) == {"tokens": 8}
