"""A state folder of release 0.1, with words and no codes, shows in every reader, and none of them migrates it."""

import json
import zipfile

import pytest
from typer.testing import CliRunner

from fedmlx.cli import app
from fedmlx.coordinator.storage.folder import StateFolder
from tests.dashboard.viewing import content, get, serving
from tests.support.processes import ROOT
from tests.support.rig import query

REFUSAL = {"client": "b", "reason": "its update holds NaN", "count": 2, "last": 1, "cause": None}


@pytest.fixture
def state(tmp_path):
    """Rounds 1 and 2 have updates from a, b and c. In round 3, a's is held."""
    with zipfile.ZipFile(ROOT / "tests/support/format-1.zip") as stored:
        stored.extractall(tmp_path)
    query(state := tmp_path / "state", "INSERT INTO refusals VALUES ('b', 'its update holds NaN', 2, 1)")
    yield state
    assert query(state, "PRAGMA user_version") == [(1,)]


def fedmlx(command, state, *words):
    return CliRunner().invoke(app, [command, str(state.parent), *words], catch_exceptions=False).stdout


def test_status_shows_the_words_and_null_causes(state):
    assert "its update holds NaN" in fedmlx("status", state)
    with StateFolder(state).locked():  # as by a coordinator of that release
        status = json.loads(fedmlx("status", state, "--json"))
    assert (status["round"], status["waiting_for"], status["waiting_cause"]) == (2, "updates from b, c", None)
    assert status["refusals"] == [REFUSAL]
    assert [(c["activity"], c["resting_cause"], c["notice_cause"]) for c in status["clients"]] == [
        (activity, None, None) for activity in ("idle", "uploading", "training")
    ]


def test_history_clients_and_the_audit_show_both_rounds(state):
    history, clients, audit = (json.loads(fedmlx(name, state, "--json")) for name in ("history", "clients", "audit"))
    assert [[client["name"] for client in row["clients"]] for row in history] == [["a", "b", "c"]] * 2
    assert [(client["updates"], client["last_round"]) for client in clients["clients"]] == [(2, 2)] * 3
    assert (audit["updates"], audit["problems"]) == (7, [])


def test_the_dashboard_shows_refusals_by_their_words_and_leaves_out_what_was_rolled_back(state):
    query(
        state,
        "INSERT INTO assignments (token, client, job, round, version, seed, settings, assigned, verdict, reason) "
        "VALUES ('x', 'b', 'train', 2, 2, 0, '', 1, 'refused', 'its update holds NaN'), "
        "('y', 'c', 'train', 2, 2, 0, '', 1, 'not_needed', 'rolled back')",
    )
    with serving(state) as url:
        page = content(url, "round=2")
        assert "fedmlx_refusals 2.0" in get(f"{url}metrics").text
    assert (page["round"], page["refusals"]) == (2, [REFUSAL])
    assert [client["missed"] for client in page["clients"]] == [0, 1, 0]
    assert [row["reason"] for row in page["timeline"]["attempts"] if row["reason"]] == ["its update holds NaN"]
