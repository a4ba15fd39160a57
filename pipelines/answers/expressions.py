"""Reads a mathematical expression from a reply, and compares it with a gold expression."""

import math
import re
from itertools import islice

from .claims import read_final_statement
from .notation import count_words, is_general_equation, normalize_expression, unwrap_text
from .prose import is_remark, iter_sentences_backwards
from .replies import RETRACTION, Reply
from .spans import MATH_GROUP, Span, find_marked_answer, make_span, read_math_groups
from .statements import MAX_SENTENCE_LENGTH
from .symbolic import is_equivalent
from .values import is_close, read_number

_VERB = re.compile(r"\b(?:is|are|equals|be|get|gives|at|to|as)\b:?\s*+|:\s++")
_QUALIFIER = re.compile(r",? (?:when|where|because|since|which|as (?:required|desired|expected)|for all|if)\b")
_HAS_MATH = re.compile(r"[0-9=^π∞\\]|\A\W*[a-zA-Z](?:\W+[a-zA-Z])*\W*\Z")
_BASE_NUMERAL = re.compile(r"(-?[0-9A-F.]+)(?:_\{?([0-9]+)\}?)?")
_TUPLE = re.compile(r"([(\[])(.*,.*)([)\]])")
_COLUMN_VECTOR = re.compile(r"\\begin\{[pb]matrix\}([^&]*?)(?:\\\\\s*)?\\end\{[pb]matrix\}")
_INFINITIES = {r"\infty": math.inf, r"+\infty": math.inf, r"-\infty": -math.inf}
_MAX_SENTENCES = 3


def read_expression(reply: Reply) -> Span | None:
    """Return the last marked expression, or its correction if one follows; otherwise the one in the conclusion."""
    text, lowered, start, end, truncated, needs_conclusion = reply
    if marked := find_marked_answer(text, lowered, start, end, truncated, lambda span: _extract_formula(text, span)):
        span = marked if marked.is_delimited and not count_words(marked.text) else _extract_formula(text, marked)
        if retraction := RETRACTION.search(lowered, marked.end, end):
            return None if truncated else _find_closing_formula(text, retraction.start(), end) or span
        return span or marked
    if not (truncated or needs_conclusion) and (span := _find_closing_formula(text, start, end)):
        return span
    statement = read_final_statement(reply)
    return make_span(text, statement.start, statement.end) if statement and math.isfinite(statement.value) else None


def match_expression(claim: str, gold: str, tolerance: float) -> bool:
    """Return whether two expressions are equivalent. Equal texts and tuples of numbers do not need Math-Verify."""
    if len(claim) > MAX_SENTENCE_LENGTH:
        return False
    claim, gold = normalize_expression(claim), normalize_expression(gold)
    claim_key, gold_key = ("".join(unwrap_text(expression).split()) for expression in (claim, gold))
    if claim_key == gold_key:
        return True
    if (gold_numeral := _BASE_NUMERAL.fullmatch(gold_key)) and gold_numeral[2]:
        numeral = _BASE_NUMERAL.fullmatch(claim_key)
        return bool(numeral and numeral[1] == gold_numeral[1] and numeral[2] in (None, gold_numeral[2]))
    if (expected := _read_tuple(gold)) and (actual := _read_tuple(claim)):
        (brackets, values), (gold_brackets, gold_values) = actual, expected
        is_same_shape = brackets == gold_brackets and len(values) == len(gold_values)
        return is_same_shape and all(is_close(*pair, tolerance) for pair in zip(values, gold_values, strict=True))
    if "=" not in gold and is_general_equation(claim):
        return False  # Math-Verify would compare only the right side of `claim` with `gold`.
    return is_equivalent(gold, claim)


def _read_tuple(latex: str) -> tuple[str, list[float]] | None:
    """Return the brackets and the values of a point, an interval or a column vector of plain numbers."""
    if match := _TUPLE.fullmatch(latex):
        brackets, items = match[1] + match[3], match[2].split(",")
    elif match := _COLUMN_VECTOR.fullmatch(latex):
        brackets, items = "()", match[1].split("\\\\")
    else:
        return None
    values = [_INFINITIES.get(item.strip()) or read_number(item) for item in items]
    numbers = [value for value in values if value is not None]
    return (brackets, numbers) if len(numbers) == len(items) else None


def _find_closing_formula(text: str, start: int, end: int) -> Span | None:
    for left, right in islice(iter_sentences_backwards(text, start, end), _MAX_SENTENCES):
        sentence = make_span(text, left, right)
        is_skipped = text[right - 1] == "?" or is_remark(text, left, left, right)
        if sentence and not is_skipped and (formula := _extract_formula(text, sentence)):
            return formula
    return None


def _extract_formula(text: str, sentence: Span) -> Span | None:
    """Return the formula after the last verb of the sentence's main clause, or else its last formula."""
    start, end = sentence.start, min(sentence.end, sentence.start + MAX_SENTENCE_LENGTH)
    if qualifier := _QUALIFIER.search(text, start, end):
        end = qualifier.start()
    verb_ends = [verb.end() for verb in _VERB.finditer(text, start, end)]
    for position in [*reversed(verb_ends), start]:
        if formulas := read_math_groups(text, position, end):
            return formulas
    if groups := list(MATH_GROUP.finditer(text, start, end)):
        return read_math_groups(text, groups[-1].start(), end)
    span = make_span(text, verb_ends[-1] if verb_ends else start, end)
    if span is None or span.text.count("{") != span.text.count("}"):
        return None
    return span if _HAS_MATH.search(span.text) and not count_words(normalize_expression(span.text)) else None
