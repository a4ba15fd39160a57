"""The figures of a layer sweep."""

from collections.abc import Sequence
from dataclasses import replace

from ....store import Store
from ...formatting import Estimate, list_distinct
from ...reporting.charts import (
    DASH_DOT,
    DASHED,
    GRAY,
    Bar,
    BarChart,
    Chart,
    Curve,
    CurveChart,
    HeatMap,
    add_series,
    compute_bar_limits,
    compute_limits,
)
from ...reporting.section import Figure
from ..base import Result
from ..common.model_overlay import Rows, overlay_models
from .headlines import AUC, IS_SWEEP_ROW, Headline, HeadlineMetric, get_headline_metric, group_headlines, read_headlines

_MAX_BARS = 4


def build_headline_figure(results: Sequence[Result]) -> Figure:
    charts, metric = [], get_headline_metric(results[0])
    for method in results[0].settings["methods"]:
        by_subject, subtitle = group_headlines(results, method), f"{method} probe"
        labels = list_distinct(h.label for headlines in by_subject.values() for h in headlines)
        if len(by_subject) > 1 and len(labels) <= _MAX_BARS:
            for label in labels:
                by_model = {name: h for name, headlines in by_subject.items() for h in headlines if h.label == label}
                charts.append(_build_bar_chart(label, subtitle, by_model, metric))
        else:
            charts += [_build_arm_chart(subject, subtitle, by_subject[subject], metric) for subject in by_subject]
    auc_caption = "An AUC of 0.5 is chance, and a lower AUC is reported without flipping."
    caption = auc_caption if metric == AUC else "Predicting the mean gives an R² of 0."
    if not any(len(result.select_rows(analysis="best-layer")) for result in results):
        return Figure("best", f"{metric.label} beside its controls", charts, caption)
    caption += (
        " Each fold uses the layer that did best on its training rows, so these values can be lower than the peaks of "
        "the curves, which are selected on the test rows."
    )
    return Figure("best", f"{metric.label} at the layer chosen in training", charts, caption)


def _build_arm_chart(title: str, subtitle: str, headlines: list[Headline], metric: HeadlineMetric) -> Chart:
    trains, tests = list_distinct(h.train for h in headlines), list_distinct(h.test for h in headlines)
    if len(headlines) <= max(_MAX_BARS, len(trains), len(tests)):
        return _build_bar_chart(title, subtitle, {h.label: h for h in headlines}, metric)
    scores = {(h.train, h.test): h.score.value for h in headlines}
    values = [[scores.get((train, test)) for test in tests] for train in trains]
    return HeatMap(
        title, trains, tests, values, limits=(2 * metric.chance - 1, 1), subtitle=f"{metric.label}, {subtitle}"
    )


def _build_bar_chart(title: str, subtitle: str, headlines: dict[str, Headline], metric: HeadlineMetric) -> BarChart:
    bars = []
    for label, headline in headlines.items():
        controls = {
            "length alone": headline.length,
            "shuffled labels": headline.shuffled,
            "bag of words": headline.bag_of_words,
        }
        bars.append(Bar(label, headline.score, markers={name: control.value for name, control in controls.items()}))
    return BarChart(title, bars, metric.label, compute_bar_limits(bars), metric.chance, subtitle=subtitle)


def build_recall_figure(results: Sequence[Result]) -> Figure:
    charts = []
    for method in results[0].settings["methods"]:
        for subject, headlines in group_headlines(results, method).items():
            bars = [
                Bar(h.label, h.recall, markers={"false-positive rate on the test rows": h.false_positive_rate.value})
                for h in headlines
                if h.recall != Estimate()
            ]
            charts += [BarChart(subject, bars, "recall", subtitle=f"{method} probe")] if bars else []
    caption = (
        "The threshold is set on negatives that are in neither the training nor the test rows. The false-positive "
        "rate on another dataset can differ from the requested one."
    )
    return Figure("recall", "Recall at a fixed false-positive rate", charts, caption)


def build_layer_figure(results: Sequence[Result], store: Store) -> Figure:
    """Plot the metric by layer, with a curve per model if there are several, else per test dataset, else per method."""
    metric, methods = get_headline_metric(results[0]), results[0].settings["methods"]
    has_several_models = len({result.subject for result in results}) > 1
    has_transfer_arms = any(len(result.settings["arms"]) > 1 for result in results)
    series: dict[tuple[str, str], dict[str, tuple[Result, Rows]]] = {}
    for result in results:
        sweep_rows = result.select_rows(metric=metric.name).filter(IS_SWEEP_ROW).drop_nulls(["layer", "value"])
        for method in methods if sweep_rows["layer"].n_unique() > 1 else ():
            for headline in read_headlines(result, method):
                if has_several_models:
                    titles, label = (headline.label, f"{method} probe"), result.subject
                elif has_transfer_arms:
                    titles = result.subject, f"{method} probe trained on {headline.train}"
                    label = f"on {headline.test}"
                else:
                    titles, label = (result.subject, headline.label), f"{method} probe"
                if rows := sweep_rows.filter(arm=headline.arm, method=method).to_dicts():
                    series.setdefault(titles, {})[label] = (result, rows)
    charts = [_build_layer_chart(*titles, curves, metric, store) for titles, curves in series.items()]
    caption = (
        "A probe is fitted at each layer and scored on held-out rows. Layer 0 is the input to the first block. "
        "Bands are pointwise and exclude refitting."
    )
    return Figure("layers", f"{metric.label} by layer", charts, caption)


def _build_layer_chart(
    title: str, subtitle: str, series: dict[str, tuple[Result, Rows]], metric: HeadlineMetric, store: Store
) -> Chart:
    """Return a chart of `series`. It includes the baselines only if all curves belong to one result and arm."""
    (result, rows), *others = series.values()
    baselines = []
    if all(other is result and other_rows[0]["arm"] == rows[0]["arm"] for other, other_rows in others):
        baselines = [
            Curve(label, result.get_curve(analysis=analysis, arm=rows[0]["arm"]), GRAY, line_style, has_band=False)
            for label, analysis, line_style in (
                ("length alone", "length-baseline", DASH_DOT),
                ("bag of words", "bag-of-words", DASHED),
            )
        ]
    chart = CurveChart(title, baselines, metric.label, levels={"chance": metric.chance}, subtitle=subtitle)
    if metric != AUC:  # R² has no lower bound.
        chart = replace(chart, limits=compute_limits([1, *(row["low"] for _, rows in series.values() for row in rows)]))
    return overlay_models(chart, series, store)


def build_cosine_figure(results: Sequence[Result]) -> Figure:
    charts, caption = [], "The cosine between the directions that probes learn on two datasets."
    for result in results:
        for (method,), rows in result.select_rows(analysis="direction-cosine").group_by("method", maintain_order=True):
            series = {
                arm.replace("~", " ~ ") + (" †" if "shared groups" in arm_rows["flag"] else ""): arm_rows.to_dicts()
                for (arm,), arm_rows in rows.group_by("arm", maintain_order=True)
            }
            chart = CurveChart(
                result.subject, [], "cosine", (-1.04, 1.04), {"unrelated": 0}, subtitle=f"{method} probe"
            )
            charts += [add_series(chart, series)] if rows["layer"].n_unique() > 1 else []
    if any("shared groups" in result.rows["flag"] for result in results):
        caption += " † The two datasets share rows or groups, which inflates the cosine."
    return Figure("cosines", "Do the datasets share a direction?", charts, caption)
