"""The log of what was refused, kept so that no flood can fill it."""

import logging
import time
from collections import Counter

from fedmlx.coordinator.storage.store import Store
from fedmlx.protocol.limits import Allowance
from fedmlx.text import printable

log = logging.getLogger(__name__)

MOST_ROWS = 1000
_QUIET = 60.0  # seconds before the same refusal is logged again


class Refusals:
    """Repeats are counted in memory and saved once a second, as one row for each client and reason."""

    def __init__(self) -> None:
        self._unsaved: Counter[tuple[str, str]] = Counter()
        self._logged: dict[tuple[str, str], float] = {}
        self._lines = Allowance(per_second=0.2, burst=50)

    def note(self, client: str | None, reason: str) -> None:
        """`client` is None for a stranger."""
        key, now = (client or "", printable(reason)), time.monotonic()
        if key in self._unsaved or len(self._unsaved) < MOST_ROWS:
            self._unsaved[key] += 1
        if now > self._logged.get(key, -1.0) and self._lines.spend(1, now):
            self._logged = {other: until for other, until in self._logged.items() if until > now} | {key: now + _QUIET}
            log.warning("refused from %s: %s", client or "a stranger", key[1])

    async def save(self, store: Store) -> None:
        if not self._unsaved:
            return
        async with store.writing() as db:
            counts, self._unsaved = self._unsaved, Counter()
            await db.each(
                "INSERT INTO refusals VALUES (?, ?, ?, ?, NULL) "
                "ON CONFLICT DO UPDATE SET count = count + excluded.count, last = excluded.last",
                [(*key, count, time.time()) for key, count in counts.items()],
            )
            await db.run(
                "DELETE FROM refusals WHERE rowid IN (SELECT rowid FROM refusals ORDER BY last DESC LIMIT -1 OFFSET ?)",
                MOST_ROWS,
            )
