"""`fedmlx coordinator`."""

from typing import Annotated

import typer

from fedmlx.cli import process
from fedmlx.cli.options import Folder, LogFormat, Overrides, State, federation, state_of
from fedmlx.concurrency import serve


def coordinator(
    folder: Folder,
    stay: Annotated[bool, typer.Option("--stay", help="Go on serving the result after the last round.")] = False,
    overrides: Overrides = None,
    state: State = None,
    log_format: LogFormat = "text",
) -> None:
    """Run the coordinator. The same command resumes the run after any stop."""
    process.log_to_stderr(log_format)
    task, settings = federation(folder, overrides)
    from fedmlx.coordinator.api import Coordinator

    process.run(serve(Coordinator(task, settings, state=state_of(folder, state), stay=stay)), daemon=True)
