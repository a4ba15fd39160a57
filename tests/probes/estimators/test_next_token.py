import numpy as np
import pytest
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from layertap.probes import (
    assign_group_folds,
    build_token_features,
    compute_cohens_d,
    cross_val_predict,
    fit_token_probe,
    roc_auc_score,
)


def draw_top_k(rng, rows, vocabulary=4000, k=50):
    ids = np.stack([rng.choice(vocabulary, k, replace=False) for _ in range(rows)])
    return ids, rng.dirichlet(np.ones(k), size=rows)


def test_features_contain_each_tokens_probability_or_zero():
    ids, probs = [[7, 2], [9, 7]], [[0.5, 0.25], [0.75, 0.125]]
    features, candidates = build_token_features(ids, probs)
    assert candidates.tolist() == [2, 7, 9]
    assert features.tolist() == [[0.25, 0.5, 0], [0, 0.125, 0.75]]
    assert build_token_features(ids, probs, [9, 100, 2])[0].tolist() == [[0, 0, 0.25], [0.75, 0, 0]]


def test_cohens_d_matches_students_t(make_residuals):
    features, _ = make_residuals(90, 30)
    labels = np.arange(90) < 25
    t = stats.ttest_ind(features[labels].astype(float), features[~labels].astype(float)).statistic
    assert np.allclose(compute_cohens_d(features, labels), t * np.sqrt(1 / 25 + 1 / 65))


def test_cohens_d_without_variance():
    labels = np.arange(31) % 2
    features = np.stack([np.full(31, 0.1), labels * 0.1, labels * -0.1], axis=1)
    assert compute_cohens_d(features, labels).tolist() == [0, np.inf, -np.inf]


def test_probe_matches_the_reference_and_finds_a_planted_token():
    rng = np.random.default_rng(0)
    labels, (ids, probs) = np.arange(400) % 2, draw_top_k(rng, 400, vocabulary=300)
    ids[:, 0], probs[:, 0] = 999, 0.5 - 0.2 * labels + 0.1 * rng.standard_normal(400)
    features, candidates = build_token_features(ids, probs)
    train, train_labels = features[:300].astype(float), labels[:300]
    t = stats.ttest_ind(train[train_labels == 1], train[train_labels == 0]).statistic
    columns = np.argsort(-np.abs(t))[:50]
    expected = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-10, max_iter=1000))
    expected.fit(train[:, columns], train_labels)

    probe = fit_token_probe(features[:300], train_labels)

    assert np.array_equal(probe.columns, columns)
    assert candidates[probe.columns[0]] == 999
    assert probe.d[0] == pytest.approx(-2, abs=0.4)
    assert np.allclose(probe.predict_proba(features), expected.predict_proba(features[:, columns])[:, 1], atol=1e-3)


def test_tokens_of_held_out_rows_are_never_selected():
    features, _ = build_token_features(*draw_top_k(np.random.default_rng(0), 40, k=2))
    probe = fit_token_probe(features[:12], np.arange(12) % 2)
    assert sorted(probe.columns) == np.flatnonzero(features[:12].any(axis=0)).tolist()


def test_on_noise_only_selection_inside_folds_stays_at_chance():
    nested_aucs, leaked_aucs = [], []
    for seed in range(5):
        features, _ = build_token_features(*draw_top_k(np.random.default_rng(seed), 300))
        labels = np.arange(300) % 2
        folds = assign_group_folds(labels, np.arange(300) // 2)
        nested_aucs.append(roc_auc_score(labels, cross_val_predict(features, labels, folds, fit_token_probe)))
        selected = features[:, fit_token_probe(features, labels).columns]
        leaked_aucs.append(roc_auc_score(labels, cross_val_predict(selected, labels, folds)))
    assert features.shape[1] > 3000
    assert np.mean(nested_aucs) == pytest.approx(0.5, abs=0.04)
    assert min(leaked_aucs) > 0.75
