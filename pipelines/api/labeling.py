"""The functions that relabel stored samples and export them for external labeling."""

from pathlib import Path
from typing import Any

import polars as pl

from ...cluster import Executor
from ...store import Dataset, Store
from ..config.base import validate_config
from ..config.study import LabelerConfig
from ..errors import InputError
from ..labeling.label_files import build_export_table, read_label_file
from ..labeling.relabeling import (
    Relabeling,
    change_pair,
    import_labels,
    read_labelled_samples,
    relabel_datasets,
    restore_version,
    summarize_relabeling,
)
from ..progress import Progress
from ..stages.status import build_status_table
from ..table_files import check_table_path, write_table
from .stores import PathLike, open_store, require_datasets


def relabel(
    store: PathLike | Store,
    *,
    model: str | None = None,
    dataset: str | None = None,
    builtin: bool = False,
    labels: PathLike | None = None,
    label_column: str | None = None,
    merge: bool = False,
    restore: int | None = None,
    address: str | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Relabeling:
    """Add a label version from a labeler or a file, or make an earlier version current. No model is loaded.

    Args:
        store: The store, or its path or URL.
        model: Relabel only this model's samples.
        dataset: Relabel only this dataset's samples.
        builtin: Use the built-in labeler, which is also the default.
        labels: A file with the columns `sequence_id` and `label_column`.
        label_column: The column of `labels` to read. By default `label`.
        merge: Keep the labels of the samples that `labels` omits.
        restore: The label version to make current.
        address: The Ray cluster. By default, an embedded Ray is started.
        progress: Receives progress and warnings.
        **settings: The fields of `LabelerConfig`. If only `pair` is set, the labels are kept and paired again.

    Returns:
        A `summary` row for each dataset, and the counts of label `transitions`.

    Raises:
        InputError: The arguments conflict, a setting or the file is invalid, or the store has no samples.
    """
    store, progress = open_store(store, writable=True), progress or Progress()
    config = validate_config(LabelerConfig, settings)
    sources = [builtin, labels is not None, restore is not None, "regex" in settings or "labeler" in settings]
    if sum(sources) > 1 or (restore and settings):
        raise InputError("use only one of --builtin, --regex, --labeler, --labels and --restore (which has no options)")
    if labels is None and (merge or label_column):
        raise InputError("--merge and --label-column require --labels FILE")
    if labels is not None and (unused_settings := set(settings) - {"pair"}):
        raise InputError(f"{min(unused_settings)} does not apply to labels from a file")

    datasets = (_find_sampled_datasets if restore is None else require_datasets)(store, model, dataset)
    old_samples, old_status = read_labelled_samples(store, datasets), build_status_table(store, datasets)
    if restore is not None:
        datasets = restore_version(store, restore, datasets)
    elif labels is not None:
        label_file = read_label_file(store, Path(labels).expanduser(), label_column or "label", progress)
        datasets = import_labels(store, datasets, label_file, merge, config.pair, progress)
    elif config.pair and len(settings) == 1 and not builtin:
        datasets = change_pair(store, datasets, config.pair)
    else:
        datasets = relabel_datasets(store, datasets, config, builtin, Executor(address, progress))
    relabeling = summarize_relabeling(store, datasets, old_samples, old_status, build_status_table(store, datasets))
    for warning in relabeling.summary["warnings"].explode().drop_nulls():
        progress.warn(warning)
    return relabeling


def export_samples(
    store: PathLike | Store,
    out: PathLike,
    *,
    model: str | None = None,
    dataset: str | None = None,
    unlabelled: bool = False,
) -> pl.DataFrame:
    """Write the samples to a file with an empty `label` column, for `relabel(labels=out)`, and return its rows.

    Args:
        store: The store, or its path or URL.
        out: A new .csv, .jsonl or .parquet file.
        model: Write only this model's samples.
        dataset: Write only this dataset's samples.
        unlabelled: Write only the samples without a label.

    Raises:
        InputError: `out` exists or has another suffix, or there are no samples to write.
    """
    store, path = open_store(store), Path(out).expanduser()
    check_table_path(path)
    if path.exists():
        raise InputError(f"{path} exists and may contain labels; delete it, or choose another file")
    table = build_export_table(store, _find_sampled_datasets(store, model, dataset), unlabelled)
    if table.is_empty():
        raise InputError("every sample has a label; omit --unlabelled to export them all")
    write_table(table, path)
    return table


def _find_sampled_datasets(store: Store, model: str | None, dataset: str | None) -> list[Dataset]:
    candidates = require_datasets(store, model, dataset)
    datasets = [entry for entry in candidates if len(store.samples(entry.model, entry.name).head(1).collect())]
    if not datasets:
        raise InputError(f"{store.path} has no samples to label; to relabel texts, edit their file and capture again")
    return datasets
