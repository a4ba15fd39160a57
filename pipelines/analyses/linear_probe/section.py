"""The section on a layer sweep."""

from collections.abc import Sequence

import polars as pl

from ....store import Store
from ...config.linear_probe import LinearProbeConfig
from ...formatting import Estimate, join_words, list_distinct
from ...reporting.section import Section, Table
from ..base import Result, list_exclusions
from .figures import build_cosine_figure, build_headline_figure, build_layer_figure, build_recall_figure
from .findings import build_findings
from .headlines import IS_SWEEP_ROW, get_headline_metric, read_headlines
from .transcript_view import build_transcript_blocks

_SITE_NAMES = {
    "residual": "the residual stream",
    "attention_output": "the attention output",
    "mlp_output": "the MLP output",
}
_METRIC_HEADERS = {"auc": "AUC", "macro-f1": "macro-F1", "r2": "R²", "spearman": "Spearman", "mae": "MAE"}
_MAX_LISTED_CLASSES = 8


def build_section(results: Sequence[Result[LinearProbeConfig]], store: Store) -> Section:
    config, target = results[0].config, results[0].rows["target"][0]
    source = "the next-token probabilities" if config.features == "top-k" else _SITE_NAMES[config.site]
    if config.where:
        source += f" where {config.where}"
    arm_table = _build_arm_table(results)
    is_single_fit = pl.col("metric").str.starts_with("single-fit")
    layer_table = _build_layer_table(results, "layers", "Metrics by layer", IS_SWEEP_ROW & ~is_single_fit)
    blocks = [
        build_headline_figure(results),
        build_recall_figure(results),
        build_layer_figure(results, store),
        build_cosine_figure(results),
        arm_table,
        layer_table,
        _build_layer_table(results, "cosines", "Cosines between directions", pl.col("analysis") == "direction-cosine"),
        *build_transcript_blocks(results, store),
    ]
    summary = arm_table.select_columns(
        "model", "method", "trained on", "tested on", "layer", "sequences", "tokens",
        get_headline_metric(results[0]).label, "minus bag of words", without_intervals=["bag of words", "recall"],
    )  # fmt: skip
    return Section(
        "probes",
        f"Probes for “{target}” on {source}",
        _describe_method(results),
        blocks,
        build_findings(results, f"Can “{target}” be read from {source}?"),
        # With one arm, the findings already state its metrics, so the terminal shows the table by layer instead.
        summary=layer_table.subsample_rows() if len(arm_table.rows) == 1 else summary,
        warnings=list_exclusions(results),
    )


def _describe_method(results: Sequence[Result[LinearProbeConfig]]) -> str:
    config, methods = results[0].config, results[0].settings["methods"]
    rows = pl.concat([result.rows for result in results], how="diagonal_relaxed")
    sentences = [f"Method: {join_words(methods)}{'; the findings quote the first' if len(methods) > 1 else ''}."]
    if classes := list_distinct(rows["classes"].explode()):
        sentences.append(f"Classes: {join_words(classes) if len(classes) <= _MAX_LISTED_CLASSES else len(classes)}.")
    sentences.append(f"Examples: {'; '.join(list_distinct(rows['population']))}.")
    sentences.append(f"Grouped by {join_words(list_distinct(rows['grouped_by']))}.")
    return " ".join([*sentences, f"{config.folds} folds, seed {config.seed}."])


def _build_arm_table(results: Sequence[Result]) -> Table:
    label = get_headline_metric(results[0]).label
    rows = [
        {"model": result.subject, "method": method, "trained on": h.train, "tested on": h.test, "layer": h.layer}
        | {h.unit: h.score.n, label: h.score, f"single-fit {label}": h.single_fit}
        | {"bag of words": h.bag_of_words, "minus bag of words": h.difference}
        | {"shuffled labels": h.shuffled, "length alone": h.length}
        | {"recall": h.recall, "positives": h.recall.n}
        | {"false-positive rate": h.false_positive_rate, "negatives": h.false_positive_rate.n}
        for result in results
        for method in result.settings["methods"]
        for h in read_headlines(result, method)
    ]
    note = "The layer is the one that most folds chose. Counts are of the test rows."
    if any(row[f"single-fit {label}"] != Estimate() for row in rows):
        note += " A transfer arm's interval includes refitting. The single-fit one holds for the fitted probe alone."
    return Table("arms", "Every arm beside its controls", rows, note)


def _build_layer_table(results: Sequence[Result], name: str, title: str, condition: pl.Expr) -> Table:
    rows: dict[tuple, dict] = {}
    for result in results:
        matches = result.rows.filter(condition).drop_nulls("value")
        for row in matches.sort("method", "arm", "layer", maintain_order=True).to_dicts():
            key = {"model": result.subject} | {column: row[column] for column in ("method", "arm", "layer")}
            header = _METRIC_HEADERS.get(row["metric"], row["metric"])
            rows.setdefault(tuple(key.values()), key)[header] = Estimate.from_row(row)
            if row["flag"] == "shared groups":
                key["note"] = "inflated by shared rows or groups"
    return Table(name, title, list(rows.values()))
