"""Extracts a completion's claim: the number that it gives as its final answer."""

import math
import re
from dataclasses import dataclass

from .markers import find_last_marked_statement
from .prose import find_closing_statement
from .replies import RETRACTION, Reply, read_reply
from .statements import Statement

_MONTH = "(?:January|February|March|April|May|June|July|August|September|October|November|December)"
_DATE = re.compile(
    rf"(?:{_MONTH} [0-9]{{1,2}}(?:st|nd|rd|th)?|\b[0-9]{{1,2}}(?:st|nd|rd|th)? (?:of )?{_MONTH}),? \**([0-9]{{4}})\b"
)


@dataclass(frozen=True, slots=True)
class Claim:
    """A finite number that a completion gives as its answer. `start` and `end` are its offsets, without the unit."""

    value: float
    start: int
    end: int


def final_claim(text: str, truncated: bool = False) -> Claim | None:
    """Return the number that a completion gives as its answer, or None if it gives no single number.

    Args:
        text: The completion.
        truncated: Whether the token limit ended `text`, so that its last value may be an intermediate result.
    """
    statement = read_reply(text, truncated, read_final_statement)
    if statement is None or math.isnan(statement.value):
        return None
    for date in _DATE.finditer(text, max(statement.start - 10, 0), statement.end + 30):
        if date.start() <= statement.start < date.start(1):  # The value is the day of a date, so claim the year.
            return Claim(float(date[1]), *date.span(1))
    return Claim(statement.value + 0.0, statement.start, statement.end)


def final_answer(text: str, truncated: bool = False) -> float | None:
    """Return the value of `final_claim(text, truncated)`, or None if there is no claim."""
    claim = final_claim(text, truncated)
    return None if claim is None else claim.value


def read_final_statement(reply: Reply) -> Statement | None:
    """Return the last marked answer, or its correction if one follows; otherwise the closing statement."""
    text, lowered, start, end, truncated, needs_conclusion = reply
    marked = find_last_marked_statement(text, lowered, start, end, truncated)
    if marked is None:
        return find_closing_statement(text, start, end, truncated, needs_conclusion=needs_conclusion)
    if retraction := RETRACTION.search(lowered, marked.end, end):
        correction = find_closing_statement(text, retraction.start(), end, truncated)
        return correction or (None if truncated else marked)
    return marked
