"""What an agent does. It compares the coordinator's latest orders with what it has, and works on the difference."""

import asyncio
import logging
import math
from collections.abc import Callable, Coroutine, Hashable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from fedmlx.client.crashes import LOADING, Crashes
from fedmlx.client.home import Credentials, Home
from fedmlx.client.lanes.compute import answer
from fedmlx.client.lanes.transfers import COORDINATOR, Downloads
from fedmlx.client.outbox import Outbox, Reply
from fedmlx.client.session import Session
from fedmlx.client.training import Training
from fedmlx.concurrency import Tasks, race, stop, within
from fedmlx.privacy.local import LocalPrivacy
from fedmlx.protocol import abilities, packets
from fedmlx.protocol.envelope import BadPacket
from fedmlx.protocol.flow.requests import probe_slack
from fedmlx.protocol.invites import BrokerAccess, Invite
from fedmlx.protocol.keys import Identity
from fedmlx.protocol.limits import MAX_AWAITED, MISSED_HEARTBEATS, Allowance
from fedmlx.protocol.messages import (
    Activity,
    Assignment,
    Echo,
    Expired,
    Failure,
    Goodbye,
    Heartbeat,
    Message,
    Orders,
    Probe,
    Profile,
    Release,
    Want,
    Welcome,
)
from fedmlx.text import printable
from fedmlx.transport.link import Link, Status
from fedmlx.transport.transfer import Receiver, Sender

log = logging.getLogger(__name__)

_FIRST_RETRY = 1.0
_HELLO_INTERVAL = 4.0
_INQUIRE_AFTER = 3  # heartbeats with no answer. A coordinator that has lost a client's keys can answer only a hello.
_GOODBYE = 3.0  # seconds, which is long enough to wait out a limit on the rate


class _Step(NamedTuple):
    """Work goes on for as long as its activity and key are the ones that are called for."""

    activity: Activity
    key: Hashable = None
    run: Callable[[], Coroutine[Any, Any, None]] | None = None


class Worker:
    """With `strict`, an error in the task is raised. Otherwise it is reported, and the agent stays up.

    A simulation of thousands saves its disk by not having each of them `keep_model` once it has trained from it.
    `working` is told when the agent takes up an assignment, and when it has delivered it or given it up.
    `learn` is told the brokers that the coordinator announces, before the agent reports that it is ready.
    """

    def __init__(
        self,
        home: Home,
        credentials: Credentials,
        link: Link,
        training: Training,
        *,
        hardware: str,
        output: Path | None = None,
        strict: bool = False,
        keep_model: bool = True,
        working: Callable[[bool], None] = lambda working: None,
        privacy: LocalPrivacy | None = None,
        learn: Callable[[list[BrokerAccess]], None] = lambda brokers: None,
        crashes: Crashes | None = None,
    ) -> None:
        self._home, self._credentials, self._link, self._training = home, credentials, link, training
        self._output, self._strict, self._keep_model, self._learn = output, strict, keep_model, learn
        self._session = Session(
            Identity(credentials.keys),
            credentials.name,
            Invite.decode(credentials.invite),
            hardware,
            credentials.joined,
        )
        self._privacy, self._crashes = privacy or LocalPrivacy(), crashes or Crashes(None if strict else home)
        self._outbox, self._sender, self._tasks = Outbox(home, self._privacy, not strict), Sender(link), Tasks()
        self._receiver = Receiver(lambda _, message: self._send(message), self._echoes)
        self._downloads = Downloads(home, link, self._session.topics, training, self._receiver)
        self._clock = asyncio.get_running_loop().time
        self._welcome: Welcome | None = None  # the last one, which outlives its session so that training goes on
        self._orders = Orders()
        self._ready: str | None = None  # the profile that the model was matched against
        self._written: Hashable = None  # what `output` was made from
        self._step = _Step("idle")
        self._busy: asyncio.Task[None] | None = None
        self._beat_at, self._pause, self._rescheduled = math.inf, _FIRST_RETRY, asyncio.Event()
        self._heard_at, self._unanswered = self._clock(), 0
        self._nudges, self._complaints = Allowance(per_second=2, burst=5), Allowance(per_second=1 / 60, burst=3)
        self._expiries = Allowance(per_second=1 / 60, burst=10)  # a coordinator of 0.1 does not notice a copied home
        self._rest: str | None = None
        self._cut_off = False  # from the coordinator, so that there is no point in staying awake to deliver
        self._working, self._tell_working = False, working
        self.finished = asyncio.Event()

    def rest(self, reason: str | None) -> None:
        """Stop training and take no work, for a reason that the coordinator shows. With None, work again."""
        if reason != self._rest:
            self._rest = reason
            self._reconcile()
            if self._session.welcome is not None:
                self._speak()

    def _echoes(self, peer: str) -> bool:
        return self._welcome is not None and abilities.PROBES in self._welcome.can

    def _shortfall(self, needs: list[str]) -> str | None:
        theirs = self._welcome.version if self._welcome else None
        reason = abilities.shortfall(needs, abilities.OWN, abilities.version(), theirs)
        return printable(reason.words) if reason else None

    @property
    def _resting(self) -> str | None:
        delivered = self._step.activity != "training" and all(entry.held for entry in self._outbox.entries.values())
        if delivered and self._privacy.spent(self._outbox.noised):
            return "it has sent its --max-updates"
        return self._rest or self._crashes.resting

    async def run(self, stay: bool) -> None:
        self._leaving = asyncio.Event() if stay else self.finished
        topics, own = self._session.topics, self._session.identity.public.id
        self._link.subscribe(topics.client(own))
        link = asyncio.create_task(self._link.run(will=(topics.coordinator, packets.will(own))))

        async def linked() -> None:
            await asyncio.shield(link)  # which must outlast the rest, to carry the goodbye

        try:
            await race(
                linked(), self._listen(), self._repeat(), self._sender.run(), self._tasks.run(), self._leaving.wait()
            )
        finally:
            try:
                self._send(Goodbye(None if self._strict else self._crashes.fatal))
                await within(_GOODBYE, self._link.flush())
            finally:
                await stop(link)

    def _send(self, message: Message) -> None:
        if self._session.welcome is not None or message is self._session.hello:
            self._link.publish(self._session.topics.coordinator, self._session.pack(message))

    async def _listen(self) -> None:
        while True:
            item = await self._link.inbox.get()
            if item is Status.UP:
                self._heard_at = self._clock()
                self._speak()
                self._receiver.reconnected()
            elif item == packets.NUDGE_PACKET and self._nudges.spend(1, self._clock()):
                self._speak()
                self._receiver.doubt(COORDINATOR)  # which nudges everyone when its own connection is new
            elif isinstance(item, Status):
                self._beat_at, self._cut_off = math.inf, True
                self._reconcile()
            elif packets.kind(item) == packets.CHUNK:
                if await self._receiver.deliver([item, *self._link.inbox.further_chunks()]):
                    self._heard()  # a verified chunk is a sign of life too
            elif item != packets.NUDGE_PACKET:
                try:
                    if message := self._session.open(item):
                        self._hear(message)
                except BadPacket as error:
                    if self._complaints.spend(1, self._clock()):
                        log.warning("ignored a packet that is not the coordinator's: %s", printable(str(error)))

    def _heard(self) -> None:
        self._heard_at, self._unanswered = self._clock(), 0
        if self._cut_off:
            self._cut_off = False
            self._reconcile()

    def _hear(self, message: Message) -> None:
        self._heard_at, self._cut_off, self._unanswered = self._clock(), False, 0
        match message:
            case Welcome():
                self._welcome = message
                self._link.pace(message.max_rate)
                self._space_probes()
                if not self._credentials.joined:
                    self._credentials = msgspec.structs.replace(self._credentials, joined=True)
                    self._home.save(self._credentials)
                    log.info("joined as %s", self._credentials.name)
                self._speak()
            case Expired():
                if not self._expiries.spend(1, self._clock()) and self._complaints.spend(1, self._clock()):
                    log.warning("the coordinator keeps ending this session; does a copy of this home run elsewhere?")
                self._speak()
            case Orders():
                if message.requires != self._orders.requires and (shortfall := self._shortfall(message.requires)):
                    log.warning("no work will come: %s", shortfall)
                self._tell_owner(message)
                self._orders = message
                self._space_probes()
                self._outbox.settle(message.verdicts)
            case Want() if source := self._outbox.source(message.blob):
                self._sender.send(self._session.topics.coordinator, source, message.chunks)
            case Probe():
                self._sender.then(partial(self._send, Echo(blob=message.blob, number=message.number)))
            case Echo():
                self._receiver.echoed(COORDINATOR, message)
        self._reconcile()

    def _space_probes(self) -> None:
        if welcome := self._welcome:
            self._receiver.requests.slack = self._orders.slack * probe_slack(welcome.heartbeat, welcome.max_rate)

    def _tell_owner(self, orders: Orders) -> None:
        if (dropped := self._orders.assignment) and self._step.activity == "training":
            verdict = orders.verdicts.get(dropped.token)
            if verdict and verdict.outcome == "not_needed":
                log.info("round %d: training is cut short: %s", dropped.round, printable(verdict.reason))
        if orders.notice and orders.notice != self._orders.notice and not self._strict:  # a simulation has one log
            log.warning("the coordinator says of %s: %s", self._credentials.name, printable(orders.notice))

    def _speak(self) -> None:
        """Say how things stand now, and again soon in case that is lost."""
        self._pause = _FIRST_RETRY
        self._beat()

    def _beat(self) -> None:
        welcome = self._session.welcome
        if self._leaving.is_set():
            return  # the goodbye says it all, and the coordinator waits for it so as not to expect this client again
        if welcome is None:
            self._send(self._session.hello)
        else:
            secret = self._privacy.stricter(assigned.secrecy if (assigned := self._orders.assignment) else None)
            self._send(
                Heartbeat(
                    ready=self._ready,
                    awaiting=list(self._outbox.entries)[-MAX_AWAITED:],
                    activity=self._step.activity,
                    progress={} if secret or not assigned else self._training.progress,
                    follow=self._output is not None,
                    resting=self._resting,
                    version=abilities.version(),
                    can=list(abilities.OWN),
                    fetching=self._receiver.position,
                    trouble=self._crashes.cause,
                    accepted=self._outbox.last_accepted,
                )
            )
            self._offer(welcome)
        self._pause = min(self._pause, welcome.heartbeat if welcome else _HELLO_INTERVAL)
        self._beat_at = self._clock() + self._pause * self._orders.slack
        self._pause *= 2
        self._rescheduled.set()

    def _offer(self, welcome: Welcome) -> None:
        for message in self._outbox.offers(welcome.profile.chunk_size):
            self._send(message)

    async def _repeat(self) -> None:
        while True:
            self._rescheduled.clear()
            wait = self._beat_at - self._clock()
            if await within(None if wait == math.inf else wait, self._rescheduled.wait()) or self._beat_at == math.inf:
                continue
            silence = self._clock() - self._heard_at
            patience = MISSED_HEARTBEATS * self._welcome.heartbeat if self._welcome else _HELLO_INTERVAL
            if (silent := silence > max(patience, _HELLO_INTERVAL) * self._orders.slack) and not self._cut_off:
                self._cut_off = True
                self._reconcile()
            if silent:
                self._link.move_on()
            self._unanswered += 1
            if self._session.welcome and self._unanswered >= _INQUIRE_AFTER:
                self._link.publish(self._session.topics.coordinator, self._session.inquiry())
            if silent and self._complaints.spend(3, self._clock()):
                log.warning(
                    "the broker is there, but the coordinator has not answered for %.0f s; is it running?", silence
                )
            self._beat()

    def _next(self) -> _Step:
        welcome, orders, outbox = self._welcome, self._orders, self._outbox
        if welcome is None:
            return _Step("idle")
        if self._ready != welcome.profile.content:
            return _Step("preparing", welcome.profile.id, partial(self._prepare, welcome))
        if unsealed := outbox.unsealed(size := welcome.profile.chunk_size):
            return _Step("uploading", (unsealed[0], size), partial(outbox.seal, unsealed[0], size))
        assignment = orders.assignment if orders.assignment and orders.assignment.token not in outbox.entries else None
        if self._rest is not None:
            assignment = None
        if assignment and self._step[:2] == ("training", (assignment.token, self._ready)):
            return self._step  # nothing that comes up meanwhile is worth starting again for
        if self._privacy.spent(outbox.noised):
            assignment = None
        if assignment and (shortfall := self._shortfall(abilities.of_assignment(assignment))):
            return _Step("uploading", assignment.token, partial(self._decline, assignment, shortfall))
        if release := assignment.model if assignment else orders.latest:
            if self._downloads.model != release.blob.content:
                broadcast = assignment.broadcast if assignment else orders.broadcast
                fetch = partial(self._downloads.fetch_model, release, broadcast)
                return _Step("fetching", (release.blob.id, broadcast), fetch)
            if self._output and self._written != (
                made_from := (release.blob.content, release.round, outbox.state_changes)
            ):
                return _Step("fetching", made_from, partial(self._write, self._output, release, made_from))
        if not all(entry.held for entry in outbox.entries.values()):
            return _Step("uploading")
        if assignment:
            return _Step("training", (assignment.token, self._ready), partial(self._perform, assignment, size))
        over = orders.finished and not outbox.entries and (self._output is None or orders.latest is not None)
        return _Step("finished" if over else "idle" if self._resting is None else "resting")

    def _reconcile(self) -> None:
        step, before = self._next(), self._step
        assigned = self._orders.assignment is not None and self._resting is None
        owed = (assigned or step.activity == "uploading") and not self._cut_off
        if (working := owed or step.activity == "training") != self._working:
            self._working = working
            self._tell_working(working)
        if step[:2] == before[:2]:
            return
        if self._busy:
            self._busy.cancel()
        self._step, self._busy = step, self._tasks.spawn(self._take(step.run)) if step.run else None
        if step.activity == "finished":
            log.info("the run is over")
            self.finished.set()
            self._speak()
        else:
            self.finished.clear()

    async def _take(self, run: Callable[[], Coroutine[Any, Any, None]]) -> None:
        await run()
        self._step, self._busy = _Step(self._step.activity, "done"), None
        self._reconcile()
        if self._busy is not None:
            return
        # The next move is the coordinator's.
        if self._step.activity == "uploading" and (welcome := self._session.welcome) and self._beat_at < math.inf:
            self._offer(welcome)  # which says it all. A heartbeat follows if that is lost.
            self._pause = _FIRST_RETRY
            self._beat_at = min(self._beat_at, self._clock() + _FIRST_RETRY * self._orders.slack)
            self._rescheduled.set()
        else:
            self._speak()

    async def _prepare(self, welcome: Welcome) -> None:
        fetch, self._ready = self._downloads.fetch, None
        profile = msgspec.msgpack.decode((await fetch(welcome.profile, self._home.profile)).read_bytes(), type=Profile)
        key = welcome.profile.content
        self._learn(profile.brokers)
        async with self._crashes.during(LOADING):
            await self._training.prepare(key, profile, self._output, partial(fetch, welcome.base, self._home.base))
        self._ready = key

    async def _write(self, output: Path, release: Release, made_from: Hashable) -> None:
        async with self._crashes.during("writing its output"):
            state = await self._outbox.state(or_held=False)
            await self._training.export(self._home.model, state, output, release.round)
        self._written = made_from

    async def _decline(self, assignment: Assignment, reason: str) -> None:
        log.warning("round %d: %s", assignment.round, reason)
        await self._outbox.add(Reply(assignment.round, Failure(token=assignment.token, error=reason)), 0)

    async def _perform(self, assignment: Assignment, chunk_size: int) -> None:
        async with self._crashes.during("training", assignment.round):
            state = await self._outbox.state(or_held=True)
            made = await answer(assignment, self._training, self._home.model, state, self._privacy, self._strict)
        await self._outbox.add(made, chunk_size)
        if not self._keep_model:
            self._downloads.drop_model()
