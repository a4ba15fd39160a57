"""Evaluates a term: the longest arithmetic expression that starts at a token, without its units.

Anything that is not one real number (a variable, an overflow, a range) is NaN, which arithmetic propagates.
"""

import math
from collections.abc import Callable
from math import nan
from typing import NamedTuple

from .tokens import NUMBER_WORDS, SCALES, Token, parse_numeral

OPERANDS = {"number", "digits", "vulgar", "number_word", "name", "sqrt", "frac", "pi", "function", "(", "{", "-", "±"}
"""The kinds of token that can start a term."""

_MAX_DEPTH = 24
_WORD_KINDS = ("word", "name", "label")
_FACTOR_KINDS = ("sqrt", "frac", "pi", "function", "{")
_POWER_KINDS = ("^", "superscript")
# Letters adjacent to a number multiply it (2L, 2gh), unless they are listed here or form a longer word.
_SUFFIX_UNITS = frozenset(
    """m s g J N K V cm mm km kg mg ml mL ft lb lbs oz mph kph hr hrs min sec yd mi Hz kJ kW kWh Pa am pm
    m2 cm2 m3 cm3 st nd rd th""".split()  # noqa: SIM905
)
_VARIABLE_LETTERS = frozenset("bcdeijknpqrtuvwxyzPXYZ")
_OPERATOR_WORDS = {"times": "*", "multiplied": "*", "divided": "/", "plus": "+", "minus": "-"}


class Term(NamedTuple):
    value: float
    start: int
    end: int
    """The end offset of the expression in the text, before its unit."""
    next_index: int
    """The index of the token that follows the expression and its unit."""


class _ParseError(Exception):
    pass


class _DepthError(_ParseError):
    pass


def read_term(tokens: list[Token], index: int) -> Term | None:
    """Return the term that starts at `tokens[index]`, or None."""
    parser = _Parser(tokens, index)
    try:
        value = parser.parse_sum()
    except _ParseError as error:
        # Return None if the tokens may be prose. Otherwise return NaN, so that no operand is read as the value.
        kind = tokens[index].kind
        may_be_prose = kind in ("(", "-") and not isinstance(error, _DepthError)
        if may_be_prose or (kind not in OPERANDS and kind not in _WORD_KINDS):
            return None
        return Term(nan, tokens[index].start, parser.end, max(parser.index, index + 1))
    if parser.index > index + 1:
        # Remove floating-point rounding error, so that 1.1 * 10^2 equals 110.
        rounded = float(f"{value:.13g}")
        value = rounded if math.isclose(rounded, value, rel_tol=5e-16) else value
    return Term(value if math.isfinite(value) else nan, tokens[index].start, parser.end, parser.index)


def _safe_power(base: float, exponent: float) -> float:
    try:
        return nan if math.isnan(base + exponent) else math.pow(base, exponent)
    except OverflowError, ValueError:
        return nan


def _safe_divide(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator and math.isfinite(denominator) else nan


class _Parser:
    """A recursive descent parser. It evaluates in floats, so that every operation takes constant time."""

    def __init__(self, tokens: list[Token], index: int) -> None:
        self.tokens = tokens
        self.index = index
        self.end = tokens[index].start
        self.depth = 0

    def peek_kind(self, offset: int = 0) -> str:
        return self.tokens[self.index + offset].kind

    def peek_text(self, offset: int = 0) -> str:
        return self.tokens[self.index + offset].text

    def peek_word(self, offset: int = 0) -> str:
        return self.peek_text(offset).lower()

    def is_adjacent(self, offset: int = 0) -> bool:
        return self.tokens[self.index + offset].start == self.tokens[self.index + offset - 1].end

    def consume(self) -> str:
        _, lexeme, _, self.end = self.tokens[self.index]
        self.index += 1
        return lexeme

    def consume_operator(self, operators: str) -> str:
        """Consume and return one of `operators`, written as a symbol or a word, or "" if no operand follows."""
        kind, lexeme, _, _ = self.tokens[self.index]
        token_count = 1
        if kind == "operator_word":
            token_count += self.peek_word(1) == "by"
            has_operand = self.peek_kind(token_count) == "number" or self.peek_word(token_count) in ("the", "its", "pi")
            kind = _OPERATOR_WORDS.get(lexeme.lower(), "operator_word") if has_operand else kind
        elif lexeme == "x" and self.peek_kind(1) in ("number", "(", "sqrt", "frac"):
            kind = "*"
        elif kind == "-" and self.peek_kind(1) not in OPERANDS and (self.is_adjacent() or self.peek_kind(2) != "end"):
            return ""  # A hyphen or a dash.
        if len(kind) > 1 or kind not in operators:
            return ""
        self.index += token_count
        return kind

    def parse_sum(self) -> float:
        start_index = self.index
        value = self.parse_product()
        while sign := self.consume_operator("+-"):
            is_unspaced = self.index == start_index + 2 and self.is_adjacent(-1) and self.is_adjacent()
            other = self.parse_operand(self.parse_product)
            is_range = sign == "-" and is_unspaced and other > value and not self.depth
            value = nan if is_range else value + other if sign == "+" else value - other
        if self.peek_kind() == "±":
            self.index += 1
            margin = self.parse_operand(self.parse_product)
            value = value if self.tokens[self.index - 1].kind in _WORD_KINDS and margin < abs(value) else nan
        return value

    def parse_operand(self, read: Callable[[], float]) -> float:
        """Parse the right operand of an operator. Return NaN if the operand is missing or is not a term."""
        return read() if self.peek_kind() in OPERANDS or self.peek_kind() in _WORD_KINDS else nan

    def parse_product(self) -> float:
        value = self.parse_power()
        while self.peek_kind() != "end":
            if sign := self.consume_operator("*/"):
                if sign == "/" and self.peek_kind() == "word" and not math.isnan(value):
                    self.index += 1  # Skip the unit of a rate, as in "$5/hour".
                    continue
                other = self.parse_operand(self.parse_power)
                value = value * other if sign == "*" else _safe_divide(value, other)
            elif self.is_implicit_product():
                index, end = self.index, self.end
                try:
                    value *= self.parse_power()
                except _ParseError:
                    if self.depth:
                        raise
                    self.index, self.end = index, end
                    return value if self.peek_kind() == "(" else nan
            elif math.isnan(value) or not self.skip_unit():
                break
        return value

    def is_implicit_product(self) -> bool:
        """Return whether the next token is a factor without a multiplication sign: 7√2, 2(9.8), 30x."""
        kind, lexeme, _, _ = self.tokens[self.index]
        if kind == "(":
            return self.is_adjacent() or (self.peek_kind(1) == "name" and self.peek_kind(2) in ("+", "-"))
        if kind not in _WORD_KINDS:
            return kind in _FACTOR_KINDS and not self.is_unit_fraction()
        if self.is_adjacent():
            return lexeme not in _SUFFIX_UNITS and (kind == "name" or (len(lexeme) < 4 and lexeme.isascii()))
        if kind != "name":
            return False
        if self.peek_kind(1) in _POWER_KINDS:
            return len(lexeme) == 1 and lexeme not in "ms"
        return "_" in lexeme or (lexeme in _VARIABLE_LETTERS and self.peek_kind(1) != "word")

    def is_unit_fraction(self) -> bool:
        return self.peek_kind() == "frac" and self.peek_text(2) in _SUFFIX_UNITS and self.peek_kind(3) in ("}", "^")

    def skip_unit(self) -> bool:
        """Skip a unit such as `square meters` or `m/s^2`, whose digits are not part of the value."""
        start_index, end = self.index, self.end
        if self.is_unit_fraction():
            self.parse_atom()
        while self.peek_kind() == "degree" or (self.peek_kind() in _WORD_KINDS and self.index < start_index + 8):
            if self.index > start_index and self.peek_text() == "x":
                break
            self.index += 1
            if self.peek_kind() == "superscript":
                self.index += 1
            elif self.peek_kind() == "^":
                self.index += 1
                self.parse_operand(self.parse_power)
            is_product = self.peek_text() in ("·", "⋅", r"\cdot") and self.peek_text(1) in _SUFFIX_UNITS
            if (self.peek_kind() == "/" or is_product) and self.peek_kind(1) in _WORD_KINDS:
                self.index += 1
        self.end = end
        return self.index > start_index

    def parse_power(self) -> float:
        self.depth += 1
        try:
            if self.depth > _MAX_DEPTH:
                raise _DepthError
            if self.peek_kind() == "-" or self.peek_word() in ("negative", "minus"):
                self.index += 1
                return -self.parse_power()
            value = self.parse_atom()
            if self.peek_kind() == "superscript":
                return _safe_power(value, parse_numeral(self.consume()))
            if self.peek_kind() == "^":
                self.index += 1
                return _safe_power(value, self.parse_operand(self.parse_power))
            if self.peek_word() == "squared":
                self.consume()
                return value * value
            if self.peek_text() == "_" or (self.peek_text() == "!" and self.peek_kind(1) in ("}", "*", "/")):
                self.consume()
                return nan
            return value
        finally:
            self.depth -= 1

    def parse_atom(self) -> float:
        kind = self.peek_kind()
        if kind in ("number", "number_word"):
            return self.parse_number()
        if kind not in OPERANDS and kind not in _WORD_KINDS and kind != "+":
            raise _ParseError
        lexeme = self.consume()
        if kind in ("(", "{"):
            value = self.parse_sum()
            if self.peek_kind() != (")" if kind == "(" else "}"):
                raise _ParseError
            self.consume()
            return value
        if kind == "frac":
            return self.parse_fraction()
        if kind == "sqrt":
            degree = self.parse_argument() if self.peek_text() == "[" else 2.0
            radicand = self.parse_argument()
            if radicand < 0 and degree % 2 == 1:
                return -_safe_power(-radicand, 1 / degree)
            return _safe_power(radicand, _safe_divide(1, degree))
        if kind == "+":
            return self.parse_power()
        if kind in ("function", "±") and self.peek_kind() in OPERANDS:
            self.parse_power()
        return math.pi if kind == "pi" else parse_numeral(lexeme) if kind == "vulgar" else nan

    def parse_argument(self) -> float:
        return self.parse_atom() if self.peek_kind() in ("(", "{", "number") else self.parse_power()

    def parse_fraction(self) -> float:
        if self.peek_kind() == "number" and len(self.peek_text()) == 2 and self.peek_text().isdigit():
            numerator, denominator = self.consume()  # \frac12
            return _safe_divide(float(numerator), float(denominator))
        return _safe_divide(self.parse_argument(), self.parse_argument())

    def parse_number(self) -> float:
        """Parse a number, including a mixed fraction or a scale word: `3 1/4`, `1.5 million`, `twenty-five`."""
        is_number_word = self.peek_kind() == "number_word"
        lexeme = self.consume()
        if is_number_word:
            value = NUMBER_WORDS[lexeme.lower()]
            hyphen_count = int(self.peek_kind() == "-")
            if value >= 20 and NUMBER_WORDS.get(self.peek_word(hyphen_count), 10) < 10:
                self.index += hyphen_count
                value += NUMBER_WORDS[self.consume().lower()]
        else:
            value = parse_numeral(lexeme)
            if lexeme.isdigit():
                value += self.parse_proper_fraction()
        while self.peek_kind() == "scale":
            value *= SCALES[self.consume().lower()]
            if self.peek_kind(self.peek_word() == "and") == "number_word":
                return nan  # "two hundred and five" is unsupported, and must not be read as 200.
        return value

    def parse_proper_fraction(self) -> float:
        """Parse the fraction of a mixed number such as `3 1/4`. Return 0 if no proper fraction follows."""
        kind = self.peek_kind()
        if kind == "vulgar":
            return parse_numeral(self.consume())
        expected_kinds = {"number": "number / number", "frac": "frac { number } { number }"}.get(kind, "").split()
        parts = self.tokens[self.index : self.index + len(expected_kinds)]
        if not expected_kinds or [part.kind for part in parts] != expected_kinds:
            return 0.0
        numerator, denominator = (parse_numeral(part.text) for part in parts if part.kind == "number")
        if not (numerator < denominator and numerator.is_integer() and denominator.is_integer()):
            return 0.0
        self.index += len(expected_kinds) - 1
        self.consume()
        return numerator / denominator
