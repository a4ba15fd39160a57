"""The fields of a conversation, and their character ranges in a chat template's output.

A template is an arbitrary program, so a field is located by rendering the conversation again with markers around it.
"""

import copy
import os
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...store import reasoning
from .messages import Message, get_texts

Render = Callable[[list[Message]], str]
Range = tuple[int, int]

# Alphanumeric, so that JSON encoding and escaping in a template leave a marker intact.
_MARKER_PREFIX = "zzLayertapMarker"
_MARKER = re.compile(rf"{_MARKER_PREFIX}(\d+)([SE])")


class Field(NamedTuple):
    """A text or a tool call in a message."""

    message_index: int
    key: str  # `content`, `reasoning_content` or `tool_calls`.
    item_index: int  # The index of the content part or of the tool call.
    role: str  # The role of its tokens: the message's role, or `reasoning`.
    start: int = 0  # The offset of `text` in its content part.
    text: str = ""
    message_offset: int = 0  # The offset of `text` in the message's content parts, joined by newlines.


def split_reasoning(text: str, in_reasoning: bool = False) -> list[tuple[str, int, int]]:
    """Return the role, start and end of the reasoning and the reply in an assistant's text, without the tags.

    `in_reasoning` is true if the prompt has opened a reasoning block.
    """
    patterns = [reasoning.OPENED_IN_TEXT, reasoning.OPENED_IN_PROMPT if in_reasoning else reasoning.CLOSED_ONLY]
    block = next(filter(None, (re.match(pattern, text) for pattern in patterns)), None)
    if block is None:
        return [("assistant", 0, len(text))]
    start = block.end(1) - len(block[1].lstrip())
    segments = [("reasoning", start, start + len(block[1].strip()))]
    if block.end() > block.end(1):
        segments.append(("assistant", len(text) - len(text[block.end() :].lstrip()), len(text)))
    return segments


def list_fields(messages: Sequence[Message]) -> list[Field]:
    """List the non-empty fields. If the last message is the assistant's, its last field is kept even if empty."""
    fields = []
    for index, message in enumerate(messages):
        role = "system" if message["role"] == "developer" else message["role"]
        if text := message.get("reasoning_content"):
            fields.append(Field(index, "reasoning_content", 0, "reasoning", 0, text))
        offset = 0
        for part_index, text in enumerate(get_texts(message)):
            segments = split_reasoning(text) if role == "assistant" else [(role, 0, len(text))]
            fields += [
                Field(index, "content", part_index, name, start, text[start:end], offset + start)
                for name, start, end in segments
            ]
            offset += len(text) + 1
        fields += [Field(index, "tool_calls", i, "assistant") for i in range(len(message.get("tool_calls", ())))]
    final_field = fields[-1] if messages[-1]["role"] == "assistant" else None
    return [field for field in fields if field.text or field.key == "tool_calls" or field is final_field]


def locate_fields(messages: list[Message], fields: list[Field], output: str, render: Render) -> list[Range | None]:
    """Return each field's range in `output`, which is `render(messages)`, or None if the template drops it."""
    texts = [field for field in fields if field.key != "tool_calls"]
    marked, offsets = _remove_markers(render(_insert_markers(messages, texts)))
    # If the markers change the output (for example, by preventing whitespace stripping), locate each field separately.
    ranges = {field: offsets.get(index) for index, field in enumerate(texts)} if marked == output else {}
    return [ranges[field] if field in ranges else _locate_field(messages, field, output, render) for field in fields]


def _locate_field(messages: list[Message], field: Field, output: str, render: Render) -> Range | None:
    """Return the range of `field` in `output`, by matching the text before and after its markers, or None."""
    marked, offsets = _remove_markers(render(_insert_markers(messages, [field])))
    if 0 not in offsets:
        return None
    left, right = offsets[0]
    start = count_common_prefix(marked[:left], output)
    end = len(output) - count_common_prefix(marked[right:][::-1], output[::-1])
    if start < left and field.text.strip():  # The outputs differ before the field, so search for its text instead.
        start = max(start, output.rfind(field.text.strip(), 0, end))
    return start, max(start, end)


def _insert_markers(messages: list[Message], fields: list[Field]) -> list[Message]:
    messages = copy.deepcopy(messages)
    for index, field in reversed(list(enumerate(fields))):
        start_marker, end_marker = f"{_MARKER_PREFIX}{index}S", f"{_MARKER_PREFIX}{index}E"
        container, key = messages[field.message_index], field.key
        if key == "tool_calls":
            function = container[key][field.item_index]["function"]
            function["name"], arguments = start_marker + function["name"], function["arguments"]
            # The key "~" is rendered last, whether or not the template sorts the arguments.
            is_text = isinstance(arguments, str)
            function["arguments"] = arguments + end_marker if is_text else arguments | {"~": end_marker}
            continue
        if not isinstance(container[key], str):
            container, key = container[key][field.item_index], "text"
        before, after = container[key][: field.start], container[key][field.start + len(field.text) :]
        container[key] = before + start_marker + field.text + end_marker + after
    return messages


def _remove_markers(marked: str) -> tuple[str, dict[int, Range]]:
    """Return the text without markers, and a map from each field's index to the range that its markers enclosed."""
    offsets: dict[str, dict[int, int]] = {"S": {}, "E": {}}
    removed_length = 0
    for marker in _MARKER.finditer(marked):
        offsets[marker[2]].setdefault(int(marker[1]), marker.start() - removed_length)
        removed_length += len(marker[0])
    starts, ends = offsets.values()
    return _MARKER.sub("", marked), {index: (starts[index], ends[index]) for index in starts.keys() & ends.keys()}


def count_common_prefix(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071
