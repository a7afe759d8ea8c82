"""The one mechanism that keeps each of an agent's lanes at the step which is called for."""

import asyncio

from fedmlx.client.lanes import Lane, Step
from fedmlx.concurrency import Tasks
from tests.support.rig import virtual


def lane_and_steps():
    """A lane, a maker of steps that each take 10 s, and what has happened by the second."""
    happened, clock = [], asyncio.get_running_loop().time

    def step(key):
        async def run():
            happened.append((round(clock()), f"{key} starts"))
            await asyncio.sleep(10)

        return Step("fetching", key, run)

    return Lane(Tasks(), lambda: happened.append((round(clock()), "done"))), step, happened


async def follow_each_second(lane, *steps):
    for step in steps:
        lane.follow(step)
        await asyncio.sleep(1)
    await asyncio.sleep(20)


@virtual
async def test_a_step_that_is_called_for_again_goes_on_and_once_done_can_be_taken_anew():
    lane, step, happened = lane_and_steps()
    await follow_each_second(lane, step("a"), step("a"))
    await follow_each_second(lane, step("a"))
    assert happened == [(0, "a starts"), (10, "done"), (22, "a starts"), (32, "done")]


@virtual
async def test_a_step_that_is_no_longer_called_for_is_stopped_and_never_done():
    lane, step, happened = lane_and_steps()
    await follow_each_second(lane, step("a"), step("b"), None, step("c"), Step("uploading"))
    assert happened == [(0, "a starts"), (1, "b starts"), (3, "c starts")] and not lane.running
