"""Plans and scores arms. An arm is a training set and a test set. No probe is tested on a group that it trained on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ..arrays import Floats, Ints, encode_labels, is_regression
from ..estimators.base import Features, Fitter, Probe
from ..estimators.fitting import fit_probe, fit_subsets
from ..estimators.sklearn_adapter import EstimatorProbe
from ..groups import InsufficientDataError, assign_group_folds, merge_groups, require_groups, require_varying_targets
from ..metrics.bootstrap import Statistic, evaluate_statistic
from ..metrics.ranking import build_auc_statistic
from ..metrics.regression import build_r2_statistic
from .cross_validation import score_by_fold

FULL_TRAINING_SET = -1
"""The fold of a test row that is scored by the probe fitted to the full training set."""


@dataclass(frozen=True, eq=False)
class Arm:
    """Row indices, with each row's fold and group. A test row is scored by the probe trained without its fold."""

    train: Ints
    train_folds: Ints
    train_groups: Ints
    test: Ints
    test_folds: Ints
    test_groups: Ints
    is_regression: bool = False

    def select_test_rows(self, mask: NDArray[np.bool_]) -> Arm:
        """Return this arm with only the test rows that `mask` [test rows] selects."""
        return replace(self, test=self.test[mask], test_folds=self.test_folds[mask], test_groups=self.test_groups[mask])

    @property
    def is_cross_fitted(self) -> bool:
        """Whether the test rows are scored by the probes of the folds, since they share groups with `train`."""
        return bool(self.test_folds[0] != FULL_TRAINING_SET)


def plan_arm(train: Ints, test: Ints, labels: NDArray, keys: Sequence[NDArray], n_folds: int, seed: int) -> Arm:
    """Assign folds to the row indices `train` and `test`. Rows that share a value of any key [rows] are one group.

    If the two sets share a group, as in cross-validation, the arm is cross-fitted. Float `labels` are regression
    targets. Raises `InsufficientDataError`.
    """
    rows = np.concatenate([train, test])
    groups = merge_groups(*(key[rows] for key in keys))
    train_groups, test_groups = groups[: len(train)], groups[len(train) :]
    require_data = require_varying_targets if is_regression(labels) else require_groups
    require_data(labels[train], train_groups)
    require_data(labels[test], test_groups)
    train_classes, test_classes = (np.unique(labels[side]).tolist() for side in (train, test))
    if train_classes != test_classes and not is_regression(labels):
        raise InsufficientDataError(
            f"not enough data: the training rows have classes {train_classes}, the test rows {test_classes}"
        )
    folds = assign_group_folds(labels[train], train_groups, n_folds, seed)
    group_folds = np.full(groups.max() + 1, FULL_TRAINING_SET)
    group_folds[train_groups] = folds
    test_folds = group_folds[test_groups]
    if (test_folds != FULL_TRAINING_SET).any():  # Give test-only groups a fold too, for equal training set sizes.
        test_folds = np.where(test_folds == FULL_TRAINING_SET, test_groups % n_folds, test_folds)
    return Arm(train, folds, train_groups, test, test_folds, test_groups, is_regression(labels))


@dataclass(frozen=True, eq=False)
class ArmScores:
    scores: Floats
    """[test rows], or [test rows, classes]."""
    validation_metric: Floats
    """[folds + 1]: the validation AUC or R² without each fold's rows, and last on all training rows."""
    validation_scores: Floats
    """The training rows' out-of-fold scores. Empty unless `validate` was set."""
    probes: Mapping[int, Probe]
    """The fitted probes, keyed by the fold that each held out, or by FULL_TRAINING_SET."""


def score_arms(
    features: Features, labels: NDArray, arms: Sequence[Arm], fit: Fitter, validate: bool = False
) -> list[ArmScores]:
    """Score each arm's test rows from `features`. Arms with one training set share their fits.

    With `validate`, also compute the metrics that `select_best_layer_scores` needs.
    """
    arms_by_training_set: dict[bytes, list[int]] = {}
    for i, arm in enumerate(arms):
        arms_by_training_set.setdefault(arm.train.tobytes() + arm.train_folds.tobytes(), []).append(i)
    results: dict[int, ArmScores] = {}
    for arm_indices in arms_by_training_set.values():
        shared_results = _score_training_set_arms(features, labels, [arms[i] for i in arm_indices], fit, validate)
        results.update(zip(arm_indices, shared_results, strict=True))
    return [results[i] for i in range(len(arms))]


def _score_training_set_arms(
    features: Features, labels: NDArray, arms: list[Arm], fit: Fitter, validate: bool
) -> list[ArmScores]:
    rows, folds, groups = arms[0].train, arms[0].train_folds, arms[0].train_groups
    train, codes = _take_rows(features, rows), encode_labels(labels[rows])
    fold_count, is_cross_fitted = int(folds.max()) + 1, any(arm.is_cross_fitted for arm in arms)
    transfer_arms = [arm for arm in arms if not np.array_equal(arm.test, rows)]
    single_folds = list(range(fold_count)) if is_cross_fitted or validate else []
    # The layer for fold i is selected by validating on folds i - 1 and i + 1, with probes that also exclude fold i.
    fold_pairs = [(fold, (fold + 1) % fold_count) for fold in single_folds if is_cross_fitted and validate]
    subsets = [~np.isin(folds, held_out) for held_out in (*single_folds, *fold_pairs)]
    exact = any(arm.is_cross_fitted for arm in transfer_arms)
    fitted_probes = fit_subsets(train, codes, np.stack(subsets), fit, groups, exact) if subsets else []
    probes = dict(zip(single_folds, fitted_probes, strict=False))
    if transfer_arms:
        probes[FULL_TRAINING_SET] = fit_probe(fit, train, codes, groups)

    metrics, validation_scores = np.zeros(fold_count + 1), np.empty(0)
    if validate:
        validation_scores = score_by_fold(probes, train, folds)
        metrics[FULL_TRAINING_SET] = _compute_metric(codes, validation_scores)
    for pair, probe in zip(fold_pairs, fitted_probes[len(single_folds) :], strict=True):
        for outer, inner in (pair, pair[::-1]):
            value_count = len(np.unique(codes[is_inner := folds == inner]))
            if value_count > (1 if is_regression(codes) else codes.max()):
                metrics[outer] += _compute_metric(codes[is_inner], probe.decision_function(train[is_inner])) / 2
    return [ArmScores(_score_test_rows(features, arm, probes), metrics, validation_scores, probes) for arm in arms]


def build_metric_statistic(labels: NDArray, scores: Floats, groups: Ints) -> Statistic:
    """Return the AUC, or R² for float `labels`, as a function of the weights of `groups` (codes [rows])."""
    return (build_r2_statistic if is_regression(labels) else build_auc_statistic)(labels, scores, groups)


def _compute_metric(labels: NDArray, scores: Floats) -> float:
    return evaluate_statistic(build_metric_statistic(labels, scores, np.zeros(len(labels), np.intp)), n_groups=1)


def _score_test_rows(features: Features, arm: Arm, probes: dict[int, Probe]) -> Floats:
    test_features = _take_rows(features, arm.test)
    if not (_needs_alignment(arm) and _has_decision_function(probes[FULL_TRAINING_SET])):
        return score_by_fold(probes, test_features, arm.test_folds)
    folds, fold_indices = np.unique(arm.test_folds, return_inverse=True)
    all_scores = np.stack([probes[fold].decision_function(test_features) for fold in folds.tolist()])
    return _align_means(all_scores)[fold_indices, np.arange(len(arm.test))]


def _needs_alignment(arm: Arm) -> bool:
    """Return whether to apply `_align_means`: the probes of several folds score rows from outside the training set."""
    # In a regression, an offset is part of the error and must be kept.
    return arm.is_cross_fitted and not np.isin(arm.test, arm.train).all() and not arm.is_regression


def _has_decision_function(probe: Probe) -> bool:
    """Return False for an estimator such as a forest, whose scores are clipped vote fractions and cannot be shifted."""
    return not isinstance(probe, EstimatorProbe) or hasattr(probe.estimator, "decision_function")


def _align_means(scores: Floats) -> Floats:
    """Shift the scores [probes, rows] or [probes, rows, classes] so that all probes have the same mean. Uses no label.

    A distribution shift adds a different constant to each probe's scores. That changes no single probe's AUC, but
    would bias the AUC of their pooled scores toward 0.5.
    """
    means = scores.mean(axis=1, keepdims=True)
    aligned = scores - (means - means.mean(axis=0))
    if scores.ndim == 3:  # Log-probabilities must stay normalized.
        aligned += (np.logaddexp.reduce(scores, axis=2) - np.logaddexp.reduce(aligned, axis=2))[..., None]
    return aligned


def _take_rows(features: Features, rows: Ints) -> Features:
    return features[rows[0] : rows[-1] + 1] if (np.diff(rows) == 1).all() else features[rows]  # A slice avoids a copy.


def select_best_layer_scores(arm: Arm, layer_scores: Sequence[ArmScores]) -> tuple[Floats, Ints]:
    """Return each test row's score at the layer with its fold's best validation metric, and that layer's index.

    The maximum AUC of a sweep is biased upward, since it is selected on the test rows. This selection is not.
    """
    layer_indices = np.stack([scored.validation_metric for scored in layer_scores]).argmax(axis=0)[arm.test_folds]
    scores = np.stack([scored.scores for scored in layer_scores])
    if scores.ndim == 2 and not arm.is_regression:
        # Give the scores of all layers the same scale. This uses no label, and preserves the ranks within a layer.
        deviation = scores.std(axis=1, keepdims=True)
        scores = scores / np.where(deviation > 0, deviation, 1)
    if _needs_alignment(arm):
        layers = np.unique(layer_indices)
        scores[layers] = _align_means(scores[layers])
    return scores[layer_indices, np.arange(len(layer_indices))], layer_indices
