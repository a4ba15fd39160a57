"""End a sample at a stop string."""

from collections.abc import Sequence
from functools import cache

from .tokenizer import Completion, Tokenizer


class StopStrings:
    """Detects stop strings in a growing completion, decoding only its last tokens."""

    def __init__(self, tokenizer: Tokenizer, strings: Sequence[str]) -> None:
        self._tokenizer, self._strings = tokenizer, strings
        self._suffixes = tuple(string[index:] for string in strings for index in range(1, len(string)))
        self._is_ascii = all(string.isascii() for string in strings)
        # A stop string of n bytes spans at most n tokens. One more is decoded, as decoders may drop a leading space.
        self._tail_length = max((len(string.encode()) for string in strings), default=0) + 1
        self._can_complete = cache(self._can_complete_stop_string)

    def should_stop(self, token_ids: Sequence[int]) -> bool:
        """Return whether the last of a completion's `token_ids` completes a stop string."""
        if not self._can_complete(token_ids[-1]):
            return False
        return self._find_stop_string(self._tokenizer.decode(token_ids[-self._tail_length :], special=True)) is not None

    def decode(self, token_ids: Sequence[int], truncated: bool) -> Completion:
        """Decode a sample without its stop string or stop token."""
        at_stop_string = bool(self._strings) and not truncated and self.should_stop(token_ids)
        completion = self._tokenizer.decode_completion(token_ids, has_stop_token=not truncated and not at_stop_string)
        if at_stop_string:
            return completion.align_to(completion.text[: self._find_stop_string(completion.text)])
        return completion

    def _can_complete_stop_string(self, token_id: int) -> bool:
        [piece] = self._tokenizer.decode_pieces([token_id])
        is_partial_character = "\ufffd" in piece and not self._is_ascii
        return is_partial_character or piece.startswith(self._suffixes) or self._find_stop_string(piece) is not None

    def _find_stop_string(self, text: str) -> int | None:
        return min((index for string in self._strings if (index := text.find(string)) >= 0), default=None)
