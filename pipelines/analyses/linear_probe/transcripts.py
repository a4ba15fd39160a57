"""Computes the token scores of each arm's worst and best classified test sequences, for the report's transcripts."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from .... import probes
from ..common.examples import Examples
from .calibration import Calibration
from .sweep import MethodArm, Sweep

_WORST_PER_CLASS, _BEST_PER_CLASS = 6, 2


def build_transcript_table(
    sweep: Sweep, calibrations: Mapping[MethodArm, list[Calibration] | str]
) -> pl.DataFrame | None:
    """Return a row for each selected sequence of each method and arm. None if no probe has token scores.

    Each sequence is scored by a probe that was not trained on it.
    """
    tables = []
    for method, name in next(iter(sweep.layers.values())):
        if not _has_token_scores(sweep, method, name.test):
            continue
        if not isinstance(parts := calibrations.get((method, name)), list):
            layer = sweep.select_headline(method, name).layer
            arm_scores, scores, _ = sweep.layers[layer][method, name]
            no_threshold = np.full(len(scores.rows), np.nan)
            parts = [Calibration(layer, scores, probes.Threshold(*[no_threshold] * 3), arm_scores.probes)]
        rows = _select_extreme_rows(parts)
        for (part_index,), part_rows in rows.group_by("part", maintain_order=True):
            table = _score_tokens(sweep.examples, parts[part_index], part_rows.sort("row"))
            tables.append(table.select(pl.lit(str(name)).alias("arm"), pl.lit(method).alias("method"), pl.all()))
    return pl.concat(tables) if tables else None


def _has_token_scores(sweep: Sweep, method: str, test_name: str) -> bool:
    """Return whether a sequence's score aggregates token scores. That includes a linear probe on the token mean."""
    config, examples = sweep.context.config, sweep.examples
    if len(examples.classes or ()) != 2 or method not in config.methods or config.features == "top-k":
        return False
    is_linear_on_mean = method != "mlp" and examples.metadata[test_name]["pool"] in ("mean", "sequence")
    return is_linear_on_mean or config.aggregate is not None


def _select_extreme_rows(parts: list[Calibration]) -> pl.DataFrame:
    frames = [
        pl.DataFrame(
            {"part": index, "row": scores.rows, "fold": scores.folds, "label": scores.labels}
            | {"score": scores.values, "threshold": pl.Series(threshold.value, nan_to_null=True)}
        )
        for index, (_, scores, threshold, _) in enumerate(parts)
    ]
    margin = (pl.col("score") - pl.col("threshold").fill_null(0)) * (2 * pl.col("label") - 1)
    rank = margin.rank("ordinal").over("label")
    return pl.concat(frames).filter((rank <= _WORST_PER_CLASS) | (rank + _BEST_PER_CLASS > pl.len().over("label")))


def _score_tokens(examples: Examples, part: Calibration, rows: pl.DataFrame) -> pl.DataFrame:
    assert part.layer is not None
    sequences, token_scores = examples.features.read_sequences(part.layer, rows["row"].to_numpy()), []
    for index, fold in enumerate(rows["fold"]):
        probe, tokens = part.fold_probes[fold], sequences[index : index + 1]
        if isinstance(probe, probes.AttentionProbe):
            attention = probe.compute_attention(tokens)
            token_scores.append(probe.score_tokens(tokens) * attention / attention.max())
        elif isinstance(probe, probes.AggregatingProbe):
            token_scores.append(probe.score_tokens(tokens))
        else:
            token_scores.append(probe.decision_function(tokens.read_tokens()))
    table = examples.table[rows["row"]].select("dataset", "sequence_id", "target")
    runs = examples.runs.join(table, on="sequence_id", how="semi", maintain_order="left")
    positions = runs.group_by("sequence_id").agg(positions=pl.int_ranges("first", "stop").explode())
    return table.join(positions, on="sequence_id", maintain_order="left").with_columns(
        *rows.select("score", "threshold"),
        layer=pl.lit(part.layer, pl.Int64),
        token_scores=pl.Series([scores.tolist() for scores in token_scores], dtype=pl.List(pl.Float32)),
    )
