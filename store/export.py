"""Copies a subset of a store into a new store, or into a safetensors file with a Parquet table."""

import json
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl
from polars import selectors as cs

from . import commits, views
from .copying import copy_spans, split_spans
from .errors import translate_os_errors
from .keys import compute_digest
from .records import SELECTED_POSITIONS, CaptureSpec, Dataset, SiteLayer, split_site_layer
from .spool import SpooledTable
from .store import Store
from .token_rows import encode_runs
from .unit_writer import UnitWriter

_UNIT_VALUES = 2**29
_BATCH_VALUES = 2**24


@dataclass(frozen=True)
class Subset:
    """The part of one dataset to export."""

    dataset: Dataset
    capture: CaptureSpec
    """The layers, sites and positions to export."""
    sequences: pl.DataFrame
    """The `sequence_id` of each exported sequence, with its `span_ranges` if `capture` uses them."""
    condition: pl.Expr | None
    """The filter that selects the exported tokens, or None if the whole dataset is exported."""

    @classmethod
    def select(cls, store: Store, dataset: Dataset, capture: CaptureSpec, condition: pl.Expr | None) -> Self:
        token_columns = set(store.tokens(dataset.model, dataset.name).collect_schema()) - set(views.SEQUENCES)
        if condition is not None and token_columns.intersection(condition.meta.root_names()):
            # Equal sequences share activations, so the stored rows cannot show which tokens each sequence exports.
            runs = encode_runs(store.scan_tokens(dataset, condition))
            sequences = runs.group_by("sequence_id", maintain_order=True).agg(span_ranges=pl.struct("first", "stop"))
            capture = capture if capture.has_span_ranges else replace(capture, positions=SELECTED_POSITIONS)
            return cls(dataset, capture, sequences.cast({"span_ranges": views.SPAN_RANGES}), condition)
        rows = store.sequences(dataset.model, dataset.name)
        rows = rows if condition is None else rows.filter(condition)
        sequences = rows.select("sequence_id", *["span_ranges"] if capture.has_span_ranges else []).collect()
        # Filter tokens by sequence id, because an aggregate in `condition` would have another value over token rows.
        has_id = pl.col("sequence_id").is_in(sequences["sequence_id"].implode())
        return cls(dataset, capture, sequences, None if condition is None else has_id)

    @property
    def sample_keys(self) -> pl.Series:
        prefix = views.get_id_prefix(self.dataset.model, self.dataset.name)
        return self.sequences["sequence_id"].str.strip_prefix(prefix).alias("sample_key")

    def filter_rows(self, table: pl.DataFrame) -> pl.DataFrame:
        return table.join(self.sequences, on="sequence_id", how="semi", maintain_order="left")


def export_store(source: Store, output: Store, subsets: Sequence[Subset], on_step: Callable[[], object]) -> list[int]:
    """Commit `subsets` to the empty store `output`, and return the number of exported tokens of each.

    Only the current labels and annotation are copied. Results are not, since their tables describe other rows too.
    """
    models = [source.get_model(name) for name in dict.fromkeys(subset.dataset.model for subset in subsets)]
    for model in models:
        commits.add_model(output, model, source.read_vocabulary(model.name))
    # Datasets with equal weights share draws and use the earliest match, so one table preserves the source's order.
    for weights, model in {model.weights: model for model in models}.items():
        sampled = [
            s for s in subsets if s.dataset.sampling_params and source.get_model(s.dataset.model).weights == weights
        ]
        if sampled:
            is_exported = pl.col("sample_key").is_in(pl.concat(s.sample_keys for s in sampled).implode())
            commits.add_samples(output, weights, source.read_draws(model).filter(is_exported))
    token_counts = []
    for subset in subsets:
        _copy_tables(source, output, subset)
        token_counts.append(_copy_activations(source, output, subset))
        on_step()
    return token_counts


def _copy_tables(source: Store, output: Store, subset: Subset) -> None:
    dataset, parts = subset.dataset, source.iterate_inputs(subset.dataset)
    row_source, content = replace(dataset.source, file=_strip_directory(dataset.source.file)), dataset.content
    if subset.condition is not None:
        parts = _filter_inputs(source, subset, parts)
        content = compute_digest(content, subset.sequences["sequence_id"].to_list())
    table = SpooledTable(parts)
    if table.row_count < source.count_inputs(dataset):  # `problem` would regenerate the prompts that were filtered out.
        row_source = replace(row_source, problem=None)
    exported = replace(dataset, source=row_source, capture=subset.capture, content=content)
    if dataset.steering:
        commits.add_direction(output, source.read_direction(dataset.steering.direction)[0], training_hashes=[])
    commits.add_dataset(output, exported, table)
    if labels := source.get_labels(dataset):
        verdicts = subset.filter_rows(views.concat_tables([source.log.read_table(labels.table)], views.VERDICTS))
        paths = {name: _strip_directory(path) for name in ("function", "file") if (path := labels.labeler.get(name))}
        commits.add_labels(output, exported, verdicts, labels.labeler | paths, labels.study_labeler)
    if exported.problem and (annotation := source.get_annotation(dataset)):
        tokens = subset.filter_rows(source.log.read_table(annotation["table"]))
        commits.add_annotation(output, exported, tokens, annotation["annotator"])


def _strip_directory(path: str) -> str:
    """Return the file name of an absolute `path`, to hide user names. A relative `path` may be a hub id and is kept."""
    return Path(path).name if Path(path).is_absolute() else path


def _filter_inputs(source: Store, subset: Subset, parts: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Keep the texts or prompts of the exported sequences, and replace their `span_ranges`."""
    dataset, rows, key = subset.dataset, subset.sequences, "sequence_id"
    if dataset.sampling_params:
        # Datasets share draws, so each prompt lists the samples that belong to this one.
        samples = source.samples(dataset.model, dataset.name).select(key, "prompt_id", "sample").collect()
        rows, key = samples.join(rows, on=key, maintain_order="left").drop(key), "prompt_id"
        rows = rows.group_by(key).agg(pl.struct(pl.exclude(key)).alias(views.EXPORTED_SAMPLES))
    elif dataset.sampling:
        rows, key = rows.drop(key).hstack([subset.sample_keys]), "sample_key"
    replaced_columns = {"span_ranges", *rows.columns} - {key}
    return (part.drop(replaced_columns, strict=False).join(rows, on=key, maintain_order="left") for part in parts)


def _copy_activations(source: Store, output: Store, subset: Subset) -> int:
    """Copy the tokens that have all site layers of `subset`, and return their number."""
    model, site_layers = source.get_model(subset.dataset.model), subset.capture.site_layers
    source_index, output_index = source.get_activation_index(model.name), output.get_activation_index(model.name)
    token_count = 0
    for tokens in source.iterate_tokens(subset.dataset, ["sequence_id", "position", "tokens_key"], subset.condition):
        tokens = tokens.filter(source.select_rows(tokens).find_complete_rows(site_layers))
        token_count += len(tokens)
        keys = tokens.select("sequence_id", "tokens_key").unique()
        spans = encode_runs(tokens).join(keys, on="sequence_id", maintain_order="left").drop("sequence_id")
        top_k = min(subset.capture.top_k, source_index.select_spans(spans).get_top_k())
        # Skip positions that an equal sequence, in this batch or in an earlier dataset, already provides.
        spans = output_index.remove_complete_positions(spans.unique(maintain_order=True), site_layers, top_k)
        for unit_spans in split_spans(spans, len(site_layers) * model.width, _UNIT_VALUES):
            writer = UnitWriter(output.log, model.weights, model.dtype, site_layers)
            copy_spans(source_index, writer, unit_spans, site_layers, top_k)
            writer.commit()
    return token_count


def export_safetensors(
    source: Store,
    directory: Path,
    subsets: Sequence[Subset],
    site_layers: Sequence[SiteLayer],
    on_step: Callable[[], object],
) -> pl.LazyFrame:
    """Write a float32 tensor `SITE.LAYER` per site layer, and its token rows as `tokens.parquet`. Return those rows."""
    frames = [source.scan_tokens(subset.dataset, subset.condition).select(~cs.nested()) for subset in subsets]
    schema = views.concat_tables([frame.collect_schema().to_frame() for frame in frames], views.TOKEN_ROWS).schema
    tokens = pl.concat([frame.cast({c: schema[c] for c in frame.collect_schema()}) for frame in frames], how="diagonal")
    selection = source.select_rows(tokens)
    for site_layer in site_layers:
        selection.check_site_layer(site_layer)
    with translate_os_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        # The file is written incrementally, because the safetensors library needs all tensors in memory.
        with open(directory / "activations.safetensors", "xb") as file:
            file.write(_encode_safetensors_header(site_layers, selection.size, selection.width))
            for site, layer in map(split_site_layer, site_layers):
                for _, batch in selection.iterate_batches(layer, _BATCH_VALUES // selection.width, site):
                    file.write(np.ascontiguousarray(batch, "<f4").data)
                on_step()
        tokens.sink_parquet(directory / "tokens.parquet")
    return pl.scan_parquet(directory / "tokens.parquet", glob=False)


def _encode_safetensors_header(site_layers: Sequence[SiteLayer], row_count: int, width: int) -> bytes:
    size = row_count * width * 4
    tensors = {
        f"{site}.{layer}": {"dtype": "F32", "shape": [row_count, width], "data_offsets": [i * size, (i + 1) * size]}
        for i, (site, layer) in enumerate(map(split_site_layer, site_layers))
    }
    header = json.dumps(tensors).encode()
    header += b" " * (-len(header) % 8)  # The data is aligned, so that it can be memory-mapped.
    return struct.pack("<Q", len(header)) + header
