"""What ARCHITECTURE.md says of the code is true, and its examples work as it tells."""

import ast
import os
import re
import shutil
import sys

import numpy as np

from tests.support.pages import blocks, prose
from tests.support.processes import ROOT
from tests.support.rig import query

PACKAGE = ROOT / "fedmlx"
SOURCES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def test_every_file_and_folder_that_it_names_is_there():
    examples = {"jobs/count.py", "learning/rules/midrange.py", "data/readers/npy_files.py"}
    named = set(re.findall(r"`([\w/]+(?:\.py|/))`", prose("ARCHITECTURE.md"))) - examples
    paths = [f"/{path}" for path in SOURCES] + [f"/{path.parent}/" for path in SOURCES]
    paths += [f"/{path.name}/" for path in ROOT.iterdir()]
    assert named and not [name for name in named if not any(path.endswith(f"/{name}") for path in paths)]


def test_all_sql_is_in_storage():
    statement = re.compile(r"\b(SELECT .*FROM|INSERT (OR \w+ )?INTO|UPDATE \w+ SET|DELETE FROM|CREATE TABLE|PRAGMA) ")
    found = {
        str(path.parent)
        for path, tree in SOURCES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and statement.search(str(node.value))
    }
    assert found == {"coordinator/storage"}


def test_the_protocol_page_lists_the_code_of_every_cause():
    calls = (node for tree in SOURCES.values() for node in ast.walk(tree) if isinstance(node, ast.Call) and node.args)
    made = (call.args[0] for call in calls if getattr(call.func, "id", "") in ("Cause", "BadPacket"))
    section = prose("docs/protocol.md").partition("## Causes")[2]
    codes = {code.value for code in made if isinstance(code, ast.Constant)} | {"not_running"}  # which `status` adds
    assert codes == set(re.findall(r"^\| `(\w+)` ", section, re.M))


TRIAL = """
import asyncio, sys
import fedmlx
from tests.support import scripted
assert fedmlx.__file__.startswith(sys.argv[1])
result = asyncio.run(scripted.run([[1, 0], [2, 8], [7, 1]], 1, [10, 20, 12], "run", aggregation={"rule": "midrange"}))
print(scripted.vector(result.model).tolist(), [part.tolist() for part in fedmlx.Schema().read("rows.npy")])
"""


def test_a_job_a_rule_and_a_reader_are_each_one_file_and_one_line(tmp_path, processes):
    copy = shutil.copytree(PACKAGE, tmp_path / "fedmlx", ignore=shutil.ignore_patterns("__pycache__"))
    additions = {
        "jobs/count.py": ("layout.py", '"evaluate"]', '"evaluate", "count"]'),
        "learning/rules/midrange.py": ("config/tables.py", "RULES = {", 'RULES = {"midrange": 1, '),
        "data/readers/npy_files.py": ("data/readers/__init__.py", "_FORMATS = {", '_FORMATS = {".npy": "npy_files",'),
    }
    for (new, (other, old, line)), code in zip(additions.items(), blocks("ARCHITECTURE.md", "python"), strict=True):
        (copy / new).write_text(code)
        (copy / other).write_text((copy / other).read_text().replace(old, line))
    np.save(tmp_path / "rows.npy", [[0.5, 1.0], [1.5, 0.0]])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path, ROOT)))}
    trial = processes.spawn([sys.executable, "-c", TRIAL, tmp_path], env=environment)
    trial.succeeds()
    assert trial.output.splitlines()[-1] == "[4.0, 4.0] [[[0.5], [1.5]], [1, 0]]"
    audit = processes.json("audit", ".", "--state=run")
    assert [version["kind"] for version in audit["versions"]] == ["start", "count", "train"] and not audit["problems"]
    assert query(tmp_path / "run", "SELECT metrics FROM checkpoints WHERE id = 2") == [('{"rows":42.0}',)]
