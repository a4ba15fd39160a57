"""A decision threshold for a fixed false-positive rate, and the rates that it gives on test rows."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Ints, check_finite, check_row_count, encode_groups
from ..groups import MIN_GROUPS, InsufficientDataError
from .bootstrap import Interval
from .wilson import compute_rate_bounds, count_effective_groups

_TAIL_GROUPS = 30
"""The number of highest-scoring control groups to which `compute_threshold` fits an exponential tail."""


class Threshold(NamedTuple):
    """A row is flagged if its score is above `value`. Each field is a float, or an array with a value per test row.

    `low` and `high` are 95% bounds of the threshold that has exactly the requested false-positive rate.
    """

    value: Any
    low: Any
    high: Any


def count_required_controls(fpr: float) -> int:
    """Return the smallest number of independent controls whose highest score has a false-positive rate <= `fpr`."""
    if not 0 < fpr < 1:
        raise ValueError(f"fpr={fpr} must be between 0 and 1, exclusive")
    return max(MIN_GROUPS, math.ceil(1 / fpr - 1 - 1e-9))


def compute_threshold(control_scores: ArrayLike, fpr: float, groups: ArrayLike | None = None) -> Threshold:
    """Return the lowest threshold whose expected false-positive rate on new controls is at most `fpr`.

    For n independent controls it is the floor(fpr * (n + 1))-th highest score, as in split conformal prediction.

    Args:
        control_scores: [rows]: the scores of negative rows that the probe was not trained on.
        fpr: The false-positive rate, between 0 and 1.
        groups: [rows]. A group counts as one independent control, however many rows it has.

    Raises:
        InsufficientDataError: There are fewer than 1 / fpr - 1 effective groups.
    """
    from scipy.special import bdtr  # A slow import, which only thresholds need.

    descending = np.sort(check_finite(control_scores, "control_scores"))[::-1]
    required_count = count_required_controls(fpr)
    group_codes = encode_groups(groups, len(descending))
    group_count = math.floor(count_effective_groups(group_codes) + 1e-9) if len(descending) else 0
    if group_count < required_count:
        raise InsufficientDataError(
            f"not enough data: fpr={fpr:g} needs {required_count:,} independent control groups, but there are "
            f"{group_count:,}; add controls or increase fpr"
        )

    def get_score(groups_above: float) -> float:
        """Return the control score that `groups_above` groups of average size exceed."""
        return float(descending[min(int(groups_above * len(descending) / group_count + 1e-9), len(descending) - 1)])

    # The number of groups above the exact threshold is binomial.
    cumulative = bdtr(np.arange(group_count + 1), group_count, fpr)
    min_above, max_above = np.searchsorted(cumulative, [0.025, 0.975]).tolist()
    high = get_score(max(min_above - 1, 0))
    if min_above == 0:
        # All controls may be below the exact threshold, so extrapolate their tail as an exponential distribution. The
        # level of 0.01 instead of 0.025 allows for the error of its estimated scale.
        tail = descending[: round(_TAIL_GROUPS * len(descending) / group_count)]
        high += float(np.mean(tail[:-1] - tail[-1])) * math.log((1 - 0.01 ** (1 / group_count)) / fpr)
    value = get_score(max(fpr * (group_count + 1) - 1, 0))
    return Threshold(value, min(value, get_score(max_above)), max(value, high))


def recall_interval(
    labels: ArrayLike, scores: ArrayLike, threshold: Threshold, groups: ArrayLike | None = None
) -> Interval:
    """Return the fraction of the rows with label 1 that `threshold` flags.

    The interval is for the recall at exactly the requested false-positive rate. It combines the Wilson interval of
    the test rows with the change of recall between the threshold's bounds, as independent errors (MOVER).

    Raises `InsufficientDataError` if those rows are in under 10 groups.
    """
    (is_flagged, is_above_low, is_above_high), group_codes = _flag_rows(labels, 1, scores, threshold, groups)
    recall, (low, high) = float(is_flagged.mean()), compute_rate_bounds(is_flagged, group_codes)
    low = recall - math.hypot(recall - low, recall - is_above_high.mean())
    high = recall + math.hypot(high - recall, is_above_low.mean() - recall)
    return Interval(recall, max(low, 0.0), min(high, 1.0), len(is_flagged))


def false_positive_rate_interval(
    labels: ArrayLike, scores: ArrayLike, threshold: Threshold, groups: ArrayLike | None = None
) -> Interval:
    """Return the fraction of the rows with label 0 that `threshold.value` flags, with its Wilson interval."""
    (is_flagged, _, _), group_codes = _flag_rows(labels, 0, scores, threshold, groups)
    return Interval(float(is_flagged.mean()), *compute_rate_bounds(is_flagged, group_codes), len(is_flagged))


def _flag_rows(
    labels: ArrayLike, label: int, scores: ArrayLike, threshold: Threshold, groups: ArrayLike | None
) -> tuple[list[Any], Ints]:
    """For the rows with `label`, return whether each score is above each field of `threshold`, and their groups."""
    labels, scores = np.asarray(labels), check_finite(scores, "scores")
    check_row_count(labels, len(scores), "labels")
    if not np.isin(labels, (0, 1)).all():
        raise ValueError(f"labels must be 0 or 1, not {labels[~np.isin(labels, (0, 1))][0]!r}")
    is_selected = labels == label
    group_codes = encode_groups(groups, len(labels))[is_selected]
    if (group_count := len(np.unique(group_codes))) < MIN_GROUPS:
        raise InsufficientDataError(f"not enough data: class {label} needs {MIN_GROUPS} groups, but has {group_count}")
    return [(scores > bound)[is_selected] for bound in threshold], group_codes
