"""Aggregates patching's scores into result rows. A trial decodes one answer, unpatched or with one layer patched."""

import numpy as np
import polars as pl

from ...config.patching import PatchingConfig
from ..answer_pairs.estimates import BootstrapEstimator, Row

_LOGIT_DIFFERENCE = pl.col("logit_difference")
_LOGIT_CHANGE = _LOGIT_DIFFERENCE - pl.col("unpatched_difference")


def compute_patching_metrics(scores: pl.DataFrame, last_layer: int, config: PatchingConfig) -> list[Row]:
    """Return the result rows of `scores`, which must be sorted by pair and then by layer."""
    estimator, rows = BootstrapEstimator(config), []
    # The last layer's residual alone determines the next token, so its rows are marked `trivial`.
    trivial_layer = last_layer if config.activation_site == "residual" else None
    for (arm,), arm_scores in scores.drop_nulls("layer").group_by("arm", maintain_order=True):
        trials = _join_unpatched(arm_scores, scores, is_reverse=arm == "reverse")
        metrics = [
            {"layer": layer, "trivial": layer == trivial_layer, "metric": metric, **estimate}
            for (layer,), layer_trials in trials.group_by("layer", maintain_order=True)
            for metric, estimate in _compute_layer_metrics(layer_trials, estimator).items()
        ]
        if arm in ("correct", "reverse"):
            onset = _estimate_onset(trials, last_layer, estimator)
            metrics.append({"metric": "onset-layer", "trivial": onset.get("value", -1) == trivial_layer, **onset})
        if arm == "own":
            counts = {"n": trials["prompt_id"].n_unique(), "groups": trials["group"].n_unique()}
            metrics.append({"metric": "rounding", "value": trials.select(_LOGIT_CHANGE.abs().max()).item(), **counts})
        rows += [{"arm": arm, **metric} for metric in metrics]
    unpatched = _join_unpatched(scores.filter(arm="unpatched"), scores, is_reverse=False)
    estimates = {
        "right-rate": estimator.estimate_mean(unpatched, pl.col("hit")),
        "same-rate": estimator.estimate_mean(unpatched, pl.col("number").eq_missing(pl.col("sampled"))),
        "logit-gap": estimator.estimate_mean(unpatched, pl.col("gap"), bounded=False),
    }
    rows += [{"arm": "unpatched", "metric": metric, **estimate} for metric, estimate in estimates.items()]
    return [{"site": config.occurrence, **row} for row in rows]


def _join_unpatched(trials: pl.DataFrame, scores: pl.DataFrame, is_reverse: bool) -> pl.DataFrame:
    """Add each trial's unpatched outcome, and `gap`: the correct side's logit difference minus the incorrect side's."""
    unpatched = scores.filter(arm="unpatched-reverse" if is_reverse else "unpatched").select(
        "prompt_id", unpatched_number="number", unpatched_hit="hit", unpatched_difference=_LOGIT_DIFFERENCE
    )
    correct, incorrect = (_LOGIT_DIFFERENCE.filter(arm=arm).first() for arm in ("unpatched-reverse", "unpatched"))
    gaps = scores.group_by("prompt_id").agg(gap=correct - incorrect)
    trials = trials.join(unpatched.join(gaps, on="prompt_id"), on="prompt_id", maintain_order="left")
    return trials.with_columns(change_to_donor=-_LOGIT_CHANGE if is_reverse else _LOGIT_CHANGE)


def _compute_layer_metrics(trials: pl.DataFrame, estimator: BootstrapEstimator) -> dict[str, Row]:
    return {
        "flip-rate": estimator.estimate_mean(trials.filter(~pl.col("unpatched_hit")), pl.col("hit")),
        "recovered": estimator.estimate_ratio(trials, pl.col("change_to_donor"), pl.col("gap")),
        "changed-rate": estimator.estimate_mean(trials, pl.col("number").ne_missing(pl.col("unpatched_number"))),
    }


def _estimate_onset(trials: pl.DataFrame, last_layer: int, estimator: BootstrapEstimator) -> Row:
    """Estimate the layer from which the flip rate stays at 0.5 or more, or `last_layer + 1` if there is none."""
    layers = np.array([*trials["layer"].unique().sort(), last_layer + 1], float)
    pairs = trials.filter(~pl.col("unpatched_hit")).group_by("prompt_id", "group", maintain_order=True).agg("hit")
    hits = np.array(pairs["hit"].to_list(), float)

    def compute_onset(weights: np.ndarray) -> np.ndarray:
        is_flipped = 2 * weights @ hits >= weights.sum(1, keepdims=True)
        trailing_count = np.logical_and.accumulate(is_flipped[:, ::-1], axis=1).sum(1)
        return layers[-1 - trailing_count]

    estimate = estimator.estimate_statistic(pairs, compute_onset)
    if estimate.get("value") == last_layer + 1:
        return {"n": estimate["n"], "groups": estimate["groups"], "flag": "the flip rate ends below 0.5"}
    return estimate
