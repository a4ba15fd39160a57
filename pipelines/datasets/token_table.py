"""Build a dataset's table of tokens and keys, one bounded batch of rows at a time."""

import itertools
from collections.abc import Iterator

import polars as pl

from ...store import Dataset, Steering
from ...store.keys import compute_digest, compute_tokens_key
from ...store.views import get_id_prefix
from ..errors import InputError
from ..progress import Progress
from .completion_tokens import tokenize_completions
from .framing import add_tokens
from .models import ResolvedModel
from .raw_table import RowWarnings
from .rows import InputRows, find_possible_duplicates

DISTRIBUTION_SETTINGS = ("seed", "temperature", "top_p")
"""The settings that determine which tokens are sampled."""
_SCALE_COLUMNS = ("steer_scale", "control_scale")
"""Control samples use `control_scale` and a null `steer_scale`, so they are never grouped with steered samples."""


def iterate_token_batches(
    model: ResolvedModel, rows: InputRows, dataset: Dataset, cached: pl.DataFrame, progress: Progress
) -> Iterator[pl.DataFrame]:
    """Yield the table in batches, reusing `cached`. After the last, raise InputError if a row exceeds the context."""
    occurrences, warnings, lengths = _count_earlier_duplicates(rows, dataset), RowWarnings(), []
    for batch_slice in rows.split_into_batches(len(dataset.framing.instruction or "")):
        batch = rows.select(batch_slice)
        table = add_tokens(model, batch, dataset, cached, warnings)
        token_counts = table["token_ids"].list.len()
        if rows.completion_columns:
            table = tokenize_completions(table, occurrences[batch_slice], model, batch, dataset.framing, warnings)
            token_counts = token_counts + table["completion_ids"].list.len()
        else:
            table = _add_keys(table, occurrences[batch_slice], dataset)
        if dataset.steering:
            table = _add_steering(table, dataset.steering, rows.name)
        if batch.spans:
            table = table.with_columns(span_ranges=batch.spans.find_token_ranges(table, batch.locations))
        lengths.append(token_counts)
        yield table
    _check_lengths(pl.concat(lengths), rows, model, dataset)
    warnings.report(progress)


def _count_earlier_duplicates(rows: InputRows, dataset: Dataset) -> pl.Series:
    keys = rows.frame.select(rows.column)
    if rows.completion_columns and dataset.framing.row_kwargs:
        keys = keys.with_columns(kwargs=rows.template_kwargs)
    indices = find_possible_duplicates(keys[rows.column])
    numbers = keys[indices].select(pl.int_range(pl.len(), dtype=pl.UInt32).over(keys.columns)).to_series()
    return pl.zeros(len(keys), pl.UInt32, eager=True).scatter(indices, numbers)


def _add_keys(table: pl.DataFrame, occurrences: pl.Series, dataset: Dataset) -> pl.DataFrame:
    token_ids, bounds = table["token_ids"].explode().to_numpy(), [0, *table["token_ids"].list.len().cum_sum()]
    tokens_keys = [compute_tokens_key(token_ids[start:stop]) for start, stop in itertools.pairwise(bounds)]
    # An id depends on the row's text and not on its index, so it is stable when the file is sorted or edited.
    texts = table["prompt" if dataset.sampling else "text"].to_list()
    row_ids = [compute_digest(*pair, digits=16) for pair in zip(texts, occurrences.to_list(), strict=True)]
    if (params := dataset.sampling_params) is None:
        sequence_ids = get_id_prefix(dataset.model, dataset.name) + pl.Series(row_ids)
        return table.with_columns(sequence_id=sequence_ids, tokens_key=pl.Series(tokens_keys))
    settings = [*(getattr(params, name) for name in DISTRIBUTION_SETTINGS), *(params.stop or ())]
    draw_keys = [compute_digest(*pair, settings) for pair in zip(row_ids, tokens_keys, strict=True)]
    return table.with_columns(prompt_id=pl.Series(row_ids), draw_key=pl.Series(draw_keys))


def _add_steering(table: pl.DataFrame, steering: Steering, source_name: str) -> pl.DataFrame:
    if conflicting_columns := [name for name in _SCALE_COLUMNS if name in table.schema]:
        raise InputError(f"{source_name} has a column named {conflicting_columns[0]!r}, which steering adds; rename it")
    scales = (None, steering.scale) if steering.is_control else (steering.scale, None)
    columns = [pl.lit(scale, pl.Float64).alias(name) for name, scale in zip(_SCALE_COLUMNS, scales, strict=True)]
    return table.with_columns(*columns, pl.col("draw_key").map_elements(steering.extend_key, pl.String))


def _check_lengths(lengths: pl.Series, rows: InputRows, model: ResolvedModel, dataset: Dataset) -> None:
    max_new_tokens = dataset.sampling_params.max_new_tokens if dataset.sampling_params else 0
    if (context := model.record.context) and (is_too_long := lengths + max_new_tokens > context).any():
        rows.locations.reject(
            is_too_long,
            f"{lengths.filter(is_too_long)[0]:,} tokens{f' plus {max_new_tokens=}' if max_new_tokens else ''} "
            f"exceed the {context:,} that fit in the context of {model.record.name}; shorten the {rows.column}",
        )
