"""The commands that train: `coordinator`, `client` and `simulate`."""

import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from fedmlx import config, files
from fedmlx.cli import process
from fedmlx.cli.options import Folder, Overrides, State, state_of
from fedmlx.concurrency import serve
from fedmlx.task import TaskSource, lookup


def _federation(folder: Path, overrides: list[str] | None) -> tuple[TaskSource, config.Config]:
    settings = config.load(folder, overrides or ())
    if ":" in (rule := settings.aggregation.rule):
        settings = replace(settings, aggregation=replace(settings.aggregation, rule=lookup(rule, folder)))
    return lookup(settings.task or "", folder), settings


def coordinator(
    folder: Folder,
    stay: Annotated[bool, typer.Option("--stay", help="Go on serving the result after the last round.")] = False,
    overrides: Overrides = None,
    state: State = None,
) -> None:
    """Run the coordinator. The same command resumes the run after any stop."""
    process.log_to_stderr()
    task, settings = _federation(folder, overrides)
    from fedmlx.coordinator.api import Coordinator

    process.run(serve(Coordinator(task, settings, state=state_of(folder, state), stay=stay)), daemon=True)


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
) -> None:
    """Run an agent: train on this machine's data, which never leaves it."""
    process.log_to_stderr()
    source = lookup(task, Path())
    from fedmlx.client.agent import Agent

    process.run(serve(Agent(source, data, invite=invite, name=name, home=home, output=output, stay=stay)), daemon=True)


def simulate(
    folder: Folder,
    overrides: Overrides = None,
    state: Annotated[
        Path | None, typer.Option(metavar="PATH", help="[default: a new folder in DIR/simulations]")
    ] = None,
    workers: Annotated[int | None, typer.Option(metavar="N", min=1, help="Train in this many processes.")] = None,
    dask: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Train on this Dask scheduler's workers.")] = None,
) -> None:
    """Run the whole federation with no broker. Prints its state folder."""
    process.log_to_stderr("fedmlx.client", "fedmlx.coordinator.gateway")
    task, settings = _federation(folder, overrides)
    import cloudpickle

    from fedmlx.simulation import executors
    from fedmlx.simulation.run import in_virtual_time

    module = sys.modules[str(settings.task).partition(":")[0]]
    if Path(module.__file__ or "").parent == folder.resolve():  # so that a worker on another machine needs no copy
        cloudpickle.register_pickle_by_value(module)

    if state is None:
        with files.writing(runs := files.private_folder(folder / "simulations")):
            state = runs / Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=runs)).name
    print(state, flush=True)
    with executors.chosen(workers, dask) as executor:
        process.run(in_virtual_time(task, None, settings, state, executor))
