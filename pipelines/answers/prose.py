"""Splits text into sentences, and reads the closing statement of a reply that has no answer marker."""

import math
import re
from collections.abc import Iterator
from itertools import islice, pairwise

from .statements import MAX_SENTENCE_LENGTH, Statement, read_statement
from .tokens import NUMBER_WORDS

_MAX_SEARCH_LENGTH = 20_000
_MAX_SENTENCES = 400
_MAX_STATEMENTS = 12

_BOUNDARY = re.compile(
    r"""[.!?。\n](?:(?<=[\n。])|[*_"')]{0,3}(?=\s)
        (?<!\b(?:Mr|Ms|Dr|Rs|sq|St)\.)(?<!(?:Mrs|i\.e|e\.g)\.)(?<!approx\.))\s*+""",
    re.VERBOSE,
)
_UNFINISHED_LINE_SUFFIXES = (":", ":**", " is", " are", " be", " of", "=", "\\approx", "approximately", "\\[")
_LIST_MARKER = re.compile(r"[\s#>*_]*+(?:[-+•]\s|(?:step\s)?[0-9]{1,3}[.):](?=[\s*]++\S))?[\s*_]*+", re.I)
# Matches a list item's number. It excludes the "18." of "The answer is 18. It ...", and after a colon all but "1.".
_ITEM_NUMBER = re.compile(r"(?<![a-z] )(?<!is: )(?:(?<!: )(?<!:\*\* )|(?=1\.))[ \t#*]*+[0-9]{1,3}\.\**+[ \t]")
_HAS_VALUE = re.compile(rf"[0-9=π¼-¾]|\\pi|\b(?:is|are|{'|'.join(NUMBER_WORDS)})\b")

# Classifies a sentence by its first words.
_SENTENCE_TYPES = re.compile(
    r"""(?P<verification>(?:(?:now|to|let'?s|let\ (?:me|us)|we|you|can|as|a
            |quick|sanity|also|just|wait|but)[,\ ]+){0,5}(?:(?:double.)?check|verif|confirm)
        |alternative|another\ (?:way|method|approach)|explanation|here'?s\ (?:why|how))
    |(?P<conclusion>(?:so|therefore|thus|hence|consequently|overall|altogether|(?:final\ )?answer|conclusion
        |in\ (?:total|all|conclusion|summary|short)|as\ a\ result)\b|∴)
    |(?P<remark>\(?(?:(?:please\ )?note\b|where\b|remember|keep\ in\ mind|in\ general|confidence
        |for\ (?:example|instance|comparison|reference)|let\ me\ know|(?:i\ )?hope\b|feel\ free
        |if\ you(?:\ (?:have\ any|need|want|would|meant)|'d)
        |(?:this|it|which)\ (?:\w++\ ){0,2}?
            (?:occurs|happens|assumes|matches|agrees|makes\ sense
            |is\ (?:achieved|reached|because|consistent))))
    |(?P<hypothetical>(?:if|had)\b[^\n]{0,200}?\bwould\b)
    |(?P<restatement>\(|(?:this|that|which)(?:\ is|'s)|in\ other\ words|equivalently|or\b)
    |(?P<step>(?:now|next|finally|step)\b)""",
    re.I | re.VERBOSE,
)
_PLAN = re.compile(  # Announces a calculation that is still to be done.
    r"\b(?:we|to|can|will|then|now|let'?s),? (?:multiply|divide|add|subtract|substitute|plug|calculate)\b", re.I
)
_CONTINUATION = re.compile(
    r"[0-9=]|\b(?:now|next|then|step|finally|however|but|wait|substitut|plug|calculat|solv|find|we )", re.I
)
# If a conclusion without a statement matches this pattern, an earlier equation without a unit is not the claim.
_NEGATION_OR_DIGIT = re.compile(r"(?:\bnot?|n't|cannot)\b|[0-9]")
_DISTRACTOR = re.compile(r"\b(?:wrong|incorrect|other|tempting|naive) \Z", re.I)
_UNIT = re.compile(r" [a-z\\]")
_ANNOUNCEMENT = re.compile(r"(?:[\w,*]++ ){0,3}\**+(?:answer|final number)\b[^=]*\Z", re.I)
_REFUSAL = re.compile(
    r"(?:\bnot?|n't|cannot|impossible|unable|insufficient)\b[\w ]{0,24}?"
    r"\b(?:determine|solutions?\b|solve|calculate|information)"
)


def find_sentence_end(text: str, start: int, end: int) -> int:
    """Return the end offset of the sentence that contains the offset `start`."""
    limit = min(end, start + 2 * MAX_SENTENCE_LENGTH)
    return next((stop for _, stop in iter_sentences(text, start, limit)), limit)


def iter_sentences(text: str, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Yield the (start, end) offsets of sentences. A line break ends one, unless the line is unfinished."""
    for match in _BOUNDARY.finditer(text, start, end):
        stop, next_start = match.span()
        if text[stop] == "\n":
            line = text[max(start, stop - 20) : stop].rstrip()
            is_unfinished = line.endswith(_UNFINISHED_LINE_SUFFIXES) or (line.endswith(",") and stop - start < 20)
            if is_unfinished or line == "$$" or text.startswith(("=", "&", "≈"), next_start):
                continue
        elif stop - start < 8 and _ITEM_NUMBER.match(text, start, end) and next_start < end:
            continue
        else:
            stop += 1
        yield start, stop
        start = next_start
    if start < end:
        yield start, end


def iter_sentences_backwards(text: str, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Yield sentences from last to first. The text is split lazily, since most claims are in the last sentence."""
    start, width = max(start, end - _MAX_SEARCH_LENGTH), 200
    while start < end:
        left = max(start, end - width)
        # Defer sentences that start within 20 characters of `left` to the next window, which has their context.
        spans = [span for span in iter_sentences(text, left, end) if left == start or span[0] > left + 20]
        yield from reversed(spans)
        end = start if left == start else spans[0][0] if spans else end
        width *= 3


def _classify_sentence(text: str, start: int, end: int) -> tuple[str, int]:
    """Return the sentence's group name in _SENTENCE_TYPES (or ""), and the offset after its list marker."""
    marker = _LIST_MARKER.match(text, start, end)
    content_start = marker.end() if marker else start
    if match := _SENTENCE_TYPES.match(text, content_start, end):
        return match.lastgroup or "", content_start
    return "step" if "step" in text[start:content_start].lower() else "", content_start


def is_distractor(text: str, start: int, position: int) -> bool:
    """Return whether a qualifier such as "wrong" or "other" precedes `position`, as in "a common wrong answer"."""
    return bool(_DISTRACTOR.search(text, max(start, position - 12), position))


def is_remark(text: str, start: int, position: int, end: int) -> bool:
    """Return whether the text from `position` to `end` is a distractor, or is in a remark or a hypothetical."""
    if is_distractor(text, start, position):
        return True
    *_, (left, _) = iter_sentences(text, max(start, position - 200), position + 1)
    return _classify_sentence(text, left, end)[0] in ("remark", "hypothetical")


def find_closing_statement(
    text: str, start: int, end: int, truncated: bool, is_answer: bool = False, needs_conclusion: bool = False
) -> Statement | None:
    """Return the last statement of `text[start:end]`, skipping checks and remarks that follow a conclusion.

    If `truncated` or `needs_conclusion`, it must be a conclusion, a target, or follow a marker (`is_answer`).
    """
    needs_conclusion = needs_conclusion or truncated
    last: Statement | None = None  # The claim, unless an earlier conclusion takes precedence.
    has_later_steps = False  # The derivation continues after the current sentence.
    is_before_check = False  # Only a check or a remark follows the current sentence.
    has_later_prose = False  # Prose follows that may have introduced a further step.
    is_negated = False  # A later conclusion matches _NEGATION_OR_DIGIT.
    statement_count = 0
    for left, right in islice(iter_sentences_backwards(text, start, end), _MAX_SENTENCES):
        sentence_type, content_start = _classify_sentence(text, left, right)
        if left > start and text[left - 1] == "\n" and _is_next_item(text, start, left, right):
            has_later_steps = truncated
            continue
        follows_marker = is_answer and left == start
        if sentence_type == "verification":
            has_later_steps, has_later_prose, is_before_check = False, False, True
            continue
        if sentence_type == "remark" or text[right - 1] == "?":
            is_before_check = is_before_check or (sentence_type == "remark" and last is None)
            continue
        statement = None
        is_unfinished = truncated and right == end and not _ends_sentence(text, end)
        if not has_later_steps:
            statement = _read_sentence(text, content_start, right, follows_marker, is_unfinished)
        if statement:
            is_conclusion = sentence_type == "conclusion" and (is_before_check or not statement.is_equation)
            is_superseded = has_later_prose or (statement.is_incidental and last)
            if statement.is_target or ((follows_marker or is_conclusion) and not is_superseded):
                return statement
            if is_negated and statement.is_equation and not _UNIT.match(text, statement.end):
                return None
            last = statement if last is None or (is_before_check and statement_count < 3) else last
            has_later_steps = sentence_type != "restatement" and _is_new_result(text, start, content_start, statement)
            statement_count += 1
            if statement_count == _MAX_STATEMENTS or (is_before_check and has_later_steps):
                break
        elif truncated and not has_later_steps:
            search_start = max(start, left - _MAX_SEARCH_LENGTH)
            is_repeat = is_unfinished and text[content_start:right] in text[search_start:left]
            is_closing = is_repeat or (is_unfinished and _ANNOUNCEMENT.match(text, content_start, right))
            has_later_steps = not is_closing and bool(_CONTINUATION.search(text, left, right))
            has_later_prose = has_later_prose or not (is_repeat or text.startswith(("This", "That"), content_start))
        elif last is None and not has_later_steps:
            if _REFUSAL.search(text, content_start, right):
                return None
            is_negated |= sentence_type == "conclusion" and bool(_NEGATION_OR_DIGIT.search(text, content_start, right))
            needs_conclusion = needs_conclusion or bool(_PLAN.search(text, content_start, right))
        if has_later_steps and sentence_type == "step":
            break  # Any check before this step verifies an intermediate result, not the claim.
    return None if needs_conclusion else last


def _read_sentence(text: str, start: int, end: int, is_answer: bool, is_unfinished: bool) -> Statement | None:
    if not is_answer and not _HAS_VALUE.search(text, start, end):
        return None
    if end - start > MAX_SENTENCE_LENGTH:
        # The window starts inside the sentence, so its first value may be the tail of a longer expression.
        statement = read_statement(text, end - MAX_SENTENCE_LENGTH, end, truncated=is_unfinished)
        return statement if statement and statement.is_result else Statement(math.nan, start, end)
    statement = read_statement(text, start, end, is_answer, is_unfinished)
    if statement and not statement.is_result and _PLAN.search(text, start, statement.start):
        return statement._replace(value=math.nan)  # Its numbers are operands of a later step.
    return statement


def _is_next_item(text: str, start: int, left: int, right: int) -> bool:
    """Return whether `text[left:right]` is only a list number such as "3.", and an earlier line starts with "2. "."""
    number = text[left : right - 1]
    is_item = text[right - 1] == "." and len(number) < 3 and number.isascii() and number.isdigit()
    return is_item and text.rfind(f"\n{int(number) - 1}. ", max(start, left - _MAX_SEARCH_LENGTH), left) >= 0


def _ends_sentence(text: str, end: int) -> bool:
    """Return whether `text[:end]` ends at a sentence boundary. `19.` does not: it may be the start of 19.8."""
    return text[end - 1] in ".!" and not text[end - 2 : end - 1].isdigit()


def _is_new_result(text: str, start: int, sentence_start: int, statement: Statement) -> bool:
    """Return whether `statement` is an equation, has a keyword, or has a number that no earlier sentence contains."""
    if statement.is_equation or statement.keyword:
        return True
    value_text = text[statement.start : statement.end]
    before = text[max(start, sentence_start - _MAX_SEARCH_LENGTH) : sentence_start]
    return all(left[-1:].isdigit() or right[:1].isdigit() for left, right in pairwise(before.split(value_text)))
