"""The log of what was refused, kept so that no flood can fill it."""

import time

from fedmlx.causes import Cause
from fedmlx.coordinator import log
from fedmlx.coordinator.storage import logs
from fedmlx.coordinator.storage.store import Store
from fedmlx.protocol.limits import Allowance

_QUIET = 60.0  # seconds before the same refusal is logged again


class Refusals:
    """Repeats are counted in memory and saved once a second, as one row for each client and wording."""

    def __init__(self) -> None:
        self._unsaved: dict[tuple[str, str], tuple[str, Cause, int]] = {}
        self._logged: dict[tuple[str, str], float] = {}
        self._lines = Allowance(per_second=0.2, burst=50)

    def note(self, client: str | None, cause: Cause) -> None:
        """`client` is None for a stranger."""
        cause = Cause.received(cause.words, cause)
        key, now = (client or "", cause.words), time.monotonic()
        if (earlier := self._unsaved.get(key)) or len(self._unsaved) < logs.MOST_REFUSALS:
            self._unsaved[key] = (client or "", cause, earlier[2] + 1 if earlier else 1)
        if now > self._logged.get(key, -1.0) and self._lines.spend(1, now):
            self._logged = {other: until for other, until in self._logged.items() if until > now} | {key: now + _QUIET}
            log.warning("refused from %s: %s", client or "a stranger", cause)

    async def save(self, store: Store) -> None:
        if self._unsaved:
            async with store.writing() as db:
                saving, self._unsaved = self._unsaved, {}
                await logs.add_refusals(db, saving.values())
