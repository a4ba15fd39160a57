r"""Reads the last numeric answer that has a marker: `\boxed{}`, a JSON field, `#### 18` or "the answer is"."""

import math
import re

from . import spans
from .notation import is_symbolic
from .prose import find_closing_statement, find_sentence_end, is_distractor, is_remark
from .statements import MAX_SENTENCE_LENGTH, Statement, is_restatement, read_statement

# A period after a letter and before lower case ends an abbreviation ("sq. ft. when"), not a sentence.
_SENTENCE_END = r"""(?![.](?<=[a-z].) [a-z])(?<!\\)[.!?][*_"')$]{0,3} (?!\})|。"""
# Matches the text before a second box that only states a condition, as in "\boxed{100} when x = \boxed{10}".
_CONDITION = re.compile(
    rf"boxed\{{(?:(?!{_SENTENCE_END}).)*? (?:when|where|at|with|for|if) (?:(?!{_SENTENCE_END})[^\n.,])*\Z"
)
_HASHES = re.compile(r"####[ \t]*+(?![0-9]++[.):]?[ *]++[A-Z][a-z])(?=[-−$\\(*.€£]{0,3}[0-9]|\\)")
_ANSWER_PREFIX = re.compile(r"\nA:[ \t]*+")
# After a label such as "Answer:", only a value with at most three words is read directly. More may be a derivation.
_VALUE_WITH_UNIT = re.compile(r"[^A-Za-z=]{0,60}+(?:[A-Za-z]++[^A-Za-z=]{0,9}+){0,3}+")
_LEADING_VALUE = re.compile(r"(?!(?:1\.|[0-9]{1,2}\)) ++\S)[^A-Za-z0-9]{0,12}+(?:[0-9]|(?<=\\))")


def find_last_marked_statement(text: str, lowered: str, start: int, end: int, truncated: bool) -> Statement | None:
    """Return the last marked answer in `text[start:end]`. `lowered` is `text` in lower case."""
    best, lower_bound = None, start
    for keyword, read in _MARKER_READERS:
        for position in spans.find_backwards(lowered, keyword, lower_bound, end):
            statement = read(text, start, position, end, truncated)
            # A later phrase without a number (NaN), such as "the answer is B", does not override `best`.
            if statement and not (best and read is _read_answer_phrase and math.isnan(statement.value)):
                best, lower_bound = statement, position
                break
    return best


def _read_box(text: str, start: int, position: int, end: int, truncated: bool) -> Statement | None:
    match = spans.BOX.match(text, position, end)
    if match is None or _CONDITION.search(text, max(start, position - 120), position):
        return None
    left = match.end()
    if not match[1]:
        return _read_rest_of_sentence(text, left, end, truncated)
    right = spans.find_closing_brace(text, left, end)
    if right is None:
        return None if end - left <= MAX_SENTENCE_LENGTH else Statement(math.nan, left, left)
    if spans.PLACEHOLDER.fullmatch(text, left, right):
        return None
    statement = read_statement(text, left, right, is_answer=True)
    if statement is None or text[right - 1] == "!" or is_symbolic(text[left:right]):
        return Statement(math.nan, left, right)
    for box in spans.read_boxes(text, start, position, end)[:-1] if "boxed" in text[start:position] else ():
        other = read_statement(text, box.start, box.end, is_answer=True)
        if other and not is_restatement(other.value, statement.value):
            return Statement(math.nan, box.start, right)  # The boxes list several values.
    return statement


def _read_hashes(text: str, start: int, position: int, end: int, truncated: bool) -> Statement | None:
    match = _HASHES.match(text, position, end)
    return match and _read_rest_of_sentence(text, match.end(), end, truncated)


def _read_delimited(text: str, start: int, position: int, end: int, truncated: bool) -> Statement | None:
    match = spans.FIELD.match(text, position, end) or spans.TAG.match(text, position, end)
    if match is None:
        return None
    left, right = match.span(match.lastindex or 0)
    # If the field has no number, return NaN instead of None, so that the caller does not use an earlier number.
    return find_closing_statement(text, left, right, False, is_answer=True) or Statement(math.nan, left, right)


def _read_answer_phrase(text: str, start: int, position: int, end: int, truncated: bool) -> Statement | None:
    match = spans.ANSWER_PHRASE.match(text, position, end)
    if match is None or is_distractor(text, start, position):
        return None
    if not match["verb"]:
        return _read_after_label(text, match.end(), end, truncated)
    statement = _read_rest_of_sentence(text, match.end(), end, truncated)
    if statement is None or is_remark(text, start, position, match.end()):
        return None
    return statement if statement.is_result or text.startswith("that ", match.end()) else None


def _read_answer_prefix(text: str, start: int, position: int, end: int, truncated: bool) -> Statement | None:
    match = _ANSWER_PREFIX.match(text, position, end)
    return match and _read_after_label(text, match.end(), end, truncated)


def _read_after_label(text: str, left: int, end: int, truncated: bool) -> Statement | None:
    starts_with_value = _LEADING_VALUE.match(text, left, end)
    if starts_with_value and _VALUE_WITH_UNIT.fullmatch(text, left, find_sentence_end(text, left, end)):
        return _read_rest_of_sentence(text, left, end, truncated)
    is_short = end - left < 4 * MAX_SENTENCE_LENGTH
    return find_closing_statement(text, left, end, truncated, is_answer=True) if is_short else None


def _read_rest_of_sentence(text: str, left: int, end: int, truncated: bool) -> Statement | None:
    right = find_sentence_end(text, left, end)
    if text[right - 1] == "?":
        return None
    formula = spans.read_math_groups(text, left, right)
    if is_symbolic(formula.text if formula else text[left:right].rstrip(". ")):
        return Statement(math.nan, left, right, is_result=True)
    return read_statement(text, left, right, is_answer=True, truncated=truncated and right == end)


_MARKER_READERS = (
    ("boxed", _read_box),
    ("fbox", _read_box),
    ("####", _read_hashes),
    ("answer", _read_delimited),
    ('"result"', _read_delimited),
    ("\na:", _read_answer_prefix),
    ("answer", _read_answer_phrase),
    ("final ", _read_answer_phrase),
)
