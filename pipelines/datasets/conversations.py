"""The columns of a table that a chat template receives: conversations, `tools` and `chat_template_kwargs`."""

import json
from typing import Any

import polars as pl

from ..errors import InputError
from ..progress import Progress
from .columns import format_names, normalize_name
from .messages import parse_conversation
from .nested_fields import iterate_values
from .raw_table import RowLocations, build_string_column


def read_conversations(cells: pl.Series, are_prompts: bool, locations: RowLocations, progress: Progress) -> pl.Series:
    """Return each cell's normalized messages as JSON."""
    ignored_keys: set[str] = set()

    def normalize_cell(row: int, cell: str) -> str:
        with locations.annotate_errors(row):
            messages, keys = parse_conversation(cell)
            if are_prompts and messages[-1]["role"] == "assistant":
                raise InputError(
                    "the prompt ends with an assistant message; remove that message, "
                    "or pass the start of the reply with --set prefill=TEXT"
                )
        ignored_keys.update(keys)
        return json.dumps(messages, ensure_ascii=False)

    conversations = build_string_column(normalize_cell(row, cell) for row, cell in enumerate(cells))
    if ignored_keys:
        names = format_names(sorted(ignored_keys))
        progress.note(f"{cells.name}: the message keys {names} are not passed to the model")
    return conversations


def read_template_kwargs(frame: pl.DataFrame, locations: RowLocations) -> pl.Series | None:
    """Return each row's template variables as a JSON object, or None if no row has any."""
    columns, nulls = {normalize_name(column.name): column for column in frame}, pl.Series().clear(len(frame))
    tools_column, kwargs_column = columns.get("tools", nulls), columns.get("chat template kwargs", nulls)
    # A column of tool names or categories is ordinary metadata.
    if not any(str(cell).lstrip().startswith(("[{", "{")) for cell in iterate_values(tools_column)):
        tools_column = nulls

    def serialize_row(row: int, tools: Any, kwargs: Any) -> str:
        if not isinstance(kwargs, dict | None):
            raise InputError(f"{locations.format(row)}: `chat_template_kwargs` must be a JSON object")
        if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
            raise InputError(f"{locations.format(row)}: `tools` must be a JSON list of tool definitions")
        return json.dumps((kwargs or {}) | ({"tools": tools} if tools else {}), default=str)

    rows = enumerate(zip(iterate_values(tools_column), iterate_values(kwargs_column), strict=True))
    serialized = build_string_column(serialize_row(row, *cells) for row, cells in rows)
    return serialized if (serialized != "{}").any() else None
