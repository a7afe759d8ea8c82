"""Is it learning, who is holding it up, and what is to be done: a snapshot, in words."""

import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from msgspec import Struct

from fedmlx.dashboard.attempts import Attempt, typical
from fedmlx.dashboard.health import SILENCE
from fedmlx.dashboard.snapshot import Snapshot
from fedmlx.errors import listing
from fedmlx.text import figure, in_units

_NOTICEABLE = 5.0  # seconds that a wait must have lasted


class Finding(Struct, frozen=True):
    level: Literal["bad", "warn", "good", "plain"]
    title: str
    detail: str = ""
    command: str | None = None


@dataclass(frozen=True)
class Commands:
    """Writes commands for the folders as the operator named them."""

    folder: Path
    state: Path | None = None

    def __call__(self, verb: str, *words: str) -> str:
        state = ("--state", str(self.state)) if self.state else ()
        return shlex.join(["fedmlx", verb, str(self.folder), *words, *state])


def learning(run: Snapshot) -> Finding:
    trend = run.past.trend
    lately = f"{trend.metric} is about {figure(trend.now)} over the last {trend.window:,} rounds"
    match trend.verdict:
        case "improving":
            return Finding("good", "Yes", f"{lately}, from {figure(trend.before)} before them.")
        case "flat":
            return Finding("plain", "It has levelled off", f"{lately}, and was {figure(trend.before)} before them.")
        case "stalled":
            return Finding("warn", "Not so far", f"{lately}, and began at {figure(trend.before)}.")
        case "worsening":
            return Finding("bad", "No, it is getting worse", f"{lately}, and has been about {figure(trend.before)}.")
        case "broken":
            return Finding("bad", "No, it has diverged", f"{trend.metric} is no longer a number.")
        case "unmeasured":
            return Finding("plain", "Nothing measures it", "Set evaluation.data in fedmlx.toml to get a loss.")
        case "early":
            return Finding("plain", "Too early to say", "It takes a few rounds to see a trend.")


def holdup(run: Snapshot) -> Finding:
    past = run.past
    if run.condition in ("starting", "stuck", "stopped"):
        return Finding("plain" if run.condition == "starting" else "bad", "The coordinator", f"It is {run.condition}.")
    if run.condition == "paused":
        return Finding("plain", "A pause", "No round opens until the run is resumed.")
    if overdue := _overdue(run):
        usual = _usual(run)
        detail = f"Round {len(past.rounds):,} has waited {_span(run.now - overdue[0].assigned)}; a client usually takes"
        return Finding("warn", listing([attempt.client for attempt in overdue], 2), f"{detail} {_span(usual or 0)}.")
    if _starved(run):
        return Finding("warn", "Nobody is training", f"Waiting for {run.status['waiting_for']}.")
    if slow := _stragglers(run):
        forms, one = [past.forms[name] for name in slow], len(slow) == 1
        return Finding(
            "warn",
            listing(slow, 2),
            f"Last to finish in {min(sum(form.last for form in forms), len(past.recent))} of the last "
            f"{len(past.recent)} rounds. {'It' if one else slow[0]} takes {_span(forms[0].seconds or 0)}; "
            f"the typical client takes {_span(_usual(run) or 0)}.",
        )
    if past.buffered:
        return Finding("good", "Nobody", "Rounds are buffered, so clients do not wait for one another.")
    if past.recent:
        return Finding("good", "Nobody", f"No client has kept the last {len(past.recent)} rounds waiting for long.")
    return Finding("plain", "Nobody yet", f"Waiting for {run.status['waiting_for']}.")


def steps(run: Snapshot, command: Commands) -> list[Finding]:
    """The most urgent first."""
    found = [*_for_the_run(run, command), *_for_the_model(run, command), *_for_the_clients(run, command)]
    found.sort(key=lambda finding: ("bad", "warn", "good", "plain").index(finding.level))
    return found or [Finding("good", "Nothing", "Leave it running.")]


def _for_the_run(run: Snapshot, command: Commands) -> Iterator[Finding]:
    waiting, privacy = run.status["waiting_for"], run.status["privacy"]
    match run.condition:
        case "finished":
            yield Finding("good", "Export the model", "The run is over.", _export(run, command))
        case "stopped":
            start = command("simulate" if run.simulated else "coordinator")
            yield Finding("bad", "Start the coordinator", "It goes on from where it stopped.", start)
        case "stuck":
            silent = f"It has written no status for over {SILENCE:.0f} s. Unless it is still loading the model"
            yield Finding("bad", "Check the coordinator", f"{silent}, read its log and restart it.")
        case "paused":
            yield Finding("warn", "Resume when you are ready", command=command("resume"))
    if _starved(run) and waiting == "the broker":
        yield Finding("bad", "Check the broker", "The coordinator cannot reach broker.url, and keeps trying.")
    elif _starved(run):
        yield Finding("warn", "Bring clients online", "Start their agents, or invite others.", command("invite"))
    if run.condition != "finished" and privacy and privacy["budget"] and privacy["epsilon"] > 0.9 * privacy["budget"]:
        spent = f"ε is {figure(privacy['epsilon'])} of {figure(privacy['budget'])}."
        yield Finding("warn", "Expect the run to end", f"{spent} It ends when too few clients can afford a round.")


def _for_the_model(run: Snapshot, command: Commands) -> Iterator[Finding]:
    verdict, best = run.past.trend.verdict, run.status["best_round"]
    if run.condition not in ("running", "paused") or run.simulated:
        return
    if verdict in ("worsening", "broken"):
        detail = "Lower a learning rate with `fedmlx set`" + (
            f", or end the coordinator and go back to round {best}, the best." if best is not None else "."
        )
        back = command("rollback", "--round", str(best)) if best is not None else None
        yield Finding("bad", "Take smaller steps", detail, back)
    elif verdict == "stalled":
        yield Finding("warn", "Try other learning rates", "`fedmlx set` changes them from the next round on.")
    elif verdict == "flat":
        detail = "More rounds like these add little. Lower a learning rate, or stop after this round."
        yield Finding("plain", "Consider stopping", detail, command("stop"))


def _for_the_clients(run: Snapshot, command: Commands) -> Iterator[Finding]:
    going = run.condition != "finished" and not run.simulated
    for name, why in list(_odd(run).items())[:2]:
        revoke = command("revoke", name) if going else None
        yield Finding("warn", f"Look into {name}", f"{why} Check its data. Revoking it is for good.", revoke)
    if not going:
        return
    for name, notice in list(_notices(run).items())[:2]:
        yield Finding("warn", f"Look after {name}", f"{notice[0].upper()}{notice[1:].rstrip('.')}.")
    if refused := _refused(run):
        yield Finding("warn", f"Mend {listing(refused, 2)}", f"Refused in this round: {next(iter(refused.values()))}")
    late = {a.client: run.now - a.assigned for a in _overdue(run)}
    if slow := late or {name: run.past.forms[name].seconds or 0 for name in _stragglers(run)}:
        others = (form.seconds or 0 for name, form in run.past.forms.items() if name not in slow)
        timeout, names = math.ceil(max(1.5 * (_usual(run) or 0), 1.2 * max(others, default=0))), listing(slow, 2)
        if timeout < 0.9 * max(slow.values()):
            detail = "With a shorter timeout, a round that holds min_clients updates goes on without the slowest."
            yield Finding("warn", f"Check {names}, or wait less", detail, command("set", f"rounds.timeout={timeout}"))
        else:
            yield Finding("warn", f"Check {names}", "A shorter timeout would cut off other clients too.")


def flagged(run: Snapshot) -> set[str]:
    """The clients that the advice is about."""
    overdue = (attempt.client for attempt in _overdue(run))
    return {*_odd(run), *_refused(run), *_notices(run), *_stragglers(run), *overdue}


def _notices(run: Snapshot) -> dict[str, str]:
    return {row["name"]: row["notice"] for row in run.status["clients"] if row.get("notice") and not row["revoked"]}


def _odd(run: Snapshot) -> dict[str, str]:
    """The clients whose updates are unlike the others', and how. Of two, neither is the odd one."""
    forms = {name: form for name, form in run.past.forms.items() if run.states.get(name) != "revoked"}
    norm, angle = typical(f.norm for f in forms.values()), typical(f.angle for f in forms.values())
    odd = {}
    for name, form in forms.items() if len(forms) > 2 else ():
        if norm and form.norm and form.norm > 10 * norm:
            odd[name] = f"Its updates are {form.norm / norm:.0f} times the usual size."
        elif angle is not None and (form.angle or 0) > max(110, angle + 30) and form.asked - form.missed > 2:
            odd[name] = f"Its updates are at {form.angle:.0f}° to the aggregate, where {angle:.0f}° is usual."
    return odd


def _refused(run: Snapshot) -> dict[str, str]:
    """The clients that were refused in this round and have not delivered since, and why."""
    settled = {a.client for a in run.under_way if a.verdict is None and a.received}
    refused = (a for a in run.under_way if a.verdict == "refused" and a.client not in settled)
    return {a.client: a.reason for a in refused if run.states.get(a.client) != "revoked"}


def _export(run: Snapshot, command: Commands) -> str:
    earlier = run.status["best_round"] not in (None, run.status["round"])
    return command("export", "model.safetensors", *(("--round", "best") if earlier else ()))


def _usual(run: Snapshot) -> float | None:
    """The seconds that a client takes, from recent rounds or else from those who have delivered in this one."""
    seconds = typical(form.seconds for form in run.past.forms.values())
    return seconds or typical(a.received - a.assigned for a in run.under_way if a.received)


def _working(run: Snapshot) -> list[Attempt]:
    pending = (a for a in run.under_way if a.verdict is None and a.received is None)
    return sorted(
        (a for a in pending if run.states.get(a.client) not in ("offline", "resting", "revoked")),
        key=lambda a: a.assigned,
    )


def _live(run: Snapshot) -> bool:
    return run.condition == "running" and not run.simulated


def _overdue(run: Snapshot) -> list[Attempt]:
    """The work that this round is waiting for, and that has taken far longer than is usual, even for its client."""
    if not _live(run) or run.past.buffered or (usual := _usual(run)) is None:
        return []
    own = {name: form.seconds for name, form in run.past.forms.items()}
    awaited = (a for a in _working(run) if a.version == run.past.version)  # and not an earlier round's trial
    return [a for a in awaited if run.now - a.assigned > 2 * max(usual, own.get(a.client) or 0) + _NOTICEABLE]


def _starved(run: Snapshot) -> bool:
    """Whether the coordinator has for a while been short of clients, or of a broker to reach them by."""
    waiting = run.status["waiting_for"] or ""
    quiet = run.now - max((row.finished for row in run.past.rounds[-1:]), default=run.now)
    wanting = waiting == "the broker" or waiting[:1].isdigit()
    return _live(run) and wanting and (quiet > _NOTICEABLE or not run.past.recent)


def _stragglers(run: Snapshot) -> list[str]:
    """The slow clients for which recent rounds waited a quarter of their time or more, the worst first."""
    past, usual = run.past, _usual(run) or 0.0
    gone = ("revoked", "offline", "resting") if _live(run) else ("revoked",)
    slow = {
        name: form.waited
        for name, form in past.forms.items()
        if form.last and (form.seconds or 0) > 1.5 * usual and run.states.get(name) not in gone
    }
    least = max(sum(row.finished - row.started for row in past.recent) / 4, len(past.recent) / 2)
    worst = sorted(slow, key=slow.__getitem__, reverse=True) if sum(slow.values()) > least else []
    return [name for name in worst if slow[name] >= slow[worst[0]] / 5]


def _span(seconds: float) -> str:
    amount, unit = in_units(seconds)
    return f"{amount:.{2 if amount < 99 else 3}g}\N{NO-BREAK SPACE}{unit}"
