"""Scores steered completions with the unsteered model, as a measure of output degradation."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import polars as pl

from ....cluster import Executor
from ....store import Dataset, Store
from ...config.steering import SteeringConfig
from ...datasets.models import resolve_stored_model
from ...stages.model_loading import translate_engine_errors
from ...stages.worker import ModelWorker
from ...stages.worker_group import WorkerGroup

_SCHEMA = {"sequence_id": pl.String, "logprob": pl.Float64}
_SAMPLES_PER_ASSIGNMENT = 1024


class LogprobWorker(ModelWorker):
    def score(self, samples: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """Yield tables of `sequence_id` and `logprob`, for samples with `token_ids` and `prompt_length`."""
        from ...engine import capture

        sequences = samples["token_ids"].to_list()
        positions = [
            np.arange(start - 1, len(x) - 1) for start, x in zip(samples["prompt_length"], sequences, strict=True)
        ]
        with translate_engine_errors():
            for batch in capture(self._model, sequences, positions, [], top_k=1):
                counts = np.array([len(positions[index]) for index in batch.indices])
                sums = np.add.reduceat(batch.next_logprob.astype(np.float64), counts.cumsum() - counts)
                yield samples[batch.indices].select("sequence_id", logprob=pl.Series(sums / counts))


def add_logprobs(
    samples: pl.DataFrame, dataset: Dataset, config: SteeringConfig, store: Store, executor: Executor
) -> pl.DataFrame:
    """Add `logprob`: the unsteered model's mean log-probability of each sample's completion tokens."""
    # Reuse the values in stored results, so that rerunning the analysis after a relabel loads no model.
    stored_tables = (
        store.details(record["number"]).select(*_SCHEMA)
        for record in store.list_latest_results()
        if record["settings"]["kind"] == config.kind and record["inputs"][0]["model"] == dataset.model
    )
    tables = [pl.DataFrame(schema=_SCHEMA), *stored_tables]
    unscored_samples = samples.join(pl.concat(tables), on="sequence_id", how="anti")
    if len(unscored_samples):
        tables += _score_samples(unscored_samples, dataset, config, store, executor)
    logprobs = pl.concat(tables).unique("sequence_id", keep="first")
    return samples.join(logprobs, on="sequence_id", how="left", maintain_order="left")


def _score_samples(
    samples: pl.DataFrame, dataset: Dataset, config: SteeringConfig, store: Store, executor: Executor
) -> list[pl.DataFrame]:
    model = resolve_stored_model(store, dataset)
    create_worker = partial(LogprobWorker, store.path, model.record, model.files)
    group = WorkerGroup(store, create_worker, executor, config.workers, config.gpus_per_worker)
    # Sort so that samples of the same prompt are adjacent at all scales, and `capture` computes their prefix once.
    samples = samples.select("sequence_id", "token_ids", "prompt_length").sort("token_ids")

    def run_assignments() -> list[pl.DataFrame]:
        tables = []
        with executor.progress.stage("scoring the completions without steering", len(samples)) as advance:
            for table in group.get_pool().run("score", list(samples.iter_slices(_SAMPLES_PER_ASSIGNMENT))):
                tables.append(table)
                advance(len(table), 0)
        return tables

    return group.run_with_retries(run_assignments)
