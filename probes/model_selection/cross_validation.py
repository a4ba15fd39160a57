"""Cross-validation with any fitter."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Floats, Ints, check_features, check_labels, check_row_count, encode_groups, encode_values
from ..estimators.bag_of_words import BagOfWords
from ..estimators.base import Features, Fitter, Probe
from ..estimators.fitting import fit_subsets
from ..estimators.logistic import fit_logistic
from ..sequences import TokenSequences


def cross_val_predict(
    features: Features, labels: ArrayLike, folds: ArrayLike, fit: Fitter = fit_logistic, groups: ArrayLike | None = None
) -> Floats:
    """Return out-of-fold scores, [rows] or [rows, classes], for each row's fold in folds [rows].

    The other parameters are those of `fit_probe`. Raises `InsufficientDataError` if a class occurs in only one fold.
    """
    if not isinstance(features, TokenSequences | BagOfWords):
        features = check_features(features)
    labels, (fold_codes, fold_names) = check_labels(labels), encode_values(folds, "folds")
    check_row_count(labels, len(features), "labels")
    check_row_count(fold_codes, len(features), "folds")
    subsets = fold_codes != np.arange(len(fold_names))[:, None]
    probes = fit_subsets(features, labels, subsets, fit, encode_groups(groups, len(labels)))
    return score_by_fold(dict(enumerate(probes)), features, fold_codes)


def score_by_fold(probes: Mapping[int, Probe], features: Features, folds: Ints) -> Floats:
    """Score each row of `features` with the probe of its fold."""
    concatenated = np.concatenate(
        [probes[fold].decision_function(features[folds == fold]) for fold in np.unique(folds).tolist()]
    )
    scores = np.empty_like(concatenated)
    scores[np.argsort(folds, kind="stable")] = concatenated
    return scores
