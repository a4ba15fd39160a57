"""Streams an autoencoder's activations from the store, in order or shuffled, without high-norm outlier rows."""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np

from ...errors import InputError
from .job import TrainingJob

_MAX_NORM_RATIO = 10
"""Rows with a norm above this multiple of the median are excluded, since a few would dominate the variance."""
_MAX_NORM_SAMPLE_SIZE = 2**22
_MAX_CHUNK_BYTES = 2**25


class Chunk(NamedTuple):
    rows: np.ndarray
    """int [rows]: indices into the job's selection."""
    ranges: np.ndarray
    """int [rows]: indices into the job's ranges."""
    is_held_out: np.ndarray
    values: np.ndarray
    """float32 [rows, width]."""


class ActivationStream:
    """Reads the activations once if they fit in `buffer_mb`, and otherwise once per pass."""

    def __init__(self, job: TrainingJob) -> None:
        """Compute the median norm in one pass. Raises `InputError` if a row is not finite."""
        selection, self._job, self._buffer_bytes = job.selection, job, job.config.buffer_mb * 2**20
        self._first_rows, self._is_held_out = job.ranges["first_row"].to_numpy(), job.ranges["held_out"].to_numpy()
        self._chunk_size = max(1, min(_MAX_CHUNK_BYTES, self._buffer_bytes // 8) // (4 * selection.width))
        fits_in_buffer = 4 * selection.size * selection.width <= self._buffer_bytes
        self._cache = selection.read_activations(job.layer, job.config.site) if fits_in_buffer else None
        self._max_norm = _MAX_NORM_RATIO * self._measure_median_norm()

    def iter_chunks(self, seed: tuple[int, int] | None = None) -> Iterator[Chunk]:
        """Yield each row within the norm limit once: in order, or shuffled by the store if `seed` is set."""
        for chunk in self._read_chunks(seed):
            if (is_usable := _compute_norms(chunk.values) <= self._max_norm).all():
                yield chunk
            elif is_usable.any():
                yield Chunk(*(column[is_usable] for column in chunk))

    def iter_training_batches(self, size: int, seed: int) -> Iterator[np.ndarray]:
        """Yield shuffled batches [size, width] of the training rows, epoch after epoch."""
        pending = []
        for values in self._shuffle_training_rows(seed):
            pending.append(values)
            if (row_count := sum(map(len, pending))) >= size:
                *batches, remainder = np.split(np.concatenate(pending), range(size, row_count + 1, size))
                pending = [remainder]
                yield from batches

    def _shuffle_training_rows(self, seed: int) -> Iterator[np.ndarray]:
        if (cache := self._cache) is None:
            for epoch in count():
                yield from (chunk.values[~chunk.is_held_out] for chunk in self.iter_chunks((seed, epoch)))
        else:
            generator = np.random.default_rng(seed)
            rows = np.concatenate([chunk.rows[~chunk.is_held_out] for chunk in self.iter_chunks()])
            while True:
                yield from (cache[part] for part in self._split_rows(generator.permutation(rows)))

    def _split_rows(self, rows: np.ndarray) -> list[np.ndarray]:
        return np.split(rows, range(self._chunk_size, len(rows), self._chunk_size))

    def _read_chunks(self, seed: tuple[int, int] | None) -> Iterator[Chunk]:
        job, cache = self._job, self._cache
        if cache is None or seed:
            batches = job.selection.iterate_batches(
                job.layer, self._chunk_size, job.config.site, bool(seed), seed or 0, buffer_bytes=self._buffer_bytes
            )
        else:
            batches = ((rows, cache[rows]) for rows in self._split_rows(np.arange(len(cache))))
        for rows, values in batches:
            ranges = np.searchsorted(self._first_rows, rows, "right") - 1
            yield Chunk(rows, ranges, self._is_held_out[ranges], values)

    def _measure_median_norm(self) -> float:
        """Return the median norm of the training rows, sampled if the selection exceeds `_MAX_NORM_SAMPLE_SIZE`."""
        generator, probability = np.random.default_rng(0), _MAX_NORM_SAMPLE_SIZE / self._job.selection.size
        sample, non_finite_count = [], 0
        for chunk in self._read_chunks(None):
            norms = _compute_norms(chunk.values)
            non_finite_count += np.count_nonzero(~np.isfinite(norms))
            sample.append(norms[~chunk.is_held_out & (generator.random(len(norms)) < probability)])
        if non_finite_count:
            raise InputError(
                f"{non_finite_count:,} rows of layer {self._job.layer} are not finite; recapture with --dtype bfloat16"
            )
        return float(np.median(np.concatenate(sample)))


def _compute_norms(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", values, values, dtype=np.float64))
