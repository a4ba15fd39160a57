"""Standardized ridge regression, with the penalty selected by grouped cross-validation within the training rows."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..arrays import Floats, Ints
from ..groups import assign_group_folds
from ..sequences import TokenSequences, check_rows
from .base import Features, SubsetFitter, Subsets
from .linear import LinearProbe, build_raw_probe
from .scaling import Scaler, fit_scaler

ALPHAS = np.logspace(-2, 8, 21)
INNER_FOLD_COUNT = 3


@dataclass(frozen=True, eq=False)
class RidgeProbe(LinearProbe):
    """A linear probe whose `decision_function` predicts the target. `alpha` is the selected penalty."""

    alpha: float


@dataclass(frozen=True)
class RidgeFitter(SubsetFitter):
    """Equals scikit-learn's `StandardScaler` and `Ridge`. Selects the alpha in `ALPHAS` by validation error."""

    seed: int = 42

    def fit_subsets(self, features: Features, labels: NDArray, subsets: Subsets, groups: Ints) -> list[RidgeProbe]:
        rows, targets, probes = check_rows(features), labels.astype(np.float64), []
        for subset, mean, scale in zip(subsets, *fit_scaler(rows, subsets), strict=True):
            folds = assign_group_folds(targets[subset], groups[subset], INNER_FOLD_COUNT, self.seed)
            solve = _solve_dual if subset.sum() < rows.width else _solve_primal
            target_mean = targets[subset].mean()
            weights, alpha = solve(rows[subset], Scaler(mean, scale), targets[subset] - target_mean, folds)
            probe = build_raw_probe(weights[None], np.array([target_mean]), mean, scale)
            probes.append(RidgeProbe(probe.weights, probe.bias, float(alpha)))
        return probes


def _solve_primal(rows: TokenSequences, scaler: Scaler, targets: Floats, folds: Ints) -> tuple[Floats, float]:
    """Return the weights [width] and the penalty, from each fold's Gram matrix of the columns [features, 1, target]."""
    grams = np.zeros((INNER_FOLD_COUNT, rows.width + 2, rows.width + 2))
    for indices, batch in rows.iter_batches(min_rows=rows.width):
        columns = np.column_stack([(batch - scaler.mean) * scaler.scale, np.ones(len(batch)), targets[indices]])
        for fold, gram in enumerate(grams):
            fold_columns = columns[folds[indices] == fold]
            gram += fold_columns.T @ fold_columns
    total, errors = grams.sum(axis=0), np.zeros(len(ALPHAS))
    for gram in grams:
        train = total - gram
        means = train[-2] / train[-2, -2]
        train -= np.outer(train[-2], means)
        weights = _solve_for_each_alpha(train[:-2, :-2], train[:-2, -1])
        # `columns @ coefficients` is prediction - target, so the quadratic form below is the squared error.
        coefficients = np.vstack([weights, means[-1] - means[:-2] @ weights, -np.ones(len(ALPHAS))])
        errors += np.vecdot(coefficients, gram @ coefficients, axis=0)
    alpha = ALPHAS[errors.argmin()]
    return np.linalg.solve(total[:-2, :-2] + alpha * np.eye(rows.width), total[:-2, -1]), alpha


def _solve_dual(rows: TokenSequences, scaler: Scaler, targets: Floats, folds: Ints) -> tuple[Floats, float]:
    """Solve as `_solve_primal` does, through the kernel matrix [rows, rows], which is smaller if rows < width."""
    standardized = (rows.read_tokens() - scaler.mean) * scaler.scale
    kernel, errors = standardized @ standardized.T, np.zeros(len(ALPHAS))
    for fold in range(INNER_FOLD_COUNT):
        is_train = folds != fold
        centered = kernel[:, is_train] - kernel[is_train][:, is_train].mean(axis=0)
        centered -= centered.mean(axis=1, keepdims=True)
        centered_targets = targets - targets[is_train].mean()
        predictions = centered[~is_train] @ _solve_for_each_alpha(centered[is_train], centered_targets[is_train])
        errors += np.square(predictions - centered_targets[~is_train, None]).sum(axis=0)
    alpha = ALPHAS[errors.argmin()]
    return np.linalg.solve(kernel + alpha * np.eye(len(kernel)), targets) @ standardized, alpha


def _solve_for_each_alpha(matrix: Floats, vector: Floats) -> Floats:
    """Solve (matrix + alpha I) x = vector for a symmetric `matrix`. Return the solutions as [size, alphas]."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return eigenvectors @ ((vector @ eigenvectors)[:, None] / (eigenvalues[:, None] + ALPHAS))
