"""Writes one unit: a Zarr group of activations, which one log record commits."""

import json
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import asdict
from itertools import zip_longest

import numpy as np

from .backends.base import generate_attempt_id
from .commit_log import CommitLog
from .compression import Compressor
from .errors import StorageError, UnavailableError, translate_os_errors
from .records import RESIDUAL, SiteLayer, split_site_layer
from .shards import ArrayLayout, ShardWriter, get_shard_name
from .units import LOGIT_ARRAYS, MAX_KEY_BYTES, SITE_ARRAYS, Span, Unit


class UnitWriter:
    """Streams batches into a new directory, which is invisible to readers until `commit`.

    The files are deleted if a write fails, or if the writer is garbage-collected without a commit.
    """

    def __init__(
        self,
        log: CommitLog,
        weights: str,
        dtype: str,
        site_layers: Iterable[SiteLayer],
        compressor: Compressor | None = None,
    ) -> None:
        self._compressor = compressor or Compressor(min(4, os.cpu_count() or 1))
        self._log, self._weights, self._dtype = log, weights, dtype
        self._site_layers = list(map(split_site_layer, site_layers))
        self._name = f"units/{generate_attempt_id()}"
        self._spans: list[Span] = []
        self._shards: dict[str, list[ShardWriter]] = {}
        self._dtypes_and_widths: dict[str, tuple[str, int]] = {}
        self._persisted: tuple[Unit, int] | None = None
        self._attempt = log.backend.create_attempt(self._name)
        self.discard = weakref.finalize(self, self._attempt.discard)
        """`discard()` deletes the files, unless a commit record may already reference them."""

    @contextmanager
    def _discard_on_error(self) -> Generator[None]:
        if not self.discard.alive:  # After a failure the shards may hold a partial batch, which would shift later rows.
            raise StorageError(f"{self._log.backend.path}/{self._name} has failed or is already committed; rerun")
        try:
            with translate_os_errors(self._attempt.location):
                yield
        except BaseException:
            self.discard()
            raise

    def append(
        self,
        spans: Sequence[Span],
        activations: np.ndarray,
        top_ids: np.ndarray,
        top_logits: np.ndarray,
        logsumexp: np.ndarray,
        next_logprob: np.ndarray,
    ) -> None:
        """Append the rows of `spans`, in their order.

        Args:
            activations: [site_layers, rows, width] in the model's dtype, with bfloat16 as uint16 bits.
            top_ids: int32 [rows, k]. With k = 0, only `activations` is stored.
            top_logits: float32 [rows, k].
            logsumexp, next_logprob: float32 [rows].
        """
        stored_dtype = "uint16" if self._dtype == "bfloat16" else self._dtype
        if len(activations) != len(self._site_layers) or activations.dtype != stored_dtype:
            raise ValueError(
                f"activations has {len(activations)} site layers of {activations.dtype}; "
                f"expected {len(self._site_layers)} of {stored_dtype}"
            )
        arrays: dict[str, list[np.ndarray]] = defaultdict(list)
        for (site, _), values in zip(self._site_layers, activations, strict=True):
            arrays[SITE_ARRAYS[site]].append(values)
        if top_ids.shape[1]:
            logit_layers = ([top_ids], [top_logits], [logsumexp[:, None]], [next_logprob[:, None]])
            arrays.update(zip(LOGIT_ARRAYS, logit_layers, strict=True))
        self._validate_batch(spans, arrays)
        with self._discard_on_error():
            self._shards = self._shards or {name: self._open_shards(name, layers) for name, layers in arrays.items()}
            jobs_by_shard = [
                shard.plan_writes(values)
                for name, layers in arrays.items()
                for shard, values in zip(self._shards[name], layers, strict=True)
            ]
            # Concurrent writes to one file block each other, so consecutive jobs go to different files.
            self._run_jobs([job for jobs in zip_longest(*jobs_by_shard) for job in jobs if job])
        self._spans += spans

    def _validate_batch(self, spans: Sequence[Span], arrays: dict[str, list[np.ndarray]]) -> None:
        for span in spans:
            if len(span.tokens_key) > MAX_KEY_BYTES or not 0 <= span.first < span.stop:
                raise ValueError(f"{span} needs 0 <= first < stop and a key of at most {MAX_KEY_BYTES} characters")
        row_count = sum(span.stop - span.first for span in spans)
        for name, (values, *_) in arrays.items():
            dtype, width = self._dtypes_and_widths.setdefault(name, (values.dtype.name, values.shape[1]))
            if (values.dtype, values.shape) != (dtype, (row_count, width)):
                raise ValueError(f"{name} is {values.dtype} {values.shape}; expected {dtype} {(row_count, width)}")

    def _open_shards(self, name: str, layers: list[np.ndarray]) -> list[ShardWriter]:
        files = (self._attempt.create_file(get_shard_name(name, index)) for index in range(len(layers)))
        return [ShardWriter(file, layers[0], self._compressor) for file in files]

    def _run_jobs(self, jobs: Sequence[Callable[[], None]]) -> None:
        futures = []
        try:
            futures.extend(self._compressor.executor.submit(job) for job in jobs)
            wait(futures)
        finally:
            wait(futures)  # Wait after an interrupt too, so that no job writes to a closed file descriptor.
        for future in futures:
            future.result()

    def _describe_unit(self) -> Unit:
        row_count = sum(span.stop - span.first for span in self._spans)
        layouts = {
            name: ArrayLayout(dtype, len(self._shards[name]), row_count, width, self._shards[name][0].chunk_rows)
            for name, (dtype, width) in self._dtypes_and_widths.items()
        }
        layers_by_site: dict[str, list[int]] = {RESIDUAL: []}
        for site, layer in self._site_layers:
            layers_by_site.setdefault(site, []).append(layer)
        return Unit(self._log.backend, self._name, layers_by_site, layouts)

    def persist(self) -> None:
        """Finish the files and make them durable. `commit` calls this if the caller has not."""
        backend = self._log.backend
        with self._discard_on_error():
            unit = self._describe_unit()
            sizes = [shard.finish() for shards in self._shards.values() for shard in shards]
            for name, content in (metadata := build_unit_metadata(unit, self._dtype)).items():
                self._attempt.create_file(name).write(content)
            self._attempt.persist()
            if len(backend.list_files(self._name)) < len(sizes) + len(metadata):
                raise UnavailableError(
                    f"{backend.path}/{self._name} was deleted while it was being written, probably by a repair "
                    "that presumed this writer dead; rerun"
                )
        self._persisted = unit, sum(sizes)

    def commit(self, rank: int | None = None) -> None:
        """Commit the unit. `rank` is its read precedence (lowest first), which a copy takes from its original."""
        if self._persisted is None or not self.discard.alive:  # For a discarded unit, `persist` raises.
            self.persist()
        assert self._persisted is not None
        (unit, byte_count), self._persisted = self._persisted, None
        other_sites = {site: layers for site, layers in unit.layers_by_site.items() if site != RESIDUAL}
        self.discard.detach()  # Never delete the files from here on: a commit that raises may still have succeeded.
        is_committed = False
        try:
            self._log.commit(
                "activations",
                weights=self._weights,
                path=self._name,
                dtype=self._dtype,
                layers=unit.layers_by_site[RESIDUAL],
                arrays={name: asdict(layout) for name, layout in unit.arrays.items()},
                spans=self._spans,
                bytes=byte_count,
                rank=rank,
                **({"sites": other_sites} if other_sites else {}),
            )
            is_committed = True
        finally:
            self._attempt.release(is_committed)


def build_unit_metadata(unit: Unit, dtype: str) -> dict[str, bytes]:
    """Return the content of each `zarr.json`, by its path within the unit."""
    attributes = {SITE_ARRAYS[site]: {"dtype": dtype, "layers": layers} for site, layers in unit.layers_by_site.items()}
    files = {
        f"{name}/zarr.json": layout.build_zarr_metadata(attributes.get(name, {}))
        for name, layout in unit.arrays.items()
    }
    files["zarr.json"] = {"zarr_format": 3, "node_type": "group"}
    return {name: json.dumps(content).encode() for name, content in files.items()}
