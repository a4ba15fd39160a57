"""Tests whether a model's accuracy depends on the names of the variables."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
import polars as pl

from ....probes import InsufficientDataError, mean_interval
from ....probes.groups import MIN_GROUPS
from ....probes.metrics.contrasts import compute_permutation_p_value
from ....store import Dataset, Store
from ....store.views import CORRECT
from ...config.concepts import ConceptsConfig
from ...datasets.problems import AXES


def measure_name_bias(store: Store, dataset: Dataset, config: ConceptsConfig) -> Iterator[dict[str, Any]]:
    """Yield the accuracy for each value of `names`, their range, and the p-value of a permutation test."""
    # Use only `always_drawn` samples, because whether the others were drawn depends on earlier labels.
    samples = store.samples(dataset.model, dataset.name).filter("always_drawn", pl.col("label").is_not_null())
    samples = samples.select("prompt_id", *AXES, is_correct=(pl.col("label") == CORRECT).cast(pl.Float64)).collect()
    for (variant,), rows in samples.group_by("names", maintain_order=True):
        row = {"analysis": "name-bias", "arm": variant, "metric": "accuracy", "groups": rows["prompt_id"].n_unique()}
        try:
            yield row | asdict(mean_interval(rows["is_correct"], rows["prompt_id"], config.resamples, config.seed))
        except InsufficientDataError as error:
            yield row | {"n": len(rows), "flag": str(error)}

    other_axes = [axis for axis in AXES if axis != "names"]
    blocks = samples.pivot("names", index=other_axes, values="is_correct", aggregate_function=pl.element().mean())
    accuracies = blocks.drop(other_axes).drop_nulls().to_numpy()
    row = {"analysis": "name-bias", "arm": "all", "n": accuracies.size, "groups": len(accuracies)}
    if len(accuracies) < MIN_GROUPS or accuracies.shape[1] < 2:
        reason = f"not enough data: {len(accuracies)} sets of prompts differ only in their names; need {MIN_GROUPS}"
        yield row | {"metric": "p-value", "flag": reason}
        return
    yield row | {"metric": "accuracy-spread", "value": float(np.ptp(accuracies.mean(axis=0)))}
    yield row | {"metric": "p-value", "value": compute_permutation_p_value(accuracies, config.resamples, config.seed)}
