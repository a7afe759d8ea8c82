"""FedAvg: the mean of the updates, weighted by their example counts."""

from fedmlx.config import Config
from fedmlx.learning.server.fold import Cohort, Reduce


def reducer(cohort: Cohort, config: Config) -> Reduce:
    counts = [update.examples for update in cohort.updates]
    return cohort.mean(counts, config.privacy.denominator if config.privacy else sum(counts))
