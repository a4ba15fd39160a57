import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.preprocessing import StandardScaler

from layertap import probes
from layertap.probes import RidgeFitter, fit_probe
from layertap.probes.estimators.ridge import ALPHAS
from layertap.probes.model_selection import refitting
from layertap.probes.model_selection.arms import plan_arm, score_arms, select_best_layer_scores


@pytest.mark.parametrize(("rows", "width", "is_streamed"), [(200, 20, False), (200, 20, True), (60, 100, False)])
def test_the_penalty_and_the_weights_match_scikit_learn(make_residuals, make_stream, rows, width, is_streamed):
    features, _ = make_residuals(rows, width)
    features[:, 3] = 0.1
    scaled, groups = StandardScaler().fit_transform(features.astype(float)), np.arange(rows) // 2
    targets = 1000 + scaled[:, :10].sum(axis=1) + np.random.default_rng(0).standard_normal(rows)
    probe = fit_probe(RidgeFitter(), make_stream(features) if is_streamed else features, targets, groups)

    split = PredefinedSplit(probes.assign_group_folds(targets, groups, 3))
    errors = [np.square(cross_val_predict(Ridge(alpha), scaled, targets, cv=split) - targets).sum() for alpha in ALPHAS]
    assert probe.alpha == ALPHAS[np.argmin(errors)]
    expected = Ridge(probe.alpha).fit(scaled, targets).predict(scaled)
    assert np.allclose(probe.decision_function(features), expected, rtol=0, atol=1e-3)


def test_duplicate_rows_in_one_group_do_not_select_a_small_penalty_on_noise():
    rng, groups = np.random.default_rng(0), np.arange(240) // 4
    features, targets = rng.standard_normal((60, 80))[groups], rng.standard_normal(60)[groups]
    scores = probes.cross_val_predict(features, targets, groups % 5, RidgeFitter(), groups)
    assert -0.2 < probes.r2_score(targets, scores) < 0.05
    assert probes.r2_score(targets, probes.cross_val_predict(features, targets, groups % 5, RidgeFitter())) < -0.3


def test_a_sweep_selects_the_layer_with_the_signal_and_keeps_the_target_unit():
    rng, rows = np.random.default_rng(0), np.arange(400)
    layers = rng.standard_normal((3, 400, 10), dtype=np.float32)
    targets = 50 + 9.0 * layers[1, :, 0] + 3 * rng.standard_normal(400)
    arms = [plan_arm(rows[:200], test, targets, [rows // 2], 5, 42) for test in (rows[:200], rows[200:])]
    by_layer = [score_arms(features, targets, arms, RidgeFitter(), validate=True) for features in layers]
    for arm, layer_scores in zip(arms, zip(*by_layer, strict=True), strict=True):
        scores, layer_indices = select_best_layer_scores(arm, layer_scores)
        assert set(layer_indices) == {1}
        assert probes.r2_score(targets[arm.test], scores) == pytest.approx(0.9, abs=0.04)

    halves = refitting.split_halves(arm, targets, 5, 42)
    assert set(refitting.select_refit_layers(arm, targets, halves, layer_scores)) == {1}
    refits = refitting.Refits(arm, halves, refitting.score_refits(layers[1], targets, [arm], halves, RidgeFitter())[0])
    interval = refitting.compute_refit_interval(refits, targets, [(arm.test, scores)], 200, 42)
    assert 0.8 < interval.low < 0.9 < interval.high < 0.97


def test_a_classifier_rejects_float_targets(make_stream):
    with pytest.raises(ValueError, match="use RidgeFitter"):
        fit_probe(probes.fit_logistic, make_stream(np.eye(20, dtype=np.float32)), np.arange(20) / 2)
    with pytest.raises(ValueError, match="must be the integers"):
        probes.cross_val_predict(np.eye(20), np.arange(20) / 2, np.arange(20) % 5, probes.fit_logistic)
