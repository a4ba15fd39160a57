"""The functions that inspect, repair and shrink a store."""

from collections.abc import Callable
from contextlib import suppress

import polars as pl

from ...store import DamagedError, Store, commits
from ...store.maintenance.drop_plan import plan_drop, plan_drop_unused
from ...store.maintenance.repair import repair_store
from ...store.maintenance.verification import DamagedFile, Verifier
from ..dependencies import require_model_libraries
from ..errors import InputError
from ..progress import Progress
from ..stages.status import build_status_table
from .stores import PathLike, open_store, require_datasets

_REPAIR_SCHEMA = pl.Schema({"file": pl.String, "outcome": pl.String, "note": pl.String, "bytes": pl.Int64})


def status(store: PathLike | Store) -> pl.DataFrame:
    """Return one row for each model and dataset of `store`, with what is stored and what is missing.

    The column `store_unused_bytes` has the same value in every row: the size that `drop(store, unused=True)` frees.
    """
    store = open_store(store)
    with store.log.snapshot():
        table = build_status_table(store, store.list_datasets())
        unused_bytes = plan_drop_unused(store).table["bytes"].sum()
    return table.with_columns(store_unused_bytes=pl.lit(unused_bytes, pl.Int64))


def verify(store: PathLike | Store, *, progress: Progress | None = None) -> list[str]:
    """Check the checksum of every committed file of `store`, and return one message for each damaged file."""
    _, damaged_files = _find_damaged_files(open_store(store), progress)
    return [file.message for file in damaged_files]


def repair(store: PathLike | Store, *, accept_loss: bool = False, progress: Progress | None = None) -> pl.DataFrame:
    """Drop damaged data, which the next run recomputes, and delete the files of interrupted jobs.

    Args:
        store: The store, or its path or URL.
        accept_loss: Also drop damaged samples and log records, which cannot be recomputed exactly.
        progress: Receives progress and warnings.

    Returns:
        One row for each `file`, with its `outcome`: dropped, damaged (not repaired), cleared (deleted, since no
        record references it) or spared (uncommitted, and kept).
    """
    store, damaged_files = _find_damaged_files(open_store(store, writable=True), progress)
    _restore_vocabularies(store, {file.name for file in damaged_files})
    return pl.DataFrame(repair_store(store, damaged_files, accept_loss), _REPAIR_SCHEMA, orient="row")


def _find_damaged_files(store: Store, progress: Progress | None) -> tuple[Store, list[DamagedFile]]:
    """Return a view of `store` that skips damaged log records, and the damaged files."""
    verifier = Verifier(store)
    with (progress or Progress()).stage("verifying", verifier.step_count) as advance:
        return verifier.store, verifier.find_damaged_files(lambda: advance(1, 0))


def _restore_vocabularies(store: Store, damaged_paths: set[str]) -> None:
    """Rewrite each damaged vocabulary from the model's tokenizer. Samples refer to its record, so it is not dropped."""
    for model in store.list_models():
        if store.log.records("model", name=model.name)[-1]["vocabulary"]["path"] in damaged_paths:
            from ..datasets.models import resolve_model

            with suppress(InputError, DamagedError):  # The repair then reports the file as still damaged.
                require_model_libraries("restoring a vocabulary")
                resolved = resolve_model(store, model.name, model.dtype, lambda: True)
                if resolved.record.revision == model.revision:
                    commits.add_model(store, model, resolved.vocabulary)


def drop(
    store: PathLike | Store,
    *,
    model: str | None = None,
    dataset: str | None = None,
    unused: bool = False,
    confirm: Callable[[pl.DataFrame], bool] | None = None,
) -> pl.DataFrame:
    """Delete activations, and return a table of what was freed. Samples, labels and results are kept.

    Args:
        store: The store, or its path or URL.
        model: Delete this model's activations.
        dataset: Delete this dataset's activations.
        unused: Delete only what no dataset reads: replaced datasets, duplicates and the files of interrupted jobs.
        confirm: Called with the table before anything is deleted. Returning False cancels the deletion.

    Raises:
        InputError: None of `model`, `dataset` and `unused` is set, or the store is read-only.
    """
    if model is None and dataset is None and not unused:
        raise InputError("specify what to drop with --model, --dataset or --unused")
    if unused and dataset is not None:
        raise InputError(f"--unused cannot be combined with --dataset {dataset}: it frees what no dataset reads")
    store = open_store(store, writable=True)
    plan = plan_drop_unused(store, model) if unused else plan_drop(store, require_datasets(store, model, dataset))
    if confirm and not confirm(plan.table):
        return plan.table.clear()
    plan.execute(store)
    return plan.table
