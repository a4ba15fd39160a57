"""LazyFrames over views that are computed batch by batch, with projections and filters pushed into the view."""

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Protocol

import polars as pl
from polars.io.plugins import register_io_source

from .views import concat_tables

type ColumnTypes = dict[str, pl.DataType]
"""A schema as a plain dictionary, which is much faster to build and compare than a `pl.Schema`."""


class View(Protocol):
    @property
    def schema(self) -> ColumnTypes: ...

    def iterate_batches(self, columns: Sequence[str], conditions: Sequence[pl.Expr]) -> Iterator[pl.DataFrame]:
        """Yield `columns` of the rows that meet all of the elementwise `conditions`, in order."""


def scan_views(views: Sequence[View], base_schema: pl.Schema) -> pl.LazyFrame:
    """Return the concatenation of `views`, with the column types of `concat_tables`."""
    schemas = [view.schema for view in views]
    schema = dict(base_schema)
    if any(view_schema != schema for view_schema in schemas):
        schema = dict(concat_tables([pl.DataFrame(schema=s) for s in schemas], base_schema).schema)

    def iterate_rows(columns: list[str], conditions: list[pl.Expr]) -> Iterator[pl.DataFrame]:
        for view, view_schema in zip(views, schemas, strict=True):
            unchanged = {name for name, dtype in view_schema.items() if dtype is schema[name] or dtype == schema[name]}
            pushed, remaining = partition_conditions(conditions, unchanged)
            required = add_condition_columns(columns, remaining)
            for batch in view.iterate_batches([c for c in required if c in view_schema] or ["sequence_id"], pushed):
                if not unchanged.issuperset(required):
                    batch = concat_tables([pl.DataFrame(schema=[(c, schema[c]) for c in required]), batch], pl.Schema())
                yield filter_and_project(batch, remaining, columns)

    def read(
        columns: list[str] | None, predicate: pl.Expr | None, limit: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        columns = list(schema) if columns is None else columns
        conditions = [] if predicate is None else _split_conjunction(predicate)
        if limit is None:
            yield from iterate_rows(columns, conditions)
            return
        for batch in iterate_rows(add_condition_columns(columns, conditions), []):  # `limit` counts unfiltered rows.
            yield filter_and_project(batch.head(limit), conditions, columns)
            if (limit := limit - len(batch)) <= 0:
                return

    return register_io_source(read, schema=schema, is_pure=True)


def _split_conjunction(predicate: pl.Expr) -> list[pl.Expr]:
    operands = predicate.meta.pop()
    if len(operands) == 2 and predicate.meta.eq(operands[1] & operands[0]):
        return _split_conjunction(operands[1]) + _split_conjunction(operands[0])
    return [predicate]


def find_matched_values(condition: pl.Expr, column: str) -> pl.Series | None:
    """If `condition` is `column == value` or `column.is_in(values)`, return those non-null values. Otherwise None."""
    for operand in condition.meta.pop():
        if not operand.meta.root_names():
            if condition.meta.eq(pl.col(column) == operand) and len(values := pl.select(operand).to_series()) == 1:
                return values.clear() if values.has_nulls() else values
            if condition.meta.eq(pl.col(column).is_in(operand)):
                return pl.select(operand.explode().drop_nulls()).to_series()
    return None


def partition_conditions(conditions: Iterable[pl.Expr], columns: Container[str]) -> tuple[list[pl.Expr], list[pl.Expr]]:
    """Return the conditions that use only `columns`, and the others."""
    within, others = [], []
    for condition in conditions:
        (within if all(name in columns for name in condition.meta.root_names()) else others).append(condition)
    return within, others


def add_condition_columns(columns: Iterable[str], conditions: Iterable[pl.Expr]) -> list[str]:
    return list(dict.fromkeys([*columns, *(name for condition in conditions for name in condition.meta.root_names())]))


def filter_and_project(frame: pl.DataFrame, conditions: Sequence[pl.Expr], columns: Sequence[str]) -> pl.DataFrame:
    frame = frame.filter(conditions) if conditions else frame
    return pl.DataFrame([frame[name] for name in columns])
