"""Prints lines, tables and JSON to standard output."""

import json
import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, redirect_stdout
from typing import Any

import polars as pl
from rich import filesize

from ...pipelines.formatting import escape_control_characters, format_value
from ...pipelines.reporting.terminal import build_grid
from ..terminal import create_console


def reserve_stdout() -> AbstractContextManager[Any]:
    """Return a context that redirects stdout to stderr, so that labelers and libraries cannot print into results."""
    return redirect_stdout(sys.stderr)


def print_json(value: Any) -> None:
    print(json.dumps(value, default=lambda item: item.to_dicts() if isinstance(item, pl.DataFrame) else str(item)))


def print_line(text: str = "", style: str = "") -> None:
    create_console().print(escape_control_characters(text), style=style, soft_wrap=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], text_column_count: int = 1) -> None:
    """Print a table whose first `text_column_count` columns align left."""
    cells = ([format_value(value) for value in row] for row in rows)
    create_console().print(build_grid(headers, cells, headers[:text_column_count]))
    print_line()


def format_size(byte_count: Any) -> str:
    return filesize.decimal(int(byte_count))


def truncate_text(text: str, start: int = 0, length: int = 70) -> str:
    """Return `length` characters of `text` from `start`, with an ellipsis wherever text is omitted."""
    return f"{'…' if start else ''}{text[start : start + length]}{'…' if start + length < len(text) else ''}"
