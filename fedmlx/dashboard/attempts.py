"""What each client did in a round, and the form that recent rounds show it to be in."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import median, median_low

from msgspec import Struct

from fedmlx.coordinator.storage.store import Transaction, to_json

_SELECT = (
    "SELECT client, round, version, committed, assigned, began, offered, received, closed, verdict, reason, norm, "
    "angle FROM assignments LEFT JOIN updates USING (token)"
)


class Round(Struct, frozen=True):
    """One that leads to the present model. Round 0 is the start."""

    round: int
    version: int
    parent: int | None
    started: float
    finished: float
    bytes_up: int
    bytes_down: int
    clients: int
    metrics: dict[str, float | None]
    read_at: int  # the newest version there was when this was read: a page that has seen that one has seen this


class Attempt(Struct, frozen=True):
    """An assignment. Its client fetches until `began`, trains until `offered` and uploads until `received`."""

    client: str
    round: int
    version: int
    committed: int | None
    assigned: float
    began: float | None
    offered: float | None
    received: float | None
    closed: float | None
    verdict: str | None
    reason: str
    norm: float | None
    angle: float | None

    @property
    def ended(self) -> float:
        return self.received or self.closed or self.assigned


class Form(Struct):
    """A client over recent rounds. Seconds, norm and angle are medians."""

    asked: int = 0
    missed: int = 0  # assignments that came to nothing
    last: int = 0  # rounds in which it finished last
    waited: float = 0.0  # seconds that those rounds went on after half of their clients had finished
    seconds: float | None = None
    norm: float | None = None
    angle: float | None = None


async def of_rounds(db: Transaction, rounds: Sequence[Round]) -> list[list[Attempt]]:
    """For each round, the updates that went into it, and the work assigned in it that came to nothing."""
    rows = await db.run(
        f"{_SELECT} WHERE committed IN (SELECT value FROM json_each(?)) UNION ALL {_SELECT} WHERE version IN "
        "(SELECT value FROM json_each(?)) AND verdict != 'accepted' AND job = 'train' AND reason != 'rolled back'",
        to_json([row.version for row in rounds]),
        to_json([row.parent for row in rounds]),
    )
    children, found = {row.parent: row.version for row in rounds}, defaultdict(list)
    for attempt in (Attempt(*row) for row in rows):
        found[attempt.committed or children[attempt.version]].append(attempt)
    return [found[row.version] for row in rounds]


async def under_way(db: Transaction, head: int) -> list[Attempt]:
    """The open assignments, and those that have failed since the version `head` was made."""
    rows = await db.run(
        f"{_SELECT} WHERE verdict IS NULL UNION ALL {_SELECT} WHERE version = ? AND verdict = 'refused'", head
    )
    return [Attempt(*row) for row in rows]


def typical(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None


def forms(rounds: Sequence[Round], attempts: Sequence[Sequence[Attempt]], buffered: bool) -> dict[str, Form]:
    by_client = defaultdict(list)
    for attempt in (attempt for own in attempts for attempt in own):
        by_client[attempt.client].append(attempt)
    found = {
        name: Form(
            asked=len(own),
            missed=sum(a.verdict != "accepted" for a in own),
            seconds=typical(a.ended - a.assigned for a in own if a.verdict != "refused"),
            norm=typical(a.norm for a in own),
            angle=typical(a.angle for a in own),
        )
        for name, own in by_client.items()
    }
    for row, own in zip(rounds, attempts, strict=True):
        delivered = [a for a in own if a.verdict == "accepted"]
        if buffered or not delivered:  # a secret draw can leave a round empty
            continue
        last, half_done = max(delivered, key=lambda a: a.ended), median_low(a.ended for a in delivered)
        # A round that went on well past its last update was waiting out the timeout of whoever never delivered.
        silent = [a for a in own if a.verdict == "not_needed"]
        timed_out = row.finished - last.ended > (row.finished - row.started) / 4
        for attempt in (holding := silent if silent and timed_out else [last]):
            found[attempt.client].last += 1
            found[attempt.client].waited += (attempt.ended - half_done) / len(holding)
    return found
