"""What the page asks for every second. Only the page reads it, so it may change in any release."""

import time
from contextlib import suppress
from typing import Any

from msgspec.structs import asdict

from fedmlx.coordinator.storage import versions
from fedmlx.coordinator.storage.store import Store, Transaction
from fedmlx.dashboard import advice, attempts
from fedmlx.dashboard.attempts import Form
from fedmlx.dashboard.snapshot import Snapshot

_WORTH_WATCHING = 3.0  # seconds; the page follows shorter rounds as they end, not as they go


async def content(store: Store, run: Snapshot, command: advice.Commands, seen: str, chosen: int | None) -> Any:
    """`seen` is the `cursor` of the page's last answer, and `chosen` the round whose timeline it wants."""
    past, flagged = run.past, advice.flagged(run)
    federation, _, version = seen.partition(":")
    since = int(version) if federation == past.federation and version.isdecimal() and len(version) < 19 else 0
    async with store.reading() as db:
        timeline, checkpoints = await _timeline(db, run, chosen), await _checkpoints(db, store)
    return {
        **run.status,
        "name": command.folder.resolve().name,
        "cursor": f"{past.federation}:{past.version}",
        "clock": time.time(),
        "condition": run.condition,
        "simulated": run.simulated,
        "length": len(past.rounds),
        "rounds": [row for row in past.rounds if row.read_at > since or since > past.version],
        "pace": past.pace,
        "traffic": past.traffic,
        "trend": past.trend,
        "learning": advice.learning(run),
        "holdup": advice.holdup(run),
        "steps": advice.steps(run, command),
        "clients": [
            client
            | asdict(past.forms.get(name := client["name"], Form()))
            | {"state": run.states[name], "flagged": name in flagged}
            | {"updates": past.updates[name], "examples": past.examples.get(name)}
            for client in run.status["clients"]
        ],
        "timeline": timeline,
        "checkpoints": checkpoints,
        "export": command("export", "model.safetensors"),
        "changes": run.changes,
    }


async def _timeline(db: Transaction, run: Snapshot, chosen: int | None) -> dict[str, Any] | None:
    rounds, began = run.past.rounds, min((attempt.assigned for attempt in run.under_way), default=run.now)
    lasting = max(run.past.pace or 0, run.now - began) > _WORTH_WATCHING
    if run.under_way and (len(rounds) < 2 or (lasting if chosen is None else chosen >= len(rounds))):
        return {"round": len(rounds), "open": True, "started": began, "finished": run.now, "attempts": run.under_way}
    if len(rounds) < 2:
        return None
    row = rounds[-1 if chosen is None else max(1, min(chosen, len(rounds) - 1))]
    [own] = await attempts.of_rounds(db, [row])
    return {"round": row.round, "open": False, "started": row.started, "finished": row.finished, "attempts": own}


async def _checkpoints(db: Transaction, store: Store) -> list[dict[str, int]]:
    found = []
    for number, version in (await versions.kept(db)).items():
        with suppress(FileNotFoundError):  # given up this instant
            found.append({"round": number, "bytes": store.folder.weights(version.checkpoint).stat().st_size})
    return found
