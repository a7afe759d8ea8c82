"""What goes into the state machine of `rounds`, and what comes out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

from fedmlx.layout import Job


@dataclass(frozen=True)
class Stage:
    """What is being gathered: `job`, from `version`, for `round`. With no job the run is over."""

    version: int
    round: int
    job: Job | None


@dataclass(frozen=True)
class Ticket:
    """An assignment that has no verdict yet."""

    token: str
    client: str
    stage: Stage
    seed: int
    deadline: float
    held: bool = False
    trial: bool = False  # of a client that keeps timing out: no round waits for it, and it lasts until its deadline


@dataclass(frozen=True)
class Online:
    client: str


@dataclass(frozen=True)
class Gone:
    client: str


@dataclass(frozen=True)
class Revoked:
    client: str


@dataclass(frozen=True)
class Delivered:
    """A sound update is on the disk."""

    token: str


@dataclass(frozen=True)
class Refused:
    token: str
    reason: str


@dataclass(frozen=True)
class Transferred:
    """Clients have spent these seconds on transfers that were moving, which do not count against their deadlines."""

    seconds: Mapping[str, float]


@dataclass(frozen=True)
class Committed:
    """The `Commit` is durable, and its tickets are accepted."""

    stage: Stage


@dataclass(frozen=True)
class Restaged:
    """Between rounds, a command or the privacy budget has decided anew whether the run goes on."""

    stage: Stage


@dataclass(frozen=True)
class Aborted:
    """The `Commit` did not happen, for these refusals. Its other tickets are still held."""

    refusals: tuple[Refused, ...]


@dataclass(frozen=True)
class Link:
    up: bool


@dataclass(frozen=True)
class Tick:
    """Nothing but time has passed."""


@dataclass(frozen=True)
class Assign:
    tickets: tuple[Ticket, ...]


@dataclass(frozen=True)
class Hold:
    ticket: Ticket


@dataclass(frozen=True)
class Close:
    ticket: Ticket
    outcome: Literal["not_needed", "refused"]
    reason: str
    advice: str | None = None  # for both sides, when this client's work keeps being lost


@dataclass(frozen=True)
class Commit:
    """Always the last effect. The next event must be `Committed` or `Aborted`."""

    stage: Stage
    tickets: tuple[Ticket, ...]  # in name order, so that the result does not depend on who answered first


Event: TypeAlias = (
    Online | Gone | Revoked | Delivered | Refused | Transferred | Committed | Restaged | Aborted | Link | Tick
)
Effect: TypeAlias = Assign | Hold | Close | Commit
