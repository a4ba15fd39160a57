"""Intervals for metrics that are functions of sums over rows: means, accuracy and F1."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..arrays import Floats, Ints, check_finite, check_numeric, check_row_count, encode_groups, encode_values
from ..groups import MIN_GROUPS, InsufficientDataError, require_groups
from .bootstrap import Interval, IntervalMethod, Statistic, Weights, assign_resampling_units, resample_statistic
from .wilson import count_effective_groups


def mean_interval(
    values: ArrayLike,
    groups: ArrayLike | None = None,
    resamples: int = 2000,
    seed: int = 42,
    method: IntervalMethod = "wilson",
) -> Interval:
    """Return the mean of values [rows], with an interval from resampling `groups` [rows].

    `method` applies only if every value is 0 or 1. Any other mean gets a percentile interval.
    """
    column = check_finite(values, "values")
    group_codes = encode_groups(groups, len(column))
    if (n_groups := group_codes.max(initial=-1) + 1) < MIN_GROUPS:
        raise InsufficientDataError(f"not enough data: a mean needs {MIN_GROUPS} groups, but there are {n_groups}")
    effective_groups = count_effective_groups(group_codes) if np.isin(column, (0, 1)).all() else None
    statistic = _build_ratio_statistic(column, np.ones_like(column), group_codes)
    return resample_statistic(statistic, group_codes, resamples, seed, effective_groups).compute_interval(method)


def ratio_interval(
    numerators: ArrayLike, denominators: ArrayLike, groups: ArrayLike, resamples: int, seed: int
) -> Interval:
    """Return sum(numerators) / sum(denominators), with a bootstrap interval over `groups`. All are [rows]."""
    columns = check_numeric(numerators, "numerators"), check_numeric(denominators, "denominators")
    codes = encode_groups(groups, len(columns[0]))
    if (count := codes.max(initial=-1) + 1) < MIN_GROUPS:
        raise InsufficientDataError(f"not enough data: an interval needs {MIN_GROUPS} groups, but there are {count}")
    return resample_statistic(_build_ratio_statistic(*columns, codes), codes, resamples, seed).compute_interval()


def mean_difference_interval(
    labels: ArrayLike, values: ArrayLike, groups: ArrayLike | None = None, resamples: int = 2000, seed: int = 42
) -> Interval:
    """Return the mean of values [rows] in the positive class minus that in the negative class, with its interval."""
    codes, classes, group_codes = require_groups(labels, groups)
    column = check_finite(values, "values")
    check_row_count(column, len(codes), "values")
    if len(classes) != 2:
        raise ValueError(f"labels must have two classes for a difference of means, not {len(classes)}")
    # Subtracting `column[0]` does not change the difference, but makes it exactly zero if all values are equal.
    shifted, masks = column - column[0], (codes == 0, codes == 1)
    negative, positive = (_build_ratio_statistic(shifted * mask, mask, group_codes) for mask in masks)
    sample = resample_statistic(lambda weights: positive(weights) - negative(weights), group_codes, resamples, seed)
    return sample.compute_interval()


def accuracy_interval(
    labels: ArrayLike,
    predicted: ArrayLike,
    groups: ArrayLike | None = None,
    resamples: int = 2000,
    seed: int = 42,
    method: IntervalMethod = "wilson",
) -> Interval:
    """Return the fraction of rows where predicted [rows] equals labels [rows], with its interval."""
    codes, predicted_codes, group_codes = _encode_predictions(labels, predicted, groups)
    units = assign_resampling_units(group_codes, seed)
    statistic = _build_ratio_statistic(codes == predicted_codes, np.ones(len(codes)), units)
    sample = resample_statistic(statistic, units, resamples, seed, count_effective_groups(group_codes))
    return sample.compute_interval(method)


def macro_f1_interval(
    labels: ArrayLike,
    predicted: ArrayLike,
    groups: ArrayLike | None = None,
    resamples: int = 2000,
    seed: int = 42,
    method: IntervalMethod = "wilson",
) -> Interval:
    """Return the unweighted mean of the classes' F1 scores, with its interval."""
    codes, predicted_codes, group_codes = _encode_predictions(labels, predicted, groups)
    units = assign_resampling_units(group_codes, seed)
    statistic = build_macro_f1_statistic(codes, predicted_codes, units, units.max() + 1)
    sample = resample_statistic(statistic, units, resamples, seed, count_effective_groups(group_codes, codes))
    return sample.compute_interval(method)


def build_macro_f1_statistic(
    labels: Ints, predicted_codes: Ints, groups: Ints, n_groups: int
) -> Callable[[Weights | Floats], Floats]:
    """Return macro-F1 as a function of weights [weightings, groups]. NaN if a class has no label and no prediction."""
    n_classes = labels.max() + 1

    def count_by_group(codes: Ints, mask: NDArray[np.bool_] | None = None) -> Floats:
        return np.bincount(groups * n_classes + codes, mask, n_groups * n_classes).reshape(n_groups, -1) * 1.0

    true_positives = count_by_group(labels, labels == predicted_codes)
    totals = count_by_group(labels) + count_by_group(predicted_codes)

    def statistic(weights: Weights | Floats) -> Floats:
        with np.errstate(invalid="ignore"):
            return np.mean(2 * (weights @ true_positives) / (weights @ totals), axis=1)

    return statistic


def _build_ratio_statistic(numerators: NDArray, denominators: NDArray, groups: Ints) -> Statistic:
    sums = np.stack([np.bincount(groups, numerators), np.bincount(groups, denominators)])
    return lambda weights: np.divide(*(sums @ weights.T))


def _encode_predictions(labels: ArrayLike, predicted: ArrayLike, groups: ArrayLike | None) -> tuple[Ints, Ints, Ints]:
    codes, classes, group_codes = require_groups(labels, groups)
    predicted_codes, predicted_classes = encode_values(predicted, "predictions")
    check_row_count(predicted_codes, len(codes), "predictions")
    if unknown := [value for value in predicted_classes if value not in classes]:
        raise ValueError(f"predictions contain {unknown[:5]}, which labels do not: use the same encoding")
    return codes, np.array([classes.index(value) for value in predicted_classes])[predicted_codes], group_codes
