"""From the rows of a round's held updates to what the model's step takes."""

import math
import sqlite3
import statistics
from collections import Counter
from collections.abc import Sequence

import msgspec

from fedmlx.config.tables import Aggregation
from fedmlx.coordinator.rounds.events import Refused
from fedmlx.coordinator.storage.folder import StateFolder
from fedmlx.layout import Layout
from fedmlx.learning import compression
from fedmlx.learning.server import screening
from fedmlx.learning.server.fold import Update

_OUTLIER = 1000  # times the usual size. Honest sums over sites of unlike sizes can differ a hundredfold.


def counts(rows: Sequence[sqlite3.Row], settings: Aggregation) -> list[float]:
    """After the cap. A client that withholds its count weighs as the median one does."""
    given = [row["examples"] and min(row["examples"], settings.max_examples or math.inf) for row in rows]
    usual = statistics.median([count for count in given if count] or [1])
    return [count or usual for count in given]


def updates(
    rows: Sequence[sqlite3.Row], weights: Sequence[float], folder: StateFolder, layout: Layout, number: int
) -> list[Update]:
    codes = [msgspec.json.decode(row["settings"])["compression"] for row in rows]  # as assigned
    codecs = {code: screening.codecs(layout, compression.codec(code)) for code in set(codes)}
    return [
        Update(row["client"], weight, number - row["round"], folder.update(row["token"]), codecs[code])
        for row, weight, code in zip(rows, weights, codes, strict=True)
    ]


def odd_statistics(rows: Sequence[sqlite3.Row], folder: StateFolder) -> tuple[Refused, ...]:
    """Nothing declares the shapes of statistics, so those of most clients are taken to be right."""
    shapes = {row["token"]: str(sorted(screening.shapes(folder.update(row["token"])).items())) for row in rows}
    (first, most), *others = Counter(shapes.values()).most_common(2)
    usual = None if others and others[0][1] == most else first  # in a tie, nobody is known to be right
    reason = "its statistics have other names or shapes than other clients' have: "
    return tuple(Refused(token, reason + own) for token, own in shapes.items() if own != usual)


def largest(rows: Sequence[sqlite3.Row], folder: StateFolder) -> tuple[str, bool]:
    """The token of the update that holds the largest number, and whether that is out of all proportion to the rest."""
    *others, (most, token) = sorted((screening.magnitude(folder.update(row["token"])), row["token"]) for row in rows)
    return token, bool(others) and 0 < _OUTLIER * statistics.median_low(size for size, _ in others) < most
