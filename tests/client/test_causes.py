"""Every failure, rest and trouble of an agent travels as a code beside its words."""

import asyncio
import sys
from datetime import datetime

import pytest
from msgspec.structs import replace

from fedmlx import FedmlxError, Task
from fedmlx.causes import Cause
from fedmlx.client import conditions
from fedmlx.learning.datasets import Unusable
from fedmlx.privacy.local import LocalPrivacy
from fedmlx.protocol import envelope
from fedmlx.protocol.messages import KINDS, Failure, Goodbye, Heartbeat, Secrecy, Update
from tests.client.test_agent import killed
from tests.client.test_crashes import crash
from tests.support import linear
from tests.support.rig import rig, until, virtual

ALONE = linear.config(3, rounds={"min_clients": 1})
WITHHELD = ("it has no update that its privacy allows; its own log says why", Cause("withheld"))


def sent(fleet, kind):
    """The messages of one kind that have reached the broker, opened with the coordinator's keys."""
    identity = fleet.run.store.folder.identity
    return [
        envelope.unseal(packet, identity).message() for _, packet in fleet.broker.traffic if packet[1] == KINDS[kind]
    ]


async def first_failure(fleet):
    failure, *_ = await until(lambda: sent(fleet, Failure))
    return failure.error, failure.cause


async def first_rest(fleet):
    beat, *_ = await until(lambda: [beat for beat in sent(fleet, Heartbeat) if beat.resting])
    return beat.resting, beat.resting_cause


def raising(error):
    def train(model, data, context):
        raise error

    return Task(linear.model, train=train)


def weighing(examples):
    return Task(linear.model, linear.loss, weight=lambda data: examples)


@pytest.mark.parametrize(
    ("task", "words", "cause"),
    [
        (raising(KeyError("x")), "its task raised KeyError: 'x'", Cause("task_raised", values={"error": "KeyError"})),
        (raising(SystemExit(3)), "its task called sys.exit(3)", Cause("task_exited")),
        (raising(FedmlxError("two\nlines")), "two lines", Cause("task_mistake")),
        (raising(Unusable("no labels")), "no labels", Cause("unusable_data")),
        (weighing(0), "it has no examples to train on; check its data", Cause("no_examples")),
        (weighing(-2), "it claims -2 examples", Cause("bad_count", values={"examples": -2})),
        (weighing(10**30), f"it claims {10**30} examples", Cause("bad_count")),  # more than a message can hold
    ],
)
@pytest.mark.parametrize("own_noise", [False, True])
@virtual
async def test_a_failure_has_its_code_unless_the_client_adds_its_own_noise(tmp_path, task, words, cause, own_noise):
    async with rig(tmp_path, ALONE) as fleet:
        await fleet.agent("a", task=task, floor=LocalPrivacy(1, 1) if own_noise else None)
        error, coded = await first_failure(fleet)
    if own_noise:
        assert (error, coded) == WITHHELD
    else:
        assert error.startswith(words) and coded == cause


@virtual
async def test_an_update_that_an_earlier_agent_left_with_too_little_noise_is_withheld(tmp_path):
    async with rig(tmp_path, ALONE) as fleet:
        fleet.broker.meddle = lambda topic, packet: [packet] * (packet[1] != KINDS[Update])
        first = await fleet.agent("a")
        await until(lambda: sent(fleet, Update))
        await killed(fleet, first)
        await fleet.agent("a", floor=LocalPrivacy(1, 1))
        assert await first_failure(fleet) == WITHHELD


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"requires": ["secure"]}, Cause("upgrade_needed", values={"requires": "secure"})),
        ({"job": "evaluate", "secrecy": Secrecy(1)}, Cause("job_not_private", values={"job": "evaluate"})),
    ],
)
@virtual
async def test_an_assignment_that_the_agent_turns_down_has_its_code(tmp_path, change, cause):
    async with rig(tmp_path, ALONE) as fleet:
        session = (await fleet.agent("a")).worker._session

        def altered(packet, honest=session.open):
            given = getattr(message := honest(packet), "assignment", None)
            return replace(message, assignment=replace(given, **change)) if given else message

        session.open = altered
        assert (await first_failure(fleet))[1] == cause


@virtual
async def test_a_client_that_has_sent_its_last_update_rests_with_a_code(tmp_path):
    async with rig(tmp_path, ALONE) as fleet:
        await fleet.agent("a", floor=LocalPrivacy(0.01, 1, max_updates=1))
        assert await first_rest(fleet) == ("it has sent its --max-updates", Cause("max_updates_sent"))


@pytest.mark.parametrize(
    ("settings", "words", "cause"),
    [
        ((True, None, None), "on battery", Cause("on_battery")),
        (
            (False, "22:00-7:00", None),
            "outside its hours, 22:00-07:00",
            Cause("outside_hours", values={"hours": "22:00-07:00"}),
        ),
        (
            (False, None, "1GB"),
            "the task took 2 GB, over its memory cap of 1 GB",
            Cause("over_memory_cap", values={"cap": 1_073_741_824}),
        ),
    ],
)
@virtual
async def test_a_lent_machine_rests_with_a_code(tmp_path, monkeypatch, settings, words, cause):
    monkeypatch.setattr(conditions, "_on_battery", lambda: True)
    monkeypatch.setattr(conditions, "_now", lambda: datetime(2025, 1, 1, 12))
    monkeypatch.setattr(conditions.hardware, "peak_memory", lambda: 2**31)
    monkeypatch.setattr(conditions.hardware, "idle_memory", lambda: 0)
    async with rig(tmp_path, ALONE) as fleet:
        fleet.spawn(conditions.Conditions(*settings).watch((await fleet.agent("a", seconds=5)).worker.rest))
        assert await first_rest(fleet) == (words, cause)


@virtual
async def test_an_agent_that_follows_crashes_gives_codes_for_its_trouble_and_its_rest(tmp_path):
    async with rig(tmp_path, ALONE) as fleet:
        for _ in range(2):
            await crash(fleet, await fleet.agent("c", seconds=1))
        await fleet.agent("c")
        rest = await first_rest(fleet)
        beat = next(beat for beat in sent(fleet, Heartbeat) if beat.resting)
    assert rest == ("its agent keeps dying while training", Cause("agent_keeps_dying", values={"doing": "training"}))
    assert beat.trouble.startswith("its agent died while training in round 1, 2 times in a row.")
    assert beat.trouble_cause == Cause("agent_died", values={"doing": "training", "round": 1, "crashes": 2})


@pytest.mark.parametrize(
    ("model", "code", "values"),
    [
        (lambda: sys.exit("patient 17"), "agent_exited", {}),
        (lambda: {}["patient 17"], "agent_raised", {"error": "KeyError"}),
    ],
)
@virtual
async def test_an_agent_that_must_stop_says_goodbye_with_a_code_and_nothing_of_its_data(tmp_path, model, code, values):
    async with rig(tmp_path, ALONE) as fleet:
        await asyncio.gather(await fleet.agent("a", task=Task(model, linear.loss)), return_exceptions=True)
        (goodbye,) = sent(fleet, Goodbye)
    assert goodbye.trouble.startswith("its agent stopped") and "patient" not in goodbye.trouble
    assert goodbye.cause == Cause(code, values={"doing": "loading its model and data", **values})
