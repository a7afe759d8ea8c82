"""The manual's examples run, and its references name everything that there is."""

import os
import re
import subprocess
import sys
import tomllib
from dataclasses import fields
from pathlib import Path

import pytest
import typer
from safetensors.numpy import load_file

import fedmlx
from fedmlx.cli import app
from fedmlx.config import optimizers, parse, tables
from tests.support.processes import ROOT, free_port

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def unmentioned(page, names):
    text = (ROOT / "docs" / page).read_text()
    return [name for name in names if not re.search(rf"`[^`\n]*(?<![\w-]){re.escape(name)}(?![\w-])", text)]


def test_the_readme_trains_a_model_of_ones_own_word_for_word(tmp_path):
    _, init, run = blocks(ROOT / "README.md", "sh")
    own_port = f"printf '[broker]\\nlisten = \"127.0.0.1:{free_port()}\"\\n' >>fedmlx.toml"
    script = f"set -e\ntrap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n{init}{own_port}\ncp ../task.py .\n{run}wait"
    (tmp_path / "task.py").write_text(blocks(ROOT / "README.md", "python")[0])
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "HOME": str(tmp_path)}
    done = subprocess.run(["bash", "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.splitlines()[-2].split()[-1]) > 0.85
    exported, kept = (load_file(tmp_path / f"mine/{name}.safetensors") for name in ("model", "a"))
    assert exported["layers.0.weight"].shape == (128, 64) and all((kept[n] == exported[n]).all() for n in exported)


def test_every_key_option_field_name_command_and_flag_is_documented():
    structs = [value for value in vars(tables).values() if isinstance(value, type) and issubclass(value, tables.Table)]
    keys = {key for struct in structs for key in struct.__struct_fields__}
    assert not unmentioned("configuration.md", keys.union(optimizers.OPTIONS, *optimizers.OPTIONS.values()))
    assert not unmentioned("tasks.md", [field.name for kind in (fedmlx.Task, fedmlx.Context) for field in fields(kind)])
    assert not unmentioned("python.md", fedmlx.__all__) and all(getattr(fedmlx, name) for name in fedmlx.__all__)
    commands = typer.main.get_command(app).commands
    flags = {flag for command in commands.values() for option in command.params for flag in option.opts if "--" in flag}
    assert not unmentioned("commands.md", [*(f"fedmlx {name}" for name in commands), *flags])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_configuration_examples_are_valid_and_links_lead_somewhere(page):
    for block in blocks(page, "toml"):
        parse(tomllib.loads(block))
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
