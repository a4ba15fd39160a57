"""The section that lists the models, datasets, settings and libraries that produced the results."""

from collections.abc import Mapping

import polars as pl

from ...store import Dataset, Store
from ..formatting import format_ranges, format_settings
from ..stages.status import describe_missing_work
from .names import get_base_name, get_model_names, get_public_model_names, replace_model_names, replace_model_settings
from .section import Cell, Section, Table


def build_section(store: Store, result_rows: pl.DataFrame, statuses: Mapping[int, str]) -> Section:
    """Return the provenance of the report's `result_rows`. `statuses` maps each result number to its status."""
    names, public_names = get_model_names(store), get_public_model_names(store)
    models = [
        {"model": public_names[model.name], "revision": model.revision, "dtype": model.dtype}
        | {"blocks": model.n_layers - 1, "width": model.width}
        for model in store.list_models()
    ]
    results = [
        {
            "result": record["number"],
            "status": statuses[record["number"]],
            "analysis": record["settings"].get("kind"),
            "model": names[record["inputs"][0]["model"]],
            "datasets": ", ".join(state["dataset"] for state in record["inputs"]),
            "settings": format_settings(
                replace_model_settings(record["settings"], names) | {"kind": None, "arms": None}
            ),
        }
        for record in store.list_latest_results()
    ]
    missing_metrics = replace_model_names(result_rows.filter(pl.col("value").is_null()), names).select(
        "result", "model", "dataset", "analysis", "arm", "metric", reason="flag"
    )
    libraries = {format_settings(r["study"].get("libraries", {}), " "): r["number"] for r in store.log.records("study")}
    blocks = [
        Table("models", "Models", models, is_open=True),
        Table("datasets", "Datasets", [_describe_dataset(store, d, names[d.model]) for d in store.list_datasets()]),
        Table("results", "Results and their settings", results, "Stale results appear nowhere else in this report."),
        Table("missing", "Metrics that could not be computed", missing_metrics.unique(maintain_order=True).to_dicts()),
        Table("libraries", "Libraries", [{"record": number, "libraries": text} for text, number in libraries.items()]),
    ]
    return Section("provenance", "Provenance", "The store's contents, and how they were produced.", blocks)


def _describe_dataset(store: Store, dataset: Dataset, model_name: str) -> dict[str, Cell]:
    framing, sequences = dataset.framing, store.sequences(dataset.model, dataset.name)
    template = format_settings({"chat_template_kwargs": framing.chat_template_kwargs, "prefill": framing.prefill})
    return {
        "model": model_name,
        "dataset": dataset.name,
        "rows": store.count_inputs(dataset),
        "captured": sequences.select(pl.col("captured").sum()).collect().item(),
        "layers": format_ranges(dataset.capture.layers),
        "source": get_base_name(dataset.source.file or "") or None,
        "SHA-256": dataset.source.sha256,
        "framing": ": ".join(filter(None, (framing.style, framing.instruction, template))),
        "sampling": format_settings(dataset.sampling.to_record()) if dataset.sampling else None,
        "missing": describe_missing_work(store, dataset),
    }
