"""Estimates of a run's work: the rows of --dry-run, and the forecast before sampling."""

from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from ...cluster import Executor, Placement
from ...store import Dataset, Store
from ...store.views import get_pair
from ..config.study import StudyConfig
from ..progress import Progress
from .capture_planning import CaptureSize, estimate_row_bytes, measure_missing_captures
from .sample_planning import count_remaining_samples, find_unfinished_prompts, get_next_sample_indices
from .storage import MIN_COMPRESSION_RATIO

_CORE_THROUGHPUT = 4e10
"""Tokens per second times parameter count, for sampling on one CPU core with bfloat16 instructions."""
_CAPTURE_SPEEDUP = _FLOAT32_SLOWDOWN = 3
_TYPICAL_LENGTH_FRACTION = 0.65
"""The typical length of a completion, as a fraction of max_new_tokens."""


class _WorkEstimate(NamedTuple):
    samples: int
    sampled_tokens: int
    sequences: int
    tokens: int
    bytes: int
    at_most: bool
    """Whether the counts are upper bounds, because they depend on samples or labels that do not exist yet."""


def estimate_work(store: Store, datasets: Sequence[Dataset], study: StudyConfig, executor: Executor) -> pl.DataFrame:
    """Return each dataset's remaining work as a row. Captures that datasets share count only for the first one."""
    placement = executor.plan_placement(study.workers, study.gpus_per_worker)
    return pl.DataFrame(
        {
            "model": dataset.model,
            "dataset": dataset.name,
            "dtype": store.get_model(dataset.model).dtype,
            **_estimate_dataset(store, dataset, [d for d in datasets[:index] if d.model == dataset.model])._asdict(),
            "workers": placement.workers,
            "device": "gpu" if placement.gpus else "cpu",
        }
        for index, dataset in enumerate(datasets)
    )


def _estimate_dataset(store: Store, dataset: Dataset, earlier_datasets: Sequence[Dataset]) -> _WorkEstimate:
    model, capture = store.get_model(dataset.model), dataset.capture
    missing = measure_missing_captures(store, [*earlier_datasets, dataset]).get(dataset.name, CaptureSize())
    sample_count = max_new_tokens = 0
    future_lengths: list[int] = []
    if dataset.sampling_params:
        max_new_tokens = dataset.sampling_params.max_new_tokens
        for prompt in find_unfinished_prompts(store, dataset):
            sample_count += (count := count_remaining_samples(prompt, dataset.sampling_params))
            future_lengths += [len(prompt.token_ids) + max_new_tokens] * (count if capture.samples == "all" else 2)
    elif capture.samples == "pairs":  # Imported completions are paired once they are labeled.
        unlabeled = store.samples(dataset.model, dataset.name).filter(pl.col("label").is_null())
        top_lengths = unlabeled.group_by("prompt_id").agg(pl.col("n_tokens").top_k(2)).collect()
        future_lengths = top_lengths["n_tokens"].explode().drop_nulls().to_list()
    future_rows = sum(_get_max_row_count(dataset, length) for length in future_lengths)
    future_bytes = future_rows * estimate_row_bytes(model, len(capture.site_layers), capture.top_k)
    return _WorkEstimate(
        samples=sample_count,
        sampled_tokens=sample_count * max_new_tokens,
        sequences=missing.sequences + len(future_lengths),
        tokens=missing.tokens + sum(future_lengths),
        bytes=missing.bytes + future_bytes,
        at_most=bool(future_lengths),
    )


def _get_max_row_count(dataset: Dataset, length: int) -> int:
    """Return an upper bound on the stored positions of a sample of `length` tokens, prompt included."""
    kind, _, argument = dataset.capture.positions.partition(":")
    if kind == "last":
        return min(length, int(argument or 1))
    return dataset.sampling_params.max_new_tokens if kind == "completion" and dataset.sampling_params else length


def report_forecast(store: Store, datasets: Sequence[Dataset], placement: Placement, progress: Progress) -> None:
    """Report the expected size and duration of sampling and capturing `datasets`, which have unfinished prompts."""
    sample_range, seconds_range, max_bytes = [0, 0], [0.0, 0.0], 0
    for dataset in datasets:
        assert dataset.sampling_params is not None
        model, estimate = store.get_model(dataset.model), _estimate_dataset(store, dataset, [])
        prompts, pair = find_unfinished_prompts(store, dataset), get_pair(store.get_labels(dataset))
        first_round_count = sum(
            len(get_next_sample_indices(prompt.labels, dataset.sampling_params, pair)) for prompt in prompts
        )
        parameter_count = model.width * (12 * model.width * (model.n_layers - 1) + model.vocabulary_size)
        tokens_per_second = _CORE_THROUGHPUT * placement.threads * placement.workers / parameter_count
        tokens_per_second /= _FLOAT32_SLOWDOWN if model.dtype == "float32" else 1
        max_bytes += estimate.bytes
        for bound, sample_count in enumerate((first_round_count, estimate.samples)):
            token_count = sample_count * dataset.sampling_params.max_new_tokens + estimate.tokens / _CAPTURE_SPEEDUP
            sample_range[bound] += sample_count
            seconds_range[bound] += _TYPICAL_LENGTH_FRACTION * token_count / tokens_per_second
    minutes = _format_range(*(max(1, round(seconds / 60)) for seconds in seconds_range))
    duration = "" if placement.gpus else f", in roughly {minutes} min on a recent CPU"
    progress.note(
        f"expect {_format_range(*sample_range)} samples and at most {max_bytes / 1e9:,.1f} GB of activations{duration}"
    )
    if (free_bytes := store.get_free_bytes()) is not None and free_bytes < MIN_COMPRESSION_RATIO * max_bytes:
        progress.warn(f"{store.path} has {free_bytes / 1e9:,.1f} GB free, which may be too little for the activations")


def _format_range(low: int, high: int) -> str:
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"
