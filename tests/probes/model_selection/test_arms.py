"""A shift between two datasets changes no probe's ranking, so it must not change a cross-fitted arm's AUC."""

from dataclasses import replace

import numpy as np
import pytest

from layertap import probes
from layertap.probes.model_selection.arms import plan_arm, score_arms, select_best_layer_scores

ROW_COUNT, WIDTH = 300, 40


def score_transfer(shift, class_count=2, seed=0):
    """Row i of the test dataset shares its group with row i of the training dataset."""
    random, rows = np.random.default_rng(seed), np.arange(2 * ROW_COUNT)
    labels, features = rows % class_count, random.standard_normal((len(rows), WIDTH)).astype(np.float32)
    features[rows, labels] += 2
    features[ROW_COUNT:, class_count:] += shift * random.standard_normal(WIDTH - class_count)
    arm = plan_arm(rows[:ROW_COUNT], rows[ROW_COUNT:], labels, [rows % ROW_COUNT], 5, 42)
    return arm, labels[arm.test], score_arms(features, labels, [arm], probes.fit_logistic, validate=True)[0]


@pytest.mark.parametrize("class_count", [2, 3])
def test_a_dataset_shift_offsets_the_scores_of_all_folds_equally(class_count):
    (_, _, unshifted), (_, _, shifted) = (score_transfer(shift, class_count) for shift in (0, 20))
    differences = shifted.scores - unshifted.scores
    if class_count > 2:
        assert probes.scores_to_probabilities(shifted.scores).sum(axis=1) == pytest.approx(1)
        differences = differences - differences[:, :1]
    assert np.ptp(differences, axis=0).max() < 1e-3


def test_folds_that_choose_different_layers_keep_the_auc_of_the_layers():
    (arm, labels, first), (_, _, second) = (score_transfer(20, seed=seed) for seed in (0, 1))
    layers = [replace(first, validation_metric=np.arange(6) % 2), replace(second, validation_metric=np.full(6, 0.5))]
    scores, layer_indices = select_best_layer_scores(arm, layers)
    assert set(layer_indices) == {0, 1}
    expected = np.mean([probes.roc_auc_score(labels, layer.scores) for layer in layers])
    assert expected > 0.9 and probes.roc_auc_score(labels, scores) == pytest.approx(expected, abs=0.02)
