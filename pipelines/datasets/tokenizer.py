"""Conversion between text and token ids."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from .chat_fields import count_common_prefix
from .chat_template import ChatTemplate, Kwargs, Rendering
from .messages import Message
from .offsets import repair_offsets


class Encoding(NamedTuple):
    token_ids: list[int]
    offsets: np.ndarray
    """int [tokens, 2]: each token's character range, which is empty for a token that is not from the text."""
    token_roles: list[str | None] | None = None
    """The role of each token of a chat, and None for template tokens. None for plain text."""
    rendering: Rendering | None = None


class Completion(NamedTuple):
    text: str
    token_ends: list[int]
    """For each token, the number of characters of `text` that are decoded up to and including it."""
    offsets: list[tuple[int, int]]
    """Each token's character range in `text`. If a character spans several tokens, each range includes it."""

    def align_to(self, text: str, shift: int = 0) -> Completion:
        """Return a completion of `text`, with `shift` added to every character index and the result clipped to it."""

        def shift_index(index: int) -> int:
            return min(max(index + shift, 0), len(text))

        offsets = [(shift_index(start), shift_index(end)) for start, end in self.offsets]
        return Completion(text, list(map(shift_index, self.token_ends)), offsets)

    def to_columns(self) -> dict[str, Any]:
        """Return the values of a sample's columns in the store."""
        offsets = [{"start": start, "end": end} if start < end else None for start, end in self.offsets]
        return {"text": self.text, "token_ends": self.token_ends, "completion_offsets": offsets}


class Tokenizer:
    """Wraps a fast transformers tokenizer. Its chat template receives `date` as the current date."""

    def __init__(self, tokenizer: Any, date: str) -> None:
        self._tokenizer, self._backend = tokenizer, tokenizer.backend_tokenizer
        self.has_chat_template = bool(tokenizer.chat_template)
        self.bos_token_id = tokenizer.bos_token_id
        self.stop_tokens = {tokenizer.eos_token_id} - {None}
        self.special_tokens = {i for i, token in self._backend.get_added_tokens_decoder().items() if token.special}
        self.chat_template = ChatTemplate(tokenizer, date, self.special_tokens)

    @cached_property
    def _template_writes_start_token(self) -> bool:
        return self.has_chat_template and self.chat_template.writes_start_token()

    @cached_property
    def _trims_offsets(self) -> bool:
        """Whether the offsets of byte-level tokens exclude their whitespace, as those of GPT-NeoX do."""
        encoding = self._backend.encode("a b", add_special_tokens=False)
        return "Ġ" in "".join(encoding.tokens) and not any(start <= 1 < end for start, end in encoding.offsets)

    def _collect_offsets(self, encodings: Sequence[Any], texts: Sequence[str]) -> np.ndarray:
        # Stream the offsets: holding a whole batch's tuples would trigger the garbage collector repeatedly.
        values = itertools.chain.from_iterable(itertools.chain.from_iterable(item.offsets for item in encodings))
        offsets = np.fromiter(values, np.int64).reshape(-1, 2)
        return repair_offsets(offsets, list(map(len, encodings)), texts, self._trims_offsets)

    def encode_texts(self, texts: Sequence[str], prefix: str = "", suffix: str = "") -> list[Encoding]:
        """Encode each text between `prefix` and `suffix`, with offsets into the text itself.

        Each encoding starts with one BOS token if the tokenizer or the chat template adds one, and has no EOS token.
        """
        bos_id, eos_id = self.bos_token_id, self._tokenizer.eos_token_id
        inputs = [prefix + text + suffix for text in texts]
        batch = self._tokenizer(inputs, return_attention_mask=False, return_token_type_ids=False, verbose=False)
        text_lengths = np.repeat(list(map(len, texts)), list(map(len, batch.encodings)))
        all_offsets = (self._collect_offsets(batch.encodings, inputs) - len(prefix)).clip(0, text_lengths[:, None])
        encodings, start = [], 0
        for token_ids, encoding in zip(batch["input_ids"], batch.encodings, strict=True):
            offsets, start = all_offsets[start : start + len(token_ids)], start + len(token_ids)
            if len(token_ids) > 1 and token_ids[-1] == eos_id and encoding.special_tokens_mask[-1]:
                token_ids, offsets = token_ids[:-1], offsets[:-1]
            if token_ids[:2] == [bos_id, bos_id] and encoding.special_tokens_mask[0]:
                token_ids, offsets = token_ids[1:], offsets[1:]
            elif token_ids and token_ids[0] != bos_id and self._template_writes_start_token:
                token_ids, offsets = [bos_id, *token_ids], np.concatenate([[(0, 0)], offsets])
            encodings.append(Encoding(token_ids, offsets))
        return encodings

    def encode_chat(
        self, messages: list[Message], kwargs: Kwargs | None = None, prefill: str | None = None
    ) -> Encoding:
        """Encode a conversation as `ChatTemplate.render` renders it, with offsets into the rendered text."""
        rendering = self.chat_template.render(messages, kwargs or {}, prefill)
        # `add_special_tokens=False`, because the rendered text already contains any BOS token.
        encoding = self._tokenizer(rendering.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts, ends = np.array(encoding["offset_mapping"]).T
        roles = np.full(len(starts), None)
        for role, start, end, _ in rendering.spans:
            roles[(np.maximum(ends, starts + 1) > start) & (starts < end) & (start < end)] = role
        offsets = self._collect_offsets(encoding.encodings, [rendering.text])
        return Encoding(encoding["input_ids"], offsets, roles.tolist(), rendering)

    def starts_with_special_token(self, text: str) -> bool:
        return not self.special_tokens.isdisjoint(self._backend.encode(text[:100], add_special_tokens=False).ids[:1])

    def encode_continuation(self, text: str) -> tuple[list[int], Completion]:
        """Return the token ids and offsets of `text` as a continuation of other text, adding no BOS or EOS token."""
        # Encode after a newline, because some tokenizers insert a space at the start of their input.
        prefix, prefix_ids = "\n", self._backend.encode("\n", add_special_tokens=False).ids
        encoding = self._backend.encode(prefix + text, add_special_tokens=False)
        if encoding.ids[: len(prefix_ids)] != prefix_ids:
            prefix, prefix_ids, encoding = "", [], self._backend.encode(text, add_special_tokens=False)
        ends = [end for _, end in encoding.offsets[len(prefix_ids) :]]
        offsets = self._collect_offsets([encoding], [prefix + text])[len(prefix_ids) :].tolist()
        return encoding.ids[len(prefix_ids) :], Completion(prefix + text, ends, offsets).align_to(text, -len(prefix))

    def decode(self, token_ids: Sequence[int], special: bool = False) -> str:
        return self._backend.decode(list(token_ids), skip_special_tokens=not special)

    def decode_completion(self, token_ids: Sequence[int], has_stop_token: bool, special: bool = True) -> Completion:
        """Decode generated tokens. If `has_stop_token`, the last token is excluded from the text."""
        from tokenizers.decoders import DecodeStream

        text_ids = token_ids[:-1] if has_stop_token else token_ids
        text, stream = self.decode(text_ids, special), DecodeStream(skip_special_tokens=not special)
        try:
            ends = list(itertools.accumulate(len(stream.step(self._backend, token) or "") for token in text_ids))
        except Exception:  # The stream raises a bare Exception if an invalid byte changes earlier text.
            ends = [len(self.decode(text_ids[: i + 1], special)) for i in range(len(text_ids))]
        ends = [min(end, len(text)) for end in ends]
        offsets = list(self._iterate_decoded_offsets(text_ids, text, ends, special))
        return Completion(text, ends + [len(text)] * has_stop_token, offsets + [(0, 0)] * has_stop_token)

    def _iterate_decoded_offsets(
        self, token_ids: Sequence[int], text: str, ends: list[int], special: bool
    ) -> Iterator[tuple[int, int]]:
        """Yield each token's character range. A token that ends inside a character is decoded again to find it."""
        start = flushed_length = flushed_count = 0
        for index, end in enumerate(ends):
            if end != flushed_length:
                yield min(start, end - 1), end
                start, flushed_length, flushed_count = end, end, index + 1
            elif not (pending := self.decode(token_ids[flushed_count : index + 1], special)).endswith("\ufffd"):
                yield 0, 0  # A token without text, such as a skipped special token.
            else:
                matched_length = count_common_prefix(pending, text[end : end + len(pending)])
                token_end = min(end + matched_length + (matched_length < len(pending)), len(text))
                yield max(min(start, token_end - 1), 0), token_end
                start = end + matched_length

    def decode_pieces(self, token_ids: Iterable[int]) -> list[str]:
        """Return each token's text, decoded after a dummy token because some decoders drop a leading space."""
        prefix_ids = self._backend.encode("a", add_special_tokens=False).ids[-1:]
        prefix_length = len(self._backend.decode(prefix_ids, skip_special_tokens=False))
        pieces = self._backend.decode_batch([[*prefix_ids, i] for i in token_ids], skip_special_tokens=False)
        return [piece[prefix_length:] for piece in pieces]

    def build_vocabulary(self) -> pl.DataFrame:
        size = max(self._backend.get_vocab().values()) + 1
        table = pl.DataFrame({"token": self.decode_pieces(range(size))}).with_row_index("token_id")
        return table.cast({"token_id": pl.Int32}).with_columns(is_special=pl.col("token_id").is_in(self.special_tokens))
