"""The content of a report section, independent of the renderer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import polars as pl

from ..formatting import Estimate, format_value
from .charts import Chart
from .text_blocks import Comparisons, Transcripts

MAX_SUMMARY_ROWS = 13


class TokenContext(NamedTuple):
    before: str
    token: str
    after: str


type Cell = Estimate | TokenContext | str | int | float | None


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    rows: Sequence[Mapping[str, Cell]]
    note: str = ""
    is_open: bool = False
    """Whether the HTML page shows the table expanded."""
    number_format: str = ""
    """The format spec of floats and estimates."""

    @property
    def columns(self) -> list[str]:
        """The columns that have a value in some row."""
        names = dict.fromkeys(name for row in self.rows for name in row)
        return [name for name in names if any(row.get(name) not in (None, Estimate()) for row in self.rows)]

    @property
    def text_columns(self) -> list[str]:
        return [key for key in self.columns if any(isinstance(row.get(key), str | TokenContext) for row in self.rows)]

    def format_cell(self, cell: Cell) -> str:
        if isinstance(cell, TokenContext):
            return f"{cell.before[-50:]}«{cell.token}»{cell.after[:20]}"
        return format_value(cell, self.number_format)

    def select_columns(self, *columns: str, without_intervals: Sequence[str] = ()) -> Table:
        """Return a table of `columns`, followed by the point estimates of the columns `without_intervals`."""
        rows = [
            {name: row.get(name) for name in columns}
            | {name: cell.value for name in without_intervals if isinstance(cell := row.get(name), Estimate)}
            for row in self.rows
        ]
        return replace(self, rows=rows, note="")

    def subsample_rows(self) -> Table:
        """Return a table of at most `MAX_SUMMARY_ROWS` evenly spaced rows, including the first and the last."""
        step = -(-(len(self.rows) - 1) // (MAX_SUMMARY_ROWS - 1))
        if step <= 1:
            return self
        rows = [*self.rows[:-1:step], self.rows[-1]]
        return replace(self, rows=rows, title=f"{self.title} ({len(rows)} of {len(self.rows)} rows)")

    def to_frame(self) -> pl.DataFrame:
        """Return the unrounded values, with one column for each field of an estimate or a token context."""
        columns: dict[str, list[Any]] = {}
        for name in self.columns:
            for index, row in enumerate(self.rows):
                for column, value in _flatten_cell(name, row.get(name)):
                    columns.setdefault(column, [None] * len(self.rows))[index] = value
        return pl.DataFrame(columns, strict=False)


def _flatten_cell(column: str, cell: Cell) -> list[tuple[str, Any]]:
    if not isinstance(cell, Estimate | TokenContext):
        return [(column, cell)]
    fields = {name: value for name, value in cell._asdict().items() if name == "value" or value is not None}
    return [(column if name == "value" else f"{column}: {name}", value) for name, value in fields.items()]


@dataclass(frozen=True)
class Figure:
    """Charts with one caption. Each chart is a separate panel, so that a narrow screen can stack them."""

    name: str
    title: str
    charts: Sequence[Chart]
    caption: str
    has_two_columns: bool = False

    @property
    def column_count(self) -> int:
        """The number of panels in a row on a wide screen."""
        return min(len(self.charts), 2 if self.has_two_columns or len(self.charts) == 4 else 3)


class Answer(NamedTuple):
    """A finding's answer for one `subject`, usually a model. The terminal omits `details` by default."""

    subject: str
    verdict: str
    evidence: str
    details: str = ""


@dataclass(frozen=True)
class Finding:
    question: str
    answers: Sequence[Answer]
    figure_name: str | None = None
    """The figure of the same section that shows the evidence."""


@dataclass(frozen=True)
class Section:
    name: str
    """Section and block names become file names, so they must not contain user text."""
    title: str
    description: str
    blocks: Sequence[Figure | Table | Comparisons | Transcripts]
    findings: Sequence[Finding] = ()
    summary: Table | None = None
    """The table that the terminal prints by default. With `--details` it prints the tables in `blocks`."""
    warnings: Sequence[str] = ()
    terminal_notes: Sequence[str] = ()
    """Lines that only the terminal prints, since they may contain local paths, which the report must not reveal."""

    @property
    def tables(self) -> list[Table]:
        return [block for block in self.blocks if isinstance(block, Table) and block.rows]
