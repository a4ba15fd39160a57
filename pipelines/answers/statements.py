"""Selects the value that a sentence asserts from the numbers in it."""

import math
import re
from math import nan
from typing import NamedTuple

from .terms import OPERANDS, Term, read_term
from .tokens import NUMERAL, Token, parse_numeral, tokenize

MAX_SENTENCE_LENGTH = 1000
"""The maximum number of characters that are read from one sentence, which bounds the running time."""

# A value's rank says how strongly a sentence asserts it. In ascending order: "step 3", "for 3 days", "has 3", "is 3".
_MENTIONED, _INCIDENTAL, _OBJECT, _RESULT = 0, 1, 2, 4
# Words that identify a value as the question's target. A "total" is often an intermediate result.
_TARGET_WORDS = {"maximum", "max", "maximal", "largest", "greatest", "minimum", "smallest", "final", "answer"}
_RESULT_KEYWORDS = _TARGET_WORDS | {"total", "result"}
# These words start a clause that gives a condition instead of the result: "the maximum occurs at x = 3".
_CONDITIONS = {"occurs", "happens", "achieved", "attained", "maximized", "minimized", "dimensions"}
_RESULT_PHRASES = {"total of", "equal to", "comes to", "simplifies to", "amounts to", "up to", "out to", "results in"}
_RESULT_PHRASES |= {f"{word} with" for word in ("left", "up", "him", "her", "them")}
_PARTICIPLES = ("given", "using", "rounded")
_PRECISION_SUFFIXES = (" decimal", " places", " significant", " sig fig")
_ARITHMETIC = ("+", "*", "/", "^")
_TERM_STARTS = OPERANDS | {"word", "operator_word", "+"}
_COMPUTED = re.compile(rf"[=≈][\s$\\]{{0,4}}(?:<<[^>]{{0,80}}>>)?(?P<numeral>{NUMERAL})", re.VERBOSE)


class Statement(NamedTuple):
    """The value that a sentence asserts, with its character range and grammatical context."""

    value: float
    """The value, or NaN if the sentence asserts something other than one number."""
    start: int
    end: int
    is_result: bool = False
    """Whether the value follows `is`, `=` or a similar token."""
    is_equation: bool = False  # Whether the value follows `=`.
    is_incidental: bool = False
    """Whether the value follows a preposition, as the input values of a question do."""
    keyword: str = ""
    """The word of _RESULT_KEYWORDS that describes the value, such as `maximum`."""

    @property
    def is_target(self) -> bool:
        return self.keyword in _TARGET_WORDS


class _Candidate(NamedTuple):
    rank: float
    statement: Statement


def read_statement(
    text: str, start: int, end: int, is_answer: bool = False, truncated: bool = False
) -> Statement | None:
    """Return the statement of `text[start:end]`, or None if it has none.

    Set `is_answer` if a marker such as "the answer is" precedes the range, and `truncated` if its end is missing.
    """
    if end - start > MAX_SENTENCE_LENGTH:
        end, truncated = start + MAX_SENTENCE_LENGTH, True
    tokens = tokenize(text, start, end)
    candidates = _SentenceScanner(text, tokens, _RESULT if is_answer else _OBJECT).scan()
    if not candidates:
        return None
    best = _select_candidate(text, start, candidates)
    return None if truncated and not _is_complete(tokens, best) else best


def _select_candidate(text: str, start: int, candidates: list[_Candidate]) -> Statement:
    """Return the last top-ranked result (`is`, `=`). Without one, return the first top-ranked candidate."""
    rank, best = max(reversed(candidates), key=lambda candidate: candidate.rank)
    if rank >= _RESULT or len(candidates) == 1:
        return best
    # Prefer the value after the last "=" before this sentence, since a closing sentence often restates it.
    sign = max(text.rfind(sign, max(start - 400, 0), start) for sign in "=≈")
    match = _COMPUTED.match(text, sign, start) if sign >= 0 else None
    computed = parse_numeral(match["numeral"]) if match and not match["joined"] else nan
    # A bonus of 1.6 raises an _INCIDENTAL value above an _OBJECT, but not above a _RESULT.
    return max(candidates, key=lambda c: c.rank + 1.6 * (c.statement.value == computed)).statement


def _is_complete(tokens: list[Token], statement: Statement) -> bool:
    """Return whether enough tokens follow `statement` that truncation cannot have changed its value."""
    tail = [token for token in tokens[:-4] if token.start >= statement.end]
    if tail and tail[-1].end == tokens[-1].start and len(tail[-1].text) < 3 and tail[-1].text != ".":
        tail.pop()
    if statement.is_incidental or (statement.is_equation and len(tail) < 3):
        return False
    has_word = any(token.text.isalpha() and token.kind != "operator_word" for token in tail[:3])
    return has_word and tail[0].kind != "operator_word"


class _SentenceScanner:
    """Scans a sentence once, and ranks the values of its main clause by the words before them."""

    def __init__(self, text: str, tokens: list[Token], context_rank: int) -> None:
        self.text = text
        self.tokens = tokens
        self.context_rank = context_rank  # The rank of a value at the next token.
        self.candidates: list[_Candidate] = []
        self.first_active = 0  # The index in `candidates` of the first value after the last "so" or ", we".
        self.keyword = ""  # The word of _RESULT_KEYWORDS that describes the next result.
        self.keyword_index = 0
        self.has_verb = False  # The main clause has begun, so a further clause only qualifies it.
        self.clause = ""  # "leading" or "trailing" in a subordinate clause, and "" in the main clause.
        self.is_resolved = False  # The main clause has its value, and what follows only qualifies it.
        self.bracket_depth = 0

    def scan(self) -> list[_Candidate]:
        tokens, index = self.tokens, 0
        while (kind := tokens[index].kind) != "end":
            term = _read_term_at(self.text, tokens, index, self.context_rank) if kind in _TERM_STARTS else None
            if term and tokens[term.next_index].text == "by" and tokens[term.next_index + 1].kind == "number":
                term, self.context_rank = read_term(tokens, term.next_index + 1), _OBJECT  # "10 by 10" is two values.
            elif term:
                self.visit_term(index, term)
            elif kind == "word":
                self.visit_word(index)
            else:
                self.visit_function_word(index)
            index = term.next_index if term else index + 1
        targets = [c for c in self.candidates[: self.first_active] if c.statement.is_target]
        return [*targets, *self.candidates[self.first_active :]] or self.candidates

    def visit_term(self, index: int, term: Term) -> None:
        rank = _rank_term(self.text, self.tokens, index, term, self.context_rank)
        is_result = rank >= _RESULT
        is_eligible = not self.clause or (self.clause == "leading" and is_result)
        if rank and is_eligible and not self.bracket_depth and not self.is_resolved:
            statement = Statement(
                nan if is_result and _is_one_of_several(self.tokens, index, term) else term.value,
                term.start,
                term.end,
                is_result=is_result,
                is_equation=self.tokens[index - 1].kind == "=",
                is_incidental=rank < _OBJECT,
                keyword=self.keyword if is_result and not self.clause else "",
            )
            is_bold = self.text.endswith(("**", "**$", "**\\$", "bf{"), 0, term.start)
            rank += 2 * bool(statement.keyword) + 3 * (is_bold and self.tokens[term.next_index].kind != "=")
            self.candidates.append(_Candidate(rank / 3 if self.clause else rank, statement))
            self.has_verb = self.has_verb or (not self.clause and rank >= _OBJECT)
        if rank and self.clause == "leading" and not any(token.kind == "," for token in self.tokens[term.next_index :]):
            self.clause = ""  # Without a comma, the clause ends at its value: "After 3 days he has 12".
        if term.next_index == index + 1 and "max" in self.tokens[index].text:
            self.keyword, self.keyword_index = "max", index  # A variable such as A_max acts as the keyword.
        self.context_rank = _OBJECT

    def visit_word(self, index: int) -> None:
        word = self.tokens[index].text.lower()
        if word in _RESULT_KEYWORDS and self.keyword not in _TARGET_WORDS:
            self.keyword, self.keyword_index = word, index
        elif word in _CONDITIONS:
            self.has_verb, self.clause = True, "trailing"
        if self.context_rank != _INCIDENTAL or self.tokens[index - 1].kind != "determiner":
            self.context_rank = _OBJECT

    def visit_function_word(self, index: int) -> None:
        kind, lexeme, _, _ = self.tokens[index]
        previous_kind, previous, _, _ = self.tokens[index - 1]
        context_rank = _OBJECT
        if kind in ("is", "=", ":"):
            context_rank = _RESULT
            if kind == "is" and self.keyword:
                self.keyword_index = len(self.tokens)  # The keyword is the subject, so it applies at any distance.
            elif index > self.keyword_index + 4 and not self.candidates:
                self.keyword = ""
            if kind == ":" and (self.clause == "leading" or previous_kind == "word"):
                self.clause = ""
            self.has_verb = self.has_verb or (not self.clause and kind != ":")
            if lexeme in ("giving", "gives", "leaving", "leaves") and self.keyword not in _TARGET_WORDS:
                self.is_resolved, self.clause = False, ""
        elif kind == "preposition" and f"{previous.lower()} {lexeme}" in _RESULT_PHRASES:
            context_rank = _RESULT
            self.is_resolved = self.is_resolved and (previous != "total" or self.keyword in _TARGET_WORDS)
        elif lexeme == "of" and self.keyword in _TARGET_WORDS and index <= self.keyword_index + 3:
            context_rank = _RESULT  # "a maximum area of 100"
        elif kind in ("preposition", "determiner") or (lexeme == "as" and previous_kind != ","):
            context_rank = _INCIDENTAL
            if lexeme in ("with", "at", "for") and self.has_value():
                is_condition = self.tokens[index + 1].kind == "name" and self.tokens[index + 2].kind == "="
                self.is_resolved = self.is_resolved or is_condition or self.has_asserted_result()
        elif kind == "clause" and not self.bracket_depth and not (previous_kind == "is" and lexeme in _PARTICIPLES):
            self.is_resolved = self.is_resolved or self.has_value()
            self.clause = "trailing" if self.has_verb else "leading"
        elif kind == "relative" and previous_kind != "so" and self.has_value():
            self.is_resolved = self.is_resolved or lexeme != "which" or self.has_asserted_result()
        elif lexeme == "which" and not self.candidates:
            self.keyword = ""
        elif kind in (",", "and", "or", "so") and not self.bracket_depth:
            self.visit_conjunction(kind, index)
        elif kind in _ARITHMETIC and self.candidates and not self.clause and not self.bracket_depth:
            # "$5 for food + $3 for tax = $8": the value before was only an operand.
            self.is_resolved = False
            rank, statement = self.candidates.pop()
            self.candidates.append(_Candidate(rank, statement._replace(value=nan)))
        elif kind == "(" and self.context_rank != _RESULT and index:
            self.bracket_depth += 1
        elif kind == ")" and self.bracket_depth:
            self.bracket_depth -= 1
        elif kind in ("label", "not"):
            context_rank = _MENTIONED
        elif kind == "bound":
            context_rank = _RESULT
        elif kind in ("hedge", "(", "{"):
            context_rank = self.context_rank
        self.context_rank = context_rank

    def visit_conjunction(self, kind: str, index: int) -> None:
        if kind == "so" or (kind == "," and self.tokens[index + 1].text == "we"):
            self.first_active, self.clause, self.is_resolved, self.has_verb = len(self.candidates), "", False, False
        elif kind == "," or self.tokens[index + 2].text in _RESULT_KEYWORDS:
            self.clause = ""
        elif kind == "or":
            self.is_resolved = self.is_resolved or self.has_value()
        is_keyword_used = bool(self.candidates) and bool(self.candidates[-1].statement.keyword)
        if (is_keyword_used and not self.is_resolved) or self.tokens[index + 1].text == "we":
            self.keyword = ""

    def has_value(self) -> bool:
        return self.has_verb and bool(self.candidates) and self.candidates[-1].rank >= _OBJECT

    def has_asserted_result(self) -> bool:
        """Return whether the last candidate is a numeric result that is stated in words or named by a keyword."""
        last = self.candidates[-1].statement if self.candidates and self.candidates[-1].rank >= _RESULT else None
        return last is not None and (bool(last.keyword) or not last.is_equation) and not math.isnan(last.value)


def _read_term_at(text: str, tokens: list[Token], index: int, context_rank: int) -> Term | None:
    kind, lexeme, _, end = tokens[index]
    following = tokens[index + 1]
    if kind == "word":
        # A plain word is a variable only where it is an operand.
        is_term = context_rank == _RESULT and (following.kind in _ARITHMETIC or tokens[index - 1].kind == "=")
        is_term = is_term or following.kind in ("^", "superscript")
    elif kind == "name":
        is_article = lexeme in ("a", "A", "I") and following.kind in ("word", "hedge", "determiner", "label")
        is_term = not is_article
    elif kind == "-":
        previous, is_spaced = tokens[index - 1], text[end : end + 1] == " "
        is_hyphen = previous.end == tokens[index].start and previous.kind in ("word", "name")
        is_bullet = text[max(tokens[index].start - 9, 0) : tokens[index].start].rstrip(" ").endswith("\n")
        is_dash = is_spaced and (is_bullet or context_rank != _RESULT)
        is_term = not is_hyphen and not is_dash and following.kind != "word"
    elif kind == "(":
        is_term = context_rank == _RESULT or index == 0
    elif kind == "+":
        is_term = context_rank == _RESULT and following.kind == "number" and following.start == end
    else:
        is_term = kind in OPERANDS or (lexeme.lower() in ("negative", "minus") and context_rank == _RESULT)
    return read_term(tokens, index) if is_term else None


def _rank_term(text: str, tokens: list[Token], index: int, term: Term, context_rank: int) -> float:
    following = tokens[term.next_index]
    if tokens[index - 1].kind in _ARITHMETIC or text.startswith(_PRECISION_SUFFIXES, term.end):
        return _MENTIONED
    if math.isnan(term.value):
        return context_rank if context_rank == _RESULT or tokens[index].kind in ("digits", "number") else _MENTIONED
    if text.startswith(("st", "nd", "rd", "th"), term.end) or (following.kind == "-" and following.start == term.end):
        return min(context_rank, 0.5)  # 7th, 10-minute
    if tokens[index].kind == "number_word":
        is_idiom = term.value == 1 and following.kind != "end" and following.text != "."
        if is_idiom or following.text == "of":
            return _MENTIONED
        return context_rank if context_rank == _RESULT else context_rank / 4
    return context_rank + 0.5 * (_MENTIONED < context_rank < _RESULT and text.endswith("$", 0, term.start))


def _is_one_of_several(tokens: list[Token], index: int, term: Term) -> bool:
    """Return whether `term` is a bound, or starts a list, range or alternative: `> 2`, `2, 3`, `5 to 6`, `2 or 3`."""
    if tokens[index - 1].kind == "bound":
        return True
    separator, next_index = tokens[term.next_index].text, term.next_index + 1
    if tokens[term.next_index].kind == "number" and tokens[max(term.next_index - 2, index)].start < term.end:
        return True  # 2 hours 30 minutes
    if separator not in (",", "and", "or", "to") or tokens[term.next_index - 1].end != term.end:
        return False
    if tokens[next_index].text == tokens[index - 2].text and tokens[next_index + 1].kind == "=":
        next_index += 2
    other = read_term(tokens, next_index) if tokens[next_index].kind in OPERANDS else None
    if other is None or math.isnan(other.value):
        return False
    has_unit = tokens[other.next_index - 1].end != other.end
    if separator in (",", "and") and (has_unit or tokens[other.next_index].text in ("of", "on", "for")):
        return False
    return separator != "or" or not is_restatement(term.value, other.value)


def is_restatement(value: float, other: float) -> bool:
    """Return whether `other` equals `value` up to rounding, or as a percentage."""
    return any(math.isclose(value * scale, other, rel_tol=0.01) for scale in (1, 100))
