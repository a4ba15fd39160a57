"""Sharded Zarr v3 arrays, appended to by rows and read by rows.

Shards are encoded here and not by `zarr`, which cannot append to a shard, does not sync,
and reads a missing chunk as zeros. The tests open every array with `zarr`.
"""

import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

import google_crc32c
import numpy as np
from numcodecs import blosc

from .backends.base import Backend
from .compression import BLOCK_BYTES, Compressor, append_checksum
from .errors import create_damaged_error

# Small enough that a probe on a few percent of the rows skips most chunks, large enough to compress.
CHUNK_BYTES = 32 * 1024
# The number of chunks decoded at a time: few enough to be in the CPU cache when their rows are copied out.
_BLOCK_CHUNKS = 16
# The CRC-32C of any bytes followed by their own CRC-32C.
_CRC_RESIDUE = 0x48674BC7
_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
_CRC = {"name": "crc32c"}


@dataclass(frozen=True)
class ArrayLayout:
    """An array of shape [layers, rows, width]. Each layer is one shard, which is one file."""

    dtype: str
    planes: int
    """The number of layers. The name `planes` is part of the log record format."""
    rows: int
    width: int
    chunk_rows: int

    @property
    def chunk_count(self) -> int:
        return math.ceil(self.rows / self.chunk_rows)

    def build_zarr_metadata(self, attributes: dict[str, Any]) -> dict[str, Any]:
        compressor = {"cname": "lz4", "clevel": 1, "shuffle": "bitshuffle", "blocksize": 0}
        compressor["typesize"] = np.dtype(self.dtype).itemsize
        sharding = {
            "chunk_shape": [1, self.chunk_rows, self.width],
            "codecs": [_LITTLE_ENDIAN, {"name": "blosc", "configuration": compressor}, _CRC],
            "index_codecs": [_LITTLE_ENDIAN, _CRC],
            "index_location": "end",
        }
        shard_shape = [1, self.chunk_count * self.chunk_rows, self.width]
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": [self.planes, self.rows, self.width],
            "data_type": self.dtype,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shard_shape}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": 0,
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
            "attributes": attributes,
        }


def get_shard_name(array: str, layer_index: int) -> str:
    return f"{array}/c.{layer_index}.0.0"


class ShardWriter:
    """Appends rows to one shard, in blocks that are compressed and written concurrently but stored in order."""

    def __init__(self, file: BinaryIO, template: np.ndarray, compressor: Compressor) -> None:
        self._file, self._compressor = file, compressor
        row_bytes = template.shape[1] * template.itemsize
        self.chunk_rows = max(1, CHUNK_BYTES // row_bytes)
        self._block_rows = max(1, BLOCK_BYTES // (self.chunk_rows * row_bytes)) * self.chunk_rows
        self._partial_chunk = template[:0].copy()
        self._chunk_sizes: list[int] = []
        self._end_offset: Future[int] = Future()
        self._end_offset.set_result(0)

    def plan_writes(self, rows: np.ndarray) -> list[Callable[[], None]]:
        """Return the jobs that append `rows` [rows, width]. They must start in order, and may run concurrently."""
        jobs = []
        while (row_count := len(self._partial_chunk) + len(rows)) >= self.chunk_rows:
            new_rows = min(self._block_rows, row_count - row_count % self.chunk_rows) - len(self._partial_chunk)
            start_offset, self._end_offset = self._end_offset, Future()
            parts = [self._partial_chunk, rows[:new_rows]]
            jobs.append(partial(self._write_block, parts, start_offset, self._end_offset))
            self._partial_chunk, rows = self._partial_chunk[:0], rows[new_rows:]
        self._partial_chunk = np.concatenate([self._partial_chunk, rows])
        return jobs

    def _write_block(self, parts: list[np.ndarray], start_offset: Future[int], end_offset: Future[int]) -> None:
        try:
            with self._compressor.encode_block(parts, self.chunk_rows) as (content, sizes):
                offset = start_offset.result()
                self._chunk_sizes += sizes
                end_offset.set_result(offset + len(content))
                self._write_at(offset, content)
        except BaseException as error:
            if not end_offset.done():  # Otherwise the next block's job would wait for `end_offset` forever.
                end_offset.set_exception(error)
            raise

    def _write_at(self, offset: int, content: memoryview) -> None:
        while content:
            written = os.pwrite(self._file.fileno(), content, offset)
            offset, content = offset + written, content[written:]

    def finish(self) -> int:
        """Pad the last chunk, add the index, and return the file's size."""
        row_count, width = self._partial_chunk.shape
        for job in self.plan_writes(np.zeros((-row_count % self.chunk_rows, width), self._partial_chunk.dtype)):
            job()
        sizes = np.array(self._chunk_sizes, dtype="<u8")
        index = append_checksum(np.stack([sizes.cumsum() - sizes, sizes], axis=1).tobytes())
        self._write_at(offset := self._end_offset.result(), memoryview(index))
        return offset + len(index)


def read_verified_chunks(backend: Backend, shard: str, layout: ArrayLayout, chunks: np.ndarray) -> Iterator[bytes]:
    """Yield the compressed chunks with these ascending indices. Raises DamagedError on a wrong checksum."""

    def verify_checksum(content: bytes, size: int) -> bytes:
        if len(content) != size or google_crc32c.value(content) != _CRC_RESIDUE:
            raise create_damaged_error(f"{backend.path}/{shard}", "wrong checksum")
        return content

    index = verify_checksum(backend.read_suffix(shard, size := 16 * layout.chunk_count + 4), size)
    ranges = np.frombuffer(index, "<u8", 2 * layout.chunk_count).reshape(-1, 2)[chunks].tolist()
    for (_, size), content in zip(ranges, backend.read_ranges(shard, ranges), strict=True):
        yield verify_checksum(content, size)


def read_row_blocks(
    backend: Backend, shard: str, layout: ArrayLayout, rows: np.ndarray
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield (block, values of `rows[block]`) for ascending int `rows`. The next iteration may overwrite the values."""
    row_chunks = rows // layout.chunk_rows
    starts_chunk = np.diff(row_chunks, prepend=-1) > 0
    buffer_rows = (starts_chunk.cumsum() - 1) % _BLOCK_CHUNKS * layout.chunk_rows + rows % layout.chunk_rows
    chunk_starts = np.flatnonzero(starts_chunk)
    bounds = [*chunk_starts[::_BLOCK_CHUNKS].tolist(), len(rows)]
    buffer = np.empty((min(len(chunk_starts), _BLOCK_CHUNKS), layout.chunk_rows, layout.width), layout.dtype)
    slots, values = list(buffer), buffer.reshape(-1, layout.width)
    for i, content in enumerate(read_verified_chunks(backend, shard, layout, row_chunks[chunk_starts])):
        block_index, slot = divmod(i, _BLOCK_CHUNKS)
        blosc.decompress(content, slots[slot])
        if slot == _BLOCK_CHUNKS - 1 or i == len(chunk_starts) - 1:
            indices = buffer_rows[block := slice(bounds[block_index], bounds[block_index + 1])]
            yield block, values[indices[0] : indices[-1] + 1] if is_contiguous(indices) else values[indices]


def is_contiguous(indices: np.ndarray) -> bool:
    """Return whether a slice can replace these indices, which avoids a copy."""
    return len(indices) > 0 and bool((np.diff(indices) == 1).all())
