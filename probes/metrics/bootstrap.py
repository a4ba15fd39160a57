"""The cluster bootstrap for any statistic that is a function of group weights, and its intervals."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ..arrays import Floats, Ints
from .wilson import compute_wilson_bounds

Weights = NDArray[np.uint8]
Statistic = Callable[[Weights], Floats]
"""Maps group counts [resamples, groups] to values [resamples], which are NaN where the statistic is undefined."""
IntervalMethod = Literal["wilson", "percentile"]
"""The interval method for a statistic in [0, 1]. Other statistics always use a percentile interval."""

MAX_RESAMPLING_UNITS = 2**15
_BLOCK_WEIGHTS = 2**17  # A block's temporary arrays fit in the CPU cache.
_MAX_CACHED_WEIGHTS = 2**26
_NEAR_BOUND = 0.05  # The distance from 0 or 1 below which a percentile interval is flagged "optimistic".


@dataclass(frozen=True)
class Interval:
    """A statistic with its 95% interval, from `n` rows.

    Only percentile intervals have a `flag`: "degenerate" when the interval has no width, and "optimistic" when
    a statistic in [0, 1] is so near either end that the interval covers the true value too rarely.
    """

    value: float
    low: float
    high: float
    n: int
    flag: Literal["optimistic", "degenerate"] | None = None


@dataclass(frozen=True, eq=False)
class BootstrapSample:
    """A statistic on the data (`value`) and on each resample (`draws`, NaN where a resample lacks a class)."""

    value: float
    draws: Floats
    row_count: int
    effective_groups: float | None = None
    """The result of `count_effective_groups` if the statistic is in [0, 1], and otherwise None."""

    @property
    def standard_error(self) -> float:
        return float(np.nanstd(self.draws))

    def compute_interval(self, method: IntervalMethod = "wilson") -> Interval:
        """Return the 95% interval by `method`, which is "wilson" or "percentile"."""
        if method not in ("wilson", "percentile"):
            raise ValueError(f"method must be 'wilson' or 'percentile', not {method!r}")
        value = self.value
        if method == "wilson" and self.effective_groups is not None:
            bounds = compute_wilson_bounds(value, self.standard_error, self.effective_groups)
            return Interval(value, *bounds, self.row_count)
        low, high = np.nanpercentile(self.draws, [2.5, 97.5]).tolist()
        flag = None
        # A mean of equal values varies among resamples only by rounding.
        if high - low <= 1e-12 * abs(value):
            low, high, flag = value, value, "degenerate"
        elif self.effective_groups is not None and (is_near_bound(value) or low == 0 or high == 1):
            flag = "optimistic"
        return Interval(value, low, high, self.row_count, flag)


def subtract_intervals(first: Interval, second: Interval, correlation: float = 0.0) -> Interval:
    """Return the interval of `first` minus `second`, by the method of variance estimates recovery (MOVER).

    It keeps the asymmetry of both intervals. `correlation` is that of the two estimates.
    """

    def combine_distances(first_distance: float, second_distance: float) -> float:
        return math.sqrt(
            max(0.0, first_distance**2 + second_distance**2 - 2 * correlation * first_distance * second_distance)
        )

    value = first.value - second.value
    low = value - combine_distances(first.value - first.low, second.high - second.value)
    high = value + combine_distances(first.high - first.value, second.value - second.low)
    return Interval(value, low, high, first.n + second.n)


def is_near_bound(*values: float) -> bool:
    return any(min(value, 1 - value) < _NEAR_BOUND for value in values)


def evaluate_statistic(statistic: Statistic, n_groups: int) -> float:
    """Return `statistic` on the observed data, where every group has weight 1."""
    return float(statistic(np.ones((1, n_groups), dtype=np.uint8))[0])


def assign_resampling_units(groups: Ints, seed: int) -> Ints:
    """Return `groups` (codes [rows]), merged at random into `MAX_RESAMPLING_UNITS` units if there are more groups.

    The merged units are independent, as the groups are, so resampling them estimates the same variance at less cost.
    """
    if (n_groups := int(groups.max()) + 1) <= MAX_RESAMPLING_UNITS:
        return groups
    return (np.random.RandomState(seed).permutation(n_groups) % MAX_RESAMPLING_UNITS)[groups]


def resample_statistic(
    statistic: Statistic, groups: NDArray[np.integer], resamples: int, seed: int, effective_groups: float | None = None
) -> BootstrapSample:
    """Evaluate `statistic` with the groups (codes [rows]) drawn with replacement.

    Pass `effective_groups` if the statistic is in [0, 1].
    """
    if resamples < 2:
        raise ValueError(f"resamples must be at least 2, not {resamples}; 2000 is usual")
    n_groups = int(groups.max()) + 1
    draw = _draw_cached_group_counts if n_groups * resamples <= _MAX_CACHED_WEIGHTS else draw_group_counts
    blocks = draw(n_groups, resamples, max(1, _BLOCK_WEIGHTS // len(groups)), seed)
    with np.errstate(invalid="ignore"):
        values = np.concatenate([statistic(weights) for weights in blocks])
    return BootstrapSample(evaluate_statistic(statistic, n_groups), values, len(groups), effective_groups)


def draw_group_counts(n_groups: int, resamples: int, block_size: int, seed: int) -> Iterator[Weights]:
    """Yield the number of times that each resample draws each group, in blocks [block_size, groups]."""
    rng = np.random.default_rng(seed)
    for start in range(0, resamples, block_size):
        size = min(block_size, resamples - start)
        drawn = rng.integers(n_groups, size=(size, n_groups))
        drawn += n_groups * np.arange(size)[:, None]
        # uint8 suffices: the probability that a group is drawn 256 times is under 1e-500.
        counts = np.zeros(drawn.size, np.uint8)
        np.add.at(counts, drawn.ravel(), np.uint8(1))  # Unlike the int64 counts of bincount, these fit in the cache.
        yield counts.reshape(drawn.shape)


@lru_cache(maxsize=2)
def _draw_cached_group_counts(n_groups: int, resamples: int, block_size: int, seed: int) -> tuple[Weights, ...]:
    """Cache `draw_group_counts`, which is as slow as a statistic and has the same arguments for every layer."""
    return tuple(draw_group_counts(n_groups, resamples, block_size, seed))
