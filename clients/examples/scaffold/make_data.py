"""Write made-up data for four clients, each with its own inputs and its own linear law, and all of it as all.npz."""

from pathlib import Path

import numpy as np

rng = np.random.default_rng(0)
x = rng.normal(size=(4, 1, 4)) + rng.normal(size=(4, 32, 4))  # [client, row, feature]
y = (x * rng.normal(1, 1, size=(4, 1, 4))).sum(axis=-1)

folder = Path(__file__).with_name("data")
folder.mkdir(exist_ok=True)
np.savez(folder / "all.npz", x=np.concatenate(x), y=np.concatenate(y))
for index, name in enumerate("abcd"):
    np.savez(folder / f"{name}.npz", x=x[index], y=y[index])
