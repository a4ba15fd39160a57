"""The output of a file reader: columns before validation, and the location of each row in its file."""

import itertools
from collections.abc import Generator, Iterable, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Self

import polars as pl

from ..errors import InputError
from ..progress import Progress

MAX_COLUMNS = 20_000
MAX_CELLS = 100_000_000
READ_BATCH_ROWS = 512  # The maximum number of rows that a reader holds as Python objects.


@dataclass(frozen=True)
class RowLocations:
    """The file, and the 1-based line or row number, at which each row of a table starts."""

    files: pl.Series
    numbers: pl.Series
    unit: str  # "line" or "row".

    @classmethod
    def create(cls, file: object, numbers: Sequence[int] | pl.Series, unit: str) -> Self:
        files = pl.Series([str(file)], dtype=pl.Categorical).new_from_index(0, len(numbers))
        return cls(files, pl.Series(numbers, dtype=pl.UInt32), unit)

    def select(self, rows: pl.Series | slice) -> RowLocations:
        return RowLocations(self.files[rows], self.numbers[rows], self.unit)

    def format(self, row_index: int, row_count: int = 1) -> str:
        """Format the location of the first of `row_count` rows, such as `f.csv, line 3 (and 2 more)`."""
        suffix = f" (and {row_count - 1:,} more)" if row_count > 1 else ""
        return f"{self.files[row_index]}, {self.unit} {self.numbers[row_index]}{suffix}"

    def reject(self, is_invalid: pl.Series, message: str) -> None:
        """Raise InputError with the location of the first row at which `is_invalid` is true, if there is one."""
        if len(row_indices := is_invalid.arg_true()):
            raise InputError(f"{self.format(row_indices[0], len(row_indices))}: {message}")

    @contextmanager
    def annotate_errors(self, row_index: int) -> Generator[None]:
        """Prefix the message of any InputError with the row's location."""
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.format(row_index)}: {error}") from None


class RowWarnings:
    """Collects warnings about rows, to report each message once with its first row and its row count."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[RowLocations, int, int]] = {}

    def add(self, locations: RowLocations, row_index: int, message: str) -> None:
        locations, row_index, row_count = self._entries.get(message, (locations, row_index, 0))
        self._entries[message] = locations, row_index, row_count + 1

    def report(self, progress: Progress) -> None:
        for message, (locations, row_index, row_count) in self._entries.items():
            progress.warn(f"{locations.format(row_index, row_count)}: {message}")


@dataclass(frozen=True)
class RawTable:
    columns: list[pl.Series]
    locations: RowLocations
    untyped: set[str] = field(default_factory=set)
    """The names of the string columns whose type is still to be inferred."""
    nested: dict[str, int] = field(default_factory=dict)
    """For each column with values other than strings and numbers, the index of the first such row."""
    ambiguous_numbers: dict[str, pl.Series] = field(default_factory=dict)
    """A mask per column of the cells such as 1.200, whose separator may be a decimal or a thousands separator."""


def concat_raw_tables(tables: Sequence[RawTable]) -> RawTable:
    """Concatenate rows by column name. A column that is missing from a table is null in its rows."""
    heights = [len(table.locations.numbers) for table in tables]

    def concat_columns(parts: list[dict[str, pl.Series]]) -> dict[str, pl.Series]:
        templates = {name: column for part in parts for name, column in part.items()}
        sized_parts = list(zip(parts, heights, strict=True))
        return {
            name: pl.concat([part.get(name, template.clear(height)) for part, height in sized_parts], rechunk=True)
            for name, template in templates.items()
        }

    columns = concat_columns([{column.name: column for column in table.columns} for table in tables])
    typed = {column.name for table in tables for column in table.columns if column.name not in table.untyped}
    nested: dict[str, int] = {}
    for table, start in zip(tables, itertools.accumulate(heights, initial=0), strict=False):
        nested = {name: start + row_index for name, row_index in table.nested.items()} | nested
    files, numbers = zip(*((table.locations.files, table.locations.numbers) for table in tables), strict=True)
    locations = RowLocations(pl.concat(files, rechunk=True), pl.concat(numbers, rechunk=True), tables[0].locations.unit)
    ambiguous_numbers = concat_columns([table.ambiguous_numbers for table in tables])
    return RawTable(list(columns.values()), locations, columns.keys() - typed, nested, ambiguous_numbers)


def build_string_column(values: Iterable[str | None]) -> pl.Series:
    """Collect `values` in batches, to bound the number of live Python objects."""
    batches = itertools.batched(values, READ_BATCH_ROWS, strict=False)
    return pl.concat([pl.Series(batch, dtype=pl.String) for batch in itertools.chain(batches, [()])], rechunk=True)


def check_table_size(row_count: int, column_count: int, file: object) -> None:
    """Raise InputError above `MAX_COLUMNS` or `MAX_CELLS`. Call before allocation: a sparse file can expand greatly."""
    if column_count > MAX_COLUMNS:
        raise InputError(f"{file}: over {MAX_COLUMNS:,} columns; remove the unused ones.")
    if row_count * column_count > MAX_CELLS:
        raise InputError(f"{file}: over {MAX_CELLS:,} cells (rows times columns); remove columns or split the file.")
