"""Builds the report figures of the token probe."""

import itertools
from collections.abc import Sequence

import polars as pl

from ....store import Store
from ...config.token_probe import TokenProbeConfig
from ...formatting import list_distinct
from ...reporting.charts import Bar, BarChart, HeatMap, HistogramChart, compute_limits
from ...reporting.section import Figure
from ..base import Result
from .findings import get_split_range, list_dataset_names
from .published import PublishedMetrics

type Results = Sequence[Result[TokenProbeConfig]]


def build_figures(results: Results, store: Store, published: PublishedMetrics) -> list[Figure]:
    names = list_distinct(name for result in results for name in list_dataset_names(result))
    return [
        _build_within_dataset_figure(results, names, published),
        _build_transfer_figure(results, names, published),
        _build_matrix_figure(results),
        _build_score_figure(results, store),
        _build_period_mass_figure(results, names, published),
    ]


def _filter_results(results: Results, *dataset_names: str) -> Results:
    return [result for result in results if set(dataset_names) <= set(list_dataset_names(result))]


def _build_within_dataset_figure(results: Results, names: list[str], published: PublishedMetrics) -> Figure:
    charts, controls = [], {"ceiling": "paper-ceiling", "shuffled labels": "shuffled-control"}
    for name in names:
        arm, bars = f"{name}->{name}", []
        for result in _filter_results(results, name):
            markers = {label: result.get_estimate(analysis, arm).value for label, analysis in controls.items()}
            bars.append(Bar(result.name, result.get_estimate("within-format", arm), markers=markers))
        bars += published.build_bars("paper-ceiling", arm, suffix=", ceiling")
        charts.append(BarChart(name, bars, "AUC", origin=0.5))
    caption = (
        f"{results[0].config.folds}-fold cross-validation within each dataset, with tokens selected inside the folds. "
        "Bars start at chance. The ceiling follows the paper, which selects tokens before splitting and ignores "
        "groups, so it is optimistic."
    ) + published.format_credit("paper-ceiling", (f"{name}->{name}" for name in names))
    return Figure("within", "True against false statements", charts, caption)


def _build_transfer_figure(results: Results, names: list[str], published: PublishedMetrics) -> Figure:
    config, main_datasets = results[0].config, {list_dataset_names(result)[0] for result in results}
    charts = {}
    for train, test in itertools.product(names, repeat=2):
        arm = f"{train}->{test}"
        bars = [_build_transfer_bar(result, arm) for result in _filter_results(results, train, test)]
        published_bars = published.build_bars("token-probe", arm)
        if bars and (train in main_datasets or published_bars):
            charts[arm] = BarChart(f"{train} → {test}", bars + published_bars, "AUC", origin=0.5)
    caption = (
        f"A probe is fitted on {1 - config.test_share:.0%} of one dataset, then scores the rest of it and the other "
        f"datasets. Bars show the mean of {config.splits} splits and start at chance; a bar to the left is a probe "
        "that ranks false above true. The intervals include refitting on other training samples. The paper's "
        f"protocol is the single split with seed {config.seed}."
    ) + published.format_credit("token-probe", charts)
    return Figure("transfer", "Transfer within and across datasets", list(charts.values()), caption)


def _build_transfer_bar(result: Result, arm: str) -> Bar:
    auc, split_range = result.get_estimate("token-probe", arm), get_split_range(result, arm)
    if split_range is None:
        return Bar(result.name, auc)
    markers = {"single split": result.get_estimate("token-probe", arm, "single-split-auc").value}
    return Bar(result.name, auc, markers=markers, value_range=(f"range of {split_range[0]} splits", *split_range[1:]))


def _build_matrix_figure(results: Results) -> Figure:
    charts = []
    for result in results:
        if len(names := list_dataset_names(result)) > 1:
            values = [
                [result.get_estimate("token-probe", f"{a}->{b}", "split-mean").value for b in names] for a in names
            ]
            charts.append(HeatMap(result.name, names, names, values, subtitle="mean AUC"))
    caption = f"The mean AUC of {results[0].config.splits} splits. Blue is above chance and red is inverted."
    return Figure("matrix", "Transfer between all datasets", charts, caption)


def _build_score_figure(results: Results, store: Store) -> Figure:
    charts, seed = [], results[0].config.seed
    for result in results:
        scores = store.details(result.number).filter(analysis="token-probe", split=seed)
        names, is_true, rows = list_dataset_names(result), pl.col("target") == result.rows["classes"][0][1], []
        for test in names:
            if result.get_estimate("token-probe", arm := f"{names[0]}->{test}").value is not None:
                class_scores = (scores.filter(mask, arm=arm)["score"].to_numpy() for mask in (is_true, ~is_true))
                rows.append((f"{names[0]} → {test}", *class_scores))
        if rows:
            charts.append(HistogramChart(result.name, rows, "the probe's P(true)"))
    caption = (
        f"The scores of the single split with seed {seed}. Each row is scaled separately. "
        "AUC depends only on rank, so it can be high even if all scores are near one end."
    )
    return Figure("scores", "Score distributions", charts, caption)


def _build_period_mass_figure(results: Results, names: list[str], published: PublishedMetrics) -> Figure:
    bars = {
        name: [Bar(r.name, r.get_estimate("period-mass", name, "gap")) for r in _filter_results(results, name)]
        + published.build_bars("period-mass", name, "gap")
        for name in names
    }
    limits = compute_limits(bound for name in names for bar in bars[name] for bound in bar.estimate[:3])
    charts = [BarChart(name, bars[name], "P(period) after true minus after false", limits) for name in names]
    caption = "The summed probability of the stored tokens that decode to “.”. No probe is used."
    return Figure("period", "Period mass", charts, caption + published.format_credit("period-mass", names))
