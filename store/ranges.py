"""Vectorized operations on half-open integer ranges."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import polars as pl


class PositionRanges(NamedTuple):
    """Positions `firsts[i]` to `stops[i] - 1` of the sequence in row `rows[i]` of a table. Each is int64 [ranges]."""

    rows: np.ndarray
    firsts: np.ndarray
    stops: np.ndarray

    def normalize(self) -> PositionRanges:
        """Return the same positions as the fewest ranges, sorted by row and position."""
        is_nonempty, row_offsets = self.firsts < self.stops, self.rows << 32
        firsts, stops = (np.sort((row_offsets + bounds)[is_nonempty]) for bounds in (self.firsts, self.stops))
        follows_gap = np.ones(len(firsts) + 1, bool)
        follows_gap[1:-1] = stops[:-1] < firsts[1:]
        firsts, stops = firsts[follows_gap[:-1]], stops[follows_gap[1:]]
        return PositionRanges(firsts >> 32, firsts % 2**32, stops % 2**32)

    def expand(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the row and the position of each token."""
        range_indices, positions = expand_ranges(self.firsts, self.stops)
        return self.rows[range_indices], positions

    def contains(self, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Return whether each token is in one of the ranges, which must be normalized."""
        bounds = ((self.rows << 32)[:, None] + np.stack([self.firsts, self.stops], axis=1)).ravel()
        return bounds.searchsorted((rows << 32) + positions, side="right") % 2 == 1


def expand_ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (range_indices, values): all `range(start, stop)` concatenated, with the range index of each value."""
    lengths = stops - starts
    range_indices = np.repeat(np.arange(len(lengths)), lengths)
    return range_indices, np.arange(len(range_indices)) + (stops - lengths.cumsum())[range_indices]


def take_values(series: pl.Series, indices: np.ndarray) -> pl.Series:
    """Return `series[indices]` for non-negative `indices`. The cast makes a small lookup three times as fast."""
    return series[pl.Series(indices.astype(np.uint32))]


def find_runs(values: np.ndarray, groups: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return the start index and the length of each run of consecutive integers with equal `groups`."""
    is_start = np.ones(len(values), bool)
    is_start[1:] = values[1:] != values[:-1] + 1
    if groups is not None:
        is_start[1:] |= groups[1:] != groups[:-1]
    starts = np.flatnonzero(is_start)
    return starts, np.append(starts[1:], len(values))[: len(starts)] - starts


def split_by_total(sizes: np.ndarray, target_total: int) -> list[slice]:
    """Split `sizes` into consecutive slices. Without its last item, each slice sums to less than `target_total`."""
    slice_indices = (sizes.cumsum() - sizes) // target_total
    starts = np.flatnonzero(np.diff(slice_indices, prepend=-1)).tolist()
    return [slice(start, stop) for start, stop in pairwise([*starts, len(sizes)])]
