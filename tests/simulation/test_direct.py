"""A simulation that does without the protocol gives what the protocol gives, and each takes up what the other left."""

import random
import shutil
from contextlib import contextmanager

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from fedmlx import FedmlxError, Task, simulate
from fedmlx.coordinator import reports
from fedmlx.coordinator.network.fleet import Fleet
from fedmlx.coordinator.reports.audit import examine
from fedmlx.coordinator.storage import membership
from fedmlx.coordinator.storage.folder import StateFolder
from fedmlx.coordinator.storage.store import open_store
from fedmlx.simulation import direct, faults
from fedmlx.transport.memory import MemoryBroker
from tests.support import linear
from tests.support.rig import bits, query


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.centre, self.body, self.norm, self.head = mx.zeros(6), nn.Linear(6, 90), nn.BatchNorm(90), nn.Linear(90, 3)
        self.freeze(keys="centre", recurse=False)

    def __call__(self, x):
        return self.head(nn.Dropout(0.1)(nn.relu(self.norm(self.body(x - self.centre)))))


def loss(model, x, y):
    return nn.losses.cross_entropy(model(x), y, reduction="mean")


def centred(model, totals):
    model.centre = mx.array(totals["sum"] / totals["rows"])


PLAIN = Task(Network, loss)
CENTRED = Task(Network, loss, statistics=lambda data: {"sum": data[0].sum(0), "rows": len(data[0])}, prepare=centred)


def shards(count, seed=0):
    rng = np.random.default_rng(seed)
    return {f"c{n}": (rng.normal(size=(12 + 4 * n, 6)), rng.integers(0, 3, 12 + 4 * n)) for n in range(count)}


def drawn(seed):
    """A task, shards and settings. Any privacy draws everyone, since its draws do not follow from the seed."""
    rng = random.Random(seed)
    pick, count, private = lambda *values: rng.choice(values), rng.randint(4, 7), seed % 6 == 5
    data, cohort = shards(count, seed), count if private else rng.randint(3, count)
    for name in rng.sample(sorted(data), 0 if private else pick(0, 1, count - 3)):  # whose updates are refused
        data[name] = pick((data[name][0] * 1e30, data[name][1]), tuple(part[:0] for part in data[name]))
    config = {
        "seed": seed,
        "rounds": {"total": 3, "max_clients": cohort, "min_clients": 3},
        "client": {"optimizer": pick("sgd", "adam"), "keep_optimizer": pick(False, True), "batch_size": 16},
        "server": {"optimizer": pick("sgd", "adam"), "compression": pick("none", "int8")},
        "model": {"personal": pick([], ["head"])},
    }
    if config["server"]["compression"] == "none":  # the protocol skips a chunk that the last difference had too
        config["broker"] = {"chunk_size": pick(1024, 2**18)}
    if private:
        terms = {"clip_norm": 0.1, "denominator": count, "noise_multiplier": 1, "noise": pick("client", "coordinator")}
        return PLAIN, data, config | {"privacy": terms}
    config["client"]["compression"] = pick("none", "int4", "topk:0.1")
    config["aggregation"] = {"rule": pick("weighted", "median")}
    config["evaluation"] = {"validation": pick(0.0, 0.25), "data": shards(1)["c0"]}
    config["simulation"] = {"hostile": pick(0.0, 0.3), "attack": pick("signs:2", "noise:1", "count:9")}
    return (
        CENTRED if seed % 3 == 0 and max(abs(x).max(initial=0) for x, _ in data.values()) < 9 else PLAIN,
        data,
        config,
    )


@contextmanager
def way(name):
    """`direct` also shows that no packet is sent."""
    with pytest.MonkeyPatch.context() as patch:
        if name == "protocol":
            patch.setattr(faults, "needs_protocol", lambda config, clients: True)
        else:
            patch.delattr(MemoryBroker, "publish")
        yield


async def outcome(state):
    async with open_store(StateFolder(state)) as store:
        history, status = await reports.history(store), await reports.status(store)
        assert (await examine(store)).problems == []
    return {
        "bits": bits(state),
        "history": [row | {"started": 0, "finished": 0} for row in history],
        "assignments": query(
            state, "SELECT client, job, round, seed, settings, verdict, reason, cause FROM assignments"
        ),
        "refusals": sorted(query(state, "SELECT client, reason, count, cause FROM refusals")),
        "states": {path.parent.name: arrays(path) for path in state.glob("simulated/*/state.safetensors")},
        "status": [status[key] for key in ("finished", "privacy", "metrics", "kept_rounds")],
        "clients": [client | {"last_seen": bool(client["last_seen"])} for client in status["clients"]],
        "left": [*state.glob("spool/*"), *state.glob("simulated/*/outbox/*")],
    }


def arrays(path):
    return {name: np.array(value).tobytes() for name, value in mx.load(str(path)).items()}


@pytest.mark.timeout(900)
async def test_the_bits_the_history_and_the_clients_states_are_those_of_the_protocol(tmp_path, monkeypatch, thorough):
    monkeypatch.setattr("fedmlx.privacy.noise.add", lambda values, deviation: values.__iadd__(deviation))
    for seed in range(120 if thorough else 8):
        monkeypatch.setattr(direct, "_IN_MEMORY", 6000 if seed % 2 else 2**20)
        for name in ("direct", "protocol"):
            with way(name):
                await simulate(*drawn(seed), state=tmp_path / f"{name}{seed}")
        assert await outcome(tmp_path / f"direct{seed}") == await outcome(tmp_path / f"protocol{seed}"), seed


STATEFUL = {
    "rounds": {"total": 3, "max_clients": 3},
    "model": {"personal": ["head"]},
    "client": {"compression": "int4"},
    "evaluation": {"validation": 0.25},
}


@pytest.mark.parametrize("config", [STATEFUL, {"rounds": {"total": 3}}], ids=["with state", "with none"])
async def test_either_way_resumes_with_the_same_bits_what_either_left_at_any_verdict(tmp_path, config):
    """A copy of the folder is what a kill would leave: this one when the verdict is stored, but not yet heard."""
    data, left = shards(4), []

    def copying(decide):
        def first_copy(fleet, name, token, verdict):
            if query(state, "SELECT max(round) FROM assignments") == [(2,)] and verdict.outcome not in seen:
                seen.add(verdict.outcome)
                left.append(shutil.copytree(state, tmp_path / f"left{len(left)}"))
            decide(fleet, name, token, verdict)

        return first_copy

    fleets = {"protocol": Fleet, "direct": direct.DirectFleet}
    for name, fleet in fleets.items():
        state, seen = tmp_path / name, set()
        with way(name), pytest.MonkeyPatch.context() as patch:
            patch.setattr(fleet, "decide", copying(fleet.decide))
            await simulate(PLAIN, data, config, state=state)
        assert seen == {"held", "accepted"}
    expected = await outcome(tmp_path / "protocol")
    for folder in left:
        for name in fleets:
            with way(name):
                await simulate(
                    PLAIN, data, config, state=(state := shutil.copytree(folder, tmp_path / f"{folder.name}-{name}"))
                )
            found = await outcome(state)
            for key in ("bits", "assignments", "states", "left"):
                assert found[key] == expected[key], (state, key)


@pytest.mark.parametrize(
    "tables",
    [
        {"simulation": {"message_duplication": 0.01}},
        {"simulation": {"train_seconds": 1}},
        {"broker": {"max_rate": 100}},
        {"aggregation": {"mode": "buffered", "buffer": 2}},
        {"rounds": {"max_clients": 2, "spare_clients": 1}},
        {"rounds": {"start_with": 2}},
    ],
    ids=str,
)
async def test_what_depends_on_faults_or_on_who_is_first_goes_through_the_protocol(tables):
    with way("direct"), pytest.raises(AttributeError, match="publish"):
        await simulate(linear.task, linear.SHARDS, linear.config(1, **tables))


async def test_revoking_a_simulated_client_ends_the_simulation(tmp_path, either_way):
    await simulate(linear.task, linear.SHARDS, linear.config(1), state=tmp_path)
    async with open_store(StateFolder(tmp_path)) as store:
        await membership.revoke(store, "b")
    with pytest.raises(FedmlxError, match="turned b away: this client was revoked"):
        await simulate(linear.task, linear.SHARDS, linear.config(2), state=tmp_path)


async def test_a_client_whose_keys_are_lost_signs_nothing_with_others(tmp_path):
    await simulate(linear.task, linear.SHARDS, linear.config(1), state=tmp_path)
    query(tmp_path, "UPDATE clients SET keys = randomblob(64) WHERE name = 'b'")
    with pytest.raises(FedmlxError, match="turned b away: the name is taken"):
        await simulate(linear.task, linear.SHARDS, linear.config(2), state=tmp_path)


async def test_spare_clients_that_are_set_in_mid_run_are_outrun_as_in_the_protocol(tmp_path):
    def set_spares(row):
        query(
            state, "INSERT INTO changes (kind, settings, requested) VALUES ('set', '{\"rounds.spare_clients\":2}', 0)"
        )

    for name in ("direct", "protocol"):
        with way(name):
            config = STATEFUL | {"rounds": {"total": 5, "max_clients": 2}, "on_round": set_spares}
            await simulate(PLAIN, shards(4), config, state=(state := tmp_path / name))
    found, expected = await outcome(tmp_path / "direct"), await outcome(tmp_path / "protocol")
    assert found == expected and sum("not_needed" in row for row in found["assignments"]) == 4


async def test_files_that_are_read_ahead_go_to_their_own_clients_and_a_bad_one_is_named(tmp_path):
    paths = {name: tmp_path / f"{name}.npz" for name in linear.SHARDS}
    for name, (x, y) in linear.SHARDS.items():
        np.savez(paths[name], x=x, y=y)
    result = await simulate(linear.task, paths, linear.config())
    np.testing.assert_allclose(linear.vector(result.model), linear.FEDAVG["after_each_round"][-1], atol=1e-5)
    paths["c"].write_bytes(b"not an archive")
    with pytest.raises(FedmlxError, match=r"c\.npz"):
        await simulate(linear.task, paths, linear.config())
