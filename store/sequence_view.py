"""A dataset's sequences, read part by part."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import Self

import numpy as np
import polars as pl

from . import views
from .activations import ActivationIndex
from .commit_log import CommitLog
from .key_index import KeyIndex
from .records import Dataset, Record
from .scans import ColumnTypes, add_condition_columns, filter_and_project, find_matched_values, partition_conditions
from .spool import split_into_parts


@dataclass(frozen=True)
class SequenceTable:
    """A dataset's sequences. The `resident` columns are in memory; the others are read from Parquet parts on demand."""

    schema: pl.Schema
    resident: pl.DataFrame
    """The columns include model, dataset, sequence_id, tokens_key and n_tokens."""
    part_bounds: list[int]
    part_readers: Sequence[Callable[[], bytes]] = ()

    @classmethod
    def from_frame(cls, frame: pl.DataFrame) -> Self:
        frame = _add_token_counts(frame)
        return cls(frame.schema, frame, [0, *(rows.stop for rows in split_into_parts(frame["n_tokens"]))])

    @classmethod
    def from_parts(cls, log: CommitLog, dataset: Dataset, record: Record) -> Self:
        readers = [partial(log.read_part, reference) for reference in record["parts"]]
        empty = views.add_dataset_columns(dataset, pl.DataFrame(schema=pl.read_parquet_schema(readers[0]())))
        index = log.read_table(record["table"]).with_columns(model=pl.lit(dataset.model), dataset=pl.lit(dataset.name))
        bounds = list(accumulate((reference["rows"] for reference in record["parts"]), initial=0))
        return cls(_add_token_counts(empty).schema, index.rechunk(), bounds, readers)

    @cached_property
    def id_index(self) -> KeyIndex:
        return KeyIndex(self.resident["sequence_id"])

    def find_rows(self, conditions: Sequence[pl.Expr]) -> np.ndarray:
        """Return the ascending indices of the rows that meet `conditions` on resident columns."""
        for index, condition in enumerate(conditions):
            if (ids := find_matched_values(condition, "sequence_id")) is not None:
                rows = np.unique(self.id_index.find(ids.cast(pl.String))[1])
                return self._filter_rows(rows, [*conditions[:index], *conditions[index + 1 :]])
        return self._filter_rows(np.arange(len(self.resident)), conditions)

    def _filter_rows(self, rows: np.ndarray, conditions: Sequence[pl.Expr]) -> np.ndarray:
        if not conditions:
            return rows
        candidates = self._take_resident(add_condition_columns(["sequence_id"], conditions), rows)
        return rows[candidates.with_row_index("\0row").filter(conditions)["\0row"].to_numpy()]

    def _take_resident(self, columns: Sequence[str], rows: np.ndarray) -> pl.DataFrame:
        return _take_rows(pl.DataFrame([self.resident[name] for name in columns]), rows)

    def iterate_parts(self, columns: Sequence[str], all_rows: np.ndarray) -> Iterator[pl.DataFrame]:
        """Yield `columns` of the ascending `all_rows`. A part's file is read only for columns that are not resident."""
        stored_columns = [name for name in columns if name not in self.resident]
        bounds = all_rows.searchsorted(self.part_bounds)
        for part in np.flatnonzero(np.diff(bounds)).tolist():
            rows = all_rows[bounds[part] : bounds[part + 1]]
            batch = self._take_resident([name for name in columns if name in self.resident], rows)
            if stored_columns:
                scan = pl.scan_parquet(self.part_readers[part]()).select(stored_columns)
                scan = scan.slice(rows[0] - self.part_bounds[part], rows[-1] - rows[0] + 1)
                batch = batch.hstack(_take_rows(scan.collect(engine="in-memory"), rows - rows[0]))
            yield batch


def _add_token_counts(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.with_columns(n_tokens=pl.col("token_ids").list.len().cast(pl.Int64))


def _take_rows(frame: pl.DataFrame, rows: np.ndarray) -> pl.DataFrame:
    """Return `frame[rows]` for strictly ascending `rows`, without a copy if they are consecutive."""
    return frame.slice(rows[0], len(rows)) if len(rows) and rows[-1] - rows[0] + 1 == len(rows) else frame[rows]


@dataclass(frozen=True)
class SequenceView:
    """Implements `scans.View`: a SequenceTable plus the column `captured`, true if a sequence has any activations."""

    table: SequenceTable
    index: ActivationIndex

    @cached_property
    def schema(self) -> ColumnTypes:
        return {**self.table.schema, "captured": pl.Boolean()}

    def iterate_batches(self, columns: Sequence[str], conditions: Sequence[pl.Expr]) -> Iterator[pl.DataFrame]:
        pushed, remaining = partition_conditions(conditions, self.table.resident.columns)
        required = add_condition_columns(["tokens_key", *columns], remaining)
        for batch in self.table.iterate_parts([c for c in required if c != "captured"], self.table.find_rows(pushed)):
            if "captured" in required:
                batch = batch.with_columns(captured=self.index.contains(batch["tokens_key"]))
            yield filter_and_project(batch, remaining, columns)
