"""Builds transcripts whose tokens are colored by a score."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import polars as pl

from ...store import Dataset, Store
from .text_blocks import ScoredText, Transcript

MAX_TOKENS = 1000
_REPLACEMENT_CHARACTER = "\ufffd"


def read_token_texts(store: Store, datasets: Iterable[Dataset], sequence_ids: Sequence[str]) -> dict[str, list[str]]:
    """Return the text of each token of the `sequence_ids` in `datasets`, by sequence id."""
    token_texts = {}
    for dataset in datasets:
        sequences = store.sequences(dataset.model, dataset.name).filter(pl.col("sequence_id").is_in(sequence_ids))
        vocabulary = store.read_vocabulary(dataset.model)["token"]
        for row in sequences.collect().iter_rows(named=True):
            pieces = vocabulary.gather(row["token_ids"], null_on_oob=True).fill_null(_REPLACEMENT_CHARACTER)
            token_texts[row["sequence_id"]] = _restore_split_characters(pieces.to_list(), row, bool(dataset.sampling))
    return token_texts


def _restore_split_characters(pieces: list[str], sequence: Mapping[str, Any], is_sample: bool) -> list[str]:
    """Return `pieces`, with each character that spans several tokens assigned to the first of those tokens.

    Such tokens decode to U+FFFD, so the character is read from the text at their offsets, if `sequence` has any.
    """
    sources = [(0, "prompt" if is_sample else "text", "token_offsets")]
    if is_sample:
        sources.append((sequence["prompt_length"], "text", "completion_offsets"))
    for first_position, text_column, offset_column in sources:
        previous_end = None
        for position, offset in enumerate(sequence.get(offset_column) or (), first_position):
            if offset is None:
                continue
            piece, end = pieces[position], offset["end"]
            starts_character = piece.endswith(_REPLACEMENT_CHARACTER) and end != previous_end
            character = sequence[text_column][end - 1 : end] if starts_character else ""
            pieces[position], previous_end = piece.strip(_REPLACEMENT_CHARACTER) + character, end
    return pieces


def build_transcript(title: str, note: str, token_texts: Sequence[str], scores: Mapping[int, float]) -> Transcript:
    """Return at most `MAX_TOKENS` tokens around the score of largest magnitude. `scores` are by position."""
    peak_position = max(scores, key=lambda position: abs(scores[position]), default=0)
    start = max(0, min(peak_position - MAX_TOKENS // 2, len(token_texts) - MAX_TOKENS))
    stop, spans = min(start + MAX_TOKENS, len(token_texts)), []
    for position in range(start, stop):
        text, score = token_texts[position], scores.get(position)
        if text or not spans:
            spans.append(ScoredText(text, score))
        elif score is not None and abs(score) >= abs(spans[-1].score or 0):
            # A token without text continues the previous character, which keeps the score of larger magnitude.
            spans[-1] = ScoredText(spans[-1].text, score)
    return Transcript(title, note, spans, start, len(token_texts) - stop)
