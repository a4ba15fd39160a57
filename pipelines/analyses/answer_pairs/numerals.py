"""Finds decimal numbers in a completion, and parses a number incrementally during decoding."""

import re
from collections.abc import Sequence

from ...answers.tokens import NUMERAL, parse_numeral

Span = tuple[int, int]
"""A half-open range of character offsets."""

_PLAIN_NUMBER = re.compile(r"[-−]?(?:(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|\.[0-9]+)")
# Excludes exponents, subscripts and identifier suffixes. A minus after an operand is a subtraction, not a sign.
_QUANTITY = re.compile(
    rf"""(?:(?<![\w.^])|(?<=\\times)|(?<=\\cdot)|(?<=\\approx))(?<![\^_][-{{(])(?<!\^[{{(]-)
    (?:(?<![)}}\]])[-−])?{NUMERAL}""",
    re.VERBOSE,
)
_STEP_PREFIX = re.compile(r"(?im)(?:^[ \t*#(]*(?=[0-9]{1,2}[.)]\**[ \t])|\b(?:step|case|equation) \(?)(?=[0-9])")
_INCOMPLETE_NUMBER = re.compile(r"\s*[-−]?(?:[0-9][0-9,]*)?(?:\.[0-9]*)?")


def parse_plain_number(text: str) -> float | None:
    """Return the value of `text`, or None if it is not in plain digits (a fraction or a root, for example)."""
    return parse_numeral(text) if _PLAIN_NUMBER.fullmatch(text) else None


def find_quantities(text: str) -> list[tuple[Span, float]]:
    """Return the span and value of each number in `text`, except step numbers, exponents and subscripts."""
    step_offsets = {match.end() for match in _STEP_PREFIX.finditer(text)}
    matches = (match for match in _QUANTITY.finditer(text) if not match["joined"] and match.start() not in step_offsets)
    return [(match.span(), parse_numeral(match[0])) for match in matches]


def find_first_appearance(text: str, final_span: Span) -> Span:
    """Return the span of the first number in `text` that equals, or rounds to, the plain number at `final_span`."""
    final_text = text[slice(*final_span)]
    final_value, decimal_count = parse_numeral(final_text), len(final_text.partition(".")[2])
    for (start, end), value in find_quantities(text):
        # The first digits must be equal, or g = 9.8 would match an answer of 10.
        rounds_to_final = abs(value - final_value) <= 0.5000001 * 10**-decimal_count and text[start] == final_text[0]
        if end <= final_span[0] and (value == final_value or rounds_to_final):
            return start, end
    return final_span


def is_prefix_of_value(prefix: str, value: float) -> bool:
    """Return whether a decimal representation of `value` starts with `prefix`, as 14.0 starts with "14."."""
    separator = "," if "," in prefix else ""
    return f"{value:{separator}.12f}".startswith(prefix.replace("−", "-"))


def decode_number(prefix: str, pieces: Sequence[str]) -> tuple[float | None, bool]:
    """Return the number that `prefix` and the token texts `pieces` start with (or None), and whether it is complete."""
    text = prefix + "".join(pieces)
    # The first token of a number may start with another character, such as a bracket.
    if not prefix and (match := _PLAIN_NUMBER.search(pieces[0])):
        text = text[match.start() :]
    match = _PLAIN_NUMBER.match(text.lstrip())
    return parse_numeral(match[0]) if match else None, not _INCOMPLETE_NUMBER.fullmatch(text)
