"""Convert the substrings or character ranges of `positions=span:COLUMN` to ranges of tokens."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from ...store.views import SPAN_RANGES
from ..errors import InputError
from .json_records import convert_to_strings
from .messages import Message, parse_json
from .offsets import get_message_texts, map_conversation
from .raw_table import RowLocations

_SLICE = r"^\s*([0-9]+)\s*:\s*([0-9]+)\s*$"
_TUPLE = re.compile(r"\(\s*(-?[0-9]+)\s*,\s*(-?[0-9]+)\s*\)")


@dataclass(frozen=True)
class SpanColumn:
    cells: pl.Series
    """Strings, each a substring, a character range, or a JSON list of either."""
    texts: pl.Series | None
    """The texts as the user wrote them, or None for completions, whose text may be decoded from token ids."""
    is_nested: bool
    """Whether the file stores lists or objects in this column. If not, a cell found in its text is not parsed."""
    in_conversations: bool

    def select(self, rows: slice) -> SpanColumn:
        return replace(self, cells=self.cells[rows], texts=None if self.texts is None else self.texts[rows])

    def find_token_ranges(self, table: pl.DataFrame, locations: RowLocations) -> pl.Series:
        """Return, for each row of `table`, the token positions [first, stop) that overlap each of its spans.

        Raises InputError if a substring is absent or ambiguous, or a range is outside its text.
        """
        texts, find_range = self.texts, _find_in_conversation if self.in_conversations else _find_in_text
        offsets, first_position = "token_offsets", pl.lit(0)
        if texts is None:
            texts, offsets, first_position = table["text"], "completion_offsets", pl.col("token_ids").list.len()
        spans = []
        for row, (cell, text) in enumerate(zip(self.cells, texts, strict=True)):
            with locations.annotate_errors(row):
                values = [cell] if self._is_literal(cell, text) else _parse_cell(cell)
                spans += [(row, *find_range(value, text)) for value in values]
        positions = pl.int_ranges(first_position, first_position + pl.col(offsets).list.len())
        tokens = table.select(offsets, position=positions).with_row_index("row").explode(offsets, "position")
        return _find_overlapping_tokens(spans, tokens.unnest(offsets), locations)

    def _is_literal(self, cell: str, text: str) -> bool:
        if self.is_nested:
            return False
        contents = _join_message_texts(json.loads(text)).values() if self.in_conversations else [text]
        return any(cell in content for content in contents)


def read_span_cells(cells: pl.Series, texts: pl.Series, locations: RowLocations) -> pl.Series:
    """Return the cells as strings, with `start:end` rewritten as `(start, end)`. Raises InputError if one is empty."""
    name, cells = cells.name, convert_to_strings(cells)
    locations.reject((cells == "").fill_null(True), f"the span column {name!r} is empty; fill it in or delete the row")
    # 3:16 may also be a time, so it is a range only if all cells have this form and none occurs in its row's text.
    if (
        cells.str.contains(_SLICE).all()
        and not pl.select(pl.lit(texts).str.contains(pl.lit(cells), literal=True).any()).item()
    ):
        return cells.str.replace(_SLICE, "($1, $2)")
    return cells


def _parse_cell(cell: str) -> list[Any]:
    if match := _TUPLE.fullmatch(cell.strip()):
        return [[int(match[1]), int(match[2])]]
    match value := parse_json(cell):
        case [int(), int()] | {"start": _, "end": _}:
            return [value]
        case [str() | list() | dict(), *_]:
            return value
    return [cell]


def _find_in_text(span: Any, text: str) -> tuple[int, int]:
    match span:
        case str():
            start = _find_substring(span, {None: text})[1]
            return start, start + len(span)
        case [int(start), int(end)] | {"start": int(start), "end": int(end)}:
            if not 0 <= start < end <= len(text):
                raise InputError(
                    f"the span [{start}, {end}] is empty or outside the text, which has {len(text):,} characters; "
                    "start counts from 0, and end is exclusive"
                )
            return start, end
    raise InputError(f"a span must be a substring or a character range [start, end], not {str(span)[:60]}")


def _join_message_texts(messages: list[Message]) -> dict[tuple[int, str], str]:
    return {
        (index, key): "\n".join(parts)
        for index, message in enumerate(messages)
        for key, parts in get_message_texts(message).items()
    }


def _find_in_conversation(span: Any, serialized: str) -> tuple[int, int]:
    if not isinstance(span, str):
        raise InputError(f"a span in a conversation must be a substring of one message, not {str(span)[:60]}")
    messages = json.loads(serialized)
    key, start = _find_substring(span, _join_message_texts(messages))
    offsets = map_conversation(serialized, messages)[key]
    return int(offsets[start, 0]), int(offsets[start + len(span) - 1, 1])


def _find_substring[Key](substring: str, texts: dict[Key, str]) -> tuple[Key, int]:
    """Return the key and index of the only occurrence of `substring` in `texts`, or else raise InputError."""
    first_and_last = {(key, find(substring)) for key, text in texts.items() for find in (text.find, text.rfind)}
    matches = [(key, index) for key, index in first_and_last if index >= 0 and substring]
    if not matches:
        preview = next(reversed(texts.values()))[:60]
        raise InputError(
            f"the span {substring[:60]!r} does not occur in {preview!r}; "
            "give an exact substring, or a character range as [start, end]"
        )
    if len(matches) > 1:
        raise InputError(
            f"the span {substring[:60]!r} occurs more than once in its text; "
            "give a longer substring, or a character range as [start, end]"
        )
    return matches[0]


def _find_overlapping_tokens(
    spans: list[tuple[int, int, int]], tokens: pl.DataFrame, locations: RowLocations
) -> pl.Series:
    """Return the token ranges of each row. A span is (row index, start character, end character)."""
    schema = {"row": tokens.schema["row"], "span_start": pl.Int32, "span_end": pl.Int32}
    positions = pl.col("position").filter(pl.col("start") < pl.col("span_end"), pl.col("end") > pl.col("span_start"))
    ranges = (
        pl.DataFrame(spans, schema, orient="row")
        .join(tokens, on="row", how="left")
        .group_by(*schema)
        .agg(first=positions.min(), stop=positions.max() + 1)
        .sort(*schema)
    )
    if len(rows := ranges.filter(pl.col("first").is_null())["row"]):
        raise InputError(
            f"{locations.format(rows[0])}: the span covers no token, since the tokenizer or the chat template "
            "drops or rewrites that part of the text"
        )
    by_row = ranges.group_by("row", maintain_order=True).agg(ranges=pl.struct("first", "stop"))
    return by_row["ranges"].cast(SPAN_RANGES)
