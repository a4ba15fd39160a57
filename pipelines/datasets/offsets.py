"""Character offsets of tokens.

An offset array is int [tokens, 2]: each token's start and end. An empty range means that a token has no offsets.
"""

import json
from collections.abc import Sequence

import numpy as np

from .chat_template import Rendering
from .messages import Message, get_texts

type CharacterMaps = dict[tuple[int, str], np.ndarray]
"""Maps (message index, message key) to the offset array [characters, 2] of its characters in the stored text."""

_JSON_LENGTHS = np.array([len(json.dumps(chr(code), ensure_ascii=False)) - 2 for code in range(128)])


def repair_offsets(
    offsets: np.ndarray, token_counts: Sequence[int], texts: Sequence[str], is_trimmed: bool
) -> np.ndarray:
    """Extend a tokenizer's concatenated `offsets` for `texts` to the characters that it assigns to no token.

    A combining mark that Unicode normalization merged into a letter is assigned to that letter's tokens.
    `is_trimmed` means that the tokenizer excludes each token's whitespace from its offsets, so it is added back.
    """
    characters = _split_characters("\n".join(texts) + "\n")
    text_lengths = np.array([len(text) + 1 for text in texts])
    text_starts = np.repeat(text_lengths.cumsum() - text_lengths, token_counts)
    starts, ends = offsets.T + text_starts
    depth_deltas = np.bincount(starts, minlength=len(characters)) - np.bincount(ends, minlength=len(characters))
    if not (is_boundary := (depth_deltas.cumsum() > 0) | np.strings.isspace(characters)).all():
        boundaries = np.flatnonzero(is_boundary)
        ends = np.where(starts < ends, boundaries[boundaries.searchsorted(ends)], ends)
    if is_trimmed:
        starts = np.minimum(starts, np.maximum.accumulate(np.append(0, ends))[:-1])
    return np.stack([np.maximum(starts - text_starts, 0), ends - text_starts], axis=1)


def map_characters(prefix_length: int, text: str) -> np.ndarray:
    """Return the offsets in `text` of each character of prefix + `text`. Those of the prefix are empty."""
    starts = np.arange(-prefix_length, len(text))
    return np.stack([starts, starts + 1], axis=1).clip(0)


def map_conversation(serialized: str, messages: list[Message]) -> CharacterMaps:
    """Locate the characters of `messages` in their JSON, `serialized`. A newline between parts has an empty range."""
    maps, message_start = {}, 1
    for index, message in enumerate(messages):
        position = message_start
        for key, texts in get_message_texts(message).items():
            part_maps = []
            for text in texts:
                prefix = f'"{key if isinstance(message[key], str) else "text"}": "'
                escaped = json.dumps(text, ensure_ascii=False)[1:]
                start = serialized.index(prefix + escaped, position) + len(prefix)
                lengths, position = _measure_json_lengths(text), start + len(escaped)
                ends = start + lengths.cumsum()
                part_maps += [np.full((1, 2), start), np.stack([ends - lengths, ends], axis=1)]
            maps[index, key] = np.concatenate(part_maps[1:])
        message_start += len(json.dumps(message, ensure_ascii=False)) + len(", ")
    return maps


def get_message_texts(message: Message) -> dict[str, list[str]]:
    """Return the texts of a normalized message by key, in the order of its JSON."""
    reasoning = {"reasoning_content": [message["reasoning_content"]]} if "reasoning_content" in message else {}
    return {"content": get_texts(message), **reasoning}


def map_chat_offsets(offsets: np.ndarray, rendering: Rendering, maps: CharacterMaps) -> np.ndarray:
    """Convert `offsets` in the rendered conversation to offsets in the stored text that `maps` refers to."""
    character_offsets = np.zeros((len(rendering.text), 2), int)
    for span in rendering.spans:
        if (field := span.field) and (message_map := maps.get((field.message_index, field.key))) is not None:
            rendered_indices, field_indices = _align_characters(rendering.text[span.start : span.end], field.text)
            character_offsets[span.start + rendered_indices] = message_map[field.message_offset + field_indices]
    mapped_indices = np.flatnonzero(character_offsets[:, 0] < character_offsets[:, 1])
    firsts, stops = mapped_indices.searchsorted(offsets.T)
    is_mapped, result = firsts < stops, np.zeros_like(offsets)
    result[is_mapped, 0] = character_offsets[mapped_indices[firsts[is_mapped]], 0]
    result[is_mapped, 1] = character_offsets[mapped_indices[stops[is_mapped] - 1], 1]
    return result


def _align_characters(rendered: str, source: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of corresponding characters, or none if the texts differ beyond escaping and whitespace."""
    if (start := source.find(rendered)) >= 0:
        return np.arange(len(rendered)), start + np.arange(len(rendered))
    if rendered == json.dumps(source, ensure_ascii=False)[1:-1]:
        return np.arange(len(rendered)), np.repeat(np.arange(len(source)), _measure_json_lengths(source))
    if "".join(rendered.split()) != "".join(source.split()):
        rendered = source = ""
    is_rendered_space, is_source_space = (np.strings.isspace(_split_characters(text)) for text in (rendered, source))
    return np.flatnonzero(~is_rendered_space), np.flatnonzero(~is_source_space)


def _split_characters(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<U1")


def _measure_json_lengths(text: str) -> np.ndarray:
    return _JSON_LENGTHS[np.minimum(_split_characters(text).view("<u4"), 127)]
