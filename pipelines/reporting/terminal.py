"""The terminal renderer of sections. It prints findings and tables, and draws no charts."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from ..formatting import escape_control_characters, list_distinct, list_footnotes, protect_intervals
from .section import MAX_SUMMARY_ROWS, Section, Table

_MAX_TEXT_COLUMN_WIDTH = 30
"""Longer text cells wrap when a table is wider than the terminal."""


def print_sections(console: Console, sections: Sequence[Section], details: bool = False) -> None:
    """Print the findings and warnings of all `sections`, and the first summary table.

    With `details`, print the descriptions, the full answers and every table.
    """
    summary = next((section.summary for section in sections if section.summary and section.summary.rows), None)
    printed_text = []
    for section in sections:
        printed_text += _print_findings(console, section, details)
        for table in section.tables if details else [summary] if summary and section.summary is summary else []:
            printed_text += _print_table(console, table, None if details else MAX_SUMMARY_ROWS)
    notes = [note for section in sections for note in section.terminal_notes]
    hints = ["Add --details for the methods and all tables."] if sections and not details else []
    for note in (*list_footnotes(" ".join(printed_text)), *hints, *notes):
        console.print(escape_control_characters(note), style="dim", soft_wrap=True)


def build_grid(headers: Sequence[str], rows: Iterable[Sequence[str]], text_headers: Sequence[str]) -> RichTable:
    """Return a rich table whose cells are escaped. Columns in `text_headers` align left, and the others right."""
    grid = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        justify = "left" if header in text_headers else "right"
        grid.add_column(Text(escape_control_characters(header)), justify=justify, overflow="fold")
    for row in rows:
        grid.add_row(*(Text(escape_control_characters(cell)) for cell in row))
    return grid


def _print_paragraph(console: Console, text: str, style: str = "", indent: str = "", bold_prefix: str = "") -> None:
    text, bold_prefix = (protect_intervals(escape_control_characters(part)) for part in (text, bold_prefix))
    lines = textwrap.fill(
        f"{bold_prefix} {text}".strip(), console.width, initial_indent=indent, subsequent_indent=indent,
        break_on_hyphens=False,
    )  # fmt: skip
    paragraph = Text(lines.replace("\xa0", " "), style)
    paragraph.stylize("bold", 0, len(indent) + len(bold_prefix))
    console.print(paragraph, soft_wrap=True)


def _print_findings(console: Console, section: Section, details: bool) -> Iterator[str]:
    """Print the title, findings and warnings of `section`. Yield each printed answer, for `list_footnotes`."""
    subjects = [list_distinct(answer.subject for answer in finding.answers) for finding in section.findings]
    has_one_subject = set(map(len, subjects)) == {1}
    _print_paragraph(console, f"{section.title}: {subjects[0][0]}" if has_one_subject else section.title, "bold cyan")
    if details:
        _print_paragraph(console, section.description, "dim")
    for number, finding in enumerate(section.findings, 1):
        _print_paragraph(console, f"{number}. {finding.question}" if len(subjects) > 1 else finding.question)
        for answer in finding.answers:
            verdict = answer.verdict if has_one_subject else f"{answer.subject}: {answer.verdict}".strip()
            evidence = f"{answer.evidence} {answer.details}".strip() if details else answer.evidence
            _print_paragraph(console, evidence, indent="   ", bold_prefix=verdict)
            yield f"{verdict} {evidence}"
    for warning in section.warnings:
        _print_paragraph(console, warning, "yellow")
    console.print()


def _print_table(console: Console, table: Table, max_rows: int | None) -> Iterator[str]:
    """Print at most `max_rows` rows of `table`. Yield each printed cell, for `list_footnotes`."""
    columns = {name: [table.format_cell(row.get(name)) for row in table.rows] for name in table.columns}
    labels = []
    for name in table.columns[:-1]:  # Leading text columns with one value move into the title, which saves width.
        if name not in table.text_columns or len(table.rows) == 1 or len(set(columns[name])) > 1:
            break
        value = columns.pop(name)[0]
        labels.append(value if name == "model" else f"{name}: {value}")
    _print_paragraph(console, f"({'; '.join(labels)})" if labels else "", bold_prefix=table.title)
    columns = {name: cells[:max_rows] for name, cells in columns.items()}
    for headers in _split_columns(columns, table.text_columns, console.width):
        console.print(build_grid(headers, zip(*map(columns.__getitem__, headers), strict=True), table.text_columns))
    if max_rows and len(table.rows) > max_rows:
        _print_paragraph(console, f"and {len(table.rows) - max_rows:,} more rows", "dim")
    if table.note:
        _print_paragraph(console, table.note, "dim")
    console.print()
    for cells in columns.values():
        yield from cells


def _split_columns(columns: dict[str, list[str]], text_columns: list[str], width: int) -> list[list[str]]:
    """Return groups of column names that fit in `width`. Each repeats the leading text and `layer` columns."""
    widths = {name: max(map(cell_len, [name, *cells])) + 2 for name, cells in columns.items()}
    widths |= {name: min(widths[name], _MAX_TEXT_COLUMN_WIDTH) for name in text_columns if name in widths}
    names = list(columns)
    key_count = next((i for i, name in enumerate(names) if name not in (*text_columns, "layer")), len(names))
    groups = [names[: key_count + 1]]
    for name in names[key_count + 1 :]:
        if sum(widths[column] for column in (*groups[-1], name)) > width:
            groups.append(names[:key_count])
        groups[-1].append(name)
    return groups
