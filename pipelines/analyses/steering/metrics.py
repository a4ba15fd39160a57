"""Computes the rows of a steering result from its scored samples. A cell is the samples of one arm at one scale."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import polars as pl

from ....probes import InsufficientDataError, Interval, mean_interval
from ....probes.metrics.paired_rates import paired_rate_interval
from ...config.steering import SteeringConfig

DIRECTION, RANDOM = "direction", "random"
Row = dict[str, Any]


def compute_steering_metrics(samples: pl.DataFrame, config: SteeringConfig) -> list[Row]:
    """Return the result rows of each arm (`DIRECTION` or `RANDOM`) and scale.

    `samples` has `dataset`, `arm`, `steer_scale`, `prompt_id`, `sample`, `group`, `label`, `truncated` and `logprob`.
    """
    cells = samples.partition_by("arm", "steer_scale", as_dict=True)
    labels, scale_count = samples["label"].drop_nulls().unique().sort(), len(set(samples["steer_scale"]) - {0})
    resampling, rows = (config.resamples, config.seed), []
    for (arm, scale), cell in cells.items():
        keys, labelled = {"dataset": cell["dataset"][0], "arm": arm, "steer_scale": scale}, cell.drop_nulls("label")
        for label in labels:
            rate = _compute_estimate(mean_interval, labelled["label"] == label, labelled["group"], *resampling)
            rows.append(keys | {"metric": "rate", "label": label} | rate)
        references = {"rate-change": cells[DIRECTION, 0]} if scale and (DIRECTION, 0) in cells else {}
        if arm == DIRECTION and (RANDOM, scale) in cells:
            references["rate-over-random"] = cells[RANDOM, scale]
        for metric, reference in references.items():
            # Samples with the same prompt and sample index use the same random numbers, so they are paired.
            pairs = labelled.join(reference.drop_nulls("label"), on=["prompt_id", "sample"], suffix="_reference")
            for label in labels:
                differences = (pairs["label"] == label).cast(int) - (pairs["label_reference"] == label).cast(int)
                change = _compute_estimate(paired_rate_interval, differences, pairs["group"], scale_count)
                rows.append(keys | {"metric": metric, "label": label} | change)
        for metric, column in (("logprob", "logprob"), ("truncation-rate", "truncated")):
            mean = _compute_estimate(mean_interval, cell[column], cell["group"], *resampling)
            rows.append(keys | {"metric": metric, "label": None} | mean)
    return rows


def _compute_estimate(compute_interval: Callable[..., Interval], *arguments: Any) -> Row:
    try:
        return asdict(compute_interval(*arguments))
    except InsufficientDataError as error:
        return {"flag": str(error)}
