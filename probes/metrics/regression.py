"""Regression metrics, with percentile intervals from a bootstrap of the groups."""

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Floats, Ints, check_finite, check_row_count, encode_groups
from ..groups import require_varying_targets
from .bootstrap import Interval, Statistic, Weights, assign_resampling_units, evaluate_statistic, resample_statistic
from .means import mean_interval


def r2_score(targets: ArrayLike, predictions: ArrayLike) -> float:
    """Return the coefficient of determination of predictions [rows]. It is NaN if targets [rows] are constant."""
    targets, predictions = _check_columns(targets, predictions)
    return evaluate_statistic(build_r2_statistic(targets, predictions, np.zeros(len(targets), np.intp)), n_groups=1)


def r2_interval(
    targets: ArrayLike, predictions: ArrayLike, groups: ArrayLike | None = None, resamples: int = 2000, seed: int = 42
) -> Interval:
    """Return `r2_score` with its interval. The other parameters are those of `auc_interval`.

    Raises `InsufficientDataError` if there are under 10 groups or the targets are constant.
    """
    targets, predictions, units = _check_and_assign_units(targets, predictions, groups, seed)
    statistic = build_r2_statistic(targets, predictions, units)
    return resample_statistic(statistic, units, resamples, seed).compute_interval()


def r2_difference_interval(
    targets: ArrayLike,
    first_predictions: ArrayLike,
    second_predictions: ArrayLike,
    groups: ArrayLike | None = None,
    resamples: int = 2000,
    seed: int = 42,
) -> Interval:
    """Return the R² of `first_predictions` minus that of `second_predictions`, with a paired interval."""
    targets, first_predictions, units = _check_and_assign_units(targets, first_predictions, groups, seed)
    first = build_r2_statistic(targets, first_predictions, units)
    second = build_r2_statistic(*_check_columns(targets, second_predictions), units)
    sample = resample_statistic(lambda weights: first(weights) - second(weights), units, resamples, seed)
    return sample.compute_interval()


def spearman_interval(
    targets: ArrayLike, predictions: ArrayLike, groups: ArrayLike | None = None, resamples: int = 2000, seed: int = 42
) -> Interval:
    """Like `r2_interval`, for Spearman's rank correlation. It is 0 for constant predictions."""
    targets, predictions, units = _check_and_assign_units(targets, predictions, groups, seed)
    rankings = [_Ranking(targets), _Ranking(predictions)]

    def statistic(weights: Weights) -> Floats:
        row_weights = weights[:, units].astype(np.float64)
        first, second = (ranking.compute_centered_ranks(row_weights) for ranking in rankings)
        norm = np.sqrt(np.vecdot(row_weights * first, first) * np.vecdot(row_weights * second, second))
        return np.vecdot(row_weights * first, second) / np.where(norm > 0, norm, np.inf)

    return resample_statistic(statistic, units, resamples, seed).compute_interval()


def mean_absolute_error_interval(
    targets: ArrayLike, predictions: ArrayLike, groups: ArrayLike | None = None, resamples: int = 2000, seed: int = 42
) -> Interval:
    """Like `r2_interval`, for the mean absolute error."""
    targets, predictions, units = _check_and_assign_units(targets, predictions, groups, seed)
    return mean_interval(np.abs(targets - predictions), units, resamples, seed, "percentile")


def build_r2_statistic(targets: Floats, predictions: Floats, groups: Ints) -> Statistic:
    """Return R² as a function of the weights of `groups` (codes [rows]). It is NaN where the targets are constant."""
    shifted = targets - np.median(targets)  # Avoids cancellation in the variance.
    columns = (np.ones(len(targets)), shifted, shifted**2, (targets - predictions) ** 2)
    group_sums = np.stack([np.bincount(groups, column) for column in columns])

    def statistic(weights: Weights) -> Floats:
        count, total, squares, errors = group_sums @ weights[:, : group_sums.shape[1]].T
        variation = squares - total**2 / count
        return 1 - errors / np.where(variation > 1e-12 * squares, variation, np.nan)

    return statistic


class _Ranking:
    """Sorts values [rows] once, to rank them under any row weights."""

    def __init__(self, values: Floats) -> None:
        self._order = np.argsort(values)
        self._codes, counts = np.unique(values, return_inverse=True, return_counts=True)[1:]
        self._starts = np.cumsum(counts) - counts

    def compute_centered_ranks(self, row_weights: Floats) -> Floats:
        """Return the ranks minus their mean, as [weightings, rows]. Tied values get their mean rank."""
        counts = np.add.reduceat(row_weights[:, self._order], self._starts, axis=1)
        cumulative = np.cumsum(counts, axis=1)
        return (cumulative - (counts + cumulative[:, -1:]) / 2)[:, self._codes]


def _check_columns(targets: ArrayLike, predictions: ArrayLike) -> tuple[Floats, Floats]:
    targets, predictions = check_finite(targets, "targets"), check_finite(predictions, "predictions")
    check_row_count(predictions, len(targets), "predictions")
    return targets, predictions


def _check_and_assign_units(
    targets: ArrayLike, predictions: ArrayLike, groups: ArrayLike | None, seed: int
) -> tuple[Floats, Floats, Ints]:
    targets, predictions = _check_columns(targets, predictions)
    group_codes = encode_groups(groups, len(targets))
    require_varying_targets(targets, group_codes)
    return targets, predictions, assign_resampling_units(group_codes, seed)
