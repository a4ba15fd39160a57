"""Writes tables as Parquet, JSON Lines, or CSV that is safe to open in a spreadsheet."""

import json
from pathlib import Path

import polars as pl

from .errors import InputError

_FORMULA_PREFIX = r"^(\s*[=+\-@＝＋－＠]|[\t\r])"


def check_table_path(path: Path) -> None:
    """Raise `InputError` if `write_table` cannot write to `path`."""
    if path.suffix not in (".parquet", ".csv", ".jsonl"):
        raise InputError(f"{path} must end in .parquet, .csv or .jsonl")
    if not path.parent.is_dir():
        raise InputError(f"the directory {path.parent} does not exist; create it, or choose another file")


def write_table(table: pl.DataFrame, path: Path) -> None:
    if path.suffix == ".parquet":
        table.write_parquet(path)
    elif path.suffix == ".jsonl":
        table.write_ndjson(path)
    else:
        _escape_formulas(table).write_csv(path)


def encode_csv(table: pl.DataFrame) -> bytes:
    return _escape_formulas(table).write_csv().encode()


def _escape_formulas(table: pl.DataFrame) -> pl.DataFrame:
    """Convert nested values to strings, and escape every cell and header that a spreadsheet would evaluate."""
    columns = []
    for name, column in zip(_escape_cells(pl.Series(table.columns, dtype=pl.String)), table.get_columns(), strict=True):
        if isinstance(column.dtype, pl.List) and not column.dtype.inner.is_nested():
            column = column.cast(pl.List(pl.String)).list.join(", ")
        elif column.dtype.is_nested():
            values = [None if value is None else json.dumps(value, default=str) for value in column.to_list()]
            column = pl.Series(values, dtype=pl.String)
        is_text = column.dtype == pl.String or isinstance(column.dtype, pl.Enum | pl.Categorical)
        columns.append((_escape_cells(column.cast(pl.String)) if is_text else column).alias(name))
    return pl.DataFrame(columns)


def _escape_cells(cells: pl.Series) -> pl.Series:
    """Prefix an apostrophe to each cell that matches `_FORMULA_PREFIX`, unless it is a negative number."""
    is_number = cells.str.contains(r"^-[0-9]+(\.[0-9]+)?$").fill_null(False)
    return cells.zip_with(is_number, cells.str.replace(_FORMULA_PREFIX, "'${1}"))
