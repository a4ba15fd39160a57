"""The order in which an epoch reads rows.

A read decodes whole chunks, so a uniformly random order would decode each chunk once per row. The shuffle therefore
has two levels: blocks of consecutive rows are permuted globally, and rows are permuted within a buffer of up to
1,024 blocks. If all rows fit in one buffer, the permutation is uniform. The order does not depend on the backend or
on how rows are divided among units.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .errors import StoreError

type Seed = int | tuple[int, ...]

_DEFAULT_BUFFER_BYTES = 2**30
_SEQUENTIAL_BUFFER_VALUES = 2**24
_MAX_BUFFER_ROWS = 2**20
_BLOCKS_PER_BUFFER = 1024


@dataclass(frozen=True)
class Partition:
    """Identifies the part of an epoch that one DataLoader worker of one distributed rank reads."""

    rank: int = 0
    world_size: int = 1
    worker: int = 0
    worker_count: int = 1

    def __post_init__(self) -> None:
        if not (0 <= self.rank < self.world_size and 0 <= self.worker < self.worker_count):
            raise StoreError(f"{self} needs 0 <= rank < world_size and 0 <= worker < worker_count")

    def get_rank_rows(self, row_count: int) -> range:
        return range(row_count * self.rank // self.world_size, row_count * (self.rank + 1) // self.world_size)

    def count_rank_batches(self, row_count: int, batch_size: int) -> int:
        """Return the batch count. Ranks with enough rows get equal counts, or one would block in all-reduce."""
        return min(len(self.get_rank_rows(row_count)), math.ceil(row_count / (self.world_size * batch_size)))


class Buffer(NamedTuple):
    rows: np.ndarray
    """The rows to read together, ascending."""
    batches: list[slice] | list[np.ndarray]
    """Each batch, as indices into `rows`."""


def plan_buffers(
    row_count: int,
    width: int,
    batch_size: int,
    shuffle: bool,
    seed: Seed,
    partition: Partition,
    buffer_bytes: int | None,
) -> Iterator[Buffer]:
    if batch_size < 1:
        raise StoreError(f"the batch size must be at least 1, not {batch_size}")
    buffer_values = (buffer_bytes or _DEFAULT_BUFFER_BYTES) // 8  # There are two buffers of up to 4 bytes a value.
    if not shuffle:
        buffer_values = min(buffer_values, _SEQUENTIAL_BUFFER_VALUES)
    buffer_rows = min(_MAX_BUFFER_ROWS, buffer_values // width)
    all_bounds = _split_into_buffers(row_count, batch_size, max(1, buffer_rows // batch_size), partition)
    if shuffle:
        permute_blocks = _create_block_permutation(row_count, min(row_count, buffer_rows) // _BLOCKS_PER_BUFFER, seed)
    for bounds in all_bounds:
        indices, offsets = np.arange(bounds[0], bounds[-1]), (bounds - bounds[0]).tolist()
        if shuffle:
            rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[bounds[0]]))
            yield Buffer(np.sort(permute_blocks(indices)), np.split(rng.permutation(len(indices)), offsets[1:-1]))
        else:
            yield Buffer(indices, [slice(start, stop) for start, stop in pairwise(offsets)])


def _split_into_buffers(
    row_count: int, batch_size: int, max_batches: int, partition: Partition
) -> Iterator[np.ndarray]:
    """Yield each buffer's batch boundaries for `partition`, as indices into the epoch's row order."""
    rows, rank_batch_count = partition.get_rank_rows(row_count), partition.count_rank_batches(row_count, batch_size)
    first, stop = (rank_batch_count * i // partition.worker_count for i in (partition.worker, partition.worker + 1))
    # Batches are divided evenly among the buffers, because a small last buffer would be poorly shuffled.
    buffer_count = math.ceil((stop - first) / max_batches)
    for index in range(buffer_count):
        first_batch, stop_batch = (first + (stop - first) * i // buffer_count for i in (index, index + 1))
        batches = np.arange(first_batch, stop_batch + 1)
        # The second argument caps each boundary, so that every remaining batch of the rank gets at least one row.
        yield np.minimum(rows.start + batches * batch_size, rows.stop - rank_batch_count + batches)


def _create_block_permutation(row_count: int, block_rows: int, seed: Seed) -> Callable[[np.ndarray], np.ndarray]:
    """Return a bijection from indices in the epoch's order to rows, which keeps the rows of a block together."""
    block_rows = max(1, block_rows)
    starts = np.random.default_rng(seed).permutation(math.ceil(row_count / block_rows)) * block_rows
    stops = np.minimum(starts + block_rows, row_count)
    cumulative_rows = (stops - starts).cumsum()

    def permute(indices: np.ndarray) -> np.ndarray:
        blocks = cumulative_rows.searchsorted(indices, "right")
        return indices + stops[blocks] - cumulative_rows[blocks]

    return permute
