"""The section that shows matched pairs side by side."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from ...store import Dataset, Store
from ...store.views import ANNOTATION, get_pair
from ..formatting import list_distinct
from .names import get_model_names
from .section import Section
from .text_blocks import MAX_CHARACTERS, Comparison, Comparisons, Completion, Span

_MAX_PAIRS, _MAX_ANSWER_CHARACTERS = 3, 80
_DESCRIPTION = (
    "Two completions of one prompt with different labels. Up to the marker their tokens and residuals are identical. "
    "The final answer is boxed. The pairs shown are evenly spaced over the prompts, and not selected by content."
)


def build_section(store: Store, datasets: Sequence[Dataset]) -> Section:
    blocks = [_build_comparisons(store, dataset, str(number)) for number, dataset in enumerate(datasets, 1)]
    return Section("pairs", "Matched pairs", _DESCRIPTION, blocks)


def _build_comparisons(store: Store, dataset: Dataset, name: str) -> Comparisons:
    samples = store.samples(dataset.model, dataset.name).filter("in_pair").collect()
    prompt_ids, record = list_distinct(samples["prompt_id"]), store.get_annotation(dataset)
    annotations = store.log.read_table(record["table"]) if record else ANNOTATION.to_frame()
    rows, labels = [], get_pair(store.get_labels(dataset))
    indices = np.linspace(0, len(prompt_ids) - 1, min(_MAX_PAIRS, len(prompt_ids))).round().astype(int)
    for number, index in enumerate(indices, 1):
        pair = [samples.filter(prompt_id=prompt_ids[index], label=label).row(0, named=True) for label in labels]
        completions = [_build_completion(row, annotations.filter(sequence_id=row["sequence_id"])) for row in pair]
        sample = pair[0]
        note = f"diverges at token {sample['diverges_at'] - sample['prompt_length'] + 1:,} of the completion"
        rows.append(Comparison(f"Pair {number}", sample["prompt"], completions, note, _format_answer(sample, "gold")))
    roles, relations = (sorted(list_distinct(annotations[column])) for column in ("variable_role", "relation"))
    title = f"{get_model_names(store)[dataset.model]}, {dataset.name}"
    return Comparisons(name, title, rows, f"{len(rows)} of {len(prompt_ids):,} pairs", roles, relations)


def _format_answer(sample: dict[str, Any], column: str) -> str:
    return (sample[f"{column}_text"] or "") if sample[column] is None else f"{sample[column]:.10g}"


def _build_completion(sample: dict[str, Any], annotations: pl.DataFrame) -> Completion:
    text, prompt_length, offsets = sample["text"][:MAX_CHARACTERS], sample["prompt_length"], [0, *sample["token_ends"]]
    character_annotations: list[tuple[str | None, str | None]] = [(None, None)] * len(text)
    for position, role, relation in annotations.select("position", "variable_role", "relation").iter_rows():
        if 0 <= (token_index := position - prompt_length) < len(offsets) - 1:
            for index in range(offsets[token_index], min(offsets[token_index + 1], len(text))):
                character_annotations[index] = (None, None) if text[index].isspace() else (role, relation)
    answer_range = range(sample["answer_start"] or 0, sample["answer_end"] or 0)
    divergence_index = min(offsets[min(sample["diverges_at"] - prompt_length, len(offsets) - 1)], len(text))

    def build_spans(indices: range) -> list[Span]:
        groups = itertools.groupby(indices, lambda index: (*character_annotations[index], index in answer_range))
        return [Span("".join(text[index] for index in group), *attributes) for attributes, group in groups]

    answer = _format_answer(sample, "answer")[:_MAX_ANSWER_CHARACTERS]
    return Completion(
        f"{sample['label']}, answers {answer}" if answer else sample["label"],
        build_spans(range(divergence_index, len(text))),
        len(sample["text"]) - len(text),
        build_spans(range(divergence_index)),
    )
