"""What is amiss with each client, in words for the operator's log, `fedmlx status` and the client's owner."""

import time
from collections import defaultdict
from dataclasses import dataclass

from fedmlx.causes import Cause
from fedmlx.coordinator import log
from fedmlx.protocol.limits import Allowance
from fedmlx.protocol.messages import Heartbeat

_AHEAD = Cause(
    "ahead_of_backup",
    "it has done work that the coordinator has no record of, so the state folder was restored from an older copy. It "
    "goes on, but its personal layers and state stem from the lost rounds; to start those afresh, stop its agent and "
    "delete state.safetensors in its home. Any privacy spent in those rounds is missing from epsilon",
)


@dataclass
class _Problems:
    advice: Cause | None = None  # on why its work is being lost
    trouble: Cause | None = None  # why its agent last ended
    ahead: bool = False  # of this state folder
    logged: str | None = None


class Notices:
    def __init__(self) -> None:
        self._clients: defaultdict[str, _Problems] = defaultdict(_Problems)
        self._warnings = Allowance(per_second=0.1, burst=20)

    def for_owner(self, name: str) -> Cause | None:
        client = self._clients[name]
        return client.advice or (_AHEAD if client.ahead else None)

    def for_operator(self, name: str) -> Cause | None:
        return self._clients[name].trouble or self.for_owner(name)

    def advise(self, name: str, advice: Cause | None) -> None:
        self._clients[name].advice = advice
        if advice:
            self._warn(name, advice)

    def ended(self, name: str, trouble: Cause) -> None:
        self._clients[name].trouble = trouble
        self._warn(name, trouble)

    def vanished(self, name: str, number: int, last: Heartbeat) -> None:
        words = (
            f"it vanished while at work on round {number}. Its task crashed or exited, its agent was killed, as for "
            "lack of memory, or its machine slept or lost the network; its own log may say which"
        )
        said = last.trouble and Cause.received(last.trouble, last.trouble_cause)
        self.ended(name, said or Cause("vanished", words, {"round": number}))

    def ahead(self, name: str, ahead: bool) -> None:
        self._clients[name].ahead = ahead
        if ahead:
            self._warn(name, _AHEAD)

    def delivered(self, name: str) -> None:
        self._clients[name].advice = self._clients[name].trouble = None

    def _warn(self, name: str, cause: Cause) -> None:
        """Neither a large fleet nor one member can fill the log. `status` has what is left out."""
        if cause.words != self._clients[name].logged and self._warnings.spend(1, time.monotonic()):
            self._clients[name].logged = cause.words
            log.warning("%s: %s", name, cause)
