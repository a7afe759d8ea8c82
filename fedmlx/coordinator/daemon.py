"""The loop around the rounds: feed them events, store their effects, and only then tell the clients."""

import asyncio
import logging
import secrets
import sqlite3
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from fedmlx import files
from fedmlx.concurrency import race, within
from fedmlx.config import Config
from fedmlx.coordinator import control
from fedmlx.coordinator.commit import Ledger
from fedmlx.coordinator.network import membership
from fedmlx.coordinator.network.downloads import Distribution
from fedmlx.coordinator.network.gateway import Gateway
from fedmlx.coordinator.network.presence import Presence
from fedmlx.coordinator.network.refusals import Refusals
from fedmlx.coordinator.network.sessions import Desk
from fedmlx.coordinator.network.uploads import Uploads
from fedmlx.coordinator.rounds.events import (
    Assign,
    Close,
    Commit,
    Committed,
    Effect,
    Event,
    Hold,
    Restaged,
    Revoked,
    Stage,
    Tick,
    Ticket,
    Transferred,
)
from fedmlx.coordinator.rounds.state_machine import Rounds
from fedmlx.coordinator.status_file import Housekeeping
from fedmlx.coordinator.storage import assignments, checkpoints, versions
from fedmlx.coordinator.storage.store import Store
from fedmlx.coordinator.user_code import Failed
from fedmlx.errors import listing
from fedmlx.learning import schedules
from fedmlx.learning.server import screening
from fedmlx.protocol import abilities
from fedmlx.protocol.invites import BrokerAccess
from fedmlx.protocol.messages import Assignment, Profile, Verdict, Welcome
from fedmlx.text import figures
from fedmlx.transport.link import Link
from fedmlx.transport.transfer import Receiver, file_source, intact

log = logging.getLogger(__name__)

_FAREWELL = 10.0  # seconds that the end of a run waits for a client that is silent


class Daemon:
    """Call `open`, then `run`. `watch` sees every effect once it has been carried out."""

    def __init__(
        self,
        store: Store,
        ledger: Ledger,
        link: Link,
        wall: Callable[[], float] = time.time,
        watch: Callable[[Effect], None] = lambda effect: None,
    ) -> None:
        self._store, self._folder, self._ledger = store, store.folder, ledger
        self._link, self._wall, self._watch = link, wall, watch
        self._clock = asyncio.get_running_loop().time
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._review = False  # whether to look, between rounds, at what was asked for
        self._wake_at: float | None = None  # when the rounds next have a deadline
        self._refusals = Refusals()
        self._presence = Presence(ledger.config.broker, self._events.put_nowait)
        self._gateway = Gateway(store, link, self._refusals, self._welcome)
        self._stay = False
        self.finished, self.halted = asyncio.Event(), asyncio.Event()

    @property
    def _config(self) -> Config:
        return self._ledger.config

    async def open(self, stage: Stage, brokers: Sequence[BrokerAccess] = ()) -> None:
        """Take up the members and the assignments that the last coordinator left. Members learn the `brokers`."""
        config, layout, emit = self._config, self._ledger.model.layout, self._events.put_nowait
        chunk_size, base_names = config.broker.chunk_size, list(screening.shapes(self._folder.base))
        profile = Profile(
            seed=config.seed,
            options=config.options,
            personal=config.model.personal,
            validation=config.evaluation.validation,
            layout=layout,
            base_names=sorted(base_names),
            brokers=list(brokers),
        )
        base = await file_source(self._folder.base, chunk_size) if base_names else None
        self._distribution = Distribution(self._link, gateway := self._gateway, profile, base, config.broker)
        receiver = Receiver(lambda name, message: gateway.send(gateway.by_name[name], message), gateway.echoes)
        self._uploads = Uploads(self._folder, layout, chunk_size, receiver, emit, self._wall)
        self._desk = Desk(
            self._store, self._gateway, self._distribution, self._uploads, self._presence, self._refusals, emit
        )
        async with self._store.reading() as db:
            clients, rows = await db.run("SELECT * FROM clients"), await db.run(assignments.UNDECIDED)
            in_use = [
                await versions.by_id(db, version) for version in {stage.version, *(row["version"] for row in rows)}
            ]
        for client in clients:
            self._gateway.enrol(client["name"], client["keys"])
        for version in in_use:
            await asyncio.to_thread(version.check, self._folder)
            await self._distribution.release(version.id, version.round, self._folder.weights(version.checkpoint))
        tickets = [ticket for row in rows if (ticket := await self._resumed(row))]
        files.sweep(self._folder.spool, {self._folder.update(ticket.token) for ticket in tickets})
        self._expected = {client["name"] for client in clients if client["expected"]}
        usage = self._ledger.budget.usage if self._ledger.budget else None
        self._rounds = Rounds(
            config, stage, tickets, self._expected, lambda: secrets.token_hex(16), self._clock(), usage
        )
        self.house = Housekeeping(self._store, self._rounds, self._desk, self._refusals)
        self.house.holdup = self._ledger.holdup
        self._follow_control()
        await self._find_revoked()
        await self._react(Tick())
        self._link.pace(config.broker.max_rate)
        self._link.subscribe(self._gateway.topics.coordinator)

    async def _resumed(self, row: sqlite3.Row) -> Ticket | None:
        stage, deadline = Stage(row["version"], row["round"], row["job"]), self._clock() + self._config.rounds.timeout
        ticket = Ticket(row["token"], row["client"], stage, row["seed"], deadline, held=row["signed"] is not None)
        if not ticket.held:
            self._desk.assign(ticket.client, self._assignment(ticket, msgspec.json.decode(row["settings"])))
        elif (blob := assignments.update_of(row["signed"]).blob) and not await asyncio.to_thread(
            intact, self._folder.update(ticket.token), blob
        ):
            async with self._store.writing() as db:
                await assignments.close(
                    db, Close(ticket, "refused", "the coordinator's copy was damaged"), self._wall()
                )
            return None
        return ticket

    def _welcome(self, challenge: bytes) -> Welcome:
        profile, base = self._distribution.profile, self._distribution.base
        return Welcome(
            challenge=challenge,
            heartbeat=self._config.broker.heartbeat,
            profile=profile.manifest,
            base=base.manifest if base else None,
            max_rate=self._config.broker.max_rate,
            version=abilities.version(),
            can=list(abilities.OWN),
        )

    def _assignment(self, ticket: Ticket, settings: dict[str, Any]) -> Assignment:
        stage = ticket.stage
        assert stage.job is not None
        return Assignment(
            token=ticket.token,
            job=stage.job,
            round=stage.round,
            seed=ticket.seed,
            settings=settings,
            model=(release := self._distribution.releases[stage.version]),
            broadcast=self._distribution.listens(ticket.client, release),
            secrecy=self._ledger.budget.secrecy if self._ledger.budget else None,
            total=self._config.rounds.total,
            requires=abilities.required([stage.job], settings),
        )

    @property
    def transferring(self) -> bool:
        return any(True for _ in self._desk.progress)

    async def run(self, stay: bool) -> None:
        self._stay = stay
        await race(
            self._link.run(),
            self._desk.listen(self._link.inbox, lambda: self._rounds.expected),
            self._distribution.run(),
            self._uploads.tasks.run(),
            self._decide(),
            self.house.run(partial(self._look_for_commands, stay)),
            *([] if stay else [self._farewell()]),
        )

    async def _decide(self) -> None:
        decided_at = self._clock()
        while True:
            wake_at = self._wake_at = self._rounds.wake_at(decided_at)
            event = await within(None if wake_at is None else wake_at - self._clock(), self._events.get())
            decided_at = await self._react(event or Tick())
            if self._review and self._rounds.between(self._clock()):
                self._review, stage = False, await self._ledger.review()
                self._follow_control()
                decided_at = await self._react(Restaged(stage))
                self.house.write_status()

    def _follow_control(self) -> None:
        config = self._rounds.config = self._config
        self._rounds.paused = self._ledger.control.halt == "pause" or self._ledger.failure is not None
        if self._ledger.failure is None:
            self.halted.clear()
        self._settings = abilities.assigned_settings(schedules.spanning(config.client, config.rounds.total))
        self._desk.requires = abilities.required([], self._settings)

    def _handle(self, event: Event, now: float) -> list[Effect]:
        """That event and those that wait behind it, so that a crowd shares one transaction."""
        effects: list[Effect] = []
        if self._wake_at is not None and now >= self._wake_at:  # only now does it matter, so fast rounds never pay
            effects += self._rounds.handle(Transferred(self._desk.progress.take(now)), now, more=True)
        while True:
            effects += self._rounds.handle(event, now, more := not self._events.empty())
            if not more or (effects and isinstance(effects[-1], Commit | Assign)):
                return effects
            event = self._events.get_nowait()

    async def _react(self, event: Event) -> float:
        """Carry an event through to its last consequence. Returns the time that the rounds last saw."""
        told: set[str] = set()
        before = self._rounds.stage
        while True:
            effects = self._handle(event, now := self._clock())
            commit = effects.pop() if effects and isinstance(effects[-1], Commit) else None
            told |= await self._carry_out(effects)
            if not isinstance(commit, Commit):
                break
            outcome = await self._ledger.commit(commit, self._distribution.model_bytes_sent)
            if isinstance(outcome, Failed):
                told |= await self._halt(outcome, commit.stage)
                break
            if isinstance(event := outcome, Committed):
                self._follow_control()
                told |= await self._committed(commit)
        self._announce(told)
        if self._rounds.stage != before:
            await self._ledger.call_back()
            await self._uploads.sweep()
            await checkpoints.prune(self._store, self._config)
        if self._desk.finished != self.finished.is_set():
            (self.finished.set if self._desk.finished else self.finished.clear)()
            self.house.write_status()
        return now

    async def _halt(self, failure: Failed, stage: Stage) -> set[str]:
        """The rounds are shown an end and then the same stage again, which drops all work and refuses nobody."""
        self._ledger.failure = failure
        self._follow_control()
        reason, now = "the coordinator could not commit its round", self._clock()
        dropped = self._rounds.handle(Restaged(replace(stage, job=None)), now)
        self._rounds.handle(Restaged(stage), now)
        told = await self._carry_out([replace(each, reason=reason) for each in dropped if isinstance(each, Close)])
        await self._ledger.halt(failure, stage, self._stay)
        self.house.write_status()
        self.halted.set()
        return told

    async def _attributed(self, effect: Effect) -> Effect:
        """Screening sees one update, and cannot know whether the server sent its client to where training diverges."""
        diverged = isinstance(effect, Close) and effect.reason.endswith(screening.IF_DIVERGED)
        if isinstance(effect, Close) and diverged and (advice := await self._ledger.overshoot()):
            return replace(effect, reason=effect.reason.removesuffix(screening.IF_DIVERGED) + advice)
        return effect

    async def _carry_out(self, effects: Sequence[Effect]) -> set[str]:
        """Returns the clients whose orders have changed."""
        expected, budget = self._rounds.expected, self._ledger.budget
        if not effects and expected == self._expected:
            return set()
        effects = [await self._attributed(effect) for effect in effects]
        async with self._store.writing() as db:
            held = [self._uploads[effect.ticket.token] for effect in effects if isinstance(effect, Hold)]
            await assignments.hold(db, held, self._wall())
            for effect in effects:
                if isinstance(effect, Close):
                    await assignments.close(db, effect, self._wall())
                elif isinstance(effect, Assign):
                    await assignments.add(db, effect.tickets, self._settings, self._wall())
                    if budget and budget.at_client:  # whose update is a release even if it is never used
                        await budget.charge(db, [ticket.client for ticket in effect.tickets])
            changes = [(name in expected, name) for name in expected ^ self._expected]
            await db.each("UPDATE clients SET expected = ? WHERE name = ?", changes)
        self._expected = expected
        self._desk.spoke.set()
        return {name for effect in effects for name in self._apply(effect)}

    def _apply(self, effect: Effect) -> list[str]:
        self._watch(effect)
        match effect:
            case Assign(tickets):
                names = [ticket.client for ticket in tickets]
                self._distribution.broadcast(tickets[0].stage.version, {*names, *(followers := self._desk.followers())})
                for ticket in tickets:
                    self._desk.assign(ticket.client, self._assignment(ticket, self._settings))
                return names if tickets[0].stage.round > 1 else names + followers
            case Hold(ticket):
                self._desk.decide(ticket.client, ticket.token, Verdict(outcome="held"))
            case Close(ticket, outcome, reason, advice):
                self._uploads.discard(ticket.token)
                self._desk.notices.advise(ticket.client, advice)
                self._desk.decide(ticket.client, ticket.token, Verdict(outcome=outcome, reason=reason))
                if outcome == "refused":
                    self._refusals.note(ticket.client, reason)
        return [ticket.client]

    async def _committed(self, commit: Commit) -> set[str]:
        head, total = self._ledger.head, self._config.rounds.total
        self._distribution.model_bytes_sent = 0
        await self._find_revoked()  # before the new version has a key that could be given away
        weights, difference = self._folder.weights(head.checkpoint), await self._ledger.difference()
        await self._distribution.release(head.id, head.round, weights, difference, self._config.server.compression)
        for ticket in commit.tickets:
            self._uploads.retire(ticket.token)
            self._desk.decide(ticket.client, ticket.token, Verdict(outcome="accepted"))
        clients = {ticket.client for ticket in commit.tickets}
        what = f"round {head.round}{f'/{total}' if total else ''}" if head.kind == "train" else head.kind
        facts = {"round": head.round, "total": total, "clients": len(clients), "metrics": head.metrics}
        extra = {"facts": {"event": "round" if head.kind == "train" else head.kind, **facts}}
        log.info("%s: %d clients  %s", what, len(clients), figures(head.metrics), extra=extra)
        self._watch(commit)
        return clients

    def _announce(self, told: set[str]) -> None:
        stage, desk = self._rounds.stage, self._desk
        if desk.latest is None or (desk.latest.version, desk.finished) != (stage.version, stage.job is None):
            was_finished = desk.finished
            desk.latest, desk.finished = self._distribution.releases[stage.version], stage.job is None
            self._distribution.retain(
                {stage.version, *(ticket.stage.version for ticket in self._rounds.tickets.values())}
            )
            self._distribution.broadcast(stage.version, desk.followers())
            for name in self._presence:
                if desk.finished or was_finished or desk.seats[name].heartbeat.follow:
                    desk.top_up(name)
                    told.add(name)
        for name in sorted(told):
            desk.tell(name)

    async def _find_revoked(self) -> None:
        for member in (self._gateway.by_name[row["name"]] for row in await self._store.read(membership.REVOKED)):
            if not member.revoked:
                self._gateway.revoke(member)
                self._events.put_nowait(Revoked(member.name))
                self._presence.left(member.name)

    async def _look_for_commands(self, stay: bool) -> None:
        """A commit looks too, so this serves only while none comes. A daemon that is leaving takes no more."""
        await self._find_revoked()
        running, budget = not self._desk.finished, self._ledger.budget
        asked = (stay or running) and await self._store.read(control.PENDING)
        if asked or (running and budget and budget.usage.barred):
            self._review = True
            self._events.put_nowait(Tick())

    async def _farewell(self) -> None:
        """Stay until all have heard of the end, or have had time to. A fetch that is moving is waited for."""
        await self.finished.wait()
        began, desk = self._clock(), self._desk
        patience = max(_FAREWELL, 3 * self._config.broker.heartbeat) * self._presence.slack
        while owed := [name for name in self._awaited() if not desk.seats[name].finished]:
            if not set(desk.progress).isdisjoint(owed):
                began = self._clock()
            if self._clock() >= (leave_at := began + patience):
                log.warning("%s did not hear that the run is over; --stay would wait", listing(sorted(owed)))
                break
            desk.spoke.clear()
            await within(leave_at - self._clock(), desk.spoke.wait())
        await within(_FAREWELL, self._link.flush())

    def _awaited(self) -> set[str]:
        return {*self._expected, *self._presence, *self._desk.progress}
