"""Assembles a store's report: the sections in order, and the notices above them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import polars as pl

from ...store import Dataset, Store
from ...store.analysis_versions import has_current_version
from ...store.commit_log import Record
from ..formatting import join_words, list_distinct
from ..labeling.labeler import format_labeler
from ..reporting import label_audit, matched_pairs, provenance
from ..reporting.names import get_model_names
from ..reporting.section import Figure, Section
from ..stages.status import describe_missing_work
from .sections import build_sections

CURRENT, DROPPED, STALE = "current", "activations dropped since", "stale"
_NOTICE_TEMPLATES = {
    STALE: "These stale results are omitted, since their rows, labels, activations or method have changed: {}. "
    "Rerun their commands to update them.",
    DROPPED: "Computed from activations that have since been dropped: {}. Their rows and labels are unchanged.",
}


class ReportContents(NamedTuple):
    result_rows: pl.DataFrame
    """The rows of the results table that are not stale."""
    notices: list[str]
    sections: list[Section]


def read_contents(store: Store) -> ReportContents:
    """Return what the report of `store` shows. Sections have unique names and no empty blocks."""
    statuses = {record["number"]: get_result_status(store, record) for record in store.list_latest_results()}
    shown_numbers = [number for number, status in statuses.items() if status != STALE]
    result_rows = (store.results(*shown_numbers) if shown_numbers else store.results().clear()).collect()
    sampled_datasets = [dataset for dataset in store.list_datasets() if dataset.sampling]
    sections = [
        *build_sections(store, shown_numbers),
        label_audit.build_section(store, sampled_datasets),
        matched_pairs.build_section(store, sampled_datasets),
        provenance.build_section(store, result_rows, statuses),
    ]
    return ReportContents(result_rows, list(_generate_notices(store, statuses)), _normalize_sections(sections))


def get_result_status(store: Store, record: Record) -> str:
    """Return CURRENT, STALE, or DROPPED for a result that is stale only because its activations were dropped."""
    if not store.is_stale(record):
        return CURRENT
    if not has_current_version(record):
        return STALE
    datasets = {(entry.model, entry.name): entry for entry in store.list_datasets()}
    for recorded_state in record["inputs"]:
        model, dataset = recorded_state["model"], recorded_state["dataset"]
        if (model, dataset) not in datasets:  # A repair discarded the dataset.
            return STALE
        if (state := store.get_dataset_state(datasets[model, dataset])) == recorded_state:
            continue
        has_activations = store.sequences(model, dataset).select(pl.col("captured").any()).collect().item()
        if has_activations or state | {"capture": None} != recorded_state | {"capture": None}:
            return STALE
    return DROPPED


def _normalize_sections(sections: Sequence[Section]) -> list[Section]:
    """Remove empty blocks, findings and sections. Append -2, -3 and so on to a repeated section name."""
    normalized, name_counts = [], Counter()
    for section in sections:
        if blocks := [item for item in section.blocks if (item.charts if isinstance(item, Figure) else item.rows)]:
            name_counts[section.name] += 1
            name = f"{section.name}-{count}" if (count := name_counts[section.name]) > 1 else section.name
            findings = [finding for finding in section.findings if finding.answers]
            normalized.append(replace(section, name=name, blocks=blocks, findings=findings))
    return normalized


def _generate_notices(store: Store, statuses: dict[int, str]) -> Iterator[str]:
    model_names = get_model_names(store)
    for status, template in _NOTICE_TEMPLATES.items():
        descriptions = [
            f"{record['settings'].get('kind')} of {model_names[record['inputs'][0]['model']]} on "
            f"{', '.join(state['dataset'] for state in record['inputs'])} (result {record['number']})"
            for record in store.list_latest_results()
            if statuses[record["number"]] == status
        ]
        if descriptions:
            yield template.format("; ".join(descriptions))
    for dataset in store.list_datasets():
        if missing_work := describe_missing_work(store, dataset):
            yield f"In {dataset.name} on {model_names[dataset.model]}, {missing_work}."
    for name in list_distinct(dataset.name for dataset in store.list_datasets()):
        first, *others = (_get_comparison_settings(store, dataset) for dataset in store.list_datasets(dataset=name))
        keys = list_distinct(key for settings in (first, *others) for key in settings)  # `stop` is absent if unset.
        if differences := [key for key in keys if any(other.get(key) != first.get(key) for other in others)]:
            yield f"In {name}, the models differ in {join_words(differences)}, so they are not directly comparable."


def _get_comparison_settings(store: Store, dataset: Dataset) -> dict[str, Any]:
    """Return the settings that must be equal for two models' metrics to be comparable."""
    labels = store.get_labels(dataset)
    return {
        "input rows": dataset.source.sha256,
        "framing": dataset.framing.style,
        "instruction": dataset.framing.instruction,
        "prefill": dataset.framing.prefill,
        "chat_template_kwargs": dataset.framing.chat_template_kwargs,
        "labeler": labels and format_labeler(labels.labeler),
        **(dataset.sampling.to_record() if dataset.sampling else {}),
    }
