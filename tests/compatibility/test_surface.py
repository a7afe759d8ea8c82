"""All that the last release offers is still there. What that is comes from the installed release itself."""

import io
import re
import subprocess
import tarfile
from pathlib import Path

from tests.support.processes import ROOT
from tests.support.released import COMMIT, ENVIRONMENT


def printed(version, *words):
    process = version.spawn([*version.python, *words])
    process.succeeds()
    return process.output.splitlines()


def facts(version):
    return set(printed(version, Path(__file__).with_name("surface.py")))


def keys(value, path=""):
    """The path to every key in some JSON."""
    if isinstance(value, dict):
        return {found for key, inner in value.items() for found in {f"{path}.{key}", *keys(inner, f"{path}.{key}")}}
    return {found for inner in value for found in keys(inner, f"{path}[]")} if isinstance(value, list) else set()


def test_the_release_runs_the_files_of_its_commit_even_with_this_tree_on_the_path(released, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    installed = Path(*printed(released, "-c", "import fedmlx; print(fedmlx.__file__)")).parents[1]
    assert installed.is_relative_to(ENVIRONMENT)
    with tarfile.open(
        fileobj=io.BytesIO(subprocess.check_output(["git", "archive", COMMIT, "fedmlx"], cwd=ROOT))
    ) as tar:
        committed = {entry.name: tar.extractfile(entry).read() for entry in tar if entry.isfile()}
    assert committed and not [name for name, content in committed.items() if (installed / name).read_bytes() != content]


def test_its_names_commands_flags_keys_messages_routes_and_json_outputs_are_all_kept(digits, processes, released):
    promised = facts(released)
    samples = {
        "Agent.wait is async",
        "simulate takes shards in place 1",
        "Result has the field history",
        "fedmlx invite --expires defaults to '24h'",
        "fedmlx client --log-format may be json",
        "fedmlx.toml.privacy.delta defaults to 1e-05",
        "Orders.assignment.model.blob.key is a field",
        "the dashboard serves GET /healthz",
    }
    assert samples <= promised
    assert not sorted(promised - facts(processes))

    state = f"--state={released.output('simulate', '.', '--set=rounds.total=1')}"
    released.output("invite", ".", state)
    commands = sorted({found[1] for fact in promised if (found := re.match(r"fedmlx (\w+) --json", fact))})
    # The release reads first, since this tree may migrate the folder.
    old, new = (keys({name: each.json(name, ".", state) for name in commands}) for each in (released, processes))
    assert {".history[].clients[].staleness", ".clients.invites[].uses_left"} <= old
    assert not sorted(old - new)
