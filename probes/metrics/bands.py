"""Simultaneous bootstrap confidence bands for curves, and the hypothesis test on the band of a difference."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ..arrays import Floats
from .bootstrap import draw_group_counts
from .wilson import Z_95, compute_wilson_bounds


def draw_group_weights(n_groups: int, resamples: int, seed: int) -> Floats:
    """Return float32 [1 + resamples, groups]: ones for the observed data, then each resample's group counts.

    Statistics evaluated with the same weights are paired, so their differences are bootstrapped too.
    """
    return np.concatenate(
        [np.ones((1, n_groups)), *draw_group_counts(n_groups, resamples, resamples, seed)], dtype=np.float32
    )


@dataclass(frozen=True, eq=False)
class Band:
    """A curve and its 95% bounds, each float64 [points]."""

    value: Floats
    low: Floats
    high: Floats

    def get_verdict(self, margin: float) -> Literal["supported", "rejected", "undecided"]:
        """Return whether the band supports or rejects the hypothesis that the curve exceeds `margin` somewhere."""
        if (self.low > margin).any():
            return "supported"
        return "rejected" if (self.high < margin).all() else "undecided"


def compute_simultaneous_band(curves: Floats) -> Band:
    """Return the 95% sup-t band of curves [points, 1 + resamples], evaluated under `draw_group_weights`.

    Its half-width is each point's standard error times the 95th percentile of a resample's largest standardized
    deviation. Resamples that contain NaN, because they lack a class, are excluded.
    """
    curves = np.asarray(curves, np.float64)
    value, resampled = curves[:, 0], curves[:, 1:][:, ~np.isnan(curves[:, 1:]).any(axis=0)]
    if np.isnan(value).any() or resampled.shape[1] < 2:
        raise ValueError("the statistic is undefined on the data, or on nearly all resamples")
    standard_error = resampled.std(axis=1, ddof=1)
    standard_error[standard_error < 1e-6] = 0  # A constant statistic varies only by float32 rounding.
    deviations = np.abs(resampled - resampled.mean(axis=1, keepdims=True))
    deviations /= np.where(standard_error, standard_error, np.inf)[:, None]
    half_width = np.quantile(deviations.max(axis=0), 0.95) * standard_error
    return Band(value, value - half_width, value + half_width)


def compute_wilson_band(band: Band, effective_groups: float) -> Band:
    """Convert the sup-t `band` of a statistic in [0, 1] to Wilson bounds, which keep their coverage near 0 and 1."""
    errors = (band.high - band.value) / Z_95
    bounds = [
        compute_wilson_bounds(value, standard_error, effective_groups)
        for value, standard_error in zip(band.value, errors, strict=True)
    ]
    return Band(band.value, *np.transpose(bounds))


def widen_difference_band(band: Band, group_count: int) -> Band:
    """Widen the sup-t `band` of a difference of two statistics in [0, 1] to allow for unobserved errors.

    If both statistics are near 1, the resamples hardly vary. But a sample of `group_count` groups can miss errors that
    occur in up to 3 / `group_count` of the population's groups (the rule of three).
    """
    unobserved_rate = 1 - 0.05 ** (1 / group_count)
    low = np.minimum(band.low, np.maximum(band.value, 0) - unobserved_rate)
    return Band(band.value, low, np.maximum(band.high, np.minimum(band.value, 0) + unobserved_rate))
