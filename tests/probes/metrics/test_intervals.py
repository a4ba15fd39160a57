import tracemalloc
from functools import partial

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

from layertap.probes import (
    InsufficientDataError,
    accuracy_interval,
    auc_difference_interval,
    auc_interval,
    macro_f1_interval,
    mean_difference_interval,
    mean_interval,
    r2_interval,
    resample_auc,
    roc_auc_score,
    spearman_interval,
)
from layertap.probes.metrics import bootstrap


def compute_percentile_interval(*arguments, **options):
    return resample_auc(*arguments, **options).compute_interval("percentile")


def simulate_scores(rng, n_groups, size=1, true_auc=0.75):
    """Rows of a group share a label and most of their noise, whose total variance is 1."""
    groups = np.repeat(np.arange(n_groups), size)
    labels = rng.integers(2, size=n_groups)[groups]
    noise = 0.8 * rng.standard_normal(n_groups)[groups] + 0.6 * rng.standard_normal(len(groups))
    return labels, noise + labels * np.sqrt(2) * stats.norm.ppf(true_auc), groups


def compute_reference_interval(statistic, groups, resamples):
    """Return the value and its percentile interval from a plain loop over the same resamples."""
    rng = np.random.default_rng(42)
    group_rows = [np.flatnonzero(groups == group) for group in np.unique(groups)]
    values = [
        statistic(np.concatenate([group_rows[i] for i in rng.integers(len(group_rows), size=len(group_rows))]))
        for _ in range(resamples)
    ]
    return pytest.approx([statistic(np.arange(len(groups))), *np.percentile(values, [2.5, 97.5])])


def get_bounds(interval):
    return [interval.value, interval.low, interval.high]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.booleans(), st.integers(-3, 3) | st.floats(-1e9, 1e9)), max_size=60))
def test_auc_matches_scikit_learn_with_ties(rows):
    labels, scores = map(np.array, zip(*rows, (True, 0), (False, 1), strict=True))
    assert roc_auc_score(labels, scores) == pytest.approx(metrics.roc_auc_score(labels, scores))
    assert roc_auc_score(labels, -scores) == pytest.approx(1 - roc_auc_score(labels, scores))


def test_every_percentile_interval_equals_a_plain_loop():
    rng = np.random.default_rng(0)
    groups, multiclass_labels = rng.integers(45, size=200), rng.integers(3, size=200)
    binary_labels = multiclass_labels == 0
    scores = (rng.standard_normal(200) + binary_labels).round(1)
    table = rng.dirichlet(np.ones(3), size=200) / 2 + np.eye(3)[multiclass_labels] / 8 + 1 / 8
    predicted = table.argmax(axis=1)
    cases = [
        (compute_percentile_interval, (binary_labels, scores), metrics.roc_auc_score),
        (
            compute_percentile_interval,
            (multiclass_labels, table),
            lambda y, s: metrics.roc_auc_score(y, s, multi_class="ovr"),
        ),
        (partial(accuracy_interval, method="percentile"), (multiclass_labels, predicted), metrics.accuracy_score),
        (
            partial(macro_f1_interval, method="percentile"),
            (multiclass_labels, predicted),
            lambda y, p: metrics.f1_score(y, p, average="macro"),
        ),
        (mean_interval, (scores,), np.mean),
        (mean_difference_interval, (binary_labels, scores), lambda y, v: v[y].mean() - v[~y].mean()),
    ]
    for interval, columns, metric in cases:
        actual = interval(*columns, groups, resamples=60)
        expected = compute_reference_interval(lambda rows: metric(*(c[rows] for c in columns)), groups, 60)  # noqa: B023
        assert get_bounds(actual) == expected
        assert (actual.n, actual.flag) == (200, None)


def test_auc_interval_matches_scipy():
    labels, scores, _ = simulate_scores(np.random.default_rng(1), 300)

    def compute_rank_auc(labels, scores, axis):
        positives = labels.sum(axis)
        concordant_pairs = (stats.rankdata(scores, axis=axis) * labels).sum(axis) - positives * (positives + 1) / 2
        return concordant_pairs / (positives * (300 - positives))

    expected = stats.bootstrap(
        (labels, scores), compute_rank_auc, paired=True, method="percentile", n_resamples=8000, random_state=0
    ).confidence_interval
    actual = compute_percentile_interval(labels, scores, resamples=8000)
    assert (actual.low, actual.high) == pytest.approx(tuple(expected), abs=0.004)


@pytest.mark.parametrize(("true_auc", "size"), [(0.6, 1), (0.85, 1), (0.6, 4), (0.85, 4)])
def test_intervals_cover_the_true_auc(true_auc, size):
    rng = np.random.default_rng(0)
    intervals = [auc_interval(*simulate_scores(rng, 200, size, true_auc), 500, seed) for seed in range(600)]
    assert 0.92 <= np.mean([interval.low <= true_auc <= interval.high for interval in intervals]) <= 0.98


def test_ignoring_groups_would_cover_too_rarely():
    rng = np.random.default_rng(0)
    intervals = [auc_interval(*simulate_scores(rng, 200, 4)[:2], resamples=300) for _ in range(200)]
    assert np.mean([interval.low <= 0.75 <= interval.high for interval in intervals]) < 0.88


def test_difference_draws_shared_groups_jointly():
    labels, scores, groups = simulate_scores(np.random.default_rng(0), 80, 2)
    arm = (labels, scores, groups)
    assert get_bounds(auc_difference_interval(arm, arm, method="percentile")) == [0, 0, 0]
    width = np.ptp(get_bounds(auc_interval(*arm)))
    assert np.ptp(get_bounds(auc_difference_interval(arm, arm))) < width / 2
    independent = auc_difference_interval(arm, (labels, scores, groups + 1000))
    assert independent.high - independent.low == pytest.approx(np.sqrt(2) * width, rel=0.1)
    ungrouped = auc_difference_interval((labels, scores, None), (labels, scores, None))
    assert ungrouped.low < 0 < ungrouped.high


def test_difference_with_partly_shared_groups_equals_a_plain_loop():
    rng = np.random.default_rng(0)
    first, second = simulate_scores(rng, 50, 2), simulate_scores(rng, 60, 3, true_auc=0.6)
    second = (*second[:2], second[2] + 30)
    labels, scores, groups = map(np.concatenate, zip(first, second, strict=True))

    def compute_gap(rows):
        return np.subtract(
            *(metrics.roc_auc_score(labels[r], scores[r]) for r in (rows[rows < 100], rows[rows >= 100]))
        )

    assert get_bounds(
        auc_difference_interval(first, second, resamples=60, method="percentile")
    ) == compute_reference_interval(compute_gap, groups, 60)


def test_lists_arrays_and_series_agree():
    labels, scores, groups = simulate_scores(np.random.default_rng(0), 60, 2)
    expected = auc_interval(labels, scores, groups)
    words, names = np.where(labels, "true", "false"), [f"city {group:02}" for group in groups]
    assert auc_interval(words.tolist(), scores.tolist(), names) == expected
    assert auc_interval(pl.Series(labels == 1), pl.Series(scores), pl.Series(names)) == expected
    assert auc_interval(pl.Series(words, dtype=pl.Categorical), scores, groups / 2) == expected
    assert auc_interval(2 * labels - 1, scores, groups.astype("datetime64[D]")) == expected
    assert auc_interval(labels, scores, groups, seed=1) != expected


def test_perfect_scores_get_an_interval_with_width_and_no_flag():
    labels = np.arange(60) % 2
    wilson_low = stats.binomtest(60, 60).proportion_ci(method="wilson").low
    for interval in (auc_interval, accuracy_interval, macro_f1_interval):
        assert get_bounds(interval(labels, labels)) == pytest.approx([1, wilson_low, 1])
        assert get_bounds(interval(labels, 1 - labels)) == pytest.approx([0, 0, 1 - wilson_low])
        assert interval(labels, labels).flag is None
    perfect = (labels, labels, None)
    assert get_bounds(auc_difference_interval(perfect, perfect)) == pytest.approx([0, wilson_low - 1, 1 - wilson_low])


def test_percentile_intervals_are_flagged():
    labels, scores, groups = simulate_scores(np.random.default_rng(0), 200, true_auc=0.98)
    assert compute_percentile_interval(labels, scores).flag == "optimistic"
    assert compute_percentile_interval(labels, -scores).flag == "optimistic"
    assert compute_percentile_interval(labels, -scores).high < 0.1
    gap = auc_difference_interval((labels, scores, groups), (labels, groups, groups), method="percentile")
    assert gap.flag == "optimistic"
    assert compute_percentile_interval(labels, labels).flag == "degenerate"
    assert get_bounds(compute_percentile_interval(labels, np.ones(200))) == [0.5, 0.5, 0.5]
    assert mean_interval(np.full(200, 0.1), groups % 13).flag == "degenerate"
    assert mean_difference_interval(labels, np.full(200, 0.1)).flag == "degenerate"


def test_resamples_that_lack_a_class_are_excluded():
    labels = np.arange(300) < 10
    # About four of these resamples contain no positive row.
    sample = resample_auc(labels, labels, resamples=100_000)
    assert get_bounds(sample.compute_interval("percentile")) == [1, 1, 1]
    assert sample.standard_error == 0


def test_memory_does_not_grow_with_resamples():
    labels, scores, _ = simulate_scores(np.random.default_rng(0), 500_000)
    tracemalloc.start()
    interval = auc_interval(labels, scores, resamples=150)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert interval.value == pytest.approx(0.75, abs=0.003)
    assert peak < 120 * len(labels)


@pytest.mark.parametrize(
    "compute_interval", [auc_interval, accuracy_interval, macro_f1_interval, r2_interval, spearman_interval]
)
def test_groups_that_are_merged_into_resampling_units_give_the_same_interval(monkeypatch, compute_interval):
    labels, scores, groups = simulate_scores(np.random.default_rng(0), 2000, size=3)
    # With the groups in the order of their scores, units that are not random would have another variance.
    groups = np.bincount(groups, scores).argsort().argsort()[groups]
    predictions = scores > 0.5 if compute_interval in (accuracy_interval, macro_f1_interval) else scores
    expected = compute_interval(labels, predictions, groups, resamples=1000)
    monkeypatch.setattr(bootstrap, "MAX_RESAMPLING_UNITS", 500)
    interval = compute_interval(labels, predictions, groups, resamples=1000)
    assert (interval.value, interval.n) == pytest.approx((expected.value, 6000))
    assert interval.high - interval.low == pytest.approx(expected.high - expected.low, rel=0.12)
    assert interval.low != expected.low


def test_resampling_units_contain_whole_groups_in_equal_numbers():
    groups = np.arange(2 * bootstrap.MAX_RESAMPLING_UNITS).repeat(2)
    units = bootstrap.assign_resampling_units(groups, 0)
    assert np.array_equal(units[::2], units[1::2])
    assert set(np.bincount(units)) == {4}
    assert np.array_equal(bootstrap.assign_resampling_units(groups // 2, 0), groups // 2)


@pytest.mark.parametrize("interval", [auc_interval, accuracy_interval, macro_f1_interval, mean_difference_interval])
def test_nine_groups_in_a_class_are_not_enough(interval):
    groups = np.arange(300) % 30
    with pytest.raises(InsufficientDataError, match=r"^not enough data.*class True has 9, class False has 21"):
        interval(groups < 9, groups < 9, groups)
    assert interval(groups < 10, groups < 10, groups).value == 1


LABELS, SCORES = [0, 1] * 20, list(range(40))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: auc_interval(LABELS, [np.nan, *SCORES[1:]]), "scores contain 1 null"),
        (lambda: auc_interval(LABELS, pl.Series([None, *SCORES[1:]])), "scores contain 1 null"),
        (lambda: auc_interval(pl.Series([None, True] * 20), SCORES), "labels contain 20 null"),
        (lambda: auc_interval(pl.Series([None, 1] * 20), SCORES), "labels contain 20 null"),
        (lambda: auc_interval(LABELS, SCORES, ["a", np.nan] * 20), "groups contain 20 null"),
        (lambda: auc_interval(LABELS, SCORES, ["1", 1] * 20), "one type"),
        (lambda: auc_interval(LABELS, SCORES[1:]), "lengths differ"),
        (lambda: auc_interval(LABELS, SCORES, SCORES[1:]), "lengths differ"),
        (lambda: auc_interval([1] * 40, SCORES), "two classes"),
        (lambda: auc_interval([], []), "no rows"),
        (lambda: auc_interval([0, 1, 2, 3] * 10, SCORES), "one column for each"),
        (lambda: auc_interval(LABELS, ["high"] * 40), "must be numbers"),
        (lambda: auc_interval(LABELS, SCORES, resamples=0), "resamples"),
        (lambda: mean_interval(SCORES, method="bca"), "method must be 'wilson' or 'percentile', not 'bca'"),
        (lambda: roc_auc_score([1, 1], [0, 1]), "two classes"),
        (lambda: accuracy_interval(["no", "yes"] * 20, LABELS), "use the same encoding"),
        (lambda: mean_interval(SCORES, LABELS), "not enough data"),
        (lambda: mean_interval([np.inf] * 20), "finite"),
    ],
)
def test_invalid_input_is_named_in_the_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()
