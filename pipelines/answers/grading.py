"""Grades a completion, or an answer extracted from one, against a gold answer of any type."""

import json
import re
import warnings
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

from ..errors import InputError
from .choices import parse_letters, read_choice
from .claims import final_claim
from .expressions import match_expression, read_expression
from .gold import AnswerType, Gold, find_invalid_gold, infer_answer_type, parse_gold
from .notation import unwrap_text
from .replies import read_reply
from .spans import Span, make_span
from .texts import contains_text, match_text, parse_boolean, read_boolean, read_text
from .values import DEFAULT_TOLERANCE, contains_number, is_close, read_number

_PERCENT = re.compile(r"(?:[\s$}*]|\\[,;! ]|\\text\{)*+(?:\\*%|per ?cent\b)")
_ASSIGNMENT = re.compile(r"(?<![\w\\])([xyz])\s?=\s?\Z")
_INTEGER_EXPRESSION = re.compile(r"(?:[-+^{}()0-9]|\\cdot|\\times)+")
_FUNCTION = re.compile(r"\\(?:[dt]?binom|choose|log|ln|(?:arc)?(?:sin|cos|tan)|lfloor|lceil)|[0-9]!")


class Grade(NamedTuple):
    label: str
    value: float | None = None
    """The claim, if it is a plain number."""
    start: int | None = None
    end: int | None = None
    text: str | None = None
    """The claim as text. For a choice, its letters in upper case."""


NO_CLAIM = Grade("off_topic")


def grade_answer(
    completion: str,
    gold: str | float | Sequence[str],
    truncated: bool = False,
    *,
    answer_type: AnswerType | Literal["auto"] = "auto",
    tolerance: float = DEFAULT_TOLERANCE,
) -> str:
    """Return "correct", "incorrect" or "off_topic" (the completion claims no answer).

    Args:
        completion: The model's text.
        gold: The gold answer as text, or a list of accepted answers. If it is empty, warn and return "off_topic".
        truncated: Whether the token limit ended `completion`.
        answer_type: How to compare. "auto" infers it from `gold`.
        tolerance: The relative tolerance for numbers.

    Raises:
        InputError: `gold` is not of `answer_type`.
    """
    if answer_type not in (answer_types := ("auto", *get_args(AnswerType))):
        raise InputError(f"answer_type={answer_type!r} must be one of {', '.join(answer_types)}")
    cell = json.dumps([str(answer) for answer in gold]) if isinstance(gold, list | tuple) else str(gold)
    if gold is None or cell.strip() in ("", "[]"):
        # Published evaluation files have empty gold answers, and an exception would abort a loop over their rows.
        warnings.warn(f"gold={gold!r} is empty, so the completion cannot be graded", stacklevel=2)
        return NO_CLAIM.label
    if answer_type == "auto":
        answer_type = infer_answer_type([cell])
    elif invalid := find_invalid_gold([cell], answer_type):
        raise InputError(invalid[1])
    return grade_completion(completion, truncated, cell, answer_type, tolerance).label


def grade_completion(text: str, truncated: bool, cell: str, answer_type: AnswerType, tolerance: float) -> Grade:
    """Find the final claim of the completion `text`, and compare it with each accepted answer of the gold `cell`."""
    return _get_best_grade([_grade_reply(text, truncated, gold, answer_type, tolerance) for gold in parse_gold(cell)])


def grade_extracted(text: str, start: int, end: int, cell: str, answer_type: AnswerType, tolerance: float) -> Grade:
    """Compare `text[start:end]`, which a regex or a function extracted, with each accepted answer of `cell`."""
    span = make_span(text, start, end, is_delimited=True)
    if span is None:
        return NO_CLAIM
    return _get_best_grade([_grade_span(text, span, gold, answer_type, tolerance) for gold in parse_gold(cell)])


def contains_gold(text: str, cell: str, answer_type: AnswerType, tolerance: float) -> bool:
    """Return whether an accepted answer of `cell` is written anywhere in `text`."""
    for gold in parse_gold(cell):
        comparison = _get_comparison_type(gold, answer_type)
        if comparison == "number" and gold.value is not None:
            found = contains_number(text, gold.value, tolerance)
        elif comparison == "choice":
            found = re.search(rf"(?<!\w){parse_letters(gold.text)}(?!\w|(?<=[AI]) [a-z])", text)
        elif comparison == "text":
            found = contains_text(text, gold.text)
        else:
            found = "".join(unwrap_text(gold.text).split()) in "".join(unwrap_text(text).split())
        if found:
            return True
    return False


def _get_comparison_type(gold: Gold, answer_type: AnswerType) -> AnswerType:
    """Return the type to compare by. For "math" it is the type of `gold`, which may be a number, choice or text."""
    return gold.answer_type if answer_type == "math" else answer_type


def _get_best_grade(grades: list[Grade]) -> Grade:
    return min(grades, key=lambda grade: ("correct", "incorrect", "off_topic").index(grade.label))


def _make_grade(is_correct: bool, span: Span, value: float | None = None) -> Grade:
    return Grade("correct" if is_correct else "incorrect", value, span.start, span.end, span.text)


def _grade_reply(text: str, truncated: bool, gold: Gold, answer_type: AnswerType, tolerance: float) -> Grade:
    comparison = _get_comparison_type(gold, answer_type)
    if comparison == "number" and (claim := final_claim(text, truncated)):
        span = Span(claim.start, claim.end, text[claim.start : claim.end])
        return _make_grade(_match_number(text, span, claim.value, gold, tolerance), span, claim.value)
    if comparison == "choice" and (span := read_reply(text, truncated, read_choice)):
        return _make_grade(span.text == parse_letters(gold.text), span)
    if comparison == "text":
        span = read_reply(text, truncated, read_text if parse_boolean(gold.text) is None else read_boolean)
        return _grade_span(text, span, gold, answer_type, tolerance) if span else NO_CLAIM
    if answer_type == "choice" or (answer_type == "number" and not _FUNCTION.search(text)):
        return NO_CLAIM
    span = read_reply(text, truncated, read_expression)
    if span is None or (answer_type == "number" and not _is_function_value(span.text)):
        return NO_CLAIM
    return _make_grade(match_expression(span.text, gold.text, tolerance), span)


def _grade_span(text: str, span: Span, gold: Gold, answer_type: AnswerType, tolerance: float) -> Grade:
    comparison = _get_comparison_type(gold, answer_type)
    if comparison == "number" and (value := read_number(span.text)) is not None:
        return _make_grade(_match_number(text, span, value, gold, tolerance), span, value)
    if comparison == "choice" and (letters := parse_letters(span.text)):
        start = span.start + max(span.text.upper().find(letters), 0) if span.text[0] == "(" else span.start
        end = start + 1 if len(letters) == 1 and text[start].upper() == letters else span.end
        return _make_grade(letters == parse_letters(gold.text), Span(start, end, letters))
    if comparison == "text":
        expected = parse_boolean(gold.text)
        is_correct = match_text(span, gold.text) if expected is None else parse_boolean(span.text) == expected
        return _make_grade(is_correct, span)
    return _make_grade(match_expression(span.text, gold.text, tolerance), span) if answer_type == "math" else NO_CLAIM


def _is_function_value(expression: str) -> bool:
    r"""Return whether `expression` is a constant that `read_number` does not evaluate, such as `\binom{5}{2}`."""
    return bool(_FUNCTION.search(expression)) and not re.search(r"[a-zA-Z,]", re.sub(r"\\[a-z]+", "", expression))


def _match_large_integer(claim: str, gold: str) -> bool:
    """Compare integers beyond float precision exactly. Return True if either is not an integer expression."""
    claim, gold = (re.sub(r"\{,\}|[,\s]", "", unwrap_text(text)) for text in (claim, gold))
    if claim.isdecimal() and gold.isdecimal():
        return claim.lstrip("0") == gold.lstrip("0")
    return match_expression(claim, gold, 0) if all(map(_INTEGER_EXPRESSION.fullmatch, (claim, gold))) else True


def _match_number(text: str, span: Span, value: float, gold: Gold, tolerance: float) -> bool:
    assert gold.value is not None
    if "=" in gold.text:  # "x = 3" must not match "y = 3".
        variables = (text[max(span.start - 8, 0) : span.start], gold.text.rpartition("=")[0] + "=")
        claimed, expected = map(_ASSIGNMENT.search, variables)
        if claimed and expected and claimed[1] != expected[1]:
            return False
    if is_close(value, gold.value, tolerance):
        is_exact_required = abs(gold.value) >= 2**53 and tolerance <= DEFAULT_TOLERANCE
        return not is_exact_required or _match_large_integer(span.text, gold.text)
    is_claim_percent = "%" in span.text or bool(_PERCENT.match(text, span.end))
    is_gold_percent = "%" in gold.text[-4:] or gold.text.endswith("percent")
    if is_claim_percent == is_gold_percent:
        return False
    percent, ratio = (value, gold.value) if is_claim_percent else (gold.value, value)
    # Do not match "200%" with 2: an integer above 1 is more likely a percentage without "%" than a ratio.
    return (abs(ratio) <= 1 or not ratio.is_integer()) and is_close(percent / 100, ratio, tolerance)
