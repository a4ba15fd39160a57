"""Exports samples for an external judge, and reads the labels that it returns."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from ...store import Dataset, Store
from ...store.views import LABELS, get_id_prefix
from ..datasets.columns import normalize_classes
from ..datasets.table import read_table
from ..errors import InputError
from ..progress import Progress
from .labeler import MAX_CLASS_NAME_LENGTH, is_class_name

_MISSING_VALUE = r"(?i)^(#?n/?a|<na>|nan|null)?$"
"""The spellings of a missing value in R, pandas and spreadsheets."""


@dataclass(frozen=True)
class LabelFile:
    name: str
    sha256: str
    labels: pl.DataFrame
    """sequence_id and label: one row for each labelled sample."""


def build_export_table(store: Store, datasets: list[Dataset], unlabelled_only: bool) -> pl.DataFrame:
    """Return a row for each sample with an empty `label` column. Optional columns without any value are omitted."""
    columns = ["sequence_id", "model", "dataset", "prompt", "sample", "text", "truncated", "gold_text", "label"]
    with store.log.snapshot():
        samples = pl.concat([store.samples(d.model, d.name).select(columns) for d in datasets]).collect()
    if unlabelled_only:
        samples = samples.filter(pl.col("label").is_null())
    samples = samples.rename({"text": "completion", "gold_text": "gold", "label": "current_label"})
    empty_columns = [name for name in ("gold", "current_label") if samples[name].is_null().all()]
    return samples.drop(empty_columns).with_columns(label=pl.lit(None, pl.String))


def read_label_file(store: Store, path: Path, label_column: str, progress: Progress) -> LabelFile:
    """Read `sequence_id` and `label_column`. Rows with an empty label are skipped.

    Raises `InputError` for an id that the store never contained, and for an id with two different labels.
    """
    table = read_table(path, "sequence_id", optional=[label_column])
    unit = table.locations.unit
    if label_column in table.nested:
        raise InputError(f"{path}: the column {label_column!r} contains lists or objects; use one class name per row")
    rows = table.frame.select(
        pl.col("sequence_id").str.strip_chars(),
        label=pl.col(label_column).str.strip_chars(),
        line=table.locations.numbers,
    ).filter(~pl.col("label").str.contains(_MISSING_VALUE))
    if rows.is_empty():
        raise InputError(f"{path}: the column {label_column!r} has no label; fill it in, or pass --label-column")
    if len(invalid := rows.filter([not is_class_name(label) for label in rows["label"]])):
        raise InputError(
            f"{path}, {unit} {invalid['line'][0]}: the label {invalid['label'][0][:40]!r} is not a class name "
            f"(one line of at most {MAX_CLASS_NAME_LENGTH} characters); put explanations in another column"
        )
    rows = _drop_superseded(store, rows, path, unit, progress)
    rows = rows.with_columns(normalize_class_names(rows["label"], progress))
    rows = rows.unique(["sequence_id", "label"], keep="first", maintain_order=True)
    if len(conflicts := rows.filter(pl.col("sequence_id").is_duplicated())):
        first, second = conflicts.filter(sequence_id=conflicts["sequence_id"][0]).head(2).iter_rows(named=True)
        raise InputError(
            f"{path}: sequence_id {first['sequence_id']} has the label {first['label']!r} on {unit} {first['line']} "
            f"and {second['label']!r} on {unit} {second['line']} (samples with conflicting labels: "
            f"{conflicts['sequence_id'].n_unique():,}); keep one label per sample"
        )
    return LabelFile(path.name, hashlib.sha256(path.read_bytes()).hexdigest(), rows.drop("line"))


def normalize_class_names(labels: pl.Series, progress: Progress) -> pl.Series:
    """Merge spellings of one class: letter case, `2` and `2.0`, yes/true/1, and variants of the built-in labels."""
    label, key = pl.col("label"), pl.col("label").str.to_lowercase()
    builtin_key = key.str.replace(r"[- ]", "_")
    normalized = (
        normalize_classes(labels)
        .to_frame("label")
        .select(label=pl.when(builtin_key.is_in(LABELS)).then(builtin_key).otherwise(label))
        .select(label.mode().max().over(key))
        .to_series()
    )
    if renamed := sorted({(old, new) for old, new in zip(labels, normalized, strict=True) if old != new}):
        progress.note("class names were normalized: " + ", ".join(f"{old!r} -> {new!r}" for old, new in renamed[:10]))
    return normalized


def _drop_superseded(store: Store, rows: pl.DataFrame, path: Path, unit: str, progress: Progress) -> pl.DataFrame:
    """Return the `rows` of current samples. Warn about replaced samples, and raise `InputError` for unknown ids."""
    is_current = pl.col("sequence_id").is_in(store.samples().select("sequence_id").collect().to_series().implode())
    if (other_rows := rows.filter(~is_current)).is_empty():
        return rows
    unknown = other_rows
    for dataset in store.list_datasets():
        sample_keys = store.read_draws(store.get_model(dataset.model))["sample_key"]
        drawn_ids = get_id_prefix(dataset.model, dataset.name) + sample_keys
        unknown = unknown.filter(~pl.col("sequence_id").is_in(drawn_ids.implode()))
    if len(unknown):
        raise InputError(
            f"{path}, {unit} {unknown['line'][0]}: {store.path} has no sample with sequence_id "
            f"{unknown['sequence_id'][0][:60]!r} (unknown ids: {len(unknown):,} of {len(rows):,}); "
            "use the ids that `layertap export-samples` writes for this store"
        )
    progress.warn(
        f"{path}: skipped {len(other_rows):,} rows (the first on {unit} {other_rows['line'][0]}) whose samples were "
        "replaced after the export, such as by a change of k or max_new_tokens"
    )
    return rows.filter(is_current)
