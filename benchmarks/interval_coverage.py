"""Measures how often the 95% intervals cover the true value in seeded simulations, and prints a Markdown table.

    python benchmarks/interval_coverage.py [--trials N] [--transfer-trials N]

Each row also gives the coverage of the simpler interval: the percentile bootstrap of one fitted probe.
"""

import argparse
from collections.abc import Callable
from functools import partial
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from layertap import probes
from layertap.probes import Interval
from layertap.probes.model_selection import refitting
from layertap.probes.model_selection.arms import plan_arm, score_arms, select_best_layer_scores

RESAMPLES = 400
Simulation = Callable[[np.random.Generator], tuple[Interval, Interval]]
"""Draws one dataset, and returns its default interval and its percentile interval."""
METHODS = ("wilson", "percentile")


class Coverage(NamedTuple):
    true_value: float
    default: float
    percentile: float
    default_width: float
    percentile_width: float


def measure_coverage(simulate: Simulation, trial_count: int, true_value: float | None = None) -> Coverage:
    """Without `true_value`, each interval's target is its procedure's expected value: the mean over all trials."""
    trials = [simulate(np.random.default_rng(seed)) for seed in range(trial_count)]
    targets, rates, widths = [], [], []
    for intervals in zip(*trials, strict=True):
        values, lows, highs = np.array([(interval.value, interval.low, interval.high) for interval in intervals]).T
        targets.append(float(values.mean()) if true_value is None else true_value)
        rates.append(float(np.mean((lows <= targets[-1]) & (targets[-1] <= highs))))
        widths.append(float(np.mean(highs - lows)))
    return Coverage(targets[0], *rates, *widths)


def draw_outcomes(
    rng: np.random.Generator, rate: float, sizes: np.ndarray, correlation: float
) -> tuple[np.ndarray, np.ndarray]:
    """Beta-binomial outcomes and their groups. `correlation` is that of two rows of a group."""
    groups, concentration = np.repeat(np.arange(len(sizes)), sizes), 1 / correlation - 1
    rates = rng.beta(rate * concentration, (1 - rate) * concentration, len(sizes))
    return rng.random(len(groups)) < rates[groups], groups


def simulate_rate(
    rng: np.random.Generator, rate: float, group_count: int, max_size: int, correlation: float = 0.5
) -> tuple[Interval, ...]:
    outcomes, groups = draw_outcomes(rng, rate, rng.integers(1, max_size + 1, group_count), correlation)
    return tuple(probes.mean_interval(outcomes, groups, RESAMPLES, method=method) for method in METHODS)


def simulate_f1(rng: np.random.Generator, f1: float, group_count: int) -> tuple[Interval, ...]:
    """Two balanced classes with equal error rates, so the true macro-F1 is the accuracy."""
    is_correct, groups = draw_outcomes(rng, f1, np.full(group_count, 4), 0.5)
    labels = np.arange(len(groups)) % 2
    predicted = np.where(is_correct, labels, 1 - labels)
    return tuple(probes.macro_f1_interval(labels, predicted, groups, RESAMPLES, method=method) for method in METHODS)


def simulate_auc(
    rng: np.random.Generator, auc: float, positives: int, negatives: int, group_size: int = 1
) -> tuple[Interval, ...]:
    """Binormal scores. The rows of a group share their label."""
    labels, groups = np.repeat([1, 0], [positives, negatives]), np.arange(positives + negatives) // group_size
    noise = draw_scores(rng, groups)
    sample = probes.resample_auc(labels, noise + labels * 2**0.5 * NormalDist().inv_cdf(auc), groups, RESAMPLES)
    return tuple(sample.compute_interval(method) for method in METHODS)


def draw_scores(rng: np.random.Generator, groups: np.ndarray) -> np.ndarray:
    """Standard normal scores. The rows of a group share 64% of their variance."""
    return 0.8 * rng.standard_normal(groups[-1] + 1)[groups] + 0.6 * rng.standard_normal(len(groups))


def simulate_recall(
    rng: np.random.Generator, recall: float, control_groups: int, group_size: int = 1, fpr: float = 0.01
) -> tuple[Interval, Interval]:
    """Binormal scores with 100 positive groups. The percentile interval treats the threshold as exact."""
    controls, groups = (np.repeat(np.arange(count), group_size) for count in (control_groups, 100))
    threshold = probes.compute_threshold(draw_scores(rng, controls), fpr, controls)
    scores = draw_scores(rng, groups) + NormalDist().inv_cdf(1 - fpr) + NormalDist().inv_cdf(recall)
    return (
        probes.recall_interval(np.ones(len(scores)), scores, threshold, groups),
        probes.mean_interval(scores > threshold.value, groups, RESAMPLES, method="percentile"),
    )


def simulate_r2(rng: np.random.Generator, r2: float, group_count: int) -> tuple[Interval, Interval]:
    groups = np.repeat(np.arange(group_count), 3)
    predictions = r2**0.5 * draw_scores(rng, groups)
    targets = predictions + (1 - r2) ** 0.5 * draw_scores(rng, groups)
    return (probes.r2_interval(targets, predictions, groups, RESAMPLES),) * 2


def simulate_sweep(
    rng: np.random.Generator, overlap: float, width: int = 20, layer_count: int = 3, shared_groups: bool = False
) -> tuple[Interval, Interval]:
    """200 training and 200 test rows. The classes differ along one direction, which rotates in the test set.

    `overlap` is the cosine between the two directions at the first layer, and it falls to half that at the last.
    All layers are equally good on the training set, so the choice of a layer is unstable.
    """
    rows, labels = np.arange(400), np.arange(400) % 2
    arm = plan_arm(rows[:200], rows[200:], labels, [rows % 200 // 2 if shared_groups else rows], 5, 42)
    layers = rng.standard_normal((layer_count, 400, width), dtype=np.float32)
    for features, cosine in zip(layers, np.linspace(overlap, overlap / 2, layer_count), strict=True):
        features[:200, 0] += 1.5 * labels[:200]
        features[200:, :2] += 4 * np.outer(labels[200:], [cosine, (1 - cosine**2) ** 0.5])
    scored = [score_arms(features, labels, [arm], probes.fit_logistic, validate=True)[0] for features in layers]
    scores, _ = select_best_layer_scores(arm, scored)

    halves = refitting.split_halves(arm, labels, refitting.SWEEP_REFIT_PAIRS, 42)
    layer_indices, aucs = refitting.select_refit_layers(arm, labels, halves, scored), np.empty(len(halves))
    for layer in np.unique(layer_indices):
        indices = np.flatnonzero(layer_indices == layer)
        aucs[indices] = refitting.score_refits(layers[layer], labels, [arm], halves[indices], probes.fit_logistic)[0]
    refits = refitting.Refits(arm, halves, aucs)
    return (
        refitting.compute_refit_interval(refits, labels, [(arm.test, scores)], RESAMPLES, 42),
        probes.resample_auc(labels[arm.test], scores, arm.test_groups, RESAMPLES).compute_interval("percentile"),
    )


def simulate_token_probe(rng: np.random.Generator, split_count: int = 5) -> tuple[Interval, Interval]:
    """Forty weakly informative tokens, of which the probe keeps ten. In the test set, a third reverse their sign."""
    rows, labels = np.arange(400), np.arange(400) % 2
    logits = rng.standard_normal((400, 60))
    logits[:200, :40] += 0.4 * labels[:200, None]
    logits[200:, :40] += 0.8 * np.outer(labels[200:], np.where(np.arange(40) % 3, 1, -1))
    features, fit = np.exp(logits / 2 - 5).astype(np.float32), partial(probes.fit_token_probe, n_tokens=10)
    arm = plan_arm(rows[:200], rows[200:], labels, [rows], 5, 42)
    trains = [probes.split_holdout(labels[:200], seed)[0] for seed in range(42, 42 + split_count)]
    splits = [(arm.test, fit(features[train], labels[train]).decision_function(features[200:])) for train in trains]

    halves = refitting.split_halves(arm, labels, refitting.TOKEN_REFIT_PAIRS, 42)
    refits = refitting.Refits(arm, halves, refitting.score_refits(features, labels, [arm], halves, fit)[0])
    return (
        refitting.compute_refit_interval(refits, labels, splits, RESAMPLES, 42),
        probes.resample_auc(labels[200:], splits[0][1], None, RESAMPLES).compute_interval("percentile"),
    )


def print_row(title: str, cases: list[Coverage]) -> None:
    """Of several cases, print the lowest coverage and the mean width."""
    _, default, percentile, *widths = zip(*cases, strict=True)
    default_width, percentile_width = np.mean(widths, axis=1)
    print(
        f"| {title} | {min(default):.1%} | {default_width:.2f} | {min(percentile):.1%} | {percentile_width:.2f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000, help="for each rate, AUC or F1")
    parser.add_argument("--transfer-trials", type=int, default=200, help="for each transfer setting")
    arguments = parser.parse_args()

    def measure(simulate: Callable, true_value: float, *parameters: float) -> Coverage:
        return measure_coverage(lambda rng: simulate(rng, true_value, *parameters), arguments.trials, true_value)

    print("| Simulation | Coverage | Mean width | Percentile: coverage | Mean width |\n|---|---|---|---|---|")
    group_counts = (12, 16, 20, 30, 45, 60)
    print_row("Rate 0.9, 12 to 60 rows", [measure(simulate_rate, 0.9, count, 1) for count in group_counts])
    print_row(
        "Rate 0.9, 12 to 60 groups of 1 to 8 rows",
        [measure(simulate_rate, 0.9, count, 8, correlation) for count in group_counts for correlation in (0.1, 0.9)],
    )
    print_row("Macro-F1 0.95, 12 to 60 groups of 4 rows", [measure(simulate_f1, 0.95, count) for count in (12, 30, 60)])
    layouts = [(30, 30, 1), (12, 48, 1), (30, 30, 3)]
    for auc in (0.98, 0.75, 0.5):
        title = f"AUC {auc}, 60 rows: balanced, 1 to 4, or in groups of 3"
        print_row(title, [measure(simulate_auc, auc, *layout) for layout in layouts])
    layouts = [(100, 1), (300, 1), (1000, 1), (300, 4)]
    cases = [measure(simulate_recall, recall, *layout) for recall in (0.5, 0.95) for layout in layouts]
    print_row("Recall 0.5 or 0.95 at 1% FPR, 100 to 1,000 control groups", cases)
    cases = [measure(simulate_r2, r2, count) for r2 in (0.3, 0.9) for count in (30, 100)]
    print_row("R² 0.3 or 0.9, 30 or 100 groups of 3 rows", cases)
    transfers = {
        "Best layer, direction rotated": partial(simulate_sweep, overlap=0.5),
        "Best layer, direction orthogonal": partial(simulate_sweep, overlap=0.0),
        "Best layer, 300 features": partial(simulate_sweep, overlap=0.5, width=300),
        "Best layer, shared groups": partial(simulate_sweep, overlap=0.3, shared_groups=True),
        "One layer, no rotation": partial(simulate_sweep, overlap=1.0, layer_count=1),
        "Token probe, a third of the tokens reversed": simulate_token_probe,
    }
    for title, simulate in transfers.items():
        coverage = measure_coverage(simulate, arguments.transfer_trials)
        print_row(f"{title} (expected AUC {coverage.true_value:.2f})", [coverage])


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
