"""Standardization statistics of several training sets, from one pass over the features."""

from typing import NamedTuple

import numpy as np

from ..arrays import Floats
from ..sequences import TokenSequences
from .base import Subsets

_MIN_RELATIVE_VARIANCE = 1e-5
"""A column is constant if variance / mean square is at most this, which float32 rounding errors alone can cause."""


class Scaler(NamedTuple):
    """`(features - mean) * scale` has unit variance. Both are [subsets, width]. A constant column has scale 0."""

    mean: Floats
    scale: Floats


def fit_scaler(sequences: TokenSequences, subsets: Subsets) -> Scaler:
    """Compute the statistics of the tokens in each subset of `sequences`. Raises ValueError for NaN or infinity."""
    sums, squares = np.zeros((2, len(subsets), sequences.width))
    # Subtract the median of the first tokens, to avoid catastrophic cancellation in the variance.
    shift = np.median(sequences[:15].split_tokens()[:255].read_tokens(), axis=0).astype(np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        for indices, tokens in sequences.iter_batches():
            masks = np.repeat(subsets[:, indices], sequences.lengths[indices], axis=1).astype(np.float32)
            shifted = tokens - shift
            sums += masks @ shifted
            squares += masks @ np.square(shifted, out=shifted)
    if not np.isfinite(squares).all():
        raise ValueError("features contain NaN or infinite values: drop those rows or capture them again")
    counts = np.array([[sequences.lengths[rows].sum()] for rows in subsets])
    variance = squares / counts - (sums / counts) ** 2
    is_constant = variance <= _MIN_RELATIVE_VARIANCE * squares / counts
    return Scaler(shift + sums / counts, np.where(is_constant, np.inf, variance) ** -0.5)
