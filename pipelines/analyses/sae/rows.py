"""Selects and splits the token rows of an autoencoder, as ranges of positions, so that no table has a row per token."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from ....probes import InsufficientDataError, merge_groups
from ....probes.groups import MIN_GROUPS
from ....probes.paired_features import MIN_SELECTION_GROUPS
from ....store import Dataset, Store
from ....store.views import CORRECT, DEFAULT_PAIR, INCORRECT, get_pair
from ...config.sae import SaeConfig
from ...datasets.columns import match_column
from ...errors import InputError
from ...progress import Progress
from ..common.conditions import get_column_names
from ..common.grouping import GroupedRows, get_text_column, group_rows
from ..common.population import PopulationStream, read_sequences

_MAX_FRAME_TOKENS = 2**22
_COPY_STRINGS = pl.col(pl.String) + ""
"""Copies all string columns. A filtered column otherwise retains the buffers of the unfiltered, per-token one."""
_LENGTH = pl.col("stop") - pl.col("first")


@dataclass(frozen=True)
class SelectedRows:
    ranges: pl.DataFrame
    """One row per range of consecutive positions, in the order of the token rows.

    Columns: sequence_id, n_tokens, first, stop, first_row (the index of its first token row), group, held_out, pair,
    and side (1 correct, -1 incorrect, null if not compared). Groups are numbered randomly, held-out ones first.
    """
    description: str
    grouped_by: str
    left_out: str | None

    def iter_token_rows(self) -> Iterator[pl.DataFrame]:
        """Yield the sequence_id and position of the token rows, in batches of about `_MAX_FRAME_TOKENS`."""
        for _, ranges in self.ranges.group_by(pl.col("first_row") // _MAX_FRAME_TOKENS, maintain_order=True):
            yield ranges.select("sequence_id", position=pl.int_ranges("first", "stop")).explode("position")


def get_group_columns(store: Store, dataset: Dataset, config: SaeConfig) -> list[str]:
    column = config.group and match_column(config.group, get_column_names(store, dataset), "--group")
    return list(dict.fromkeys(filter(None, [dataset.group, column])))


def select_rows(store: Store, dataset: Dataset, config: SaeConfig, progress: Progress) -> SelectedRows:
    """Select, group and split the token rows. Raises `InputError` for an invalid group, or `InsufficientDataError`."""
    group_columns = get_group_columns(store, dataset, config)
    has_pairs = bool(dataset.sampling) and set(get_pair(store.get_labels(dataset))) == set(DEFAULT_PAIR)
    pair_columns = ["prompt_id", "label", "in_pair", "after_divergence"] if has_pairs else []
    # Sequence columns are joined afterwards, since the stream would repeat a text for each of its tokens.
    token_columns = store.tokens(dataset.model, dataset.name).collect_schema()
    token_groups = [column for column in group_columns if column in token_columns]
    stream = PopulationStream(store, dataset, config.where, "none", [*token_groups, *pair_columns], None)
    ranges, group_keys = _read_ranges(stream, token_groups, has_pairs)
    groups, grouped_by = _assign_groups(store, dataset, group_keys, group_columns, progress)

    # Equal prefixes give equal activations, so a template's held-out rows would duplicate its training rows.
    starts = groups.join(ranges.group_by("sequence_id").agg(pl.col("first").min()), on="sequence_id")
    ranges = ranges.join(measure_shared_prefixes(store, dataset, starts), on="sequence_id", maintain_order="left")
    total_count = ranges.select(_LENGTH.sum()).item()
    ranges = ranges.with_columns(first=pl.max_horizontal("first", "shared_length")).filter(_LENGTH > 0)
    if shared_count := total_count - ranges.select(_LENGTH.sum()).item():
        progress.note(f"{dataset.name}: {shared_count:,} rows of prefixes that several groups share are excluded")

    group_count, min_groups = ranges["group"].n_unique(), MIN_GROUPS + MIN_SELECTION_GROUPS
    if group_count < min_groups:
        raise InsufficientDataError(
            f"not enough data: an autoencoder needs {min_groups} groups ({grouped_by}), {MIN_GROUPS} of them held out, "
            f"but there are {group_count}"
        )
    group = pl.Series(np.random.RandomState(config.seed).permutation(group_count))[ranges["group"].rank("dense") - 1]
    held_out = group < max(MIN_GROUPS, round(config.held_out * group_count))
    ranges = ranges.with_columns(group=group, held_out=held_out, first_row=_LENGTH.cum_sum() - _LENGTH)
    return SelectedRows(ranges.drop("shared_length"), stream.description, grouped_by, stream.left_out)


def _read_ranges(
    stream: PopulationStream, group_columns: list[str], has_pairs: bool
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the position ranges, without position 0, and a token row at each change of sequence or `group_columns`."""
    pair, side = pl.lit(None, pl.String), pl.lit(None, pl.Int64)
    if has_pairs:
        # `side` is null before divergence: those rows are equal on both sides and would bias differences toward 0.
        sign = pl.col("label").cast(pl.String).replace_strict({CORRECT: 1, INCORRECT: -1}, default=None)
        pair, side = pl.col("prompt_id"), pl.when(pl.col("in_pair") & pl.col("after_divergence")).then(sign)
    ranges, group_keys = [], []
    for frame in stream:
        rows = frame.filter(pl.col("position") > 0)
        group_keys.append(rows.filter(_detect_changes("sequence_id", *group_columns)).with_columns(_COPY_STRINGS))
        position = pl.col("position").cast(pl.Int64)
        rows = rows.select("sequence_id", "n_tokens", first=position, pair=pair, side=side)
        is_start = _detect_changes("sequence_id", "side") | pl.col("first").diff().ne_missing(1)
        stop = pl.col("first").filter(is_start.shift(-1, fill_value=True)) + 1
        ranges.append(rows.select(pl.all().filter(is_start), stop=stop).with_columns(_COPY_STRINGS))
    if not sum(map(len, ranges)):
        raise InsufficientDataError("only position 0 was captured, which is excluded; capture longer texts")
    return pl.concat(ranges), pl.concat(group_keys)


def _detect_changes(*columns: str) -> pl.Expr:
    return pl.any_horizontal(pl.col(column).ne_missing(pl.col(column).shift()) for column in columns)


def _assign_groups(
    store: Store, dataset: Dataset, rows: pl.DataFrame, columns: list[str], progress: Progress
) -> tuple[pl.DataFrame, str]:
    missing_columns = list({*columns, get_text_column(dataset)} - set(rows.columns))
    sequences = read_sequences(store, dataset, rows["sequence_id"], missing_columns)
    rows = rows.join(sequences, on="sequence_id", maintain_order="left")
    for column in columns:
        if rows[column].dtype.is_nested() or rows[column].null_count():
            raise InputError(f"the group column {column!r} must have a plain value in every row; name another")
    keys, [grouped_by] = group_rows([GroupedRows(dataset, rows, columns[-1] if columns else None)], progress)
    return rows.select("sequence_id", group=merge_groups(*keys)).unique("sequence_id", maintain_order=True), grouped_by


def measure_shared_prefixes(store: Store, dataset: Dataset, sequences: pl.DataFrame) -> pl.DataFrame:
    """Replace `first`, the first selected position of each of `sequences` (sequence_id, group), by `shared_length`.

    `shared_length` is the length of the longest prefix that a sequence shares with one of another group, and whose last
    position is selected in both. To bound memory, each iteration hashes one window of the still shared sequences.
    """
    lengths, start = np.zeros(len(sequences), np.int64), 0
    pending = sequences.with_row_index().with_columns(prefix=pl.lit(0, pl.UInt64))
    is_shared = pl.col("group").min().over("prefix") != pl.col("group").max().over("prefix")
    while len(pending):
        window = max(1, _MAX_FRAME_TOKENS // len(pending))
        token = pl.col("token_ids").list.slice(start, window)
        is_pending = pl.col("sequence_id").is_in(pending["sequence_id"].implode())
        windows = store.sequences(dataset.model, dataset.name).filter(is_pending).select("sequence_id", token=token)
        tokens = (
            windows.collect(engine="streaming").join(pending, on="sequence_id").drop("sequence_id").explode("token")
        )
        tokens = tokens.drop_nulls("token").with_columns(position=start + pl.int_range(pl.len()).over("index"))
        # A prefix's hash is the sum of its (token, position) hashes, modulo 2**64.
        hashes = pl.col("prefix") + pl.struct("token", "position").hash().cum_sum().over("index")
        shared = tokens.with_columns(prefix=hashes).filter(is_shared)
        duplicates = shared.filter(pl.col("position") >= pl.col("first")).filter(is_shared)
        np.maximum.at(lengths, duplicates["index"].to_numpy(), duplicates["position"].to_numpy() + 1)
        start += window
        pending = pending.drop("prefix").join(shared.filter(position=start - 1).select("index", "prefix"), on="index")
    return sequences.select("sequence_id", "group", shared_length=lengths)
