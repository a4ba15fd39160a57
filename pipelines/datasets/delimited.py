"""Read CSV and TSV: detect the header, the separator and the quoting, then parse the rows as strings."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import batched, islice
from statistics import median_low
from typing import NamedTuple

import polars as pl

from ..errors import InputError
from .columns import format_names, match_column, normalize_name
from .raw_table import READ_BATCH_ROWS, RawTable, RowLocations, check_table_size

MAX_HEADER_LINE = 50

_DECLARED_SEPARATOR = re.compile(rb'"?sep=([^"\r\n][\x80-\xbf]*)"?[,;\t ]*[\r\n]', re.IGNORECASE)
_QUOTED_TAB_CELL = re.compile(rb'(?<![^\t\r\n])"((?:[^"]++|"")*+)"(?![^\t\r\n])')
_DOT_SEPARATED_THOUSANDS = r"^\s*-?[1-9][0-9]{0,2}(\.[0-9]{3})?\s*$"
_AMBIGUOUS_NUMBER = r"^\s*-?[1-9][0-9]{0,2}[.,][0-9]{3}\s*$"
_DECIMAL_COMMA = r"^\s*-?([0-9][0-9.]*,([0-9]{1,2}|[0-9]{4,})|0,[0-9]+)\s*$"
_NUMBER = re.compile(r"-?\d+(\.\d+)?")


class _HeaderCandidate(NamedTuple):
    line: int
    separator: str
    names: list[str]  # The non-empty cells.
    width: int  # The number of cells up to the last non-empty one.


def read_delimited(content: bytes, default_separator: str, text_column: str, file: str) -> RawTable:
    """Parse UTF-8 `content`. The header is the first row that has `text_column`, with any of the usual separators."""
    separators = list(dict.fromkeys(default_separator + ",;\t|"))
    if declaration := _DECLARED_SEPARATOR.match(content):
        separators, content = [declaration[1].decode()], content[declaration.end() - 1 :]
    # The csv module's global limit is too low for documents. The caller limits the cell size.
    previous_limit = csv.field_size_limit(len(content) + 1)
    try:
        first_lines = list(islice(_iterate_lines(content), MAX_HEADER_LINE))
        header = _find_header(first_lines, separators, text_column, file)
        columns, locations = _read_body(content[len("".join(first_lines[: header.line - 1]).encode()) :], header, file)
    finally:
        csv.field_size_limit(previous_limit)
    names = {column.name for column in columns}
    if header.separator != ";":
        return RawTable(columns, locations, names)
    thousands_names = {column.name for column in columns if _has_dot_separated_thousands(column)}
    has_decimal_comma = any(column.str.contains(_DECIMAL_COMMA).any() for column in columns)
    ambiguous_numbers = {
        column.name: column.str.contains(_AMBIGUOUS_NUMBER)
        for column in columns
        if has_decimal_comma or column.name in thousands_names
    }
    return RawTable(columns, locations, names - thousands_names, ambiguous_numbers=ambiguous_numbers)


def _iterate_lines(content: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8", newline="")


def _has_dot_separated_thousands(column: pl.Series) -> bool:
    """Return whether the values may use a dot as the thousands separator, as in 3.000 for three thousand."""
    values = column.filter(column != "")
    return values.str.contains(_DOT_SEPARATED_THOUSANDS).all() and values.str.contains(".", literal=True).any()


def _measure_width(cells: Sequence[str]) -> int:
    return max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _iterate_header_candidates(lines: Sequence[str], separator: str) -> Iterator[_HeaderCandidate]:
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True), 1
    for cells in reader:
        if names := [cell.strip() for cell in cells if cell.strip()]:
            yield _HeaderCandidate(line, separator, names, _measure_width(cells))
        line = reader.line_num + 1


def _find_header(lines: Sequence[str], separators: Sequence[str], text_column: str, file: str) -> _HeaderCandidate:
    """Return the first row that names `text_column`. Any rows above it must look like a title, not a header."""
    rows = [row for separator in separators for row in _iterate_header_candidates(lines, separator)]
    if not rows:
        raise InputError(f"{file}: no header in the first {MAX_HEADER_LINE} lines; put one on line 1.")
    matches = [row for row in rows if normalize_name(text_column) in map(normalize_name, row.names)]
    if not matches:
        match_column(text_column, _guess_header(rows).names, file)  # Raises an InputError that lists the columns.
    if separators[0] == "\t" and min(matches, key=lambda row: row.line).separator == "\t":
        # TSV does not quote commas, so a later row of a single column may look like a header with another separator.
        matches = [row for row in matches if row.separator == "\t"]
    # Prefer rows with several cells, since a single cell that equals `text_column` may be a title.
    header = min(matches, key=lambda row: (row.width == 1, row.line, -len(row.names)))
    rows_above = [row for row in rows if row.separator == header.separator and row.line < header.line]
    follows_empty_line = not rows_above or rows_above[-1].line < header.line - 1
    for row in rows_above:
        if row.width >= header.width and not follows_empty_line:
            raise InputError(
                f"{file}, line {row.line}: this may be the header, but it has no column {text_column!r}; use one "
                f"of {format_names(row.names)}, or delete the lines above line {header.line}."
            )
    return header


def _guess_header(rows: Sequence[_HeaderCandidate]) -> _HeaderCandidate:
    """Return the first row of at least the median width, with the separator that maximizes that median."""
    separators = dict.fromkeys(row.separator for row in rows)
    widths = {key: median_low(row.width for row in rows if row.separator == key) for key in separators}
    separator = max(widths, key=widths.__getitem__)
    return next(row for row in rows if row.separator == separator and row.width >= widths[separator])


def _detect_tsv_quoting(body: bytes, header_line: int, file: str) -> bool:
    """Return whether quotes enclose cells, as spreadsheets and pandas write TSV, or are literal characters."""
    if b'"' not in body or not (first_cell := _QUOTED_TAB_CELL.search(body)):
        return False
    quoted_cells = (match[1] for match in _QUOTED_TAB_CELL.finditer(body))
    unquoted_content = _QUOTED_TAB_CELL.sub(b"", body)
    if b'"' in unquoted_content:
        if not any(b'""' in cell for cell in quoted_cells):
            return False
    else:
        # CSV writers quote the header too, or else only cells with special characters (for Excel, also commas).
        special_characters = set(b'"\t\r\n' if b"," in unquoted_content else b'"\t\r\n,')
        is_header_quoted = first_cell.start() < body.find(b"\n")
        if is_header_quoted or any(not cell or special_characters & set(cell) for cell in quoted_cells):
            return True
    line = header_line + body.count(b"\n", 0, first_cell.start())
    raise InputError(
        f"{file}, line {line}: it is ambiguous whether the quotes around a cell are part of its text; "
        "save the table as CSV or JSON Lines."
    )


def _has_space_after_separators(body: bytes, separator: str) -> bool:
    header_line, *lines = islice(_iterate_lines(body), MAX_HEADER_LINE)
    # Quoted cells are ignored: authors omit the space before a quote because some parsers require that.
    rows_text = re.sub(rf'{re.escape(separator)} ?"(?:[^"]++|"")*+(?:"|\z)', lambda _: f"{separator} x", "".join(lines))
    reader = csv.reader([header_line, *io.StringIO(rows_text, newline="")], delimiter=separator)
    rows = [row for row in reader if "".join(row).strip()]
    return len(rows[0]) > 1 and all(cell.startswith(" ") for row in rows for cell in row[1:] if cell)


def _iterate_rows(body: bytes, header: _HeaderCandidate, file: str) -> Iterator[tuple[int, int, list[str]]]:
    """Yield the first line, the line count and the cells of the header and of each non-empty row."""
    is_quoted = header.separator != "\t" or _detect_tsv_quoting(body, header.line, file)
    reader = csv.reader(
        _iterate_lines(body),
        delimiter=header.separator,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=_has_space_after_separators(body, header.separator),
        strict=True,
    )
    line = header.line
    try:
        for cells in reader:
            next_line = header.line + reader.line_num
            if "".join(cells).strip():
                yield line, next_line - line, cells
            line = next_line
    except csv.Error:
        raise InputError(
            f"{file}, line {line}: a cell opens with a quote that does not close at the cell's end; "
            'enclose the entire cell in quotes and write each quote inside it as "".'
        ) from None


def _read_body(body: bytes, header: _HeaderCandidate, file: str) -> tuple[list[pl.Series], RowLocations]:
    rows = _iterate_rows(body, header, file)
    names, width = next(rows)[2], 0
    check_table_size(1, len(names), file)
    columns = [pl.Series(name, [], pl.String) for name in names]
    lines, line_counts = pl.Series([], dtype=pl.UInt32), pl.Series([], dtype=pl.UInt32)
    for batch in batched(rows, READ_BATCH_ROWS, strict=False):
        batch_lines, batch_line_counts, batch_cells = zip(*batch, strict=True)
        width = width or _infer_row_width(batch_cells[0], names)
        for line, _, cells in batch:
            if len(cells) != width or cells == names or any(cells[len(names) :]):
                raise InputError(f"{file}, line {line}: {_describe_row_error(cells, names, header.separator)}")
        for column, values in zip(columns, zip(*batch_cells, strict=True), strict=False):
            column.append(pl.Series(values, dtype=pl.String))
        lines.append(pl.Series(batch_lines, dtype=pl.UInt32))
        line_counts.append(pl.Series(batch_line_counts, dtype=pl.UInt32))
    columns = [column.rechunk() for column in columns[: width or None]]
    starts, counts = lines.filter(line_counts > 1), line_counts.filter(line_counts > 1)
    # Report stray quotes only if every multi-line row looks like separate rows; one that does not is a real cell.
    if len(starts) and all(
        _looks_like_separate_rows(row_lines, header.separator, columns)
        for row_lines in _iterate_line_ranges(body, starts - header.line, counts)
    ):
        raise InputError(
            f"{file}, lines {starts[0]} to {starts[0] + counts[0] - 1}: quotes join what look like separate rows "
            'into one cell; write each quote inside a quoted cell as "", or save the table as JSON Lines.'
        )
    return columns, RowLocations.create(file, lines.rechunk(), "line")


def _iterate_line_ranges(content: bytes, starts: pl.Series, counts: pl.Series) -> Iterator[list[str]]:
    lines, position = _iterate_lines(content), 0
    for start, count in zip(starts, counts, strict=True):
        yield list(islice(lines, start - position, start + count - position))
        position = start + count


def _infer_row_width(first_row: list[str], names: list[str]) -> int:
    """Return the cell count that every row must have. Empty trailing cells may pad only the header or only the rows."""
    header_width = _measure_width(names)
    return len(first_row) if len(first_row) >= header_width and not any(first_row[header_width:]) else len(names)


def _describe_row_error(cells: list[str], names: list[str], separator: str) -> str:
    if cells == names:
        return "the header appears again; delete this line."
    if len(cells) == len(names):
        return "the rows above have a different number of cells than this row and the header; make them equal."
    hint = f"put quotes around any cell that contains {separator!r}"
    if len(cells) < len(names):
        hint = f"add a {separator!r} for each empty cell, and put quotes around any cell with a line break"
    return f"the header has {len(names)} cells but this row has {len(cells)}; {hint}."


def _looks_like_separate_rows(lines: Sequence[str], separator: str, columns: Sequence[pl.Series]) -> bool:
    """Return whether each line of one row is a valid row itself, as happens between two stray quotes."""
    rows = [line.rstrip("\r\n").split(separator) for line in lines if line.strip()]
    if len(rows) < 2 or any(len(row) != len(columns) for row in rows):
        return False
    if len(columns) > 1 and (separator == "\t" or len(rows) > 2):
        return True
    # Prose can have the right separator count by chance, so also require a column of numbers or of existing values.
    return any(
        all(_NUMBER.fullmatch(cell) or cell in column for cell in cells)
        for column, cells in zip(columns, zip(*rows, strict=True), strict=True)
    )
