"""Read a directory or glob of files as one table."""

import re
from dataclasses import replace
from pathlib import Path

import polars as pl

from ...store.keys import compute_digest
from ..config.study import is_glob
from ..errors import InputError
from ..progress import Progress
from .columns import format_names, name_columns
from .files import EXTENSIONS, get_extension, hash_file, read_file
from .json_records import convert_to_strings
from .raw_table import RawTable, check_table_size, concat_raw_tables


def read_input(path: Path, text_column: str, progress: Progress) -> tuple[RawTable, str]:
    """Return the table and the checksum of a file, or of the concatenated shards in a directory or glob."""
    if not (path.is_dir() or is_glob(path)):
        return read_file(path, text_column), hash_file(path)
    files = list_shards(path, progress)
    # Skip empty shards, which distributed writers often produce.
    tables = [read_file(file, text_column) for file in files if not file.is_file() or file.stat().st_size]
    tables = [_normalize_headers(table) for table in tables if len(table.locations.numbers)]
    if not tables:
        raise InputError(f"{path}: none of its {len(files):,} files has a row")
    # In JSON, a missing key is null, so shards may have different keys.
    if get_extension(files[0]) in (".csv", ".tsv", ".parquet"):
        _check_same_columns(tables)
    names = {column.name for table in tables for column in table.columns}
    if any(len(table.columns) < len(names) for table in tables):
        check_table_size(sum(len(table.locations.numbers) for table in tables), len(names), path)
    return concat_raw_tables(_unify_types(tables)), compute_digest(list(map(hash_file, files)), digits=64)


def list_shards(path: Path, progress: Progress) -> list[Path]:
    """Return the data files in a directory or glob, in natural order: `2.csv` precedes `10.csv`."""
    # The longest prefix of `path` that is an existing directory is not a glob, even if it contains brackets.
    root = next(directory for directory in (path, *path.parents) if directory.is_dir())
    pattern = "*" if root == path else str(path.relative_to(root))
    entries = [
        entry
        for entry in root.glob(pattern)
        if not any(part.startswith((".", "_")) for part in entry.relative_to(root).parts)
    ]
    entries.sort(key=lambda entry: (_get_natural_sort_key(str(entry)), entry))
    if "**" not in pattern and (directory := next(filter(Path.is_dir, entries), None)):
        raise InputError(
            f"{path} contains the directory {directory.name!r}; select files with a quoted glob such as "
            f"'{root / '**' / '*.parquet'}', or add --split for a Hugging Face dataset"
        )
    entries = [entry for entry in entries if not entry.is_dir()]
    files = [entry for entry in entries if get_extension(entry) in EXTENSIONS]
    if not files:
        raise InputError(f"{path} has no file with one of the extensions {', '.join(EXTENSIONS)}")
    if other := next((file for file in files if get_extension(file) != get_extension(files[0])), None):
        raise InputError(
            f"{path} has files of different formats, {files[0].name} and {other.name}; "
            f"select the shards with a quoted glob such as '{root / '*'}{files[0].suffix}'"
        )
    if duplicate := min({file.with_name(f"{file.name}.gz") for file in files}.intersection(files), default=None):
        raise InputError(f"{path} has both {duplicate.stem} and {duplicate.name}; remove one, or rows would repeat")
    if skipped := [entry.name for entry in entries if get_extension(entry) not in EXTENSIONS]:
        progress.warn(f"{path}: files that are not {get_extension(files[0])} are skipped: {format_names(skipped)}")
    return files


def _get_natural_sort_key(name: str) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]


def _normalize_headers(table: RawTable) -> RawTable:
    """Give the columns unique names without surrounding spaces, since the shards' columns are matched by name."""
    columns = name_columns(table.columns, [], table.locations.files[0])
    headers = {name: column.name for name, column in columns.items()}
    return RawTable(
        [column.alias(name) for name, column in columns.items()],
        table.locations,
        {name for name, header in headers.items() if header in table.untyped},
        {name: table.nested[header] for name, header in headers.items() if header in table.nested},
        {name: table.ambiguous_numbers[key] for name, key in headers.items() if key in table.ambiguous_numbers},
    )


def _check_same_columns(tables: list[RawTable]) -> None:
    expected = {column.name for column in tables[0].columns}
    for table in tables[1:]:
        if differing := sorted(expected ^ {column.name for column in table.columns}):
            raise InputError(
                f"only one of {tables[0].locations.files[0]} and {table.locations.files[0]} has the column "
                f"{differing[0]!r}; give all shards the same columns"
            )


def _unify_types(tables: list[RawTable]) -> list[RawTable]:
    """Cast each column to one dtype across shards. Raises InputError if the dtypes have no lossless common dtype."""
    files_by_dtype: dict[str, dict[pl.DataType, str]] = {}
    for table in tables:
        for column in table.columns:
            files = files_by_dtype.setdefault(column.name, {})
            if column.count():
                files.setdefault(column.dtype, table.locations.files[0])

    def convert_column(column: pl.Series) -> pl.Series:
        files = files_by_dtype[column.name]
        if len(files) < 2:
            dtype = next(iter(files), pl.String)
            return column if column.count() else pl.Series(column.name, dtype=dtype).clear(len(column))
        if all(dtype.is_nested() for dtype in files):
            return convert_to_strings(column)
        if all(dtype.is_integer() or dtype == pl.Float64 for dtype in files):
            converted = column.cast(pl.Float64 if pl.Float64 in files else pl.Int64, strict=False)
            if not column.count() or converted.cast(column.dtype, strict=False).equals(column):
                return converted
        types = " but ".join(f"{dtype} in {file}" for dtype, file in files.items())
        raise InputError(f"the column {column.name!r} is {types}; give it the same type in all shards")

    return [replace(table, columns=list(map(convert_column, table.columns))) for table in tables]
