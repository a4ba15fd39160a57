"""Accumulates each feature's mean activation, correct minus incorrect side, for each group of pairs."""

import numpy as np
import polars as pl

from ....probes.groups import MIN_GROUPS
from ....probes.paired_features import Differences

_MAX_SUMS, _MIN_GROUP_LIMIT = 2**25, 512
"""At most `_MAX_SUMS` // features groups are compared, or `_MIN_GROUP_LIMIT` if that is more, to bound the memory."""
_SIDE, _ROWS, _SIDE_ROWS = pl.col("side"), pl.col("rows"), pl.col("side_rows")


class PairDifferences:
    """Accumulates the input of `compare_features`. All pairs of a group have equal weight, whatever their lengths."""

    def __init__(self, ranges: pl.DataFrame, feature_count: int) -> None:
        """`ranges` is `SelectedRows.ranges` with a column `rows`: how many rows of each range `add_rows` will get."""
        compared = (
            ranges.with_row_index("range")
            .with_columns(offset=_ROWS.cum_sum() - _ROWS)
            .filter(_ROWS > 0, _SIDE.is_not_null())
            .filter(_SIDE.n_unique().over("pair") == 2)
            .with_columns(
                side_rows=_ROWS.sum().over("sequence_id"),
                weight=_SIDE / pl.col("pair").n_unique().over("group"),
                group_index=pl.col("group").rank("dense").cast(pl.Int64) - 1,
            )
            .filter(pl.col("group_index") < max(_MAX_SUMS // feature_count, _MIN_GROUP_LIMIT))
            .with_columns(matched_rows=_SIDE_ROWS.min().over("pair"))
        )
        by_range = compared.select(
            "range",
            "group_index",
            full_weight=pl.col("weight") / _SIDE_ROWS,
            matched_weight=pl.col("weight") / pl.col("matched_rows"),
            matched_stop=pl.col("offset").min().over("sequence_id") + pl.col("matched_rows"),
        )
        self._by_range = ranges.select(range=pl.row_index()).join(by_range, "range", "left", maintain_order="left")
        self._row_count = 0

        sides, group_count = compared.unique("sequence_id", maintain_order=True), compared["group_index"].n_unique()
        self.is_confirming = np.arange(group_count) < max(MIN_GROUPS, group_count // 2)
        """bool [groups]: whether a group tests the candidates instead of selecting them. Held-out groups come first."""
        self.pairs = sides.group_by("pair", "group", maintain_order=True).agg(
            length_difference=(_SIDE * pl.col("n_tokens")).sum(),
            confirming=pl.col("group_index").first() < int(self.is_confirming.sum()),
        )
        lengths = sides.group_by("group_index").agg(
            log_length=(pl.col("weight") * pl.col("n_tokens").log()).sum(),
            inverse_length=(pl.col("weight") / _SIDE_ROWS).sum(),
        )
        full, matched = np.zeros((2, group_count, feature_count))
        self.differences = Differences(full, matched, lengths.sort("group_index").drop("group_index").to_numpy())

    def add_rows(self, ranges: np.ndarray, features: np.ndarray, activations: np.ndarray) -> None:
        """Add the next rows in order: their range indices [rows], and their features and activations [rows, k]."""
        rows = self._by_range[ranges].with_row_index("row").drop_nulls("group_index")
        is_matched = pl.col("row").cast(pl.Int64) + self._row_count < pl.col("matched_stop")
        weights = rows.select("full_weight", pl.col("matched_weight") * is_matched).to_numpy().T
        indices, groups = rows["row"].to_numpy(), rows["group_index"].to_numpy()
        for sums, row_weights in zip((self.differences.full, self.differences.matched), weights, strict=True):
            np.add.at(sums, (groups[:, None], features[indices]), row_weights[:, None] * activations[indices])
        self._row_count += len(ranges)
