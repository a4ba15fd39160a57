"""Read JSON Lines and JSON arrays. Every value becomes a string, so that no number is rounded."""

import io
import itertools
import json
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path
from typing import Any

import polars as pl

from ..errors import InputError
from .nested_fields import iterate_values
from .raw_table import READ_BATCH_ROWS, RawTable, RowLocations, build_string_column, check_table_size, concat_raw_tables

MAX_JSON_DEPTH = 100


def read_json_array(content: bytes, path: Path) -> RawTable:
    return _collect_records(enumerate(_parse_json(content.decode(), str(path)), 1), path, "row")


def read_json_lines(content: bytes, path: Path, unit: str = "line") -> RawTable:
    lines = enumerate((line.decode().removesuffix("\n") for line in io.BytesIO(content)), 1)
    records = ((number, _parse_json(line, f"{path}, {unit} {number}")) for number, line in lines if line.strip())
    return _collect_records(records, path, unit)


def _collect_records(numbered_records: Iterable[tuple[int, Any]], path: Path, unit: str) -> RawTable:
    tables, all_keys, row_count = [RawTable([], RowLocations.create(path, [], unit))], set(), 0
    for batch in itertools.batched(numbered_records, READ_BATCH_ROWS, strict=False):
        keys: dict[str, Any] = {}
        for number, record in batch:
            if not isinstance(record, dict):
                raise InputError(f'{path}, {unit} {number}: this is not a JSON object, such as {{"text": "…"}}.')
            keys.update(record)
        all_keys.update(keys)
        check_table_size(row_count := row_count + len(batch), len(all_keys), path)
        tables.append(RawTable([], RowLocations.create(path, [number for number, _ in batch], unit)))
        for key in keys:
            add_json_column(tables[-1], key, [record.get(key) for _, record in batch])
    return concat_raw_tables(tables)


def add_json_column(table: RawTable, name: str, values: list[Any]) -> None:
    """Append decoded JSON `values` to `table` as a string column."""
    types = {type(value) for value in values if value != ""}
    if types & {list, dict}:
        table.nested[name] = next(index for index, value in enumerate(values) if isinstance(value, list | dict))
    elif str not in types:
        table.untyped.add(name)
    table.columns.append(pl.Series(name, [_format_json_value(value) for value in values], pl.String))


def convert_to_strings(column: pl.Series) -> pl.Series:
    """Return nested values as JSON, and floats as their shortest decimal without an exponent."""
    if column.dtype.is_nested():
        return build_string_column(map(_format_json_value, iterate_values(column))).alias(column.name)
    strings = column.cast(pl.String)
    if column.dtype.is_float():
        return build_string_column(cell and _format_json_value(Decimal(cell)) for cell in strings).alias(column.name)
    return strings


def _format_json_value(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, Decimal):  # Write 0.00001, not 1E-5, whose exponent could be extracted as the gold answer.
        return format(value, "f") if abs(value.adjusted()) < 400 else str(value)
    return str(value) if type(value) is int else _ENCODER.encode(value)


def _parse_json(source: str, location: str) -> Any:
    try:
        value = _DECODER.decode(source)
        if source.count("[") + source.count("{") > MAX_JSON_DEPTH and _measure_depth(value) > MAX_JSON_DEPTH:
            raise RecursionError
        if "\\ud" in source or "\\uD" in source:
            _ENCODER.encode(value).encode()  # Raises UnicodeEncodeError for an unpaired surrogate.
        return value
    except InputError as error:
        message = str(error)
    except RecursionError:
        message = f"values nest more than {MAX_JSON_DEPTH} levels deep; flatten them."
    except json.JSONDecodeError as error:
        position = f"line {error.lineno}, character {error.colno}" if "\n" in source else f"character {error.colno}"
        message = (
            f"not valid JSON at {position} ({error.msg}); "
            "write one JSON object per line or, in a .json file, an array of objects."
        )
    except UnicodeEncodeError:
        message = "a \\ud… escape is an unpaired surrogate; complete or delete it."
    except ValueError, ArithmeticError:
        message = "a number is too large to parse; put it in quotes."
    raise InputError(f"{location}: {message}")


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise InputError(f"the key {key!r} appears twice; keep one.")
    return record


def _measure_depth(value: Any) -> int:
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(_measure_depth, value.values() if isinstance(value, dict) else value), default=0)


_DECODER = json.JSONDecoder(
    parse_float=Decimal,
    parse_constant=lambda name: None if name == "NaN" else Decimal(name),  # Python writes a missing number as NaN.
    object_pairs_hook=_build_object,
)
# `default` receives the Decimals of `_DECODER`, and the dates and bytes of Parquet files.
_ENCODER = json.JSONEncoder(
    ensure_ascii=False, default=lambda value: float(value) if isinstance(value, Decimal) else str(value)
)
