"""Intervals for an arm's AUC that include the variance of its training sample.

The training groups are split into two halves several times, and the whole procedure is repeated on each half. The
two halves of a pair are independent samples, so half their squared difference estimates the procedure's variance
at half the training size, which is a conservative estimate for the full size (Nadeau and Bengio, "Inference for
the Generalization Error"). The bootstrap variance of the test groups is added to it.
For regression, R² replaces the AUC.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..arrays import Floats, Ints, encode_labels
from ..estimators.base import Features, Fitter
from ..estimators.fitting import fit_subsets
from ..groups import assign_group_folds
from ..metrics.bootstrap import Interval, Statistic, Weights, resample_statistic
from ..metrics.wilson import Z_95, compute_wilson_bounds, count_effective_groups
from .arms import Arm, ArmScores, build_metric_statistic

SWEEP_REFIT_PAIRS, TOKEN_REFIT_PAIRS = 10, 20
"""The number of random splits of the training groups into halves. Next-token probes are cheaper, so they use more."""

Halves = NDArray[np.bool_]
"""[refits, training rows]: the rows of each refit. Refits 2i and 2i + 1 are complementary."""


class Refits(NamedTuple):
    arm: Arm
    halves: Halves
    aucs: Floats
    """[refits], each on the test groups that the refit did not train on."""
    layers: Sequence[int | None] | None = None
    """In a sweep, the layer that each refit chose."""


def group_by_training_set[K](arms: Mapping[K, Arm]) -> list[list[K]]:
    """Partition the keys of `arms` into lists that share their training rows and groups, and so their refits."""
    keys_by_training_set: dict[bytes, list[K]] = {}
    for key, arm in arms.items():
        keys_by_training_set.setdefault(arm.train.tobytes() + arm.train_groups.tobytes(), []).append(key)
    return list(keys_by_training_set.values())


def split_halves(arm: Arm, labels: NDArray, pair_count: int, seed: int) -> Halves:
    """Split the arm's training groups into stratified halves `pair_count` times. `labels` is [all rows]."""
    seeds = np.random.SeedSequence(seed).generate_state(pair_count).tolist()
    folds = [assign_group_folds(labels[arm.train], arm.train_groups, 2, pair_seed) for pair_seed in seeds]
    return np.stack([pair == half for pair in folds for half in (0, 1)])


def select_refit_layers(arm: Arm, labels: NDArray, halves: Halves, layer_scores: Sequence[ArmScores]) -> Ints:
    """Return for each refit the index [refits] of the layer with the highest out-of-fold AUC on its half."""
    if len(layer_scores) == 1:
        return np.zeros(len(halves), np.intp)
    rows, weights = np.arange(len(arm.train)), halves.astype(np.uint8)
    aucs = [
        build_metric_statistic(labels[arm.train], scored.validation_scores, rows)(weights) for scored in layer_scores
    ]
    return np.argmax(aucs, axis=0)


def score_refits(features: Features, labels: NDArray, arms: Sequence[Arm], halves: Halves, fit: Fitter) -> Floats:
    """Fit a probe on each of `halves`, and return its AUC on each arm [arms, refits].

    `arms` share their training rows and groups. The AUC is NaN where the held-out test rows lack a class.
    """
    train = arms[0].train
    probes = fit_subsets(features[train], encode_labels(labels[train]), halves, fit, arms[0].train_groups)
    aucs = np.empty((len(arms), len(halves)))
    for arm_index, arm in enumerate(arms):
        test_features, groups = features[arm.test], np.unique(arm.test_groups, return_inverse=True)[1]
        for index, (probe, weights) in enumerate(zip(probes, _get_held_out_weights(arm, halves), strict=True)):
            statistic = build_metric_statistic(labels[arm.test], probe.decision_function(test_features), groups)
            with np.errstate(invalid="ignore"):
                aucs[arm_index, index] = statistic(weights[None])[0]
    return aucs


def compute_refit_interval(
    refits: Refits, labels: NDArray, splits: Sequence[tuple[Ints, Floats]], resamples: int, seed: int
) -> Interval:
    """Return the mean AUC of `splits` with a 95% interval for the procedure's expected AUC.

    Each split contains the indices of some of the arm's test rows, and their scores.
    """
    from scipy.special import stdtrit  # A slow import, which only transfer arms need.

    arm, groups = refits.arm, np.zeros(len(labels), np.intp)
    groups[arm.test] = np.unique(arm.test_groups, return_inverse=True)[1]
    statistic = _average_statistics(
        [build_metric_statistic(labels[rows], scores, groups[rows]) for rows, scores in splits]
    )
    test_sample = resample_statistic(statistic, groups[arm.test], resamples, seed)

    # In a cross-fitted arm, each refit is tested on different rows. Subtracting `statistic` on the same rows removes
    # their sampling variance, which the bootstrap already counts.
    deviations = refits.aucs - statistic(_get_held_out_weights(arm, refits.halves))
    differences = deviations[::2] - deviations[1::2]
    differences = differences[~np.isnan(differences)]
    # Student's quantile accounts for the small number of pairs.
    training_standard_error = math.sqrt(np.mean(differences**2) / 2) * stdtrit(len(differences), 0.975) / Z_95

    test_rows = np.unique(np.concatenate([rows for rows, _ in splits]))
    standard_error = math.hypot(test_sample.standard_error, training_standard_error)
    value = test_sample.value
    if arm.is_regression:
        return Interval(value, value - Z_95 * standard_error, min(value + Z_95 * standard_error, 1), len(test_rows))
    bounds = compute_wilson_bounds(value, standard_error, count_effective_groups(groups[test_rows], labels[test_rows]))
    return Interval(value, *bounds, len(test_rows))


def _get_held_out_weights(arm: Arm, halves: Halves) -> Weights:
    """Return weights [refits, test groups in sorted order]: 1 if the refit did not train on the group, otherwise 0."""
    test_groups = np.unique(arm.test_groups)
    return np.stack([~np.isin(test_groups, arm.train_groups[half]) for half in halves]).astype(np.uint8)


def _average_statistics(statistics: Sequence[Statistic]) -> Statistic:
    """Return the mean of the `statistics` that are defined under each weighting."""

    def average(weights: Weights) -> Floats:
        with np.errstate(invalid="ignore"):
            values = np.stack([statistic(weights) for statistic in statistics])
            return np.nansum(values, axis=0) / (~np.isnan(values)).sum(axis=0)

    return average
