"""The fitted linear probe, and the difference-of-means (mass-mean) fitter."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Floats, Ints, check_training_set
from ..sequences import check_rows
from .base import Features, normalize_logits


@dataclass(frozen=True, eq=False)
class LinearProbe:
    """Weights and bias that apply to raw features, with any scaling folded in.

    Both are float64: [width] and a scalar for two classes, and otherwise [classes, width] and [classes].
    """

    weights: Floats
    bias: Floats

    @property
    def width(self) -> int:
        return self.weights.shape[-1]

    @property
    def direction(self) -> Floats:
        """The weights normalized to unit length, per class if there are more than two. Zero weights stay zero."""
        norm = np.linalg.norm(self.weights, axis=-1, keepdims=True)
        return self.weights / np.where(norm > 0, norm, 1)

    def decision_function(self, features: Features) -> Floats:
        """Return log-odds [rows] of class 1, or log-probabilities [rows, classes], for features [rows, width]."""
        logits = check_rows(features, self.width).map_tokens(lambda rows: compute_logits(rows, self.weights))
        return normalize_logits(logits + self.bias)

    def predict_proba(self, features: Features) -> Floats:
        """Return the probability [rows] of class 1, or of each class [rows, classes]."""
        return scores_to_probabilities(self.decision_function(features))

    def predict(self, features: Features) -> Ints:
        """Return the most probable class [rows]."""
        return scores_to_predictions(self.decision_function(features))


def compute_logits(rows: Floats, weights: Floats) -> Floats:
    """Return the dot products float64 [rows, outputs] of rows [rows, width] and weights [outputs, width] or [width]."""
    # A matrix product can round equal rows differently, so tied scores would differ; `vecdot` does not. float64 is
    # needed because the bias cancels the large means of raw features.
    return np.vecdot(rows[:, None].astype(np.float64, order="C"), np.atleast_2d(weights))


def squeeze_outputs(weights: Floats, bias: Floats) -> tuple[Floats, Floats]:
    """Remove the first axis of weights [outputs, width] and bias [outputs] if there is one output."""
    return (weights[0], bias.reshape(())) if len(weights) == 1 else (weights, bias)


def build_raw_probe(weights: Floats, bias: Floats, mean: Floats, scale: Floats) -> LinearProbe:
    """Convert weights [outputs, width] and bias [outputs] for `(features - mean) * scale` to raw features."""
    weights, bias = squeeze_outputs(weights * scale, bias)
    return LinearProbe(weights, np.asarray(bias - weights @ mean))


def scores_to_probabilities(scores: Floats) -> Floats:
    """Convert the output of `decision_function` to probabilities of the same shape."""
    return np.exp(-np.logaddexp(0, -scores) if scores.ndim == 1 else scores)


def scores_to_predictions(scores: Floats) -> Ints:
    """Convert the output of `decision_function` to predicted classes [rows]."""
    return (scores > 0).astype(np.intp) if scores.ndim == 1 else scores.argmax(axis=1)


def fit_mass_mean(features: ArrayLike, labels: ArrayLike) -> LinearProbe:
    """Fit the difference of the class means of features [rows, width], with the boundary at their midpoint.

    With more than two classes, it is a nearest-centroid classifier. Its probabilities are not calibrated.
    """
    matrix, codes = check_training_set(features, labels)
    means = [matrix[codes == code].mean(axis=0, dtype=np.float64) for code in range(codes.max() + 1)]
    return build_mass_mean_probe(np.stack(means))


def build_mass_mean_probe(means: Floats) -> LinearProbe:
    """Return the nearest-centroid classifier of the class means [classes, width]."""
    # Subtracting the first mean makes the weight of a constant column exactly zero.
    center = means[0] + (means - means[0]).mean(axis=0)
    if len(means) == 2:
        weights = means[1] - means[0]
        return LinearProbe(weights, np.asarray(-weights @ center))
    weights = means - center
    return LinearProbe(weights, -weights @ center - np.vecdot(weights, weights) / 2)
