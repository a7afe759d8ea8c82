"""How long a call of a user's function may take before it counts as hung."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from fedmlx.errors import FedmlxError
from fedmlx.learning.runtime import thread

_LEAST = 30.0  # seconds, which leaves time to compile a step, however short a round is
_LEEWAY = 10


class TimeLimits:
    """Nothing says how long a function needs but its earlier calls, so the first gets the leeway on `timeout`."""

    def __init__(self) -> None:
        self._longest: dict[str, float] = {}

    @contextmanager
    def calling(self, what: str, timeout: float) -> Iterator[None]:
        """On the MLX thread. `sys.exit` becomes an error too, as it would end a command with no word, and status 0."""
        seconds, began = max(_LEAST, timeout, _LEEWAY * self._longest.get(what, timeout)), time.monotonic()
        advice = "if it needs longer, raise rounds.timeout"
        with thread.executor.limit(seconds, f"{what} hung: after {seconds:.0f} s it was still at {{where}}; {advice}"):
            try:
                yield
            except SystemExit as error:
                raise FedmlxError(f"{what} called sys.exit({error.code!r}); have it return, or raise") from error
        self._longest[what] = max(self._longest.get(what, 0.0), time.monotonic() - began)
