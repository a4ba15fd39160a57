"""Adapts a scikit-learn classifier to the `Fitter` and `Probe` interfaces."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..arrays import Floats, Ints


@dataclass(frozen=True)
class EstimatorProbe:
    estimator: Any

    def decision_function(self, features: Floats) -> Floats:
        """Return scores [rows] that are positive for class 1, or scores [rows, classes]."""
        features, is_binary = np.asarray(features), len(self.estimator.classes_) == 2
        if hasattr(self.estimator, "decision_function") and (is_binary or not hasattr(self.estimator, "predict_proba")):
            return np.asarray(self.estimator.decision_function(features), dtype=np.float64)
        log_probabilities = np.log(np.asarray(self.estimator.predict_proba(features), dtype=np.float64).clip(1e-300))
        return log_probabilities[:, 1] - log_probabilities[:, 0] if is_binary else log_probabilities


def fit_estimator(estimator: Any, features: Floats, labels: Ints) -> EstimatorProbe:
    """Fit a clone of `estimator`. `functools.partial(fit_estimator, estimator)` is a `Fitter`."""
    from sklearn.base import clone

    unfitted: Any = clone(estimator)
    return EstimatorProbe(unfitted.fit(features, labels))
