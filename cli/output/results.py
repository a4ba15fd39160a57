"""Prints analysis results, probe scores, annotation counts and the checks of `doctor`."""

import polars as pl

from ...pipelines.reporting.terminal import print_sections
from ...store import Store
from ..terminal import create_console
from .console import print_line, print_table, truncate_text

_MAX_SCORE_ROWS = 10


def print_results(store: Store, results: pl.DataFrame, details: bool = False) -> None:
    """Print the report sections of the stored results whose numbers are in `results["result"]`."""
    if len(results):
        from ...pipelines.api.sections import build_sections  # Deferred, since it imports every analysis.

        print_sections(create_console(), build_sections(store, results["result"].unique(maintain_order=True)), details)


def print_scores(scores: pl.DataFrame, output_path: str | None) -> None:
    """Print the first scores of each dataset, unless they were written to `output_path`."""
    if output_path:
        print_line(f"Wrote {len(scores):,} scores to {output_path}.")
        return
    for (model, dataset, population), rows in scores.group_by("model", "dataset", "population", maintain_order=True):
        print_line(f"{dataset} on {model} ({population}): {len(rows):,} scores", "bold")
        input_columns = set(rows.columns[rows.columns.index("population") :]) - {"label"}
        head = rows.drop("model", "dataset", *input_columns).head(_MAX_SCORE_ROWS)
        # Show the end of a text, since by default a probe reads its last token or a conversation's reply.
        cells = (
            [truncate_text(cell, max(0, len(cell) - 70)) if isinstance(cell, str) else cell for cell in row]
            for row in head.rows()
        )
        print_table(head.columns, cells, text_column_count=3 if "token" in head.columns else 2)
    print_line("Add --out FILE or --json to get all scores.", "dim")


def print_node_checks(results: pl.DataFrame) -> None:
    for (address, node_id), rows in results.group_by("node", "node_id", maintain_order=True):
        print_line(f"Node {address} ({node_id[:8]})", "bold")
        checks = rows.select("check", "status", "value", "unit", "detail").rows()
        cells = [(*check, f"{value:,.0f} {unit}" if unit else "", detail) for *check, value, unit, detail in checks]
        print_table(["check", "status", "rate", "detail"], cells, text_column_count=4)


def print_annotation_counts(counts: pl.DataFrame) -> None:
    for (model, dataset), rows in counts.group_by("model", "dataset", maintain_order=True):
        print_line(f"{dataset} on {model}", "bold")
        print_table(["category", "role", "relation", "tokens"], rows.drop("model", "dataset").rows(), 3)
