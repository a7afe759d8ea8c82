"""The learning rate as a function of how far the run has come. With no state of its own, it survives any restart."""

import math
from typing import TypeVar

from msgspec.structs import replace

from fedmlx.config.tables import Phase, Stepping

S = TypeVar("S", bound=Stepping)


def spanning(settings: S, total: int | None) -> S:
    """`settings` with its schedule's last phase lasting to the end of the run, unless that has a length of its own."""
    if not settings.schedule or settings.schedule[-1].rounds or total is None:
        return settings
    *earlier, last = settings.schedule
    left = total - sum(phase.rounds or 0 for phase in earlier)
    return replace(settings, schedule=[*earlier, replace(last, rounds=max(1, left))])


def rate(settings: Stepping, done: float) -> float:
    """The rate once `done` rounds are over. Each phase starts where the one before it ended."""
    peak = settings.learning_rate
    for phase in settings.schedule:
        if phase.rounds is None or done < phase.rounds:
            return _within(phase, peak, done)
        peak, done = _within(phase, peak, phase.rounds), done - phase.rounds
    return peak


def _within(phase: Phase, peak: float, done: float) -> float:
    if done < phase.warmup:
        return peak * min(1.0, (done + 1) / phase.warmup)  # so that no round trains at a rate of zero
    done -= phase.warmup
    end, share = phase.end or 0.0, done / max(1, (phase.rounds or 0) - phase.warmup)
    match phase.kind:
        case "step":
            return peak * math.pow(phase.factor or 1.0, done // (phase.every or 1))
        case "exponential":
            return peak * math.pow(phase.factor or 1.0, done)
        case "cosine":
            return end + (peak - end) * (1 + math.cos(math.pi * share)) / 2
        case "linear":
            return peak + (end - peak) * share
    return peak
