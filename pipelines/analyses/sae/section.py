"""The section on sparse autoencoders."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from ....store import Store
from ...formatting import Estimate, list_distinct
from ...reporting.charts import BLUE, GRAY, RED, Bar, BarChart, compute_bar_limits, compute_limits
from ...reporting.section import Answer, Figure, Finding, Section, Table, TokenContext
from ..base import Result, list_exclusions
from .findings import describe_result

_MAX_BARS, _CONTEXTS_PER_FEATURE = 10, 3


def build_section(results: Sequence[Result], store: Store) -> Section:
    answers, populations, saved_paths = [], [], []
    for result in results:
        verdict, *evidence = describe_result(result.rows)
        answers.append(Answer(result.name, verdict, " ".join(evidence)))
        row = result.rows.row(0, named=True)
        outliers = f", without {row['massive_rows']:,} rows of massive norm" if row["massive_rows"] else ""
        populations.append(f"{row['population']}{outliers}, split by {row['grouped_by']}")
        saved_paths.append(row["saved"] if Path(row["saved"]).is_absolute() else f"{store.path}/{row['saved']}")
    differences, contexts = _build_difference_figure(results), _build_context_table(results, store)
    return Section(
        "sae",
        "Sparse autoencoders",
        "A top-k autoencoder is trained on one layer, and scored on held-out groups. "
        f"Rows: {'; '.join(list_distinct(populations))}.",
        [_build_reconstruction_figure(results), differences, _build_candidate_table(results), contexts],
        [Finding("What does a sparse autoencoder find?", answers, "differences" if differences.charts else "quality")],
        summary=contexts,
        warnings=list_exclusions(results),
        terminal_notes=[f"Saved for SAELens in {path}" for path in saved_paths],
    )


def _build_reconstruction_figure(results: Sequence[Result]) -> Figure:
    charts = []
    for result in results:
        (layer, k, feature_count), bars = result.rows.select("layer", "k", "n_features").row(0), []
        for arm, label, color in (
            ("autoencoder", f"{k} of {feature_count:,} features", BLUE),
            ("pca", f"{k} principal components", GRAY),
        ):
            markers = {"on the training rows": result.get_estimate("sae", arm, "training-variance-explained").value}
            bars.append(Bar(label, result.get_estimate("sae", arm, "variance-explained"), color, markers=markers))
        x_label = "variance explained on held-out rows"
        charts.append(BarChart(result.name, bars, x_label, compute_bar_limits(bars), subtitle=f"layer {layer}"))
    caption = "The baseline is PCA with as many components as the autoencoder has active features per token."
    return Figure("quality", "Reconstruction", charts, caption)


def _build_difference_figure(results: Sequence[Result]) -> Figure:
    charts = []
    for result in results:
        bars = [
            Bar(f"{row['arm']}, confirmed", Estimate.from_row(row), BLUE if row["value"] > 0 else RED)
            if row["confirmed"]
            else Bar(row["arm"], Estimate.from_row(row), GRAY)
            for row in result.get_curve(metric="feature-difference")[:_MAX_BARS]
        ]
        if bars:
            limits = compute_limits((bound for bar in bars for bound in bar.estimate[:3]), min_span=0.01)
            charts.append(BarChart(result.name, bars, "mean activation, correct minus incorrect", limits))
    caption = (
        "The features that best separated the sides on some pairs, tested on the others at equal length. Intervals "
        "are per feature; a feature is confirmed only if it passes a test corrected for all candidates."
    )
    return Figure("differences", "Features that differ between the sides", charts, caption)


def _build_candidate_table(results: Sequence[Result]) -> Table:
    rows = [
        {"model": result.name, "feature": str(row["feature"]), "difference": Estimate.from_row(row), "pairs": row["n"]}
        | {"corrected p": row["p_value"], "confirmed": "yes" if row["confirmed"] else "no"}
        for result in results
        for row in result.get_curve(metric="feature-difference")
    ]
    length_differences = [
        f"{Estimate.from_row(row):+.1f} in {result.name}"
        for result in results
        for row in result.get_curve(metric="length-difference")
    ]
    note = f"Differences are correct minus incorrect. Lengths in tokens differ by {'; '.join(length_differences)}."
    return Table("candidates", "Every candidate", rows, note)


def _build_context_table(results: Sequence[Result], store: Store) -> Table:
    """Return each feature's top activations, confirmed features first, since the terminal shows only the first rows."""
    rows = []
    for result in results:
        confirmed = [row["feature"] for row in result.get_curve(metric="feature-difference", confirmed=True)]
        contexts = store.details(result.number, "contexts")
        contexts = contexts.filter(pl.struct("feature", "before", "token").is_first_distinct())
        contexts = contexts.group_by("feature", maintain_order=True).head(_CONTEXTS_PER_FEATURE)
        rows += [
            {"model": result.name, "feature": str(row["feature"]), "side": row["label"]}
            | {"context": TokenContext(row["before"], row["token"], row["after"]), "activation": row["activation"]}
            for row in contexts.sort(~pl.col("feature").is_in(confirmed), maintain_order=True).iter_rows(named=True)
        ]
    return Table("contexts", "The strongest tokens of each feature", rows)
