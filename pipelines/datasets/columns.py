"""Column name matching and type inference."""

import difflib
import unicodedata
from collections import Counter
from collections.abc import Sequence

import polars as pl

from ..errors import InputError

LABEL = "label"

_INTEGER = r"^-?(0|[1-9][0-9]*)$"
# Values with a leading zero (postal codes) or over 15 integer digits (ids, which a float would round) stay strings.
_FLOAT = r"^-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?([eE][-+]?[012]?[0-9]{1,2})?$"
_TRUE = r"(?i)^(1(\.0+|,00?)?(e[-+]?0+)?|true|yes)$"
_FALSE = r"(?i)^(0(\.0+|,00?)?(e[-+]?0+)?|false|no)$"
_PLACEHOLDER = r"(?i)^(n/?a|<na>|nan|null|-?inf(inity)?|[-?.]|#[a-z/0]+[!?]?)$"


def normalize_name(name: str) -> str:
    """Return a key that ignores letter case, repeated spaces, underscores and the Unicode normalization form."""
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").casefold().split())


def format_names(names: Sequence[str]) -> str:
    """Return the first 20 names, quoted, for a one-line message."""
    formatted = ", ".join(repr(name[:60]) for name in names[:20])
    return formatted if len(names) <= 20 else f"{formatted} and {len(names) - 20} more"


def match_column(name: str, columns: Sequence[str], source: str) -> str:
    """Return the entry of `columns` that equals `name`, exactly or else after `normalize_name`.

    Raises InputError, with `source` (a file or a store) as its prefix, if there is none or more than one.
    """
    if name in columns:
        return name
    key = normalize_name(name)
    matches = [column for column in columns if normalize_name(column) == key]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise InputError(f"{source}: {name!r} matches the columns {format_names(matches)}; use the exact name.")
    columns_by_key = {normalize_name(column): column for column in columns}
    nearest = difflib.get_close_matches(key, columns_by_key, n=1, cutoff=0.4)
    hint = f" (did you mean {columns_by_key[nearest[0]]!r}?)" if nearest else ""
    raise InputError(f"{source}: no column {name!r}{hint}; use one of {format_names(columns)}.")


def name_columns(columns: Sequence[pl.Series], requested_names: Sequence[str], source: str) -> dict[str, pl.Series]:
    """Map each column's header, or the requested name that matches it, to the column. Drops empty unnamed columns."""
    columns_with_headers = [
        (column.name.strip() or f"column_{number}", column)
        for number, column in enumerate(columns, 1)
        if column.name.strip() or not is_empty(column).all()
    ]
    headers = [header for header, _ in columns_with_headers]
    new_names: dict[str, str] = {}
    for name in requested_names:
        header = match_column(name, headers, source)
        if new_names.setdefault(header, name) != name:
            raise InputError(f"{source}: {new_names[header]!r} and {name!r} match the same column; use two columns.")
    names = [new_names.get(header, LABEL if header.lower() == LABEL else header) for header in headers]
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"{source}: {count} columns are named {name!r}; make the names unique.")
        if name == "*" or (name.startswith("^") and name.endswith("$")):
            raise InputError(f"{source}: polars interprets the column name {name!r} as a pattern; rename it.")
    return {name: column for name, (_, column) in zip(names, columns_with_headers, strict=True)}


def is_empty(column: pl.Series) -> pl.Series:
    """Return whether each cell is null, NaN or only whitespace."""
    if column.dtype == pl.String:
        return ~column.str.contains(r"\S").fill_null(False)
    return column.is_nan().fill_null(True) if column.dtype.is_float() else column.is_null()


def infer_type(cells: pl.Series) -> pl.Series:
    """Cast strings to Boolean, Int64 or Float64 if all of them parse and distinct values stay distinct."""
    stripped = cells.str.strip_chars()
    values = stripped.drop_nulls()
    if values.is_empty():
        return cells
    if values.str.contains(r"(?i)^(true|false)$").all():
        return stripped.str.to_lowercase() == "true"
    for pattern, dtype in ((_INTEGER, pl.Int64), (_FLOAT, pl.Float64)):
        if values.str.contains(pattern).all():
            numbers = stripped.cast(dtype, strict=False)
            if numbers.null_count() == cells.null_count() and numbers.n_unique() == stripped.n_unique():
                return numbers
    return cells


def is_boolean_text(cells: pl.Series) -> pl.Series:
    return cells.cast(pl.String).str.strip_chars().str.contains(f"{_TRUE}|{_FALSE}")


def is_true_text(cells: pl.Series) -> pl.Series:
    return cells.str.strip_chars().str.contains(_TRUE)


def is_label_placeholder(cells: pl.Series) -> pl.Series:
    """Return a mask of placeholders such as NA. It is all false unless the other cells are booleans."""
    is_boolean, is_placeholder = is_boolean_text(cells), cells.str.strip_chars().str.contains(_PLACEHOLDER)
    return is_placeholder & (is_boolean.any() and (is_boolean | is_placeholder).all())


def parse_labels(cells: pl.Series) -> pl.Series:
    """Convert strings to Int64 1 and 0 if all are booleans, and otherwise to class names or numbers."""
    if is_boolean_text(cells).all():
        return is_true_text(cells).cast(pl.Int64)
    return infer_type(_normalize_integers(cells.str.strip_chars()))


def normalize_classes(cells: pl.Series) -> pl.Series:
    """Merge strings that denote the same class of a probe's target, such as "Yes" and "1", or "2.0" and "2"."""
    if is_boolean_text(cells).all() and (labels := parse_labels(cells)).n_unique() < cells.n_unique():
        return labels.cast(pl.String)
    return _normalize_integers(cells)


def _normalize_integers(cells: pl.Series) -> pl.Series:
    return cells.str.replace(r"\.0+$", "") if cells.str.contains(r"^-?[0-9]+(\.0+)?$").all() else cells
