"""Thresholds for a false-positive rate, against scikit-learn and on new controls."""

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import recall_score, roc_curve

from layertap import probes
from layertap.probes import Controls, InsufficientDataError, compute_threshold, fit_calibrated, fit_logistic
from layertap.probes.model_selection.arms import plan_arm


def draw_rows(rng, labels, width=40):
    features = rng.standard_normal((len(labels), width), dtype=np.float32)
    features[:, 0] += 2.5 * labels
    return features


def test_the_recall_is_that_of_the_roc_curve():
    labels = (np.arange(1499) < 500).astype(int)
    scores = np.random.default_rng(0).standard_normal(1499) + 2 * labels
    threshold = compute_threshold(scores[500:], 0.01)
    false_positive_rates, recalls, _ = roc_curve(labels, scores)
    recall = probes.recall_interval(labels, scores, threshold)
    assert recall.value == recalls[false_positive_rates <= 0.01].max() == recall_score(labels, scores > threshold.value)
    assert (recall.n, probes.false_positive_rate_interval(labels, scores, threshold).value) == (500, 9 / 999)


@pytest.mark.parametrize(("group_count", "group_size"), [(99, 1), (199, 1), (199, 5)])
def test_the_expected_rate_on_new_controls_is_the_requested_one(group_count, group_size):
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(group_count), group_size)
    thresholds = [compute_threshold(rng.standard_normal(group_count)[groups], 0.01, groups).value for _ in range(1000)]
    assert stats.norm.sf(thresholds).mean() == pytest.approx(0.01, abs=0.001)


def test_tied_controls_are_not_flagged():
    scores = np.arange(200) % 2
    assert not (scores > compute_threshold(scores, 0.05).value).any()


@pytest.mark.parametrize(("rows", "groups"), [(0, None), (98, None), (980, np.arange(980) // 10)])
def test_too_few_control_groups_raise(rows, groups):
    with pytest.raises(InsufficientDataError, match=r"fpr=0\.01 needs 99 independent control groups"):
        compute_threshold(np.arange(rows), 0.01, groups)


@pytest.mark.parametrize("fpr", [0, 1, np.nan])
def test_an_invalid_rate_raises(fpr):
    with pytest.raises(ValueError, match="between 0 and 1"):
        compute_threshold(np.arange(100), fpr)


@pytest.mark.parametrize("has_controls", [False, True])
def test_a_calibrated_probe_keeps_its_rate_although_it_overfits(has_controls):
    rng, rates = np.random.default_rng(0), []
    labels = np.concatenate([np.arange(160) % 2, np.zeros(79, int)])
    controls = Controls(np.arange(160, 239), np.arange(79)) if has_controls else None
    for seed in range(100):
        features = draw_rows(rng, labels)
        probe, threshold = fit_calibrated(
            features, labels, np.arange(160), np.arange(160), fit_logistic, 0.1, controls, seed
        )
        rates.append(stats.norm.sf(threshold.value, probe.bias, np.linalg.norm(probe.weights)))
    assert 0.06 < np.mean(rates) < 0.11


def test_the_labels_of_a_fold_do_not_affect_its_scores_or_its_threshold():
    rows, labels = np.arange(600), np.arange(600) % 2
    features, arm = draw_rows(np.random.default_rng(0), labels), plan_arm(rows, rows, labels, [rows // 2], 5, 42)
    scores, threshold, fold_probes = probes.calibrate_arm(features, labels, arm, fit_logistic, 0.05)
    assert len(fold_probes) == len(set(threshold.value)) == 5
    rate = probes.false_positive_rate_interval(labels, scores, threshold, arm.test_groups)
    assert rate.low < 0.05 < rate.high

    is_first = arm.test_folds == 0
    flipped_scores, flipped_threshold, _ = probes.calibrate_arm(
        features, labels ^ is_first, arm.select_test_rows(is_first), fit_logistic, 0.05
    )
    assert np.allclose(flipped_scores, scores[is_first], atol=0.01)
    assert np.allclose(flipped_threshold.value, threshold.value[is_first], atol=0.01)
    with pytest.raises(InsufficientDataError, match=r"needs 199 .* half of the training set has 120"):
        probes.calibrate_arm(features, labels, arm, fit_logistic, 0.005)
