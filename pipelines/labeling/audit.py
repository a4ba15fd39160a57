"""Label statistics of a dataset, and warnings about unextracted answers and missing pairs."""

import shlex
from typing import Any

import polars as pl

from ...probes.metrics.wilson import compute_rate_bounds
from ...store import Dataset, Labels, Store
from ...store.views import LABELS, OFF_TOPIC, get_pair
from ..formatting import format_bounds
from .versions import has_gold, has_labeler, uses_builtin_grading

MIN_PAIR_COUNT, TARGET_PAIR_COUNT = 30, 60
_WARNING_FRACTION = 0.1
"""A warning is given if at least this fraction of the samples is off-topic for the same reason."""
_MAX_CLASSES = 8
_RERUN = "by running the same command with:"
_IS_OFF_TOPIC = pl.col("label") == OFF_TOPIC
_RATES = {
    **{label: pl.col("label") == label for label in LABELS},
    "off_topic_truncated": _IS_OFF_TOPIC & pl.col("truncated"),
    "off_topic_no_claim": _IS_OFF_TOPIC & ~pl.col("truncated"),
}
_BOUNDS = ("low", "high")

AUDIT_SCHEMA = pl.Schema(
    {
        **dict.fromkeys(("samples", "label_version", "rated"), pl.Int64),
        **dict.fromkeys((*_RATES, "off_topic_holding_gold"), pl.Float64),
        **{f"{rate}_{bound}": pl.Float64 for rate in _RATES for bound in _BOUNDS},
        "classes": pl.List(pl.Struct({"label": pl.String, **dict.fromkeys(("share", *_BOUNDS), pl.Float64)})),
        "pair": pl.List(pl.String),
        "pairs": pl.Int64,
        "needs_pairs": pl.Boolean,
        "has_labeler": pl.Boolean,
        "warnings": pl.List(pl.String),
    }
)


def audit_labels(store: Store, dataset: Dataset) -> dict[str, Any]:
    """Return a row of AUDIT_SCHEMA. Rates use the `rated` samples: those that have a label and are `always_drawn`.

    With `until_pair`, whether a later sample is drawn depends on earlier labels, so it would bias the rates.
    `off_topic_holding_gold` is the fraction of the off-topic samples whose text contains the gold answer.
    `pair` is null if there are no labels, or if the classes are custom and the user has not named a pair.
    """
    samples, labels = store.samples(dataset.model, dataset.name).collect(), store.get_labels(dataset)
    rated = samples.filter("always_drawn", pl.col("label").is_not_null())
    rated = rated.with_columns(prompt_index=pl.col("prompt_id").rank("dense").cast(pl.Int64))
    statistics = rated.select(
        **{name: condition.mean() for name, condition in _RATES.items()},
        off_topic_holding_gold=pl.col("holds_gold").mean(),
    ).row(0, named=True)
    for name, condition in _RATES.items():
        statistics |= {f"{name}_{bound}": value for bound, value in _compute_bounds(rated, condition).items()}
    shares = rated["label"].value_counts(normalize=True, name="share").sort("share", "label", descending=[True, False])
    pair, is_pair_named = get_pair(labels), labels is not None and "pair" in labels.labeler
    classes = set(samples["label"].drop_nulls())
    is_pair_defined = is_pair_named or (classes and classes <= set(LABELS)) or set(pair) <= classes
    is_until_pair = bool(dataset.sampling_params and dataset.sampling_params.until_pair)
    statistics |= {
        "samples": len(samples),
        "label_version": labels and labels.version,
        "rated": len(rated),
        "classes": [entry | _compute_bounds(rated, pl.col("label") == entry["label"]) for entry in shares.to_dicts()],
        "pair": list(pair) if is_pair_defined else None,
        "pairs": int(samples["in_pair"].sum()) // 2,
        "needs_pairs": (dataset.capture.samples == "pairs" and not dataset.steering) or is_until_pair,
        "has_labeler": has_labeler(store, dataset),
    }
    warnings = []
    if labels is not None and not rated.is_empty():
        warnings = _check_off_topic(store, dataset, labels, rated, statistics)
        if statistics["needs_pairs"] and statistics["pairs"] < MIN_PAIR_COUNT:
            warnings.append(_explain_missing_pairs(store, dataset, samples, statistics, has_other_cause=bool(warnings)))
    return statistics | {"warnings": [f"{dataset.name} on {dataset.model}: {warning}" for warning in warnings]}


def _compute_bounds(rated: pl.DataFrame, condition: pl.Expr) -> dict[str, float | None]:
    """Return the 95% bounds of the rate of `condition`, with each prompt's samples as one group."""
    if rated.is_empty():
        return dict.fromkeys(_BOUNDS)
    outcomes, groups = rated.select(condition.fill_null(False), "prompt_index")
    return dict(zip(_BOUNDS, compute_rate_bounds(outcomes.to_numpy(), groups.to_numpy()), strict=True))


def get_rate(statistics: dict[str, Any], name: str) -> tuple[float, float, float]:
    """Return the rate `name` of a row of AUDIT_SCHEMA, and its lower and upper bound."""
    return statistics[name], statistics[f"{name}_low"], statistics[f"{name}_high"]


def format_rate(label: str, rate: float, low: float, high: float) -> str:
    return f"{rate:.1%} {label} {format_bounds(low, high, '.1%')}"


def has_custom_classes(statistics: dict[str, Any]) -> bool:
    return any(entry["label"] not in LABELS for entry in statistics["classes"])


def format_class_shares(statistics: dict[str, Any]) -> str:
    """Format the largest classes of a row of AUDIT_SCHEMA, such as `62.0% refusal [52.2%, 70.9%], ...`."""
    classes, omitted_count = statistics["classes"][:_MAX_CLASSES], len(statistics["classes"]) - _MAX_CLASSES
    shares = ", ".join(format_rate(row["label"], row["share"], row["low"], row["high"]) for row in classes)
    return f"{shares} and {omitted_count:,} more classes" if omitted_count > 0 else shares


def _format_relabel_command(store: Store, dataset: Dataset) -> str:
    return shlex.join(["layertap", "relabel", str(store.path), "--model", dataset.model, "--dataset", dataset.name])


def _check_off_topic(
    store: Store, dataset: Dataset, labels: Labels, rated: pl.DataFrame, statistics: dict[str, Any]
) -> list[str]:
    warnings = []
    # Only a task with gold answers has an answer that another labeler could extract.
    if "file" not in labels.labeler and has_gold(store, dataset) and not has_custom_classes(statistics):
        is_builtin = uses_builtin_grading(labels.labeler) and labels.labeler["regex"] is None
        command = f"{_format_relabel_command(store, dataset)} {'--regex PATTERN' if is_builtin else '--builtin'}"
        # The built-in labeler deliberately ignores a gold value in a truncated derivation.
        is_missed = pl.col("holds_gold") & ~(pl.col("truncated") & is_builtin)
        if (missed_share := rated.select(is_missed.fill_null(False).mean()).item()) >= _WARNING_FRACTION:
            warnings.append(
                f"{missed_share:.0%} of samples are off-topic but their text contains the gold value, so the labeler "
                f"may be missing answers. Fix it with: {command}"
            )
        elif statistics["off_topic_no_claim"] >= 3 * _WARNING_FRACTION:
            warnings.append(
                f"{statistics['off_topic_no_claim']:.0%} of samples end with no answer that the labeler can read. "
                f"Read a few and, if they do answer, fix it with: {command}"
            )
    if (truncated_share := statistics["off_topic_truncated"]) >= _WARNING_FRACTION:
        advice = "Generate longer completions."
        if dataset.sampling_params:
            advice = f"Continue them {_RERUN} --set max_new_tokens={2 * dataset.sampling_params.max_new_tokens}"
        warnings.append(f"{truncated_share:.0%} of samples reach the token limit before they answer. {advice}")
    return warnings


def _explain_missing_pairs(
    store: Store, dataset: Dataset, samples: pl.DataFrame, statistics: dict[str, Any], has_other_cause: bool
) -> str:
    pair, pair_count, sampling = statistics["pair"], statistics["pairs"], dataset.sampling_params
    prompt_count = samples["prompt_id"].n_unique()
    unpaired_option = f". To probe without pairs, capture every sample {_RERUN} --capture all"
    unpaired_option = "" if dataset.capture.samples == "all" else unpaired_option
    if pair is None:
        return (
            f"no two of the classes ({format_class_shares(statistics)}) are named as the pair. Name them with: "
            f"{_format_relabel_command(store, dataset)} --pair POSITIVE,NEGATIVE{unpaired_option}"
        )
    if len(samples) == prompt_count or (sampling and sampling.temperature == 0):
        return f"there are no pairs, since each prompt has only one distinct sample{unpaired_option}"
    warning = f"{pair_count} pairs are fewer than the minimum of {MIN_PAIR_COUNT} (the target is {TARGET_PAIR_COUNT})."
    if has_other_cause:
        return warning
    if pair_count == prompt_count:
        return f"{warning} Every prompt has its pair, so add prompts."
    if unlabelled_count := samples["label"].null_count():
        return f"{warning} Label the {unlabelled_count:,} samples that have no label."
    if missing_classes := [name for name in pair if name not in samples["label"]]:
        return f"{warning} No sample is labelled {missing_classes[0]!r}, so check the labeler or use other prompts."
    if prompt_count < MIN_PAIR_COUNT:
        return f"{warning} A prompt has one pair at most, and there are {prompt_count}, so add prompts."
    if sampling:
        return f"{warning} Add prompts, or draw more samples {_RERUN} --set k={2 * sampling.k}"
    return f"{warning} Add prompts, or more completions of each."
