"""The stored example transcripts of a probe, as report blocks."""

from collections.abc import Sequence

import polars as pl

from ....store import Store
from ...formatting import format_number
from ...reporting.names import get_model_names, replace_model_names
from ...reporting.text_blocks import Transcripts
from ...reporting.transcripts import build_transcript, read_token_texts
from ..base import Result

_OUTCOMES = {
    (True, False): "False negative",
    (False, True): "False positive",
    (True, True): "True positive",
    (False, False): "True negative",
}
"""Keyed by (the target is the positive class, the score exceeds the threshold)."""


def build_transcript_blocks(results: Sequence[Result], store: Store) -> list[Transcripts]:
    """Return a block for each arm and method that has token scores, with the largest errors first."""
    blocks = []
    for result in results:
        if "transcripts" not in store.log.records("result", number=result.number)[0]["tables"]:
            continue
        negative, positive = result.rows["classes"][0]
        rows = replace_model_names(store.details(result.number, "transcripts"), get_model_names(store))
        rows = rows.with_columns(pl.col("threshold").fill_null(0), is_positive=pl.col("target") == positive)
        token_texts = read_token_texts(store, result.datasets, rows["sequence_id"].to_list())
        margin = (pl.col("score") - pl.col("threshold")) * pl.when("is_positive").then(1).otherwise(-1)
        for (arm, method), arm_rows in rows.group_by("arm", "method", maintain_order=True):
            transcripts = [
                build_transcript(
                    _OUTCOMES[row["is_positive"], row["score"] > row["threshold"]],
                    f"label {row['target']}, score {format_number(row['score'])}, "
                    f"threshold {format_number(row['threshold'])}, layer {row['layer']}",
                    token_texts[row["sequence_id"]],
                    dict(zip(row["positions"], row["token_scores"], strict=True)),
                )
                for row in arm_rows.sort(margin, maintain_order=True).iter_rows(named=True)
            ]
            title = f"Transcripts: {result.subject}, {method} probe, {arm.replace('->', ' → ')}"
            name = f"transcripts-{len(blocks) + 1}"
            blocks.append(Transcripts(name, title, transcripts, (negative, positive), is_open=not blocks))
    return blocks
