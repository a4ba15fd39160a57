"""Validate the columns of an input file and assign their final names and types."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import polars as pl

from ..errors import InputError
from .columns import LABEL, infer_type, is_empty, is_label_placeholder, name_columns, parse_labels
from .files import read_file
from .json_records import add_json_column, convert_to_strings
from .nested_fields import extract_field, find_repeated_harness_rows
from .raw_table import RawTable, RowLocations

MAX_CELL_CHARACTERS = 10_000_000


@dataclass(frozen=True)
class Table:
    frame: pl.DataFrame
    locations: RowLocations
    raw_frame: pl.DataFrame
    """The cells of `frame` before any conversion."""
    nested: frozenset[str] = frozenset()
    """The columns that contain lists or objects. In `frame`, those requested from `build_table` are JSON strings."""
    repeated_row_count: int = 0
    """The number of rows of an lm-evaluation-harness log that were skipped since they repeat a sample."""


def read_table(path: Path, text_column: str, required: Sequence[str] = (), optional: Sequence[str] = ()) -> Table:
    return build_table(read_file(path, text_column), str(path), text_column, required, optional)


def build_table(
    raw: RawTable,
    source: str,
    text_column: str,
    required: Sequence[str] = (),
    optional: Sequence[str] = (),
    fields: Sequence[str] = (),
) -> Table:
    """Return all columns, without the rows that are entirely empty. A dotted column name adds that nested field.

    Args:
        source: The name of the input in error messages.
        text_column, required: Columns that are returned as verbatim strings. An empty cell raises InputError.
        optional: Columns that are returned as verbatim strings and may have empty cells.
        fields: Dotted names to add as columns, with an inferred type.
    """
    requested = [text_column, *required, *optional]
    if raw.locations.numbers.is_empty():
        raise InputError(f"{source}: there are no rows; add at least one.")
    for name in (*requested, *fields):
        if (values := extract_field(raw.columns, name, source)) is not None:
            add_json_column(raw, name, [Decimal(repr(item)) if isinstance(item, float) else item for item in values])
    columns = name_columns(raw.columns, requested, source)
    is_blank = pl.DataFrame({name: is_empty(column) for name, column in columns.items()})
    is_repeated = pl.Series(find_repeated_harness_rows(raw.columns) or [False])
    is_kept = ~is_blank.select(pl.all_horizontal(pl.all())).to_series() & ~is_repeated
    if not is_kept.any():
        raise InputError(f"{source}: every row is empty; add at least one text.")
    raw_frame, locations = pl.DataFrame(columns).filter(is_kept), raw.locations.select(is_kept.arg_true())
    converted = {}
    for name, raw_column in columns.items():
        header, column = raw_column.name, raw_frame[name]
        if column.dtype == pl.String:
            is_too_long = column.str.len_chars() > MAX_CELL_CHARACTERS
            locations.reject(is_too_long, f"{name!r} has over {MAX_CELL_CHARACTERS:,} characters; shorten or split it.")
        if column.dtype == pl.String or column.dtype.is_float():
            column = column.set(is_blank[name].filter(is_kept), None)
        if name in requested or name == LABEL:
            if header in raw.nested and (name not in requested or column.dtype in (pl.Binary, pl.Duration)):
                location = raw.locations.format(raw.nested[header])
                raise InputError(f"{location}: {name!r} must be a text or a number, not a value such as a list.")
            column = convert_to_strings(column)
        if name in required and header in raw.ambiguous_numbers:
            locations.reject(
                raw.ambiguous_numbers[header].filter(is_kept),
                f"in a file with semicolons, this {name!r} may be in thousands or have three decimals; "
                "write it like 1200 or 1.2000.",
            )
        if name in requested:
            is_missing = column.is_null() & (name not in optional)
            locations.reject(is_missing, f"{name!r} is empty; fill it in or delete the row.")
        elif name == LABEL:
            is_placeholder = is_label_placeholder(column)
            locations.reject(is_placeholder, "the label is neither yes nor no; if unknown, leave it empty.")
            column = parse_labels(column)
        elif header in raw.untyped:
            column = infer_type(column)
        converted[name] = column
    nested = frozenset(name for name, column in columns.items() if column.name in raw.nested)
    return Table(pl.DataFrame(converted), locations, raw_frame, nested, int(is_repeated.sum()))
