"""Requests as a 0.1 agent makes them: with `again`, the first eight chunks that it lacks."""

from fedmlx.protocol.flow.legacy_retries import LegacyRetries
from fedmlx.protocol.messages import Want


def begun(chunks=8):
    retries = LegacyRetries(b"", 0)

    def ask(now, numbers, again=True):
        return retries.sift(Want(b"", list(numbers), again), now)

    assert ask(0, range(chunks), again=False) == (list(range(chunks)), False)
    return ask


def test_what_is_merely_slow_is_not_sent_again_however_long_it_takes():
    ask = begun(32)
    for arrived in range(20):
        assert ask(20 * arrived + 2, range(arrived, arrived + 8)) == ([], False)
    assert ask(400, range(28, 36), again=False) == ([32, 33, 34, 35], False)


def test_what_was_overtaken_is_sent_again_once():
    ask = begun()
    assert ask(2, [1, 4, 5, 6, 7, 8, 9, 10]) == ([1, 8, 9, 10], True)
    assert ask(6, [1, 5, 6, 7, 8, 9, 10, 11]) == ([11], False)


def test_a_lost_tail_is_sent_again_after_a_long_time_without_progress():
    ask = begun()
    assert [ask(now, [6, 7]) for now in (2, 31, 32, 34)] == [([], False), ([], False), ([6, 7], True), ([], False)]


def test_a_fetch_that_begins_anew_is_served_at_once():
    assert begun()(1, range(8), again=False) == (list(range(8)), True)
