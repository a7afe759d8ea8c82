"""The mean of the updates, each with the same weight."""

from fedmlx.config import Config
from fedmlx.learning.server.fold import Cohort, Reduce


def reducer(cohort: Cohort, config: Config) -> Reduce:
    n = len(cohort.updates)
    return cohort.mean([1.0] * n, config.privacy.denominator if config.privacy else n)
