import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn import model_selection
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from layertap.probes import (
    ConvergenceError,
    InsufficientDataError,
    assign_group_folds,
    cross_val_predict,
    fit_logistic,
    fit_mass_mean,
    fit_token_probe,
    roc_auc_score,
)
from layertap.probes.estimators import solver


def make_reference():
    return make_pipeline(StandardScaler(), LogisticRegression(solver="newton-cg", tol=1e-10, max_iter=1000))


def predict_reference_out_of_fold(features, labels, folds):
    method = "decision_function" if labels.max() == 1 else "predict_log_proba"
    split = model_selection.PredefinedSplit(folds)
    return model_selection.cross_val_predict(make_reference(), features.astype(float), labels, cv=split, method=method)


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("rows", "width", "classes"), [(300, 8, 2), (900, 200, 2), (120, 700, 2), (400, 40, 3), (300, 150, 9)]
)
def test_fit_reaches_scikit_learns_optimum(make_residuals, rows, width, classes):
    features, labels = make_residuals(rows, width, classes)
    probe, expected = fit_logistic(features, labels), make_reference().fit(features.astype(float), labels)
    assert compute_relative_error(probe.weights * expected[0].scale_, expected[1].coef_) < 2e-3
    probabilities = expected.predict_proba(features.astype(float))
    assert np.allclose(probe.predict_proba(features), probabilities[:, 1] if classes == 2 else probabilities, atol=2e-3)
    assert np.mean(probe.predict(features) == expected.predict(features)) > 0.995
    assert np.allclose(np.linalg.norm(probe.direction, axis=-1), 1)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    rows=st.integers(4, 300),
    width=st.integers(1, 80),
    classes=st.integers(2, 4),
    kind=st.sampled_from(["plain", "separable", "collinear", "sparse", "outlier", "rare class", "no signal"]),
    magnitude=st.sampled_from([1e-25, 1e-6, 1, 1e6, 1e25]),
    seed=st.integers(0, 1000),
)
def test_gradient_vanishes_on_ill_conditioned_data(rows, width, classes, kind, magnitude, seed):
    rng = np.random.default_rng(seed)
    labels, features = np.arange(rows) % classes, rng.standard_normal((rows, width))
    if kind == "separable":
        features += 50 * labels[:, None]
    elif kind == "collinear":
        features = features[:, :1] * features[0]
    elif kind == "sparse":
        features *= rng.random(features.shape) < 0.03
    elif kind == "outlier":
        features[0] *= 1e4
    elif kind == "rare class":
        labels[classes:] = 0
    elif kind == "no signal":
        features = features[np.arange(rows) // classes]
    features = (features * magnitude).astype(np.float32).astype(float)

    probe = fit_logistic(features, labels)

    deviation = features.std(axis=0)
    scaled = (features - features.mean(axis=0)) / np.where(deviation > 0, deviation, 1)
    errors = probe.predict_proba(features).T - (labels if classes == 2 else np.eye(classes)[labels].T)
    assert np.abs(errors @ scaled + probe.weights * deviation).max() < 1e-4 * rows
    assert np.abs(errors.sum(axis=-1)).max() < 1e-4 * rows


@pytest.mark.parametrize(("rows", "width", "classes"), [(600, 150, 2), (150, 600, 2), (400, 60, 4)])
def test_cross_validation_matches_scikit_learn(make_residuals, rows, width, classes):
    features, labels = make_residuals(rows, width, classes)
    folds = assign_group_folds(labels, np.arange(rows) // 3)
    scores, expected = (
        cross_val_predict(features, labels, folds),
        predict_reference_out_of_fold(features, labels, folds),
    )
    assert compute_relative_error(scores, expected) < 0.01
    assert roc_auc_score(labels, scores) == pytest.approx(roc_auc_score(labels, expected), abs=0.001)


def test_each_fold_is_scaled_by_its_own_training_rows(make_residuals):
    features, labels = make_residuals(300, 20)
    folds = np.arange(300) % 5
    features[:, 3] = folds == 0  # Constant when fold 0 is held out.
    features[:, 4] = labels + features[:, 5] / 2
    features[1, 4] = 1e7  # Would suppress the signal if fold 1 were scaled with it.
    features[folds == 2, 6] *= 3
    scores, expected = (
        cross_val_predict(features, labels, folds),
        predict_reference_out_of_fold(features, labels, folds),
    )
    assert np.allclose(scores, expected, rtol=0.01, atol=0.02)


def test_held_out_labels_do_not_affect_their_scores(make_residuals):
    features, labels = make_residuals(300, 200)
    folds = np.arange(300) % 5
    scores = cross_val_predict(features, labels, folds)
    flipped = cross_val_predict(features, np.where(folds == 0, 1 - labels, labels), folds)
    assert np.array_equal(scores[folds == 0], flipped[folds == 0])
    assert not np.allclose(scores[folds == 1], flipped[folds == 1])


@pytest.mark.parametrize("fit", [fit_logistic, fit_mass_mean])
def test_planted_signal_is_found_and_noise_is_not(fit):
    rng = np.random.default_rng(0)
    labels, noise = np.arange(1000) % 2, rng.standard_normal((1000, 64))
    planted = noise + 3 * labels[:, None] * np.eye(64)[7]
    folds = assign_group_folds(labels, None)
    assert roc_auc_score(labels, cross_val_predict(planted, labels, folds, fit)) > 0.95
    assert fit(planted, labels).direction[7] > 0.8
    assert roc_auc_score(labels, cross_val_predict(noise, labels, folds, fit)) == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize("fit", [fit_logistic, fit_mass_mean, fit_token_probe])
def test_constant_features_score_exactly_chance_in_uneven_folds(make_residuals, fit):
    features = np.tile(make_residuals(2, 33)[0][0], (101, 1))
    labels, folds = (np.arange(101) % 10 < 3).astype(int), np.arange(101) % 4
    assert not fit(features, labels).direction.any()
    assert roc_auc_score(labels, cross_val_predict(features, labels, folds, fit)) == 0.5


@pytest.mark.parametrize("fit", [fit_logistic, fit_mass_mean])
@pytest.mark.parametrize("classes", [2, 3])
def test_equal_rows_tie_and_constant_columns_get_no_weight(make_residuals, fit, classes):
    tokens = make_residuals(3, 577)[0]
    tokens[:, 5] = 0.1
    rng = np.random.default_rng(0)
    features = tokens[rng.integers(3, size=1003)]
    probe = fit(features, rng.integers(classes, size=1003))
    assert not probe.weights[..., 5].any()
    assert len(np.unique(probe.decision_function(features), axis=0)) == 3


def test_solver_converges_on_a_few_embeddings_that_determine_the_label():
    for seed in range(25):
        rng = np.random.default_rng(seed)
        tokens = rng.integers(12, size=4000)
        features, labels = rng.standard_normal((12, 150))[tokens], tokens % 2
        labels[0] = 1 - labels[0]
        assert np.array_equal(fit_logistic(features, labels).predict(features), tokens % 2)


@pytest.mark.parametrize("classes", [2, 3])
def test_mass_mean_predicts_the_nearest_centroid(make_residuals, classes):
    features, labels = make_residuals(200, 10, classes)
    probe, expected = fit_mass_mean(features, labels), NearestCentroid().fit(features.astype(float), labels)
    assert np.array_equal(probe.predict(features), expected.predict(features))
    if classes == 2:
        assert np.allclose(probe.weights, expected.centroids_[1] - expected.centroids_[0])
    else:
        logits = features @ probe.weights.T + probe.bias
        assert np.allclose(probe.predict_proba(features), softmax(logits, axis=1))


def test_exceeding_max_steps_raises(make_residuals, monkeypatch):
    monkeypatch.setattr(solver, "_MAX_STEPS", 2)
    with pytest.raises(ConvergenceError):
        fit_logistic(*make_residuals(200, 50))


@pytest.mark.parametrize(
    ("features", "labels", "message"),
    [
        ([[0.0], [np.nan]], [0, 1], "NaN or infinite"),
        ([[0.0], [np.inf]], [0, 1], "NaN or infinite"),
        ([[0.0], [1.0]], [1, 1], "two classes"),
        ([[0.0], [1.0]], [0, 2], "0..classes-1"),
        ([[0.0], [1.0]], [0, 1, 1], "lengths differ"),
        ([0.0, 1.0], [0, 1], r"\[rows, width\]"),
        ([[], []], [0, 1], r"\[rows, width\]"),
    ],
)
def test_invalid_training_sets_raise(features, labels, message):
    with pytest.raises(ValueError, match=message):
        fit_logistic(features, labels)


def test_a_fold_that_contains_an_entire_class_raises(make_residuals):
    features, labels = make_residuals(40, 5)
    with pytest.raises(InsufficientDataError, match=r"training split 0 has class counts \[0, 20\]"):
        cross_val_predict(features, labels, folds=labels)


def test_a_sweep_imports_only_numpy():
    script = """
import sys, numpy as np
from layertap.probes import auc_interval, cross_val_predict, assign_group_folds
labels = np.arange(40) % 2
auc_interval(labels, cross_val_predict(np.eye(40), labels, assign_group_folds(labels, None)))
print([name for name in ("sklearn", "scipy", "torch", "ray", "polars") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
