"""Tracks the largest activations of each feature over a stream of rows."""

import numpy as np
import polars as pl

_TOP_COUNT = 5
_RANK = pl.int_range(pl.len()).over("feature")


class TopActivations:
    """Keeps each feature's `_TOP_COUNT` largest activations, at most one per sequence to avoid near duplicates."""

    def __init__(self, feature_count: int) -> None:
        self._candidates: list[pl.DataFrame] = []
        self._thresholds = np.zeros(feature_count, np.float32)

    def add_activations(
        self, rows: np.ndarray, sequences: np.ndarray, features: np.ndarray, activations: np.ndarray
    ) -> None:
        """Add the nonzero `activations` [n], each with its index in `rows`, `sequences` and `features` [n]."""
        table = pl.DataFrame({"feature": features, "activation": activations, "row": rows, "sequence": sequences})
        self._candidates.append(table.filter(activations > self._thresholds[features]))
        if sum(map(len, self._candidates)) > 2 * _TOP_COUNT * len(self._thresholds):
            self._candidates = [self.to_table()]
            smallest = self._candidates[0].filter(_RANK.eq(_TOP_COUNT - 1))
            self._thresholds[smallest["feature"].to_numpy()] = smallest["activation"].to_numpy()

    def to_table(self) -> pl.DataFrame:
        """Return the columns `feature`, `activation`, `row` and `sequence`, sorted by descending activation."""
        return (
            pl.concat(self._candidates)
            .sort("activation", descending=True, maintain_order=True)
            .unique(["feature", "sequence"], keep="first", maintain_order=True)
            .filter(_RANK < _TOP_COUNT)
        )
