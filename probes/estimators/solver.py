"""Preconditioned conjugate gradients for several L2-penalized logistic regressions on one matrix.

A problem is the regression on one subset of the rows. Reading the matrix dominates the time, so all problems iterate in
lockstep and share each read. A problem's result does not depend on the labels of rows outside its subset.

Arrays are [problems, outputs, ...], where two classes have one output. The solver compares derivatives and never
losses, whose differences fall below float32 precision long before the optimum.
"""

import numpy as np

from ..arrays import Floats, Ints
from .base import Subsets
from .matmul import combine_rows, project_rows
from .preconditioner import Preconditioner

_FLOAT32_TOLERANCE = 2e-9
_MAX_STEPS = 10_000
_MAX_LINE_SEARCH_STEPS = 100
_MAX_LOGIT = 30  # Avoids denormal probabilities, which are many times slower.


class ConvergenceError(ArithmeticError):
    """An optimizer did not converge."""

    def __init__(self, message: str = "logistic regression did not converge; try the mass-mean probe") -> None:
        super().__init__(message)


def minimize(features: Floats, labels: Ints, subsets: Subsets, penalties: Floats, tolerance: float) -> Floats:
    """Minimize, for each subset, its rows' summed log loss plus `sum(penalties * weights**2) / 2`.

    Takes standardized features [rows, width], labels [rows], subsets [problems, rows] and penalties [problems, width].
    Returns [problems, outputs, width + 1]: the weights, then the bias. A problem has converged when its Newton
    decrement, relative to both the objective and its decrease so far, is below a threshold that starts at `tolerance`.
    """
    classes = np.arange(labels.max() + 1)
    targets = (labels == (classes[1:] if len(classes) == 2 else classes)[:, None]).astype(np.float64)
    row_mask = subsets[:, None].astype(np.float64)
    penalty = np.pad(penalties.astype(np.float32), ((0, 0), (0, 1)))[:, None]
    parameters = np.zeros((len(subsets), len(targets), features.shape[1] + 1), dtype=np.float32)
    parameters[..., -1] = _compute_prior_logits(np.vecdot(row_mask, targets) / row_mask.sum(axis=2))
    # float32 is too coarse near a probability of 1, and equal rows would all round in the same direction.
    logits = np.repeat(parameters[..., -1:], len(labels), axis=2).astype(np.float64)
    probabilities = _compute_probabilities(logits) * row_mask
    targets = targets * row_mask

    preconditioner = Preconditioner(features)
    direction, previous_gradient = np.zeros_like(parameters), np.zeros_like(parameters)
    decrease = np.zeros((len(subsets), 1, 1), dtype=np.float32)
    is_active = np.ones_like(decrease, dtype=bool)
    for step in range(_MAX_STEPS):
        errors, penalty_gradient = ((probabilities - targets) * is_active).astype(np.float32), penalty * parameters
        gradient = penalty_gradient + np.dstack([combine_rows(features, errors), errors.sum(axis=2)])
        preconditioner.update(step, (probabilities * (1 - probabilities)).astype(np.float32))
        newton_step = preconditioner.solve(gradient)
        if len(classes) > 2:
            # Adding a constant to all classes changes no probability, and the optimum has no such component.
            newton_step -= newton_step.mean(axis=1, keepdims=True)
        newton_decrement = _batched_dot(gradient, newton_step)
        approximate_loss = np.abs(errors).sum(axis=(1, 2), keepdims=True)
        objective = _batched_dot(parameters, penalty_gradient) + approximate_loss
        # The decrement underestimates the remaining decrease by the condition number, which grows as step**2.
        threshold = max(tolerance / (1 + (step / 20) ** 2), _FLOAT32_TOLERANCE)
        is_active &= ~(np.abs(newton_decrement) <= threshold * np.minimum(objective, decrease + objective / 100))
        if not is_active.any():
            return parameters

        # The Hestenes-Stiefel rule tolerates a changing preconditioner. Restart unless it gives a descent direction.
        gradient_change, previous_gradient = gradient - previous_gradient, gradient
        momentum = _divide_or_zero(_batched_dot(newton_step, gradient_change), _batched_dot(direction, gradient_change))
        momentum = np.maximum(0, momentum)
        momentum *= momentum * _batched_dot(gradient, direction) < newton_decrement / 2
        direction = (momentum * direction - newton_step) * is_active
        slope = _batched_dot(gradient, direction)
        logit_direction = (project_rows(features, direction[..., :-1]) + direction[..., -1:]) * row_mask
        step_size, probabilities = _search_step_size(
            logits, probabilities, row_mask, logit_direction, slope, _batched_dot(direction, penalty * direction)
        )
        parameters += step_size.astype(np.float32) * direction
        logits += step_size * logit_direction
        decrease -= step_size * slope
    raise ConvergenceError


def _search_step_size(
    logits: Floats,
    initial_probabilities: Floats,
    row_mask: Floats,
    logit_direction: Floats,
    slope: Floats,
    penalty_curvature: Floats,
) -> tuple[Floats, Floats]:
    """Return the step size with a derivative near zero, and the probabilities there, by safeguarded Newton steps.

    `logit_direction` is the change of the logits per unit step. The search does not read the features.
    """
    step_size, low, high = np.zeros(slope.shape), np.zeros(slope.shape), np.full(slope.shape, np.inf)
    probabilities, derivative, is_done = initial_probabilities, slope, slope == 0
    for _ in range(_MAX_LINE_SEARCH_STEPS):
        weighted = probabilities * logit_direction
        mean = weighted if logit_direction.shape[1] == 1 else weighted.sum(axis=1, keepdims=True)
        loss_curvature = np.maximum(_batched_dot(weighted, logit_direction) - _batched_dot(mean, mean), 0)
        proposal = step_size - _divide_or_zero(derivative, loss_curvature + penalty_curvature)
        fallback = np.minimum((low + high) / 2, 2 * low + 1)
        step_size = np.where(is_done, step_size, np.where((low < proposal) & (proposal < high), proposal, fallback))
        probabilities = _compute_probabilities(logits + step_size * logit_direction) * row_mask
        slope_change = _batched_dot(probabilities - initial_probabilities, logit_direction)
        derivative = slope + slope_change + step_size * penalty_curvature
        is_done = np.abs(derivative) <= -0.1 * slope
        if is_done.all():
            return step_size, probabilities
        low, high = np.where(derivative < 0, step_size, low), np.where(derivative < 0, high, step_size)
    raise ConvergenceError


def _compute_prior_logits(class_frequencies: Floats) -> Floats:
    if class_frequencies.shape[1] == 1:
        return np.log(class_frequencies / (1 - class_frequencies))
    return np.log(class_frequencies) - np.log(class_frequencies).mean(axis=1, keepdims=True)


def _compute_probabilities(logits: Floats) -> Floats:
    if logits.shape[1] == 1:
        return 1 / (1 + np.exp(-logits.clip(-_MAX_LOGIT, _MAX_LOGIT)))
    odds = np.exp(np.maximum(logits - logits.max(axis=1, keepdims=True), -_MAX_LOGIT))
    return odds / odds.sum(axis=1, keepdims=True)


def _batched_dot(left: Floats, right: Floats) -> Floats:
    """Return one dot product per problem, as [problems, 1, 1]."""
    return left.reshape(len(left), 1, -1) @ right.reshape(len(right), -1, 1)


def _divide_or_zero(numerator: Floats, denominator: Floats) -> Floats:
    return numerator / np.where(denominator > 0, denominator, np.inf)
