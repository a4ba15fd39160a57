"""The `probe` and `score` commands. Neither loads a model."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from ...cluster import Executor
from ...store import Store
from ...store.commit_log import DraftLog
from ..config.base import validate_config
from ..config.linear_probe import LinearProbeConfig, ScoreConfig
from ..errors import InputError
from ..progress import Progress
from ..table_files import check_table_path, write_table
from .stores import PathLike, open_store, require_datasets, resolve_output_path

if TYPE_CHECKING:
    from ..analyses.linear_probe.analysis import SweepJob


def probe(
    store: PathLike | Store,
    *,
    model: str | None = None,
    estimator: Any = None,
    save: PathLike | None = None,
    out: PathLike | None = None,
    address: str | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> pl.DataFrame:
    """Fit and evaluate a probe at each stored layer.

    Args:
        store: The store, or its path.
        model: Probe only this model. By default, each model in turn.
        estimator: A scikit-learn classifier, to fit instead of `methods`.
        save: The safetensors file to which to write the probe, fitted at its best layer.
        out: A directory for the results and scores. The store is then not modified.
        address: An existing Ray cluster.
        progress: Receives progress and warnings.
        **settings: The fields of `LinearProbeConfig`, such as `target`, `group`, `train` and `test`.

    Returns:
        The rows that the probes added to the results table.

    Raises:
        InputError: A setting is invalid, or no dataset has enough data.
    """
    from ..analyses.linear_probe.analysis import create_jobs
    from ..analyses.linear_probe.dataset_selection import select_datasets
    from ..analyses.runner import run_jobs

    store, progress = open_store(store), progress or Progress()
    config, out = validate_config(LinearProbeConfig, settings), resolve_output_path(out) if out else None
    if estimator is not None:
        _check_estimator(estimator, config)
    model_datasets = select_datasets(store, require_datasets(store, model, None), config, progress)
    jobs = [job for datasets in model_datasets for job in create_jobs(config, store, datasets, estimator)]
    if save:
        _check_save_arguments(jobs, Path(save).expanduser())
    if out:
        out.mkdir(parents=True, exist_ok=True)
    elif not store.is_writable:
        progress.warn(f"{store.path} is read-only, so these results are not kept; add --out DIRECTORY to keep them")
    if (out or not store.is_writable) and not isinstance(store.log, DraftLog):
        store = Store.draft(store.path)
    result_numbers = run_jobs(jobs, store, Executor(address, progress))
    results = store.results(*result_numbers).collect()
    if out:
        write_table(results, Path(out, "results.parquet"))
        write_table(results, Path(out, "results.csv"))
        write_table(pl.concat(map(store.details, result_numbers), how="diagonal"), Path(out, "scores.parquet"))
    if save:
        _save_probe(store, jobs[0], results, Path(save).expanduser(), progress)
    return results


def score(
    store: PathLike | Store,
    *,
    probe: PathLike,
    dataset: str | None = None,
    out: PathLike | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> pl.DataFrame:
    """Apply a saved probe to stored activations, using its saved row filter, site and aggregation.

    Args:
        store: The store, or its path.
        probe: A file that `probe(save=...)` wrote.
        dataset: Score only this dataset.
        out: A .parquet, .csv or .jsonl file for the scores.
        progress: Receives warnings and, if the probe has a threshold, its recall and false-positive rate.
        **settings: The fields of `ScoreConfig`: `model`, `where`, `pool`, `aggregate` and `site`.

    Returns:
        A row for each sequence or, with `pool="none"`, for each token, with its label and input columns.

    Raises:
        InputError: The file is not a saved probe, or no stored rows are compatible with it.
    """
    from ..analyses.linear_probe.saved_probe import SavedProbe
    from ..analyses.linear_probe.scoring import score_datasets

    config = validate_config(ScoreConfig, settings)
    store, saved_probe = open_store(store), SavedProbe.read(Path(probe).expanduser())
    if out:
        check_table_path(resolve_output_path(out))
    table = score_datasets(store, require_datasets(store, None, dataset), saved_probe, config, progress or Progress())
    if out:
        write_table(table, resolve_output_path(out))
    return table


def _save_probe(store: Store, job: SweepJob, results: pl.DataFrame, path: Path, progress: Progress) -> None:
    from ...probes import InsufficientDataError
    from ..analyses.linear_probe.final_fit import fit_saved_probe

    best_rows = results.filter(analysis="best-layer")
    try:
        saved_probe = fit_saved_probe(store, job, (best_rows if len(best_rows) else results)["layer"][0])
    except InsufficientDataError as error:
        raise InputError(f"--save: {path} was not written: {error}") from None
    saved_probe.write(path)
    metadata = saved_probe.metadata
    source = "the top-k probabilities" if metadata.layer is None else f"layer {metadata.layer} ({metadata.site})"
    threshold = f", with threshold {metadata.threshold:.3f} for fpr={metadata.fpr:g}" if metadata.fpr else ""
    training_set = "+".join(metadata.trained_on)
    progress.note(f"Wrote {path}: the {metadata.method} probe on {source}, trained on {training_set}{threshold}.")


def _check_estimator(estimator: Any, config: LinearProbeConfig) -> None:
    from sklearn.base import is_classifier

    if isinstance(estimator, type) or not hasattr(estimator, "__sklearn_tags__") or not is_classifier(estimator):
        raise InputError(f"estimator={estimator!r} is not a scikit-learn classifier, such as LogisticRegression()")
    if "methods" in config.model_fields_set and config.methods not in (["logistic"], ["mass-mean"]):
        raise InputError(f"estimator={estimator!r} replaces methods={config.methods}; set only one of them")


def _check_save_arguments(jobs: list[SweepJob], path: Path) -> None:
    job, training_sets = jobs[0], {arm.train for arm in jobs[0].arm_names}
    if len(jobs) > 1 or len(training_sets) > 1 or len(job.config.methods) > 1 or job.estimator is not None:
        raise InputError("--save writes one built-in probe; choose one --model, one --train set and one --method")
    if not path.parent.is_dir():
        raise InputError(f"--save: the directory {path.parent} does not exist; create it, or choose another file")
