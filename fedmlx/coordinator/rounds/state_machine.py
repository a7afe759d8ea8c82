"""The rules of a round, as a state machine: an event and the time go in, effects come out. It does no I/O.

Deadlines and absences never end an assignment. They only stop the round from waiting for it, so that work which
arrives late still counts if the round is still open.

A client that keeps timing out is drawn as ever, but on trial: no round waits for it. It may go on with that work until
its deadline even if the round closes, and by delivering in that time it shows that it is worth waiting for again.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Literal

from fedmlx.config import Config, tables
from fedmlx.config.checks import ROBUST_RULES
from fedmlx.coordinator.rounds.events import (
    Aborted,
    Assign,
    Close,
    Commit,
    Committed,
    Delivered,
    Effect,
    Event,
    Gone,
    Hold,
    Link,
    Online,
    Refused,
    Restaged,
    Revoked,
    Stage,
    Ticket,
    Transferred,
)
from fedmlx.coordinator.rounds.selection import Usage, derive, draw
from fedmlx.coordinator.rounds.stragglers import Stragglers
from fedmlx.errors import listing
from fedmlx.text import printable

GRACE = 30.0  # seconds that clients get to come back after a restart or a lost broker
_LONGEST_REST = 60.0


class Rounds:
    """Starts with the link down, from the stored tickets and the clients who were online at the last stop."""

    def __init__(
        self,
        config: Config,
        stage: Stage,
        tickets: Iterable[Ticket],
        expected: Iterable[str],
        new_token: Callable[[], str],
        now: float,
        usage: Usage | None = None,
    ) -> None:
        self.config, self.paused = config, False  # both may be changed `between` rounds
        self._new_token, self._usage = new_token, usage or Usage()
        self.stage = stage
        self.tickets = {ticket.token: ticket for ticket in tickets}
        self.online: set[str] = set()
        self._away = set(expected)  # neither online nor known to be gone
        self._down_since: float | None = now
        self._grace_ends = math.inf
        self._rests: dict[str, tuple[float, float]] = {}  # after a refusal: for how long, and until when
        self._stragglers = Stragglers()
        self._passed: set[str] = set()  # drawn for this round while still on an earlier round's trial
        self._started = stage.round > 1 or bool(self.tickets)
        self._sampled = config.privacy is not None and config.privacy.sample_rate is not None
        self._draws = int(self._sampled and bool(self.tickets))

    def handle(self, event: Event, now: float, more: bool = False) -> list[Effect]:
        """With `more` events at hand, the work that grows with the fleet waits for the last, or for a full round."""
        effects = self._absorb(event, now)
        if more and not (isinstance(event, Delivered) and self._full()):
            return effects
        return effects + self._advance(now)

    def between(self, now: float) -> bool:
        """Whether nobody is at work on a round, as when it cannot open or cannot get enough updates."""
        return self.paused or not (self._live(now) or self._complete(now))

    @property
    def expected(self) -> set[str]:
        """Who a restarted coordinator should wait for."""
        return self.online | self._away

    def wake_at(self, now: float) -> float | None:
        """When a `Tick` could next change something."""
        moments = [ticket.deadline for ticket in self.tickets.values() if not ticket.held]
        moments += [until for _, until in self._rests.values()] + ([self._grace_ends] if self._away else [])
        return min((moment for moment in moments if now < moment < math.inf), default=None)

    def waiting_for(self, now: float) -> str:
        if self.stage.job is None:
            return "nothing: the run is over"
        if self.paused:
            return "`fedmlx resume`"
        if self._down_since is not None:
            return "the broker"
        if self._complete(now):
            return "the coordinator to fold the updates and save the result"
        if self._away:
            return f"{listing(sorted(self._away))} to reconnect"
        if live := self._live(now):
            return f"updates from {listing(sorted(ticket.client for ticket in live))}"
        held = self._held()
        facts = [f"{len(self.online)} online", f"{len(held)} updates held"]
        if overdue := self.online & _clients(ticket for ticket in self.tickets.values() if not ticket.held):
            facts.append(f"past the timeout: {listing(sorted(overdue))}")
        if failing := self.online & self._rests.keys():
            facts.append(f"refused, to be asked again: {listing(sorted(failing))}")
        if spent := self.online & self._usage.barred:
            facts.append(f"out of privacy budget: {listing(sorted(spent))}")
        needed = self.config.aggregation.buffer if self._buffered and not self._repeats else 0
        short = max(1, max(needed, self._quorum()) - len(_clients(held) | self._idle(now)))
        return f"{short} more client{'s' * (short > 1)} ({'; '.join(facts)})"

    def _absorb(self, event: Event, now: float) -> list[Effect]:
        match event:
            case Online(client):
                self.online.add(client)
                self._away.discard(client)
            case Gone(client):
                self.online.discard(client)
                self._away.discard(client)
            case Revoked(client):
                self._absorb(Gone(client), now)
                own = [ticket for ticket in self.tickets.values() if ticket.client == client]
                return [self._close(ticket, "refused", "revoked") for ticket in own]
            case Delivered(token) if token in self.tickets and not self.tickets[token].held:
                self._stragglers.delivered((ticket := self.tickets[token]).client)
                if ticket.trial and ticket.stage != self.stage:
                    return [self._close(ticket, "not_needed", "its round is over, but rounds wait for it again")]
                self.tickets[token] = replace(ticket, held=True)
                return [Hold(self.tickets[token])]
            case Refused(token, reason) if token in self.tickets and not self.tickets[token].held:
                return [self._refuse(self.tickets[token], reason, now)]
            case Transferred(seconds):
                for token, ticket in self.tickets.items():
                    if not ticket.held and ticket.client in seconds:
                        self.tickets[token] = replace(ticket, deadline=ticket.deadline + seconds[ticket.client])
            case Aborted(refusals):
                return [self._refuse(self.tickets[refusal.token], refusal.reason, now) for refusal in refusals]
            case Committed(stage):
                self.tickets = {token: ticket for token, ticket in self.tickets.items() if not ticket.held}
                self.stage, self._draws = stage, 0
                self._rests.clear()
                self._passed.clear()
            case Restaged(stage) if stage != self.stage:
                self.stage, self._draws = stage, 0
            case Link(up=False) if self._down_since is None:
                self._away |= self.online
                self.online = set()
                self._down_since, self._grace_ends = now, math.inf
            case Link(up=True) if self._down_since is not None:
                for token, ticket in self.tickets.items():
                    if ticket.deadline > self._down_since:
                        deadline = max(ticket.deadline + now - self._down_since, now + GRACE)
                        self.tickets[token] = replace(ticket, deadline=deadline)
                self._down_since, self._grace_ends = None, now + GRACE
        return []

    def _advance(self, now: float) -> list[Effect]:
        effects: list[Effect] = [
            self._drop(ticket, reason, now)
            for ticket in list(self.tickets.values())
            if (reason := self._obsolete(ticket, now))
        ]
        if now >= self._grace_ends:
            self._away.clear()
        if self.stage.job is None or self._down_since is not None or self.paused:
            return effects
        if not self._complete(now) and not self._away and (drawn := self._draw(now)):
            effects.append(Assign(drawn))
        elif self._complete(now):
            effects.append(Commit(self.stage, tuple(sorted(self._held(), key=lambda ticket: ticket.client))))
        return effects

    @property
    def _limits(self) -> tables.Rounds:
        return self.config.rounds

    @property
    def _buffered(self) -> bool:
        return self.config.aggregation.mode == "buffered" and self.stage.job == "train"

    @property
    def _repeats(self) -> bool:
        """Whether a client can be in a round twice. A robust rule counts on one place for each."""
        return self._buffered and self.config.aggregation.rule not in ROBUST_RULES

    def _full(self) -> bool:
        return len(self._held()) >= (self.config.aggregation.buffer if self._buffered else self._target())

    def _held(self) -> list[Ticket]:
        return [ticket for ticket in self.tickets.values() if ticket.held]

    def _live(self, now: float) -> list[Ticket]:
        """The tickets that are worth waiting for."""
        pending = (t for t in self.tickets.values() if not (t.held or t.trial) and now < t.deadline)
        return [ticket for ticket in pending if ticket.client in self.online or ticket.client in self._away]

    def _quorum(self) -> int:
        return self._limits.min_clients if self._started else self._limits.start_with or self._limits.min_clients

    def _target(self) -> float:
        """How many updates make a round. Statistics and the last evaluation hear everyone."""
        return self._limits.max_clients if self.stage.job == "train" else math.inf

    def _obsolete(self, ticket: Ticket, now: float) -> str | None:
        if self._buffered and ticket.stage.job == "train":
            most = self.config.aggregation.max_staleness
            return f"more than {most} rounds stale" if self.stage.round - ticket.stage.round > most else None
        if ticket.stage == self.stage or (ticket.trial and self.stage.job == "train" and now < ticket.deadline):
            return None
        return "its round is over" + ", and rounds.timeout has passed" * (not ticket.held and now >= ticket.deadline)

    def _drop(self, ticket: Ticket, reason: str, now: float) -> Close:
        cut_short = self.stage.job != "train" and (ticket.trial or self.config.aggregation.mode == "buffered")
        if ticket.stage.job == "train" and ticket.client in self.online and not (ticket.held or cut_short):
            self._stragglers.missed(ticket.client, self.config, timed_out=now >= ticket.deadline)
        return self._close(ticket, "not_needed", reason)

    def _complete(self, now: float) -> bool:
        held, buffer = self._held(), self.config.aggregation.buffer
        if self._buffered:
            return len(held) >= buffer and len(_clients(held)) >= min(buffer, self._limits.min_clients)
        if self._sampled:  # one draw, and whatever comes of it, even nothing
            return self._draws > 0 and not self._live(now)
        if self.stage.job == "evaluate":  # from those who are there, or the end of a run could wait for ever
            asked = held or (not self._away and (self._draws or not self._idle(now)))
            return bool(asked) and not self._live(now)
        return len(held) >= self._target() or (len(held) >= self._limits.min_clients and not self._live(now))

    def _idle(self, now: float) -> set[str]:
        """Who could take an assignment. In buffered mode one whose update is held can, until the buffer is full."""
        again = self._repeats and not self._full()
        busy = _clients(ticket for ticket in self.tickets.values() if not (again and ticket.held))
        return (
            self.online
            - busy
            - self._usage.barred
            - {client for client, (_, until) in self._rests.items() if now < until}
        )

    def _draw(self, now: float) -> tuple[Ticket, ...]:
        idle, held, live = self._idle(now), self._held(), self._live(now)
        earlier = _clients(ticket for ticket in self.tickets.values() if ticket.trial and ticket.stage != self.stage)
        opening = len(self.tickets) == len(earlier) and not self._passed
        # These keep their places in the draw, so that the others' cohorts do not depend on when a trial ends.
        idle |= (earlier & self.online) - self._passed - self._usage.barred
        if opening and len(idle) < (1 if self.stage.job == "evaluate" else self._quorum()):
            return ()
        if self._buffered:
            room = self._target() - len(live)
        elif len(held) + len(live) < self._limits.min_clients:
            room = self._target() + self._limits.spare_clients - len(held) - len(live)
        else:
            return ()
        if room <= 0 or not idle or (self._sampled and self._draws):
            return ()
        seed, number = self.config.seed, self.stage.round
        repeats = Counter(ticket.client for ticket in held)
        chosen = draw(self.config, idle, room, self._usage, number, self._draws)
        trying = self.stage.job == "train" and not self._sampled  # whose rounds may not depend on its earlier draws
        drawn = tuple(
            Ticket(
                self._new_token(),
                client,
                self.stage,
                derive("train", seed, number, client, repeats[client]),
                now + self._limits.timeout,
                trial=trying and client in self._stragglers,
            )
            for client in chosen
            if client not in earlier
        )
        self._passed |= earlier.intersection(chosen)
        self.tickets |= {ticket.token: ticket for ticket in drawn}
        self._usage.times.update(ticket.client for ticket in drawn)
        self._started, self._draws = True, self._draws + 1
        if trying and any(client in self._stragglers for client in chosen):  # the round may be short without them
            return drawn + self._draw(now)
        return drawn

    def _refuse(self, ticket: Ticket, reason: str, now: float) -> Close:
        """The client rests before it is asked again in this round, for longer each time."""
        rest = min(2 * self._rests.get(ticket.client, (0.5, 0.0))[0], _LONGEST_REST)
        self._rests[ticket.client] = (rest, now + rest)
        return self._close(ticket, "refused", printable(reason, 400))  # it may quote the client

    def _close(self, ticket: Ticket, outcome: Literal["not_needed", "refused"], reason: str) -> Close:
        del self.tickets[ticket.token]
        self._passed.discard(ticket.client)
        return Close(ticket, outcome, reason, self._stragglers.advice.get(ticket.client))


def _clients(tickets: Iterable[Ticket]) -> set[str]:
    return {ticket.client for ticket in tickets}
