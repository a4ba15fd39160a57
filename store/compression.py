"""Compression of chunks on several cores.

Each chunk needs separate Blosc and CRC-32C calls, and the GIL is held for about a third of their time. Threads alone
therefore stop scaling at a few cores and starve the thread that launches GPU kernels. Large blocks of chunks go to
subprocesses through shared memory instead, which takes the GIL a few times per block.
"""

import ctypes
import mmap
import os
import struct
import weakref
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from queue import SimpleQueue

import google_crc32c
import numpy as np
from numcodecs import blosc

from .errors import UnavailableError
from .process_pool import ProcessDiedError, ProcessPool

BLOCK_BYTES = 4 * 2**20
"""The uncompressed size of the chunks that one job compresses and writes."""
_MIN_SUBPROCESS_BYTES = 2**17
# Each thread's slot of shared memory holds an input block, then its encoded output (at most 20 bytes more per chunk).
_SLOT_BYTES = 2 * BLOCK_BYTES + 2**16

# Blosc's internal threads are slower than one thread on chunks this small.
blosc.use_threads = False


def append_checksum(content: bytes) -> bytes:
    return content + struct.pack("<I", google_crc32c.value(content))


def _encode_chunks(chunks: np.ndarray) -> Iterator[bytes]:
    """Yield each row of `chunks` (C-contiguous [chunk_count, elements]), compressed and followed by its checksum."""
    return (append_checksum(blosc.compress(chunk, b"lz4", 1, blosc.BITSHUFFLE)) for chunk in chunks)


class Compressor:
    """The threads, and optionally the subprocesses, that compress and write blocks. Subprocesses need Linux."""

    def __init__(self, thread_count: int, process_count: int = 0) -> None:
        self.executor = ThreadPoolExecutor(thread_count, "compress")
        self._processes: ProcessPool | None = None
        if process_count:
            self._descriptor = _create_memory_file()
            weakref.finalize(self, os.close, self._descriptor)
            os.ftruncate(self._descriptor, thread_count * _SLOT_BYTES)
            self._memory = mmap.mmap(self._descriptor, 0)
            self._free_slots: SimpleQueue[int] = SimpleQueue()
            for index in range(thread_count):
                self._free_slots.put(index * _SLOT_BYTES)
            self._processes = ProcessPool(process_count, [self._descriptor])

    @contextmanager
    def encode_block(self, parts: Sequence[np.ndarray], chunk_rows: int) -> Generator[tuple[memoryview, list[int]]]:
        """Provide the encoded chunks, valid within the context, and the size of each.

        parts: arrays [rows, width] whose rows together fill whole chunks.
        """
        dtype, width, row_count = parts[0].dtype, parts[0].shape[1], sum(map(len, parts))
        shape = (row_count // chunk_rows, chunk_rows * width)
        if not (self._processes and _MIN_SUBPROCESS_BYTES <= row_count * width * dtype.itemsize <= BLOCK_BYTES):
            encoded = list(_encode_chunks(np.ascontiguousarray(np.concatenate(parts)).reshape(shape)))
            yield memoryview(b"".join(encoded)), list(map(len, encoded))
            return
        slot = self._free_slots.get()
        try:
            np.concatenate(parts, out=np.ndarray((row_count, width), dtype, self._memory, slot))
            try:
                sizes = self._processes.call_function(_encode_slot, self._descriptor, slot, shape, dtype.str)
            except ProcessDiedError as error:
                raise UnavailableError(f"compression failed: {error}; check the node's free memory") from None
            yield memoryview(self._memory)[slot + BLOCK_BYTES :][: sum(sizes)], sizes
        finally:
            self._free_slots.put(slot)


def _create_memory_file() -> int:
    """Create a memfd, since containers limit the size of /dev/shm. Portable Python builds lack os.memfd_create."""
    close_on_exec = 1
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(b"layertap-blocks", close_on_exec)) < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return descriptor


@cache
def _map_memory(descriptor: int) -> mmap.mmap:
    return mmap.mmap(descriptor, 0)


def _encode_slot(descriptor: int, slot: int, shape: tuple[int, int], dtype: str) -> list[int]:
    """In a subprocess, encode the block at the byte offset `slot`, write the output after it, and return the sizes."""
    memory = _map_memory(descriptor)
    memory.seek(slot + BLOCK_BYTES)
    return [memory.write(encoded) for encoded in _encode_chunks(np.ndarray(shape, dtype, memory, slot))]
