"""Builds rows of the results table from per-pair scores, with intervals from a bootstrap over groups."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import polars as pl

from ....probes.groups import MIN_GROUPS
from ....probes.metrics.bootstrap import resample_statistic
from ....probes.metrics.wilson import count_effective_groups
from ....store import Dataset, Store
from ....store.views import RESULTS
from ...config.pairs import PairAnalysisConfig

Row = dict[str, Any]
WeightedStatistic = Callable[[np.ndarray], np.ndarray]
"""Maps row weights [resamples, rows] to values [resamples]."""

_EXTRA_COLUMNS = {
    **dict.fromkeys(("site", "framing"), pl.String),
    **dict.fromkeys(("groups", "seed", "label_version"), pl.Int64),
    "trivial": pl.Boolean,
}


@dataclass(frozen=True)
class BootstrapEstimator:
    """Each method takes one row per pair, with a `group` column, and returns the columns of one result row."""

    config: PairAnalysisConfig

    def estimate_statistic(self, rows: pl.DataFrame, statistic: WeightedStatistic, bounded: bool = False) -> Row:
        """Estimate `statistic` with a Wilson interval if it is `bounded` to [0, 1], else with a percentile one."""
        group_ids, groups = np.unique(rows["group"].to_numpy(), return_inverse=True)
        counts = {"n": len(rows), "groups": len(group_ids)}
        if len(group_ids) < MIN_GROUPS:
            return counts | {"flag": f"not enough data: {len(group_ids)} groups, and an interval needs {MIN_GROUPS}"}
        resamples, seed = self.config.resamples, self.config.seed
        effective_groups = count_effective_groups(groups) if bounded else None
        distribution = resample_statistic(
            lambda weights: statistic(weights[:, groups].astype(float)), groups, resamples, seed, effective_groups
        )
        return asdict(distribution.compute_interval()) | counts

    def estimate_mean(self, rows: pl.DataFrame, value: pl.Expr, bounded: bool = True) -> Row:
        values = _evaluate_column(rows, value)
        return self.estimate_statistic(rows, lambda weights: weights @ values / weights.sum(1), bounded)

    def estimate_ratio(self, rows: pl.DataFrame, numerator: pl.Expr, denominator: pl.Expr) -> Row:
        """Estimate sum(`numerator`) / sum(`denominator`). A mean of ratios would be dominated by small denominators."""
        numerators, denominators = _evaluate_column(rows, numerator), _evaluate_column(rows, denominator)
        if len(rows) >= MIN_GROUPS and denominators.sum() <= 0:
            return {"n": len(rows), "groups": rows["group"].n_unique(), "flag": "the unpatched runs have no gap"}

        def compute_ratio(weights: np.ndarray) -> np.ndarray:
            return weights @ numerators / np.where(weights @ denominators > 0, weights @ denominators, np.nan)

        return self.estimate_statistic(rows, compute_ratio)

    def estimate_median(self, rows: pl.DataFrame, value: pl.Expr) -> Row:
        rows = rows.sort(value)
        values = _evaluate_column(rows, value)

        def compute_median(weights: np.ndarray) -> np.ndarray:
            cumulative = weights.cumsum(1)
            half = cumulative[:, -1:] / 2
            return (values[(cumulative >= half).argmax(1)] + values[(cumulative > half).argmax(1)]) / 2

        return self.estimate_statistic(rows, compute_median)


def _evaluate_column(rows: pl.DataFrame, expression: pl.Expr) -> np.ndarray:
    return rows.select(expression.cast(pl.Float64)).to_series().to_numpy()


def build_results_table(store: Store, dataset: Dataset, analysis: str, seed: int, rows: list[Row]) -> pl.DataFrame:
    """Return `rows` in the schema of the results table, with the columns that describe `dataset`."""
    labels = store.get_labels(dataset)
    common: Row = {"model": dataset.model, "dataset": dataset.name, "analysis": analysis, "trivial": False}
    common |= {"seed": seed, "framing": dataset.framing.style, "label_version": labels and labels.version}
    return pl.DataFrame([common | row for row in rows], {**RESULTS, **_EXTRA_COLUMNS})
