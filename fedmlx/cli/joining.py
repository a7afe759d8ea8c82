"""`fedmlx client`."""

from pathlib import Path
from typing import Annotated

import typer

from fedmlx.cli import process
from fedmlx.cli.options import LogFormat
from fedmlx.concurrency import serve
from fedmlx.task import lookup


def client(
    task: Annotated[str, typer.Option(metavar="MODULE:NAME", help="The task, as in task:task.", show_default=False)],
    data: Annotated[Path, typer.Option(metavar="PATH", help="This client's data.", show_default=False)],
    invite: Annotated[
        str | None, typer.Option(metavar="CODE", help="From `fedmlx invite`; needed until joined.")
    ] = None,
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="[default: the host's name]")] = None,
    home: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Keys and state. [default: in your data folder]")
    ] = None,
    output: Annotated[Path | None, typer.Option(metavar="PATH", help="Keep the newest model here.")] = None,
    stay: Annotated[bool, typer.Option("--stay", help="When the run is over, wait for more rounds.")] = False,
    log_format: LogFormat = "text",
) -> None:
    """Run an agent: train on this machine's data, which never leaves it."""
    process.log_to_stderr(log_format)
    source = lookup(task, Path())
    from fedmlx.client.agent import Agent

    process.run(serve(Agent(source, data, invite=invite, name=name, home=home, output=output, stay=stay)), daemon=True)
