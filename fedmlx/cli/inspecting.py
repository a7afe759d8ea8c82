"""The commands that read a run, whether or not it is going on: `status`, `history`, `parameters` and `export`."""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from fedmlx import config
from fedmlx.cli.options import Folder, Json, Round, State, round_of, state_of, with_store
from fedmlx.coordinator import reports
from fedmlx.coordinator.folder import StateFolder
from fedmlx.text import figure, figures


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """The first row is the heading. Nothing is cut or wrapped, so that the output can be piped."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _print_json(value: object) -> None:
    print(msgspec.json.encode(value).decode())


def _ago(moment: float | None) -> str:
    if moment is None:
        return "-"
    seconds = max(0, time.time() - moment)
    unit, size = next(
        (u, s) for u, s in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)) if seconds >= 2 * s or s == 1
    )
    return f"{seconds // size:.0f} {unit} ago"


def _bytes(count: int) -> str:
    unit, size = next((u, s) for u, s in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("B", 1)) if count >= s or s == 1)
    return f"{count / size:.3g} {unit}"


def status(folder: Folder, json: Json = False, state: State = None) -> None:
    """Show where the run stands, who is online, and what it waits for."""
    report = with_store(StateFolder.existing(state_of(folder, state)), reports.status)
    if json:
        return _print_json(report)
    condition = "finished" if report["finished"] else "running" if report["running"] else "stopped"
    print(f"round {report['round']}{' of ' + str(report['total']) if report['total'] else ''}, {condition}")
    if report["metrics"]:
        print(figures(report["metrics"]))
    if report["waiting_for"]:
        print(f"waiting for {report['waiting_for']}")

    def client_row(client: dict[str, Any]) -> list[str]:
        doing = f"{client['activity']}  {figures(client['progress'])}".strip() if client["online"] else "offline"
        return [
            client["name"],
            "revoked" if client["revoked"] else doing,
            _ago(client["last_seen"]),
            client["hardware"],
        ]

    if report["clients"]:
        print()
        print_table([["client", "state", "last seen", "hardware"], *map(client_row, report["clients"])])
    if refusals := report["refusals"]:
        print()
        rows = [[row["client"] or "(a stranger)", row["count"], _ago(row["last"]), row["reason"]] for row in refusals]
        print_table([["refused from", "times", "last", "reason"], *rows])
    return None


def history(folder: Folder, json: Json = False, state: State = None) -> None:
    """Show one row for each round."""
    rounds = with_store(StateFolder.existing(state_of(folder, state)), reports.history)
    if json:
        return _print_json(rounds)
    names = list(dict.fromkeys(name for row in rounds for name in row["metrics"]))[:12]
    rows = [
        [
            row["round"],
            len(row["clients"]),
            figure(sum(client["examples"] for client in row["clients"])),
            f"{row['finished'] - row['started']:.2f}",
            _bytes(row["bytes_up"]),
            _bytes(row["bytes_down"]),
            *(figure(row["metrics"].get(name)) for name in names),
        ]
        for row in rounds
    ]
    return print_table([["round", "clients", "examples", "seconds", "up", "down", *names], *rows])


def parameters(
    folder: Folder,
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", help="Tensors to show with their values.")
    ] = None,
    number: Round = None,
    json: Json = False,
    state: State = None,
) -> None:
    """Show the global parameters of a kept round, with counts and norms."""
    import mlx.core as mx

    from fedmlx.coordinator import api
    from fedmlx.learning.tensors import dtype_name

    found = api.parameters(state_of(folder, state), round_of(number), names or None)
    rows: list[dict[str, Any]] = [
        {"name": name, "shape": list(value.shape), "dtype": dtype_name(value), "count": value.size}
        | {"norm": math.sqrt(float(mx.square(value.astype(mx.float32)).sum()))}
        | ({"values": value.tolist()} if names else {})
        for name, value in found.items()
    ]
    if json:
        return _print_json(rows)
    total = ["total", "", "", sum(row["count"] for row in rows), figure(math.hypot(*(row["norm"] for row in rows)))]
    lines = [[row["name"], row["shape"], row["dtype"], row["count"], figure(row["norm"])] for row in rows]
    print_table([["name", "shape", "dtype", "count", "norm"], *lines, total])
    for name in names or ():
        print(f"\n{name} = {found[name]}")
    return None


def export(
    folder: Folder,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A .safetensors, .npz or .onnx file, or a folder.")],
    number: Round = None,
    data: Annotated[
        Path | None, typer.Option(metavar="PATH", help="For ONNX, example input. [default: evaluation.data]")
    ] = None,
    state: State = None,
) -> None:
    """Write the model of a kept round."""
    settings, place, chosen = config.load(folder), StateFolder.existing(state_of(folder, state)), round_of(number)
    from fedmlx.coordinator import exports

    written = with_store(place, lambda store: exports.write(store, settings, folder, out, chosen, data))
    print(f"Wrote round {written} to {out}")
