"""The storage locations of a list of token rows, and reading their arrays."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .batch_order import Buffer, Partition, Seed, plan_buffers
from .errors import StoreError
from .ranges import expand_ranges, find_runs
from .records import RESIDUAL, SITES, SiteLayer, make_site_layer, split_site_layer
from .units import LOGIT_ARRAYS, Unit, convert_values

_GATHER_VALUES = 2**18


class TopLogits(NamedTuple):
    """Each array is [rows, k], with the most likely token first. `probs` are normalized over the whole vocabulary."""

    ids: np.ndarray
    logits: np.ndarray
    probs: np.ndarray


class Runs(NamedTuple):
    """Row r in `range(starts[i], stops[i])` of a selection is row `r + offsets[i]` of unit `units[i]`.

    Each field is int64 [runs]. Two runs have either equal or disjoint ranges, and they are sorted by start and unit.
    """

    starts: np.ndarray
    stops: np.ndarray
    units: np.ndarray
    offsets: np.ndarray

    def take(self, indices: np.ndarray) -> Runs:
        return Runs(*(array[indices] for array in self))

    def keep_earliest_unit(self) -> Runs:
        """Among runs with the same range, keep the one of the earliest unit."""
        return self.take(np.diff(self.starts, prepend=-1) > 0)

    @property
    def row_count(self) -> int:
        return int((self.stops - self.starts).sum())


@dataclass(frozen=True)
class Selection:
    """The storage locations of `size` token rows. Ray tasks and loader workers receive a pickled selection."""

    size: int
    width: int
    units: tuple[Unit, ...]
    """In order of precedence: if several contain a row, the earliest is read."""
    runs: Runs

    @classmethod
    def from_runs(cls, size: int, width: int, units: Sequence[Unit], runs: Runs) -> Selection:
        """Create a selection from `runs`, with only those `units` that they reference."""
        used_units, unit_indices = np.unique(runs.units, return_inverse=True)
        return cls(size, width, tuple(units[index] for index in used_units), runs._replace(units=unit_indices))

    @property
    def is_remote(self) -> bool:
        return any(isinstance(unit.backend.path, str) for unit in self.units[:1])

    def slice_rows(self, start: int, stop: int) -> Selection:
        """Return the selection of rows `start` to `stop - 1`, clipped to `size`."""
        return self._take_ranges(np.array([min(start, self.size)]), np.array([min(stop, self.size)]))

    def take_rows(self, indices: np.ndarray) -> Selection:
        """Return the selection of the rows at `indices` (int [n]), in that order."""
        indices = np.asarray(indices, np.int64)
        if len(indices) and not 0 <= indices.min() <= indices.max() < self.size:
            raise IndexError(f"indices from {indices.min()} to {indices.max()} exceed the {self.size} selected rows")
        starts, lengths = find_runs(indices)
        return self._take_ranges(indices[starts], indices[starts] + lengths)

    def _take_ranges(self, starts: np.ndarray, stops: np.ndarray) -> Selection:
        first_runs = self.runs.stops.searchsorted(starts, "right")
        stop_runs = np.where(starts < stops, self.runs.starts.searchsorted(stops), first_runs)
        ranges, run_indices = expand_ranges(first_runs, stop_runs)
        old, shifts = self.runs.take(run_indices), ((stops - starts).cumsum() - stops)[ranges]
        new_starts, new_stops = np.maximum(old.starts, starts[ranges]), np.minimum(old.stops, stops[ranges])
        runs = Runs(new_starts + shifts, new_stops + shifts, old.units, old.offsets - shifts)
        return Selection.from_runs(int((stops - starts).sum()), self.width, self.units, runs)

    def _resolve_runs(self, is_usable: Callable[[Unit], object]) -> Runs:
        return self.runs.take(
            np.array([bool(is_usable(u)) for u in self.units], bool)[self.runs.units]
        ).keep_earliest_unit()

    def _is_covered(self, is_usable: Callable[[Unit], object]) -> bool:
        return all(map(is_usable, self.units)) or self._resolve_runs(is_usable).row_count == self.size

    def get_layers(self, site: str = RESIDUAL) -> list[int]:
        """Return the layers of `site` that every row has."""
        layers = sorted({layer for unit in self.units for layer in unit.layers_by_site.get(site, ())})
        return [i for i in layers if self._is_covered(lambda unit, i=i: unit.find_shard(make_site_layer(site, i)))]

    def find_complete_rows(self, site_layers: Sequence[SiteLayer]) -> np.ndarray:
        """Return whether each row has all of `site_layers`, as bool [rows]."""
        site_layer_counts = np.zeros(self.size, np.int64)
        for site_layer in site_layers:
            runs = self._resolve_runs(lambda unit, site_layer=site_layer: unit.find_shard(site_layer))
            site_layer_counts[expand_ranges(runs.starts, runs.stops)[1]] += 1
        return site_layer_counts == len(site_layers)

    def get_top_k(self) -> int:
        """Return the number of top logits that every row has."""
        candidates = {unit.top_k for unit in self.units}
        return max((k for k in candidates if self._is_covered(lambda unit, k=k: unit.top_k >= k)), default=0)

    def _read_into(self, out: np.ndarray, find_shard: Callable[[Unit], tuple[str, int] | None]) -> np.ndarray:
        """Fill and return `out`. The caller must check that each row has a unit for which `find_shard` is not None."""
        runs = self._resolve_runs(find_shard)
        order = np.argsort(runs.units, kind="stable")

        def read_unit(run_indices: np.ndarray) -> None:
            unit_runs = runs.take(run_indices)
            unit = self.units[unit_runs.units[0]]
            indices, targets = expand_ranges(unit_runs.starts, unit_runs.stops)
            shard = find_shard(unit)
            assert shard is not None
            unit.read_into(out, *shard, targets + unit_runs.offsets[indices], targets)

        if self.size:
            list(self.units[0].backend.map(read_unit, np.split(order, np.flatnonzero(np.diff(runs.units[order])) + 1)))
        return out

    def check_site_layer(self, site_layer: SiteLayer) -> None:
        site, layer = split_site_layer(site_layer)
        if site not in SITES:
            raise StoreError(f"site={site!r} is not one of {', '.join(SITES)}")
        if not self._is_covered(lambda unit: unit.find_shard(site_layer)):
            option = "--layers" if site == RESIDUAL else f"--sites {site} and --layers"
            raise StoreError(
                f"layer {layer} was not captured at site={site!r} for all of these rows "
                f"(available: {self.get_layers(site)}); rerun the capture with {option}"
            )

    def read_activations(self, layer: int, site: str = RESIDUAL, out: np.ndarray | None = None) -> np.ndarray:
        """Return float32 [rows, width], or fill `out`. Raises StoreError if a row lacks this layer of `site`."""
        self.check_site_layer(site_layer := make_site_layer(site, layer))
        out = np.empty((self.size, self.width), np.float32) if out is None else out
        return self._read_into(out, lambda unit: unit.find_shard(site_layer))

    def read_residuals(self, layer: int) -> np.ndarray:
        return self.read_activations(layer)

    def iterate_batches(
        self,
        layer: int,
        size: int,
        site: str = RESIDUAL,
        shuffle: bool = False,
        seed: Seed = 0,
        partition: Partition | None = None,
        buffer_bytes: int | None = None,
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each row once, as row indices (int64 [batch]) and activations (float32 [batch, width]).

        One buffer of rows is read ahead while the previous one is consumed. See `batch_order` for the shuffle.
        With `partition`, only that rank's and worker's batches are yielded. `buffer_bytes` limits the total size
        of both shuffle buffers, counting 4 bytes a value so that the order does not depend on the dtype.
        """
        self.check_site_layer(make_site_layer(site, layer))
        buffers = plan_buffers(self.size, self.width, size, shuffle, seed, partition or Partition(), buffer_bytes)
        arrays: dict[int, np.ndarray] = {}  # Two arrays are reused in turn, since a new one costs page zeroing.

        def read_next_buffer(slot: int) -> tuple[Buffer, np.ndarray] | None:
            if (buffer := next(buffers, None)) is None:
                return None
            if len(arrays.get(slot, ())) < len(buffer.rows):
                arrays[slot] = np.empty((len(buffer.rows), self.width), self.units[0].activation_layout.dtype)
            return buffer, self.take_rows(buffer.rows).read_activations(layer, site, arrays[slot][: len(buffer.rows)])

        with ThreadPoolExecutor(1, "read-ahead") as executor:
            future = executor.submit(read_next_buffer, slot := 0)
            while result := future.result():
                buffer, values = result
                future = executor.submit(read_next_buffer, slot := 1 - slot)
                for batch in buffer.batches:
                    yield buffer.rows[batch], _gather_float32(values, batch)

    def read_logit_array(self, name: str, k: int) -> np.ndarray:
        """Return one of LOGIT_ARRAYS, from units with at least `k` logits: [rows, k] for `top_*`, else [rows, 1]."""
        out = np.empty((self.size, k if name in LOGIT_ARRAYS[:2] else 1), np.int32 if name == "top_ids" else np.float32)
        if not self._is_covered(lambda unit: unit.top_k >= k):
            raise StoreError(f"k={k} exceeds the stored logits of these rows; it must be from 1 to {self.get_top_k()}")
        return self._read_into(out, lambda unit: (name, 0) if unit.top_k >= k else None) if k else out

    def _require_logits(self) -> int:
        if not (top_k := self.get_top_k()) and self.size:
            raise StoreError("some of these rows were captured with top_k=0; rerun the capture with top_k above 0")
        return top_k

    def read_top_logits(self, k: int | None = None) -> TopLogits:
        """Return the top `k` logits of each row, by default all that are stored."""
        stored_k = self._require_logits()
        if k is not None and k < 1:
            raise StoreError(f"k={k} must be from 1 to {stored_k}")
        ids, logits, logsumexp = (self.read_logit_array(name, k or stored_k) for name in LOGIT_ARRAYS[:3])
        return TopLogits(ids, logits, np.exp(logits - logsumexp))

    def read_next_logprobs(self) -> np.ndarray:
        """Return float32 [rows]: the log-probability of the token after each row, or NaN at a last token."""
        self._require_logits()
        return self.read_logit_array("next_logprob", 1)[:, 0]


def _gather_float32(values: np.ndarray, rows: slice | np.ndarray) -> np.ndarray:
    """Return `values[rows]` as a new float32 array. Rows are gathered in steps that fit in the CPU cache."""
    if isinstance(rows, slice):
        return convert_values(values[rows])
    out, step = np.empty((len(rows), values.shape[1]), np.float32), max(1, _GATHER_VALUES // values.shape[1])
    for start in range(0, len(rows), step):
        convert_values(values[rows[start : start + step]], out[start : start + step])
    return out
