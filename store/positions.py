"""Resolves a dataset's `positions` setting to ranges of tokens, and finds those that are not stored yet."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from .ranges import PositionRanges, expand_ranges, find_runs
from .records import Dataset, SiteLayer
from .sequence_view import SequenceView
from .token_batch import TokenBatch, get_source_columns


def get_position_columns(dataset: Dataset) -> list[str]:
    """Return the sequence columns that `find_requested_ranges` may read."""
    if dataset.capture.has_span_ranges:
        return ["n_tokens", "span_ranges"]
    return ["n_tokens"] if dataset.capture.is_suffix else get_source_columns(dataset, ["role"])


def find_requested_ranges(dataset: Dataset, sequences: pl.DataFrame) -> PositionRanges:
    """Return the normalized ranges of `sequences` that `dataset.capture.positions` requests."""
    kind, _, argument = dataset.capture.positions.partition(":")
    rows, lengths = np.arange(len(sequences)), sequences["n_tokens"].to_numpy()
    starts = np.zeros_like(lengths)
    if kind == "last":
        starts = np.maximum(0, lengths - int(argument or 1))
    elif dataset.capture.has_span_ranges:
        ranges = sequences.select(row=rows, range="span_ranges").explode("range").drop_nulls().unnest("range")
        return PositionRanges(*(ranges[c].cast(pl.Int64).to_numpy() for c in ("row", "first", "stop"))).normalize()
    elif kind == "completion" and dataset.sampling:
        starts = np.minimum(sequences["prompt_length"].to_numpy(), lengths - 1)
    elif kind in ("assistant", "completion"):
        token_rows, positions = expand_ranges(starts, lengths)
        roles = TokenBatch(dataset, sequences, token_rows, positions).compute_roles()
        is_reply = roles.is_in(["assistant", "reasoning"]).fill_null(False).to_numpy()
        if kind == "assistant":
            # Keep the last token even if the conversation does not end in a reply.
            is_kept = is_reply | (positions == lengths[token_rows] - 1)
            token_rows, positions = token_rows[is_kept], positions[is_kept]
            indices, run_lengths = find_runs(positions, token_rows)
            return PositionRanges(token_rows[indices], positions[indices], positions[indices] + run_lengths)
        np.maximum.at(starts, token_rows[~is_reply], positions[~is_reply] + 1)
        starts = np.minimum(starts, lengths - 1)
    return PositionRanges(rows, starts, lengths)


def iterate_missing_captures(
    dataset: Dataset, view: SequenceView, with_tokens: bool, skip_stored: bool
) -> Iterator[tuple[tuple[SiteLayer, ...], pl.DataFrame]]:
    """See `Store.iterate_missing_captures`."""
    capture = dataset.capture
    columns = ["sequence_id", "tokens_key", "n_tokens", *(["token_ids"] if with_tokens else [])]
    required = [name for name in dict.fromkeys(columns + get_position_columns(dataset)) if name in view.schema]
    for sequences in view.iterate_batches(required, [pl.col("in_pair")] if capture.samples == "pairs" else []):
        rows, starts, stops = find_requested_ranges(dataset, sequences)
        spans = pl.DataFrame({"row": rows, "tokens_key": sequences["tokens_key"][rows], "first": starts, "stop": stops})
        if skip_stored:
            spans = view.index.remove_complete_positions(spans, capture.site_layers, capture.top_k)
        missing_site_layers = view.index.find_missing_site_layers(
            spans, capture.site_layers, capture.top_k, group_by="row"
        )
        for site_layers in filter(None, dict.fromkeys(missing_site_layers)):
            ranges = spans.group_by("row", maintain_order=True).agg(ranges=pl.struct("first", "stop"))
            ranges = ranges.filter(pl.Series([entry == site_layers for entry in missing_site_layers]))
            yield site_layers, sequences.select(columns)[ranges["row"]].with_columns(ranges["ranges"])
