"""The Python function of the `sae` command."""

from pathlib import Path
from typing import Any

import polars as pl

from ...cluster import Executor
from ...store import Store
from ...store.commit_log import DraftLog
from ..analyses.dataset_checks import has_activations, warn_skipped_dataset
from ..analyses.runner import run_jobs
from ..analyses.sae.analysis import SaeAnalysis, SaeJob
from ..config.base import validate_config
from ..config.sae import SaeConfig
from ..dependencies import require_model_libraries
from ..errors import InputError
from ..progress import Progress
from ..table_files import write_table
from .stores import PathLike, open_store, require_datasets, resolve_output_path


def sae(
    store: PathLike | Store,
    *,
    model: str | None = None,
    dataset: str | None = None,
    out: PathLike | None = None,
    address: str | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> pl.DataFrame:
    """Train a top-k sparse autoencoder on each dataset, and return its rows of the results table.

    Args:
        store: The store, or its path or URL.
        model: Train only on this model's datasets.
        dataset: Train only on this dataset.
        out: A local directory for the weights and tables. The store is then not modified.
        address: The Ray cluster. By default, an embedded Ray is started.
        progress: Receives progress and warnings.
        **settings: The fields of `SaeConfig`, such as `layer`, `site`, `features`, `k`, `steps` and `where`.

    Raises:
        InputError: A setting is invalid, or no dataset has enough data.
    """
    require_model_libraries("sae")
    config, store, progress = validate_config(SaeConfig, settings), open_store(store), progress or Progress()
    output_directory = resolve_output_path(out) if out else None
    if not out and not store.is_writable:
        raise InputError(f"{store.path} is read-only; add --out DIRECTORY to save the autoencoder there")
    datasets = require_datasets(store, model, dataset)
    captured = [candidate for candidate in datasets if has_activations(store, candidate)] or datasets
    for skipped in (candidate for candidate in datasets if candidate not in captured):
        warn_skipped_dataset(store, skipped, "it has no activations", progress)
    jobs = [job for entry in captured for job in SaeAnalysis().plan_jobs(config, store, {entry.name: entry})]
    if output_directory is None:
        return store.results(*run_jobs(jobs, store, Executor(address, progress))).collect()

    draft = store if isinstance(store.log, DraftLog) else Store.draft(store.path)
    output_directory.mkdir(parents=True, exist_ok=True)  # Created now, so that a bad path fails before training.
    jobs = [SaeJob(config, job.datasets, output_directory) for job in jobs]
    result_numbers = run_jobs(jobs, draft, Executor(address, progress))
    for number in result_numbers:
        directory = Path(draft.details(number, "results")["saved"][0])
        for name in ("results", "scores", "features", "contexts"):
            write_table(draft.details(number, name), directory / f"{name}.parquet")
    return draft.results(*result_numbers).collect()
