"""The section on causal patching."""

from collections.abc import Sequence

from ....store import Store
from ...config.patching import PatchingConfig
from ...formatting import Estimate
from ...reporting.charts import BLUE, DASH_DOT, DASHED, GRAY, GREEN, RED, SOLID, Curve, CurveChart, share_y_limits
from ...reporting.section import Answer, Figure, Finding, Section, Table
from ..answer_pairs.section_parts import OCCURRENCE_NAMES, build_metric_table, list_pair_exclusions
from ..base import Result
from ..common.model_overlay import build_overlay_figure
from .findings import describe_result

_ARM_STYLES = {
    "correct": ("correct into incorrect", BLUE, SOLID),
    "reverse": ("incorrect into correct", RED, SOLID),
    "other-prompt": ("other prompt", GREEN, DASHED),
    "random": ("random vector", GRAY, DASH_DOT),
    "own": ("self-patch", GRAY, SOLID),
}
_METRIC_DESCRIPTIONS = {
    "onset-layer": "layer from which half stay flipped",
    "rounding": "largest change in logit difference, from rounding",
    "right-rate": "share in which greedy decoding is correct",
    "same-rate": "share that decode the sampled answer",
    "logit-gap": "logit difference, correct minus incorrect",
}
_LAYER_COLUMNS = {
    "flips": ("correct", "flip-rate"),
    "recovered": ("correct", "recovered"),
    "self: changed": ("own", "changed-rate"),
    "other prompt: flips": ("other-prompt", "flip-rate"),
    "random: flips": ("random", "flip-rate"),
    "reverse: flips": ("reverse", "flip-rate"),
}


def build_section(results: Sequence[Result[PatchingConfig]], store: Store) -> Section:
    config = results[0].config
    site = config.activation_site.replace("_", " ")
    description = (
        f"Just before {OCCURRENCE_NAMES[config.occurrence]}, one layer's {site} is replaced and the answer is "
        "decoded again. The controls are patched into the incorrect run. Bands are pointwise."
    )
    answers = []
    for result in results:
        verdict, *evidence = describe_result(result.rows)
        answers.append(Answer(result.name, verdict, " ".join(evidence)))
    findings = [Finding(f"Does the correct run's {site} fix a wrong answer?", answers, "layers")]
    table = _build_layer_table(results)
    metrics = {"share flipped": lambda result: result.get_curve(arm="correct", metric="flip-rate")}
    overlay = build_overlay_figure(results, store, metrics, "Correct activations patched into the incorrect run.")
    blocks = [_build_layer_figure(results), overlay, build_metric_table(results, _METRIC_DESCRIPTIONS), table]
    summary = table.select_columns(*table.columns[:4], without_intervals=table.columns[4:]).subsample_rows()
    warnings = list_pair_exclusions(results, store)
    return Section("patch", "Causal patching", description, blocks, findings, summary, warnings)


def _build_layer_figure(results: Sequence[Result]) -> Figure:
    def build_chart(result: Result, metric: str, y_label: str) -> CurveChart:
        curves = [
            Curve(label, result.get_curve(arm=arm, metric=metric), color, line_style)
            for arm, (label, color, line_style) in _ARM_STYLES.items()
        ]
        trivial_rows = result.get_curve(trivial=True, metric=metric)
        shaded_layers = {"trivial": trivial_rows[0]["layer"]} if trivial_rows else {}
        return CurveChart(result.name, curves, y_label, shaded_layers=shaded_layers)

    charts = []
    for result in results:
        charts.append(build_chart(result, "flip-rate", "share flipped"))
        charts += share_y_limits([build_chart(result, "recovered", "recovered")])
    caption = (
        "The share of answers that flip, among those that unpatched greedy decoding does not flip. The second chart "
        "shows the share of the runs' gap in logit difference that the patch recovers. Patching the last residual is "
        "trivial, since it alone determines the next token."
    )
    return Figure("layers", "Patching by layer", [c for c in charts if c.visible_curves], caption, has_two_columns=True)


def _build_layer_table(results: Sequence[Result]) -> Table:
    rows: dict[tuple[str, str], dict] = {}
    for result in results:
        for header, (arm, metric) in _LAYER_COLUMNS.items():
            for row in result.select_rows(arm=arm, metric=metric).drop_nulls("value").iter_rows(named=True):
                layer = f"{row['layer']} (trivial)" if row["trivial"] else str(row["layer"])
                cells = rows.setdefault((result.name, layer), {"model": result.name, "layer": layer})
                cells[header] = Estimate.from_row(row)
    return Table("layers", "Patching by layer", list(rows.values()), number_format="z.2f")
