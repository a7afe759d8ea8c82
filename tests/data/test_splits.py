import numpy as np
import pytest

from fedmlx import FedmlxError, Schema, Task, simulate
from fedmlx.data.splits import deal
from tests.support import linear

LABELS = np.arange(3000) % 10


def dealt(split, clients=20, seed=0):
    return deal(split, len(LABELS), lambda: LABELS, clients, seed)


def purity(parts):
    return np.mean([np.bincount(LABELS[part]).max() / len(part) for part in parts])


@pytest.mark.parametrize("split", ["iid", "dirichlet:0.01", "dirichlet:5", "labels:2", "unequal:3"])
def test_every_row_goes_to_one_client_every_client_gets_some_and_the_seed_decides(split):
    parts = dealt(split)
    assert sorted(np.concatenate(parts)) == list(range(3000)) and min(map(len, parts)) >= 1
    first, again, other = ([part.tolist() for part in dealt(split, seed=seed)] for seed in (0, 0, 1))
    assert first == again != other


def test_the_splits_differ_as_their_names_say():
    assert {len(part) for part in dealt("iid")} == {150} and purity(dealt("iid")) < 0.2
    assert (
        purity(dealt("dirichlet:100")) < 0.15 < purity(dealt("dirichlet:0.5")) < 0.5 < purity(dealt("dirichlet:0.05"))
    )
    assert {len(set(LABELS[part])) for part in dealt("labels:3")} == {3}
    assert np.std(np.log([len(part) for part in dealt("unequal:1", 60)])) == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("split", ["random", "dirichlet", "dirichlet:0", "labels:1.5", "labels:11", "iid:3"])
def test_a_split_that_cannot_be_made_is_refused(split):
    with pytest.raises(FedmlxError, match=r"simulation\.split"):
        dealt(split)


async def test_a_table_splits_by_a_column_that_names_the_clients(tmp_path):
    (path := tmp_path / "all.csv").write_text("site,p,q,r,y\nnorth,1,2,3,1\nSão Paulo,1,0,0,2\nnorth,0,1,0,3\n")
    schema = Schema(features=["p", "q", "r"], label="y")
    task = Task(linear.model, lambda model, x, y: linear.loss(model, x, y[:, None]), schema=schema)
    result = await simulate(task, config=linear.config(1, simulation={"data": path, "split": "column:site"}))
    assert [(c["name"], c["examples"]) for c in result.history[0]["clients"]] == [("São Paulo", 1), ("north", 2)]
