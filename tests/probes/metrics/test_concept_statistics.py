"""Silhouettes, k-means, pair cosines and bands against references, and the verdict's error rates."""

from collections import Counter

import numpy as np
import pytest
from scipy import optimize, stats
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.metrics import silhouette_samples, silhouette_score

from layertap.probes import cross_val_predict, scores_to_predictions
from layertap.probes.metrics.bands import compute_simultaneous_band, draw_group_weights
from layertap.probes.metrics.clustering import compute_pairwise_distances, compute_silhouettes, fit_kmeans
from layertap.probes.metrics.contrasts import compute_pair_cosines, compute_pair_means, compute_permutation_p_value
from layertap.probes.metrics.means import build_macro_f1_statistic


@pytest.mark.parametrize("seed", range(5))
def test_silhouettes_match_scikit_learn_and_an_explicit_resample(seed):
    rng = np.random.default_rng(seed)
    labels, groups = np.append(rng.integers(3, size=89), 3), rng.integers(12, size=90)
    rows = (500 + rng.standard_normal((90, 7)) + labels[:, None]).astype(np.float32)
    rows[:10] = rows[0]
    weights = draw_group_weights(12, 3, seed)
    draws, row_values = compute_silhouettes(compute_pairwise_distances(rows), labels, groups, weights)
    assert row_values == pytest.approx(silhouette_samples(cdist(rows, rows), labels, metric="precomputed"), abs=1e-4)

    for weight, actual in zip(weights, draws, strict=True):
        drawn, values = np.repeat(np.arange(90), weight[groups].astype(int)), []
        for row in drawn:
            others = drawn[drawn != row]
            means = {c: cdist(rows[[row]], rows[others[labels[others] == c]]).mean() for c in set(labels[others])}
            intra_distance = means.pop(labels[row], None)
            values.append(
                0
                if intra_distance is None
                else (min(means.values()) - intra_distance) / max(intra_distance, min(means.values()))
            )
        assert actual == pytest.approx(np.mean(values), abs=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_k_means_inertia_matches_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    rows = (rng.standard_normal((400, 10)) + rng.standard_normal((6, 10))[np.arange(400) % 6]).astype(np.float32)
    actual = fit_kmeans(compute_pairwise_distances(rows), 4, seed)
    inertia = sum(np.square(rows[actual == c] - rows[actual == c].mean(axis=0)).sum() for c in range(4))
    assert inertia < 1.01 * KMeans(4, n_init=10, random_state=seed).fit(rows).inertia_
    assert len(set(fit_kmeans(compute_pairwise_distances(rows[np.arange(30) % 2]), 4, seed))) == 2


def test_the_permutation_test_controls_type_i_error_and_detects_a_bias():
    rng = np.random.default_rng(0)
    tables = rng.binomial(4, rng.uniform(0.1, 0.6, (200, 16, 1)), (200, 16, 5)) / 4
    assert np.mean([compute_permutation_p_value(table, 200, 0) <= 0.05 for table in tables]) <= 0.07
    assert (
        np.mean([compute_permutation_p_value(table + np.eye(5)[0] / 3, 200, 0) <= 0.05 for table in tables[:30]]) >= 0.9
    )


def test_a_band_covers_all_points_at_once():
    rng, weights = np.random.default_rng(0), draw_group_weights(100, 400, 0)
    bands = [compute_simultaneous_band(rng.standard_normal((25, 100)) @ weights.T / 100) for _ in range(300)]
    assert 0.9 <= np.mean([(band.low < 0).all() and (band.high > 0).all() for band in bands]) <= 0.98


PAIRS, MARGIN = 60, 0.05
WEIGHTS = draw_group_weights(PAIRS, 200, 0)


def draw_two_classes(rng, separation, group_size):
    """Rows of two classes. A prompt's rows share an offset, so they are not independent."""
    groups, labels = np.repeat(np.arange(PAIRS), group_size), np.arange(PAIRS * group_size) % 2
    rows = 0.96 * rng.standard_normal((len(groups), 2)) + 0.28 * rng.standard_normal((PAIRS, 2))[groups]
    rows[:, 0] += separation * labels
    return rows.astype(np.float32), labels, groups


def make_silhouette_sampler(silhouette):
    noise, labels = np.random.default_rng(1).standard_normal((1500, 2)), np.arange(1500) % 2
    noise -= noise.mean(axis=0)
    noise /= noise.std(axis=0)
    separation = optimize.brentq(
        lambda separation: silhouette_score(noise + np.outer(labels, [separation, 0]), labels) - silhouette,
        1,
        20,
        xtol=0.01,
    )

    def draw(rng):
        rows, labels, groups = draw_two_classes(rng, separation, 8)
        return compute_silhouettes(compute_pairwise_distances(rows), labels, groups, WEIGHTS)[0]

    return draw


def make_cosine_sampler(cosine):
    pairs = np.array([(a, b) for a in range(PAIRS) for b in range(a) if a // 5 == b // 5])

    def draw(rng):
        vectors = cosine**0.5 * np.ones(64) + (1 - cosine) ** 0.5 * rng.standard_normal((PAIRS, 64))
        return compute_pair_means(compute_pair_cosines(vectors, pairs), pairs, WEIGHTS)

    return draw


def make_f1_sampler(f1):
    def draw(rng):
        rows, labels, groups = draw_two_classes(rng, 2 * stats.norm.ppf(f1), 20)
        return build_macro_f1_statistic(
            labels, scores_to_predictions(cross_val_predict(rows, labels, groups % 5)), groups, PAIRS
        )(WEIGHTS)

    return draw


@pytest.mark.parametrize(
    ("make_sampler", "level"), [(make_silhouette_sampler, 0.7), (make_cosine_sampler, 0.8), (make_f1_sampler, 0.96)]
)
def test_verdicts_keep_their_error_rates(make_sampler, level):
    """Three layers and 60 pairs. A false "supported" is most likely where every layer's difference equals MARGIN."""
    rng = np.random.default_rng(0)
    samplers = {gap: make_sampler(level - gap * MARGIN) for gap in (0, 1, 3)}

    def count_verdicts(gaps, runs):
        curves = (np.stack([samplers[0](rng) - samplers[gap](rng) for gap in gaps]) for _ in range(runs))
        return Counter(compute_simultaneous_band(curve).get_verdict(MARGIN) for curve in curves)

    at_margin, no_gap, large_gap = (
        count_verdicts([1, 1, 1], 100),
        count_verdicts([0, 0, 0], 25),
        count_verdicts([0, 3, 0], 25),
    )
    assert at_margin["supported"] <= 6
    assert no_gap["rejected"] >= 20 and large_gap["supported"] >= 20
