"""Copies stored rows into a new unit, bit for bit."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from .activations import ActivationIndex
from .ranges import split_by_total
from .records import SiteLayer, split_site_layer
from .unit_writer import UnitWriter
from .units import LOGIT_ARRAYS, SPANS, Span

_BATCH_VALUES = 2**26


def split_spans(spans: pl.DataFrame, values_per_row: int, target_values: int) -> list[pl.DataFrame]:
    """Split `spans` (tokens_key, first, stop) into consecutive frames of about `target_values` array elements."""
    value_counts = (spans["stop"] - spans["first"]).to_numpy() * values_per_row
    return [spans[rows] for rows in split_by_total(value_counts, target_values)]


def copy_spans(
    source: ActivationIndex, writer: UnitWriter, spans: pl.DataFrame, site_layers: Sequence[SiteLayer], top_k: int
) -> None:
    """Append `site_layers` and the top `top_k` logits of `spans` to `writer`, in batches of bounded size."""
    for batch in split_spans(spans, len(site_layers) * source.width + 2 * top_k, _BATCH_VALUES):
        selection = source.select_spans(batch)
        values = np.empty((len(site_layers), selection.size, source.width), selection.units[0].activation_layout.dtype)
        for (site, layer), out in zip(map(split_site_layer, site_layers), values, strict=True):
            selection.read_activations(layer, site, out)
        top_ids, top_logits, logsumexp, next_logprob = (selection.read_logit_array(n, top_k) for n in LOGIT_ARRAYS)
        batch_spans = list(map(Span._make, batch.select(SPANS.names()).iter_rows()))
        writer.append(batch_spans, values, top_ids, top_logits, logsumexp[:, 0], next_logprob[:, 0])
