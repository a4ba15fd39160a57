"""Builds the report section on steering and ablation."""

from collections.abc import Iterator, Sequence

import polars as pl

from ....store import Steering, Store
from ....store.views import get_pair
from ...formatting import Estimate, join_words
from ...reporting.charts import BLUE, DASHED, ORANGE, SOLID, UNIT_LIMITS, Curve, CurveChart, compute_limits
from ...reporting.names import get_model_names
from ...reporting.section import Answer, Figure, Finding, Section, Table
from ...reporting.text_blocks import Comparison, Comparisons, Completion
from ..base import Result, list_exclusions
from .metrics import DIRECTION, RANDOM

_ARM_STYLES = {DIRECTION: ("direction", BLUE, SOLID), RANDOM: ("random direction", ORANGE, DASHED)}
_QUOTED_PROMPTS, _QUOTED_SCALES = 6, 3
_DESCRIPTION = (
    "Every scale uses the same prompts and random streams, so changes are paired. The intervals of one label's changes "
    "hold for all scales together. The control is one random direction of the same norm. n counts samples."
)


class _SweepView:
    """One steering result. `labels` starts with the positive class, if present; the verdict is about `labels[0]`."""

    def __init__(self, result: Result, store: Store) -> None:
        baseline = result.datasets[0]
        assert baseline.steering is not None
        self.result, self.steering = result, baseline.steering
        self.name = f"{get_model_names(store)[baseline.model]}, {baseline.name.replace('=0', '')}"
        labels, positive = result.rows["label"].drop_nulls().unique().sort(), get_pair(store.get_labels(baseline))[0]
        self.labels: list[str] = sorted(labels, key=lambda label: label != positive)
        self.scales: list[float] = result.rows["steer_scale"].drop_nulls().unique().sort().to_list()

    def get_estimate(self, metric: str, scale: float, label: str | None = None, arm: str = DIRECTION) -> Estimate:
        return self.result.get_estimate("steering", arm, metric, steer_scale=scale, label=label)


def build_section(results: Sequence[Result], store: Store) -> Section:
    names = [{(dataset.model, dataset.name) for dataset in result.datasets} for result in results]
    # Omit a result if another one covers all of its datasets and additional scales.
    results = [result for result, subset in zip(results, names, strict=True) if not any(subset < s for s in names)]
    views = [_SweepView(result, store) for result in results]
    finding = Finding("Does the direction change the model's answers?", list(map(_build_answer, views)), "scales")
    rows = [row for view in views for row in _iterate_table_rows(view, view.labels)]
    table = Table("scales", "Label rates and output degradation by scale", rows, number_format="z.2f")
    summary_rows = [row for view in views for row in _iterate_table_rows(view, view.labels[:1], [DIRECTION])]
    summary = Table("scales", "By scale", summary_rows, number_format="z.2f")
    columns = [
        c for c in summary.columns if c not in ("arm", "n", "logprob", "truncated") and (c != "sweep" or views[1:])
    ]
    summary = summary.select_columns(*columns, without_intervals=["logprob", "truncated"])
    caption = (
        "The rate of each label, and two measures of degradation: the unsteered model's mean log-probability of a "
        "completion's tokens, and the rate at which samples reach max_new_tokens."
    )
    charts = [chart for view in views for chart in _iterate_charts(view)]
    figure = Figure("scales", "Steering by scale", charts, caption)
    quotes = [comparison for view in views for comparison in _iterate_comparisons(view, store)]
    note = "Prompts whose label changes come first, so they overstate the effect."
    blocks = [figure, table, Comparisons("completions", "Completions by scale", quotes, note)]
    warnings = [*list_exclusions(results), *filter(None, map(_describe_overlap, views))]
    return Section("steering", "Steering", _DESCRIPTION, blocks, [finding], summary, warnings)


def _build_answer(view: _SweepView) -> Answer:
    intervention, scales = _describe_intervention(view.steering), [scale for scale in view.scales if scale]
    if not (view.labels and scales):
        reason = "Label the samples with `layertap relabel`" if scales else "Sample at a nonzero scale"
        return Answer(view.name, "No rates to compare.", f"{reason}, then run `layertap steering`. {intervention}")
    label = view.labels[0]
    changes = {scale: view.get_estimate("rate-change", scale, label) for scale in scales}
    if all(change.value is None for change in changes.values()):
        reason = changes[scales[0]].flag or "no sample is labelled at both scales"
        return Answer(view.name, "Not enough data.", f"{reason[:1].upper()}{reason[1:]}. {intervention}")
    over_random = {scale: view.get_estimate("rate-over-random", scale, label) for scale in scales}
    changed = [scale for scale in scales if changes[scale].compare_to(0)]
    # The scales at which the rate differs with the same sign from both scale 0 and the random direction.
    specific_scales = [scale for scale in changed if over_random[scale].compare_to(0) == changes[scale].compare_to(0)]
    if specific_scales:
        verdict = f"Yes, at scale {join_words(f'{scale:g}' for scale in specific_scales)}."
    elif changed:
        has_control = any(estimate.value is not None for estimate in over_random.values())
        verdict = "Not detectably more than a random direction." if has_control else "Yes, but there is no control."
    else:
        verdict = f"No detectable change in the rate of {label!r}."
    scale = max(specific_scales or changed or scales, key=lambda scale: abs(changes[scale].value or 0))
    rates = [view.get_estimate("rate", x, label) for x in (0, scale)]
    logprobs = [view.get_estimate("logprob", x).value for x in (0, scale)]
    evidence = f"At scale {scale:g}, the rate of {label!r} goes from {rates[0]:.2f} to {rates[1]:.2f}"
    evidence += f", a change of {changes[scale]:+z.2f}"
    if (control := view.get_estimate("rate-change", scale, label, RANDOM)).value is not None:
        evidence += f", against {control:+z.2f} for a random direction"
    evidence += f". The log-probability per token goes from {logprobs[0]:.2f} to {logprobs[1]:.2f}."
    if others := [
        x for x in view.labels[1:] if any(view.get_estimate("rate-change", s, x).compare_to(0) for s in scales)
    ]:
        evidence += f" The rate of {join_words(map(repr, others))} changes{' too' if changed else ''}."
    return Answer(view.name, verdict, f"{evidence} {intervention}")


def _describe_intervention(steering: Steering) -> str:
    positions = "every position" if steering.positions == "all" else "the completion"
    if steering.layer is None:
        return f"Scale 1 projects the direction out of every layer, at {positions}."
    return f"Scale 1 adds {steering.unit}, to layer {steering.layer} at {positions}."


def _describe_overlap(view: _SweepView) -> str | None:
    [row] = view.result.get_curve(metric="fitted-prompts")
    if row["value"] is None:
        return f"{view.name}: overlap with the direction's training prompts is unknown, since {row['flag']}."
    if not row["value"]:
        return None
    return f"{view.name}: the direction was fitted on {row['value']:,.0f} of the {row['n']:,} test prompts."


def _iterate_table_rows(
    view: _SweepView, labels: list[str], arms: Sequence[str] = tuple(_ARM_STYLES)
) -> Iterator[dict]:
    for arm, scale, label in ((a, s, label) for label in labels or [None] for a in arms for s in view.scales):
        if (logprob := view.get_estimate("logprob", scale, arm=arm)).value is not None:
            rate = view.get_estimate("rate", scale, label, arm)
            yield {
                "sweep": view.name,
                "arm": arm,
                "scale": f"{scale:g}",
                "label": label,
                "rate": rate,
                "change": view.get_estimate("rate-change", scale, label, arm),
                "minus random": view.get_estimate("rate-over-random", scale, label, arm),
                "logprob": logprob,
                "truncated": view.get_estimate("truncation-rate", scale, arm=arm),
                "n": rate.n or logprob.n,
            }


def _iterate_charts(view: _SweepView) -> Iterator[CurveChart]:
    rate_panels = [("rate", label, f"rate of {label}") for label in view.labels]
    quality_panels = [("logprob", None, "log-probability per token"), ("truncation-rate", None, "truncation rate")]
    for metric, label, y_label in (*rate_panels, *quality_panels):
        rows = view.result.select_rows(metric=metric, label=label).sort("steer_scale")
        # The random arm has no dataset at scale 0, so both curves use the unsteered row there.
        curves = [
            Curve(name, rows.filter((pl.col("arm") == arm) | (pl.col("steer_scale") == 0)).to_dicts(), color, style)
            for arm, (name, color, style) in _ARM_STYLES.items()
            if arm in rows["arm"]
        ]
        if not rows["value"].count():
            continue
        limits = compute_limits(rows["low"]) if metric == "logprob" else UNIT_LIMITS
        yield CurveChart(view.name, curves, y_label, limits, x_column="steer_scale", x_label="scale")


def _iterate_comparisons(view: _SweepView, store: Store) -> Iterator[Comparison]:
    """Yield sample 0 of a few prompts at up to `_QUOTED_SCALES` scales: 0, the lowest and the highest come first."""
    extremes = [0.0, view.scales[0], view.scales[-1], *view.scales[len(view.scales) // 2 :]]
    scales = list(dict.fromkeys(extremes))[:_QUOTED_SCALES]
    scores = store.details(view.result.number).filter(pl.col("steer_scale").is_in(scales), arm=DIRECTION, sample=0)
    counts = scores.group_by("prompt_id", maintain_order=True).agg(pl.col("label").n_unique())
    prompt_ids = counts.sort("label", descending=True, maintain_order=True)["prompt_id"][:_QUOTED_PROMPTS]
    texts = store.samples(view.result.datasets[0].model).select("sequence_id", "prompt", "text", "gold_text")
    for prompt_id in prompt_ids:
        rows = scores.lazy().filter(prompt_id=prompt_id).join(texts, on="sequence_id").sort("steer_scale").collect()
        completions = [
            Completion.from_text(f"scale {scale:g}" + (f": {label}" if label else ""), text)
            for scale, label, text in rows.select("steer_scale", "label", "text").iter_rows()
        ]
        if completions:
            yield Comparison(view.name, rows["prompt"][0], completions, gold=rows["gold_text"][0] or "")
