"""The conversation with each member: what the coordinator hears becomes events, and it answers with orders."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from fedmlx.coordinator import assignments
from fedmlx.coordinator.distribution import Distribution
from fedmlx.coordinator.events import Event, Link, Refused
from fedmlx.coordinator.gateway import Admitted, Gateway, Member
from fedmlx.coordinator.presence import Presence
from fedmlx.coordinator.refusals import Refusals
from fedmlx.coordinator.store import Store
from fedmlx.coordinator.uploads import Uploads
from fedmlx.protocol import packets
from fedmlx.protocol.envelope import BadPacket
from fedmlx.protocol.limits import MAX_AWAITED, MAX_METRIC_NAME
from fedmlx.protocol.messages import Assignment, Failure, Goodbye, Heartbeat, Orders, Release, Update, Verdict, Want
from fedmlx.text import printable
from fedmlx.transport.link import Inbox, Status

_UNKNOWN = Verdict(outcome="not_needed", reason="the coordinator knows of no such assignment")


@dataclass
class Seat:
    """What a member was last told, and last said."""

    assignment: Assignment | None = None
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    last_seen: float | None = None
    slack: float = 1.0

    @property
    def finished(self) -> bool:
        return self.heartbeat.activity == "finished"


class Desk:
    def __init__(
        self,
        store: Store,
        gateway: Gateway,
        distribution: Distribution,
        uploads: Uploads,
        presence: Presence,
        refusals: Refusals,
        emit: Callable[[Event], None],
    ) -> None:
        self._store, self._gateway, self._distribution, self._uploads = store, gateway, distribution, uploads
        self._presence, self._refusals, self._emit = presence, refusals, emit
        self._clock = asyncio.get_running_loop().time
        self.seats: defaultdict[str, Seat] = defaultdict(Seat)
        self.latest: Release | None = None
        self.finished = False
        self.last_fetch = self._clock()
        self.spoke = asyncio.Event()

    async def listen(self, inbox: Inbox, expected: Callable[[], Iterable[str]]) -> None:
        while True:
            item = await inbox.get()
            if isinstance(item, Status):
                self._presence.forget()
                self._emit(Link(up=item is Status.UP))
                self.nudge(expected())
            elif (kind := packets.kind(item)) == packets.CHUNK:
                await self._uploads.receiver.deliver([item, *inbox.further_chunks()])
            elif kind == packets.WILL:
                if (member := self._gateway.by_id.get(item[2:])) and self._presence.doubt(member.name, self._clock()):
                    self._gateway.nudge(member)
            elif admitted := await self._gateway.admit(item, self._clock()):
                await self._hear(admitted)
                self.spoke.set()

    def nudge(self, names: Iterable[str]) -> None:
        for name in sorted(names):
            self._gateway.nudge(self._gateway.by_name[name])

    def probe(self) -> None:
        self.nudge(self._presence.check(self._clock()))

    def assign(self, name: str, assignment: Assignment) -> None:
        self.seats[name].assignment = assignment
        self.top_up(name)

    def top_up(self, name: str) -> None:
        member = self._gateway.by_name[name]
        member.messages.grant(20)
        member.chunks.grant(self._distribution.budget)

    def decide(self, name: str, token: str, verdict: Verdict) -> None:
        seat = self.seats[name]
        seat.verdicts = dict([*seat.verdicts.items(), (token, verdict)][-MAX_AWAITED:])
        if seat.assignment and seat.assignment.token == token:
            seat.assignment = None

    def tell(self, name: str) -> None:
        seat = self.seats[name]
        latest = self.latest if seat.heartbeat.follow else None
        seat.slack = self._uploads.receiver.slack = self._presence.slack
        orders = Orders(seat.assignment, seat.verdicts, latest, self.finished, seat.slack)
        self._gateway.send(self._gateway.by_name[name], orders)

    def resting(self) -> list[str]:
        return sorted(name for name in self._presence if self.seats[name].heartbeat.resting is not None)

    def describe(self) -> dict[str, dict[str, Any]]:
        return {name: self._described(name) for name in self._gateway.by_name}

    def _described(self, name: str) -> dict[str, Any]:
        seat, online = self.seats[name], name in self._presence
        progress = {printable(key, MAX_METRIC_NAME): value for key, value in seat.heartbeat.progress.items()}
        return {
            "online": online,
            "last_seen": seat.last_seen,
            "activity": seat.heartbeat.activity if online else None,
            "resting": printable(resting, 120) if online and (resting := seat.heartbeat.resting) else None,
            "progress": progress if online else {},
        }

    async def _hear(self, admitted: Admitted) -> None:
        member, message = admitted.member, admitted.content
        name, seat = member.name, self.seats[member.name]
        open_token = seat.assignment.token if seat.assignment else None
        self._heard(name, message if isinstance(message, Heartbeat) else None)
        if admitted.new_session:
            member.chunks.grant(self._distribution.budget)
        match message:
            case Heartbeat():
                seat.heartbeat = message
                seat.verdicts = {token: seat.verdicts[token] for token in message.awaiting if token in seat.verdicts}
                await self._look_up(member, set(message.awaiting) - {open_token or ""})
                self.tell(name)
            case Want():
                self.last_fetch = self._clock()
                self._distribution.serve(name, self._gateway.topics.client(member.keys.id), message)
            case Update(token=token) if seat.assignment and token == open_token:
                seat.verdicts = {}  # it has heard them, or its next heartbeat asks again
                ask = partial(self._gateway.send, member)
                self._uploads.offer(seat.assignment, message, admitted.signed, ask, partial(self._heard, name))
            case Failure(token=token) if token == open_token:
                self._emit(Refused(token, message.error))
            case Update(token=token) | Failure(token=token):
                await self._look_up(member, {token})
                if seat.verdicts.get(token) is _UNKNOWN:
                    self._refusals.note(name, "foreign: an update for an assignment that is not this client's")
                self.tell(name)
            case Goodbye():
                self._presence.left(name)
            case BadPacket() if open_token:
                self._emit(Refused(open_token, str(message)))
            case _:
                self._refusals.note(name, str(message) if isinstance(message, BadPacket) else "not a client's message")

    def _heard(self, name: str, beat: Heartbeat | None = None) -> None:
        self.seats[name].last_seen = time.time()
        ready = beat is not None and beat.ready == self._distribution.profile.manifest.content
        self._presence.heard(
            name,
            self._clock(),
            self.seats[name].slack,
            ready=ready,
            resting=beat is not None and beat.resting is not None,
        )

    async def _look_up(self, member: Member, tokens: Collection[str]) -> None:
        seat = self.seats[member.name]
        if missing := sorted(token for token in tokens if token not in seat.verdicts):
            async with self._store.reading() as db:
                stored = await assignments.verdicts(db, member.name, missing)
            for token in missing:
                if token not in seat.verdicts:  # or it was decided during the look-up, which is then out of date
                    self.decide(member.name, token, stored.get(token, _UNKNOWN))
