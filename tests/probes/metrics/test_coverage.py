"""Coverage of the intervals in short runs of benchmarks/interval_coverage.py, and Wilson bounds against scipy."""

import runpy
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from layertap.probes import mean_interval
from layertap.probes.metrics.bands import (
    compute_simultaneous_band,
    compute_wilson_band,
    draw_group_weights,
    widen_difference_band,
)
from layertap.probes.metrics.wilson import compute_rate_bounds, compute_wilson_bounds, count_effective_groups

benchmark = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "interval_coverage.py")))


@pytest.mark.parametrize(("successes", "count"), [(12, 12), (0, 12), (11, 12), (30, 60), (3, 200)])
def test_independent_binary_rows_get_a_wilson_interval(successes, count):
    expected, rate = tuple(stats.binomtest(successes, count).proportion_ci(method="wilson")), successes / count
    assert compute_wilson_bounds(rate, (rate * (1 - rate) / count) ** 0.5, count) == pytest.approx(expected)
    # Copies of a row add no information.
    interval = mean_interval(np.repeat(np.arange(count) < successes, 5), np.repeat(np.arange(count), 5))
    assert (interval.low, interval.high) == pytest.approx(expected, abs=0.01)
    assert interval.flag is None
    groups = np.repeat(np.arange(count), 5)
    assert compute_rate_bounds(groups < successes, groups) == pytest.approx(expected)


def test_unequal_groups_and_rare_classes_lower_the_effective_size():
    assert count_effective_groups(np.repeat([0, 3, 4], [1, 1, 4])) == 2
    assert count_effective_groups(np.arange(100), np.arange(100) < 10) == pytest.approx(36)
    assert count_effective_groups(np.arange(100) // 2, np.arange(100) % 2) == 50


@pytest.mark.parametrize(
    ("simulate", "true_value", "parameters"),
    [
        (benchmark.simulate_rate, 0.9, (12, 1)),
        (benchmark.simulate_rate, 0.9, (60, 1)),
        (benchmark.simulate_rate, 0.9, (12, 8, 0.9)),
        (benchmark.simulate_rate, 0.1, (30, 8, 0.5)),
        (benchmark.simulate_f1, 0.95, (20,)),
        (benchmark.simulate_auc, 0.98, (30, 30)),
        (benchmark.simulate_auc, 0.98, (12, 48)),
        (benchmark.simulate_auc, 0.02, (30, 30, 3)),
    ],
)
def test_intervals_keep_their_coverage_near_0_and_1(simulate, true_value, parameters):
    coverage = benchmark.measure_coverage(lambda rng: simulate(rng, true_value, *parameters), 200, true_value)
    assert coverage.default >= 0.9
    assert coverage.default_width < 0.4


@pytest.mark.parametrize(
    ("simulate", "trial_count"),
    [(partial(benchmark.simulate_sweep, overlap=0.0, layer_count=2), 40), (benchmark.simulate_token_probe, 20)],
)
def test_the_refit_interval_covers_the_expected_transfer_auc(simulate, trial_count):
    coverage = benchmark.measure_coverage(simulate, trial_count)
    assert coverage.default >= 0.9
    assert coverage.percentile < 0.75
    assert coverage.default_width < 0.7


@pytest.mark.parametrize(("recall", "control_groups", "group_size"), [(0.5, 100, 1), (0.8, 500, 1), (0.7, 300, 4)])
def test_the_recall_interval_includes_threshold_uncertainty(recall, control_groups, group_size):
    simulate = partial(benchmark.simulate_recall, recall=recall, control_groups=control_groups, group_size=group_size)
    coverage = benchmark.measure_coverage(simulate, 200, recall)
    assert coverage.default >= 0.93 > coverage.percentile
    assert coverage.default_width < 0.7


def test_a_band_near_1_covers_all_layers_and_a_difference_of_perfect_curves_has_width():
    rng, weights, covered = np.random.default_rng(0), draw_group_weights(40, 200, 0), []
    for _ in range(200):
        band = compute_wilson_band(compute_simultaneous_band((rng.random((6, 40)) < 0.95) @ weights.T / 40), 40)
        covered.append(((band.low <= 0.95) & (band.high >= 0.95)).all())
    assert np.mean(covered) >= 0.9

    no_gap = compute_simultaneous_band(np.zeros((3, 201)))
    assert widen_difference_band(no_gap, 40).high == pytest.approx(stats.beta.ppf(0.95, 1, 40))
    assert [widen_difference_band(no_gap, count).get_verdict(0.05) for count in (40, 60)] == ["undecided", "rejected"]
