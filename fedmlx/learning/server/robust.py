"""Aggregation rules that a minority of hostile clients cannot steer. Every update counts the same, whatever it claims.

The median and the trimmed mean are from Yin et al., "Byzantine-Robust Distributed Learning" (2018), and multi-Krum is
from Blanchard et al., "Machine Learning with Adversaries" (2017).
"""

import math

import numpy as np

from fedmlx.learning.server.fold import Cohort, Reduce


def rule(name: str, cohort: Cohort, tolerance: float) -> Reduce:
    """`tolerance` is the share of the updates that may be hostile: at least one, and at most what the rule can bear."""
    n = len(cohort.updates)
    hostile = max(1, math.floor(tolerance * n + 1e-9))
    if name == "krum":
        return _krum(cohort, max(0, min(hostile, (n - 3) // 2)))
    return _trimmed(cohort, min(n if name == "median" else hostile, (n - 1) // 2))


def _discounted(cohort: Cohort, name: str, stack: np.ndarray, dtype: type) -> np.ndarray:
    scaled: np.ndarray = stack * cohort.discounts(name).astype(dtype)[:, None]
    return scaled


def _trimmed(cohort: Cohort, f: int) -> Reduce:
    """For each number, the mean of what is left without its f smallest and f largest values."""

    def reduce(name: str, stack: np.ndarray) -> np.ndarray:
        ordered = np.sort(_discounted(cohort, name, stack, np.float32), axis=0)
        mean: np.ndarray = ordered[f : len(stack) - f].mean(axis=0)
        return mean

    return reduce


def _krum(cohort: Cohort, f: int) -> Reduce:
    """The mean of the n - f updates that lie closest to their n - f - 2 nearest neighbours. Ties go by name."""
    n = len(cohort.updates)
    products = np.zeros((n, n))
    for name, _, stack in cohort.blocks():
        rows = _discounted(cohort, name, stack, np.float64)
        products += rows @ rows.T
    distances = np.diag(products)[:, None] + np.diag(products) - 2 * products  # squared
    np.fill_diagonal(distances, np.inf)
    scores = np.sort(distances, axis=1)[:, : max(0, n - f - 2)].sum(axis=1)
    chosen = np.argsort(scores, kind="stable")[: n - f]
    return cohort.mean(np.isin(np.arange(n), chosen).astype(float).tolist(), n - f)
