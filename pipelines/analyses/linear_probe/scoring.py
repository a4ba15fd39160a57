"""The `score` command: applying a saved probe to stored activations."""

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from .... import probes
from ....store import Dataset, Store
from ....store.views import RESERVED, concat_tables
from ...config.linear_probe import ScoreConfig
from ...errors import InputError
from ...progress import Progress
from ..common.conditions import ANNOTATION_COLUMNS, get_column_names, get_token_condition, parse_condition
from ..common.features import FeatureReader
from ..common.population import Population, select_population
from ..dataset_checks import has_activations, warn_about_dataset, warn_skipped_dataset
from .arm_planning import require_width
from .monitor_metrics import report_monitor_metrics
from .saved_probe import SavedProbe

_SAMPLE_COLUMNS = ("prompt_id", "prompt", "sample")
_OUTPUT_COLUMNS = ("score", "probability", "predicted", "prediction", "flagged", "attention")


def score_datasets(
    store: Store, datasets: list[Dataset], saved: SavedProbe, config: ScoreConfig, progress: Progress
) -> pl.DataFrame:
    """Return a row for each sequence or, with `pool="none"`, for each token.

    Raises:
        InputError: `config` does not fit the probe, or no row of `datasets` can be scored.
    """
    scorer, tables, errors = _Scorer(store, saved, config, progress), [], []
    for dataset in _select_datasets(store, datasets, saved, config, progress):
        try:
            tables.append(scorer.score_dataset(dataset))
        except probes.InsufficientDataError as error:
            errors.append(f"{dataset.name} on {dataset.model}: {error}")
    if not tables:
        raise InputError("; ".join(errors) or "no captured rows match the probe's selection; see `layertap status`")
    for error in errors:
        progress.warn(error)
    return concat_tables(tables, pl.Schema())


def _select_datasets(
    store: Store, datasets: list[Dataset], saved: SavedProbe, config: ScoreConfig, progress: Progress
) -> list[Dataset]:
    """Return the captured datasets of the models in `config.model`, or else of the probe's training model."""
    metadata = saved.metadata
    models = [store.get_model(name) for name in config.model or dict.fromkeys(d.model for d in datasets)]
    for model in (model for model in models if config.model and model.revision != metadata.revision):
        if metadata.layer is None:
            raise InputError(f"a probe on top-k probabilities reads the vocabulary of {metadata.model} only")
        require_width(model, saved.probe.width)
    model_names = {model.name for model in models if config.model or model.revision == metadata.revision}
    if not model_names:
        raise InputError(
            f"the probe was trained on {metadata.model} at {metadata.revision[:8]}, and these activations are of "
            f"{', '.join(f'{model.name} at {model.revision[:8]}' for model in models)}; "
            "capture with the probe's model, or apply it to another with --model NAME"
        )
    selected = []
    for dataset in datasets:
        if dataset.model not in model_names:
            if not config.model:
                warn_skipped_dataset(store, dataset, f"the probe was trained on {metadata.model}", progress)
        elif has_activations(store, dataset):
            selected.append(dataset)
        else:
            warn_skipped_dataset(store, dataset, "it has no activations", progress)
    return selected


class _Scorer:
    def __init__(self, store: Store, saved: SavedProbe, config: ScoreConfig, progress: Progress) -> None:
        metadata = saved.metadata
        if isinstance(saved.probe, probes.AttentionProbe) and (config.aggregate or config.pool in ("last", "mean")):
            raise InputError(
                "an attention probe pools the tokens itself; give neither --aggregate nor --pool last|mean"
            )
        if metadata.layer is None and (config.site or config.aggregate):
            raise InputError("a probe on top-k probabilities takes neither --site nor --aggregate")
        self.store, self.saved, self.progress = store, saved, progress
        self.where, self.site = config.where, config.site or metadata.site
        self.pool: str = "sequence" if config.aggregate else config.pool or metadata.pool
        self.aggregate = (config.aggregate or metadata.aggregate) if self.pool == "sequence" else None

    def score_dataset(self, dataset: Dataset) -> pl.DataFrame:
        store, metadata, progress = self.store, self.saved.metadata, self.progress
        warn_about_dataset(store, dataset, progress)
        training_filter, where = self._resolve_filters(dataset)
        sequence_columns = store.sequences(dataset.model, dataset.name).collect_schema()
        id_columns = ["position", "token"] if self.pool == "none" else ["text"]
        input_columns = [name for name in sequence_columns if name == "label" or name not in RESERVED]
        input_columns += _SAMPLE_COLUMNS if dataset.sampling else ()
        population = select_population(store, dataset, where, self.pool, [*id_columns, *input_columns], None)
        if population.left_out:
            (progress.note if self.where else progress.warn)(f"{dataset.name}: no score for {population.left_out}")

        mean = 0
        if metadata.center:  # Average over all sequences, so that a score does not depend on `where`.
            all_rows = select_population(store, dataset, training_filter, metadata.pool, [], None)
            mean = self._create_reader(all_rows).compute_mean(metadata.layer, self.saved.token_ids)
        outputs = self._compute_outputs(population, mean)
        # The threshold is valid only if the pool, aggregation, site and token selection equal the calibration's.
        token_condition = get_token_condition(self.where, bool(dataset.problem)) or training_filter
        settings = self.pool, self.aggregate, self.site, token_condition
        calibrated = metadata.pool, metadata.aggregate, metadata.site, self._get_training_filter(dataset)
        if metadata.threshold is not None:
            if settings == calibrated and population.token_scope == metadata.token_scope:
                outputs = outputs.with_columns(flagged=pl.col("score") > metadata.threshold)
                report_monitor_metrics(dataset, population.examples, outputs["score"].to_numpy(), self.saved, progress)
            else:
                progress.note(
                    f"{dataset.name}: nothing is flagged, since the threshold is for the training settings "
                    f"({metadata.token_scope}), and these scores are of {population.description}"
                )
        description = population.description
        description += f", token scores aggregated by {self.aggregate}" if self.aggregate else ""
        outputs = outputs.with_columns(population=pl.lit(description + (", centred" if metadata.center else "")))
        rows = population.examples.with_columns(model=pl.lit(dataset.model), dataset=pl.lit(dataset.name))
        table = rows.select("model", "dataset", "sequence_id", *id_columns).hstack(outputs)
        return _append_input_columns(table, rows.select(input_columns))

    def _get_training_filter(self, dataset: Dataset) -> str | None:
        """Return the token terms of the probe's `where`."""
        has_annotation = self.saved.metadata.has_annotation
        if has_annotation is None:  # Files of earlier releases omit it. Assume that the names mean those of `dataset`.
            sequence_columns = self.store.sequences(dataset.model, dataset.name).collect_schema()
            has_annotation = ANNOTATION_COLUMNS.isdisjoint(sequence_columns)
        return get_token_condition(self.saved.metadata.where, has_annotation)

    def _resolve_filters(self, dataset: Dataset) -> tuple[str | None, str | None]:
        """Return the token terms of the probe's `where` (None if no token matches), and the filter of scored rows."""
        parse_condition(self.where, get_column_names(self.store, dataset))
        training_filter = self._get_training_filter(dataset)
        selects_tokens = get_token_condition(self.where, bool(dataset.problem)) is not None
        if training_filter and not _has_tokens(self.store, dataset, training_filter):
            if not selects_tokens:
                self.progress.warn(
                    f"the probe was trained on rows where {training_filter}, and {dataset.name} has no such token, "
                    "so its default tokens are scored"
                )
            training_filter = None
        if not training_filter or selects_tokens:
            return training_filter, self.where
        return training_filter, f"({training_filter}) AND ({self.where})" if self.where else training_filter

    def _create_reader(self, population: Population) -> FeatureReader:
        layer, stored_layers = self.saved.metadata.layer, population.selection.get_layers(self.site)
        if layer is not None and layer not in stored_layers:
            raise probes.InsufficientDataError(
                f"the probe reads layer={layer} of site={self.site}, which was not captured (available: "
                f"{stored_layers}); rerun capture with --layers {layer} --sites {self.site}"
            )
        return FeatureReader(population.selection, population.token_counts, self.saved.metadata.top_k, self.site)

    def _compute_outputs(self, population: Population, mean: Any) -> pl.DataFrame:
        metadata, probe = self.saved.metadata, self.saved.probe
        is_attention, scores, attention = isinstance(probe, probes.AttentionProbe), [], []
        if self.aggregate:
            probe = probes.AggregatingProbe(probe, self.aggregate)
        reader = self._create_reader(population)
        if is_attention:  # A token's attention depends on its whole sequence, even if each token is an example.
            sequence_indices = population.examples["sequence_id"].rle_id().to_numpy()
            reader = replace(reader, token_counts=np.bincount(sequence_indices, reader.token_counts).astype(np.intp))
        for batch in reader.iter_batches():
            if not (is_attention or self.aggregate):
                scores.append(probe.decision_function(batch.read(metadata.layer, self.saved.token_ids) - mean))
                continue
            tokens = probes.TokenSequences.from_array(batch.read_tokens(metadata.layer) - mean, batch.token_counts)
            if isinstance(probe, probes.AttentionProbe) and self.pool == "none":
                scores.append(probe.score_tokens(tokens))
                attention.append(probe.compute_attention(tokens))
            else:
                scores.append(probe.decision_function(tokens))
        outputs = _build_score_columns(np.concatenate(scores), metadata.classes)
        if self.aggregate:  # The decision boundary was fitted to token scores, so it is invalid for aggregated ones.
            outputs = outputs.drop("probability", "predicted", strict=False)
        return outputs.with_columns(attention=np.concatenate(attention)) if attention else outputs


def _build_score_columns(scores: np.ndarray, classes: list[str] | None) -> pl.DataFrame:
    if classes is None:
        return pl.DataFrame({"prediction": scores})
    probabilities = probes.scores_to_probabilities(scores)
    if scores.ndim == 1:
        columns = {"score": scores, "probability": probabilities}
    else:
        columns = {f"probability_{name}": probabilities[:, index] for index, name in enumerate(classes)}
    return pl.DataFrame(columns | {"predicted": pl.Series(classes).gather(probes.scores_to_predictions(scores))})


def _append_input_columns(table: pl.DataFrame, inputs: pl.DataFrame) -> pl.DataFrame:
    """Append `inputs` to `table`. An input column that has the name of an output column gets the prefix `input_`."""
    output_names = {*table.columns, *_OUTPUT_COLUMNS}
    for name in [name for name in inputs.columns if name in output_names]:
        new_name = name
        while new_name in output_names or new_name in inputs.columns:
            new_name = f"input_{new_name}"
        inputs = inputs.rename({name: new_name})
    return table.hstack(inputs)


def _has_tokens(store: Store, dataset: Dataset, where: str) -> bool:
    condition = pl.sql_expr(where)
    if not set(condition.meta.root_names()) <= set(get_column_names(store, dataset)):
        return False
    return any(len(rows) for rows in store.iterate_tokens(dataset, ["sequence_id"], condition))
