"""Streams of token rows: frames with at least `sequence_id` and `position`."""

import re
from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from .errors import StoreError
from .ranges import find_runs, take_values

type TokenRows = pl.DataFrame | pl.LazyFrame | Iterable[pl.DataFrame]

_KEYS = ("sequence_id", "position")
_UNORDERED_NODE = re.compile(r"^ *(\w+ JOIN|(AGGREGATE|UNIQUE)(?=\[maintain_order: false))", re.MULTILINE)
"""Matches an operation in a polars query plan whose output row order can differ between executions."""
_SEQUENCE_FILTER = re.compile(r'FILTER \(*col\("sequence_id"\) == "[^|]*$', re.MULTILINE)
_RUNS = pl.Schema({"sequence_id": pl.String, "first": pl.Int64, "stop": pl.Int64})


def encode_runs(rows: TokenRows) -> pl.DataFrame:
    """Run-length encode `rows` as sequence_id, first and stop, without loading all rows into memory."""
    if isinstance(rows, pl.LazyFrame):
        _check_columns(rows.collect_schema().names())
        if node := _UNORDERED_NODE.search(plan := rows.explain(optimized=False)):
            raise StoreError(
                f"rows is a LazyFrame with {node[1]}, whose row order can change each time it is collected, so labels "
                "would not match the activations; pass rows.collect(), or use tokens(with_sequence_columns=True)"
            )
        keys = rows.select(_KEYS)
        # Streaming bounds memory, but for a filter on one sequence_id its thread startup costs more than the read.
        rows = keys.collect(engine="in-memory") if _SEQUENCE_FILTER.search(plan) else keys.collect_batches()
    if isinstance(rows, pl.DataFrame):
        return _encode_frame(rows)
    return pl.concat([_RUNS.to_frame(), *map(_encode_frame, rows)])


def _encode_frame(frame: pl.DataFrame) -> pl.DataFrame:
    _check_columns(frame.columns)
    ids, positions = frame["sequence_id"].cast(pl.String), frame["position"].cast(pl.Int64)
    if ids.has_nulls() or positions.has_nulls():
        raise StoreError("rows has a null sequence_id or position; select rows from store.tokens()")
    starts_sequence = np.concatenate([[True], (ids[1:] != ids[:-1]).to_numpy()])[: len(ids)]
    starts, lengths = find_runs(position_array := positions.to_numpy(), starts_sequence.cumsum())
    firsts = position_array[starts]
    return pl.DataFrame({"sequence_id": take_values(ids, starts), "first": firsts, "stop": firsts + lengths})


def _check_columns(columns: list[str]) -> None:
    if missing := [name for name in _KEYS if name not in columns]:
        raise StoreError(f"rows has no column {missing[0]!r}; select rows from store.tokens()")


def regroup_by_sequence(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Yield the rows of `frames`, regrouped so that each sequence (whose rows must be adjacent) is in one frame."""
    pending = None
    for frame in filter(len, frames):
        if pending is not None:
            continued_count = int((frame["sequence_id"] == pending["sequence_id"][-1]).sum())
            pending, frame = pl.concat([pending, frame[:continued_count]]), frame[continued_count:]
            if frame.is_empty():
                continue
            yield pending
        pending = frame
    if pending is not None:
        yield pending
