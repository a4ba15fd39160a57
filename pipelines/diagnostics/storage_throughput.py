"""Measures how fast a node compresses, writes and commits activations, in a temporary store."""

import os
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ...cluster import Placement
from ...store import Store, StoreError
from ...store.backends.base import generate_attempt_id
from ...store.backends.resolution import resolve_backend
from ...store.unit_writer import Span, UnitWriter
from ..stages.worker import create_compressor
from .model_throughput import measure_rate

_LAYER_COUNT, _ROW_COUNT, _WIDTH = 8, 512, 4096
_CONCURRENT_UNITS = 2
"""A unit is the activations of one commit. Like a worker, the measurement writes this many units concurrently."""
_MAX_BYTES = 4 * 2**30


@contextmanager
def create_scratch_store(path: str | os.PathLike[str]) -> Generator[str]:
    """Yield the path of a new, hidden store on the file system or bucket of `path`, and delete it afterwards."""
    backend, name = resolve_backend(path), f".doctor-{generate_attempt_id()}"
    if isinstance(backend.path, Path):  # Use the nearest existing directory, so that none is left behind.
        backend = resolve_backend(next(parent for parent in (backend.path, *backend.path.parents) if parent.exists()))
    backend.exists(name)  # Raise before `try` if the storage is unreachable, or `finally` would also time out.
    try:
        yield str(Store.create(f"{backend.path}/{name}").path)
    finally:
        if backend.list_files(name):
            backend.remove_directory(name)


def measure_storage_rate(scratch_path: str, placement: Placement) -> float:
    """Return the rate at which bfloat16 activations are durably written, in uncompressed bytes per second."""
    if not Store.exists(scratch_path):
        raise StoreError(
            f"this node cannot access {scratch_path.rpartition('/')[0]}; set --store to a directory that every node "
            "mounts at the same path, or an s3:// URL for which every node has the same AWS_ variables"
        )
    compressor = create_compressor(placement)
    values = np.random.default_rng(0).standard_normal((_LAYER_COUNT, _ROW_COUNT, _WIDTH), np.float32)
    residuals = (values.view(np.uint32) >> 16).astype(np.uint16)
    max_bytes = min(_MAX_BYTES, (Store.open(scratch_path).get_free_bytes() or 8 * _MAX_BYTES) // 8)
    zeros = np.zeros(_ROW_COUNT, np.float32)

    def write_unit(batch_count: int) -> int:
        writer = UnitWriter(Store.open(scratch_path).log, "doctor", "bfloat16", range(_LAYER_COUNT), compressor)
        for _ in range(batch_count):
            spans = [Span(generate_attempt_id(), 0, _ROW_COUNT)]
            writer.append(spans, residuals, zeros.astype(np.int32)[:, None], zeros[:, None], zeros, zeros)
        writer.commit()
        return batch_count * residuals.nbytes

    max_batch_count = max(1, max_bytes // (_CONCURRENT_UNITS * residuals.nbytes))
    with ThreadPoolExecutor(_CONCURRENT_UNITS) as pool:
        return measure_rate(lambda count: sum(pool.map(write_unit, [count] * _CONCURRENT_UNITS)), 1, max_batch_count)
