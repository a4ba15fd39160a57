"""The status table: the stored and the missing work of each model and dataset."""

from typing import Any

import polars as pl

from ...store import Dataset, Store
from ...store.views import EXPORTED_SAMPLES
from ..datasets.models import explain_ignored_adapter
from ..labeling.audit import AUDIT_SCHEMA, audit_labels
from ..labeling.labeler import format_labeler
from ..labeling.versions import has_labeler
from .sample_planning import find_unfinished_prompts

STATUS_SCHEMA = pl.Schema(
    {
        **dict.fromkeys(("model", "dataset", "dtype", "kind"), pl.String),
        **dict.fromkeys(("rows", "captured", "lacking", "tokens", "bytes"), pl.Int64),
        "positions": pl.String,
        "layers": pl.List(pl.Int64),
        "sites": pl.List(pl.String),
        **dict.fromkeys(("results", "stale_results", "prompts_unfinished", "unlabelled", "pairs_lacking"), pl.Int64),
        **AUDIT_SCHEMA,
        "gaps": pl.String,
        "label_versions": pl.List(pl.Struct({"version": pl.Int64, "labeler": pl.String})),
    }
)


def build_status_table(store: Store, datasets: list[Dataset]) -> pl.DataFrame:
    with store.log.snapshot():
        return pl.DataFrame([_build_status_row(store, dataset) for dataset in datasets], schema=STATUS_SCHEMA)


def _build_status_row(store: Store, dataset: Dataset) -> dict[str, Any]:
    identity = {"model": dataset.model, "dataset": dataset.name}
    keys = store.sequences(**identity).filter("captured").select("tokens_key").collect().to_series()
    index = store.get_activation_index(dataset.model)
    ranges = index.find_ranges(keys.unique())
    results = [r for r in store.list_latest_results() if any(identity.items() <= s.items() for s in r["inputs"])]
    row: dict[str, Any] = identity | {
        "dtype": store.get_model(dataset.model).dtype,
        "kind": dataset.kind,
        "rows": store.count_inputs(dataset),
        "captured": len(keys),
        "tokens": int((ranges.stops - ranges.firsts).sum()),
        "bytes": round(index.find_readable_spans(keys)["bytes"].sum()),
        "positions": dataset.capture.positions,
        "layers": dataset.capture.layers,
        "sites": list(dataset.capture.sites),
        "results": len(results),
        "stale_results": sum(map(store.is_stale, results)),
    }
    if dataset.sampling:
        versions = [v for v in store.list_label_versions() if (v.model, v.dataset) == (dataset.model, dataset.name)]
        row |= audit_labels(store, dataset) | {
            "label_versions": [{"version": v.version, "labeler": format_labeler(v.labeler)} for v in versions],
        }
    if warning := explain_ignored_adapter(store.get_model(dataset.model)):
        row["warnings"] = [*row.get("warnings", ()), warning]
    return row | (missing := _count_missing(store, dataset)) | {"gaps": _format_missing(store, dataset, missing)}


def describe_missing_work(store: Store, dataset: Dataset) -> str | None:
    """Describe what rerunning the dataset's command would add, or return None if it is complete."""
    with store.log.snapshot():
        return _format_missing(store, dataset, _count_missing(store, dataset))


def _count_missing(store: Store, dataset: Dataset) -> dict[str, int]:
    """Count missing work. `lacking` counts the sequences with missing activations, and `pairs_lacking` their pairs."""
    missing_ids = [frame["sequence_id"] for _, frame in store.iterate_missing_captures(dataset, with_tokens=False)]
    counts = {"lacking": sum(map(len, missing_ids))}
    if dataset.sampling is None:
        return counts
    samples = (
        store.samples(dataset.model, dataset.name).select("prompt_id", "sequence_id", "in_pair", "label").collect()
    )
    is_incomplete = pl.col("sequence_id").is_in(pl.concat(missing_ids).implode()) if missing_ids else False
    is_filtered_export = EXPORTED_SAMPLES in store.read_inputs(dataset)
    return counts | {
        "pairs_lacking": samples.filter("in_pair", is_incomplete)["prompt_id"].n_unique(),
        "prompts_unfinished": 0 if is_filtered_export else len(find_unfinished_prompts(store, dataset)),
        "unlabelled": samples["label"].null_count(),
    }


def _format_missing(store: Store, dataset: Dataset, counts: dict[str, int]) -> str | None:
    phrases = {"prompts_unfinished": "prompts lack samples"}
    if counts.get("unlabelled") and has_labeler(store, dataset):
        phrases["unlabelled"] = "samples lack labels"
    if counts.get("pairs_lacking"):
        phrases["pairs_lacking"] = "pairs lack activations"
    else:
        phrases["lacking"] = "sequences lack activations"
    return ", ".join(f"{counts[name]:,} {phrase}" for name, phrase in phrases.items() if counts.get(name)) or None
