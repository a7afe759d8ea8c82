"""The trimmed mean of each number, from Yin et al., "Byzantine-Robust Distributed Learning" (2018)."""

import numpy as np

from fedmlx.config import Config
from fedmlx.learning.server.fold import Cohort, Reduce


def reducer(cohort: Cohort, config: Config) -> Reduce:
    n = len(cohort.updates)
    return trimmed(cohort, min(config.aggregation.hostile(n), (n - 1) // 2))


def trimmed(cohort: Cohort, f: int) -> Reduce:
    """For each number, the mean of what is left without its f smallest and f largest values."""

    def reduce(name: str, stack: np.ndarray) -> np.ndarray:
        ordered = np.sort(stack * cohort.discounts(name).astype(np.float32)[:, None], axis=0)
        mean: np.ndarray = ordered[f : len(stack) - f].mean(axis=0)
        return mean

    return reduce
