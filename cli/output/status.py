"""Prints the contents of a store, and the changes that a command plans or has made."""

from typing import TYPE_CHECKING, Any

import polars as pl

from ...pipelines.formatting import format_ranges
from ...pipelines.labeling.audit import (
    MIN_PAIR_COUNT,
    TARGET_PAIR_COUNT,
    format_class_shares,
    format_rate,
    get_rate,
    has_custom_classes,
)
from ...store.views import LABELS
from .console import format_size, print_line, print_table, truncate_text

if TYPE_CHECKING:
    from ...pipelines.labeling.relabeling import Relabeling

_EXAMPLES_PER_TRANSITION, _MAX_LABEL_VERSIONS = 2, 5


def print_status(path: object, status: pl.DataFrame) -> None:
    size = format_size(status["bytes"].sum())
    print_line(f"{path}: {size} of activations" if len(status) else f"{path} has no datasets yet.")
    for (model, dtype), datasets in status.group_by("model", "dtype", maintain_order=True):
        print_line(f"{model} ({dtype})", "bold")
        columns = datasets.select(
            "dataset", "rows", "kind", "captured", "tokens", "positions", "layers", "sites", "bytes"
        )
        rows = [
            [name, f"{row_count:,} {kind}", *cells, _format_layers_and_sites(layers, sites), format_size(byte_count)]
            for name, row_count, kind, *cells, layers, sites, byte_count in columns.rows()
        ]
        print_table(["dataset", "rows", "captured", "tokens", "positions", "layers", "size"], rows)
        for row in datasets.iter_rows(named=True):
            if row["kind"] != "texts":
                _print_label_audit(row)
                for version in row["label_versions"][-_MAX_LABEL_VERSIONS:]:
                    suffix = " (current)" if version["version"] == row["label_version"] else ""
                    print_line(f"  label version {version['version']}{suffix}: {version['labeler']}")
            _print_missing_and_stale_work(row)


def _format_layers_and_sites(layers: list[int], sites: list[str]) -> str:
    return format_ranges(layers) + ("" if sites == ["residual"] else f" of {', '.join(sites)}")


def _print_label_audit(row: dict[str, Any]) -> None:
    pairs_text = f", {row['pairs']:,} pairs" if row["pair"] else ""
    if pairs_text and row["needs_pairs"]:
        pairs_text += f" (minimum {MIN_PAIR_COUNT}, target {TARGET_PAIR_COUNT})"
    print_line(f"{row['dataset']}: {row['samples']:,} samples{pairs_text}")
    if row["rated"]:
        rates = ", ".join(format_rate(label.replace("_", "-"), *get_rate(row, label)) for label in LABELS)
        subset = "labelled" if row["rated"] + row["unlabelled"] == row["samples"] else "drawn independently of labels"
        suffix = "" if row["rated"] == row["samples"] else f" (of the {row['rated']:,} {subset})"
        print_line(f"  {format_class_shares(row) if has_custom_classes(row) else rates}{suffix}")
    if row["unlabelled"] and not row["has_labeler"]:
        export_flag, relabel_flag = (" --unlabelled", " --merge") if row["rated"] else ("", "")
        print_line(
            f"  {row['unlabelled']:,} samples have no label. Write them to a file with `layertap export-samples"
            f"{export_flag}`, fill it in, and read it back with `layertap relabel --labels FILE{relabel_flag}`."
        )
    if row["off_topic"]:
        gold_fraction = row["off_topic_holding_gold"]
        print_line(
            f"  off-topic: {row['off_topic_truncated']:.1%} truncated, {row['off_topic_no_claim']:.1%} with no answer"
            + ("" if gold_fraction is None else f"; {gold_fraction:.0%} of those contain the gold value")
        )


def _print_missing_and_stale_work(row: dict[str, Any]) -> None:
    if row["gaps"]:
        print_line(f"{row['dataset']}: {row['gaps']}. Rerun its command or study to add them.", "yellow")
    if row["stale_results"]:
        subject = f"{row['dataset']}: {row['stale_results']} of {row['results']} results"
        print_line(f"{subject} are stale (their input or the analysis version changed).", "yellow")


def print_estimates(estimates: pl.DataFrame) -> None:
    groups = estimates.group_by("model", "dtype", "workers", "device", maintain_order=True)
    for (model, dtype, worker_count, device), datasets in groups:
        noun = "worker" if worker_count == 1 else "workers"
        print_line(f"{model} ({dtype}) on {worker_count} {device.upper()} {noun}", "bold")
        columns = datasets.select("dataset", "at_most", "samples", "sampled_tokens", "sequences", "tokens", "bytes")
        rows = [
            [f"{name} (at most)" if is_upper_bound else name, *counts, format_size(byte_count)]
            for name, is_upper_bound, *counts, byte_count in columns.rows()
        ]
        print_table(["dataset", "samples", "tokens to sample", "sequences", "tokens to capture", "bytes"], rows)
    print_line("Bytes are before compression. Nothing was run or written.")


def print_drop_plan(plan: pl.DataFrame) -> None:
    print_line("These activations will be deleted. Samples, labels and results stay.")
    rows = ([model, name, count, format_size(size), shared] for model, name, count, size, shared in plan.iter_rows())
    print_table(["model", "dataset", "sequences", "size", "kept for other datasets"], rows, text_column_count=2)


def print_repair_steps(path: object, steps: pl.DataFrame) -> None:
    for outcome, description, style in (
        ("dropped", "was damaged", "yellow"),
        ("damaged", "is still damaged", "red"),
        ("spared", "is not committed, and was kept", ""),
    ):
        for file, note in steps.filter(outcome=outcome).select("file", "note").iter_rows():
            print_line(f"{file} {description}: {note}.", style)
    if len(cleared := steps.filter(outcome="cleared")):
        print_line(f"Freed {format_size(cleared['bytes'].sum())} that no record references.")
    if "damaged" not in steps["outcome"]:
        hint = " Rerun its command or study to add what is missing." if "dropped" in steps["outcome"] else ""
        print_line(f"{path} is intact.{hint}")


def print_relabeling(relabeling: Relabeling) -> None:
    for row in relabeling.summary.iter_rows(named=True):
        key = {"model": row["model"], "dataset": row["dataset"]}
        is_changed = row["label_version"] != row["version_before"]
        version = f"label version {row['label_version']}{'' if is_changed else ' is unchanged'}"
        print_line(f"{row['dataset']} on {row['model']}: {version} ({row['labeler']})", "bold")
        transitions = relabeling.transitions.filter(**key).select("before", "after", "samples")
        counts = {(old, new): sample_count for old, new, sample_count in transitions.rows()}
        old_labels, new_labels = (sorted({transition[index] for transition in counts}, key=str) for index in (0, 1))
        print_table(
            ["before", *(f"now {new or 'unlabelled'}" for new in new_labels)],
            ([old or "unlabelled", *(counts.get((old, new), 0) for new in new_labels)] for old in old_labels),
        )
        changes = relabeling.changes.filter(**key).group_by("before", "label", maintain_order=True)
        for change in changes.head(_EXAMPLES_PER_TRANSITION).iter_rows(named=True):
            print_line(f"  {_format_change(change)}")
        if row["pair"] or row["pairs_before"]:
            print_line(f"pairs: {row['pairs_before']:,} before, {row['pairs']:,} after")
        _print_label_audit(row)
        _print_missing_and_stale_work(row)
        if is_changed and row["version_before"]:
            print_line(f"To undo this, relabel with --restore {row['version_before']}.")


def _format_change(change: dict[str, Any]) -> str:
    """Format a row of `Relabeling.changes`: the labels, any answers, and the text around the answer."""
    details = []
    before, after = (change[f"answer_text{suffix}"] or change[f"answer{suffix}"] for suffix in ("_before", ""))
    if before is not None or after is not None:
        details.append(f"answer {truncate_text(str(before), length=40)} -> {truncate_text(str(after), length=40)}")
    if change["gold_text"] is not None:
        gold = truncate_text(change["gold_text"], length=40) if change["gold"] is None else change["gold"]
        details.append(f"gold {gold}")
    start = len(change["text"]) - 70 if change["answer_start"] is None else change["answer_start"] - 45
    transition = f"{change['before'] or 'unlabelled'} -> {change['label'] or 'unlabelled'}"
    suffix = f" ({', '.join(details)})" if details else ""
    return f"{transition}{suffix}: {truncate_text(change['text'], max(0, start))}"
