"""Keeps a dataset's labels current: selects the active labeler, and runs it on CPU tasks."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import polars as pl

from ...cluster import Executor, TaskDiedError
from ...store import Dataset, Labels, Store, commits
from ...store.views import DEFAULT_PAIR, LABELS, VERDICTS, concat_tables, get_pair
from ..config.study import LabelerConfig, StudyConfig
from ..errors import InputError
from ..progress import Progress
from .labeler import (
    LABELER_VERSION,
    Labeler,
    LabelerInput,
    NullLabeler,
    SampleLabel,
    format_labeler,
    resolve_default_labeler,
)

_SAMPLES_PER_TASK = 500


def build_labeler_inputs(samples: pl.DataFrame) -> list[LabelerInput]:
    return list(map(LabelerInput._make, samples.select(LabelerInput._fields).iter_rows()))


def _label_chunk(labeler: Labeler, inputs: Sequence[LabelerInput]) -> list[SampleLabel]:
    return [labeler.label_sample(sample) for sample in inputs]


def label_on_tasks(labeler: Labeler, inputs: Sequence[LabelerInput], executor: Executor) -> list[SampleLabel]:
    """Label `inputs` on CPU tasks, and return the labels in the same order."""
    chunks = list(batched(inputs, _SAMPLES_PER_TASK, strict=False))
    labels_by_chunk: dict[int, list[SampleLabel]] = {}
    with executor.progress.stage("labeling", len(inputs)) as advance:
        while pending := [i for i in range(len(chunks)) if i not in labels_by_chunk]:
            try:
                items = [chunks[i] for i in pending]
                for i, labels in executor.run_tasks(_label_chunk, labeler, items, retries=0):
                    labels_by_chunk[pending[i]] = labels
                    advance(len(labels), 0)
            except TaskDiedError as error:
                failed_index = pending[error.index]
                labels_by_chunk[failed_index] = _label_individually(labeler, chunks[failed_index], executor)
                advance(len(chunks[failed_index]), 0)
    return [label for i in range(len(chunks)) for label in labels_by_chunk[i]]


def _label_individually(labeler: Labeler, inputs: Sequence[LabelerInput], executor: Executor) -> list[SampleLabel]:
    """Run one task per sample, to identify the one that crashed a task's process. If none does, return the labels."""
    try:
        labels = dict(executor.run_tasks(Labeler.label_sample, labeler, inputs, retries=0))
    except TaskDiedError as error:
        raise InputError(f"the labeler hung or crashed its process on {inputs[error.index]}") from None
    return [labels[i] for i in range(len(inputs))]


def read_label_table(store: Store, labels: Labels) -> pl.DataFrame:
    """Read the table of a label version. Missing optional columns are null."""
    return concat_tables([store.log.read_table(labels.table)], VERDICTS)


def contains_label_rows(store: Store, labels: Labels, table: pl.DataFrame) -> bool:
    return table.join(read_label_table(store, labels), on=list(VERDICTS), how="anti", nulls_equal=True).is_empty()


def has_gold(store: Store, dataset: Dataset) -> bool:
    return store.read_inputs(dataset)["gold_text"].is_not_null().any()


def has_labeler(store: Store, dataset: Dataset) -> bool:
    """Return whether new samples get labels: the current ones are not imported or, with none, gold answers exist."""
    labels = store.get_labels(dataset)
    return "file" not in labels.labeler if labels else has_gold(store, dataset)


def uses_builtin_grading(record: dict[str, Any]) -> bool:
    """Return whether the built-in or the regex labeler made the labels, as opposed to a function or a file."""
    return record["function"] is None and "file" not in record


def check_default_pair(store: Store, dataset: Dataset, analysis: str) -> None:
    """Raise `InputError` unless the dataset's pairs consist of a correct and an incorrect sample."""
    if set(pair := get_pair(store.get_labels(dataset))) != set(DEFAULT_PAIR):
        raise InputError(
            f"{analysis} compares correct and incorrect samples, and {dataset.name} has pair={','.join(pair)}; "
            "use `layertap probe`, or relabel"
        )


def check_labeling(store: Store, dataset: Dataset, study: StudyConfig) -> None:
    """Raise `InputError` if the study's settings need labels that the dataset cannot get."""
    if not dataset.sampling or study.labeler:
        return
    if study.pair and not set(study.pair) <= set(LABELS):
        raise InputError(
            f"pair={','.join(study.pair)} needs a --labeler that returns these classes; for labels from a file, "
            "pass --pair to `layertap relabel --labels`"
        )
    if has_gold(store, dataset):
        return
    current = store.get_labels(dataset)
    if current and uses_builtin_grading(current.labeler):
        raise InputError(
            f"{store.path} contains {dataset.name!r} with gold answers; name their column with --gold, or store "
            "unlabelled samples under another name with --dataset"
        )
    settings = {"regex": study.regex, "pair": study.pair, "until_pair": study.until_pair and not current}
    if names := [name for name, value in settings.items() if value]:
        raise InputError(f"{names[0]} needs labels, and {dataset.name} has no gold answers; pass --gold or --labeler")


def _is_outdated(record: dict[str, Any]) -> bool:
    """Return whether another version of the built-in or regex labeler made the labels. No `version` key means 1."""
    return uses_builtin_grading(record) and record.get("version", 1) != LABELER_VERSION


def _is_rolled_back(store: Store, labels: Labels) -> bool:
    """Return whether the user restored outdated labels after the dataset was labelled by LABELER_VERSION."""
    history = (v for v in store.list_label_versions() if (v.model, v.dataset) == (labels.model, labels.dataset))
    return _is_outdated(labels.labeler) and any(v.labeler.get("version") == LABELER_VERSION for v in history)


def _has_answer_type_changed(store: Store, dataset: Dataset, record: dict[str, Any]) -> bool:
    """Return whether edited gold answers have changed the answer type that was inferred for these labels."""
    if "answer_type" not in record or {"answer_type_setting", "file"} & set(record):
        return False
    return resolve_default_labeler(store, dataset).resolved_type != record["answer_type"]


def _get_user_settings(record: dict[str, Any]) -> dict[str, Any]:
    """Return a labeler record without the fields that an upgrade, edited data or a moved file changes."""
    record = {key: value for key, value in record.items() if key != "answer_type"}
    if function := record["function"]:
        return record | {"function": function.rpartition(":")[2]}
    return {key: value for key, value in record.items() if key not in ("version", "source_sha256")}


def _can_label(store: Store, dataset: Dataset, labeler: Labeler) -> bool:
    return labeler.function is not None or has_gold(store, dataset)


def _find_active_labels(store: Store, dataset: Dataset, study_labeler: Labeler) -> Labels | None:
    """Return the label version whose labeler applies to new samples, or None if `study_labeler` applies instead.

    A model without labels for the dataset uses the labeler of the other models, if they all use the same one.
    """
    current = store.get_labels(dataset)
    versions = [current] if current else [*filter(None, map(store.get_labels, store.list_datasets(None, dataset.name)))]
    can_label = _can_label(store, dataset, study_labeler)
    is_unchanged = all(
        (version.study_labeler == study_labeler.compute_config_digest() or not can_label)
        and _get_user_settings(version.labeler) == _get_user_settings(versions[0].labeler)
        for version in versions
    )
    return versions[0] if versions and is_unchanged else None


def get_active_labeler(store: Store, dataset: Dataset, study_labeler: Labeler) -> Labeler | NullLabeler:
    """Return the labeler for new samples: that of the current label version, unless the study's has changed.

    New samples stay unlabelled if the labels come from a file, or if there is no gold answer and no function.
    """
    study_labeler = study_labeler.resolve_for_dataset(store, dataset)
    if (active := _find_active_labels(store, dataset, study_labeler)) is None:
        return study_labeler if _can_label(store, dataset, study_labeler) else NullLabeler(study_labeler.pair)
    if "file" in (record := active.labeler):
        return NullLabeler(get_pair(active))
    if active.model == dataset.model and _is_rolled_back(store, active):
        raise InputError(
            f"label version {active.version} of {dataset.name} restores labels of built-in labeler version "
            f"{record.get('version', 1)}, and new samples would be labelled by version {LABELER_VERSION}; "
            f"run `layertap relabel {store.path}` first"
        )
    if _get_user_settings(study_labeler.to_record()) == _get_user_settings(record):
        return study_labeler
    unavailable_error = InputError(
        f"new samples of {dataset.name} need the labeler of label version {active.version} "
        f"({format_labeler(record)}), which is missing or changed; restore it, or run `layertap relabel {store.path}`"
    )
    function = record["function"]
    # A store is untrusted input, so a labeler file inside it is never executed.
    if function and not store.is_remote and Path(function).resolve().is_relative_to(store.path.resolve()):
        raise unavailable_error
    settings: dict[str, Any] = {name: record.get(name) for name in ("tolerance", "regex", "pair")}
    settings |= {"labeler": function, "answer_type": record.get("answer_type_setting", "auto")}
    try:
        labeler = Labeler.from_config(LabelerConfig(**settings, label_seconds=study_labeler.timeout_seconds))
    except InputError:
        raise unavailable_error from None
    if function and labeler.to_record()["source_sha256"] != record["source_sha256"]:
        raise unavailable_error
    return labeler.resolve_for_dataset(store, dataset)


def update_labels(
    store: Store,
    dataset: Dataset,
    study_labeler: Labeler,
    worker_labels: Mapping[str, SampleLabel],
    label_samples: Callable[[Labeler, Sequence[LabelerInput]], list[SampleLabel]],
    progress: Progress,
) -> None:
    """Commit a label version if samples have no label, or if the study's labeler or LABELER_VERSION has changed.

    `worker_labels` maps sequence ids to the labels that workers computed while sampling.
    """
    study_labeler = study_labeler.resolve_for_dataset(store, dataset)
    with store.log.snapshot():  # Otherwise labels that another job commits concurrently would be added twice.
        samples, current = store.samples(dataset.model, dataset.name).collect(), store.get_labels(dataset)
        active = current and _find_active_labels(store, dataset, study_labeler)
        is_upgrade = active and _is_outdated(active.labeler) and not _is_rolled_back(store, active)
        table = VERDICTS.to_frame()
        has_new_type = active and _has_answer_type_changed(store, dataset, active.labeler)
        if active and not (is_upgrade or has_new_type):
            table, samples = read_label_table(store, active), samples.filter(pl.col("label").is_null())
    if samples.is_empty() or isinstance(labeler := get_active_labeler(store, dataset, study_labeler), NullLabeler):
        return
    inputs = build_labeler_inputs(samples)
    rows = [worker_labels[sample.sequence_id] for sample in inputs if sample.sequence_id in worker_labels]
    if remaining := [sample for sample in inputs if sample.sequence_id not in worker_labels]:
        rows += label_samples(labeler, remaining)
    table = pl.concat([table, pl.DataFrame(rows, schema=VERDICTS, orient="row")])
    record, study_digest = labeler.to_record(), study_labeler.compute_config_digest()
    if current and is_upgrade and contains_label_rows(store, current, table):
        # No label changed. Reuse `current.table`, because a new table path would mark stored results as stale.
        commits.add_labels(store, dataset, current.table, record, study_digest)
        progress.note(f"{dataset.name}: built-in labeler version {LABELER_VERSION} changes no label")
        return
    commits.add_labels(store, dataset, table, record, study_digest)
    if current and (is_upgrade or has_new_type or not active) and current.labeler != record:
        cause = "the gold answers are now of another type" if has_new_type else "this run's labeler has changed"
        if is_upgrade:
            cause = f"the built-in labeler is now version {LABELER_VERSION}"
        progress.warn(
            f"{dataset.name}: {cause}, so all samples were labelled again ({format_labeler(record)}). "
            f"{_format_transitions(samples, table)}. "
            f"To undo that: layertap relabel {store.path} --restore {current.version}"
        )


def _format_transitions(samples: pl.DataFrame, table: pl.DataFrame) -> str:
    joined = samples.select("sequence_id", before="label").drop_nulls().join(table, on="sequence_id")
    changed = joined.filter(pl.col("before") != pl.col("label"))
    counts = changed.group_by("before", "label").len().sort("before", "label")
    details = ", ".join(f"{count:,} {before} -> {after}" for before, after, count in counts.iter_rows())
    return f"{len(changed):,} of {len(joined):,} labels changed" + (f": {details}" if details else "")


def report_labelers(store: Store, datasets: list[Dataset], study_labeler: Labeler, progress: Progress) -> None:
    """Report when stored label versions override the study's labeler, and warn if the datasets' labelers differ."""
    names = {(d.name, d.model): format_labeler(labels.labeler) for d in datasets if (labels := store.get_labels(d))}
    study_records = {(d.name, d.model): study_labeler.resolve_for_dataset(store, d).to_record() for d in datasets}
    if all(name == format_labeler(study_records[key]) for key, name in names.items()):
        return
    sources = {name.rpartition(", tolerance")[0] for name in names.values()}
    settings = {re.sub(r", answer type \w+$", "", name) for name in names.values()}
    if len(sources if all(d.problem for d in datasets) else settings) > 1:
        details = "; ".join(f"{name} on {model}: {labeler}" for (name, model), labeler in names.items())
        progress.warn(f"the labelers differ ({details}). To use one labeler for all: layertap relabel {store.path}")
    else:
        progress.note(f"the store's current labels are kept ({'; '.join(dict.fromkeys(names.values()))})")
