"""Commits a label version from a labeler, from a file or from an earlier version. No model is loaded."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import polars as pl

from ...cluster import Executor
from ...store import Dataset, Store, commits
from ...store.keys import compute_digest
from ...store.views import DEFAULT_PAIR, LABELS, VERDICTS, ClassPair, get_pair
from ..answers.gold import get_gold_value
from ..config.base import validate_config
from ..config.study import LabelerConfig
from ..datasets.columns import format_names
from ..errors import InputError
from ..progress import Progress
from .label_files import LabelFile, normalize_class_names
from .labeler import Labeler, format_labeler, resolve_default_labeler
from .versions import (
    build_labeler_inputs,
    contains_label_rows,
    has_gold,
    label_on_tasks,
    read_label_table,
    uses_builtin_grading,
)

_DATASET_KEY = ["model", "dataset"]
_SAMPLE_COLUMNS = [*_DATASET_KEY, "sequence_id", "prompt_id", "sample", "text", "truncated", "gold", "gold_text"]
_LABEL_COLUMNS = ["answer", "answer_text", "answer_start", "label"]
_BEFORE_COLUMNS = {"label": "before", "answer": "answer_before", "answer_text": "answer_text_before"}


@dataclass(frozen=True)
class Relabeling:
    changes: pl.DataFrame
    """The samples whose label or answer changed, with `before`, `answer_before` and `answer_text_before`."""
    transitions: pl.DataFrame
    """The number of `samples` for each model, dataset, label `before` and label `after`."""
    summary: pl.DataFrame
    """The status of each dataset, with `labeler`, `version_before` and `pairs_before`."""


class _NewVersion(NamedTuple):
    dataset: Dataset
    table: pl.DataFrame
    labeler_record: dict[str, Any]
    """The version's `labeler` field. `_commit_versions` sets its `pair`."""


def relabel_datasets(
    store: Store, datasets: list[Dataset], config: LabelerConfig, builtin: bool, executor: Executor
) -> list[Dataset]:
    """Run a labeler on the samples, and return the relabelled datasets. Nothing is committed if any sample fails."""
    if config.labeler is None:
        without_gold = [dataset for dataset in datasets if not has_gold(store, dataset)]
        datasets = [dataset for dataset in datasets if dataset not in without_gold]
        if not datasets:
            raise InputError(f"{without_gold[0].name} has no gold answers; pass --labels FILE or --labeler")
        for dataset in without_gold:
            executor.progress.note(f"{dataset.name} on {dataset.model} has no gold answers and is skipped")
    labelers = [_build_labeler(store, dataset, config, builtin) for dataset in datasets]
    versions = []
    for dataset, labeler in zip(datasets, labelers, strict=True):
        inputs = build_labeler_inputs(store.samples(dataset.model, dataset.name).collect())
        table = pl.DataFrame(label_on_tasks(labeler, inputs, executor), schema=VERDICTS, orient="row")
        versions.append(_NewVersion(dataset, table, labeler.to_record()))
    versions = [version._replace(dataset=_correct_gold_values(store, version.dataset)) for version in versions]
    return _commit_versions(store, versions, config.pair)


def _build_labeler(store: Store, dataset: Dataset, config: LabelerConfig, builtin: bool) -> Labeler:
    """Return `config`'s labeler. An unset tolerance or answer type is inherited from the current label version.

    The regex is inherited too if `config` sets one of those two, but no regex or function, and `builtin` is false.
    """
    settings, inherited = config.model_dump(exclude_unset=True), {}
    if current := store.get_labels(dataset):
        record = current.labeler
        inherited = {"tolerance": record["tolerance"], "answer_type": record.get("answer_type_setting", "auto")}
        if not builtin and settings.keys() & inherited and not settings.keys() & {"regex", "labeler"}:
            if not uses_builtin_grading(record):
                raise InputError(
                    f"{dataset.name} is labelled by {record['function'] or record['file']}; "
                    "specify the labeler with --labeler, or pass --builtin"
                )
            inherited["regex"] = record["regex"]
    labeler = Labeler.from_config(validate_config(LabelerConfig, inherited | settings))
    labeler.validate()
    return labeler.resolve_for_dataset(store, dataset)


def _correct_gold_values(store: Store, dataset: Dataset) -> Dataset:
    """Commit a new version of the dataset if an earlier release parsed `gold_text` to a different `gold`."""
    inputs = store.read_inputs(dataset)
    if dataset.problem or inputs["gold"].has_nulls():
        return dataset
    values = [get_gold_value(cell) for cell in inputs["gold_text"]]
    if None in values or values == inputs["gold"].to_list():
        return dataset
    corrected = replace(dataset, content=compute_digest(dataset.content, values))
    commits.add_dataset(store, corrected, inputs.with_columns(gold=pl.Series(values)))
    return corrected


def import_labels(
    store: Store, datasets: list[Dataset], file: LabelFile, merge: bool, pair: ClassPair | None, progress: Progress
) -> list[Dataset]:
    """Commit the file's labels for each dataset that it covers, and return those datasets.

    A dataset's other samples keep their labels if `merge` is true, and otherwise become unlabelled.
    """
    versions, imported_count = [], 0
    for dataset in datasets:
        samples = store.samples(dataset.model, dataset.name).select(*VERDICTS).collect()
        in_file = samples.join(file.labels.rename({"label": "imported"}), on="sequence_id", maintain_order="left")
        if in_file.is_empty():
            continue
        imported_count += len(in_file)
        # Keep the extracted answer only if the imported label equals the current one, which was derived from it.
        answer_columns = pl.exclude("sequence_id", "gold_text", "label", "imported")
        table = in_file.with_columns(pl.when(pl.col("label") == pl.col("imported")).then(answer_columns).name.keep())
        table = table.with_columns(label="imported").select(*VERDICTS)
        not_in_file, current = samples.join(in_file, on="sequence_id", how="anti"), store.get_labels(dataset)
        if merge and current:
            table = pl.concat([table, read_label_table(store, current).join(in_file, on="sequence_id", how="anti")])
            table = table.with_columns(normalize_class_names(table["label"], progress))
        elif len(not_in_file):
            removed_count = not_in_file["label"].count()
            progress.warn(
                f"{dataset.name} on {dataset.model}: {file.name} has no label for {len(not_in_file):,} of "
                f"{len(samples):,} samples, which are unlabelled in the new version"
                + (f"; {removed_count:,} of them had a label, which --merge would keep" if removed_count else "")
            )
        record = current.labeler if current else resolve_default_labeler(store, dataset).to_record()
        record = {key: value for key, value in record.items() if key != "version"}
        record |= {"regex": None, "function": None, "file": file.name, "source_sha256": file.sha256, "merged": merge}
        versions.append(_NewVersion(dataset, table, record))
    if not versions:
        raise InputError(f"{file.name} labels no sample of the selected --model and --dataset")
    if skipped_count := len(file.labels) - imported_count:
        progress.note(f"{file.name}: {skipped_count:,} labels of other models or datasets are skipped")
    return _commit_versions(store, versions, pair)


def change_pair(store: Store, datasets: list[Dataset], pair: ClassPair) -> list[Dataset]:
    """Commit the current labels again with another pair of classes, and return the datasets that have labels."""
    current = [(dataset, labels) for dataset in datasets if (labels := store.get_labels(dataset))]
    if not current:
        raise InputError(f"{datasets[0].name} has no labels to pair; pass --labels FILE or --labeler with --pair")
    versions = [_NewVersion(dataset, read_label_table(store, labels), labels.labeler) for dataset, labels in current]
    return _commit_versions(store, versions, pair)


def _commit_versions(store: Store, versions: list[_NewVersion], pair: ClassPair | None) -> list[Dataset]:
    """Commit each version that differs from the current one.

    `pair` applies to the datasets that have one of its classes. The others keep their pair if both its classes occur.
    """
    classes = [set(LABELS if uses_builtin_grading(record) else table["label"]) for _, table, record in versions]
    names = sorted(set[str]().union(*classes))
    if unknown := [name for name in pair or () if name not in names]:
        raise InputError(f"pair names the class {unknown[0]!r}, which no sample has; use two of {format_names(names)}")
    for (dataset, table, record), dataset_classes in zip(versions, classes, strict=True):
        current = store.get_labels(dataset)
        dataset_pair = get_pair(current) if set(get_pair(current)) <= dataset_classes else DEFAULT_PAIR
        if pair and dataset_classes.intersection(pair):
            dataset_pair = pair
        record = {key: value for key, value in record.items() if key != "pair"}
        if dataset_pair != DEFAULT_PAIR:
            record["pair"] = list(dataset_pair)
        if current is None or current.labeler != record or not contains_label_rows(store, current, table):
            commits.add_labels(store, dataset, table, record, _get_study_labeler_digest(store, dataset))
    return [version.dataset for version in versions]


def _get_study_labeler_digest(store: Store, dataset: Dataset) -> str | None:
    """Return the last run's `compute_config_digest()`. Study records store it as `labeler_choices[dataset.name]`."""
    if current := store.get_labels(dataset):
        return current.study_labeler
    for study in (record["study"] for record in reversed(store.log.records("study"))):
        if dataset.model in study["models"] and dataset.framing.source_name in study["data"]:
            return study.get("labeler_choices", {}).get(dataset.name, study["labeler_choice"])
    return None


def restore_version(store: Store, version: int, datasets: list[Dataset]) -> list[Dataset]:
    """Make label version `version` of one of `datasets` current again, and return that dataset in a list."""
    datasets_by_key = {(dataset.model, dataset.name): dataset for dataset in datasets}
    versions = {v.version: v for v in store.list_label_versions() if (v.model, v.dataset) in datasets_by_key}
    if (restored := versions.get(version)) is None:
        raise InputError(f"there is no label version {version} of these samples; they have {list(versions) or 'none'}")
    dataset = datasets_by_key[restored.model, restored.dataset]
    current = store.get_labels(dataset) or restored
    if (current.table, current.labeler) != (restored.table, restored.labeler):
        commits.add_labels(store, dataset, restored.table, restored.labeler, current.study_labeler)
    return [dataset]


def read_labelled_samples(store: Store, datasets: list[Dataset]) -> pl.DataFrame:
    frames = [store.samples(dataset.model, dataset.name) for dataset in datasets]
    return pl.concat([frame.select(*_SAMPLE_COLUMNS, *_LABEL_COLUMNS) for frame in frames]).collect()


def summarize_relabeling(
    store: Store, datasets: list[Dataset], old_samples: pl.DataFrame, old_status: pl.DataFrame, status: pl.DataFrame
) -> Relabeling:
    """Compare the samples and the `status` table of `datasets` with those from before they were relabelled."""
    old_samples = old_samples.select("sequence_id", *_BEFORE_COLUMNS).rename(_BEFORE_COLUMNS)
    samples = read_labelled_samples(store, datasets).join(old_samples, "sequence_id", "left", maintain_order="left")
    is_changed = pl.any_horizontal(pl.col(new).ne_missing(pl.col(old)) for new, old in _BEFORE_COLUMNS.items())
    transitions = samples.group_by(*_DATASET_KEY, "before", after="label").len("samples")
    old_status = old_status.select(*_DATASET_KEY, version_before="label_version", pairs_before="pairs")
    labelers = [(labels := store.get_labels(dataset)) and format_labeler(labels.labeler) for dataset in datasets]
    summary = status.join(old_status, _DATASET_KEY, maintain_order="left").with_columns(labeler=pl.Series(labelers))
    return Relabeling(samples.filter(is_changed), transitions.sort(*_DATASET_KEY, "before", "after"), summary)
