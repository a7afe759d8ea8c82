"""Multi-Krum, from Blanchard et al., "Machine Learning with Adversaries" (2017)."""

import numpy as np

from fedmlx.config import Config
from fedmlx.learning.server.fold import Cohort, Reduce


def reducer(cohort: Cohort, config: Config) -> Reduce:
    """The mean of the n - f updates that lie closest to their n - f - 2 nearest neighbours. Ties go by name."""
    n = len(cohort.updates)
    f = max(0, min(config.aggregation.hostile(n), (n - 3) // 2))
    products = np.zeros((n, n))
    for name, stack in cohort.blocks():
        rows = stack * cohort.discounts(name)[:, None]
        products += rows @ rows.T
    distances = np.diag(products)[:, None] + np.diag(products) - 2 * products  # squared
    np.fill_diagonal(distances, np.inf)
    scores = np.sort(distances, axis=1)[:, : max(0, n - f - 2)].sum(axis=1)
    chosen = np.argsort(scores, kind="stable")[: n - f]
    return cohort.mean(np.isin(np.arange(n), chosen).astype(float).tolist(), n - f)
