"""The rates at which a saved probe's threshold flags the rows of a scored dataset."""

from contextlib import suppress

import numpy as np
import polars as pl

from .... import probes
from ....store import Dataset
from ...datasets.text_hashes import get_user_turns, hash_text
from ...formatting import Estimate
from ...progress import Progress
from ..common.conditions import find_column
from ..common.grouping import GroupedRows, get_text_column, group_rows
from ..common.targets import match_classes
from .saved_probe import SavedProbe


def report_monitor_metrics(
    dataset: Dataset, rows: pl.DataFrame, scores: np.ndarray, saved: SavedProbe, progress: Progress
) -> None:
    """Report the flagged count and, if `rows` have labels, the recall and the false-positive rate.

    Rows whose text or prompt was used for training or calibration are excluded from the two rates.
    """
    metadata, threshold = saved.metadata, saved.threshold
    assert threshold and metadata.classes
    parts = [f"{np.count_nonzero(scores > threshold.value):,} of {len(scores):,} flagged"]
    target, text_column = find_column(metadata.target, rows.columns), get_text_column(dataset)
    if target and text_column in rows.columns and not rows[target].dtype.is_nested():
        labels = match_classes(rows[target], metadata.classes)
        is_seen = _mask_seen_texts(rows[text_column], dataset.framing.conversations, saved) & labels.is_not_null()
        if (is_used := labels.is_not_null() & ~is_seen).any():
            used_rows = GroupedRows(dataset, rows.filter(is_used), find_column(metadata.group, rows.columns))
            groups = probes.merge_groups(*group_rows([used_rows], progress).keys)
            arguments = (labels.filter(is_used).to_numpy(), scores[is_used.to_numpy()], threshold, groups)
            metrics = {"recall": probes.recall_interval, "false-positive rate": probes.false_positive_rate_interval}
            for name, compute_interval in metrics.items():
                with suppress(probes.InsufficientDataError):  # The dataset may have one class only.
                    interval = compute_interval(*arguments)
                    parts.append(f"{name} {Estimate.from_row(vars(interval))} (n = {interval.n:,})")
        if is_seen.any():
            parts.append(f"{is_seen.sum():,} rows with a training or control text are excluded from the rates")
    progress.note(f"{dataset.name} on {dataset.model}, threshold for fpr={metadata.fpr:g}: {'; '.join(parts)}")


def _mask_seen_texts(texts: pl.Series, is_conversation: bool, saved: SavedProbe) -> pl.Series:
    """Return whether each of `texts` is a training or control text of `saved`.

    A conversation also matches by its last user turn, unless over 10% of `texts` share that turn.
    """
    hashes = frozenset().union(*filter(None, [saved.training_hashes, saved.control_hashes]))
    is_seen = pl.Series([hash_text(text) in hashes for text in texts])
    if not is_conversation:
        return is_seen
    prompts = pl.DataFrame({"hash": [hash_text("".join(get_user_turns(text)[-1:])) for text in texts]})
    is_uncommon = pl.len().over("hash") <= max(len(texts) / 10, 1)
    return is_seen | prompts.select(is_uncommon & pl.col("hash").is_in(list(hashes))).to_series()
