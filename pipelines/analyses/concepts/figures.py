"""The figures of the concept probes."""

from functools import partial

from ....store.views import CORRECT, INCORRECT
from ...formatting import Estimate
from ...reporting.charts import (
    BLACK,
    BLUE,
    DASH_DOT,
    DASHED,
    GRAY,
    GREEN,
    LABEL_COLORS,
    ORANGE,
    PURPLE,
    SKY_BLUE,
    SOLID,
    Bar,
    BarChart,
    Curve,
    CurveChart,
    compute_bar_limits,
    share_y_limits,
)
from ...reporting.section import Figure
from .curves import HYPOTHESES
from .results import ConceptResult, find_nearest_layer, find_peak

type NamedResults = dict[str, ConceptResult]

SCALING_LINE_STYLES = {"raw": SOLID, "standardized": DASHED}
_CONTRAST_COLORS = {"rename": BLUE, "role-swap": ORANGE, "domain-swap": SKY_BLUE, "unrelated": PURPLE}
_GAP_LABELS = {"silhouette": "silhouette gap", "cosine": "rename cosine gap", "macro-f1": "macro-F1 gap"}


def build_figures(results: NamedResults, margin: float) -> list[Figure]:
    return [
        _build_gap_figure(results, margin),
        _build_relation_figure(results),
        _build_invariance_figure(results),
        _build_cluster_figure(results),
        _build_correctness_figure(results),
        _build_name_figure(results),
    ]


def _build_gap_figure(results: NamedResults, margin: float) -> Figure:
    charts, levels = [], {f"margin, {margin:g}": margin}
    for name, result in results.items():
        for hypothesis, key in HYPOTHESES.items():
            row = result.get_hypothesis(hypothesis)
            curves = [Curve("raw", result.get_curve(key.analysis, key.arm, "gap", "raw", key.metric), BLACK)]
            if row["scaling"]:
                rows = result.get_curve(key.analysis, key.arm, "gap", "standardized", key.metric)
                curves.append(Curve("standardized", rows, GREEN, DASHED))
            title = f"{hypothesis.replace('-', ' ').capitalize()}: {row['verdict'] or 'no verdict'}"
            charts.append(CurveChart(title, curves, _GAP_LABELS[key.metric], levels=levels, subtitle=name))
    caption = (
        "Correct minus incorrect, with a paired band. A band above the margin shows that the representation is worse "
        "where the answer is wrong. Titles show the verdict on raw residuals."
    )
    return Figure("gaps", "The gap between correct and incorrect runs", share_y_limits(charts), caption)


def _build_relation_figure(results: NamedResults) -> Figure:
    charts = []
    for name, result in results.items():
        get_curve = partial(result.get_curve, "relation-probe")
        curves = [Curve(side, get_curve("relations", side), color) for side, color in LABEL_COLORS.items()]
        curves.append(Curve("token alone", get_curve("token-identity"), GRAY, DASH_DOT))
        curves.append(Curve("control task", get_curve("control-task"), GRAY, DASHED, has_band=False))
        charts.append(CurveChart(name, curves, "macro-F1"))
    caption = (
        "A linear probe predicts the relation that an operator belongs to, on held-out prompts. The baselines use "
        "the correct side. One predicts from the token alone. The control task assigns each token a fixed random "
        "class, so it shows how much the probe can learn from token identity."
    )
    return Figure("relations", "P3: relations", [chart for chart in charts if chart.visible_curves], caption)


def _build_invariance_figure(results: NamedResults) -> Figure:
    charts, line_styles = [], {CORRECT: SOLID, INCORRECT: DASHED}
    for name, result in results.items():
        for scaling in SCALING_LINE_STYLES:
            curves = [
                Curve(arm if style == SOLID else None, result.get_curve("invariance", arm, side, scaling), color, style)
                for arm, color in _CONTRAST_COLORS.items()
                for side, style in line_styles.items()
            ]
            charts.append(CurveChart(name, curves, "cosine", line_styles=line_styles, subtitle=scaling))
    caption = (
        "The cosine between a variable's mean residuals in two prompts that differ in one way. Rename keeps the role "
        "and changes the name, role-swap keeps the name and changes the role, and domain-swap keeps both. Unrelated "
        "variables share neither. A few large dimensions can dominate raw residuals, which standardizing corrects."
    )
    return Figure("invariance", "P2: role against name", share_y_limits(charts), caption, has_two_columns=True)


def _build_cluster_figure(results: NamedResults) -> Figure:
    charts, line_styles = [], SCALING_LINE_STYLES
    for name, result in results.items():
        for grouping, arm in (("role", "roles"), ("category", "categories")):
            get_curve = partial(result.get_curve, f"{grouping}-clusters")
            curves = [
                Curve(side if style == SOLID else None, get_curve(arm, side, scaling), color, style)
                for side, color in LABEL_COLORS.items()
                for scaling, style in SCALING_LINE_STYLES.items()
            ]
            for control, color in (("k-means", SKY_BLUE), ("shuffled", GRAY)):
                curves.append(Curve(control, get_curve(control, metric="silhouette"), color, DASH_DOT, has_band=False))
            charts.append(CurveChart(name, curves, "silhouette", line_styles=line_styles, subtitle=f"by {grouping}"))
    caption = (
        "How well tokens cluster by their variable's role (P1), and by their category: variable, operator, number or "
        "other (P1b). A silhouette of 1 is perfect separation, and 0 is none. The baselines use the correct side's "
        "raw residuals: the clusters that k-means finds, and shuffled labels."
    )
    return Figure("clusters", "P1: clusters", share_y_limits(charts), caption, has_two_columns=True)


def _build_correctness_figure(results: NamedResults) -> Figure:
    styles = {"residuals": (BLACK, SOLID), "length": (ORANGE, DASHED), "log-probability": (SKY_BLUE, DASH_DOT)}
    charts = []
    for name, result in results.items():
        curves = [Curve(arm, result.get_curve("correctness-probe", arm), *style) for arm, style in styles.items()]
        charts.append(CurveChart(name, curves, "AUC within a pair", levels={"chance": 0.5}))
    caption = (
        "How often a probe on the mean residual after divergence identifies the correct side of a held-out pair, "
        "compared with probes on the completion's length and on its mean log-probability."
    )
    return Figure("correctness", "Can a probe distinguish the sides?", charts, caption)


def _build_name_figure(results: NamedResults) -> Figure:
    charts = []
    for name, result in results.items():
        rows = result.get_accuracies()
        if not any(row["value"] is not None for row in rows):
            continue
        bars = [Bar(row["arm"], Estimate.from_row(row)) for row in rows]
        charts.append(BarChart(name, bars, "accuracy", subtitle="behaviour"))
        if rename_curve := result.get_curve("invariance", "rename"):
            layer, bars = find_peak(rename_curve)["layer"], []
            for row in rows:
                curve = result.get_curve("name-bias", row["arm"], metric="rename-cosine")
                cosine = Estimate.from_row(find_nearest_layer(curve, layer) if curve else {})
                bars.append(Bar(row["arm"], cosine, GREEN))
            subtitle = f"representation at layer {layer}"
            charts.append(BarChart(name, bars, "rename cosine", compute_bar_limits(bars), subtitle=subtitle))
    caption = (
        "Accuracy by the prompt's variable names, from the samples that are drawn for every prompt. The second "
        "chart shows the cosine between that variant and all others, at the layer where the rename cosine peaks."
    )
    return Figure("names", "Name bias", charts, caption, has_two_columns=True)
