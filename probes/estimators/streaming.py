"""The logistic and mass-mean probes for rows that do not fit in memory."""

import numpy as np
from numpy.typing import NDArray

from ..arrays import Floats, Ints
from ..sequences import TokenSequences, check_rows
from .base import Features, SubsetFitter, Subsets, count_outputs
from .linear import LinearProbe, build_mass_mean_probe, build_raw_probe
from .scaling import Scaler, fit_scaler
from .solver import ConvergenceError

_MAX_ITERATIONS = 1000
_GRADIENT_TOLERANCE = 1e-5
_SAMPLE_ROWS_PER_COLUMN = 8
_TYPICAL_CURVATURE = 0.1
"""The second derivative of a row's log loss with respect to its logit. The maximum is 0.25."""


class StreamingMassMeanFitter(SubsetFitter):
    """Computes the probe of `fit_mass_mean` for all subsets, in one pass over the features."""

    def fit_subsets(self, features: Features, labels: NDArray, subsets: Subsets, groups: Ints) -> list[LinearProbe]:
        class_masks = labels == np.arange(max(2, count_outputs(labels)))[:, None]
        means = fit_scaler(check_rows(features), (subsets[:, None] & class_masks).reshape(-1, len(labels))).mean
        return [build_mass_mean_probe(class_means) for class_means in np.split(means, len(subsets))]


class StreamingLogisticFitter(SubsetFitter):
    """Finds the optimum of `fit_logistic` by preconditioned L-BFGS, with one pass per iteration for all subsets."""

    def fit_subsets(self, features: Features, labels: NDArray, subsets: Subsets, groups: Ints) -> list[LinearProbe]:
        from scipy.optimize import minimize  # Takes long to import, and only this fitter needs it.

        rows = check_rows(features)
        scaler, row_counts = fit_scaler(rows, subsets), subsets.sum(axis=1)[:, None, None]
        whitening = _compute_whitening(rows, Scaler(scaler.mean[0], scaler.scale[0]), penalty=1 / row_counts.mean())
        shape = (len(subsets), count_outputs(labels), rows.width + 1)

        def unpack_parameters(point: Floats) -> tuple[Floats, Floats]:
            parameters = point.reshape(shape)
            return np.tensordot(parameters[..., :-1], whitening, 1), parameters[..., -1]

        def evaluate_objective(point: Floats) -> tuple[float, Floats]:
            weights, bias = unpack_parameters(point)
            losses, weight_gradient, bias_gradient = _evaluate_log_loss(rows, labels, subsets, scaler, weights, bias)
            losses += np.square(weights).sum(axis=(1, 2)) / 2
            gradient = np.dstack([np.tensordot(weight_gradient + weights, whitening.T, 1), bias_gradient])
            return float(losses @ (1 / row_counts.ravel())), (gradient / row_counts).ravel()

        options = {"maxiter": _MAX_ITERATIONS, "gtol": _GRADIENT_TOLERANCE, "ftol": 1e-12, "maxcor": 20}
        result = minimize(evaluate_objective, np.zeros(shape).ravel(), jac=True, method="L-BFGS-B", options=options)
        if not result.success:
            raise ConvergenceError
        return [build_raw_probe(*arrays) for arrays in zip(*unpack_parameters(result.x), *scaler, strict=True)]


def _compute_whitening(rows: TokenSequences, scaler: Scaler, penalty: float) -> Floats:
    """Return W [width, width] such that W H W^T is near the identity for the objective's Hessian H.

    W does not change the optimum, so it may be estimated from a sample that includes held-out rows.
    """
    sample = rows[:: max(1, len(rows) // (_SAMPLE_ROWS_PER_COLUMN * rows.width))]
    hessian = np.zeros((rows.width, rows.width))
    for _, batch in sample.iter_batches(min_rows=rows.width // 4):
        standardized = (batch - scaler.mean) * scaler.scale
        hessian += standardized.T @ standardized
    hessian /= len(sample)
    hessian[np.diag_indices(rows.width)] += penalty / _TYPICAL_CURVATURE
    return np.linalg.inv(np.linalg.cholesky(hessian))


def _evaluate_log_loss(
    rows: TokenSequences, labels: Ints, subsets: Subsets, scaler: Scaler, weights: Floats, bias: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return each subset's summed log loss, and its gradients for weights [subsets, outputs, width] and `bias`."""
    raw_weights = weights * scaler.scale[:, None]
    raw_bias = bias - np.vecdot(raw_weights, scaler.mean[:, None])
    losses, raw_gradient, bias_gradient = np.zeros(len(subsets)), np.zeros(weights.shape), np.zeros(bias.shape)
    output_count = weights.shape[1]
    output_classes = np.arange(output_count)[:, None] + (output_count == 1)
    for indices, batch in rows.iter_batches():
        batch, masks, targets = batch.astype(np.float64), subsets[:, None, indices], labels[indices] == output_classes
        logits = np.tensordot(raw_weights, batch.T, 1) + raw_bias[..., None]
        # With one output, class 0 has the implicit logit 0.
        normalizer = np.logaddexp.reduce(logits, axis=1, keepdims=True, initial=0 if output_count == 1 else -np.inf)
        losses += ((normalizer - (logits * targets).sum(axis=1, keepdims=True)) * masks).sum(axis=(1, 2))
        errors = (np.exp(logits - normalizer) - targets) * masks
        raw_gradient += np.tensordot(errors, batch, 1)
        bias_gradient += errors.sum(axis=2)
    weight_gradient = (raw_gradient - bias_gradient[..., None] * scaler.mean[:, None]) * scaler.scale[:, None]
    return losses, weight_gradient, bias_gradient
