"""The commands that read a run, going on or not: `status`, `history`, `clients`, `parameters` and `export`."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer

from fedmlx.cli.options import Folder, Json, Round, State, round_of, state_of, with_store
from fedmlx.cli.printing import print_csv, print_json, print_table, size, when
from fedmlx.coordinator import reports
from fedmlx.coordinator.storage.folder import StateFolder
from fedmlx.errors import FedmlxError
from fedmlx.text import figure, figures, printable


def _state(client: dict[str, Any]) -> str:
    if client["revoked"] or not client["online"]:
        return "revoked" if client["revoked"] else "offline"
    if client["activity"] == "resting" and client["resting"]:
        return f"resting: {client['resting']}"
    return f"{client['activity']}  {figures(client['progress'])}".strip()


def _print_notices(members: list[dict[str, Any]]) -> None:
    if lines := [f"{row['name']}: {row['notice']}" for row in members if row["notice"] and not row["revoked"]]:
        print("", *(printable(line, 600) for line in lines), sep="\n")


def _privacy(privacy: dict[str, Any]) -> str:
    budget = "" if privacy["budget"] is None else f" of {figure(privacy['budget'])}"
    return (
        f"privacy: epsilon {figure(privacy['epsilon'])}{budget} spent at delta {figure(privacy['delta'])}; "
        f"updates clipped to {figure(privacy['clip_norm'])}, noise multiplier {figure(privacy['noise_multiplier'])}, "
        f"added by {'each client' if privacy['noise'] == 'client' else 'the coordinator'}"
    )


def status(folder: Folder, json: Json = False, state: State = None) -> None:
    """Show where the run stands, who is online, and what it waits for."""
    report = with_store(StateFolder.existing(state_of(folder, state)), reports.status)
    if json:
        return print_json(report)
    condition = "finished" if report["finished"] else "running" if report["running"] else "stopped"
    if report["paused"] and not report["finished"]:
        condition = "paused" if report["running"] else "stopped and paused"
    print(f"round {report['round']}{' of ' + str(report['total']) if report['total'] else ''}, {condition}")
    if report["metrics"]:
        print(figures(report["metrics"]))
    if report["privacy"] is not None:
        print(_privacy(report["privacy"]))
    if report["waiting_for"]:
        print(f"waiting for {printable(report['waiting_for'])}")
    if members := report["clients"]:
        print()
        rows = [[row["name"], _state(row), when(row["last_seen"]), row["hardware"]] for row in members]
        print_table([["client", "state", "last seen", "hardware"], *rows])
        _print_notices(members)
    if refusals := report["refusals"]:
        print()
        rows = [[row["client"] or "(a stranger)", row["count"], when(row["last"]), row["reason"]] for row in refusals]
        print_table([["refused from", "times", "last", "reason"], *rows])
    return None


def history(
    folder: Folder,
    json: Json = False,
    csv: Annotated[bool, typer.Option("--csv", help="Print CSV, with every metric.")] = False,
    state: State = None,
) -> None:
    """Show one row for each round."""
    if json and csv:
        raise FedmlxError("--json and --csv each choose the format; give one of them")
    rounds = with_store(StateFolder.existing(state_of(folder, state)), reports.history)
    if json:
        return print_json(rounds)
    names = list(dict.fromkeys(name for row in rounds for name in row["metrics"]))
    return _history_csv(rounds, names) if csv else _history_table(rounds, names[:12])


def _examples(row: dict[str, Any]) -> float | None:
    """None where privacy withholds the counts."""
    counts = [client["examples"] for client in row["clients"]]
    return None if None in counts else sum(counts)


def _history_table(rounds: list[dict[str, Any]], names: list[str]) -> None:
    rows = [
        [
            row["round"],
            len(row["clients"]),
            figure(_examples(row)),
            f"{row['finished'] - row['started']:.2f}",
            size(row["bytes_up"]),
            size(row["bytes_down"]),
            *(figure(row["metrics"].get(name)) for name in names),
        ]
        for row in rounds
    ]
    print_table([["round", "clients", "examples", "seconds", "up", "down", *names], *rows])


def _history_csv(rounds: list[dict[str, Any]], names: list[str]) -> None:
    copied = ["round", "started", "finished", "bytes_up", "bytes_down"]
    fixed = [*copied, "clients", "examples", "names"]
    rows = [
        [
            *(row[key] for key in copied),
            len(row["clients"]),
            _examples(row),
            ", ".join(client["name"] for client in row["clients"]),
            *map(row["metrics"].get, names),
        ]
        for row in rounds
    ]
    print_csv([[*fixed, *(f"metrics.{name}" if name in fixed else name for name in names)], *rows])


def clients(folder: Folder, json: Json = False, state: State = None) -> None:
    """List the clients, with what each has contributed, and the invites that are open."""
    from fedmlx.coordinator.reports.clients import roster

    report = with_store(StateFolder.existing(state_of(folder, state)), roster)
    if json:
        return print_json(report)
    members, invites = report["clients"], report["invites"]
    keys = ["updates", "examples", "last_round"]
    keys += [key for key in ("norm", "angle") if any(row[key] is not None for row in members)]
    heading = ["client", "state", "last seen", *(key.replace("_", " ") for key in keys), "version", "hardware"]
    rows = [
        [
            row["name"],
            _state(row),
            when(row["last_seen"]),
            *(figure(row[key]) for key in keys),
            row["version"] or "not given",
            row["hardware"],
        ]
        for row in members
    ]
    print_table([heading, *rows] if rows else [["No client has joined."]])
    _print_notices(members)
    print()
    rows = [[row["id"], row["uses_left"], when(row["expires"])] for row in invites]
    return print_table([["invite", "uses left", "expires"], *rows] if rows else [["No invite is open."]])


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

    from fedmlx.coordinator.reports import export
    from fedmlx.learning.tensors import dtype_name

    found = export.parameters(state_of(folder, state), round_of(number), names or None)
    rows: list[dict[str, Any]] = [
        {"name": name, "shape": list(value.shape), "dtype": dtype_name(value), "count": value.size}
        | {"norm": math.sqrt(float(mx.square(value.astype(mx.float32)).sum()))}
        | ({"values": value.tolist()} if names else {})
        for name, value in found.items()
    ]
    if json:
        return print_json(rows)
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
    from fedmlx import config

    settings, place, chosen = config.load(folder), StateFolder.existing(state_of(folder, state)), round_of(number)
    from fedmlx.coordinator.reports import export

    written = with_store(place, lambda store: export.write(store, settings, folder, out, chosen, data))
    print(f"Wrote round {written} to {out}")
