"""The report section on label rates. "Rated" samples are those drawn independently of earlier labels."""

from collections.abc import Sequence
from typing import Any

from ...store import Dataset, Store
from ..formatting import Estimate
from ..labeling.audit import (
    MIN_PAIR_COUNT,
    TARGET_PAIR_COUNT,
    audit_labels,
    format_class_shares,
    format_rate,
    get_rate,
    has_custom_classes,
)
from ..labeling.labeler import format_labeler
from .charts import BLUE, GRAY, RED, Bar, BarChart
from .names import get_base_name, get_model_names
from .section import Answer, Figure, Finding, Section, Table

_RATES = {
    "correct": ("correct", BLUE),
    "incorrect": ("incorrect", RED),
    "off_topic_truncated": ("truncated before an answer", GRAY),
    "off_topic_no_claim": ("no readable answer", GRAY),
}
_MAX_BARS = 12
_DESCRIPTION = (
    "A labeler or a file assigns each sample a class. A prompt's matched pair is its first sample of each of two "
    f"classes, by default correct and incorrect. Paired comparisons need at least {MIN_PAIR_COUNT} pairs, and "
    f"{TARGET_PAIR_COUNT} are recommended."
)
_CAPTION = (
    "Rates use only the rated samples: those drawn independently of earlier labels. Many off-topic samples indicate "
    "that max_new_tokens is too low, or that the labeler misses an answer format."
)


def build_section(store: Store, datasets: Sequence[Dataset]) -> Section:
    model_names, charts, rows, class_rows, answers = get_model_names(store), [], [], [], []
    for dataset in datasets:
        audit, labels = audit_labels(store, dataset), store.get_labels(dataset)
        if not labels or not audit["rated"]:
            continue
        subject = f"{model_names[dataset.model]}, {dataset.name}"
        key, is_custom = {"model": model_names[dataset.model], "dataset": dataset.name}, has_custom_classes(audit)
        charts.append(BarChart(subject, _build_bars(audit), f"share of {audit['rated']:,} samples"))
        function = labels.labeler["function"] and get_base_name(labels.labeler["function"])
        rows.append(
            key
            | {column: audit[column] for column in ("samples", "rated", "pairs")}
            | {label: None if is_custom else Estimate(*get_rate(audit, rate)) for rate, (label, _) in _RATES.items()}
            | {"off-topic with the gold value": audit["off_topic_holding_gold"], "label version": labels.version}
            | {"labeler": format_labeler(labels.labeler | {"function": function})}
        )
        if is_custom:
            class_rows += [key | entry for entry in audit["classes"]]
        answers.append(_summarize_audit(subject, audit, dataset))
        for warning in audit["warnings"]:  # Keep the first sentence, because later ones may contain the store's path.
            cause = warning.removeprefix(f"{dataset.name} on {dataset.model}: ").partition(". ")[0]
            answers.append(Answer(subject, "Warning:", cause.removesuffix(".") + "."))
    blocks = [
        Figure("shares", "Samples by label", charts, _CAPTION),
        Table("audit", "Label rates", rows),
        Table("classes", "Shares of custom classes", class_rows),
    ]
    question = "How are the samples labelled?" if class_rows else "How many samples are correct?"
    return Section("labels", "Label audit", _DESCRIPTION, blocks, [Finding(question, answers, "shares")])


def _build_bars(audit: dict[str, Any]) -> list[Bar]:
    if not has_custom_classes(audit):
        return [Bar(label, Estimate(*get_rate(audit, rate)), color) for rate, (label, color) in _RATES.items()]
    colors = dict(zip(audit["pair"] or (), (BLUE, RED), strict=False))
    return [
        Bar(entry["label"], Estimate(entry["share"], entry["low"], entry["high"]), colors.get(entry["label"], GRAY))
        for entry in audit["classes"][:_MAX_BARS]
    ]


def _summarize_audit(subject: str, audit: dict[str, Any], dataset: Dataset) -> Answer:
    if has_custom_classes(audit):
        verdict, evidence = format_class_shares(audit), f"These are shares of {audit['rated']:,} rated samples."
    else:
        verdict, incorrect, off_topic = (
            format_rate(rate.replace("_", "-"), *get_rate(audit, rate))
            for rate in ("correct", "incorrect", "off_topic")
        )
        evidence = f"The {audit['rated']:,} rated samples also include {incorrect} and {off_topic}."
    if audit["pair"]:
        evidence += f" Matched pairs, from all {audit['samples']:,} samples: {audit['pairs']:,}."
    if not dataset.sampling_params:
        evidence += " The completions were imported, so the rates may not be this model's."
    return Answer(subject, f"{verdict}.", evidence)
