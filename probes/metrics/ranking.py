"""The area under the ROC curve (AUC), and intervals for an AUC and for the difference of two AUCs."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..arrays import Floats, Ints, check_numeric, check_row_count, encode_classes, encode_values
from ..groups import require_groups
from .bootstrap import (
    BootstrapSample,
    Interval,
    IntervalMethod,
    Statistic,
    Weights,
    assign_resampling_units,
    evaluate_statistic,
    is_near_bound,
    resample_statistic,
    subtract_intervals,
)
from .wilson import count_effective_groups

ScoredRows = tuple[ArrayLike, ArrayLike, ArrayLike | None]
"""Labels, scores and groups."""


def roc_auc_score(labels: ArrayLike, scores: ArrayLike) -> float:
    """Return the probability that a positive row scores above a negative one, with ties counted as 1/2.

    Of two label values, the greater is positive. An AUC under 0.5 is never flipped. Scores [rows, classes], with
    columns in the classes' sorted order, give the mean of the one-vs-rest AUCs.
    """
    codes, _ = encode_classes(labels)
    return evaluate_statistic(build_auc_statistic(codes, scores, np.zeros_like(codes)), n_groups=1)


def auc_interval(
    labels: ArrayLike, scores: ArrayLike, groups: ArrayLike | None = None, resamples: int = 2000, seed: int = 42
) -> Interval:
    """Return the AUC with a 95% Wilson interval, whose variance comes from a bootstrap of the groups.

    Args:
        labels: [rows]. Of two values, the greater is positive.
        scores: [rows], or [rows, classes] for the mean one-vs-rest AUC.
        groups: [rows]. Rows with equal values are resampled together. By default, each row is a group.
        resamples: The number of bootstrap resamples.
        seed: The seed of the resamples.

    Raises:
        InsufficientDataError: A class has fewer than 10 groups.
    """
    return resample_auc(labels, scores, groups, resamples, seed).compute_interval()


def resample_auc(
    labels: ArrayLike, scores: ArrayLike, groups: ArrayLike | None = None, resamples: int = 2000, seed: int = 42
) -> BootstrapSample:
    """Return the bootstrap sample of `auc_interval`, which has the same parameters and errors."""
    codes, _, group_codes = require_groups(labels, groups)
    units = assign_resampling_units(group_codes, seed)
    statistic = build_auc_statistic(codes, scores, units)
    return resample_statistic(statistic, units, resamples, seed, count_effective_groups(group_codes, codes))


def auc_difference_interval(
    first: ScoredRows, second: ScoredRows, resamples: int = 2000, seed: int = 42, method: IntervalMethod = "wilson"
) -> Interval:
    """Return the AUC of `first` minus that of `second`, with its interval. Each is (labels, scores, groups).

    A group value that occurs in both is resampled jointly, which makes the comparison paired, so both must use the same
    group ids. Rows whose `groups` is None are independent of the other side.
    """
    code_by_group: dict[Any, int] = {}
    sides: list[tuple[Statistic, float]] = []
    group_codes: list[Ints] = []
    for labels, scores, groups in (first, second):
        codes, _, local_codes = require_groups(labels, groups)
        names = [object() for _ in codes] if groups is None else encode_values(groups, "groups")[1]
        joint_codes = np.array([code_by_group.setdefault(name, len(code_by_group)) for name in names])
        group_codes.append(joint_codes[local_codes])
        sides.append((build_auc_statistic(codes, scores, group_codes[-1]), count_effective_groups(local_codes, codes)))
    all_groups = np.concatenate(group_codes)
    # The same seed and groups give both sides the same resamples.
    first_sample, second_sample = (
        resample_statistic(statistic, all_groups, resamples, seed, size) for statistic, size in sides
    )
    difference = BootstrapSample(
        first_sample.value - second_sample.value, first_sample.draws - second_sample.draws, len(all_groups)
    )
    if method == "percentile":
        interval = difference.compute_interval(method)
        is_optimistic = is_near_bound(first_sample.value, second_sample.value)
        return replace(interval, flag=interval.flag or ("optimistic" if is_optimistic else None))
    first_error, second_error = first_sample.standard_error, second_sample.standard_error
    scale = 2 * first_error * second_error
    correlation = (first_error**2 + second_error**2 - difference.standard_error**2) / scale if scale else 0.0
    interval = subtract_intervals(
        first_sample.compute_interval(method), second_sample.compute_interval(method), correlation
    )
    return replace(interval, n=difference.row_count)


def build_auc_statistic(labels: Ints, scores: ArrayLike, groups: Ints) -> Statistic:
    """Return the AUC of integer `labels` [rows] as a function of the weights of `groups` (codes [rows])."""
    classes, labels = np.unique(labels, return_inverse=True)
    values = check_numeric(scores, "scores")
    check_row_count(values, len(labels), "scores")
    if values.ndim == 1 and len(classes) == 2:
        return _build_binary_auc_statistic(labels == 1, values, groups)
    if values.shape[1:] != (len(classes),):
        raise ValueError(f"labels have {len(classes)} classes, so scores need one column for each, not {values.shape}")
    class_statistics = [
        _build_binary_auc_statistic(labels == code, values[:, code], groups) for code in range(len(classes))
    ]
    return lambda weights: np.mean([statistic(weights) for statistic in class_statistics], axis=0)


def _build_binary_auc_statistic(is_positive: NDArray[np.bool_], scores: Floats, groups: Ints) -> Statistic:
    """Return the AUC as a function of group weights. The scores are sorted only once, for all resamples."""
    order = np.argsort(scores)
    positives, negatives = order[is_positive[order]], order[~is_positive[order]]
    below_counts = np.searchsorted(scores[negatives], scores[positives], side="left")
    below_or_tied_counts = np.searchsorted(scores[negatives], scores[positives], side="right")
    has_ties = not np.array_equal(below_counts, below_or_tied_counts)
    positive_groups, negative_groups = groups[positives], groups[negatives]

    def statistic(weights: Weights) -> Floats:
        cumulative = np.zeros((len(weights), len(negatives) + 1), dtype=np.int64)
        cumulative[:, 1:] = weights.take(negative_groups, axis=1)
        np.cumsum(cumulative, axis=1, out=cumulative)
        positive_weights = weights.take(positive_groups, axis=1).astype(np.int64)
        pairs_below = np.vecdot(positive_weights, cumulative.take(below_counts, axis=1))
        pairs_below_or_tied = (
            np.vecdot(positive_weights, cumulative.take(below_or_tied_counts, axis=1)) if has_ties else pairs_below
        )
        return (pairs_below + pairs_below_or_tied) / (2 * positive_weights.sum(axis=1) * cumulative[:, -1])

    return statistic
