"""Values inside nested cells, addressed by dotted names such as `doc.question` or `resps.0.0`."""

import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl

from ..errors import InputError
from .columns import format_names, normalize_name
from .messages import parse_json
from .raw_table import READ_BATCH_ROWS


def iterate_values(column: pl.Series) -> Iterator[Any]:
    """Yield a column's cells as Python values, with JSON text decoded."""
    convert_cell = parse_json if column.dtype == pl.String else _drop_null_fields
    for start in range(0, len(column), READ_BATCH_ROWS):
        yield from map(convert_cell, column.slice(start, READ_BATCH_ROWS).to_list())


def _drop_null_fields(value: Any) -> Any:
    """Remove the nulls with which Parquet pads a struct to the union of all rows' keys."""
    if isinstance(value, dict):
        return {key: _drop_null_fields(item) for key, item in value.items() if item is not None}
    return [_drop_null_fields(item) for item in value] if isinstance(value, list) else value


def extract_field(columns: Sequence[pl.Series], name: str, source: str) -> list[Any] | None:
    """Return each row's value at the dotted `name`, or None if `name` is a column or is not inside one."""
    columns_by_key, parts = {normalize_name(column.name): column for column in columns}, name.split(".")
    prefixes = [normalize_name(".".join(parts[: index + 1])) for index in range(len(parts))]
    index = max((index for index, prefix in enumerate(prefixes) if prefix in columns_by_key), default=None)
    if index is None or index == len(parts) - 1:
        return None
    column, path = columns_by_key[prefixes[index]], parts[index + 1 :]

    def iterate_fields(depth: int) -> Iterator[Any]:
        return (functools.reduce(_get_child, path[:depth], value) for value in iterate_values(column))

    for depth, part in enumerate(path):
        if all(value is None for value in iterate_fields(depth + 1)):
            keys = list({key: None for parent in iterate_fields(depth) if isinstance(parent, dict) for key in parent})
            hint = f"; use one of {format_names(keys)}" if keys else ""
            raise InputError(f"{source}: no row has the field {part!r} of {name!r}{hint}.")
    return list(iterate_fields(len(path)))


def _get_child(value: Any, key: str) -> Any:
    if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
        return value[int(key)]
    return value.get(key) if isinstance(value, dict) else None


def find_repeated_harness_rows(columns: Sequence[pl.Series]) -> list[bool] | None:
    """Return a mask of the rows that repeat a sample for another `filter`, or None if not an lm-eval-harness log."""
    columns_by_name = {column.name: column for column in columns}
    if not {"doc_id", "doc", "resps", "filter"} <= columns_by_name.keys():
        return None
    first_filters: dict[str, Any] = {}
    rows = zip(*(columns_by_name[name].to_list() for name in ("filter", "doc_id", "doc", "resps")), strict=True)
    return [first_filters.setdefault(json.dumps(sample, default=str), name) != name for name, *sample in rows]
