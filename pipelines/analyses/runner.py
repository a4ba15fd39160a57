"""Runs the jobs of any analysis: reuses current results, commits new ones, and handles insufficient data."""

from collections.abc import Iterable
from importlib import metadata

from ...cluster import Executor
from ...probes import InsufficientDataError
from ...store import Dataset, Store, commits
from ...store.analysis_versions import has_current_version
from ...store.keys import compute_digest
from ..config.base import AnalysisConfig
from ..errors import InputError
from ..stages.storage import check_shared_storage
from .base import AnalysisJob, Result
from .dataset_checks import warn_about_dataset
from .registry import get_config_classes, load_analysis

_PACKAGE_VERSION_KEY = "layertap"


def run_analysis(config: AnalysisConfig, store: Store, datasets: Iterable[Dataset], executor: Executor) -> list[int]:
    """Plan the jobs of `config` on each model's `datasets`, and run them with `run_jobs`."""
    datasets_by_model: dict[str, dict[str, Dataset]] = {}
    for dataset in datasets:
        datasets_by_model.setdefault(dataset.model, {})[dataset.name] = dataset
    analysis = load_analysis(config.kind)
    jobs = [job for group in datasets_by_model.values() for job in analysis.plan_jobs(config, store, group)]
    return run_jobs(jobs, store, executor)


def run_jobs(jobs: Iterable[AnalysisJob], store: Store, executor: Executor) -> list[int]:
    """Run each job that has no current result in `store`, and return the result numbers of all jobs.

    A job with insufficient data is skipped with a warning.

    Raises:
        InputError: If every job has insufficient data.
    """
    result_numbers, failures = [], []
    for job in jobs:
        try:
            result_numbers.append(_run_job(job, store, executor))
        except InsufficientDataError as error:
            model = next(iter(job.datasets.values())).model
            failures.append(f"{job.config.kind} of {model} on {', '.join(job.datasets)}: {error}")
    if failures and not result_numbers:
        raise InputError(failures[0])
    for failure in failures:
        executor.progress.warn(failure)
    return result_numbers


def _run_job(job: AnalysisJob, store: Store, executor: Executor) -> int:
    datasets, settings = job.datasets.values(), job.get_settings()
    inputs = [store.get_dataset_state(dataset) for dataset in datasets]
    key = compute_digest([(dataset.model, dataset.name) for dataset in datasets], settings)
    for dataset in datasets:
        warn_about_dataset(store, dataset, executor.progress)
    for latest in store.log.records("result", key=key)[-1:]:
        if latest["inputs"] == inputs and has_current_version(latest) and job.can_reuse(store, latest["number"]):
            return latest["number"]
    with check_shared_storage(store, executor):
        tables = load_analysis(job.config.kind).run_job(job, store, executor)
    provenance = {_PACKAGE_VERSION_KEY: metadata.version("layertap")}
    return commits.add_result(store, key, settings | provenance, inputs, tables)


def read_result(store: Store, number: int) -> Result:
    """Return result `number` with its typed config. Its `kind` must be registered."""
    [record] = store.log.records("result", number=number)
    settings = {key: value for key, value in record["settings"].items() if key != _PACKAGE_VERSION_KEY}
    # Validation is skipped, since `get_settings` may store values that the config rejects, such as an estimator's name.
    config = get_config_classes()[settings["kind"]].model_construct(**settings)
    datasets = [store.list_datasets(state["model"], state["dataset"])[0] for state in record["inputs"]]
    return Result(number, config, settings, datasets, store.results(number).collect())
