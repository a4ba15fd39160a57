"""The read API of a store: tables, arrays and results."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from . import positions, views
from .activations import ActivationIndex
from .analysis_versions import has_current_version
from .catalog import Catalog, in_snapshot
from .errors import StoreError
from .keys import compute_digest
from .ranges import take_values
from .records import RESIDUAL, Dataset, Model, Record, SiteLayer
from .scans import scan_views
from .selection import Selection, TopLogits
from .sequence_view import SequenceTable, SequenceView
from .token_rows import TokenRows, encode_runs, regroup_by_sequence
from .token_view import TokenView


class Store(Catalog):
    """Samples, labels, activations and results, in a directory or on S3. Each read sees the latest commit."""

    def _get_dataset_record(self, dataset: Dataset) -> Record:
        return self.log.records("dataset", model=dataset.model, name=dataset.name, content=dataset.content)[-1]

    def iterate_inputs(self, dataset: Dataset, columns: list[str] | None = None) -> Iterator[pl.DataFrame]:
        """Yield the parts of a dataset's table as it was committed: its texts, or its prompts."""
        record = self._get_dataset_record(dataset)
        if "parts" in record:
            yield from (pl.read_parquet(self.log.read_part(part), columns=columns) for part in record["parts"])
        else:
            yield self.log.read_table(record["table"]).select(columns or pl.all())

    def read_inputs(self, dataset: Dataset) -> pl.DataFrame:
        """Return all of `iterate_inputs` in memory."""
        return pl.concat(self.iterate_inputs(dataset))

    def count_inputs(self, dataset: Dataset) -> int:
        return len(self.log.read_table(self._get_dataset_record(dataset)["table"]))

    def read_draws(self, model: Model) -> pl.DataFrame:
        """Return every sample drawn from these weights, under any settings, oldest first."""
        references = [record["table"] for record in self.log.records("samples", weights=model.weights)]
        return views.concat_tables(list(self.backend.map(self.log.read_table, references)), views.DRAWS)

    @in_snapshot
    def read_vocabulary(self, model: str) -> pl.DataFrame:
        """Return the model's vocabulary, with the columns token_id, token and is_special."""
        return self.log.read_table(self.log.records("model", name=self.get_model(model).name)[-1]["vocabulary"])

    def read_direction(self, key: str) -> tuple[np.ndarray, list[str]]:
        """Return a steering direction (float32 [width]) and the hashes of the texts that it was fitted on."""
        if not (records := self.log.records("direction", key=key)):
            raise StoreError(
                f"{self.path} has no direction {key!r}; rerun the command with its --steer or --ablate file"
            )
        table = self.log.read_table(records[-1]["table"])
        return table["vector"][0].to_numpy(writable=True), table["training_hashes"][0].to_list()

    @in_snapshot
    def get_activation_index(self, model: str) -> ActivationIndex:
        record = self.get_model(model)
        return self._get_cached(
            ("activations", model, record.weights),
            lambda: ActivationIndex(self.backend, self.list_units(weights=record.weights), record.width),
            get_version=lambda: [unit["number"] for unit in self.list_units(weights=record.weights)],
        )

    def _get_sequence_table(self, dataset: Dataset) -> SequenceTable:
        def build_table() -> SequenceTable:
            if dataset.sampling:
                return SequenceTable.from_frame(self._build_sample_view(dataset))
            if "parts" in (record := self._get_dataset_record(dataset)):
                return SequenceTable.from_parts(self.log, dataset, record)
            return SequenceTable.from_frame(views.add_dataset_columns(dataset, self.read_inputs(dataset)))

        get_version = None if dataset.sampling else lambda: self._get_dataset_record(dataset)["number"]
        return self._get_cached(("sequences", dataset.model, dataset.name, dataset.content), build_table, get_version)

    def _build_sample_view(self, dataset: Dataset) -> pl.DataFrame:
        rows, labels = self.read_inputs(dataset), self.get_labels(dataset)
        if dataset.sampling_params:
            rows = views.select_draws(dataset.sampling_params, rows, self.read_draws(self.get_model(dataset.model)))
        verdicts = self.log.read_table(labels.table) if labels else views.VERDICTS.to_frame()
        return views.build_sample_view(dataset, rows, verdicts, labels)

    @in_snapshot
    def _get_sequence_view(self, dataset: Dataset) -> SequenceView:
        return SequenceView(self._get_sequence_table(dataset), self.get_activation_index(dataset.model))

    def _get_token_view(self, dataset: Dataset, with_sequence_columns: bool) -> TokenView:
        annotation = None
        if dataset.problem:
            record = self.get_annotation(dataset)
            annotation = self.log.read_table(record["table"]) if record else views.ANNOTATION.to_frame()
        vocabulary = self.read_vocabulary(dataset.model)
        return TokenView(dataset, self._get_sequence_view(dataset), vocabulary, annotation, with_sequence_columns)

    @in_snapshot
    def sequences(self, model: str | None = None, dataset: str | None = None) -> pl.LazyFrame:
        """Return a row for each text and each sample of `model` and `dataset`, with the user's columns."""
        return scan_views(list(map(self._get_sequence_view, self.list_datasets(model, dataset))), views.SEQUENCES)

    @in_snapshot
    def samples(self, model: str | None = None, dataset: str | None = None) -> pl.LazyFrame:
        """Return a row for each prompt and sample index of `model` and `dataset`, with its current label."""
        datasets = [entry for entry in self.list_datasets(model, dataset) if entry.sampling]
        return scan_views(list(map(self._get_sequence_view, datasets)), views.SAMPLES)

    @in_snapshot
    def tokens(
        self, model: str | None = None, dataset: str | None = None, *, with_sequence_columns: bool = False
    ) -> pl.LazyFrame:
        """Return a row for each captured token of `model` and `dataset`, with annotation columns for a `problem`.

        `with_sequence_columns` adds the columns of `sequences`. Filters on those, on `sequence_id` and on `is_last`
        are applied before sequences are expanded into tokens.
        """
        if not (datasets := self.list_datasets(model, dataset)):
            raise StoreError(f"{self.path} has no datasets; run `layertap capture` or `sample` first")
        return scan_views([self._get_token_view(d, with_sequence_columns) for d in datasets], views.TOKEN_ROWS)

    @in_snapshot
    def scan_tokens(self, dataset: Dataset, condition: pl.Expr | None = None) -> pl.LazyFrame:
        """Return the tokens of this version of a dataset that meet `condition`, with their sequences' columns."""
        tokens = scan_views([self._get_token_view(dataset, with_sequence_columns=True)], views.TOKEN_ROWS)
        return tokens if condition is None else tokens.filter(condition)

    def iterate_tokens(
        self, dataset: Dataset, columns: Sequence[str], condition: pl.Expr | None = None
    ) -> Iterator[pl.DataFrame]:
        """Yield `columns` of `scan_tokens` as bounded, non-empty frames, none of which splits a sequence."""
        tokens = self.scan_tokens(dataset, condition).select(*dict.fromkeys(["sequence_id", *columns]))
        return (frame.select(list(dict.fromkeys(columns))) for frame in regroup_by_sequence(tokens.collect_batches()))

    def iterate_missing_captures(
        self, dataset: Dataset, with_tokens: bool = True
    ) -> Iterator[tuple[tuple[SiteLayer, ...], pl.DataFrame]]:
        """Yield bounded frames of the sequences with missing activations, each with the missing site layers.

        The columns are sequence_id, tokens_key, n_tokens, token_ids if `with_tokens`, and `ranges`: the ascending
        positions to capture, as a list of (first, stop).
        """
        # Format 1 requires every span to end at the last token, so a partly stored range is captured again in full.
        skip_stored = self.format_version > 1
        return positions.iterate_missing_captures(dataset, self._get_sequence_view(dataset), with_tokens, skip_stored)

    def select_rows(self, rows: TokenRows) -> Selection:
        """Locate token rows (`sequence_id`, `position`) once, to read several layers of them.

        Raises StoreError unless all rows belong to one model and have been captured.
        """
        return self.select_runs(encode_runs(rows))

    @in_snapshot
    def select_runs(self, runs: pl.DataFrame) -> Selection:
        """Like `select_rows`, for the result of `encode_runs`."""
        ids, key_indices, keys, models = runs["sequence_id"], np.full(len(runs), -1), [], set()
        # A sequence id starts with its dataset's prefix. Searching that dataset first avoids loading the others.
        first_id = ids[0] if len(ids) else ""
        for dataset in sorted(self.list_datasets(), key=lambda d: views.get_id_prefix(d.model, d.name) not in first_id):
            if (key_indices >= 0).all():
                break
            table = self._get_sequence_table(dataset)
            queries, matches = table.id_index.find(ids)
            if len(queries):
                key_indices[queries] = sum(map(len, keys)) + np.arange(len(queries))
                keys.append(take_values(table.resident["tokens_key"], matches))
                models.add(dataset.model)
        if (is_unknown := key_indices < 0).any():
            unknown = runs.filter(is_unknown)
            raise StoreError(
                f"{(unknown['stop'] - unknown['first']).sum():,} rows belong to sequences that are in no current "
                f"dataset of {self.path}, such as sequence_id={unknown['sequence_id'][0]!r}"
            )
        if len(models) > 1:
            raise StoreError(f"the rows belong to several models ({', '.join(sorted(models))}); filter to one")
        tokens_keys = take_values(pl.concat(keys), key_indices) if keys else ids
        index = self.get_activation_index(models.pop() if models else self.list_models()[0].name)
        return index.select_spans(runs.hstack([tokens_keys.alias("tokens_key")]))

    def read_activations(self, rows: TokenRows, layer: int | Iterable[int], site: str = RESIDUAL) -> np.ndarray:
        """Read the activations of token rows.

        Args:
            rows: Rows of `tokens()`, of one model. Only `sequence_id` and `position` are used.
                Collect a join first, since its row order is not reproducible.
            layer: A layer or a list of layers. Layer 0 is the input to the first block, and layer i belongs to block i.
            site: `residual`, or what a block adds to it: `attention_output` or `mlp_output`.

        Returns:
            float32 [rows, width] in the order of `rows`, or [layers, rows, width] for a list of layers.

        Raises:
            StoreError: A row was not captured at this layer and site.
        """
        selection = self.select_rows(rows)
        if not isinstance(layer, Iterable):
            return selection.read_activations(layer, site)
        layers = list(layer)
        out = np.empty((len(layers), selection.size, selection.width), np.float32)
        for index, layer_out in zip(layers, out, strict=True):
            selection.read_activations(index, site, layer_out)
        return out

    def residuals(self, rows: TokenRows, layer: int | Iterable[int]) -> np.ndarray:
        """`read_activations` at the site `residual`."""
        return self.read_activations(rows, layer)

    def residual_batches(
        self,
        rows: TokenRows,
        layer: int,
        size: int = 16_384,
        shuffle: bool = False,
        seed: int = 0,
        *,
        site: str = RESIDUAL,
        return_indices: bool = False,
    ) -> Iterator[Any]:
        """Yield `read_activations(rows, layer, site)` in batches of `size` rows, in bounded memory and with read-ahead.

        Each row is yielded once: in the order of `rows`, or with `shuffle` in an order that `seed` determines.
        With `return_indices`, each item is a pair of indices into `rows` (int64 [batch]) and the batch.
        """
        batches = self.select_rows(rows).iterate_batches(layer, size, site, shuffle, seed)
        return batches if return_indices else (activations for _, activations in batches)

    def top_logits(self, rows: TokenRows, k: int | None = None) -> TopLogits:
        """Return the `k` most likely next tokens at `rows`: `.ids`, `.logits` and `.probs`, each [rows, k]."""
        return self.select_rows(rows).read_top_logits(k)

    @in_snapshot
    def get_dataset_state(self, dataset: Dataset) -> dict[str, Any]:
        """Return everything that a result on this dataset depends on. If it changes, the result is stale."""
        labels, view = self.get_labels(dataset), self._get_sequence_view(dataset)
        row_counts = self._get_cached(
            ("row_counts", dataset.model, dataset.name, dataset.content),
            lambda: view.index.count_rows(view.table.resident["tokens_key"]),
        )
        state: dict[str, Any] = {
            "model": dataset.model,
            "dataset": dataset.name,
            "content": dataset.content,
            "labels": labels.table["path"] if labels else None,
            "capture": compute_digest(dataset.capture.to_record(), row_counts),
        }
        if annotation := self.get_annotation(dataset):
            state["annotation"] = annotation["table"]["path"]
        # A repair makes results stale if it lost samples (new ones may differ) or a record (its content is unknown).
        loss_numbers = [record["number"] for record in self.log.records("repair") if record["records"]]
        if dataset.sampling_params:
            samples = self.log.records("samples", weights=self.get_model(dataset.model).weights)
            loss_numbers += [record["number"] for record in samples if record["table"]["path"] in self.log.lost_tables]
        return state | ({"losses": loss_numbers} if loss_numbers else {})

    @in_snapshot
    def is_stale(self, result: Record) -> bool:
        datasets = {(dataset.model, dataset.name): dataset for dataset in self.list_datasets()}
        states = {(state["model"], state["dataset"]): state for state in result["inputs"]}
        return not has_current_version(result) or any(
            key not in datasets or self.get_dataset_state(datasets[key]) != state for key, state in states.items()
        )

    @in_snapshot
    def results(self, *numbers: int) -> pl.LazyFrame:
        """Return the results table: the latest rows of each analysis, or those with these `result` numbers."""
        records = [record for number in numbers for record in self.log.records("result", number=number)]
        frames = [
            self.log.read_table(record["tables"]["results"]).with_columns(
                result=pl.lit(record["number"], pl.Int64), stale=pl.lit(self.is_stale(record))
            )
            for record in (records if numbers else self.list_latest_results())
        ]
        return views.concat_tables(frames, pl.Schema({**views.RESULTS, "result": pl.Int64, "stale": pl.Boolean})).lazy()

    def details(self, result: int, table: str = "scores") -> pl.DataFrame:
        """Return a `table` of the result with the number `result`, such as its per-example scores."""
        records = self.log.records("result", number=result)
        if not records or table not in records[0]["tables"]:
            raise StoreError(f"{self.path} has no table {table!r} for result {result}; see store.results()")
        return self.log.read_table(records[0]["tables"][table])
