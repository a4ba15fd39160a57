"""Standardized logistic regression, for one training set or for several subsets of the same rows."""

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Floats, Ints, check_training_set
from .base import Subsets
from .linear import LinearProbe, build_raw_probe
from .matmul import combine_rows, split_row_blocks
from .solver import minimize

# `PROBE_TOLERANCE` gives about float32 precision, for weights that are saved. `_FOLD_TOLERANCE` is for cross-validation
# probes, which only rank rows. It stops at least as close to the optimum as scikit-learn's default tolerance does.
PROBE_TOLERANCE, _FOLD_TOLERANCE = 1e-8, 8e-5

# A subset is fitted separately if its variance in any column is below this fraction of the overall variance: the shared
# float32 matrix would lose that column's precision, and hide whether it is constant in the subset.
_MIN_SHARED_VARIANCE = 0.01


def fit_logistic(features: ArrayLike, labels: ArrayLike) -> LinearProbe:
    """Fit logistic regression to features float32 [rows, width] and labels [rows] in 0..classes-1.

    The result is the optimum of scikit-learn's `StandardScaler` and default `LogisticRegression`, multinomial for more
    than two classes. Constant columns get a weight of exactly zero. Raises `ConvergenceError`.
    """
    matrix, codes = check_training_set(features, labels)
    return fit_logistic_subsets(matrix, codes, np.ones((1, len(codes)), dtype=bool), PROBE_TOLERANCE)[0]


def fit_logistic_subsets(
    features: Floats, labels: Ints, subsets: Subsets, tolerance: float | None = None
) -> list[LinearProbe]:
    """Run `fit_logistic` on each of subsets [subsets, rows], sharing every pass over `features`.

    Standardizing within a subset only shifts the unpenalized intercept and rescales each weight's penalty, so all
    subsets use one matrix and differ only in their rows and penalties. Every subset must contain every class.
    """
    if tolerance is None:
        # Below 1,000 rows, tighten the tolerance, because each pair of misordered scores changes the AUC more.
        tolerance = _FOLD_TOLERANCE * min(1, len(labels) / 1000)
    scaled, center, scale = _standardize(features)
    variances = np.where(scale > 0, _compute_subset_variances(scaled, subsets), 1)
    shared_indices = np.flatnonzero(variances.min(axis=1) >= _MIN_SHARED_VARIANCE)
    probes: dict[int, LinearProbe] = {}
    if len(shared_indices):
        solutions = minimize(scaled, labels, subsets[shared_indices], variances[shared_indices], tolerance)
        weights, biases = solutions[..., :-1].astype(np.float64), solutions[..., -1].astype(np.float64)
        for position, index in enumerate(shared_indices.tolist()):
            probes[index] = build_raw_probe(weights[position], biases[position], center, scale)
    del scaled
    return [probes.get(index) or fit_logistic(features[rows], labels[rows]) for index, rows in enumerate(subsets)]


def _standardize(features: Floats) -> tuple[Floats, Floats, Floats]:
    """Return `(features - center) * scale` in float32, `center` and `scale`. A constant column has scale 0."""
    center = features.mean(axis=0, dtype=np.float64).astype(np.float32)
    scaled = np.empty(features.shape, dtype=np.float32)
    squares = np.zeros(features.shape[1])
    for rows in split_row_blocks(features):
        block = np.subtract(features[rows], center, out=scaled[rows]).astype(np.float64)
        squares += np.einsum("ij,ij->j", block, block)
    deviation = np.sqrt(squares / len(features))
    scale = np.divide(1, deviation, out=np.zeros_like(deviation), where=deviation > 1e-36).astype(np.float32)
    scaled *= scale
    return scaled, center, scale


def _compute_subset_variances(scaled: Floats, subsets: Subsets) -> Floats:
    masks = subsets.astype(np.float32)
    sums, squares = combine_rows(scaled, masks), np.zeros((len(subsets), scaled.shape[1]))
    for rows in split_row_blocks(scaled):
        squares += masks[:, rows] @ np.square(scaled[rows])
    counts = subsets.sum(axis=1, keepdims=True)
    return squares / counts - (sums / counts) ** 2
