"""Expands a batch of sequences into one row per token."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from . import reasoning
from .ranges import take_values
from .records import Dataset
from .views import OFFSETS, ROLE

_LIST_COLUMNS = {
    **dict.fromkeys(("token_id", "token", "is_special"), "token_ids"),
    **dict.fromkeys(("offset_start", "offset_end"), "token_offsets"),
    "role": "token_roles",
}
_SAMPLE_COLUMNS = (
    "prompt_length", "diverges_at", "answer_start", "text", "token_ends", "in_reasoning", "completion_offsets",
)  # fmt: skip


def get_source_columns(dataset: Dataset, token_columns: list[str]) -> list[str]:
    """Return the sequence columns from which TokenBatch computes `token_columns`. Some may not exist."""
    sources = [_LIST_COLUMNS.get(name, name) for name in token_columns]
    return list(dict.fromkeys(["tokens_key", "n_tokens", *sources, *(_SAMPLE_COLUMNS if dataset.sampling else ())]))


@dataclass(frozen=True)
class TokenBatch:
    """Token i is at `positions[i]` of row `rows[i]` of `sequences`."""

    dataset: Dataset
    sequences: pl.DataFrame
    rows: np.ndarray
    positions: np.ndarray

    def compute_column(self, name: str, vocabulary: pl.DataFrame) -> pl.Series:
        """Return a column of `views.TOKENS`, or a column of `sequences` repeated for each token."""
        position = pl.Series(self.positions)
        match name:
            case "position":
                return position
            case "token_id":
                return self._token_ids
            case "token" | "is_special":  # The unembedding may have more rows than the tokenizer has tokens.
                return _take_or_null(vocabulary[name], self._token_ids.to_numpy())
            case "role":
                return self.compute_roles()
            case "is_last":
                return pl.Series(self.positions == self.sequences["n_tokens"].to_numpy()[self.rows] - 1)
            case "is_prompt":
                if not self.dataset.sampling:
                    return pl.Series(np.zeros(len(position), bool))
                return position < self._repeat_for_samples(pl.col("prompt_length"))
            case "after_divergence":
                return position >= self._repeat_for_samples(pl.col("diverges_at"))
            case "answer_offset":
                return position - self._repeat_for_samples(_find_answer_position())
            case "offset_start" | "offset_end":
                return self._compute_offsets(name.removeprefix("offset_"))
        return take_values(self.sequences[name], self.rows)

    @cached_property
    def _token_ids(self) -> pl.Series:
        return self._get_elements(self.sequences["token_ids"], self.positions)

    def compute_roles(self) -> pl.Series:
        # For a sample, `token_roles` covers only the prompt. For a plain text, the roles are null.
        stored = self._get_elements(self.sequences["token_roles"], self.positions)
        if not self.dataset.sampling:
            return stored
        position = pl.Series(self.positions)
        return pl.select(
            pl.when(position >= self._repeat_for_samples(_find_reply_position()))
            .then(pl.lit("assistant", ROLE))
            .when(position >= self._repeat_for_samples(pl.col("prompt_length")))
            .then(pl.lit("reasoning", ROLE))
            .otherwise(stored)
        ).to_series()

    def _compute_offsets(self, field: str) -> pl.Series:
        offsets = self._get_offsets("token_offsets", self.positions, field)
        if not self.dataset.sampling:
            return offsets
        completion_indices = self.positions - self.sequences["prompt_length"].to_numpy()[self.rows]
        return offsets.fill_null(self._get_offsets("completion_offsets", completion_indices, field))

    def _get_offsets(self, column: str, indices: np.ndarray, field: str) -> pl.Series:
        if self.sequences.schema.get(column) != OFFSETS:  # Earlier releases stored no offsets.
            return self._create_nulls(pl.Int32)
        return self._get_elements(self.sequences[column], indices).struct.field(field)

    def _get_elements(self, lists: pl.Series, indices: np.ndarray) -> pl.Series:
        """Return `lists[rows[i]][indices[i]]`, or null where the list is null or has no such index."""
        values = lists.explode(empty_as_null=False, keep_nulls=False)
        if values.is_empty():
            return self._create_nulls(values.dtype)
        lengths = np.nan_to_num(lists.list.len().to_numpy()).astype(np.int64)
        is_valid = (indices >= 0) & (indices < lengths[self.rows])
        flat_indices = np.where(is_valid, (lengths.cumsum() - lengths)[self.rows] + indices, len(values))
        return _take_or_null(values, flat_indices)

    def _repeat_for_samples(self, expression: pl.Expr) -> pl.Series:
        if not self.dataset.sampling:
            return self._create_nulls(pl.Int64)
        return self.sequences.select(expression).to_series()[self.rows]

    def _create_nulls(self, dtype: pl.DataType | type[pl.DataType]) -> pl.Series:
        return pl.Series([None], dtype=dtype).new_from_index(0, len(self.rows))


def _take_or_null(values: pl.Series, indices: np.ndarray) -> pl.Series:
    """Return `values[indices]`, with null for each index past the end."""
    if (indices < len(values)).all():
        return take_values(values, indices)
    return values.gather(indices, null_on_oob=True)


def _find_answer_position() -> pl.Expr:
    """Return the position of the token in which each sample's answer starts, or null if `answer_start` is null."""
    token_count = (pl.col("token_ends") - pl.col("answer_start")).list.eval(pl.element() <= 0).list.sum()
    return pl.when(pl.col("answer_start").is_not_null()).then(pl.col("prompt_length") + token_count)


def _find_reply_position() -> pl.Expr:
    """Return the position of each sample's first completion token after its leading reasoning block, if it has one."""

    def get_match_length(pattern: str) -> pl.Expr:
        return pl.col("text").str.extract_all(pattern).list.first().str.len_chars().cast(pl.Int64)

    length = pl.coalesce(
        pl.when("in_reasoning").then(get_match_length(reasoning.OPENED_IN_PROMPT)),
        get_match_length(reasoning.OPENED_IN_TEXT),
        get_match_length(reasoning.CLOSED_ONLY),
        0,
    )
    token_count = (pl.col("token_ends") - length).list.eval(pl.element() < 0).list.sum() + 1
    return pl.col("prompt_length") + pl.when(length > 0).then(token_count).otherwise(0)
