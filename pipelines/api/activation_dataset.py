"""A PyTorch dataset over stored activations."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import polars as pl
import torch
import torch.distributed
from torch.utils.data import IterableDataset, get_worker_info

from ...store import Store
from ...store.batch_order import Partition
from ...store.token_rows import TokenRows, encode_runs
from ..errors import InputError
from .stores import PathLike, open_store


class ActivationDataset(IterableDataset[Any]):
    """Yields float32 tensors [batch, width], for `DataLoader(dataset, batch_size=None, num_workers=N)`.

    An epoch yields each row exactly once across all loader workers and ranks. Every rank gets the same number of
    batches, provided that `batch_size` is above 1 and that there are at least as many rows as ranks.

    Args:
        store: The store, or its path or URL.
        rows: Rows of `store.tokens()`, of one model. They must be the same on every rank, and without
            `shuffle` also in the same order.
        layer: The layer to read.
        batch_size: The number of rows in a batch. A rank's last two batches may be smaller.
        site: `residual`, `attention_output` or `mlp_output`.
        shuffle: Whether to shuffle. Call `set_epoch` to get another order in each epoch.
        seed: The seed of the shuffle. It must be the same on every rank.
        rank: This process's rank. Default: that of `torch.distributed`, or 0.
        world_size: The number of ranks. Default: that of `torch.distributed`, or 1.
        return_indices: Yield pairs of indices into `rows` (int64 [batch]) and the batch.

    Raises:
        StoreError: A row was not captured at this layer and site.
    """

    def __init__(
        self,
        store: PathLike | Store,
        rows: TokenRows,
        layer: int,
        batch_size: int = 4096,
        *,
        site: str = "residual",
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        return_indices: bool = False,
    ) -> None:
        if batch_size < 1:
            raise InputError(f"batch_size={batch_size} must be at least 1")
        if (rank is None) != (world_size is None):
            raise InputError(f"rank={rank} and world_size={world_size} must be set together")
        if rank is None and torch.distributed.is_initialized():
            rank, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        self._partition = Partition(rank or 0, 1 if world_size is None else world_size)
        length = pl.col("stop") - pl.col("first")
        runs = encode_runs(rows).with_columns(stop_index=length.cum_sum())
        if shuffle and self._partition.world_size > 1:  # Sort, since `rows` may be ordered differently on each rank.
            runs = runs.sort("sequence_id", "first", "stop")
        # A run is a range of consecutive positions. Adding its shift converts a selection index to an index in `rows`.
        self._run_stops = runs.select(length.cum_sum()).to_series().to_numpy()
        self._index_shifts = runs["stop_index"].to_numpy() - self._run_stops
        self._selection = open_store(store).select_runs(runs)
        self._selection.check_site_layer((site, layer))
        self._layer, self._site, self._batch_size = layer, site, batch_size
        self._shuffle, self._seed, self._return_indices = shuffle, seed, return_indices
        # The epoch is in shared memory, so that persistent loader workers see the value from `set_epoch`.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()

    def set_epoch(self, epoch: int) -> None:
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        """The number of batches of this rank."""
        return self._partition.count_rank_batches(self._selection.size, self._batch_size)

    def __iter__(self) -> Iterator[Any]:
        partition, seed = self._partition, (self._seed, int(self._epoch))
        if worker := get_worker_info():
            partition = replace(partition, worker=worker.id, worker_count=worker.num_workers)
        batches = self._selection.iterate_batches(
            self._layer, self._batch_size, self._site, self._shuffle, seed, partition
        )
        for indices, activations in batches:
            row_indices = indices + self._index_shifts[self._run_stops.searchsorted(indices, "right")]
            batch = torch.from_numpy(activations)
            yield (torch.from_numpy(row_indices), batch) if self._return_indices else batch
