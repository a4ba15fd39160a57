"""Wilson's score interval, extended to any statistic in [0, 1] that is computed from groups of rows."""

import math

import numpy as np
from numpy.typing import NDArray

from ..arrays import Ints

Z_95 = 1.959963984540054


def compute_wilson_bounds(value: float, standard_error: float, effective_groups: float) -> tuple[float, float]:
    """Return the lower and upper 95% bounds of a statistic in [0, 1].

    A score interval tests each candidate value with the variance implied by that value. Here that is the
    variance of the observed groups mixed with enough groups at 0 (or at 1) to move the mean to the candidate. So
    the interval allows for rare groups that the sample missed, and has a positive width even if `standard_error`
    is 0. For independent binary rows it is Wilson's interval.
    """
    value = min(max(value, 0.0), 1.0)
    variance = standard_error**2
    if variance > 0 and 0 < value < 1:
        # Limit the sample size to the n whose binomial variance, value * (1 - value) / n, equals `variance`.
        effective_groups = min(effective_groups, value * (1 - value) / variance)
    return (
        _compute_lower_bound(value, variance, effective_groups),
        1 - _compute_lower_bound(1 - value, variance, effective_groups),
    )


def compute_rate_bounds(outcomes: NDArray[np.bool_], groups: Ints) -> tuple[float, float]:
    """Return the 95% bounds of the mean of `outcomes` [rows], with the cluster-robust variance of `groups` [rows].

    That variance is what a bootstrap of the groups estimates, so no resampling is needed.
    """
    rate = float(outcomes.mean())
    standard_error = float(np.linalg.norm(np.bincount(groups, outcomes - rate))) / len(outcomes)
    return compute_wilson_bounds(rate, standard_error, count_effective_groups(groups))


def _compute_lower_bound(value: float, variance: float, size: float) -> float:
    """Solve size * d^2 = z^2 * (value - d) * (size * variance / value + d) for d, and return value - d."""
    if value == 0:
        return 0.0
    quadratic = size / Z_95**2 + 1
    linear = value - size * variance / value
    return max(0.0, value - (linear + math.sqrt(linear**2 + 4 * quadratic * size * variance)) / (2 * quadratic))


def count_effective_groups(groups: Ints, labels: Ints | None = None) -> float:
    """Return Kish's effective sample size of group codes [rows], which is the group count if sizes are equal.

    Pass class codes `labels` [rows] for a statistic that weights classes equally (AUC, macro-F1): a rare class
    then lowers the result.
    """
    sizes = np.bincount(groups)
    total = float(sizes.sum() ** 2 / np.square(sizes).sum())
    if labels is None:
        return total
    class_sizes = np.array([count_effective_groups(groups[labels == code]) for code in np.unique(labels)])
    return min(total, float(len(class_sizes) ** 2 / (1 / class_sizes).sum()))
