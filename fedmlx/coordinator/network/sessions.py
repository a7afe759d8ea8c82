"""The conversation with each member: what the coordinator hears becomes events, and it answers with orders."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from fedmlx.coordinator.network.downloads import Distribution
from fedmlx.coordinator.network.gateway import Admitted, Gateway, Member
from fedmlx.coordinator.network.notices import VANISHED, Notices
from fedmlx.coordinator.network.presence import PROBE, Presence
from fedmlx.coordinator.network.refusals import Refusals
from fedmlx.coordinator.network.transfer_progress import STALLED, Progress
from fedmlx.coordinator.network.uploads import Uploads
from fedmlx.coordinator.rounds.events import Event, Link, Refused
from fedmlx.coordinator.storage import assignments
from fedmlx.coordinator.storage.store import Store
from fedmlx.protocol import abilities, packets
from fedmlx.protocol.envelope import BadPacket
from fedmlx.protocol.limits import MAX_AWAITED, MAX_METRIC_NAME
from fedmlx.protocol.messages import (
    Assignment,
    Echo,
    Failure,
    Goodbye,
    Heartbeat,
    Orders,
    Probe,
    Rejection,
    Release,
    Update,
    Verdict,
    Want,
)
from fedmlx.text import printable
from fedmlx.transport.link import Inbox, Status

_GATHERING = 10.0  # seconds
_UNKNOWN = Verdict(
    outcome="not_needed", reason="the coordinator knows of no such assignment; was its state restored from a backup?"
)


@dataclass
class Seat:
    """What a member was last told, and last said."""

    assignment: Assignment | None = None
    inherited: bool = False  # whether that is from an earlier coordinator
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    last_seen: float | None = None
    since: float = 0.0  # when its session began
    slack: float = 1.0
    version: str | None = None
    shortfall: str | None = None  # why it must be upgraded before it can be given work
    will: bool = False  # has come since its last message
    vouched: bool = False  # whether its last accepted update has been looked up in this session
    suspect_until: float = 0.0  # its session may be a copy's, so its answers wait for the first agent to show itself

    @property
    def finished(self) -> bool:
        return self.heartbeat.activity == "finished"

    @property
    def resting(self) -> str | None:
        """Why it gets no work just now."""
        return self.shortfall or self.heartbeat.resting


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
        self.finished = self._has_assigned = False
        self.requires: list[str] = []
        self.progress, self.notices = Progress(), Notices()
        self.spoke = asyncio.Event()
        uploads.receiver.requests.window.absent = distribution.deliveries.window.absent = presence.absent

    async def listen(self, inbox: Inbox, expected: Callable[[], Iterable[str]]) -> None:
        while True:
            item = await inbox.get()
            if isinstance(item, Status):
                self._presence.forget()
                self._emit(Link(up=item is Status.UP))
                self.nudge(expected())
                if item is Status.UP:
                    self._uploads.receiver.reconnected()
                else:
                    for name in self.seats:
                        self._distribution.deliveries.forget(name)
            elif (kind := packets.kind(item)) == packets.CHUNK:
                await self._uploads.receiver.deliver([item, *inbox.further_chunks()])
            elif kind == packets.WILL:
                if member := self._gateway.by_id.get(item[2:]):
                    self.seats[member.name].will = True
                    if self._presence.doubt(member.name, self._clock()):
                        self._gateway.nudge(member)
            elif admitted := await self._gateway.admit(item, self._clock()):
                await self._hear(admitted)
                self.spoke.set()

    def nudge(self, names: Iterable[str]) -> None:
        for name in sorted(names):
            self._gateway.nudge(self._gateway.by_name[name])

    def probe(self) -> None:
        """Give up on the silent and the stalled. Nobody is to blame for a wait on the coordinator's own line."""
        now, up, down = self._clock(), self._uploads.receiver.requests.window, self._distribution.deliveries.window
        self.nudge(self._presence.check(now - min(max(up.delay, down.delay), STALLED), self._vanished))
        self.progress.moved(up.held_back() + down.held_back(), now)
        self.progress.check(now)

    def _vanished(self, name: str) -> None:
        if (seat := self.seats[name]).assignment and seat.resting is None:
            self.notices.ended(name, seat.heartbeat.trouble or VANISHED.format(seat.assignment.round))

    def assign(self, name: str, assignment: Assignment) -> None:
        seat, self._has_assigned = self.seats[name], True
        seat.assignment, seat.inherited = assignment, seat.last_seen is None
        self.top_up(name, assigned=True)

    def top_up(self, name: str, assigned: bool = False) -> None:
        self.progress.renew(name, assigned)
        member = self._gateway.by_name[name]
        member.messages.grant(20)
        member.chunks.grant(self._distribution.budget)

    def decide(self, name: str, token: str, verdict: Verdict) -> None:
        seat = self.seats[name]
        seat.verdicts = dict([*seat.verdicts.items(), (token, verdict)][-MAX_AWAITED:])
        if seat.assignment and seat.assignment.token == token:
            if verdict.outcome == "held":
                self.notices.delivered(name)
            seat.assignment = None
            self.progress.ended(name)

    def tell(self, name: str) -> None:
        seat = self.seats[name]
        # A fleet that starts together shares the first round's broadcast, where each would fetch its own as it joins.
        gathering = self._clock() < seat.since + _GATHERING and not (self._has_assigned or self.finished)
        latest = self.latest if seat.heartbeat.follow and not gathering else None
        seat.slack = self._presence.slack
        self._uploads.receiver.requests.slack = seat.slack * self._presence.probe_slack
        member, assignment = self._gateway.by_name[name], seat.assignment
        if assignment and not member.can.issuperset(assignment.requires):  # it has come back as an older release
            assignment = None
        broadcast = latest is not None and self._distribution.listens(name, latest)
        notice = self.notices.for_owner(name)
        orders = Orders(assignment, seat.verdicts, latest, self.finished, seat.slack, self.requires, broadcast, notice)
        self._gateway.send(member, orders)

    def followers(self) -> list[str]:
        """Who will fetch a new version at once, though it has no assignment, and can do so from a broadcast."""
        idle = (
            name for name in self._presence if self.seats[name].heartbeat.follow and not self.seats[name].assignment
        )
        return [name for name in idle if abilities.FOLLOWING in self._gateway.by_name[name].can]

    def resting(self) -> list[str]:
        return sorted(name for name in self._presence if self.seats[name].resting is not None)

    def describe(self) -> dict[str, dict[str, Any]]:
        return {name: self._described(name) for name in self._gateway.by_name}

    def _described(self, name: str) -> dict[str, Any]:
        seat, online = self.seats[name], name in self._presence
        progress = {printable(key, MAX_METRIC_NAME): value for key, value in seat.heartbeat.progress.items()}
        return {
            "online": online,
            "last_seen": seat.last_seen,
            "activity": ("resting" if seat.shortfall else seat.heartbeat.activity) if online else None,
            "resting": printable(resting, 120) if online and (resting := seat.resting) else None,
            "progress": progress if online else {},
            "notice": self.notices.for_operator(name),
        }

    async def _hear(self, admitted: Admitted) -> None:
        member, message = admitted.member, admitted.content
        name, seat = member.name, self.seats[member.name]
        open_token = seat.assignment.token if seat.assignment else None
        if isinstance(message, Heartbeat):
            self._take_heartbeat(member, message)
        if admitted.new_session:
            seat.vouched, seat.since = False, self._clock()
            self.notices.ahead(name, False)
            rival = name in self._presence and not (seat.will or member.came_back)
            seat.suspect_until = self._clock() + PROBE if rival else 0.0
            if seat.will and name in self._presence:  # it was restarted before it was missed
                self._vanished(name)
        self._heard(name, message if isinstance(message, Heartbeat) else None)
        if admitted.new_session:
            member.chunks.grant(self._distribution.budget)
        # A client that cannot answer a probe shows a new connection only by the will that its last one left.
        if admitted.new_session or (seat.will and not self._gateway.echoes(name)):
            self._distribution.deliveries.forget(name)
            self._uploads.receiver.doubt(name)
        seat.will = False
        match message:
            case Heartbeat(version=None) if seat.shortfall:
                self._gateway.send(member, Rejection(reason=seat.shortfall))  # the only words that 0.1 would show
                self._presence.left(name)
            case Heartbeat():
                seat.verdicts = {token: seat.verdicts[token] for token in message.awaiting if token in seat.verdicts}
                await self._look_up(member, set(message.awaiting) - {open_token or ""})
                await self._compare_pasts(name, message, open_token)
                self.tell(name)
            case Want():
                self._distribution.serve(name, message)
                self._fetched(name, "asked", message.blob, max(message.chunks))
            case Probe():
                self._distribution.answer(name, message)
            case Echo():
                self._distribution.echoed(name, message)
                self._uploads.receiver.echoed(name, message)
            case Update() | Failure() if self._clock() < seat.suspect_until:
                pass  # it says so again
            case Update(token=token) if seat.assignment and token == open_token:
                seat.verdicts = {}  # it has heard them, or its next heartbeat asks again
                if self._gateway.echoes(name):  # it repeats its offer at once when its connection is new
                    self._uploads.receiver.doubt(name)
                self._distribution.holds(name, seat.assignment.model.version)
                self.progress.reached(name, token, 0, self._clock())
                self._uploads.offer(name, seat.assignment, message, admitted.signed, partial(self._took, name, token))
            case Failure(token=token) if token == open_token:
                self._emit(Refused(token, message.error))
            case Update(token=token) | Failure(token=token):
                await self._look_up(member, {token})
                if seat.verdicts.get(token) is _UNKNOWN:
                    self._refusals.note(name, "foreign: an update for an assignment that is not this client's")
                self.tell(name)
            case Goodbye(trouble=trouble):
                if trouble:
                    self.notices.ended(name, trouble)
                self._presence.left(name)
                self.progress.ended(name)
            case BadPacket() if open_token:
                self._emit(Refused(open_token, str(message)))
            case _:
                self._refusals.note(name, str(message) if isinstance(message, BadPacket) else "not a client's message")

    def _take_heartbeat(self, member: Member, beat: Heartbeat) -> None:
        name, seat, before = member.name, self.seats[member.name], self.seats[member.name].shortfall
        if beat.trouble and beat.trouble != seat.heartbeat.trouble:
            self.notices.ended(name, beat.trouble)
        seat.heartbeat, member.can = beat, frozenset(beat.can)
        seat.version = beat.version and printable(beat.version, 40)
        needs = [*self.requires, *(seat.assignment.requires if seat.assignment else ())]
        seat.shortfall = str(abilities.shortfall(needs, member.can, seat.version, abilities.version()) or "") or None
        if seat.shortfall and seat.shortfall != before:
            self._refusals.note(name, seat.shortfall)
        if beat.fetching:
            self._fetched(name, "in hand", *beat.fetching)
        if beat.activity in ("preparing", "fetching", "uploading"):
            self.progress.goes_on(name, self._clock())
        else:
            self.progress.finished(name, self._clock())

    def _fetched(self, name: str, how: str, blob: bytes, chunk: int) -> None:
        if self._distribution.within(name, blob, chunk):
            self.progress.reached(name, (how, blob), chunk, self._clock())

    async def _compare_pasts(self, name: str, beat: Heartbeat, open_token: str | None) -> None:
        """Notice a client that remembers what this state folder does not."""
        seat = self.seats[name]
        if beat.accepted and not seat.vouched:
            seat.vouched = True
            async with self._store.reading() as db:
                self.notices.ahead(name, not await assignments.verdicts(db, name, [beat.accepted]))
        if any(seat.verdicts.get(token) is _UNKNOWN for token in beat.awaiting):
            self.notices.ahead(name, True)
        if open_token and seat.inherited and open_token in beat.awaiting and beat.ready and beat.activity == "idle":
            # It was told that its update is held, so it would neither send it nor train again.
            self._emit(Refused(open_token, "the update was lost when the state folder was restored from a backup"))

    def _took(self, name: str, token: str, chunks: int) -> None:
        """A verified chunk is a sign of life."""
        self._heard(name)
        self.progress.reached(name, token, chunks, self._clock())

    def _heard(self, name: str, beat: Heartbeat | None = None) -> None:
        self.seats[name].last_seen = time.time()
        ready = beat is not None and beat.ready == self._distribution.profile.manifest.content
        self._presence.heard(
            name,
            self._clock(),
            self.seats[name].slack,
            ready=ready,
            resting=self.seats[name].resting is not None,
        )

    async def _look_up(self, member: Member, tokens: Collection[str]) -> None:
        seat = self.seats[member.name]
        if missing := sorted(token for token in tokens if token not in seat.verdicts):
            async with self._store.reading() as db:
                stored = await assignments.verdicts(db, member.name, missing)
            for token in missing:
                if token not in seat.verdicts:  # or it was decided during the look-up, which is then out of date
                    self.decide(member.name, token, stored.get(token, _UNKNOWN))
