"""The section on the logit lens."""

from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from ....store import Store
from ....store.views import CORRECT, INCORRECT
from ...formatting import Estimate, format_ranges
from ...reporting.charts import BLUE, DASHED, LABEL_COLORS, RED, SOLID, Curve, CurveChart, share_y_limits
from ...reporting.section import Answer, Figure, Finding, Section, Table
from ..answer_pairs.section_parts import (
    OCCURRENCE_NAMES,
    build_metric_table,
    format_metric,
    get_last_row,
    list_pair_exclusions,
)
from ..base import Result
from ..common.model_overlay import build_overlay_figure
from .metrics import ARM_SUFFIXES

_DESCRIPTION = (
    "Each layer's residual is read through the final norm and the unembedding, at the first token in which a pair's "
    "gold and wrong answers differ. The emitted token takes over at the layer from which it stays ahead of the other "
    "and in the top 10. Correct runs are the control. Bands are pointwise."
)
_METRIC_DESCRIPTIONS = {
    "takeover-layer": "takeover layer of the emitted token",
    "takeover-gap": "takeover layer, incorrect minus correct",
    "takeover-rate": "share in which the emitted token takes over",
    "overturned-rate": "share in which the other token ranks first, then is overtaken",
    "repeat-rate": "share whose final number appeared before",
    "logit-error": "largest difference from the stored logits",
}


def build_section(results: Sequence[Result], store: Store) -> Section:
    arms = [side + suffix for suffix in ARM_SUFFIXES.values() for side in (INCORRECT, CORRECT)]
    overlay_metrics = {
        "share taken over": lambda result: _compute_takeover_shares(result, store).filter(arm=INCORRECT).to_dicts(),
        "P(wrong token)": lambda result: result.get_curve(arm=INCORRECT, metric="wrong-probability"),
    }
    blocks = [
        _build_takeover_figure(results, store),
        build_overlay_figure(results, store, overlay_metrics, "Incorrect runs, at the final answer."),
        *(_build_token_figure(results, occurrence) for occurrence in OCCURRENCE_NAMES),
        build_metric_table(results, _METRIC_DESCRIPTIONS),
        _build_layer_table(results, arms),
    ]
    answers = [_build_answer(r, site) for r in results for site in OCCURRENCE_NAMES if site in r.rows["site"]]
    findings = [Finding("At which layer does the wrong answer take over?", answers, "takeover")]
    summary = _build_layer_table(results, [INCORRECT]).subsample_rows()
    return Section("lens", "Logit lens", _DESCRIPTION, blocks, findings, summary, list_pair_exclusions(results, store))


def _build_answer(result: Result, occurrence: str) -> Answer:
    rows, stored_layers = result.rows, result.datasets[0].capture.layers
    incorrect, correct = (label + ARM_SUFFIXES[occurrence] for label in (INCORRECT, CORRECT))
    takeover, gap, rate = (get_last_row(rows, incorrect, f"takeover-{name}") for name in ("layer", "gap", "rate"))
    verdict, evidence, details = f"the takeover layer is unknown: {takeover['flag']}", [], []
    if takeover["value"] is not None:
        verdict = f"the wrong token takes over at layer {format_metric(takeover, '.3g')} of {rows['layer'].max()}"
        if len(stored_layers) <= max(stored_layers):
            verdict += f", or earlier: only layers {format_ranges(stored_layers)} are stored"
        control = format_metric(get_last_row(rows, correct, "takeover-layer"), ".3g")
        if gap["value"] is not None:
            control += f", and the mean gap within pairs is {format_metric(gap, '+.1f')} layers"
        evidence.append(f"In correct runs the gold token takes over at {control}.")
    if rate["value"] is not None:
        overturned, control = (format_metric(get_last_row(rows, a, "overturned-rate")) for a in (incorrect, correct))
        evidence.append(f"The wrong token takes over in {format_metric(rate)} of {rate['n']:,} incorrect runs.")
        details.append(
            f"The gold token ranks first at a selected layer and is then overtaken in {overturned} of incorrect runs. "
            f"The same happens to the wrong token in {control} of correct runs."
        )
    if (repeat_rate := get_last_row(rows, incorrect, "repeat-rate"))["value"] is not None:
        details.append(f"In {format_metric(repeat_rate)} of incorrect runs, the final number repeats an earlier one.")
    return Answer(result.name, f"At {OCCURRENCE_NAMES[occurrence]}, {verdict}.", " ".join(evidence), " ".join(details))


def _compute_takeover_shares(result: Result, store: Store) -> pl.DataFrame:
    shares = store.details(result.number).group_by("arm", "layer").agg(value=pl.col("taken_over").mean())
    keys = result.select_rows(metric="lead-rate").drop_nulls("value").select("arm", "layer", low=None, high=None)
    return keys.join(shares, on=["arm", "layer"])


def _build_takeover_figure(results: Sequence[Result], store: Store) -> Figure:
    charts, line_styles = [], {"final answer": SOLID, "first appearance": DASHED}
    template = CurveChart("", [], "share of runs", levels={"half": 0.5}, line_styles=line_styles)
    for result in results:
        lead_rows = result.select_rows(metric="lead-rate").drop_nulls("value")
        takeover_rows = _compute_takeover_shares(result, store)
        for rows, subtitle in ((takeover_rows, "has taken over"), (lead_rows, "is ahead, at any rank")):
            curves = [
                Curve(None if suffix else f"{side} runs", rows.filter(arm=side + suffix).to_dicts(), color, style)
                for suffix, style in zip(ARM_SUFFIXES.values(), line_styles.values(), strict=True)
                for side, color in LABEL_COLORS.items()
            ]
            charts.append(replace(template, title=result.name, curves=curves, subtitle=subtitle))
    caption = (
        "The emitted token is the wrong one on incorrect runs, and the gold one on correct runs. Being ahead of the "
        "other is not yet a takeover: early layers mostly show which digit the unembedding favours. A number is often "
        "computed earlier in the text and only repeated at its end."
    )
    charts = [chart for chart in charts if chart.visible_curves]
    return Figure("takeover", "Where the emitted token takes over", charts, caption, has_two_columns=True)


def _build_token_figure(results: Sequence[Result], occurrence: str) -> Figure:
    line_styles, subtitle = {"incorrect runs": SOLID, "correct runs": DASHED}, f"at {OCCURRENCE_NAMES[occurrence]}"

    def build_chart(result: Result, metric: str, y_label: str) -> CurveChart:
        curves = []
        for side, style in ((INCORRECT, SOLID), (CORRECT, DASHED)):
            for token, color in (("gold", BLUE), ("wrong", RED)):
                rows = result.get_curve(arm=side + ARM_SUFFIXES[occurrence], metric=f"{token}-{metric}")
                curves.append(Curve(f"{token} token" if style == SOLID else None, rows, color, style, style == SOLID))
        return CurveChart(result.name, curves, y_label, line_styles=line_styles, subtitle=subtitle)

    ranks = share_y_limits(replace(build_chart(r, "rank", "median rank"), has_rank_axis=True) for r in results)
    probabilities = {result.name: build_chart(result, "probability", "probability") for result in results}
    charts = [chart for rank_chart in ranks for chart in (rank_chart, probabilities[rank_chart.title])]
    caption = "Each token's median rank in the vocabulary, and its mean probability. Only incorrect runs have bands."
    return Figure(occurrence, f"The gold and the wrong token {subtitle}", charts, caption, has_two_columns=True)


def _build_layer_table(results: Sequence[Result], arms: Sequence[str]) -> Table:
    rows: dict[tuple, dict] = {}
    for result in results:
        for arm in arms:
            for row in result.select_rows(arm=arm).drop_nulls(["layer", "value"]).sort("layer").iter_rows(named=True):
                key, metric = {"model": result.name, "runs": arm, "layer": row["layer"]}, row["metric"]
                cells = rows.setdefault(tuple(key.values()), key)
                if metric == "lead-rate":
                    cells["emitted token ahead"] = Estimate.from_row(row)
                elif metric.endswith(("-rank", "-probability")):
                    cells[metric.replace("-", " ")] = round(row["value"]) if metric.endswith("-rank") else row["value"]
    return Table("layers", "Median ranks and mean probabilities by layer", list(rows.values()))
