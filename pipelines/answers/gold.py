"""Parses gold answers, and infers a dataset's answer type from them."""

import ast
import json
import math
import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal, NamedTuple

from .choices import parse_letters
from .markers import find_last_marked_statement
from .notation import count_words, is_symbolic, unwrap_text
from .reasoning import lowercase_preserving_offsets
from .spans import find_marked_answer
from .statements import MAX_SENTENCE_LENGTH
from .terms import read_term
from .tokens import tokenize
from .values import read_number

AnswerType = Literal["number", "math", "choice", "text"]

_DATE_OR_RANGE = re.compile(
    r"[0-9]{1,4}([-/.])[0-9]{1,2}\1[0-9]{1,4}|[0-9]+[-–][0-9]+|[0-9]{3}0s|[0-9:]+ ?[ap]\.?m\.?", re.I
)
_BASE_SUBSCRIPT = re.compile(r"[0-9A-F](?:_\{?(?:[0-9]|\\text)|[₀-₉])")
_MATH_SYNTAX = re.compile(r"[\\^=<>≤≥√π∞_]|[0-9a-z)] ?[+*] ?[0-9a-z(]|[0-9][a-z]{1,3}\b")
_VARIABLE_IN_MATH = re.compile(r"\$[^$]*(?<![\\a-zA-Z{ ]) ?[a-zA-Z](?![a-zA-Z=]| =)[^$]*\$")
_PRECEDING_OPERATOR = re.compile(r"(?:[0-9,]|\b(?:and|or|to|than|not|least|most|by)|[<>≤≥+*/^_])[\s$]*\Z")
_ASSERTION = re.compile(
    r"(?:\A|[=≈:]|\b(?:is|are|was|were|be|equals|about|approximately|rs\.?|usd))[\s$€£¥₹*]*\Z", re.I
)
_UNIT_ABBREVIATIONS = frozenset("m s g h l L J N K V W A C F M T H Ω".split())  # noqa: SIM905
_PROPER_NOUN = re.compile(
    r"(?!Joule|Newton|Watt|Volt|Amp|Ohm|Kelvin|Celsius|Fahrenheit|Hertz|Dollar|Euro)[A-Z][a-z]{2,}"
)
_RATE = re.compile(r" per [a-z]+(?=\.?\Z)")
_EQUATION_IN_UNKNOWNS = re.compile(r"[^=]*?(?:[0-9] ?[a-zA-Z]\b|\b[a-zA-Z] ?[-+^*/])[^=]*=[^=]*")
_DECIMAL_COMMA = re.compile(r"-?[0-9.]+,[0-9]+")
_ACCOUNTING_NEGATIVE = re.compile(r"\(\s*[$€£]?[0-9]+(?:,[0-9]{3})*(?:\.[0-9]+)?\s*\)")


class Gold(NamedTuple):
    """One accepted answer."""

    text: str
    """The answer, without the worked solution that may surround it."""
    answer_type: AnswerType
    value: float | None = None
    """The value of a plain number. None for any other answer."""


@lru_cache(maxsize=65_536)
def parse_gold(cell: str) -> tuple[Gold, ...]:
    """Return the accepted answers of a gold cell: one, or the quoted items of a list such as `["UK", "Britain"]`."""
    return tuple(_parse_answer(answer.strip()) for answer in _split_answers(cell.strip()))


def get_gold_value(cell: str) -> float | None:
    """Return the value of a gold cell that is one plain number, or a solution that ends in one."""
    answers = parse_gold(cell)
    return answers[0].value if len(answers) == 1 else None


def infer_answer_type(cells: Iterable[str]) -> AnswerType:
    """Return `number` or `choice` if all gold answers are of that type, `text` if most are words, and else `math`."""
    answers = [answer for cell in cells for answer in parse_gold(cell)]
    counts = Counter(answer.answer_type for answer in answers)
    if counts["number"] == len(answers):
        return "number"
    # "E. coli" also parses as a choice, so require an unambiguous choice, or several letters that include "A".
    letters = {parse_letters(answer.text) for answer in answers}
    if None not in letters and (counts["choice"] or ("A" in letters and len(letters) > 1)):
        return "choice"
    return "text" if counts["text"] and 2 * (counts["text"] + counts["choice"]) > len(answers) else "math"


def find_invalid_gold(cells: list[str], answer_type: str) -> tuple[int, str] | None:
    """Return the index of the first gold cell that `answer_type` cannot grade, and an error message.

    With `auto`, a cell is invalid only if it is an ambiguous number, such as `1,5`, among plain numbers.
    """
    non_numeric = [i for i, cell in enumerate(cells) if any(answer.value is None for answer in parse_gold(cell))]
    in_brackets = [i for i, cell in enumerate(cells) if _ACCOUNTING_NEGATIVE.fullmatch(cell.strip())]
    decimal_commas = [i for i in non_numeric if _DECIMAL_COMMA.fullmatch(cells[i].strip())]
    is_numeric = set(non_numeric) <= {*decimal_commas, *in_brackets} and not any("\\" in cell for cell in cells)
    if answer_type == "choice":
        invalid = [i for i, cell in enumerate(cells) if not all(parse_letters(a.text) for a in parse_gold(cell))]
        reason = "is not an option letter such as B or (B), which answer_type='choice' requires"
    elif answer_type != "number" and not (answer_type == "auto" and is_numeric):
        return None
    elif 0 < len(in_brackets) < len(cells):  # If every cell is like "(2)", they are option numbers.
        invalid, reason = in_brackets, "may be a negative number in accounting notation; write it without brackets"
    else:
        invalid = non_numeric
        reason = "cannot be read as one number; write it like 1200 or 1.5, or pass --answer-type math or text"
    if not invalid:
        return None
    cell = cells[invalid[0]]
    return invalid[0], f"the gold answer {cell if len(cell) <= 40 else '…' + cell[-40:]!r} {reason}"


def _split_answers(cell: str) -> list[str]:
    """Split a JSON or Python list of quoted answers. A list without quotes, such as `[1, 2]`, is an interval."""
    if not re.match(r"""\[\s*["']""", cell):
        return [cell]
    for parse in (json.loads, ast.literal_eval):
        try:
            items = parse(cell)
        except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
            continue
        if isinstance(items, list) and all(isinstance(item, str) for item in items):
            return [item for item in items if item.strip()] or [cell]
    return [cell]


def _parse_answer(text: str) -> Gold:
    lowered = lowercase_preserving_offsets(text)
    marked = find_marked_answer(text, lowered, 0, len(text), truncated=False)
    answer = marked.text if marked else text
    if _DATE_OR_RANGE.fullmatch(unwrap_text(answer)):
        return Gold(answer, "text")
    if (value := _read_plain_number(answer)) is not None:
        return Gold(answer, "number", value)
    if not (marked and marked.is_delimited) and count_words(answer):
        # Accept a number that follows an answer marker and precedes prose: "The answer is 18 because ...".
        statement = find_last_marked_statement(text, lowered, 0, len(text), truncated=False)
        if statement and math.isfinite(statement.value) and " " in text[statement.end :].strip(" ."):
            is_name = _PROPER_NOUN.match(text[statement.end :].lstrip())
            if not is_name and not re.search(r"[^\W\d_]", answer.partition(text[statement.start : statement.end])[0]):
                return Gold(text[statement.start : statement.end], "number", statement.value)
    plain = unwrap_text(answer)
    if parse_letters(answer) and not re.fullmatch(r"[e-z]|[A-J][.:] .*", plain, re.S):
        return Gold(answer, "choice")
    is_words = count_words(plain) or re.fullmatch(r"[^\W\d_]{2}[^0-9,]*|(?:[A-Z]\.)+|[A-Z][+#]+", plain)
    has_math = _MATH_SYNTAX.search(re.sub(r"(?<=[0-9])(?:st|nd|rd|th)\b", "", plain))
    return Gold(answer, "text" if is_words and not has_math else "math")


def _read_plain_number(text: str) -> float | None:
    """Return the value of a constant with an optional unit, alone or at the end of a sentence or an assignment."""
    text = _RATE.sub("", text)
    start = max(text.rfind("\n") + 1, len(text) - MAX_SENTENCE_LENGTH)
    line = text[start:]
    if is_symbolic(line) or r"\{" in line or _BASE_SUBSCRIPT.search(line):
        return None
    if (value := read_number(text)) is not None:
        return value
    tokens = tokenize(text, start, len(text))
    index, last_term, is_compound = 0, None, False
    while tokens[index].kind != "end":
        term = None if tokens[index].kind == "word" else read_term(tokens, index)
        if term:
            is_compound = last_term and last_term.next_index == index and not math.isnan(last_term.value)  # 2 h 30 min
            last_term = term
        index = term.next_index if term else index + 1
    if last_term is None or is_compound or math.isnan(last_term.value):
        return None
    if any(lexeme not in (".", "") for _, lexeme, _, _ in tokens[last_term.next_index :]):
        return None
    unit = [token for token in tokens if token.start >= last_term.end and token.kind in ("name", "word")]
    if any(_PROPER_NOUN.match(word) or (len(word) == 1 and word not in _UNIT_ABBREVIATIONS) for _, word, _, _ in unit):
        return None  # "12 Angry Men", "3 a"
    prefix = text[: last_term.start]
    if _PRECEDING_OPERATOR.search(prefix[-20:]) or prefix[-1:].isalnum():
        return None
    if count_words(prefix) < 2 and (_VARIABLE_IN_MATH.fullmatch(line) or _EQUATION_IN_UNKNOWNS.fullmatch(line)):
        return None  # "$27 m^2$", "x + y = 2"
    # Require a sentence or an assignment before the number, to reject a name such as "Apollo 11".
    is_sentence = re.search(r"\b[a-z]+[\s$€£¥₹]+\Z", prefix[-40:]) and (text.endswith(".") or count_words(prefix) > 3)
    is_asserted = is_sentence or _ASSERTION.search(unwrap_text(prefix)[-20:]) or prefix.endswith("\n")
    return last_term.value if is_asserted else None
