"""Separates a completion's reply from its reasoning, and from new problems that the model generates after it."""

import re
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

from .reasoning import mask_reasoning
from .spans import find_marked_answer

_NEW_TURN = re.compile(
    r"[\n.][ \t#*\[]{0,8}+(?:(?:new |next |another |follow-up )?(?:question|problem|exercise|example(?= \d)|q)"
    r"(?: ?#?[0-9]{1,3}[.:*\n]|\**[:\]\n])|(?:user|human|instruction)\**:)"
)
_END_OF_TURN = re.compile(
    r"<(?:\|(?:im_end|im_start|endoftext|end_of_text|eot_id|end|return|user)\|>|/s>|end_of_turn>|turn\|>|\|turn>"
    r"|｜(?:end▁of▁sentence|user)｜>)"
)
_WORD_PROBLEM = re.compile(r"\n[^\n=0-9]{0,300}+[0-9][^\n=?]{0,600}?[.,] (?:how|what)\b[^\n=?]{0,300}+\?")
_HAS_DIGITS = re.compile(r"\s*+[^\n0-9]{0,300}+[0-9]")
_MARKER_KEYWORD = re.compile(r"answer|boxed|####|答案")
_FINAL_MARKER = re.compile(r"final answer|#### ?[-$0-9]")
_HEADING = re.compile(
    r"""\n[ \t]{0,8}+(?P<markup>(?:\#{1,6}\ |\*\*|[\[<【]|[-=]{2,9}\ ){1,2})?
    (?P<title>[^\W\d_]{2,20}+(?:[ -][^\W\d_]{2,20}+){0,2}+)
    (?P<index>\ ?(?:\#?[0-9]{1,3}+(?:\.[0-9]{1,2})?|\(?[a-z]\)|[a-z]\b))?
    (?:\**[:：]|(?(markup)(?:[\]>】.*\n]|\ [-=])|(?(index)[.)\n]|(?!))))""",
    re.VERBOSE,
)
# Headings that start a section of the same reply, and not a new problem.
_SECTION_TITLE = re.compile(
    r"\b(?:step|case|method|approach|attempt|check|verif|confirm|solution|answer|final|expla|note|correct|conclu"
    r"|summar|reason|result|proof|option|choice|wait|hmm|but\b|so\b|then\b|now\b|however|therefore|thus|alternat"
    r"|actually|edit|update|revis|recalc|let\b|we\b|why\b|total)"
)
_QUESTION = re.compile(r"\b(?:how|what|which|who|when|where)\b[^\n=?]{0,300}+\?|？")
_INSTRUCTION = re.compile(
    r"(?:^|[.:,*] )\s*(?:compute|find|calculate|solve|determine|evaluate|simplify|convert|write|add|name)\b", re.M
)
_SOLUTION_LABEL = re.compile(r"\n[ \t#*\[]{0,8}+(?:solution|a|response|output)\**[:\]\n]")
RETRACTION = re.compile(
    r"\b(?:actually,|correction|oops|(?:made an?|my) (?:mistake|error)"
    r"|(?:is|was|'s) (?:wrong|incorrect|not (?:right|correct)))"
)
_BOX_TOKENS = {"<|begin_of_box|>": r"\boxed{", "<|end_of_box|>": "}"}
"""GLM's special tokens around a final answer. Their replacements are padded, so that offsets do not change."""
_MAX_TURNS = 4
_MAX_HEADINGS = 16
_MAX_PROBLEM_LENGTH = 600


class Reply(NamedTuple):
    """The range `text[start:end]` of a completion whose reasoning is masked."""

    text: str
    lowered: str  # `text` in lower case, with the same offsets.
    start: int
    end: int
    truncated: bool
    needs_conclusion: bool = False
    """Whether the range may only restate the problem, so that a value is a claim only in a concluding sentence."""

    """Return the first truthy result of `read` on the text before each new problem, and then on the entire reply."""


def read_reply[T](text: str, truncated: bool, read: Callable[[Reply], T | None]) -> T | None:
    """Apply `read` to the text before each new problem, then to the entire reply. Return its first result."""
    for token, latex in _BOX_TOKENS.items():
        text = text.replace(token, latex.rjust(len(token)))
    text, lowered = mask_reasoning(text, truncated)
    start = len(text) - len(text.lstrip())
    end = min(len(text), len(text.rstrip()) + 1)
    if start >= end:
        return None
    if stop := _END_OF_TURN.search(lowered, start + 1, end):
        end, truncated = stop.start(), False
    turns = list(islice(_NEW_TURN.finditer(lowered, start, end), _MAX_TURNS))
    if problem := _find_problem_after_answer(text, lowered, start, turns[0].start() if turns else end):
        turns = [problem, *turns]
    for turn in turns:
        # If no digits follow the heading, the text before it may just list the inputs of the original problem.
        needs_conclusion = not _HAS_DIGITS.match(text, turn.end(), end)
        if result := read(Reply(text, lowered, start, turn.start() + 1, False, needs_conclusion)):
            return result
    return read(Reply(text, lowered, start, end, truncated))


def _find_problem_after_answer(text: str, lowered: str, start: int, end: int) -> re.Match[str] | None:
    """Find the first problem that follows a marked answer, with or without a heading."""
    keyword = _MARKER_KEYWORD.search(lowered, start, end)
    if keyword is None or lowered.find("\n", keyword.end(), end - 1) < 0:
        return None
    headings = islice(_HEADING.finditer(lowered, keyword.end(), end), _MAX_HEADINGS)
    problems = [heading for heading in headings if _starts_problem(lowered, start, heading)]
    if lowered.find("?", keyword.end(), end) >= 0:
        problems += islice(_WORD_PROBLEM.finditer(lowered, keyword.end(), end), _MAX_TURNS)
    for problem in sorted(problems, key=re.Match.start):
        if find_marked_answer(text, lowered, start, problem.start(), truncated=False):
            return problem
    return None


def _starts_problem(lowered: str, start: int, heading: re.Match[str]) -> bool:
    body = lowered[heading.end() : heading.end() + _MAX_PROBLEM_LENGTH]
    if keyword := _MARKER_KEYWORD.search(body):
        body = body[: keyword.start()]
    if _SECTION_TITLE.search(heading["title"]) or RETRACTION.search(body):
        return False
    has_question = bool(_QUESTION.search(body) or _SOLUTION_LABEL.search(body))
    if _FINAL_MARKER.search(lowered, start, heading.start()):
        return has_question or bool(heading["index"] or _INSTRUCTION.search(body))
    # A reply may divide its solution into "Part 1", "Part 2", with an interim answer in each.
    if heading["index"] and re.search(rf"{re.escape(heading['title'])} ?[#(]?[1a]\b", lowered[start : heading.start()]):
        return False
    return has_question or bool(heading["index"] and _INSTRUCTION.search(body))
