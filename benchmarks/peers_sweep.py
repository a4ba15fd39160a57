"""One layer of a sweep against scikit-learn, each on one thread, as a task on each core would run it."""

from collections.abc import Iterator
from functools import partial
from itertools import count

import numpy as np
from comparison import format_row, measure_seconds
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score as sklearn_auc
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from layertap.probes import assign_group_folds, auc_interval, cross_val_predict, resample_auc, roc_auc_score

RESAMPLES = 2000
AUC_TOLERANCE = 0.002
_SEEDS = count()
"""A new seed for each timing, so that the draws are timed too and not read from the cache."""


def simulate_features(rows: int, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Features, labels and groups. Like residuals, they have a falling spectrum, large means and outlier dimensions."""
    rng = np.random.default_rng(0)
    labels = np.arange(rows) % 2
    latent = rng.standard_normal((rows, width), dtype=np.float32)
    latent[:, 10:30] += 0.4 * labels[:, None]
    latent /= np.arange(1, width + 1) ** 0.75
    latent = latent @ rng.standard_normal((width, width), dtype=np.float32)
    latent += 5 * rng.standard_normal(width)
    latent[:, :4] *= 1000
    return latent, labels, np.arange(rows) // 2


def predict_with_sklearn(features: np.ndarray, labels: np.ndarray, folds: np.ndarray) -> np.ndarray:
    scores = np.empty(len(labels))
    for fold in np.unique(folds):
        test, scaler = folds == fold, StandardScaler(copy=False)
        model = LogisticRegression(max_iter=100_000).fit(scaler.fit_transform(features[~test]), labels[~test])
        scores[test] = model.decision_function(scaler.transform(features[test]))
    return scores


def bootstrap_with_sklearn(labels: np.ndarray, scores: np.ndarray, groups: np.ndarray, seed: int) -> np.ndarray:
    rng, codes = np.random.default_rng(seed), np.unique(groups, return_inverse=True)[1]
    n_groups, values = codes.max() + 1, []
    for _ in range(RESAMPLES):
        group_counts = np.bincount(rng.integers(n_groups, size=n_groups), minlength=n_groups)
        rows = np.repeat(np.arange(len(labels)), group_counts[codes])
        values.append(sklearn_auc(labels[rows], scores[rows]))
    return np.percentile(values, [2.5, 97.5])


def measure_sweep_rows(rows: int, width: int, repeats: int) -> Iterator[str]:
    features, labels, groups = simulate_features(rows, width)
    folds = assign_group_folds(labels, groups)
    with threadpool_limits(1):
        (fit_time, scores), (peer_time, expected) = (
            measure_seconds(partial(fit, features, labels, folds), repeats)
            for fit in (cross_val_predict, predict_with_sklearn)
        )
        ci_time, _ = measure_seconds(lambda: auc_interval(labels, scores, groups, RESAMPLES, next(_SEEDS)), repeats)
        loop_time, bounds = measure_seconds(
            partial(bootstrap_with_sklearn, labels, scores, groups, seed := next(_SEEDS)), repeats
        )
    interval, auc_gap = (
        resample_auc(labels, scores, groups, RESAMPLES, seed).compute_interval("percentile"),
        roc_auc_score(labels, scores) - sklearn_auc(labels, expected),
    )
    if not (abs(auc_gap) <= AUC_TOLERANCE and np.allclose([interval.low, interval.high], bounds)):
        raise SystemExit(f"an AUC differs from scikit-learn's by over {AUC_TOLERANCE}, or an interval differs")
    work = f"Sweep, 5 folds, {rows:,} x {width:,}"
    yield format_row(
        work, "layers/s", 1 / fit_time, {"scikit-learn": 1 / peer_time}, f"AUCs differ by {abs(auc_gap):.4f}"
    )
    yield format_row(
        f"The same with {RESAMPLES:,} resamples",
        "layers/s",
        1 / (fit_time + ci_time),
        {"scikit-learn": 1 / (peer_time + loop_time)},
    )
