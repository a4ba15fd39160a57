"""Collecting a probe analysis's metrics, and the per-example scores from which they are computed."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from ....probes import Interval, auc_difference_interval, r2_difference_interval, r2_interval, resample_auc
from ....probes.model_selection.arms import Arm
from ....probes.model_selection.refitting import Refits, compute_refit_interval
from ....store.views import RESULTS
from ...config.linear_probe import ProbeStatisticsConfig
from .examples import Examples

_RESULT_COLUMNS = {
    **RESULTS,
    **dict.fromkeys(("method", "framing", "target", "grouped_by", "population", "left_out", "pool"), pl.String),
    **dict.fromkeys(("groups", "seed", "label_version", "refits"), pl.Int64),
    "classes": pl.List(pl.String),
}
_REFIT_COLUMNS = {
    **dict.fromkeys(("analysis", "arm", "method"), pl.String),
    **dict.fromkeys(("layer", "pair"), pl.Int64),
    "auc": pl.Float64,
}


class RowKey(NamedTuple):
    """Identifies a group of result rows and their scores."""

    test_name: str
    """The tested dataset's key in `Examples.metadata`."""
    columns: Mapping[str, Any]
    """`analysis` and `arm`, and any of `layer`, `method` and `split`."""


class Scores(NamedTuple):
    """Example indices, and each example's group, fold, label and score."""

    rows: np.ndarray
    groups: np.ndarray
    folds: np.ndarray
    labels: np.ndarray
    values: np.ndarray

    @classmethod
    def from_arm(cls, arm: Arm, labels: np.ndarray, values: np.ndarray) -> Self:
        return cls(arm.test, arm.test_groups, arm.test_folds, labels[arm.test], values)

    @classmethod
    def concatenate(cls, parts: Sequence[Scores]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def metric(self) -> str:
        """The name of the headline (primary) metric: r2 for float labels, and otherwise auc."""
        return "r2" if self.labels.dtype.kind == "f" else "auc"

    def compute_difference(self, other: Scores, config: ProbeStatisticsConfig) -> Interval:
        """Return this headline metric minus that of `other`, paired on the rows of `other`."""
        paired_values, resampling = self.values[np.searchsorted(self.rows, other.rows)], (config.resamples, config.seed)
        if self.metric == "r2":
            return r2_difference_interval(other.labels, paired_values, other.values, other.groups, *resampling)
        sides = (other.labels, paired_values, other.groups), (other.labels, other.values, other.groups)
        return replace(auc_difference_interval(*sides, *resampling, config.intervals), n=len(other.rows))

    def compute_interval(self, config: ProbeStatisticsConfig) -> Interval:
        """Return the headline metric with its bootstrap interval."""
        if self.metric == "r2":
            return r2_interval(self.labels, self.values, self.groups, config.resamples, config.seed)
        sample = resample_auc(self.labels, self.values, self.groups, config.resamples, config.seed)
        return sample.compute_interval(config.intervals)


class ResultTableBuilder:
    """Accumulates the `results`, `scores` and `refits` tables of one job."""

    def __init__(self, examples: Examples, config: ProbeStatisticsConfig) -> None:
        self.examples, self.config = examples, config
        self._metrics: list[dict[str, Any]] = []
        self._scores: list[pl.DataFrame] = []
        self._refits: list[dict[str, Any]] = []

    def add_metric(self, key: RowKey, metric: str, value: Interval | float | None, **columns: Any) -> None:
        values = asdict(value) if isinstance(value, Interval) else {"value": value}
        constants = self.examples.metadata[key.test_name] | {"classes": self.examples.classes}
        self._metrics.append({**constants, **key.columns, "metric": metric, **values, **columns})

    def add_scores(self, key: RowKey, scores: Scores, intervals: Mapping[str, Interval], **columns: np.ndarray) -> None:
        """Add per-example `scores` with further `columns`, and a result row for each metric in `intervals`."""
        for metric, interval in intervals.items():
            self.add_metric(key, metric, interval, groups=len(np.unique(scores.groups)))
        rows, values = self.examples.table.select("dataset", "sequence_id", "position")[scores.rows], scores.values
        classes = self.examples.classes
        dtypes = _RESULT_COLUMNS | {"split": pl.Int64}
        self._scores.append(
            rows.with_columns(
                pl.lit(self.examples.metadata[key.test_name]["model"]).alias("model"),
                *(pl.lit(value, dtypes[column]).alias(column) for column, value in key.columns.items()),
                pl.Series("group", scores.groups, pl.Int64),
                pl.Series("fold", scores.folds, pl.Int64),
                pl.Series("target", classes).gather(scores.labels) if classes else pl.Series("target", scores.labels),
                pl.Series("score", values) if values.ndim == 1 else pl.Series("class_scores", values.tolist()),
                **columns,
            )
        )

    def add_refit_metric(self, key: RowKey, splits: Sequence[Scores], refits: Refits) -> Interval:
        """Add `refits`, and add and return the mean metric of `splits`. Its interval includes the refits' variance."""
        config, scored_rows = self.config, [(scores.rows, scores.values) for scores in splits]
        interval = compute_refit_interval(refits, self.examples.labels, scored_rows, config.resamples, config.seed)
        group_count = len(np.unique(Scores.concatenate(splits).groups))
        self.add_metric(key, splits[0].metric, interval, groups=group_count, refits=len(refits.aucs))
        self._refits += [
            {**key.columns, "layer": refits.layers and refits.layers[index], "pair": index // 2, "auc": auc}
            for index, auc in enumerate(refits.aucs.tolist())
        ]
        return interval

    def add_baseline(
        self, key: RowKey, baseline: Scores | str, headlines: Mapping[str, tuple[int | None, Scores]]
    ) -> None:
        """Add an arm's bag-of-words `baseline` (or why it has none), and each headline's paired difference.

        `headlines` maps each method to its layer and scores.
        """
        baseline_key = RowKey(key.test_name, {**key.columns, "analysis": "bag-of-words", "method": "bag-of-words"})
        if isinstance(baseline, str):
            self.add_metric(baseline_key, "auc" if self.examples.classes else "r2", None, flag=baseline)
            return
        self.add_scores(baseline_key, baseline, {baseline.metric: baseline.compute_interval(self.config)})
        for method, (layer, scores) in headlines.items():
            columns = {**key.columns, "analysis": "bag-of-words-difference", "layer": layer, "method": method}
            self.add_metric(
                RowKey(key.test_name, columns), scores.metric, scores.compute_difference(baseline, self.config)
            )

    def build(self) -> dict[str, pl.DataFrame]:
        return {
            "results": pl.DataFrame(self._metrics, schema=_RESULT_COLUMNS),
            "scores": pl.concat(self._scores, how="diagonal", rechunk=True),
            "refits": pl.DataFrame(self._refits, schema=_REFIT_COLUMNS),
        }
