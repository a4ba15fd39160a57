"""Checks and warnings about the datasets that an analysis reads."""

import polars as pl

from ...store import Dataset, Store
from ..datasets.models import explain_ignored_adapter
from ..progress import Progress
from ..stages.status import describe_missing_work


def has_activations(store: Store, dataset: Dataset) -> bool:
    return store.sequences(dataset.model, dataset.name).select(pl.col("captured").any()).collect().item()


def warn_about_dataset(store: Store, dataset: Dataset, progress: Progress) -> None:
    """Warn if the dataset is incomplete, or was computed without its model's adapter."""
    if warning := explain_ignored_adapter(store.get_model(dataset.model)):
        progress.warn_once(warning)
    if missing_work := describe_missing_work(store, dataset):
        progress.warn(f"{dataset.name}: {missing_work}, so the result is partial; rerun its command or study")


def warn_skipped_dataset(store: Store, dataset: Dataset, reason: str, progress: Progress) -> None:
    sequence_count = store.sequences(dataset.model, dataset.name).select(pl.len()).collect().item()
    progress.warn(f"{dataset.name} on {dataset.model}: all {sequence_count:,} sequences are excluded, since {reason}")
