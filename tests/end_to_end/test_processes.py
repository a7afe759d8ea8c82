"""Federations of real processes over real brokers."""

import json
import random
import signal
import time

import numpy as np
import pytest
from safetensors.numpy import load_file

from fedmlx import parameters
from tests.support import linear
from tests.support.processes import eventually
from tests.support.rig import bits, query


def federate(processes, names, *settings, state="state", extra=()):
    """The clients start first, since the order must not matter."""
    invite = processes.output("invite", ".", f"--uses={len(names)}", f"--state={state}", *settings)
    clients = [processes.client(invite, name, f"--home={state}-{name}", *extra) for name in names]
    coordinator = processes.start("coordinator", ".", f"--state={state}", *settings)
    return [coordinator, *clients]


def last_round(state):
    return query(state, "SELECT max(round) FROM versions")[0][0] or 0


@pytest.mark.parametrize("run", linear.GOLDEN["runs"], ids=lambda run: run["server"]["optimizer"])
def test_the_golden_runs_match_after_every_round_over_mosquitto(golden, processes, mosquitto, run):
    settings = [f"--set=server.{key}={json.dumps(value)}" for key, value in run["server"].items()]
    for process in federate(processes, "abc", f"--set=broker.url={mosquitto().url}", *settings):
        process.succeeds()
    rounds = [linear.vector(parameters(golden / "state", number)) for number in range(1, 6)]
    np.testing.assert_allclose(rounds, run["after_each_round"], atol=1e-5, rtol=0)


def test_a_simulation_the_embedded_broker_and_mosquitto_give_the_same_bits(digits, processes, mosquitto, embedded):
    settings = ["--set=rounds.total=4", "--set=broker.chunk_size=4096"]
    simulated = digits / processes.output("simulate", ".", *settings)
    for state, broker in (("embedded", embedded), ("mosquitto", f"--set=broker.url={mosquitto().url}")):
        for process in federate(
            processes, "ab", broker, *settings, state=state, extra=[f"--output={state}.safetensors"]
        ):
            process.succeeds()
        assert bits(digits / state) == bits(simulated)
        assert {name: value.tobytes() for name, value in load_file(digits / f"{state}.safetensors").items()} == bits(
            simulated
        )
    assert bits(digits / processes.output("simulate", ".", *settings, "--set=seed=1")) != bits(simulated)
    assert not (digits / "state").exists()


@pytest.mark.timeout(900)
@pytest.mark.parametrize("broker_kind", ["mosquitto", "embedded"])
def test_sigkills_at_random_instants_leave_the_same_bits_and_each_round_once(
    digits, processes, mosquitto, embedded, broker_kind, thorough
):
    rng, state = random.Random(0), digits / "state"
    broker = mosquitto() if broker_kind == "mosquitto" else None
    settings = [f"--set=broker.url={broker.url}" if broker else embedded, "--set=broker.chunk_size=4096"]
    endless = [*settings, "--set=rounds.total=1000000"]
    coordinator, *clients = federate(processes, "ab", *endless)
    victims = ["coordinator", "broker" if broker else "coordinator"] * (15 if thorough else 2) + ["a", "b"] * (
        3 if thorough else 1
    )
    for victim in rng.sample(victims, len(victims)):
        if rng.random() < 0.8:  # or else strike during the recovery from the last one
            eventually(lambda before=last_round(state): last_round(state) > before)  # noqa: B008
        time.sleep(rng.uniform(0, 0.3))
        assert all(process.poll() is None for process in (coordinator, *clients))
        if victim == "broker":
            broker.kill()
            broker.start()
        elif victim == "coordinator":
            coordinator.crash()
            coordinator = processes.start("coordinator", ".", *endless)
        else:
            eventually(lambda: len(query(state, "SELECT * FROM clients")) == 2)
            clients["ab".index(victim)].crash()
            clients["ab".index(victim)] = processes.client(None, victim, f"--home=state-{victim}")
    coordinator.crash()
    total = f"--set=rounds.total={last_round(state) + 3}"
    for process in (processes.start("coordinator", ".", *settings, total), *clients):
        process.succeeds()
    history = processes.json("history", ".")
    assert [row["round"] for row in history] == list(range(1, last_round(state) + 1))
    assert bits(state) == bits(digits / processes.output("simulate", ".", total))


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_stops_both_sides_cleanly_even_deep_in_a_tasks_own_code(golden, processes, embedded, number, status):
    with (golden / "task.py").open("a") as task:
        task.write("import time\ntask = Task(model, train=lambda *_: print('stuck', flush=True) or time.sleep(3600))\n")
    coordinator, client = federate(processes, "a", embedded, "--set=rounds.min_clients=1", "--set=rounds.start_with=1")
    eventually(lambda: "stuck" in client.output)
    for process in (client, coordinator):
        process.send_signal(number)
        assert process.wait(60) == status and "Traceback" not in process.output
    assert not (golden / "state/fedmlx.db-wal").exists()  # the database was closed


def test_status_and_revoke_work_on_a_running_daemon(golden, processes, embedded):
    _, a, _ = federate(processes, "ab", embedded)
    eventually(lambda: processes.json("status", ".")["waiting_for"] == "1 more client (2 online; 0 updates held)")
    text = processes.output("status", ".")
    assert text.startswith("round 0 of 5, running") and text.count("idle") == 2
    assert "a coordinator is running on" in processes.complaint("coordinator", ".", embedded)
    assert "Address already in use" in processes.complaint("coordinator", ".", embedded, "--state=other")
    processes.output("revoke", ".", "a")
    assert a.wait(60) == 1 and a.output.endswith("error: the coordinator turned a away: this client was revoked\n")
    assert [client["revoked"] for client in processes.json("status", ".")["clients"]] == [True, False]
