"""A dataset's captured tokens, expanded from its sequences batch by batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from . import views
from .positions import find_requested_ranges, get_position_columns
from .records import Dataset
from .scans import ColumnTypes, add_condition_columns, filter_and_project, partition_conditions
from .sequence_view import SequenceView
from .token_batch import TokenBatch, get_source_columns

_ANNOTATION_KEYS = ["sequence_id", "position"]


@dataclass(frozen=True)
class TokenView:
    """Implements `scans.View`."""

    dataset: Dataset
    sequences: SequenceView
    vocabulary: pl.DataFrame
    annotation: pl.DataFrame | None
    with_sequence_columns: bool

    @cached_property
    def _token_schema(self) -> ColumnTypes:
        return {**views.TOKEN_ROWS, **({} if self.annotation is None else views.ANNOTATION)}

    @cached_property
    def schema(self) -> ColumnTypes:
        sequence_schema = self.sequences.schema if self.with_sequence_columns else {}
        return {**self._token_schema, **sequence_schema, **self._token_schema}

    def iterate_batches(self, columns: Sequence[str], conditions: Sequence[pl.Expr]) -> Iterator[pl.DataFrame]:
        per_token = set(self._token_schema) - {"model", "dataset", "sequence_id"}
        sequence_conditions, conditions = partition_conditions(conditions, set(self.sequences.schema) - per_token)
        last_conditions = partition_conditions(conditions, ["is_last"])[0]
        is_last_only = bool(last_conditions) and pl.DataFrame({"is_last": [False]}).filter(last_conditions).is_empty()

        required = add_condition_columns(columns, conditions)
        annotated = [name for name in required if name in per_token and name not in views.TOKENS]
        computed = [name for name in required if name not in annotated]
        computed = list(dict.fromkeys(computed + (_ANNOTATION_KEYS if annotated else [])))
        sources = get_source_columns(self.dataset, computed) + get_position_columns(self.dataset)
        sources = [name for name in dict.fromkeys(sources) if name in self.sequences.schema]

        for sequences in self.sequences.iterate_batches(sources, sequence_conditions):
            batch = TokenBatch(self.dataset, sequences, *self._find_positions(sequences, is_last_only))
            computed_columns = (batch.compute_column(name, self.vocabulary).alias(name) for name in computed)
            tokens = pl.DataFrame([column.cast(self.schema[column.name]) for column in computed_columns])
            if annotated and self.annotation is not None:
                tokens = tokens.join(self.annotation, on=_ANNOTATION_KEYS, how="left", maintain_order="left")
            yield filter_and_project(tokens, conditions, columns)

    def _find_positions(self, sequences: pl.DataFrame, is_last_only: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the row in `sequences` and the position of each stored token that belongs to this dataset."""
        index, is_suffix = self.sequences.index, self.dataset.capture.is_suffix
        if is_last_only:
            rows, _, stops = index.find_suffixes(sequences)
            positions = stops - 1
        else:
            ranges = index.find_suffixes(sequences) if is_suffix else index.find_ranges(sequences["tokens_key"])
            rows, positions = ranges.expand()
        if is_suffix:
            return rows, positions
        is_requested = find_requested_ranges(self.dataset, sequences).contains(rows, positions)
        return rows[is_requested], positions[is_requested]
