"""The state machine alone: events in, effects out."""

from itertools import count

from fedmlx.causes import Cause
from fedmlx.config import parse
from fedmlx.coordinator.rounds.events import (
    Aborted,
    Assign,
    Close,
    Commit,
    Committed,
    Configured,
    Delivered,
    Gone,
    Halted,
    Link,
    Online,
    Plan,
    Refused,
    Revoked,
    Tick,
)
from fedmlx.coordinator.rounds.state_machine import GRACE, Rounds


class Machine:
    def __init__(self, online="", assignments=(), expected="", number=1, seed=0, aggregation=(), **rounds):
        config, tokens = (
            parse({"seed": seed, "rounds": rounds, "aggregation": dict(aggregation)}),
            map(str, count(100 * number)),
        )
        self.rounds = Rounds(config, Plan(number, number, "train"), assignments, expected, tokens.__next__, 0)
        self.config, self.now, self.effects = config, 0, []
        self.feed(Link(up=True), *map(Online, online))

    def feed(self, *events, at=None):
        self.now = self.now if at is None else at
        self.effects = [effect for event in events for effect in self.rounds.handle(event, self.now)]
        return self

    def assignment(self, client):
        return next(t for t in self.rounds.assignments.values() if t.client == client and not t.held)

    def deliver(self, clients):
        return self.feed(*(Delivered(self.assignment(client).token) for client in clients))

    def commit(self):
        number = self.rounds.plan.round + 1
        return self.feed(Committed(Plan(number, number, "train")))

    def _clients(self, kind):
        return "".join(t.client for effect in self.effects if isinstance(effect, kind) for t in effect.assignments)

    drawn = property(lambda self: self._clients(Assign))
    committing = property(lambda self: self._clients(Commit))
    closed = property(lambda self: {e.assignment.client: e.outcome for e in self.effects if isinstance(e, Close)})
    waiting = property(lambda self: self.rounds.waiting_for(self.now).words)


def test_events_in_a_batch_do_not_overfill_a_round():
    machine = Machine("abcd", start_with=4, max_clients=2, spare_clients=2)
    first, second = (machine.rounds.handle(Delivered(machine.assignment(name).token), 0, more=True) for name in "ab")
    assert not isinstance(first[-1], Commit) and [assignment.client for assignment in second[-1].assignments] == [
        "a",
        "b",
    ]


def test_round_one_waits_for_start_with_and_says_so():
    machine = Machine("ab", start_with=3)
    assert (machine.drawn, machine.waiting) == ("", "1 more client (2 online; 0 updates held)")
    assert machine.feed(Online("c")).drawn == "abc"


def test_a_round_commits_in_name_order_once_all_have_answered():
    machine = Machine("abc", start_with=3)
    assert not machine.deliver("ca").committing and machine.waiting == "updates from b"
    assert machine.deliver("b").committing == "abc" and machine.waiting.startswith("the coordinator to fold")


def test_a_repeated_delivery_counts_once():
    machine = Machine("ab")
    token = machine.assignment("a").token
    assert len(machine.feed(Delivered(token), Delivered(token)).effects) == 1


def test_a_round_does_not_wait_for_a_client_that_is_gone():
    machine = Machine("abc", start_with=3).deliver("ab")
    assert machine.feed(Gone("c")).committing == "ab"
    assert machine.commit().closed == {"c": "not_needed"}


def test_a_client_that_comes_back_in_time_keeps_its_assignment():
    machine = Machine("abc", start_with=3).feed(Gone("c"), Online("c"))
    assert not machine.drawn and machine.deliver("abc").committing == "abc"


def test_a_round_commits_at_the_timeout_with_enough_updates():
    machine = Machine("abc", start_with=3, timeout=50).deliver("ab")
    assert machine.rounds.wake_at(0) == 50 and not machine.feed(Tick(), at=49).committing
    assert machine.feed(Tick(), at=50).committing == "ab"


def test_short_of_its_minimum_a_round_keeps_what_it_holds_and_asks_others():
    machine = Machine("ab", timeout=50).deliver("a").feed(Tick(), at=50)
    assert machine.waiting == "1 more client (2 online; 1 updates held; past the timeout: b)"
    assert machine.feed(Online("c")).drawn == "c"
    assert machine.deliver("c").committing == "ac"


def test_spare_clients_let_a_round_leave_out_the_slowest():
    machine = Machine("abcd", start_with=4, max_clients=3, spare_clients=1)
    assert machine.drawn == "abcd" and machine.deliver("dab").committing == "abd"


def test_a_late_joiner_takes_part_from_the_next_round():
    machine = Machine("abc")
    assert machine.drawn == "ab" and machine.deliver("ab").commit().drawn == "abc"


def test_the_draw_depends_on_the_seed_and_the_round_but_not_on_who_came_first():
    def drawn(order="abcdefghij", **settings):
        machine = Machine(expected=order, max_clients=3, **settings)
        return machine.feed(*map(Online, order)).drawn

    assert drawn() == drawn("jihgfedcba")
    assert len({drawn(), drawn(seed=1), drawn(number=2)}) == 3


def test_a_refused_client_is_asked_again_after_ever_longer_rests():
    machine, rests = Machine("ab").deliver("a"), []
    for _ in range(4):
        assert not machine.feed(Refused(machine.assignment("b").token, Cause("nan", "NaN"))).drawn
        rests.append(machine.rounds.wake_at(machine.now) - machine.now)
        assert machine.feed(Tick(), at=machine.now + rests[-1]).drawn == "b"
    assert rests == [1, 2, 4, 8]


def test_revoking_voids_a_held_update():
    machine = Machine("abc", start_with=3).deliver("ac")
    assert machine.feed(Revoked("c")).closed == {"c": "refused"}
    assert machine.deliver("b").committing == "ab"


def test_an_aborted_commit_keeps_the_other_updates():
    machine = Machine("abc", start_with=3)
    token = machine.assignment("c").token
    assert machine.deliver("abc").feed(Aborted((Refused(token, Cause("revoked", "revoked")),))).committing == "ab"


def test_after_a_restart_the_draw_waits_for_those_who_were_online_but_not_for_ever():
    assert Machine("abc", expected="abc", number=2).drawn == "abc"
    machine = Machine("ab", expected="abc", number=2)
    assert (machine.drawn, machine.waiting) == ("", "c to reconnect")
    assert machine.feed(Tick(), at=GRACE).drawn == "ab"


def test_time_without_a_broker_does_not_count_against_a_deadline():
    machine = Machine("abc", start_with=3, timeout=100).deliver("ab").feed(Link(up=False), at=10)
    assert not machine.feed(Tick(), Link(up=True), *map(Online, "abc"), at=1000).committing
    assert machine.rounds.wake_at(1000) == 1090


def test_a_pause_and_a_spent_budget_reach_the_rounds_as_events():
    machine = Machine("ab", start_with=3)
    assert not machine.feed(Configured(machine.config, paused=True), Online("c"), Online("d")).drawn
    assert machine.rounds.waiting_for(0).code == "paused"
    assert machine.feed(Configured(machine.config, barred=frozenset("b"))).drawn == "acd"


def test_a_halt_drops_all_work_and_refuses_nobody():
    machine = Machine("abc", start_with=3, max_clients=2, spare_clients=1).deliver("ab")
    machine.feed(Configured(machine.config, paused=True), Halted())
    assert machine.closed == dict.fromkeys("abc", "not_needed") and not machine.drawn
    assert machine.feed(Configured(machine.config)).drawn == "abc"


BUFFERED = {"mode": "buffered", "buffer": 3, "max_staleness": 1}


def test_in_buffered_mode_a_client_trains_again_at_once_with_a_new_seed():
    machine = Machine("ab", aggregation=BUFFERED)
    first = machine.assignment("a")
    assert machine.deliver("a").drawn == "a"
    assert machine.assignment("a").plan == first.plan and machine.assignment("a").seed != first.seed


def test_one_fast_client_cannot_fill_a_buffer_alone():
    machine = Machine("ab", aggregation=BUFFERED).deliver("a").deliver("a").deliver("a")
    assert not machine.committing and not machine.drawn
    assert machine.deliver("b").committing == "aaab"


def test_work_past_max_staleness_is_dropped():
    machine = Machine("abc", start_with=3, aggregation=BUFFERED)
    assert not machine.deliver("ab").deliver("a").commit().closed
    machine.deliver("ab").deliver("a").commit()
    assert machine.closed == {"c": "not_needed"} and "c" in machine.drawn
