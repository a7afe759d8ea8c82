"""Dealing one data set out to simulated clients."""

from collections.abc import Callable, Sequence

import numpy as np

from fedmlx.errors import FedmlxError

_FORMS = '"iid", "dirichlet:ALPHA", "labels:COUNT", "unequal:SIGMA" or "column:NAME"'


def deal(split: str, rows: int, labels: Callable[[], np.ndarray], clients: int, seed: int) -> list[np.ndarray]:
    """The rows of each client. Every row goes to one client, and every client gets at least one."""
    kind, _, text = split.partition(":")
    try:
        amount = float(text or "nan")
    except ValueError:
        amount = np.nan
    valid = {"iid": not text, "dirichlet": 0 < amount < np.inf, "unequal": 0 <= amount <= 10}
    if not (valid | {"labels": amount >= 1 and amount.is_integer()}).get(kind):
        raise FedmlxError(f"simulation.split is {split!r}; it must be {_FORMS}, with a number above 0")
    if clients > rows:
        raise FedmlxError(f"simulation.clients is {clients}, but the data has only {rows} rows")
    rng = np.random.default_rng(seed)
    if kind == "iid":
        parts = np.array_split(rng.permutation(rows), clients)
    elif kind == "unequal":
        parts = _cut(rng.permutation(rows), rng.lognormal(0, amount, clients))
    else:
        classes = _classes(labels(), split)
        if kind == "dirichlet":
            shares = rng.dirichlet(np.full(clients, amount), len(classes))
        else:
            shares = _few_labels(len(classes), clients, int(amount), rng)
        pieces = [_cut(rng.permutation(members), share) for members, share in zip(classes, shares, strict=True)]
        parts = [np.concatenate(own) for own in zip(*pieces, strict=True)]
    for index in (index for index, part in enumerate(parts) if not len(part)):
        largest = int(np.argmax([len(part) for part in parts]))
        parts[index], parts[largest] = parts[largest][:1], parts[largest][1:]
    return [np.sort(part) for part in parts]


def by_value(values: Sequence[str]) -> dict[str, np.ndarray]:
    """The rows that share each value of a column."""
    groups: dict[str, list[int]] = {}
    for row, value in enumerate(values):
        groups.setdefault(value, []).append(row)
    return {value: np.array(rows) for value, rows in sorted(groups.items())}


def _classes(labels: np.ndarray, split: str) -> list[np.ndarray]:
    if labels.size != len(labels) or (labels != np.round(labels)).any():
        raise FedmlxError(f'simulation.split is {split!r}, which needs one class label for each row; try "iid"')
    return [np.flatnonzero(labels == label) for label in np.unique(labels)]


def _cut(rows: np.ndarray, shares: np.ndarray) -> list[np.ndarray]:
    return np.split(rows, np.round(np.cumsum(shares)[:-1] / shares.sum() * len(rows)).astype(int))


def _few_labels(classes: int, clients: int, each: int, rng: np.random.Generator) -> np.ndarray:
    """Which clients share each class: `each` different classes a client, always from among the least used."""
    if not classes / clients <= each <= classes:
        raise FedmlxError(
            f"simulation.split gives each of {clients} clients {each} labels, which cannot cover {classes} classes; "
            f"use from {-(-classes // clients)} to {classes}"
        )
    holds = np.zeros((classes, clients))
    for client in range(clients):
        holds[np.argsort(holds.sum(axis=1) + rng.random(classes))[:each], client] = 1
    return holds
