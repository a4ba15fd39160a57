"""Reads and compares numbers in gold answers, in regex captures and anywhere in a text."""

import math
import re

from .statements import MAX_SENTENCE_LENGTH
from .terms import read_term
from .tokens import NUMERAL, parse_numeral, tokenize

DEFAULT_TOLERANCE = 1e-9

_NUMBER_MENTION = re.compile(
    rf"""(?=[-−0-9.\\√s])(?<![\w^.])(?<!\^[-{{(])(?<!\^\{{-)(?P<sign>(?<![)}}])[-−]\$?)?
    (?:(?P<composed>
        (?:[0-9]{{1,9}}\ ?)?\\[dt]?frac\{{[0-9.]{{1,20}}\}}\{{[0-9.]{{1,20}}\}}
      | (?:[0-9]{{1,9}}\ )?[0-9]{{1,9}}/[0-9]{{1,9}}(?!\.?[0-9])
      | [0-9.]{{0,20}}(?:\\sqrt\{{[0-9.]{{1,20}}\}}|(?:sqrt|√)\([0-9.]{{1,20}}\)|√[0-9]{{1,20}})
      | [0-9.]{{1,20}}\ ?(?:\\times|\\cdot|[×x*])\ ?10\^(?:\{{-?[0-9]{{1,3}}\}}|-?[0-9]{{1,3}})
    )|(?P<numeral>{NUMERAL}))""",
    re.VERBOSE,
)
_COMPONENT = re.compile(r"(?<![\^0-9.])(?<!\^\{)(?<!\^\{-)(?<!\^-)[0-9]+(?:\.[0-9]+)?")


def read_number(text: str) -> float | None:
    """Return the value of a text that consists of one number or constant expression, or None."""
    text = text.strip().rstrip(".,")
    if len(text) > MAX_SENTENCE_LENGTH:
        return None
    tokens = tokenize(text, 0, len(text))
    term = read_term(tokens, 0)
    if term is None or math.isnan(term.value):
        return None
    spans_text = all(kind in ("degree", "end") for kind, _, start, _ in tokens if start >= term.end)
    return term.value + 0.0 if spans_text else None


def is_close(value: float, expected: float, tolerance: float) -> bool:
    """Return whether `value` is within the relative `tolerance` of `expected`."""
    # Compare integers exactly unless `tolerance` was raised, because the default only allows for rounding errors.
    are_integers = value.is_integer() and expected.is_integer() and math.ulp(expected) < 1
    if math.isinf(expected) or (are_integers and tolerance <= DEFAULT_TOLERANCE):
        return value == expected
    # Add 1e-14, so that rounding does not reject a difference that equals the tolerance.
    return abs(value - expected) <= (tolerance + 1e-14) * abs(expected)


def contains_number(text: str, value: float, tolerance: float) -> bool:
    """Return whether any number in `text` is within the relative `tolerance` of `value`."""
    for match in _NUMBER_MENTION.finditer(text):
        sign = -1 if match["sign"] else 1
        if composed := match["composed"]:
            # 392/2 contains three numbers: 196, 392 and 2.
            numbers = [sign * (read_number(composed) or math.nan), *map(float, _COMPONENT.findall(composed))]
        else:
            numeral = match["numeral"]
            numbers = map(float, _COMPONENT.findall(numeral)) if match["joined"] else [sign * parse_numeral(numeral)]
        if any(is_close(number, value, tolerance) for number in numbers):
            return True
    return False
