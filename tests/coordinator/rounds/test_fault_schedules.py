"""The state machine under seeded schedules of every fault, against a model of the database and the fleet."""

import random
from collections import Counter
from itertools import count

from msgspec.structs import replace

from fedmlx.causes import Cause
from fedmlx.config import parse
from fedmlx.coordinator.rounds.events import (
    Aborted,
    Assign,
    Close,
    Commit,
    Committed,
    Delivered,
    Gone,
    Hold,
    Link,
    Online,
    Plan,
    Refused,
    Revoked,
    Tick,
)
from fedmlx.coordinator.rounds.state_machine import Rounds

TOTAL = 6


class Crash(Exception):
    pass


class World:
    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        fewest = rng.randint(1, 3)
        rounds = {
            "min_clients": fewest,
            "max_clients": fewest + rng.randint(0, 3),
            "spare_clients": rng.randint(0, 2),
            "timeout": 50,
        }
        mode = {
            "mode": rng.choice(["sync", "buffered"]),
            "buffer": rng.randint(1, 5),
            "max_staleness": rng.randint(0, 3),
        }
        self.config = parse({"seed": seed, "rounds": rounds, "aggregation": mode})
        self.clients = [f"c{n}" for n in range(fewest + rng.randint(0, 4))]
        self.story = []
        self.tokens, self.now, self.stormy = map(str, count()), 0.0, True
        # What is durable, and so survives a crash.
        self.plan, self.assignments, self.verdicts, self.expected, self.commits = Plan(0, 1, "train"), {}, {}, set(), []
        self.restart()

    def restart(self):
        undecided = [
            replace(t, deadline=self.now + 50) for t in self.assignments.values() if t.token not in self.verdicts
        ]
        self.rounds = Rounds(self.config, self.plan, undecided, self.expected, self.tokens.__next__, self.now)

    def maybe_crash(self):
        if self.stormy and self.rng.random() < 0.03:
            raise Crash

    def decide(self, token, verdict):
        assert token not in self.verdicts, "an assignment got two verdicts"
        self.verdicts[token] = verdict

    def feed(self, event):
        while event:
            effects, event = self.rounds.handle(event, self.now, self.stormy and self.rng.random() < 0.3), None
            self.maybe_crash()
            self.expected = self.rounds.expected
            self.story.append((effects, self.expected))
            for effect in effects:
                match effect:
                    case Assign(assignments):
                        assert all(t.plan == self.plan for t in assignments), (
                            "a version was announced before it was durable"
                        )
                        assert not self.assignments.keys() & {t.token for t in assignments}
                        self.assignments |= {t.token: t for t in assignments}
                    case Hold(assignment):
                        assert not self.assignments[assignment.token].held
                        self.assignments[assignment.token] = assignment
                    case Close(assignment, outcome):
                        self.decide(assignment.token, outcome)
                    case Commit():
                        event = self.commit(effect)
            self.maybe_crash()
        working = Counter(t.client for t in self.rounds.assignments.values() if not t.held)
        assert max(working.values(), default=0) <= 1, "a client has two assignments at once"

    def commit(self, commit):
        self.maybe_crash()
        if self.stormy and self.rng.random() < 0.1:
            return Aborted((Refused(self.rng.choice(commit.assignments).token, Cause("revoked", "revoked")),))
        settings, fewest = self.config.aggregation, self.config.rounds.min_clients
        buffered = settings.mode == "buffered"
        assert commit.plan == self.plan
        assert len({t.client for t in commit.assignments}) >= (min(fewest, settings.buffer) if buffered else fewest)
        for assignment in commit.assignments:
            assert self.assignments[assignment.token].held
            assert self.plan.round - assignment.plan.round <= (settings.max_staleness if buffered else 0)
            self.decide(assignment.token, "accepted")
        self.commits.append(self.plan.round)
        self.plan = Plan(self.plan.version + 1, self.plan.round + 1, "train" if self.plan.round < TOTAL else None)
        return Committed(self.plan)

    def storm(self):
        rng = self.rng
        self.now += rng.choice([0, 0, 0.5, 3, 60])
        recent = list(self.assignments)[-8:] or ["unknown"]  # decided ones too: anything may arrive twice, or late
        client, token = rng.choice(self.clients), rng.choice(recent)
        events = [
            Online(client),
            Gone(client),
            Delivered(token),
            Refused(token, Cause("bad", "bad")),
            Revoked(client),
            Link(False),
            Link(True),
            Tick(),
        ]
        try:
            self.feed(rng.choices(events, [8, 2, 10, 2, 0.3, 0.5, 3, 2])[0])
        except Crash:
            self.restart()

    def calm(self):
        """Everyone comes back and answers, and the machine is woken only when it asks to be."""
        self.stormy = False
        for event in (Link(True), *map(Online, self.clients), Tick()):
            self.feed(event)
        for _ in range(500):
            if self.plan.job is None:
                return
            if pending := [t.token for t in self.rounds.assignments.values() if not t.held]:
                self.feed(Delivered(self.rng.choice(pending)))
            else:
                self.now = self.rounds.wake_at(self.now)
                assert self.now is not None, "the run hangs"
                self.feed(Tick())


def test_every_run_ends_with_each_round_once_and_a_verdict_for_each_assignment():
    seen = Counter()
    for seed in range(1000):
        world = World(seed)
        for _ in range(world.rng.randint(0, 200)):
            world.storm()
        world.calm()
        assert world.commits == list(range(1, TOTAL + 1)), seed
        assert world.verdicts.keys() == world.assignments.keys(), seed
        seen.update(world.verdicts.values())
    assert min(seen[verdict] for verdict in ("accepted", "refused", "not_needed")) > 500


def test_the_short_way_through_a_lull_decides_what_the_long_way_does(monkeypatch):
    def stories():
        for seed in range(100):
            world = World(seed)
            for _ in range(150):
                world.storm()
            world.calm()
            yield world.story

    short = list(stories())
    monkeypatch.setattr("fedmlx.coordinator.rounds.state_machine._Lull", lambda *fields: None)
    assert short == list(stories())
