"""Queries the stored concept results, and compares them with the published ones."""

from pathlib import Path
from typing import Any

import polars as pl

from ....store import Store
from ....store.views import CORRECT
from .curves import HYPOTHESES

MetricRow = dict[str, Any]


def read_concept_rows(store: Store) -> pl.DataFrame:
    """Return the rows of the non-stale concept results whose settings equal those of the most recent one."""
    records = [r for r in store.list_latest_results() if r["settings"].get("kind") == "concept-probes"]
    records = sorted((r for r in records if not store.is_stale(r)), key=lambda r: r["number"])
    numbers = [r["number"] for r in records if r["settings"] == records[-1]["settings"]]
    return (store.results(*numbers) if numbers else store.results().clear()).collect()


class ConceptResult:
    """The result rows of one model on one problem."""

    def __init__(self, rows: pl.DataFrame) -> None:
        self.rows = rows
        self.model, self.dataset, self.pairs = rows.select("model", "dataset", "pairs").row(0)
        self.title = f"{self.model.rpartition('/')[2]}, {self.dataset}"

    def get_curve(
        self, analysis: str, arm: str, side: str = CORRECT, scaling: str = "raw", metric: str | None = None
    ) -> list[MetricRow]:
        """Return the matching rows by ascending layer. A null `side` or `scaling` in a row matches any argument."""
        rows = self.rows.filter(
            pl.col("value").is_not_null(),
            pl.col("side").fill_null(side) == side,
            pl.col("scaling").fill_null(scaling) == scaling,
            pl.col("metric") == metric if metric else True,
            analysis=analysis,
            arm=arm,
        )
        return rows.sort("layer").to_dicts()

    def get_hypothesis(self, name: str, scaling: str = "raw") -> MetricRow:
        rows = self.rows.filter(pl.col("scaling").fill_null(scaling) == scaling, analysis="hypothesis", arm=name)
        return rows.row(0, named=True)

    def get_accuracies(self) -> list[MetricRow]:
        return self.rows.filter(analysis="name-bias", metric="accuracy").to_dicts()

    def get_skip_reason(self, analysis: str) -> str:
        reasons = self.rows.filter(pl.col("value").is_null(), analysis=analysis)["flag"]
        return reasons[0] if len(reasons) else "not enough data"


def split_results(rows: pl.DataFrame) -> list[ConceptResult]:
    return list(map(ConceptResult, rows.partition_by("model", "dataset"))) if len(rows) else []


def find_peak(curve: list[MetricRow]) -> MetricRow:
    return max(curve, key=lambda row: row["value"])


def find_nearest_layer(curve: list[MetricRow], layer: float) -> MetricRow:
    return min(curve, key=lambda row: abs(row["layer"] - layer))


def build_comparison_table(rows: pl.DataFrame) -> pl.DataFrame:
    """Summarize `rows` and the paper: unscaled metrics of correct samples, and gaps of correct minus incorrect."""
    published = pl.read_csv(Path(__file__).with_name("published.csv"))
    measured = pl.DataFrame(list(map(_summarize_result, split_results(rows))), published.schema)
    sources = {"this store": measured, "published": published}
    return pl.concat(table.insert_column(2, pl.lit(source).alias("source")) for source, table in sources.items())


def _summarize_result(result: ConceptResult) -> dict[str, Any]:
    rows = {f"largest gap, P{i}": result.get_hypothesis(name) for i, name in enumerate(HYPOTHESES, 1)}
    if f1 := result.get_curve("relation-probe", "relations"):
        quarter_depth = find_nearest_layer(f1, f1[-1]["layer"] / 4)
        rows |= {"P3 F1, first layer": f1[0], "P3 F1, quarter": quarter_depth, "P3 F1, last": f1[-1]}
    if rename := result.get_curve("invariance", "rename"):
        rows |= {"rename, peak": find_peak(rename), "rename, last": rename[-1]}
    if role_swap := result.get_curve("invariance", "role-swap"):
        rows["role-swap, last"] = role_swap[-1]
    if roles := result.get_curve("role-clusters", "roles"):
        rows |= {"P1, first layer": roles[0], "P1, last": roles[-1]}
    values = {name: row["value"] for name, row in rows.items()}
    return {"model": result.model, "problem": result.dataset, "pairs": result.pairs, **values}
