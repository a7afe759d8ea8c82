"""What `clients` shows: each member with what it has contributed, and the open invites."""

from typing import Any

from fedmlx.coordinator import reports
from fedmlx.coordinator.network import membership
from fedmlx.coordinator.storage.store import Store

_RECENT = 10  # updates over which the norm and the angle are averaged
_CONTRIBUTIONS = """
    SELECT client, count(*) AS updates, sum(examples) AS examples, max(round) AS last_round,
        avg(norm) FILTER (WHERE age <= ?) AS norm, avg(angle) FILTER (WHERE age <= ?) AS angle
    FROM (
        SELECT client, examples, v.round, norm, angle, row_number() OVER (PARTITION BY client ORDER BY a.id DESC) AS age
        FROM assignments a JOIN updates USING (token) JOIN versions v ON v.id = committed
        WHERE kind = 'train' AND NOT abandoned
    )
    GROUP BY client
"""
_NONE = {"updates": 0, "examples": 0, "last_round": None, "norm": None, "angle": None}


async def roster(store: Store) -> dict[str, list[dict[str, Any]]]:
    members = (await reports.status(store))["clients"]
    rows = await store.read(_CONTRIBUTIONS, _RECENT, _RECENT)
    given = {row["client"]: {key: row[key] for key in _NONE} for row in rows}
    return {
        "clients": [member | given.get(member["name"], _NONE) for member in members],
        "invites": await membership.open_invites(store),
    }
