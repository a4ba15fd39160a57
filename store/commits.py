"""One function for each kind of commit. Activations are committed by `unit_writer`."""

from typing import Any

import numpy as np
import polars as pl

from . import views
from .analysis_versions import get_analysis_version
from .keys import compute_digest
from .records import Dataset, Model, TableReference
from .spool import SpooledTable
from .store import Store


def add_model(store: Store, model: Model, vocabulary: pl.DataFrame) -> None:
    store.log.commit("model", **model.to_record(), vocabulary=store.log.write_table(vocabulary))


def add_dataset(store: Store, dataset: Dataset, rows: pl.DataFrame | SpooledTable) -> None:
    """Commit a version of a dataset. Large tables of texts are stored as `parts`, and `table` is then their index."""
    rows = rows if isinstance(rows, SpooledTable) else SpooledTable([rows])
    if dataset.sampling or len(rows.part_readers) == 1:
        store.log.commit("dataset", **dataset.to_record(), table=store.log.write_table(pl.concat(rows.iterate_parts())))
        return
    indexes = [
        part.select("sequence_id", "tokens_key", n_tokens=pl.col("token_ids").list.len().cast(pl.Int64))
        for part in rows.iterate_parts(["sequence_id", "tokens_key", "token_ids"])
    ]
    references = store.backend.map(store.log.write_part, rows.part_readers)
    parts = [reference | {"rows": len(index)} for reference, index in zip(references, indexes, strict=True)]
    store.log.commit("dataset", **dataset.to_record(), table=store.log.write_table(pl.concat(indexes)), parts=parts)


def add_direction(store: Store, vector: np.ndarray, training_hashes: list[str]) -> str:
    """Store a steering direction (float32 [width]) unless it is stored, and return its content-derived key.

    `training_hashes` identify the texts that it was fitted on, and are added to those that are already stored.
    """
    vector = np.asarray(vector, "<f4")
    key = compute_digest(vector.tobytes().hex())
    stored_hashes = store.read_direction(key)[1] if store.log.records("direction", key=key) else None
    hashes = list(dict.fromkeys([*(stored_hashes or ()), *training_hashes]))
    if hashes != stored_hashes:
        table = pl.DataFrame({"vector": [vector.tolist()], "training_hashes": [hashes]}, views.DIRECTION)
        store.log.commit("direction", key=key, table=store.log.write_table(table))
    return key


def add_samples(store: Store, weights: str, draws: pl.DataFrame | list[dict[str, Any]]) -> None:
    frame = draws if isinstance(draws, pl.DataFrame) else pl.DataFrame(draws, schema=views.DRAWS)
    table = store.log.write_table(views.concat_tables([frame], views.DRAWS))
    store.log.commit("samples", weights=weights, table=table)


def add_labels(
    store: Store,
    dataset: Dataset,
    verdicts: pl.DataFrame | TableReference,
    labeler: dict[str, Any],
    study_labeler: str | None,
) -> None:
    """Commit the dataset's current labels. `verdicts` is a row per sample, or an earlier label version's table."""
    if isinstance(verdicts, pl.DataFrame):
        verdicts = store.log.write_table(verdicts.select(*views.VERDICTS).cast(views.VERDICTS))
    fields = {"model": dataset.model, "dataset": dataset.name, "labeler": labeler, "study_labeler": study_labeler}
    store.log.commit("labels", **fields, table=verdicts)


def add_annotation(store: Store, dataset: Dataset, tokens: pl.DataFrame, annotator: dict[str, Any]) -> None:
    """Commit `tokens` as the current token annotation of `dataset`."""
    table = store.log.write_table(tokens.select(*views.ANNOTATION).cast(views.ANNOTATION))
    store.log.commit("annotation", model=dataset.model, dataset=dataset.name, annotator=annotator, table=table)


def add_result(
    store: Store, key: str, settings: dict[str, Any], inputs: list[dict[str, Any]], tables: dict[str, pl.DataFrame]
) -> int:
    """Commit a result that replaces any with this `key`, and return its number. `tables` must contain "results"."""
    for state in inputs:
        store.check_current(state["model"], state["dataset"], state["content"])
    references = {name: store.log.write_table(table) for name, table in tables.items()}
    version = get_analysis_version(settings)
    return store.log.commit("result", key=key, settings=settings, version=version, inputs=inputs, tables=references)


def add_study(store: Store, study: dict[str, Any]) -> None:
    """Record a resolved study, unless it equals the last one recorded."""
    if [record["study"] for record in store.log.records("study")[-1:]] != [study]:
        store.log.commit("study", study=study)
