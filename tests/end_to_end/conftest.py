import numpy as np
import pytest

from tests.support import linear

LINEAR = f"""
import mlx.core as mx
import mlx.nn as nn
from fedmlx import Task

def model():
    linear = nn.Linear(3, 1)
    linear.weight, linear.bias = mx.array([{linear.GOLDEN["start"][:3]}]), mx.array({linear.GOLDEN["start"][3:]})
    return linear

task = Task(model=model, loss=lambda model, x, y: nn.losses.mse_loss(model(x), y))
"""


@pytest.fixture
def golden(tmp_path):
    """The folder of the golden runs, in which `processes` runs its commands."""
    (tmp_path / "data").mkdir()
    for name, (x, y) in linear.SHARDS.items():
        np.savez(tmp_path / f"data/{name}.npz", x=x, y=y)
    (tmp_path / "task.py").write_text(LINEAR)
    (tmp_path / "fedmlx.toml").write_text(
        'task = "task:task"\n[rounds]\ntotal = 5\nstart_with = 3\n[client]\nepochs = 2\nbatch_size = 64\n'
        '[simulation]\nshards = ["data/a.npz", "data/b.npz", "data/c.npz"]\n'
    )
    return tmp_path
