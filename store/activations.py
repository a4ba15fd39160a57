"""The index of a model's stored activations. If several units store a token, the one with the lowest rank is read."""

from collections import Counter
from collections.abc import Sequence
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from .backends.base import Backend
from .errors import StoreError
from .key_index import KeyIndex
from .ranges import PositionRanges, expand_ranges, find_runs
from .records import RESIDUAL, Record, SiteLayer
from .selection import Runs, Selection
from .units import SPANS, Span, Unit, read_spans

_SPANS_PER_BATCH = 2**16


class _Intersection(NamedTuple):
    """The concatenated rows of the requested spans, split into segments wherever a stored span starts or stops."""

    bounds: np.ndarray
    """Segment i is rows `bounds[i]` to `bounds[i + 1] - 1`."""
    first_segments: np.ndarray  # The index of the first segment of each requested span.
    segments: np.ndarray
    matches: np.ndarray
    offsets: np.ndarray
    """Stored span `matches[j]` covers segment `segments[j]`, whose row r is row `r + offsets[j]` of the span's unit."""


class ActivationIndex:
    """Maps positions of sequences to rows of the units in `records`, which are in order of precedence."""

    def __init__(self, backend: Backend, records: Sequence[Record], width: int) -> None:
        self.width = width
        self._units = [Unit.from_record(backend, record) for record in records]
        self._unit_indices = np.repeat(np.arange(len(records)), [len(record["spans"]) for record in records])
        unit_bytes = pl.lit(pl.Series([record["bytes"] for record in records], dtype=pl.Int64)).gather("unit")
        size = pl.col("stop") - pl.col("first")
        self.spans = (
            read_spans(records)
            .with_columns(unit=self._unit_indices)
            .with_columns(start=(size.cum_sum() - size).over("unit"), bytes=unit_bytes * size / size.sum().over("unit"))
        )
        """Each stored `Span`, with the index of its `unit`, its `start` row in that unit, and its size in `bytes`."""
        self._firsts, self._stops, self._starts = (self.spans[name].to_numpy() for name in ("first", "stop", "start"))

    @cached_property
    def _key_index(self) -> KeyIndex:
        return KeyIndex(self.spans["tokens_key"])

    def contains(self, tokens_keys: pl.Series) -> np.ndarray:
        """Return whether each sequence has any activations."""
        return np.bincount(self._key_index.find(tokens_keys)[0], minlength=len(tokens_keys)) > 0

    def find_ranges(self, tokens_keys: pl.Series) -> PositionRanges:
        """Return the positions of these sequences that have any activations."""
        queries, matches = self._key_index.find(tokens_keys)
        return PositionRanges(queries, self._firsts[matches], self._stops[matches]).normalize()

    def find_suffixes(self, sequences: pl.DataFrame) -> PositionRanges:
        """Return the stored range that ends at each sequence's last token, by `tokens_key` and `n_tokens`."""
        ranges = self.find_ranges(sequences["tokens_key"])
        is_suffix = ranges.stops == sequences["n_tokens"].to_numpy()[ranges.rows]
        return PositionRanges(*(array[is_suffix] for array in ranges))

    def _intersect(self, spans: pl.DataFrame, before: np.ndarray | None = None) -> _Intersection:
        """Intersect `spans` with the stored spans. With `before`, span i uses only `self.spans[: before[i]]`."""
        firsts, stops = spans["first"].to_numpy(), spans["stop"].to_numpy()
        span_bounds = np.concatenate([[0], (stops - firsts).cumsum()])
        queries, matches = self._key_index.find(spans["tokens_key"])
        overlaps = (firsts[queries] < self._stops[matches]) & (self._firsts[matches] < stops[queries])
        if before is not None:
            overlaps &= matches < before[queries]
        queries, matches = queries[overlaps], matches[overlaps]
        position_to_row = (span_bounds[:-1] - firsts)[queries]
        row_starts = np.maximum(firsts[queries], self._firsts[matches]) + position_to_row
        row_stops = np.minimum(stops[queries], self._stops[matches]) + position_to_row
        bounds = np.sort(np.concatenate([span_bounds, row_starts, row_stops]))
        bounds = bounds[np.diff(bounds, prepend=-1) > 0]
        pairs, segments = expand_ranges(bounds.searchsorted(row_starts), bounds.searchsorted(row_stops))
        offsets = self._starts[matches] - self._firsts[matches] - position_to_row
        return _Intersection(bounds, bounds.searchsorted(span_bounds[:-1]), segments, matches[pairs], offsets[pairs])

    def select_spans(self, spans: pl.DataFrame) -> Selection:
        """Locate the rows of `spans` (tokens_key, first, stop). Raises StoreError if one was not captured."""
        bounds, _, segments, matches, offsets = self._intersect(spans)
        runs = Runs(bounds[segments], bounds[segments + 1], self._unit_indices[matches], offsets)
        runs, row_count = runs.take(np.lexsort((matches, segments))), int(bounds[-1])
        if missing_count := row_count - runs.keep_earliest_unit().row_count:
            raise StoreError(
                f"{missing_count:,} of {row_count:,} rows were not captured; choose rows from store.tokens(), "
                "or capture more positions"
            )
        return Selection.from_runs(row_count, self.width, self._units, runs)

    @cached_property
    def _site_layer_bits(self) -> dict[SiteLayer, int]:
        site_layers = {site_layer for unit in self._units for site_layer in unit.site_layers}
        return {site_layer: 1 << index for index, site_layer in enumerate(site_layers)}

    @cached_property
    def _unit_contents(self) -> tuple[np.ndarray, np.ndarray]:
        """Each unit's site layers as a bit mask (a Python int, since there may be more than 64), and its top_k."""
        masks = [sum(self._site_layer_bits[site_layer] for site_layer in set(unit.site_layers)) for unit in self._units]
        return np.array(masks, object), np.array([unit.top_k for unit in self._units], np.int64)

    def _find_coverage(self, intersection: _Intersection, group_starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the site layer mask and the top_k (or -1) common to each group of consecutive segments."""
        units, segment_count = self._unit_indices[intersection.matches], len(intersection.bounds) - 1
        masks, top_ks = np.zeros(segment_count, object), np.full(segment_count, -1)
        np.bitwise_or.at(masks, intersection.segments, self._unit_contents[0][units])
        np.maximum.at(top_ks, intersection.segments, self._unit_contents[1][units])
        return np.bitwise_and.reduceat(masks, group_starts), np.minimum.reduceat(top_ks, group_starts)

    @cached_property
    def duplicate_mask(self) -> pl.Series:
        """For each row of `spans`, whether earlier spans contain all of its positions, site layers and logits."""
        is_duplicate = np.zeros(len(self.spans), bool)
        repeated = self.spans["tokens_key"].is_duplicated().arg_true().to_numpy()
        for start in range(0, len(repeated), _SPANS_PER_BATCH):
            rows = repeated[start : start + _SPANS_PER_BATCH]
            intersection = self._intersect(self.spans[rows], before=rows)
            masks, top_ks = self._find_coverage(intersection, intersection.first_segments)
            unit_masks, unit_top_ks = (array[self._unit_indices[rows]] for array in self._unit_contents)
            is_duplicate[rows] = (unit_masks & ~masks == 0) & (top_ks >= unit_top_ks)
        return pl.Series(is_duplicate)

    def _list_missing_site_layers(
        self, intersection: _Intersection, group_starts: np.ndarray, site_layers: Sequence[SiteLayer], top_k: int
    ) -> list[tuple[SiteLayer, ...]]:
        @cache
        def get_missing_site_layers(mask: int, has_logits: bool) -> tuple[SiteLayer, ...]:
            missing = tuple(entry for entry in site_layers if not mask & self._site_layer_bits.get(entry, 0))
            # A unit needs at least one site layer, so one is recomputed if only logits are missing.
            return missing if missing or has_logits else tuple(site_layers[-1:])

        masks, top_ks = self._find_coverage(intersection, group_starts)
        return list(map(get_missing_site_layers, masks, (top_ks >= top_k).tolist(), strict=True))

    def find_missing_site_layers(
        self,
        spans: Sequence[Span] | pl.DataFrame,
        site_layers: Sequence[SiteLayer],
        top_k: int,
        group_by: str | None = None,
    ) -> list[tuple[SiteLayer, ...]]:
        """Return, for each span, the site layers that a capture must still compute, which is () if it is complete.

        With `group_by`, a column of `spans` whose equal values must be adjacent, there is one result for each value.
        """
        spans = spans if isinstance(spans, pl.DataFrame) else pl.DataFrame(spans, SPANS, orient="row")
        intersection = self._intersect(spans)
        starts = intersection.first_segments
        starts = starts[spans[group_by].is_first_distinct().to_numpy()] if group_by else starts
        return self._list_missing_site_layers(intersection, starts, site_layers, top_k)

    def remove_complete_positions(
        self, spans: pl.DataFrame, site_layers: Sequence[SiteLayer], top_k: int
    ) -> pl.DataFrame:
        """Return the parts of `spans` that lack one of `site_layers` or the top `top_k` logits, with all columns."""
        intersection = self._intersect(spans)
        bounds, first_segments = intersection.bounds, intersection.first_segments
        missing = self._list_missing_site_layers(intersection, np.arange(len(bounds) - 1), site_layers, top_k)
        segments = np.flatnonzero(list(map(len, missing)))
        span_indices = first_segments.searchsorted(segments, "right") - 1
        starts, lengths = find_runs(segments, span_indices)
        segments, span_indices = segments[starts], span_indices[starts]
        row_to_position = (spans["first"].to_numpy() - bounds[first_segments])[span_indices]
        return spans[span_indices].with_columns(
            first=bounds[segments] + row_to_position, stop=bounds[segments + lengths] + row_to_position
        )

    def find_readable_spans(self, tokens_keys: pl.Series) -> pl.DataFrame:
        """Return the rows of `spans` that belong to these sequences and are not duplicates."""
        return self.spans.filter(~self.duplicate_mask, pl.col("tokens_key").is_in(tokens_keys.implode()))

    def count_rows(self, tokens_keys: pl.Series) -> list[tuple[tuple[object, ...], int]]:
        """Count the stored rows of these sequences by (residual layers, top_k, *other sites), to detect changes."""
        row_counts: Counter[tuple[object, ...]] = Counter()
        by_unit = self.find_readable_spans(tokens_keys).group_by("unit").agg((pl.col("stop") - pl.col("first")).sum())
        for index, row_count in by_unit.iter_rows():
            unit = self._units[index]
            layers = {site: tuple(layers) for site, layers in unit.layers_by_site.items()}
            row_counts[layers.pop(RESIDUAL), unit.top_k, *sorted(layers.items())] += row_count
        return sorted(row_counts.items())
