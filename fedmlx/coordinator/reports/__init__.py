"""What `history` and `status` show. Neither needs the daemon, or MLX."""

from collections import defaultdict
from typing import Any

import msgspec

from fedmlx.coordinator.storage import versions
from fedmlx.coordinator.storage.store import Store


async def history(store: Store, only: int | None = None) -> list[dict[str, Any]]:
    """Every round, or `only` the one that made this version."""
    span = (only or 0, only or 2**62)
    async with store.reading() as db:
        rounds = await versions.rounds(db, span)
        accepted = await db.run(
            "SELECT committed, client, round, examples, norm, angle FROM assignments JOIN updates USING (token) "
            "WHERE committed BETWEEN ? AND ? ORDER BY client, id",
            *span,
        )
    contributions = defaultdict(list)
    for row in accepted:
        contributions[row["committed"]].append(row)
    return [
        {
            **{key: row[key] for key in ("round", "started", "finished", "bytes_up", "bytes_down")},
            "clients": [
                {"name": part["client"], "examples": part["examples"], "staleness": row["round"] - part["round"]}
                | {"norm": part["norm"], "angle": part["angle"]}
                for part in contributions[row["id"]]
            ],
            "metrics": versions.Version.of(row).metrics,
        }
        for row in rounds
    ]


async def status(store: Store) -> dict[str, Any]:
    folder = store.folder
    running = folder.in_use
    try:
        live = msgspec.json.decode(folder.status.read_bytes())
    except (OSError, msgspec.DecodeError):  # not written yet or, as it is never synced, lost in a power cut
        live = {"finished": False, "waiting_for": "the coordinator to start", "clients": {}}
    async with store.reading() as db:
        head, kept, ranking = await versions.head(db), await versions.kept(db), await db.get("best")
        total, privacy = await db.get("total"), await db.get("privacy")
        releases = await db.get("client_versions") or {}
        clients = await db.run("SELECT name, hardware, revoked FROM clients ORDER BY name")
        refusals = await db.run("SELECT * FROM refusals ORDER BY last DESC LIMIT 20")
    best = versions.best(kept.values(), *ranking) if ranking else None

    def whereabouts(name: str) -> dict[str, Any]:
        seen: dict[str, Any] = live["clients"].get(name, {})
        offline: dict[str, Any] = {
            "online": False,
            "last_seen": seen.get("last_seen"),
            "activity": None,
            "resting": None,
            "progress": {},
        }
        return (seen if running and seen else offline) | {"notice": seen.get("notice")}

    return {
        "federation": folder.identity.public.id.hex(),
        "running": running,
        "finished": live["finished"],
        "paused": live.get("paused", False),
        "privacy": privacy,
        "round": head.round if head else 0,
        "total": total,
        "waiting_for": None if live["finished"] else live["waiting_for"] if running else "the coordinator to start",
        "metrics": head.metrics if head else {},
        "kept_rounds": list(kept),
        "best_round": best.round if best else None,
        "clients": [
            {
                "name": row["name"],
                "hardware": row["hardware"],
                "version": releases.get(row["name"]),
                "revoked": bool(row["revoked"]),
                **whereabouts(row["name"]),
            }
            for row in clients
        ],
        "refusals": [{**dict(row), "client": row["client"] or None} for row in refusals],
    }
