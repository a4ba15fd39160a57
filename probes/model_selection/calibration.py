"""Fits a probe, and computes its threshold for a false-positive rate on negative rows that it was not trained on."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..arrays import Floats, Ints, encode_labels, is_regression
from ..estimators.base import Features, Fitter, Probe, Subsets
from ..estimators.fitting import fit_subsets
from ..groups import InsufficientDataError
from ..metrics.thresholds import Threshold, compute_threshold, count_required_controls
from .arms import Arm
from .cross_validation import score_by_fold


class Controls(NamedTuple):
    """Negative rows that share no group with any training or test row."""

    rows: Ints
    groups: NDArray


def fit_calibrated(
    features: Features,
    labels: NDArray,
    rows: Ints,
    groups: NDArray,
    fit: Fitter,
    fpr: float,
    controls: Controls | None = None,
    seed: int = 42,
) -> tuple[Probe, Threshold]:
    """Fit a probe to `features[rows]`, whose groups are `groups` [len(rows)], and compute its threshold for `fpr`.

    Without `controls`, a third to a half of the groups with negative rows are held out as controls. The probe is not
    refitted afterwards, since that would change the scale of its scores and so the false-positive rate.

    Raises `InsufficientDataError` if there are too few controls for `fpr`.
    """
    all_rows = np.ones((1, len(rows)), bool)
    return _calibrate_subsets(features, labels, rows, groups, all_rows, fit, fpr, controls, seed)[0]


def calibrate_arm(
    features: Features,
    labels: NDArray,
    arm: Arm,
    fit: Fitter,
    fpr: float,
    controls: Controls | None = None,
    seed: int = 42,
) -> tuple[Floats, Threshold, dict[int, Probe]]:
    """Run `fit_calibrated` for each fold of the arm's test rows.

    Returns each test row's score and threshold, and the probes by fold.
    """
    folds, fold_indices = np.unique(arm.test_folds, return_inverse=True)
    subsets = arm.train_folds != folds[:, None]
    results = _calibrate_subsets(features, labels, arm.train, arm.train_groups, subsets, fit, fpr, controls, seed)
    probes = {fold: probe for fold, (probe, _) in zip(folds.tolist(), results, strict=True)}
    thresholds = Threshold(*np.array([threshold for _, threshold in results])[fold_indices].T)
    return score_by_fold(probes, features[arm.test], arm.test_folds), thresholds, probes


def _calibrate_subsets(
    features: Features,
    labels: NDArray,
    rows: Ints,
    groups: NDArray,
    subsets: Subsets,
    fit: Fitter,
    fpr: float,
    controls: Controls | None,
    seed: int,
) -> list[tuple[Probe, Threshold]]:
    codes, groups = encode_labels(labels[rows]), np.unique(groups, return_inverse=True)[1]
    if is_regression(codes) or codes.max() != 1:
        raise ValueError(f"fpr={fpr:g} needs labels of two classes, not {len(np.unique(codes))} distinct values")
    if controls is None:
        held_out = np.stack([_select_control_groups(subset & (codes == 0), groups, fpr, seed) for subset in subsets])
        subsets, control_masks = subsets & ~held_out, subsets & held_out & (codes == 0)
        all_controls = [Controls(rows[mask], groups[mask]) for mask in control_masks]
    else:
        compute_threshold(np.zeros(len(controls.rows)), fpr, controls.groups)  # Fail before the fit.
        all_controls = [controls] * len(subsets)
    probes = fit_subsets(features[rows], codes, subsets, fit, groups, exact=True)
    return [
        (probe, compute_threshold(probe.decision_function(features[control_rows]), fpr, control_groups))
        for probe, (control_rows, control_groups) in zip(probes, all_controls, strict=True)
    ]


def _select_control_groups(is_negative: NDArray[np.bool_], groups: Ints, fpr: float, seed: int) -> NDArray[np.bool_]:
    """Return the mask [rows] of a random third of the groups with negative rows, or of up to half if `fpr` needs it."""
    group_ids, sizes = np.unique(groups[is_negative], return_counts=True)
    order = np.random.RandomState(seed).permutation(len(group_ids))[: (len(group_ids) + 1) // 2]
    effective_counts = np.cumsum(sizes[order]) ** 2 / np.cumsum(sizes[order] ** 2)
    is_enough = effective_counts >= (required_count := count_required_controls(fpr))
    is_enough[: len(group_ids) // 3 - 1] = False
    if not is_enough.any():
        raise InsufficientDataError(
            f"not enough data: fpr={fpr:g} needs {required_count:,} independent negative groups for the threshold, but "
            f"half of the training set has {int(effective_counts.max(initial=0)):,}; add controls or increase fpr"
        )
    return np.isin(groups, group_ids[order[: is_enough.argmax() + 1]])
