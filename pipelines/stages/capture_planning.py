"""Finds the activations that datasets are missing, and splits them among workers, in bounded memory."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from ...store import Dataset, Model, SiteLayer, Steering, Store
from ...store.unit_writer import Span

_MIN_ASSIGNMENT_TOKENS, _MAX_ASSIGNMENT_TOKENS = 256, 250_000
_WINDOW_TOKENS = 2**21
"""Sequences are read and sorted by token ids in windows of this many tokens, so that shared prefixes are adjacent."""
_FIRST, _STOP = (pl.element().struct.field(name) for name in ("first", "stop"))


@dataclass(frozen=True)
class CaptureAssignment:
    """One worker's unit of work: sequences that lack the activations of the same sites and layers."""

    site_layers: tuple[SiteLayer, ...]
    top_k: int
    sequences: pl.DataFrame
    """Columns: `token_ids`, their unique digest `tokens_key`, and `ranges` of positions to keep (sorted, disjoint)."""
    steering: Steering | None = None
    """If set, `sequences` also has `prompt_length`."""
    failure_count: int = 0
    """The number of actor failures since any part of the assignment was last committed."""

    def __len__(self) -> int:
        return len(self.sequences)

    @property
    def remaining_work(self) -> int:
        return len(self)

    def get_lengths(self) -> np.ndarray:
        return self.sequences["token_ids"].list.len().to_numpy().astype(np.int64)

    def get_spans(self) -> list[list[Span]]:
        rows = self.sequences.select("tokens_key", "ranges").iter_rows()
        return [[Span(key, entry["first"], entry["stop"]) for entry in ranges] for key, ranges in rows]

    def slice(self, start: int, stop: int) -> Self:
        return replace(self, sequences=self.sequences[start:stop])

    def split(self, part_count: int) -> list[Self]:
        """Return at most `part_count` non-empty parts."""
        bounds = sorted({len(self) * index // part_count for index in range(part_count + 1)})
        return [self.slice(start, stop) for start, stop in pairwise(bounds)]

    def exclude_keys(self, tokens_keys: Collection[str]) -> Self:
        return replace(self, sequences=self.sequences.filter(~pl.col("tokens_key").is_in(list(tokens_keys))))


class CaptureSize(NamedTuple):
    sequences: int = 0
    tokens: int = 0
    """All tokens of the forward pass, including those whose activations are not stored."""
    bytes: int = 0
    """The size of the stored activations and logits, before compression."""


def _iterate_unique_captures(
    store: Store, datasets: Iterable[Dataset], skipped_keys: Collection[str], with_tokens: bool
) -> Iterator[tuple[Dataset, tuple[SiteLayer, ...], pl.DataFrame]]:
    """Yield (dataset, missing site layers, sequences) for one model, without repeated (tokens_key, ranges) pairs."""
    # Keep only hashes, to save memory. `ModelPipeline` plans again afterwards, so a hash collision loses no sequence.
    seen_hashes = np.empty(0, np.uint64)
    request = pl.struct("tokens_key", "ranges").hash()
    for dataset in datasets:
        for site_layers, frame in store.iterate_missing_captures(dataset, with_tokens):
            frame = frame.filter(~pl.col("tokens_key").is_in(list(skipped_keys)), request.is_first_distinct())
            hashes = frame.select(request).to_series().to_numpy()
            is_new = seen_hashes.searchsorted(hashes, "left") == seen_hashes.searchsorted(hashes, "right")
            new_hashes = np.sort(hashes[is_new])
            seen_hashes = np.insert(seen_hashes, seen_hashes.searchsorted(new_hashes), new_hashes)
            if is_new.any():
                yield dataset, site_layers, frame.filter(is_new)


def measure_missing_captures(
    store: Store, datasets: Iterable[Dataset], skipped_keys: Collection[str] = ()
) -> dict[str, CaptureSize]:
    """Return the missing work by dataset name. Work that several `datasets` share counts only for the first one."""
    sizes: dict[str, CaptureSize] = {}
    for dataset, site_layers, frame in _iterate_unique_captures(store, datasets, skipped_keys, with_tokens=False):
        token_count, row_count = frame.select(
            pl.col("n_tokens").cast(pl.Int64).sum(), pl.col("ranges").list.eval(_STOP - _FIRST).list.sum().sum()
        ).row(0)
        row_bytes = estimate_row_bytes(store.get_model(dataset.model), len(site_layers), dataset.capture.top_k)
        size = CaptureSize(len(frame), token_count, row_count * row_bytes)
        sizes[dataset.name] = sum_sizes([sizes.get(dataset.name, CaptureSize()), size])
    return sizes


def sum_sizes(sizes: Iterable[CaptureSize]) -> CaptureSize:
    return CaptureSize(*map(sum, zip(*sizes, strict=True)))


def iterate_capture_windows(
    store: Store, datasets: Iterable[Dataset], skipped_keys: Collection[str] = ()
) -> Iterator[CaptureAssignment]:
    """Yield the missing activations of one model's `datasets`, as assignments of up to about `_WINDOW_TOKENS`."""
    for dataset, captures in groupby(_iterate_unique_captures(store, datasets, skipped_keys, True), lambda c: c[0]):
        window: dict[tuple[SiteLayer, ...], list[pl.DataFrame]] = defaultdict(list)
        token_count = 0
        for _, site_layers, frame in captures:
            window[site_layers].append(frame.select("sequence_id", "tokens_key", "token_ids", "ranges"))
            if (token_count := token_count + int(frame["n_tokens"].sum())) >= _WINDOW_TOKENS:
                yield from _drain_window(store, dataset, window)
                token_count = 0
        yield from _drain_window(store, dataset, window)


def _drain_window(
    store: Store, dataset: Dataset, window: dict[tuple[SiteLayer, ...], list[pl.DataFrame]]
) -> Iterator[CaptureAssignment]:
    for site_layers in list(window):
        sequences = pl.concat(window.pop(site_layers))
        if dataset.steering:
            samples = store.samples(dataset.model, dataset.name).select("sequence_id", "prompt_length")
            sequences = sequences.join(samples.collect(), on="sequence_id")
        sequences = _merge_ranges(sequences.drop("sequence_id")).sort("token_ids")
        yield CaptureAssignment(site_layers, dataset.capture.top_k, sequences, dataset.steering)


def _merge_ranges(sequences: pl.DataFrame) -> pl.DataFrame:
    """Replace the rows that request different ranges of the same tokens by one row with the union of the ranges."""
    if sequences["tokens_key"].is_unique().all():
        return sequences
    previous_stop = pl.col("stop").cum_max().shift(fill_value=-1).over("tokens_key")
    merged = (
        sequences.select("tokens_key", "ranges")
        .explode("ranges")
        .unnest("ranges")
        .sort("tokens_key", "first")
        .group_by("tokens_key", run=(pl.col("first") > previous_stop).cum_sum(), maintain_order=True)
        .agg(pl.col("first").min(), pl.col("stop").max())
        .group_by("tokens_key")
        .agg(ranges=pl.struct("first", "stop"))
    )
    return sequences.drop("ranges").unique("tokens_key").join(merged, on="tokens_key")


def split_captures(
    windows: Iterable[CaptureAssignment], token_count: int, worker_count: int
) -> Iterator[CaptureAssignment]:
    """Split `windows` (`token_count` tokens in all) into shrinking assignments, so that workers finish together."""
    remaining_count = token_count
    for window in windows:
        offsets, start = np.cumsum(np.r_[0, window.get_lengths()]), 0
        while start < len(window):
            share = token_count if worker_count == 1 else max(remaining_count / 2, token_count / 48) / worker_count
            size = min(_MAX_ASSIGNMENT_TOKENS, max(_MIN_ASSIGNMENT_TOKENS, math.ceil(share)))
            stop = min(len(window), int(offsets.searchsorted(offsets[start] + size)))
            yield window.slice(start, stop)
            start, remaining_count = stop, remaining_count - (offsets[stop] - offsets[start])


def exclude_committed(store: Store, model: Model, assignment: CaptureAssignment) -> CaptureAssignment:
    spans = [span for spans in assignment.get_spans() for span in spans]
    missing = store.get_activation_index(model.name).find_missing_site_layers(
        spans, assignment.site_layers, assignment.top_k
    )
    incomplete_keys = {span.tokens_key for span, site_layers in zip(spans, missing, strict=True) if site_layers}
    return assignment.exclude_keys({span.tokens_key for span in spans} - incomplete_keys)


def estimate_row_bytes(model: Model, site_layer_count: int, top_k: int) -> int:
    """Return the size of one stored token's activations and logits, before compression."""
    return site_layer_count * model.width * (4 if model.dtype == "float32" else 2) + 8 * top_k + 8
