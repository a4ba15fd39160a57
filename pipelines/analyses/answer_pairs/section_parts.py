"""Text and tables that the sections on the logit lens and on patching share."""

from collections.abc import Mapping, Sequence

import polars as pl

from ....store import Store
from ...formatting import Estimate
from ...reporting.section import Table
from ..base import Result
from .estimates import Row
from .selection import format_exclusion_reasons

OCCURRENCE_NAMES = {"final": "the final answer", "first": "the number's first appearance"}


def get_last_row(rows: pl.DataFrame, arm: str, metric: str) -> Row:
    """Return the row of `arm` and `metric` at the last layer, or a row without a value."""
    matches = rows.filter(arm=arm, metric=metric)
    return matches.row(-1, named=True) if len(matches) else {"value": None, "flag": "no pair could be used"}


def format_metric(row: Row, spec: str = ".0%") -> str:
    """Format a result row without its flag, since a zero-width (`degenerate`) interval is normal for a layer index."""
    if row["value"] is None:
        return f"unknown ({row['flag']})"
    return format(Estimate.from_row(row)._replace(flag=None), spec)


def build_metric_table(results: Sequence[Result], descriptions: Mapping[str, str]) -> Table:
    """Return the table of the metrics that summarize all layers. `descriptions` maps a metric to its display text."""
    rows = [
        {"model": result.name, "arm": r["arm"], "metric": description, "value": Estimate.from_row(r), "pairs": r["n"]}
        for result in results
        for metric, description in descriptions.items()
        for r in result.get_curve(metric=metric)
    ]
    return Table("summary", "Metrics over all layers", rows)


def list_pair_exclusions(results: Sequence[Result], store: Store) -> list[str]:
    return [
        f"Pairs excluded from {result.name} at {OCCURRENCE_NAMES[occurrence]}: {format_exclusion_reasons(rows)}."
        for result in results
        for (occurrence,), rows in store.details(result.number, "left_out").group_by("site", maintain_order=True)
    ]
