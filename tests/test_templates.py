"""The folders that `fedmlx init` writes, used as a user would. Each one's module is `task`, so none is imported."""

import json
import re
import runpy
import subprocess
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import fedmlx  # isort: skip  (before MLX, which then uses the system's OpenBLAS)
import mlx.core as mx
import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import load_file

TEMPLATES = Path(fedmlx.__file__).with_name("templates")
SHORTER = {
    "digits": ["rounds.total=15"],
    "cnn": ["rounds.total=4"],
    "table": ["rounds.total=10", "evaluation.validation=0"],
    "moe": ["rounds.total=4", "options.layers=1", "options.experts=3"],
}

Trained = Callable[[str], Path]


def python(folder: Path, *arguments: str) -> str:
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture(scope="module")
def trained(tmp_path_factory: pytest.TempPathFactory) -> Trained:
    """A template's folder, with a short simulation in `state` and its model in model.safetensors."""

    @cache
    def train(template: str) -> Path:
        folder = tmp_path_factory.mktemp(template)
        python(folder, "-m", "fedmlx", "init", ".", "--template", template)
        overrides = [f"--set={setting}" for setting in SHORTER[template]]
        python(folder, "-m", "fedmlx", "simulate", ".", "--state", "state", *overrides)
        python(folder, "-m", "fedmlx", "export", ".", "model.safetensors")
        return folder

    return train


def task_in(folder: Path) -> Any:
    return runpy.run_path(str(folder / "task.py"))["task"]


def exported(folder: Path, task: fedmlx.Task) -> Any:
    return task.model().load_weights(str(folder / "model.safetensors")).eval()


def last_metrics(folder: Path) -> dict[str, float]:
    metrics: dict[str, float] = json.loads(python(folder, "-m", "fedmlx", "history", ".", "--json"))[-1]["metrics"]
    return metrics


def table(folder: Path, name: str) -> np.ndarray:
    return np.loadtxt(folder / "data" / f"{name}.csv", delimiter=",", skiprows=1)


def log_odds(folder: Path, x: np.ndarray) -> np.ndarray:
    """The table template's exported model, in NumPy."""
    w = {name.removeprefix("network.layers."): value for name, value in load_file(folder / "model.safetensors").items()}
    hidden = np.maximum(0, (x - w["mean"]) / w["scale"] @ w["0.weight"].T + w["0.bias"])
    return np.ravel(hidden @ w["2.weight"].T + w["2.bias"])


def pairwise_auc(scores: np.ndarray, labels: np.ndarray) -> float:
    return float(np.mean([(p > n) + (p == n) / 2 for p in scores[labels == 1] for n in scores[labels == 0]]))


@pytest.mark.parametrize("template", ["digits", "cnn"])
def test_a_digits_model_beats_what_either_half_of_the_digits_allows_and_onnx_agrees(
    trained: Trained, template: str
) -> None:
    folder = trained(template)
    with np.load(folder / "data" / "test.npz") as data:
        x, y = data["x"], data["y"]
    logits = np.array(exported(folder, task_in(folder))(mx.array(x)))
    assert (logits.argmax(axis=1) == y).mean() > 0.75
    python(folder, "-m", "fedmlx", "export", ".", "model.onnx")
    (theirs,) = onnxruntime.InferenceSession(folder / "model.onnx").run(None, {"input": x})
    np.testing.assert_allclose(theirs, logits, atol=1e-4, rtol=0)


def test_the_table_model_learns_and_reports_the_auc_that_counting_pairs_gives(trained: Trained) -> None:
    folder = trained("table")
    rows = table(folder, "test")
    auc = pairwise_auc(log_odds(folder, rows[:, :-1]), rows[:, -1])
    assert auc > 0.85
    assert last_metrics(folder)["auc"] == pytest.approx(auc, abs=1e-4)


def test_tied_scores_count_half_towards_the_auc() -> None:
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=60)
    scores = labels + rng.integers(3, size=60)
    metrics = task_in(TEMPLATES / "table").evaluate(lambda x: x, (mx.array(scores), mx.array(labels)))
    assert metrics == {"auc": pytest.approx(pairwise_auc(scores, labels))}


def test_rows_of_one_class_have_no_auc() -> None:
    assert task_in(TEMPLATES / "table").evaluate(lambda x: x, (mx.arange(3), mx.ones(3))) == {}


def test_the_exported_table_model_standardises_by_the_rows_of_all_the_sites(trained: Trained) -> None:
    folder = trained("table")
    x = np.concatenate([table(folder, site) for site in ("campus", "city", "coast")])[:, :-1]
    weights = load_file(folder / "model.safetensors")
    np.testing.assert_allclose(weights["mean"], x.mean(axis=0), rtol=1e-6)
    np.testing.assert_allclose(weights["scale"], x.std(axis=0), rtol=1e-6)


def test_a_small_spread_about_a_large_mean_is_kept_and_a_constant_column_is_not_scaled() -> None:
    task = task_in(TEMPLATES / "table")
    x = np.tile([[99_999, 0, 0.1, 7e6, -1], [100_001, 0, 0.1, 7e6, 3]], (500, 1))
    task.prepare(model := task.model(), task.statistics((mx.array(x),)))
    assert model.scale.tolist() == pytest.approx([1, 1, 1, 1, 2])


def test_predict_prints_a_probability_for_each_row_of_a_table_without_labels(trained: Trained) -> None:
    folder = trained("table")
    printed = python(folder, "predict.py", "model.safetensors", "data/new.csv")
    expected = 1 / (1 + np.exp(-log_odds(folder, table(folder, "new"))))
    np.testing.assert_allclose([float(line) for line in printed.splitlines()], expected, atol=1e-4)


def test_the_table_clients_validate_on_rows_of_their_own(trained: Trained) -> None:
    folder = trained("table")
    python(folder, "-m", "fedmlx", "simulate", ".", "--state", "validated")
    history = json.loads(python(folder, "-m", "fedmlx", "history", ".", "--state", "validated", "--json"))
    assert history[-1]["metrics"]["val_auc"] > 0.7


def test_the_moe_beats_byte_frequencies_by_the_perplexity_of_the_whole_text_with_every_expert_in_use(
    trained: Trained,
) -> None:
    folder = trained("moe")
    text = np.fromfile(folder / "data" / "test.txt", np.uint8).astype(np.int32)
    end = (len(text) - 1) // 32 * 32
    x, y = text[:end].reshape(-1, 32), text[1 : end + 1]
    model = exported(folder, task_in(folder)({"layers": 1, "experts": 3}))
    odds = np.exp(np.array(model(mx.array(x))[0], np.float64)).reshape(end, 256)
    perplexity = np.exp(-np.log(odds[np.arange(end), y] / odds.sum(axis=1)).mean())
    assert perplexity < np.exp(-np.log(np.bincount(y)[y] / end).mean()) / 2
    metrics = last_metrics(folder)
    assert metrics["perplexity"] == pytest.approx(perplexity, rel=1e-4)
    shares = [metrics[f"expert_0_{i}"] for i in range(3)]
    assert sum(shares) == pytest.approx(1)
    assert min(shares) > 0.1


def test_a_token_gets_the_outputs_of_its_likeliest_experts_only() -> None:
    mixture = task_in(TEMPLATES / "moe")({}).model().blocks[0].mixture
    x = np.random.default_rng(0).normal(size=(1, 20, 64)).astype(np.float32)
    odds = np.exp(x[0] @ np.array(mixture.router.weight).T)
    probabilities = odds / odds.sum(axis=1, keepdims=True)
    top = np.argsort(probabilities)[:, -2:]
    outputs = np.array([expert(mx.array(x[0])) for expert in mixture.experts])
    expected = [sum(probabilities[token, i] * outputs[i, token] for i in top[token]) for token in range(20)]
    use = np.bincount(top.ravel(), minlength=4) / top.size
    y, shares, imbalance = mixture(mx.array(x))
    np.testing.assert_allclose(np.array(y)[0], expected, atol=1e-5)
    assert shares.tolist() == pytest.approx(use)
    assert imbalance.item() == pytest.approx(4 * use @ probabilities.mean(axis=0), rel=1e-5)


def test_the_moe_cannot_see_the_bytes_that_it_is_to_predict() -> None:
    logits = np.array(task_in(TEMPLATES / "moe")({}).model()(mx.array([[1, 2, 3, 4], [1, 2, 3, 9]]))[0])
    np.testing.assert_allclose(logits[0, :3], logits[1, :3], atol=1e-5)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"experts_per_token": 5}, "options.experts_per_token is 5; it must be at most options.experts, 4"),
        ({"expert": 2}, "options.expert is not an option"),
        ({"experts": 0}, "options.experts is 0;"),
        ({"layers": 1.5}, "options.layers is 1.5;"),
        ({"layers": True}, "options.layers is True;"),
        ({"sequence": "long"}, "options.sequence is 'long';"),
        ({"width": 33}, "options.width is 33; it must be an even multiple of options.heads"),
        ({"balance": -1}, "options.balance is -1;"),
        ({"balance": float("nan")}, "options.balance is nan;"),
    ],
)
def test_nonsense_moe_options_are_refused_by_name(options: dict[str, Any], complaint: str) -> None:
    with pytest.raises(fedmlx.FedmlxError, match=re.escape(complaint)):
        task_in(TEMPLATES / "moe")(options)
