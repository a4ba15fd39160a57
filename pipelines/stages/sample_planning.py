"""Finds the samples that a dataset is missing, and splits them among workers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import polars as pl

from ...store import Dataset, SamplingParams, Store
from ...store.views import DEFAULT_PAIR, ClassPair, get_pair
from ..labeling.labeler import Labeler, LabelerInput, NullLabeler, SampleLabel
from ..labeling.versions import build_labeler_inputs

_MAX_ASSIGNMENT_SAMPLES = 65_536
"""The maximum number of samples in an assignment's first round. This many samples take minutes on a GPU, so the
underfilled batches at the end are a small fraction of the run time."""


class SamplePrefix(NamedTuple):
    """A sample that was drawn with another max_new_tokens, and is to be continued or truncated."""

    sample_key: str
    completion_ids: tuple[int, ...]


@dataclass(frozen=True)
class PromptState:
    dataset: Dataset
    prompt_id: str
    draw_key: str
    """A digest of the prompt, and of the sampling settings that determine its samples."""
    prompt: str
    gold: float | None
    gold_text: str | None
    in_reasoning: bool
    token_ids: list[int]
    labels: dict[int, str | None]
    """The labels of the existing samples, by sample index."""
    prefixes: dict[int, SamplePrefix]
    """The stored samples to continue or truncate, by sample index."""
    unlabeled_inputs: tuple[LabelerInput, ...] = ()
    """Committed samples whose labels were lost when their worker died."""


@dataclass(frozen=True)
class SamplingAssignment:
    """Prompts of one dataset, or of several scales of one steering sweep, which then share a batch."""

    labeler: Labeler | NullLabeler
    prompts: list[PromptState]
    failure_count: int = 0
    """The number of actor failures since any part of the assignment was last committed."""

    def __len__(self) -> int:
        return len(self.prompts)

    @property
    def params(self) -> SamplingParams:
        params = self.prompts[0].dataset.sampling_params
        assert params is not None
        return params

    @property
    def remaining_work(self) -> int:
        """The maximum number of samples left to draw."""
        return sum(count_remaining_samples(prompt, self.params) for prompt in self.prompts)

    def split(self, part_count: int) -> list[Self]:
        return [replace(self, prompts=self.prompts[index::part_count]) for index in range(min(part_count, len(self)))]

    def split_among_workers(self, worker_count: int) -> list[Self]:
        """Split into the smallest multiple of `worker_count` parts that satisfies `_MAX_ASSIGNMENT_SAMPLES`."""
        sample_count = sum(len(get_next_sample_indices(p.labels, self.params, self.labeler.pair)) for p in self.prompts)
        return self.split(worker_count * math.ceil(sample_count / (worker_count * _MAX_ASSIGNMENT_SAMPLES)))


def get_next_sample_indices(
    labels: Mapping[int, str | None], params: SamplingParams, pair: ClassPair = DEFAULT_PAIR
) -> list[int]:
    """Return the indices of the samples that a prompt with these `labels` needs next.

    With `until_pair`, samples are drawn in rounds of `min_samples` until both classes of `pair` occur. Only complete
    rounds are checked, so the result does not depend on the order in which samples finish.
    """
    round_size = params.min_samples if params.until_pair else params.k
    for round_end in range(round_size, params.k + round_size, round_size):
        indices = range(min(round_end, params.k))
        if missing := [index for index in indices if index not in labels]:
            return missing
        if set(pair) <= {labels[index] for index in indices}:
            break
    return []


def count_remaining_samples(prompt: PromptState, params: SamplingParams) -> int:
    """Return the maximum number of samples left to draw. `until_pair` may stop earlier."""
    return params.k - len(prompt.labels)


def find_unfinished_prompts(store: Store, dataset: Dataset, prompt_ids: list[str] | None = None) -> list[PromptState]:
    """Return the prompts that need more samples according to their stored labels, optionally among `prompt_ids`."""
    if (params := dataset.sampling_params) is None:
        return []
    is_selected = pl.lit(True) if prompt_ids is None else pl.col("prompt_id").is_in(prompt_ids)
    samples = store.samples(dataset.model, dataset.name).filter(is_selected).select("prompt_id", "sample", "label")
    samples, labels = samples.collect(), dict[str, dict[int, str | None]]()
    for prompt_id, index, label in samples.iter_rows():
        labels.setdefault(prompt_id, {})[index] = label
    inputs, pair = store.read_inputs(dataset).filter(is_selected), get_pair(store.get_labels(dataset))
    inputs = inputs.filter(
        [bool(get_next_sample_indices(labels.get(prompt_id, {}), params, pair)) for prompt_id in inputs["prompt_id"]]
    )
    draws_longest_first = (
        store.read_draws(store.get_model(dataset.model))
        .join(inputs.select("draw_key", "prompt_id"), on="draw_key", maintain_order="left")
        .join(samples, on=["prompt_id", "sample"], how="anti", maintain_order="left")
        .sort(pl.col("completion_ids").list.len(), descending=True, maintain_order=True)
        .select("prompt_id", "sample", "sample_key", "completion_ids")
    )
    prefixes: dict[str, dict[int, SamplePrefix]] = {}
    for prompt_id, index, sample_key, completion_ids in draws_longest_first.iter_rows():
        prefixes.setdefault(prompt_id, {}).setdefault(index, SamplePrefix(sample_key, tuple(completion_ids)))
    inputs = inputs.select("prompt_id", "draw_key", "prompt", "gold", "gold_text", "in_reasoning", "token_ids")
    return [
        PromptState(
            dataset, **row, labels=labels.get(row["prompt_id"], {}), prefixes=prefixes.get(row["prompt_id"], {})
        )
        for row in inputs.iter_rows(named=True)
    ]


def find_prompts_to_sample(
    store: Store, dataset: Dataset, worker_labels: Mapping[str, SampleLabel], prompt_ids: list[str] | None = None
) -> list[PromptState]:
    """Return the prompts that remain unfinished when the uncommitted `worker_labels` (by sequence_id) are applied."""
    if (params := dataset.sampling_params) is None:
        return []
    prompts = {prompt.prompt_id: prompt for prompt in find_unfinished_prompts(store, dataset, prompt_ids)}
    samples = store.samples(dataset.model, dataset.name).filter(pl.col("prompt_id").is_in(list(prompts)))
    unlabeled = samples.filter(pl.col("label").is_null()).collect()
    for prompt_id, sample in zip(unlabeled["prompt_id"], build_labeler_inputs(unlabeled), strict=True):
        prompt = prompts[prompt_id]
        if sample.sequence_id in worker_labels:
            prompt.labels[sample.sample] = worker_labels[sample.sequence_id].label
        else:
            prompt.labels[sample.sample] = None  # It may have been committed since the prompts were read.
            prompts[prompt_id] = replace(prompt, unlabeled_inputs=(*prompt.unlabeled_inputs, sample))
    pair = get_pair(store.get_labels(dataset))
    return [prompt for prompt in prompts.values() if get_next_sample_indices(prompt.labels, params, pair)]
