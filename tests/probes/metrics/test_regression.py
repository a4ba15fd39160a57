import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from layertap import probes


@pytest.mark.parametrize(
    ("compute_interval", "metric"),
    [
        (probes.r2_interval, metrics.r2_score),
        (probes.mean_absolute_error_interval, metrics.mean_absolute_error),
        (probes.spearman_interval, lambda targets, predictions: stats.spearmanr(targets, predictions).statistic),
        (
            lambda targets, predictions, *options: probes.r2_difference_interval(
                targets, predictions, predictions // 2 * 2, *options
            ),
            lambda targets, predictions: (
                metrics.r2_score(targets, predictions) - metrics.r2_score(targets, predictions // 2 * 2)
            ),
        ),
    ],
)
def test_intervals_equal_a_plain_loop_over_the_same_resamples(compute_interval, metric):
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(40), np.arange(40) % 4 + 1)
    targets = 1e6 + rng.integers(8, size=100)
    predictions = (targets + rng.standard_normal(100)).round(1)
    rng = np.random.default_rng(42)
    resamples = [
        np.repeat(np.arange(100), np.bincount(rng.integers(40, size=40), minlength=40)[groups]) for _ in range(60)
    ]
    bounds = np.percentile([metric(targets[rows], predictions[rows]) for rows in resamples], [2.5, 97.5])
    interval = compute_interval(targets, predictions, groups, 60)
    assert [interval.value, interval.low, interval.high] == pytest.approx([metric(targets, predictions), *bounds])


def test_constant_predictions_have_no_correlation():
    assert probes.spearman_interval(np.arange(20), np.ones(20)).value == 0


@pytest.mark.parametrize(
    ("targets", "predictions", "groups", "message"),
    [
        (np.ones(20), np.arange(20), None, "all targets equal 1"),
        (np.arange(20), np.arange(20), np.arange(20) % 9, "needs 10 groups, not 9"),
        (np.arange(20), np.full(20, np.inf), None, "predictions must be finite"),
        (np.arange(20), np.arange(19), None, "lengths differ"),
    ],
)
def test_invalid_input_raises(targets, predictions, groups, message):
    with pytest.raises(ValueError, match=message):
        probes.r2_interval(targets, predictions, groups)
