"""Runs any fitter on any kind of features."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..arrays import Ints, check_class_labels, check_labels, check_row_count, encode_groups, is_regression
from ..groups import InsufficientDataError
from ..sequences import TokenSequences
from .base import Features, Fitter, Probe, SubsetFitter, Subsets
from .linear import fit_mass_mean
from .logistic import PROBE_TOLERANCE, fit_logistic, fit_logistic_subsets
from .streaming import StreamingLogisticFitter, StreamingMassMeanFitter


def fit_probe(fit: Fitter, features: Features, labels: ArrayLike, groups: ArrayLike | None = None) -> Probe:
    """Fit one probe to all rows.

    Args:
        fit: A function such as `fit_logistic`, or a fitter such as `AttentionFitter()`.
        features: A matrix [rows, width], `TokenSequences` or `BagOfWords`.
        labels: [rows]: integers in 0..classes-1, or floats for regression.
        groups: [rows]. Rows with equal values stay on one side of the fitter's validation splits.
    """
    labels = check_labels(labels)
    check_row_count(labels, len(features), "labels")
    fit, features = _select_implementation(fit, features)
    if isinstance(fit, SubsetFitter):
        return fit.fit_subsets(features, labels, np.ones((1, len(labels)), bool), encode_groups(groups, len(labels)))[0]
    return fit(features, labels)


def fit_subsets(
    features: Features, labels: NDArray, subsets: Subsets, fit: Fitter, groups: Ints, exact: bool = False
) -> Sequence[Probe]:
    """Fit a probe to each of subsets [subsets, rows]. Raises `InsufficientDataError` if one has an empty class.

    `exact` makes `fit_logistic` use `PROBE_TOLERANCE`. Set it if the probes will score out-of-distribution rows, which
    can magnify the solver's error. If all rows of `features` are equal, all subsets share one probe, so that the AUC is
    exactly 0.5. Separate intercepts would rank the rows by the class frequencies of the other folds.
    """
    for index, rows in enumerate(() if is_regression(labels) else subsets):
        if not (counts := np.bincount(labels[rows], minlength=labels.max() + 1)).all():
            raise InsufficientDataError(f"not enough data: training split {index} has class counts {counts.tolist()}")
    fit, features = _select_implementation(fit, features)
    if isinstance(features, np.ndarray) and all(np.array_equal(row, features[0]) for row in features):
        return [fit_probe(fit, features, labels, groups)] * len(subsets)
    if isinstance(fit, SubsetFitter):
        return fit.fit_subsets(features, labels, subsets, groups)
    if fit is fit_logistic:
        return fit_logistic_subsets(features, check_class_labels(labels), subsets, PROBE_TOLERANCE if exact else None)
    return [fit(features[rows], labels[rows]) for rows in subsets]


def _select_implementation(fit: Fitter, features: Features) -> tuple[Fitter, Features]:
    """If `fit` needs a matrix but gets `TokenSequences`, return its streaming version or load them as a matrix."""
    if isinstance(fit, SubsetFitter) or not isinstance(features, TokenSequences):
        return fit, features
    if not features.is_in_memory and fit in (fit_logistic, fit_mass_mean):
        return StreamingLogisticFitter() if fit is fit_logistic else StreamingMassMeanFitter(), features
    return fit, np.asarray(features)
