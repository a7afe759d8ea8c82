"""The manual's references name everything that there is, and its links lead somewhere."""

import ast
import re
import sqlite3
import tomllib
from contextlib import closing
from dataclasses import fields

import pytest
import typer

import fedmlx
from fedmlx.cli import app
from fedmlx.config import optimizers, parse, tables
from fedmlx.coordinator.storage.schema import MIGRATIONS
from fedmlx.protocol.messages import KINDS
from tests.support.pages import blocks, prose
from tests.support.processes import ROOT

PAGES = [str(page.relative_to(ROOT)) for pattern in ("*.md", "docs/**/*.md") for page in sorted(ROOT.glob(pattern))]


def unmentioned(page, names):
    text = (ROOT / "docs" / page).read_text()
    return [name for name in names if not re.search(rf"`[^`\n]*(?<![\w-]){re.escape(name)}(?![\w-])", text)]


def rows(page):
    return [line[2:-1].split(" | ") for line in prose(page).splitlines() if line.startswith("| ")]


def quoted(text):
    return re.findall(r"`([^`]+)`", text)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_key_option_field_name_command_and_flag_is_documented():
    structs = [value for value in vars(tables).values() if isinstance(value, type) and issubclass(value, tables.Table)]
    keys = {key for struct in structs for key in struct.__struct_fields__}
    assert not unmentioned("configuration.md", keys.union(optimizers.OPTIONS, *optimizers.OPTIONS.values()))
    assert not unmentioned(
        "how-to/tasks.md", [field.name for kind in (fedmlx.Task, fedmlx.Context) for field in fields(kind)]
    )
    assert not unmentioned("python.md", fedmlx.__all__) and all(getattr(fedmlx, name) for name in fedmlx.__all__)
    commands = typer.main.get_command(app).commands
    flags = {flag for command in commands.values() for option in command.params for flag in option.opts if "--" in flag}
    assert not unmentioned("commands.md", [*(f"fedmlx {name}" for name in commands), *flags])


def test_the_protocol_page_has_every_message_with_its_kind_and_fields():
    documented = {int(row[0]): quoted(" ".join(row)) for row in rows("docs/protocol.md") if row[0].isdigit()}
    assert documented == {kind: [message.__name__, *message.__struct_fields__] for message, kind in KINDS.items()}


def test_the_state_page_has_every_table_with_its_columns():
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript("".join(MIGRATIONS))
        columns = db.execute(
            "SELECT t.name, c.name FROM sqlite_schema t, pragma_table_info(t.name) c "
            "WHERE t.type = 'table' AND t.name NOT LIKE 'sqlite%'"
        ).fetchall()
    documented = {(row[0].strip("`"), name) for row in rows("docs/state.md") for name in quoted(row[1])}
    assert columns and not set(columns) - documented


def test_the_messages_that_troubleshooting_quotes_are_in_the_source():
    nodes = (node for path in ROOT.glob("fedmlx/**/*.py") for node in ast.walk(ast.parse(path.read_text())))
    strings = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    messages = [
        message for row in rows("docs/how-to/troubleshooting.md") if row[0][0] == "`" for message in quoted(row[0])
    ]
    assert messages and not [message for message in messages if message not in strings]


@pytest.mark.parametrize("page", PAGES)
def test_configuration_examples_are_valid_and_links_lead_somewhere(page):
    for block in blocks(page, "toml"):
        parse(tomllib.loads(block))
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
