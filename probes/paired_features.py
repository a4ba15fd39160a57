"""Finds features that differ between a pair's two sequences (sides). Selection and testing use disjoint groups.

Length confounds a mean over tokens: it dilutes a feature that is active once per sequence, and raises one that is
active at late positions. So a feature must differ, with the same sign, in two statistics. The first is the mean over
each full side, regressed on the pair's length difference, at a difference of zero. The second is the mean over each
side's first n tokens, where n is the length of the shorter side.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .arrays import Floats, Ints
from .groups import MIN_GROUPS, InsufficientDataError
from .metrics.bootstrap import Interval, Weights, resample_statistic

MIN_SELECTION_GROUPS = 5
SIGNIFICANCE_LEVEL = 0.05
_SIGN_FLIPS_PER_CANDIDATE = 1000
_SIGN_FLIP_BATCH_SIZE = 500
_EPSILON = 1e-9


@dataclass(frozen=True)
class Differences:
    """The differences between the two sides of a pair, averaged over the pairs of each group."""

    full: Floats
    """[groups, features]: differences of the mean over all tokens of a side."""
    matched: Floats
    """[groups, features]: differences of the mean over the first n tokens, where n is the shorter side's length."""
    lengths: Floats
    """[groups, covariates]: differences of length covariates, such as 1 / length, on which `full` is regressed."""


@dataclass(frozen=True)
class Candidate:
    """A selected feature, evaluated on the confirming groups."""

    feature: int
    difference: Interval
    """The intercept of the regression of `Differences.full` on `lengths`: the difference at equal length."""
    matched_difference: float
    p_value: float
    """Two-sided, with Holm's correction for the number of candidates."""

    @property
    def confirmed(self) -> bool:
        return self.p_value < SIGNIFICANCE_LEVEL


def compare_features(
    differences: Differences, is_confirming: NDArray[np.bool_], max_candidates: int, resamples: int, seed: int
) -> tuple[Floats, list[Candidate]]:
    """Select up to `max_candidates` features outside `is_confirming` [groups], and test them within it.

    Returns the t statistics [features] on the selection groups, and the candidates by descending absolute t.
    Raises `InsufficientDataError` if either set of groups is too small, or the length difference is constant.
    """
    if is_confirming.sum() < MIN_GROUPS or (~is_confirming).sum() < MIN_SELECTION_GROUPS:
        raise InsufficientDataError(
            f"not enough data: comparing features needs pairs in {MIN_GROUPS + MIN_SELECTION_GROUPS} groups, "
            f"but there are {len(is_confirming)}"
        )
    full_t, matched_t = (test.compute_t() for test in _build_tests(differences, ~is_confirming, slice(None)))
    scores = np.where(full_t * matched_t > 0, np.sign(full_t) * np.minimum(abs(full_t), abs(matched_t)), 0)
    selected = np.argsort(-abs(scores), kind="stable")[: min(max_candidates, np.count_nonzero(scores))]

    full, matched = _build_tests(differences, is_confirming, selected)
    flip_count = max(resamples, _SIGN_FLIPS_PER_CANDIDATE * len(selected))
    p_values = np.maximum(*(t.compute_p_values(np.sign(scores[selected]), flip_count, seed) for t in (full, matched)))
    return scores, [
        Candidate(int(feature), full.compute_interval(i, resamples, seed), float(matched.values[:, i].mean()), float(p))
        for i, (feature, p) in enumerate(zip(selected, apply_holm_correction(p_values), strict=True))
    ]


def apply_holm_correction(p_values: Floats) -> Floats:
    """Return p-values [tests] that control the family-wise error rate."""
    order, corrected = np.argsort(p_values), np.empty(len(p_values))
    corrected[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(corrected, 1)


class _InterceptTest:
    """Tests the intercept of a least-squares fit of each column of values [groups, columns] on the covariates."""

    def __init__(self, values: Floats, covariates: Floats) -> None:
        self.values = np.where(abs(values) < _EPSILON, 0, values)
        singular_vectors, singular_values, _ = np.linalg.svd(covariates, full_matrices=False)
        self._covariates = singular_vectors[:, singular_values > _EPSILON]
        constant = self._residualize(np.ones(len(values)))
        if constant @ constant < 1e-6 * len(values):
            raise InsufficientDataError(
                "not enough data: the sides' lengths differ in the same way in every pair, "
                "so a feature's difference is confounded with length"
            )
        self._basis = np.column_stack([constant / np.linalg.norm(constant), self._covariates])

    def _residualize(self, values: Floats) -> Floats:
        return values - self._covariates @ (self._covariates.T @ values)

    def _convert_to_t(self, projections: Floats, sum_squares: Floats) -> Floats:
        """Convert projections [basis, ..., columns] to t statistics. `sum_squares` is [columns]."""
        residual_squares = np.maximum(sum_squares - np.square(projections).sum(axis=0), _EPSILON**2)
        return projections[0] / np.sqrt(residual_squares / (len(self._basis) - len(projections)))

    def compute_t(self) -> Floats:
        return self._convert_to_t(self._basis.T @ self.values, np.square(self.values).sum(axis=0))

    def compute_p_values(self, signs: Floats, flip_count: int, seed: int) -> Floats:
        """Return twice each column's one-sided p-value in the direction of `signs` [columns].

        Sparse features are far from normal, so the null distribution comes from flipping the signs of the residuals
        (Freedman and Lane) instead of from Student's t distribution.
        """
        generator, residuals = np.random.default_rng(seed), self._residualize(self.values)
        terms, sum_squares = self._basis.T[:, :, None] * residuals, np.square(residuals).sum(axis=0)
        observed = signs * self._convert_to_t(terms.sum(axis=1), sum_squares)
        extreme_counts, batch_count = np.ones(len(signs)), -(-flip_count // _SIGN_FLIP_BATCH_SIZE)
        for _ in range(batch_count):
            flips = generator.choice([-1.0, 1.0], (_SIGN_FLIP_BATCH_SIZE, len(residuals)))
            null_t = signs * self._convert_to_t(flips @ terms, sum_squares)
            extreme_counts += (null_t >= observed - 1e-6 * abs(observed)).sum(axis=0)
        return np.minimum(1, 2 * extreme_counts / (1 + batch_count * _SIGN_FLIP_BATCH_SIZE))

    def compute_interval(self, column: int, resamples: int, seed: int) -> Interval:
        values, group_count = self.values[:, column], len(self.values)
        design = np.column_stack([np.ones(group_count), self._covariates * np.sqrt(group_count)])

        def fit_intercept(weights: Weights) -> Floats:
            weighted = design.T * weights[:, None, :]
            return (np.linalg.pinv(weighted @ design, hermitian=True)[:, 0] * (weighted @ values)).sum(axis=1)

        return resample_statistic(fit_intercept, np.arange(group_count), resamples, seed).compute_interval()


def _build_tests(differences: Differences, groups: NDArray[np.bool_], features: Ints | slice) -> list[_InterceptTest]:
    lengths = differences.lengths[groups]
    return [
        _InterceptTest(differences.full[:, features][groups], lengths),
        _InterceptTest(differences.matched[:, features][groups], np.zeros((len(lengths), 1))),
    ]
