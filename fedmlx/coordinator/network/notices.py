"""What is amiss with each client, in words for the operator's log, `fedmlx status` and the client's owner."""

import logging
import time
from collections import defaultdict
from dataclasses import dataclass

from fedmlx.protocol.limits import Allowance
from fedmlx.text import printable

log = logging.getLogger(__name__)

_AHEAD = (
    "it has done work that the coordinator has no record of, so the state folder was restored from an older copy. It "
    "goes on, but its personal layers and state stem from the lost rounds; to start those afresh, stop its agent and "
    "delete state.safetensors in its home. Any privacy spent in those rounds is missing from epsilon"
)
VANISHED = (
    "it vanished while at work on round {}. Its task crashed or exited, its agent was killed, as for lack of memory, "
    "or its machine slept or lost the network; its own log may say which"
)


@dataclass
class _Amiss:
    advice: str | None = None  # on why its work is being lost
    trouble: str | None = None  # why its agent last ended
    ahead: bool = False  # of this state folder
    logged: str | None = None


class Notices:
    def __init__(self) -> None:
        self._clients: defaultdict[str, _Amiss] = defaultdict(_Amiss)
        self._warnings = Allowance(per_second=0.1, burst=20)

    def for_owner(self, name: str) -> str | None:
        client = self._clients[name]
        return client.advice or (_AHEAD if client.ahead else None)

    def for_operator(self, name: str) -> str | None:
        return self._clients[name].trouble or self.for_owner(name)

    def advise(self, name: str, advice: str | None) -> None:
        self._clients[name].advice = advice
        if advice:
            self._warn(name, advice)

    def ended(self, name: str, trouble: str) -> None:
        self._clients[name].trouble = trouble = printable(trouble)
        self._warn(name, trouble)

    def ahead(self, name: str, ahead: bool) -> None:
        self._clients[name].ahead = ahead
        if ahead:
            self._warn(name, _AHEAD)

    def delivered(self, name: str) -> None:
        self._clients[name].advice = self._clients[name].trouble = None

    def _warn(self, name: str, text: str) -> None:
        """Neither a large fleet nor one member can fill the log. `status` has what is left out."""
        if text != self._clients[name].logged and self._warnings.spend(1, time.monotonic()):
            self._clients[name].logged = text
            log.warning("%s: %s", name, text)
