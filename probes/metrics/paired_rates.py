"""The difference between two rates that were measured on the same rows."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from ..arrays import encode_groups
from ..groups import MIN_GROUPS, InsufficientDataError
from .bootstrap import Interval


def paired_rate_interval(differences: ArrayLike, groups: ArrayLike | None = None, comparisons: int = 1) -> Interval:
    """Return the mean of `differences` [rows], each -1, 0 or 1, with a cluster-robust interval.

    A bootstrap interval has zero width if all differences are 0, and low coverage if most are. So this adds two
    pseudo-groups, one of all 1 and one of all -1, as Bonett and Price (2012) do with single rows.

    Args:
        comparisons: The number of intervals that must all cover with 95% probability (Bonferroni).

    Raises:
        InsufficientDataError: There are too few groups.
    """
    values = np.asarray(differences, np.float64)
    codes = encode_groups(groups, len(values))
    sums, sizes = np.bincount(codes, values), np.bincount(codes)
    if len(sizes) < MIN_GROUPS:
        raise InsufficientDataError(f"a paired rate needs {MIN_GROUPS} groups, but there are {len(sizes)}")
    # Each pseudo-group has the expected size of the group of a randomly drawn row.
    added_size = float(sizes @ sizes / len(values))
    sums, sizes = np.append(sums, [added_size, -added_size]), np.append(sizes, [added_size, added_size])
    center = sums.sum() / sizes.sum()
    standard_error = math.sqrt(np.square(sums - center * sizes).sum()) / sizes.sum()
    margin = stdtrit(max(len(values) / added_size - 1, 1), 1 - 0.025 / comparisons) * standard_error
    value = float(values.mean())
    low, high = np.clip([min(center - margin, value), max(center + margin, value)], -1, 1).tolist()
    return Interval(value, low, high, len(values))
