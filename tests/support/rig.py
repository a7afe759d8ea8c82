"""The real coordinator and agents in virtual time, with members whose every word a test can dictate."""

import asyncio
import functools
import sqlite3
from contextlib import asynccontextmanager, closing

import numpy as np
import safetensors.numpy

from fedmlx import files, parameters
from fedmlx.client.home import Home
from fedmlx.client.session import Session
from fedmlx.client.training import Training
from fedmlx.client.worker import Worker
from fedmlx.concurrency import stop
from fedmlx.config import parse
from fedmlx.coordinator import reports
from fedmlx.coordinator.api import open_run
from fedmlx.coordinator.daemon import open_daemon
from fedmlx.coordinator.storage import membership
from fedmlx.coordinator.storage.folder import StateFolder
from fedmlx.protocol import packets
from fedmlx.protocol.blobs import Source
from fedmlx.protocol.invites import BrokerAccess
from fedmlx.protocol.keys import Identity
from fedmlx.protocol.messages import Heartbeat, Orders, Update, Want, Welcome
from fedmlx.simulation.clock import VirtualLoop
from fedmlx.transport.memory import MemoryBroker
from tests.support import linear


def virtual(test):
    """Run an async test on a virtual clock, on which a hang costs moments."""

    @functools.wraps(test)
    def run(*arguments, **fixtures):
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            runner.run(asyncio.wait_for(test(*arguments, **fixtures), 5000))

    return run


def query(state, sql):
    with closing(sqlite3.connect(state / "fedmlx.db")) as db, db:
        return db.execute(sql).fetchall()


def bits(state):
    return {name: np.array(value).tobytes() for name, value in parameters(state).items()}


async def until(condition):
    while not (found := condition()):
        await asyncio.sleep(0.05)
    return found


class TappedBroker(MemoryBroker):
    """Records all traffic, and passes on what `meddle(topic, packet)` makes of it."""

    def __init__(self):
        super().__init__()
        self.traffic = []
        self.meddle = lambda topic, packet: [packet]

    def publish(self, topic, packet):
        self.traffic.append((topic, packet))
        for meddled in self.meddle(topic, packet):
            self.inject(topic, meddled)

    def inject(self, topic, packet):
        super().publish(topic, packet)


class SlowTraining(Training):
    seconds = 0

    async def perform(self, *arguments):
        self.performed = getattr(self, "performed", 0) + 1
        await asyncio.sleep(self.seconds)
        return await super().perform(*arguments)


class Rig:
    def __init__(self, folder, task):
        self.folder, self.state, self.task, self.broker = folder, folder / "state", task, TappedBroker()
        self._tasks = []

    def spawn(self, coroutine):
        self._tasks.append(asyncio.create_task(coroutine))
        return self._tasks[-1]

    @asynccontextmanager
    async def coordinator(self, config, stay=False, link=None):
        settings = parse(config)
        async with open_run(self.task, settings, StateFolder(self.state, durable=False)) as self.run:
            self.link = link or self.broker.link()
            async with open_daemon(self.run, self.link) as self.daemon:
                self.running = asyncio.create_task(self.daemon.run(stay))
                self.topics = self.daemon.fleet.gateway.topics
                try:
                    yield
                finally:
                    await stop(self.running)

    async def invite(self, uses=1, seconds=3600):
        return await membership.invite(self.run.store, BrokerAccess("memory"), uses, seconds)

    async def agent(
        self,
        name,
        data=None,
        *,
        task=None,
        seconds=0,
        invite=None,
        output=None,
        stay=False,
        home=None,
        floor=None,
        link=None,
        batch_size=None,
    ):
        """A real agent. The returned asyncio task also carries its `link` and `training`."""
        home = Home(self.folder / (home or f"home-{name}"), durable=False)
        files.private_folder(home.outbox)
        credentials = home.credentials(
            invite or (None if (home.path / "client.json").exists() else await self.invite()), name
        )
        link, training = (
            link or self.broker.link(),
            SlowTraining(task or self.task, linear.SHARDS[name] if data is None else data, name, None, batch_size),
        )
        training.seconds = seconds
        worker = Worker(home, credentials, link, training, hardware="test", output=output, privacy=floor)
        running = self.spawn(worker.run(stay))
        running.link, running.training, running.worker = link, training, worker
        return running

    async def puppet(self, name, invite=None, **says):
        puppet = Puppet(self, name, invite or await self.invite())
        await puppet.join(**says)
        return puppet

    async def history(self):
        return await reports.history(self.run.store)

    async def cohorts(self):
        return ["".join(client["name"] for client in row["clients"]) for row in await self.history()]

    async def weights(self):
        """Once the run is over."""
        await self.running
        return linear.vector((await self.run.result()).model)

    async def refusals(self):
        await asyncio.sleep(1.5)
        return query(self.state, "SELECT client, reason, count FROM refusals")

    def rounds_done(self):
        return self.run.head.round


@asynccontextmanager
async def rig(folder, config=None, task=linear.task):
    """With a `config`, its coordinator is running."""
    made = Rig(folder, task)
    try:
        if config is None:
            yield made
        else:
            async with made.coordinator(config):
                yield made
    finally:
        await stop(*made._tasks)


def tensors(**changes):
    """An update to the linear model. A tensor that is None is left out."""
    content = {"weight": np.full((1, 3), 0.25, np.float32), "bias": np.full(1, 0.25, np.float32)} | changes
    return safetensors.numpy.save({name: value for name, value in content.items() if value is not None})


class Puppet:
    """A member with real keys that does only what it is told."""

    def __init__(self, rig, name, invite):
        self.session, self.link, self._sources = Session(Identity(), name, invite), rig.broker.link(), {}
        self.link.subscribe(self.session.topics.client(self.session.identity.public.id))
        rig.spawn(self.link.run())

    def send(self, message):
        self.link.publish(self.session.topics.coordinator, packet := self.session.pack(message))
        return packet

    async def receive(self, wanted):
        while True:
            packet = await self.link.inbox.get()
            message = self.session.open(packet) if isinstance(packet, bytes) and packet[1] > packets.NUDGE else None
            if isinstance(message, Want) and message.blob in self._sources:
                for number in message.chunks:
                    self.link.publish(self.session.topics.coordinator, self._sources[message.blob].packet(number))
            if wanted(message):
                return message

    async def join(self, **says):
        await asyncio.sleep(0.01)
        self.send(self.session.hello)
        self.profile = (await self.receive(lambda message: isinstance(message, Welcome))).profile
        self.beat(**says)

    def beat(self, *awaiting, **fields):
        return self.send(Heartbeat(ready=self.profile.content, awaiting=list(awaiting), **fields))

    async def assignment(self):
        return (await self.receive(lambda message: isinstance(message, Orders) and message.assignment)).assignment

    def update(self, assignment, content=None, **fields):
        source = Source.of(content or tensors(), self.profile.chunk_size)
        self._sources[source.id] = source
        usual = {
            "token": assignment.token,
            "version": assignment.model.version,
            "examples": 10,
            "blob": source.manifest,
        }
        return Update(**usual | fields)

    async def verdict(self, token):
        orders = await self.receive(lambda message: isinstance(message, Orders) and token in message.verdicts)
        return orders.verdicts[token]
