"""Whether a run is learning."""

import math
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Literal

from msgspec import Struct

_GAIN, _LOSS = 0.005, 0.05  # the shares of a metric by which it must have moved


class Trend(Struct, frozen=True, rename={"direction": "verdict"}):
    """`now` and `before` are the metric's medians over the last `window` rounds, and over an earlier such stretch."""

    direction: Literal["early", "unmeasured", "improving", "flat", "stalled", "worsening", "broken"]
    metric: str | None = None
    latest: float | None = None
    before: float | None = None
    now: float | None = None
    window: int = 0


def trend(rounds: Sequence[Mapping[str, float | None]], watched: str, highest: bool) -> Trend:
    """Judge by the `watched` metric, or by a loss if that is not measured. `rounds` begins with the start."""
    for metric, sign in ((watched, 1 if highest else -1), ("loss", -1), ("val_loss", -1), ("train_loss", -1)):
        reported = [row[metric] for row in rounds if metric in row]
        if values := [value for value in reported if value is not None]:  # one that privacy withholds is always null
            return Trend("broken", metric) if reported[-1] is None else _judged(metric, sign, values)
    return Trend("unmeasured" if len(rounds) > 2 else "early")


def _judged(metric: str, sign: int, values: list[float]) -> Trend:
    if len(values) < 4:
        return Trend("early", metric, values[-1])
    window = min(max(3, len(values) // 5), len(values) // 2)
    now, *earlier = (median(values[end - window : end]) for end in range(len(values), window - 1, -window))
    # Second differences leave out the slope. For Gaussian noise, this is about twice the error of two medians' gap.
    tail = values[-2 * window :]
    noise = 2 * median(abs(a - 2 * b + c) for a, b, c in zip(tail, tail[1:], tail[2:], strict=False))
    noise /= math.sqrt(window)
    best = max(earlier, key=lambda value: sign * value)
    if sign * (now - earlier[0]) > max(noise, _GAIN * abs(earlier[0])):
        return Trend("improving", metric, values[-1], earlier[0], now, window)
    if sign * (best - now) > max(2 * noise, _LOSS * abs(best)):  # the best of several is lucky too
        return Trend("worsening", metric, values[-1], best, now, window)
    if len(values) <= 12:
        return Trend("early", metric, values[-1])
    if sign * (now - values[0]) < _GAIN * abs(values[0]):
        return Trend("stalled", metric, values[-1], values[0], now, window)
    return Trend("flat", metric, values[-1], earlier[0], now, window)
