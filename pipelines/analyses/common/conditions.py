"""Resolves the column names in settings, and parses the SQL conditions that select rows."""

import re
from contextlib import suppress

import polars as pl

from ....store import Dataset, Store
from ....store.views import ANNOTATION, TOKENS
from ...datasets.columns import match_column
from ...errors import InputError

ANNOTATION_COLUMNS = frozenset(ANNOTATION) - {"sequence_id", *TOKENS}
"""Token columns of a dataset with a `problem`. In any other dataset, a user's column may have one of these names."""


def get_column_names(store: Store, dataset: Dataset) -> list[str]:
    """Return the sequence and token columns, which a condition, a target or a group may name."""
    key = (dataset.model, dataset.name)
    return list(dict.fromkeys([*store.sequences(*key).collect_schema(), *store.tokens(*key).collect_schema()]))


def find_column(name: str | None, columns: list[str]) -> str | None:
    """Return the result of `match_column`, or None if `name` does not match exactly one of `columns`."""
    try:
        return name and match_column(name, columns, "")
    except InputError:
        return None


def check_scalar_columns(rows: pl.DataFrame, name: str, columns: list[str]) -> None:
    """Raise `InputError` if one of `columns` of the dataset `name` is nested or has a null."""
    for column in columns:
        if rows[column].dtype.is_nested():
            raise InputError(f"{name}: the column {column} contains lists or records; name one with scalar values")
        if null_count := rows[column].null_count():
            raise InputError(
                f"{name}: {null_count:,} rows have no {column}; fill it in, or add --where '{column} IS NOT NULL'"
            )


def parse_condition(where: str | None, columns: list[str]) -> pl.Expr:
    """Parse the SQL condition `where`, or raise `InputError` if it is invalid or uses a name outside `columns`."""
    if not where:
        return pl.lit(True)
    try:
        condition = pl.sql_expr(where)
    except pl.exceptions.PolarsError as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"--where {where!r} is not a SQL condition: {cause}") from None
    for name in condition.meta.root_names():
        if name not in columns:
            raise InputError(
                f"--where names {name!r}, which is not a column (put text in 'single quotes'); "
                f"there are {', '.join(columns)}"
            )
    return condition


def get_token_condition(where: str | None, has_annotation: bool) -> str | None:
    """Return the conjunction of the top-level AND terms of `where` that name a token column, or None if none does.

    `has_annotation` is whether `where` was written for a dataset that has the `ANNOTATION_COLUMNS` of a problem.
    """
    if not where:
        return None
    token_columns = {*TOKENS, *(ANNOTATION_COLUMNS if has_annotation else ())}
    terms = [term for term in _split_conjunction(where) if token_columns & set(pl.sql_expr(term).meta.root_names())]
    return " AND ".join(terms) or None


def _split_conjunction(where: str) -> list[str]:
    """Split `where` at each top-level AND, excluding those inside parentheses, a string or a BETWEEN."""
    for match in re.finditer(r"\bAND\b", where, re.IGNORECASE):
        left, right = where[: match.start()].strip(), where[match.end() :].strip()
        with suppress(pl.exceptions.PolarsError):
            if (pl.sql_expr(left) & pl.sql_expr(right)).meta.eq(pl.sql_expr(where)):
                return [*_split_conjunction(left), *_split_conjunction(right)]
    return [where]
