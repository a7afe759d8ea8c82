"""A state folder that is older than its members' homes, a home that was copied, and one that was lost."""

import asyncio
import json
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from msgspec.structs import replace

from fedmlx import FedmlxError
from fedmlx.concurrency import stop
from fedmlx.coordinator.reports.audit import examine
from fedmlx.coordinator.storage import membership
from fedmlx.protocol.invites import BrokerAccess
from fedmlx.protocol.messages import KINDS, Heartbeat, Hello
from tests.client.test_agent import killed
from tests.coordinator.rounds.test_stragglers import notices, said
from tests.support import linear
from tests.support.rig import Puppet, query, rig, until, virtual

ENDLESS = linear.config(None)


def back_up(fleet):
    shutil.copytree(fleet.state, fleet.folder / "backup", ignore=shutil.ignore_patterns("fedmlx.db*"))
    with (
        closing(sqlite3.connect(fleet.state / "fedmlx.db")) as db,
        closing(sqlite3.connect(fleet.folder / "backup/fedmlx.db")) as copy,
    ):
        db.backup(copy)


def restore(fleet):
    shutil.rmtree(fleet.state)
    (fleet.folder / "backup").rename(fleet.state)


def replacing(fleet, name, uses=1):
    return membership.invite(fleet.run.store, BrokerAccess("memory"), uses, 3600, name)


@pytest.mark.parametrize("restarted", [False, True])
@virtual
async def test_a_member_that_a_restore_has_forgotten_is_told_why_and_comes_back_by_a_new_invite(tmp_path, restarted):
    config = linear.config(1, rounds={"min_clients": 3})
    async with rig(tmp_path) as fleet:
        async with fleet.coordinator(config):
            await fleet.agent("a")
            await asyncio.sleep(1)
            back_up(fleet)
            late = await fleet.agent("c")
            await asyncio.sleep(1)
        restore(fleet)
        async with fleet.coordinator(config):
            if restarted:
                await stop(late)
                late = await fleet.agent("c")
            with pytest.raises(FedmlxError, match=r"restored from an older copy.*new invite"):
                await asyncio.wait_for(late, 60)
            assert [row for row in await fleet.refusals() if "join as c" in row[1] and "restored" in row[1]]
            await asyncio.gather(await fleet.agent("b"), await fleet.agent("c", invite=await fleet.invite()))
            np.testing.assert_allclose(await fleet.weights(), linear.FEDAVG["after_each_round"][0], atol=1e-6)


@virtual
async def test_a_forgotten_agent_that_does_not_say_it_had_joined_still_hears_of_restores(tmp_path):
    async with rig(tmp_path) as fleet:
        async with fleet.coordinator(ENDLESS):
            back_up(fleet)
            old = await fleet.puppet("old", invite := await fleet.invite())
        restore(fleet)
        async with fleet.coordinator(ENDLESS):
            await asyncio.sleep(1)
            old.beat()
            assert ["restart its agent with a new invite" in row[1] for row in await fleet.refusals()] == [True]
            with pytest.raises(FedmlxError, match=r"restored from a copy that is older than the invite.*new one"):
                await fleet.puppet("old", invite)


@virtual
async def test_strangers_who_claim_to_have_joined_cannot_fill_the_refusals(tmp_path):
    async with rig(tmp_path, ENDLESS) as fleet:
        invite = replace(await fleet.invite(), secret=b"unknown")
        await asyncio.sleep(1)
        for number in range(60):
            session = Puppet(fleet, f"p{number}", invite).session
            fleet.broker.inject(fleet.topics.coordinator, session.pack(replace(session.hello, joined=True)))
        assert len(await fleet.refusals()) == 21


@pytest.mark.parametrize("restoring", [False, True])
@virtual
async def test_a_home_that_is_ahead_of_the_state_is_named_on_both_sides_however_late_it_returns(
    tmp_path, caplog, restoring
):
    async with rig(tmp_path) as fleet:
        for total in (1, 3):
            async with fleet.coordinator(linear.config(total, rounds={"min_clients": 1})):
                await (await fleet.agent("a"))
            if total == 1:
                back_up(fleet)
        if restoring:
            restore(fleet)
        async with fleet.coordinator(linear.config(5, rounds={"min_clients": 1}), stay=True):
            await (await fleet.agent("b"))  # the run has passed the round that a last saw
            await (await fleet.agent("a"))
            assert list(await notices(fleet)) == ["a"] * restoring
    for side in ("client", "coordinator"):
        lines = [line for line in said(caplog, side) if "rounds.total was" not in line]
        assert ["restored" in line and "state.safetensors" in line for line in lines] == [True] * restoring


@virtual
async def test_an_update_that_was_held_only_after_the_backup_is_trained_again(tmp_path):
    config = linear.config(1, rounds={"min_clients": 3})
    async with rig(tmp_path) as fleet:
        async with fleet.coordinator(config):
            for name, seconds in zip("abc", (5, 50, 50), strict=True):
                await fleet.agent(name, seconds=seconds)
            await asyncio.sleep(2)
            back_up(fleet)
            await until(lambda: query(fleet.state, "SELECT * FROM updates"))
            await asyncio.sleep(1)
        restore(fleet)
        async with fleet.coordinator(config):
            weights = await asyncio.wait_for(fleet.weights(), 100)
    np.testing.assert_allclose(weights, linear.FEDAVG["after_each_round"][0], atol=1e-6)


class FarAway:
    def carry(self, size, arrive):
        asyncio.get_running_loop().call_later(0.3, arrive)


@virtual
async def test_a_copy_of_a_running_home_is_turned_away_and_leaves_the_result_alone(tmp_path, caplog):
    async with rig(tmp_path, linear.config(2, rounds={"min_clients": 3})) as fleet:
        agents = [await fleet.agent(name) for name in "ab"]
        agents.append(await fleet.agent("c", seconds=20, link=fleet.broker.link([FarAway()], [FarAway()])))
        await until(lambda: hasattr(agents[2].training, "performed"))
        for number in range(2):  # each has other data, and has trained before the first agent can answer
            shutil.copytree(tmp_path / "home-c", tmp_path / f"copy-{number}")
            with pytest.raises(FedmlxError, match=r"copies of one home.*another --name"):
                await asyncio.wait_for(await fleet.agent("c", linear.SHARDS["a"], home=f"copy-{number}"), 5)
        await asyncio.gather(*agents)
        np.testing.assert_allclose(await fleet.weights(), linear.FEDAVG["after_each_round"][1], atol=1e-6)
        assert [name for name, reason, _ in await fleet.refusals() if "copies of one home" in reason] == ["c"]
        assert agents[2].training.performed == 2 and "died" not in caplog.text


@virtual
async def test_of_three_copies_that_start_together_one_is_left(tmp_path):
    async with rig(tmp_path, ENDLESS) as fleet:
        first = await fleet.agent("c")
        await asyncio.sleep(1)
        await stop(first)
        homes = [shutil.copytree(tmp_path / "home-c", tmp_path / name).name for name in "xyz"]
        agents = [await fleet.agent("c", home=home) for home in homes]
        await asyncio.sleep(30)
        assert ["copies of one home" in str(agent.exception()) for agent in agents if agent.done()] == [True, True]
        fleet.broker.traffic.clear()
        await asyncio.sleep(30)
        assert not [packet for _, packet in fleet.broker.traffic if packet[1] == KINDS[Hello]]


@virtual
async def test_packets_that_the_broker_held_back_from_dead_agents_cannot_end_a_live_one(tmp_path):
    held = []
    async with rig(tmp_path, ENDLESS) as fleet:
        for _ in range(4):
            agent = await fleet.agent("a")
            await asyncio.sleep(1)
            for packet in held:
                fleet.broker.inject(fleet.topics.coordinator, packet)
            await asyncio.sleep(1)
            assert not agent.done()
            held.append(agent.worker._session.pack(Heartbeat()))
            await killed(fleet, agent)


@virtual
async def test_a_lost_home_gets_its_name_back_with_its_past_and_the_privacy_that_it_has_spent(tmp_path):
    privacy = {"clip_norm": 1, "denominator": 2, "noise_multiplier": 1}
    async with rig(tmp_path) as fleet:
        async with fleet.coordinator(linear.config(2, privacy=privacy)):
            invite = await fleet.invite(uses=2)
            await asyncio.gather(*[await fleet.agent(name, invite=invite) for name in "ab"])
            head = (await examine(fleet.run.store)).head
        (tmp_path / "home-a").rename(tmp_path / "found-again")
        async with fleet.coordinator(linear.config(5, privacy=privacy), stay=True):
            for ordinary in (invite, await fleet.invite()):
                with pytest.raises(FedmlxError, match="--replace NAME"):
                    await (await fleet.agent("a", invite=ordinary))
            await asyncio.gather(await fleet.agent("a", invite=await replacing(fleet, "a")), await fleet.agent("b"))
            with pytest.raises(FedmlxError, match="given this client's name to a new home"):
                await (await fleet.agent("a", home="found-again"))
            with pytest.raises(FedmlxError, match="used up"):  # a's place on it has not come free
                await fleet.puppet("p", invite)
            report = await examine(fleet.run.store, head)
            assert (report.problems, report.updates, report.replaced) == ([], 10, ["a"])
            assert query(fleet.state, "SELECT client, times FROM spending ORDER BY 1") == [("a", 5), ("b", 5)]
            for damage, problem in (({"a": ["00" * 64]}, "not signed"), ({"a": ["zz"]}, "former keys are damaged")):
                query(fleet.state, f"UPDATE run SET value = '{json.dumps(damage)}' WHERE key = 'former_keys'")
                assert problem in (await examine(fleet.run.store)).problems[0].problem


@virtual
async def test_an_invite_that_gives_a_name_back_does_that_once_and_nothing_else(tmp_path):
    async with rig(tmp_path, ENDLESS) as fleet:
        running, _ = await fleet.agent("a"), await fleet.puppet("b")
        await asyncio.sleep(1)
        invite, spare, for_b = [await replacing(fleet, name) for name in "aab"]
        for name in ("b", "new"):
            with pytest.raises(FedmlxError, match="only gives back the name a"):
                await fleet.puppet(name, invite)
        with pytest.raises(FedmlxError, match="not one of this federation's"):
            await fleet.puppet("a", replace(invite, secret=b"a guess"))
        await fleet.puppet("a", invite)
        with pytest.raises(FedmlxError, match="given this client's name to a new home"):
            await asyncio.wait_for(running, 1)
        for used in (invite, spare):
            with pytest.raises(FedmlxError, match="used or withdrawn"):
                await fleet.puppet("a", used)
        await membership.revoke(fleet.run.store, "b")
        with pytest.raises(FedmlxError, match="revoked"):
            await fleet.puppet("b", for_b)
        for name, uses, reason in (("b", 1, "revoked"), ("z", 1, "the members are: a, b"), ("a", 2, "--uses")):
            with pytest.raises(FedmlxError, match=reason):
                await replacing(fleet, name, uses)
