"""Runs the stages of a study, on behalf of `run`, `capture` and `sample`."""

import itertools
from contextlib import closing
from dataclasses import dataclass, replace
from importlib import metadata
from typing import Any

import polars as pl

from ...cluster import Executor
from ...store import Dataset, Store, commits
from ..analyses.registry import load_analysis
from ..analyses.runner import run_jobs
from ..config.study import StudyConfig
from ..datasets.annotation.update import update_annotation
from ..datasets.models import ResolvedModel, resolve_model
from ..datasets.preparation import PreparedDataset, prepare_dataset
from ..datasets.rows import read_rows
from ..dependencies import require_model_libraries
from ..errors import InputError
from ..labeling.labeler import Labeler
from ..labeling.versions import check_labeling, report_labelers
from ..progress import Progress
from ..stages.estimates import estimate_work
from ..stages.scheduling import ModelDatasets, run_model_pipelines
from ..stages.startup import prestart_workers
from ..stages.status import build_status_table
from ..stages.storage import check_store_is_persistent, retry_storage_operation
from .report import refresh_report
from .stores import PathLike
from .study_analyses import plan_study_jobs

_RECORDED_LIBRARIES = ("layertap", "numpy", "polars", "ray", "scikit-learn", "tokenizers", "torch", "transformers")

type PreparedModels = list[tuple[ResolvedModel, list[PreparedDataset]]]


@dataclass(frozen=True)
class StudyOutcome:
    """The return value of `run`, `capture` and `sample`."""

    store: Store
    """The open store. After a dry run, an in-memory draft."""
    status: pl.DataFrame
    """The study's rows of the `status` table. After a dry run, the estimated work."""
    results: pl.DataFrame
    """The rows of the study's analyses."""
    report: str | None = None
    """The path of the report, if one was written."""


class SetAsideError(InputError):
    """A run skipped `inputs`, which failed on every attempt, and finished the rest. `outcome` has its results."""

    def __init__(self, inputs: list[str], outcome: StudyOutcome) -> None:
        subject, prefix = ("1 input was", "") if len(inputs) == 1 else (f"{len(inputs):,} inputs were", "the first is ")
        super().__init__(f"{subject} skipped and all others succeeded; {prefix}{inputs[0]}")
        self.inputs, self.outcome = inputs, outcome


def run_study(study: StudyConfig, store_path: PathLike, dry_run: bool, progress: Progress | None) -> StudyOutcome:
    """Run the steps of `study` that are not stored yet. Nothing is written until all input has been validated."""
    require_model_libraries("running a model")
    with closing(Executor(study.address, progress or Progress())) as executor:
        return _run_stages(study, store_path, dry_run, executor)


def _run_stages(study: StudyConfig, store_path: PathLike, dry_run: bool, executor: Executor) -> StudyOutcome:
    labeler, draft, progress = Labeler.from_config(study), Store.draft(store_path), executor.progress
    check_store_is_persistent(draft)
    labeler.validate()
    with progress.stage("reading the input"):
        prepared_models = prepare_inputs(draft, study, dry_run, executor)
    datasets = register_inputs(draft, prepared_models)
    for dataset in datasets:
        check_labeling(draft, dataset, study)
    plan_study_jobs(study, draft, datasets)  # Only to validate: the jobs are planned again on the real store.
    if dry_run:
        return StudyOutcome(draft, estimate_work(draft, datasets, study, executor), draft.results().clear().collect())

    store = Store.create(store_path)
    for key in dict.fromkeys(dataset.steering.direction for dataset in datasets if dataset.steering):
        commits.add_direction(store, *draft.read_direction(key))
    register_inputs(store, prepared_models)
    model_datasets = [(model, [entry.dataset for entry in entries]) for model, entries in prepared_models]
    commits.add_study(store, _build_study_record(store, study, model_datasets, labeler))
    skipped_inputs = run_model_pipelines(store, model_datasets, study, labeler, executor)
    outcome = retry_storage_operation(lambda: _run_analyses(store, study, datasets, labeler, executor), progress)
    if study.analyses:
        outcome = replace(outcome, report=refresh_report(store, progress))
    if skipped_inputs:
        raise SetAsideError(skipped_inputs, outcome)
    return outcome


def prepare_inputs(draft: Store, study: StudyConfig, dry_run: bool, executor: Executor) -> PreparedModels:
    """Read the study's datasets, resolve its models, and tokenize each dataset for each model and framing."""

    def runs_on_cpu() -> bool:
        return not executor.plan_placement(study.workers, study.gpus_per_worker).gpus

    names = [dataset.dataset_name for dataset in study.datasets]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise InputError(f"two datasets are named {duplicates[0]!r}; run them separately, renaming one with --dataset")
    tables = [read_rows(dataset, study, executor.progress) for dataset in study.datasets]
    triggered = [load_analysis(config.kind) for config in study.analyses if config.is_triggered_by(study)]
    prepare_variants = triggered[0].create_dataset_preparer(study) if triggered else None
    if not dry_run:
        prestart_workers(draft, study, executor)
    models = [resolve_model(draft, name, study.dtype, runs_on_cpu) for name in study.models]
    prepared_models = []
    # Models and datasets are deduplicated: two names may resolve to one model, and framing `auto` to `raw` or `chat`.
    for model in {model.record.name: model for model in models}.values():
        entries = []
        for framing, table in itertools.product(study.framings, tables):
            if prepare_variants:
                entries += prepare_variants(draft, model, table, framing, executor.progress)
            else:
                entries.append(prepare_dataset(draft, model, table, framing, study, executor.progress))
        prepared_models.append((model, list({entry.dataset.name: entry for entry in entries}.values())))
    return prepared_models


def register_inputs(store: Store, prepared_models: PreparedModels) -> list[Dataset]:
    """Commit the models and datasets that are new to `store`, and return all of the datasets."""
    for model, entries in prepared_models:
        record, stored_models = model.record, store.list_models()
        if record not in stored_models:
            is_stored = (record.name, record.revision) in [(stored.name, stored.revision) for stored in stored_models]
            commits.add_model(store, record, store.read_vocabulary(record.name) if is_stored else model.vocabulary)
        for entry in entries:
            if entry.table is not None:
                commits.add_dataset(store, entry.dataset, entry.table)
    return [entry.dataset for _, entries in prepared_models for entry in entries]


def _build_study_record(store: Store, study: StudyConfig, inputs: ModelDatasets, labeler: Labeler) -> dict[str, Any]:
    models, datasets = [model.record for model, _ in inputs], [dataset for _, group in inputs for dataset in group]
    return {
        # The worker and GPU counts do not affect a result, and an address may contain credentials.
        "settings": study.model_dump(mode="json", exclude={"address", "workers", "gpus_per_worker"}),
        "models": {model.name: {"revision": model.revision, "dtype": model.dtype} for model in models},
        "data": {dataset.framing.source_name: dataset.source.to_record() for dataset in inputs[0][1]},
        "labeler": labeler.to_record(),
        # `labeler_choice` is the digest of the study's labeler settings. `labeler_choices` maps each dataset to the
        # digest with its own answer type and tolerance. `relabel` reads them if this run commits no labels.
        "labeler_choice": labeler.compute_config_digest(),
        "labeler_choices": {
            dataset.name: labeler.resolve_for_dataset(store, dataset).compute_config_digest() for dataset in datasets
        },
        "libraries": {name: metadata.version(name) for name in _RECORDED_LIBRARIES},
    }


def _run_analyses(
    store: Store, study: StudyConfig, datasets: list[Dataset], labeler: Labeler, executor: Executor
) -> StudyOutcome:
    for dataset in datasets:
        update_annotation(store, dataset)
    report_labelers(store, datasets, labeler, executor.progress)
    status = build_status_table(store, datasets)
    for warning in status["warnings"].explode().drop_nulls():
        executor.progress.warn(warning)
    if not (result_numbers := run_jobs(plan_study_jobs(study, store, datasets), store, executor)):
        return StudyOutcome(store, status, store.results().clear().collect())
    return StudyOutcome(store, build_status_table(store, datasets), store.results(*result_numbers).collect())
