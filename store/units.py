"""A unit is one Zarr group of activations, committed by one log record."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from .backends.base import Backend
from .records import RESIDUAL, SITES, Record, SiteLayer, make_site_layer, split_site_layer
from .shards import ArrayLayout, get_shard_name, is_contiguous, read_row_blocks

SITE_ARRAYS = {site: f"{site}s" for site in SITES}
LOGIT_ARRAYS = ("top_ids", "top_logits", "logsumexp", "next_logprob")
SPANS = pl.Schema({"tokens_key": pl.String, "first": pl.Int64, "stop": pl.Int64})
MAX_KEY_BYTES = 32
_PACKED_SPAN = np.dtype([("tokens_key", f"S{MAX_KEY_BYTES}"), ("first", "i4"), ("stop", "i4")])


class Span(NamedTuple):
    """Positions `first` to `stop - 1` of the sequence with this key."""

    tokens_key: str
    first: int
    stop: int


def pack_spans(spans: Iterable[Sequence[object]]) -> np.ndarray:
    """Return a record's `spans` as a structured array: 40 bytes per span, a fifth of their size as Python lists."""
    return np.array(list(map(tuple, spans)), _PACKED_SPAN)


def read_spans(records: Sequence[Record]) -> pl.DataFrame:
    """Return the packed spans of `activations` records as one table with the schema SPANS."""
    array = np.concatenate([pack_spans([]), *(record["spans"] for record in records)])
    # Convert the keys in chunks to limit memory, because `tolist` creates a Python object for each key.
    chunks = np.array_split(array["tokens_key"], len(array) // 2**16 + 1)
    keys = pl.concat([pl.Series(chunk.tolist(), dtype=pl.Binary) for chunk in chunks], rechunk=True)
    return pl.DataFrame({"tokens_key": keys, "first": array["first"], "stop": array["stop"]}).cast(SPANS)


@dataclass(frozen=True)
class Unit:
    backend: Backend
    name: str
    layers_by_site: dict[str, list[int]]
    arrays: dict[str, ArrayLayout]

    @classmethod
    def from_record(cls, backend: Backend, record: Record) -> Unit:
        arrays = {name: ArrayLayout(**layout) for name, layout in record["arrays"].items()}
        return cls(backend, record["path"], {RESIDUAL: record["layers"], **record.get("sites", {})}, arrays)

    @property
    def site_layers(self) -> tuple[SiteLayer, ...]:
        return tuple(make_site_layer(site, layer) for site, layers in self.layers_by_site.items() for layer in layers)

    @property
    def top_k(self) -> int:
        return self.arrays["top_ids"].width if "top_ids" in self.arrays else 0

    @property
    def activation_layout(self) -> ArrayLayout:
        """The layout of any site's array: they differ only in their number of layers."""
        return next(self.arrays[name] for name in SITE_ARRAYS.values() if name in self.arrays)

    def find_shard(self, site_layer: SiteLayer) -> tuple[str, int] | None:
        """Return the array that contains `site_layer` and the index on its first axis, or None."""
        site, layer = split_site_layer(site_layer)
        layers = self.layers_by_site.get(site, ())
        return (SITE_ARRAYS[site], layers.index(layer)) if layer in layers else None

    def read_into(self, out: np.ndarray, array: str, index: int, sources: np.ndarray, targets: np.ndarray) -> None:
        """Set `out[targets] = array[index, sources]`, truncated to the width of `out` and converted to its dtype."""
        order = np.argsort(sources, kind="stable")
        sources, targets = sources[order], targets[order]
        shard, is_slice = f"{self.name}/{get_shard_name(array, index)}", is_contiguous(targets)
        for block, values in read_row_blocks(self.backend, shard, self.arrays[array], sources):
            values = values[:, : out.shape[1]]
            if is_slice:
                convert_values(values, out[targets[block.start] : targets[block.stop - 1] + 1])
            else:
                out[targets[block]] = values if values.dtype == out.dtype else convert_values(values)


def convert_values(values: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Copy stored values into `out`, by default a new float32 array. uint16 stores the bits of bfloat16."""
    out = np.empty(values.shape, np.float32) if out is None else out
    if values.dtype == np.uint16 and out.dtype == np.float32:  # A bfloat16 is the upper half of a float32.
        np.left_shift(values, 16, out=out.view(np.uint32), dtype=np.uint32)
    else:
        out[:] = values
    return out
