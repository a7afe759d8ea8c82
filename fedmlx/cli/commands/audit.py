"""`fedmlx audit`."""

from typing import Annotated

import typer

from fedmlx.cli.options import Folder, Json, State, state_of, with_store
from fedmlx.cli.printing import print_json, print_table
from fedmlx.coordinator.reports.audit import Report, examine
from fedmlx.coordinator.storage.folder import StateFolder
from fedmlx.errors import FedmlxError, listing


def audit(
    folder: Folder,
    head: Annotated[
        str | None, typer.Option("--head", metavar="HEAD", help="From an earlier audit. The chain must still hold it.")
    ] = None,
    json: Json = False,
    state: State = None,
) -> None:
    """Check every stored signature and digest, list who contributed to which version, and print the chain's head."""
    report = with_store(StateFolder.existing(state_of(folder, state)), lambda store: examine(store, head))
    (print_json if json else _print)(report)
    if report.problems:
        rounds = sorted({problem.round for problem in report.problems if problem.round is not None})
        where = f" at round {listing(map(str, rounds), 10)}" if rounds else ""
        raise FedmlxError(
            f"the audit failed{where}: {report.problems[0].problem}. Restore the state folder from a backup"
        )


def _print(report: Report) -> None:
    rows = [
        [entry.version, entry.round, entry.kind + " (rolled back)" * entry.abandoned, ", ".join(entry.clients)]
        for entry in report.versions
    ]
    print_table([["version", "round", "kind", "clients"], *rows])
    print()
    if report.problems:
        print_table(
            [["round", "problem"], *(["-" if p.round is None else p.round, p.problem] for p in report.problems)]
        )
    else:
        counts = f"versions {len(report.versions)}, signed updates {report.updates}, checkpoints {report.checkpoints}"
        replaced = [["new keys", ", ".join(report.replaced)]] if report.replaced else []
        print_table([["intact", counts], *replaced, ["federation", report.federation], ["head", report.head]])
