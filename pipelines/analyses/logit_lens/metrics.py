"""Aggregates the logit lens's scores into result rows. A run is one sample of a pair, at one answer occurrence."""

import polars as pl

from ....store.views import CORRECT, INCORRECT
from ...config.logit_lens import LogitLensConfig
from ..answer_pairs.estimates import BootstrapEstimator, Row

ARM_SUFFIXES = {"final": "", "first": "-first"}
"""Maps an occurrence of the answer to the suffix of its arms' names, as in `incorrect-first`."""


def compute_lens_metrics(scores: pl.DataFrame, config: LogitLensConfig) -> list[Row]:
    """Return the result rows of `scores`, which must be sorted by layer within each run."""
    estimator, rows = BootstrapEstimator(config), []
    for occurrence, suffix in ARM_SUFFIXES.items():
        if scores.filter(arm=CORRECT + suffix).is_empty():
            continue
        runs = {}
        for label, counterpart in ((INCORRECT, "gold"), (CORRECT, "wrong")):
            arm_scores = scores.filter(arm=label + suffix)
            runs[label] = _summarize_runs(arm_scores, counterpart)
            metrics = _compute_layer_metrics(arm_scores, estimator)
            metrics += _compute_run_metrics(runs[label], estimator, occurrence == "first")
            rows += [{"site": occurrence, "arm": label + suffix, **metric} for metric in metrics]
        pairs = runs[INCORRECT].join(runs[CORRECT], on="prompt_id", suffix="_correct", maintain_order="left")
        gap = pl.col("takeover") - pl.col("takeover_correct")
        estimate = estimator.estimate_mean(pairs.filter(gap.is_not_null()), gap, bounded=False)
        rows.append({"site": occurrence, "arm": INCORRECT + suffix, "metric": "takeover-gap", **estimate})
    return rows


def _summarize_runs(scores: pl.DataFrame, counterpart: str) -> pl.DataFrame:
    """Return each run's `takeover` (its first `taken_over` layer) and `overturned`.

    `overturned` is true if the `counterpart` token has rank 1 at some layer, but the emitted token leads at the last.
    """
    return scores.group_by("prompt_id", "group", "repeated", maintain_order=True).agg(
        takeover=pl.col("layer").filter("taken_over").min(),
        overturned=(pl.col(f"{counterpart}_rank") == 1).any() & (pl.col("margin").last() > 0),
    )


def _compute_layer_metrics(scores: pl.DataFrame, estimator: BootstrapEstimator) -> list[Row]:
    rows = []
    for (layer,), layer_scores in scores.group_by("layer", maintain_order=True):
        estimates = {"lead-rate": estimator.estimate_mean(layer_scores, pl.col("margin") > 0)}
        for token in ("gold", "wrong") if layer_scores["gold_rank"].count() else ():
            estimates[f"{token}-rank"] = estimator.estimate_median(layer_scores, pl.col(f"{token}_rank"))
            estimates[f"{token}-probability"] = estimator.estimate_mean(layer_scores, pl.col(f"{token}_probability"))
        rows += [{"layer": layer, "metric": metric, **estimate} for metric, estimate in estimates.items()]
    return rows


def _compute_run_metrics(runs: pl.DataFrame, estimator: BootstrapEstimator, with_repeat_rate: bool) -> list[Row]:
    estimates = {
        "takeover-layer": estimator.estimate_median(runs.drop_nulls("takeover"), pl.col("takeover")),
        "takeover-rate": estimator.estimate_mean(runs, pl.col("takeover").is_not_null()),
        "overturned-rate": estimator.estimate_mean(runs, pl.col("overturned")),
    } | ({"repeat-rate": estimator.estimate_mean(runs, pl.col("repeated"))} if with_repeat_rate else {})
    return [{"metric": metric, **estimate} for metric, estimate in estimates.items()]
