"""Finds the first token at which the two answers of a pair (numbers or option letters) differ."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ...config.pairs import Occurrence
from . import choices, numerals
from .numerals import Span

Sample = dict[str, Any]
"""A row of `store.samples()`."""
Tokenize = Callable[[str], list[int]]

_COMMON_CONSTANTS = (0, 0.5, 1, 2)
"""Numbers so common in formulas that an earlier occurrence (as in `v0 = 0`) is unrelated to an equal answer."""


class UnusablePairError(Exception):
    """The pair must be excluded. Exclusions are counted by message, so a message must not contain per-pair values."""


@dataclass(frozen=True)
class Side:
    """One sample of a pair, split where its answer diverges from the other sample's."""

    sequence_id: str
    tokens: Sequence[int]
    """The sequence up to and including the position that emits the divergent token."""
    remaining_tokens: tuple[int, ...]
    """The tokens from the divergent token to the first token after the answer, inclusive."""
    counterpart_token: int
    """The token that would continue the other side's answer at this position."""
    number_prefix: str
    """The leading characters of the answer that `tokens` already contains: "2" for 225 against 250."""
    number: float
    """The answer's value. For multiple choice, the option number."""
    repeated: bool
    """Whether this is an earlier occurrence of the number, which the final answer then repeats."""
    is_choice: bool = False

    @property
    def position(self) -> int:
        return len(self.tokens) - 1

    @property
    def emitted_token(self) -> int:
        return self.remaining_tokens[0]


@dataclass(frozen=True)
class _AnswerSpan:
    """A number or an option letter in a sample. Indices and offsets are relative to the completion."""

    sample: Sample
    span: Span
    repeated: bool
    is_choice: bool = False

    @property
    def text(self) -> str:
        return self.sample["text"][slice(*self.span)]

    @property
    def leading_text(self) -> str:
        """The characters of the answer's first token that precede the answer: a space, in many tokenizers."""
        return self.sample["text"][self.get_token_offset(self.find_token(self.span[0])) : self.span[0]]

    def find_token(self, offset: int) -> int:
        return bisect_right(self.sample["token_ends"], offset)

    def get_token_offset(self, token_index: int) -> int:
        return self.sample["token_ends"][token_index - 1] if token_index else 0

    def get_tokens(self, start: int) -> list[int]:
        """Return the tokens from index `start` through the first one after the answer, so 22 and 225 differ."""
        return self.sample["token_ids"][self.sample["prompt_length"] :][start : self.find_token(self.span[1]) + 1]

    def retokenize(self, leading_text: str, tokenize: Tokenize) -> list[int]:
        """Return the tokens that the answer would have after `leading_text`."""
        if leading_text == self.leading_text:
            return self.get_tokens(self.find_token(self.span[0]))
        return tokenize(leading_text + self.text) + self.get_tokens(self.find_token(self.span[1] - 1) + 1)


def find_sides(correct: Sample, incorrect: Sample, occurrence: Occurrence, tokenize: Tokenize) -> tuple[Side, Side]:
    """Return the correct and the incorrect side at `occurrence` of their numbers. Raises `UnusablePairError`."""
    correct_answer, incorrect_answer = _find_number(correct, occurrence), _find_number(incorrect, occurrence)
    correct_side = _build_side(correct_answer, incorrect_answer, tokenize)
    incorrect_side = _build_side(incorrect_answer, correct_answer, tokenize)
    if correct_side.number_prefix != incorrect_side.number_prefix:
        raise UnusablePairError("the two samples tokenize their numbers differently")
    end = incorrect["token_ends"][len(incorrect_side.tokens) - incorrect["prompt_length"]]
    emitted_text = incorrect["text"][incorrect_answer.span[0] : end]
    # If `emitted_text` equals `number_prefix`, the divergent token is a stop token, so the number is complete.
    if emitted_text != incorrect_side.number_prefix and numerals.is_prefix_of_value(emitted_text, get_gold(correct)):
        raise UnusablePairError("at the first differing token, the wrong number is still a prefix of the gold number")
    return correct_side, incorrect_side


def find_choice_sides(correct: Sample, incorrect: Sample, tokenize: Tokenize) -> tuple[Side, Side]:
    """Return the correct and the incorrect side at their option letters. Raises `UnusablePairError`."""
    answers = _find_option(correct), _find_option(incorrect)
    if answers[0].text.upper() == answers[1].text.upper():
        raise UnusablePairError("both sides select the same option")
    return _build_side(answers[0], answers[1], tokenize), _build_side(answers[1], answers[0], tokenize)


def get_gold(correct: Sample) -> float:
    """Return the gold number, or the answer of the `correct` sample if the gold answer is not a plain number."""
    return correct["answer"] if correct["gold"] is None else correct["gold"]


def _find_option(sample: Sample) -> _AnswerSpan:
    if (span := choices.find_letter(sample)) is None:
        raise UnusablePairError("an answer is not a single option letter")
    return _AnswerSpan(sample, span, repeated=False, is_choice=True)


def _find_number(sample: Sample, occurrence: Occurrence) -> _AnswerSpan:
    text, answer = sample["text"], sample["answer"]
    if sample["answer_start"] is not None:
        if answer is None:
            raise UnusablePairError("an answer is not a number")
        final_span = sample["answer_start"], sample["answer_end"]
    elif spans := [span for span, value in numerals.find_quantities(text) if value == answer]:
        final_span = spans[-1]  # A labeler function returns a number without a span.
    else:
        raise UnusablePairError("the labeler's number does not occur in the text")
    span, is_plain = final_span, numerals.parse_plain_number(text[slice(*final_span)]) == answer
    if occurrence == "first" and is_plain:
        span = numerals.find_first_appearance(text, final_span)
        prompt_values = {value for _, value in numerals.find_quantities(sample["prompt"])}
        if numerals.parse_plain_number(text[slice(*span)]) in prompt_values:
            raise UnusablePairError("the prompt already contains the number")
        if span != final_span and answer in _COMMON_CONSTANTS:
            raise UnusablePairError("the number is a common constant")
    if not is_plain or numerals.parse_plain_number(text[slice(*span)]) is None:
        raise UnusablePairError("a number is not in plain digits")
    return _AnswerSpan(sample, span, span != final_span)


def _build_side(answer: _AnswerSpan, counterpart: _AnswerSpan, tokenize: Tokenize) -> Side:
    start, sample = answer.find_token(answer.span[0]), answer.sample
    aligned = zip(answer.get_tokens(start), counterpart.retokenize(answer.leading_text, tokenize), strict=False)
    mismatches = [(index, other) for index, (token, other) in enumerate(aligned, start) if token != other]
    if not mismatches:
        raise UnusablePairError("a text ends before the numbers differ")
    token_index, counterpart_token = mismatches[0]
    return Side(
        sequence_id=sample["sequence_id"],
        tokens=tuple(sample["token_ids"][: sample["prompt_length"] + token_index]),
        remaining_tokens=tuple(answer.get_tokens(token_index)),
        counterpart_token=counterpart_token,
        number_prefix=sample["text"][answer.span[0] : answer.get_token_offset(token_index)],
        number=choices.get_option_number(answer.text) if answer.is_choice else numerals.parse_numeral(answer.text),
        repeated=answer.repeated,
        is_choice=answer.is_choice,
    )
