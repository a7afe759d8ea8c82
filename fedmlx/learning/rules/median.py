"""The median of each number, from Yin et al., "Byzantine-Robust Distributed Learning" (2018)."""

from fedmlx.config import Config
from fedmlx.learning.rules.trimmed_mean import trimmed
from fedmlx.learning.server.fold import Cohort, Reduce


def reducer(cohort: Cohort, config: Config) -> Reduce:
    return trimmed(cohort, (len(cohort.updates) - 1) // 2)
