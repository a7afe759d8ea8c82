"""Pooling what several clients measured. It needs no MLX, so that an audit can do it again."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping


def pooled(reports: Iterable[tuple[float, Mapping[str, float]]], prefix: str, spread: bool = False) -> dict[str, float]:
    """Each metric's weighted mean over the clients that gave a number, and with `spread` its deviation."""
    samples = defaultdict(list)
    for weight, metrics in reports:
        for name, value in metrics.items():
            if weight > 0 and math.isfinite(value):
                samples[name].append((weight, value))
    result = {}
    for name, pairs in samples.items():
        total = sum(weight for weight, _ in pairs)
        mean = result[prefix + name] = sum(weight / total * value for weight, value in pairs)
        if spread:
            variance = sum(weight / total * (value - mean) * (value - mean) for weight, value in pairs)
            result[f"{prefix}{name}_std"] = math.sqrt(variance)
    return result
