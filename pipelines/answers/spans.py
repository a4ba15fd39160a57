r"""Locates the last answer of any type that has a marker, such as a box (`\boxed{}`) or "the answer is"."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .prose import find_sentence_end, is_remark
from .statements import MAX_SENTENCE_LENGTH

MAX_ATTEMPTS = 32
"""The maximum number of occurrences of one marker to examine, starting from the last. This bounds the running time."""

BOX = re.compile(r"(?:boxed|fbox)\s{0,2}(\{|(?<=\s)(?=[-0-9]))")
FIELD = re.compile(
    r"""(?:answer|"result)\\?["']\s{0,9}:\s{0,9}+(?:\{\s{0,20}+"value":\s?)?+
    (?:"((?:[^"\\]|\\.){0,999}+)" | '([^']{0,999}+)' | \{([^{}]{0,999}+)\} | (\[[^]]{0,999}+\])
      | ([^\n"']{1,200}?)(?=,[\s"]|\}|\n))""",
    re.I | re.VERBOSE,
)
TAG = re.compile(r"(?<=[<_])answer>([^<]{0,4000}+)</", re.I)
ANSWER_PHRASE = re.compile(
    r"(?:answer|final (?:number|result|value))(?: to (?:the|this|your) \w++)?[*_}]{0,3}"
    r"(?:(?P<verb>,? (?:is|(?:should|must|will|would) be)\b[ *_]{0,3}:?)"
    r"| ?[:=]|[ \t]*+(?=\n))[\s*_}]{0,40}+",
    re.I,
)
PLACEHOLDER = re.compile(r"(?:[\s{}?.]|\\(?:text|q?quad|[lc]?dots|phantom\{[^{}]*+\}|\W)|your|final|answer)*+")
MATH_GROUP = re.compile(
    r"\$\$([^$]{1,999}+)\$\$|(?<!\\)\$((?:[^$\\\n]|\\.){1,999}+)\$(?![0-9])|\\\((.{1,999}?)\\\)|\\\[(.{1,999}?)\\\]",
    re.S,
)
_OTHER_PHRASE = re.compile(r"(?:answers(?: are\b:?|:)|答案(?:是|为)?[:：]?)[\s*]{0,40}+", re.I)
_BRACE = re.compile(r"[{}]")
_HASHES = re.compile(r"####[ \t]*+([^\n#]{1,200}+)\s*+\Z")
_LIST_SEPARATOR = re.compile(r"\s?(?:,|,? ?(?:and|or)\b)\s?")
_BOX_SEPARATOR = re.compile(
    r"(?:[\s$]|\\[][(), ]|\\q?quad)*+(?:,|,? ?(?:\\text\{ ?)?(?:and|or)(?: ?\})?)"
    r"(?:[\s$]|\\[][(), ]|\\q?quad)*+(?:[a-z](?:_\w)? ?= ?)?\\"
)
_REMARK = re.compile(
    r"(?:(?:in)?correct|right|wrong|not|indeed correct|consistent|reasonable|valid|rounded|given|based|as follows"
    r"|in the|an? (?:integer|number|fraction)|one of|among)\b",
    re.I,
)


class Span(NamedTuple):
    start: int
    end: int
    text: str
    """The answer. It equals the completion's `[start:end]` unless it was normalized or joined from several parts."""
    is_delimited: bool = False
    """Whether a box, a field, a tag or math delimiters enclose the answer, so that it contains no prose."""


def make_span(text: str, start: int, end: int, is_delimited: bool = False) -> Span | None:
    """Return the span of `text[start:end]` without surrounding white space, emphasis and final punctuation."""
    content = text[start:end].lstrip(" \t\n*`")
    start = end - len(content)
    content = content.rstrip(" \t\n*`.,;。")
    return Span(start, start + len(content), content, is_delimited) if content else None


def find_closing_brace(text: str, start: int, end: int) -> int | None:
    """Return the index of the brace that closes the group whose content begins at `start`."""
    depth = 1
    for brace in _BRACE.finditer(text, start, min(end, start + MAX_SENTENCE_LENGTH)):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.start()
    return None


def find_marked_answer(
    text: str, lowered: str, start: int, end: int, truncated: bool, accept: Callable[[Span], object] = bool
) -> Span | None:
    """Return the last marked answer in `text[start:end]` that is delimited or for which `accept` returns true."""
    best, lower_bound = None, start
    for keyword, read in _READERS:
        for position in find_backwards(lowered, keyword, lower_bound, end):
            span = read(text, start, position, end, truncated)
            if span and (span.is_delimited or accept(span)):
                best, lower_bound = span, span.end
                break
    return best


def read_math_groups(text: str, start: int, end: int) -> Span | None:
    """Return the formula that begins at `start`, joined with any that continue it as a list."""
    groups: list[Span] = []
    while (group := MATH_GROUP.match(text, start, end)) and (
        span := make_span(text, *group.span(group.lastindex or 0), is_delimited=True)
    ):
        groups.append(span)
        separator = _LIST_SEPARATOR.match(text, group.end(), end)
        start = separator.end() if separator else group.end() + 1 if group[0].endswith(",$") else end
    return _join_spans(groups) if groups else None


def read_boxes(text: str, start: int, position: int, end: int) -> list[Span]:
    """Return the box whose command name is at `position`, preceded by any that form a list with it."""
    boxes: list[Span] = []
    for index in find_backwards(text, "boxed", max(start, position - MAX_SENTENCE_LENGTH), position + len("boxed")):
        span = _read_box_content(text, index, end)
        if span is None or (boxes and not _BOX_SEPARATOR.fullmatch(text, text.index("}", span.end) + 1, position)):
            break
        boxes.append(span)
        position = index
    return boxes[::-1]


def find_backwards(text: str, keyword: str, start: int, end: int) -> Iterator[int]:
    """Yield the offsets of the last MAX_ATTEMPTS occurrences of `keyword` in `text[start:end]`, last first."""
    for _ in range(MAX_ATTEMPTS):
        if (end := text.rfind(keyword, start, end)) < 0:
            return
        yield end


def _join_spans(spans: list[Span]) -> Span:
    return Span(spans[0].start, spans[-1].end, ", ".join(dict.fromkeys(span.text for span in spans)), True)


def _read_box_content(text: str, position: int, end: int) -> Span | None:
    match = BOX.match(text, position, end)
    right = find_closing_brace(text, match.end(), end) if match and match[1] else None
    if match is None or right is None or PLACEHOLDER.fullmatch(text, match.end(), right):
        return None
    return make_span(text, match.end(), right, is_delimited=True)


def _read_box(text: str, start: int, position: int, end: int, truncated: bool) -> Span | None:
    if text.startswith("fbox", position):
        return _read_box_content(text, position, end)
    boxes = read_boxes(text, start, position, end)
    return _join_spans(boxes) if boxes else None


def _read_hashes(text: str, start: int, position: int, end: int, truncated: bool) -> Span | None:
    """Read `#### answer` on the last line. On an earlier line it is a Markdown heading, unless a number follows."""
    line_end = text.find("\n", position, end)
    is_number = line_end > 0 and re.fullmatch(r"#### ?[-$0-9.,/]+\s*", text[position:line_end])
    match = _HASHES.match(text, position, line_end if is_number else end)
    return make_span(text, *match.span(1)) if match and (is_number or not truncated) else None


def _read_field(text: str, start: int, position: int, end: int, truncated: bool) -> Span | None:
    match = FIELD.match(text, position, end) or TAG.match(text, position, end)
    span = match and make_span(text, *match.span(match.lastindex or 0), is_delimited=True)
    if span is None or "boxed" in span.text:
        return None
    return span._replace(text=span.text.replace("\\\\", "\\")) if match and match.re is FIELD else span


def _read_phrase(text: str, start: int, position: int, end: int, truncated: bool) -> Span | None:
    match = ANSWER_PHRASE.match(text, position, end) or _OTHER_PHRASE.match(text, position, end)
    if match is None or match.end() == end or is_remark(text, start, position, match.end()):
        return None
    right = find_sentence_end(text, match.end(), end)
    if text[right - 1] == "?" or "boxed" in text[match.end() : right] or _REMARK.match(text, match.end(), right):
        return None
    if formulas := read_math_groups(text, match.end(), end):
        return formulas
    is_unfinished = truncated and right == end and text[end - 1] not in ".!\n"
    return None if is_unfinished else make_span(text, match.end(), right)


_READERS = (
    ("boxed", _read_box),
    ("fbox", _read_box),
    ("####", _read_hashes),
    ("answer", _read_field),
    ("answer", _read_phrase),
    ("答案", _read_phrase),
)
