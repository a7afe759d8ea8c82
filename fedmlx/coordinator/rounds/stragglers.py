"""Whose work keeps coming to nothing, and what would let it count. It does no I/O."""

from collections import Counter

from fedmlx.causes import Cause
from fedmlx.config import Config

_TIMEOUTS = 2  # in a row, after which rounds no longer wait for a client
_MISSES = 3  # in a row of any kind, which is more than a spare client's ordinary bad luck
_HANGS = "If its task hangs, restart its agent."


class Stragglers:
    def __init__(self) -> None:
        self._misses, self._timeouts = Counter[str](), Counter[str]()
        self.advice: dict[str, Cause] = {}  # for each client with whom that has become a habit

    def __contains__(self, client: str) -> bool:
        """Whether rounds have stopped waiting for this client."""
        return self._timeouts[client] >= _TIMEOUTS

    def delivered(self, client: str) -> None:
        del self._misses[client], self._timeouts[client]
        self.advice.pop(client, None)

    def missed(self, client: str, config: Config, timed_out: bool) -> None:
        """The client was still at work when its assignment ended."""
        buffered = config.aggregation.mode == "buffered"
        self._misses[client] += 1
        self._timeouts[client] += timed_out and not buffered
        if client in self:
            self.advice[client] = Cause(
                "keeps_timing_out",
                f"its work is lost, since it keeps taking longer than rounds.timeout = {config.rounds.timeout:g} s. "
                f'Raise that, lower client.epochs or client.steps, or set aggregation.mode = "buffered". {_HANGS}',
            )
        elif self._misses[client] >= _MISSES and buffered:
            self.advice[client] = Cause(
                "keeps_going_stale",
                "its work is lost, since it keeps falling more than aggregation.max_staleness = "
                f"{config.aggregation.max_staleness} rounds behind. Raise that or aggregation.buffer. {_HANGS}",
            )
        elif self._misses[client] >= _MISSES:
            self.advice[client] = Cause(
                "keeps_being_outrun",
                f"its work is lost, since faster clients keep filling rounds.max_clients = {config.rounds.max_clients} "
                f'first. Raise that, lower rounds.spare_clients, or set aggregation.mode = "buffered". {_HANGS}',
            )
