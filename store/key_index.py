"""An in-memory index over a column of strings."""

from zlib import crc32

import numpy as np
import polars as pl

from .ranges import expand_ranges, take_values


class KeyIndex:
    """Finds keys by binary search on their sorted hashes. Unlike a join, a lookup does not scan the column."""

    def __init__(self, keys: pl.Series) -> None:
        self._keys = keys.rechunk()
        hashes = _hash_keys(keys)
        self._order = np.argsort(hashes)
        self._hashes = hashes[self._order]

    def find(self, keys: pl.Series) -> tuple[np.ndarray, np.ndarray]:
        """Return, for every match, the index in `keys` (ascending) and the row in the indexed column."""
        hashes = _hash_keys(keys)
        queries, slots = expand_ranges(self._hashes.searchsorted(hashes), self._hashes.searchsorted(hashes, "right"))
        rows = self._order[slots]
        is_equal = (take_values(self._keys, rows) == take_values(keys, queries)).to_numpy()  # Hashes can collide.
        return queries[is_equal], rows[is_equal]


def _hash_keys(keys: pl.Series) -> np.ndarray:
    """Return the CRC-32 of each key. `Series.hash` uses a thread pool, whose latency would dominate small lookups."""
    return np.fromiter(map(crc32, keys.cast(pl.Binary)), np.uint32, len(keys))
