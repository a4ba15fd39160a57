"""The published metrics of the error-awareness study, with their sources."""

from collections.abc import Iterable, Sequence
from importlib import resources

import polars as pl

from ...formatting import Estimate, join_words
from ...reporting.charts import Bar
from ...reporting.section import Table
from ..base import Result, list_builtin_datasets

_PAPER_TITLES = {
    "first": "Format-Specific Error Awareness Is Not Model-General: "
    "An Arithmetic-Trained Wrongness Probe Transfers Cleanly in Llama-3.1-8B-Instruct",
    "follow-up": "Format-Specificity of Error Awareness Is Model-Dependent",
}


class PublishedMetrics:
    """The published metrics on the built-in datasets that `results` used."""

    def __init__(self, results: Sequence[Result]) -> None:
        rows = pl.read_csv(resources.files().joinpath("published.csv").read_bytes())
        is_builtin = pl.element().is_in(list_builtin_datasets(results))
        self._rows = rows.filter(pl.col("arm").str.split("->").list.eval(is_builtin).list.all())

    def build_bars(self, analysis: str, arm: str, metric: str = "auc", suffix: str = "") -> list[Bar]:
        rows = self._rows.filter(analysis=analysis, arm=arm, metric=metric).iter_rows(named=True)
        return [Bar(row["model"] + suffix, Estimate.from_row(row), is_published=True) for row in rows]

    def format_credit(self, analysis: str, arms: Iterable[str]) -> str:
        """Return the caption text that cites the papers with values for `arms`, or "" if there are none."""
        papers = self._rows.filter(pl.col("arm").is_in(list(arms)), analysis=analysis)["paper"]
        if not (titles := [f"“{title}”" for paper, title in _PAPER_TITLES.items() if paper in papers]):
            return ""
        return f" Hatched bars were not computed here. They are quoted from {join_words(titles)}."

    def build_table(self) -> Table:
        rows = [
            {name: row[name] for name in ("model", "analysis", "arm", "metric")}
            | {"published value": Estimate.from_row(row), "paper": _PAPER_TITLES[row["paper"]]}
            for row in self._rows.iter_rows(named=True)
        ]
        return Table("published", "Published values", rows, "The statements here are generated as the papers describe.")
