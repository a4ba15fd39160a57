"""Reads a free-text answer from a reply, and matches it against an accepted answer."""

import re
import unicodedata

from .notation import unwrap_text
from .prose import iter_sentences, iter_sentences_backwards
from .replies import Reply
from .spans import Span, find_marked_answer, make_span

_WORD = re.compile(
    r"(?<![\w.])-?[0-9]+(?:[.,][0-9]+)*(?!\w)|[\u3040-\u9fff]"
    r"|(?:[^\W_\u3040-\u9fff]|(?<=\w)['’.](?=\w))+[+#]*"
)
_ARTICLES = frozenset({"a", "an", "the"})
_BOOLEANS = {"yes": True, "true": True, "no": False, "false": False, "not true": False}
_LEADING_BOOLEAN = re.compile(
    r"\A\W*(?:(?:so|therefore|thus|hence|actually|(?:in )?conclusion|verdict)[\s,:*\"]+)?"
    r"(yes|no|true|false)\b(?! (?!(?:because|since|it|they|he|she|we|you|I|the|this|that|there)\b)[a-z])",
    re.I,
)
_PREDICATE_BOOLEAN = re.compile(
    r"(?:\b(?:is|so|therefore|thus)|'s)[\s,:*\"]+(yes|no|(?:not )?true|false)(?:\W*\Z|\W+(?:because|since)\b)", re.I
)
_CONCLUSION = re.compile(r"\W*(?:so|therefore|thus|hence|in (?:conclusion|summary|short)|actually)\b(?!,? if\b)", re.I)
_INITIAL_PERIOD = re.compile(
    r"(?<=\b[A-Z])(?<![0-9] .)\.(?= [A-Z])(?! (?:It|The|This|That|They|He|She|So|In|Its|Answer|A |I )\b)"
)
_PLAN = re.compile(
    r"\W*(?:let(?:'s| me| us)|to (?:find|answer|determine|solve)|first,|we need|i need|step |okay|hmm)", re.I
)
_PREAMBLE = re.compile(r"(?:sure|certainly|of course|(?:great|good) question)\W*|#+ .*", re.I)
_REFUSAL = re.compile(
    r"\bI(?:'m| am)? ?(?:do not|don't|cannot|can't|not sure|unable|have no)\b|\bcannot be determined", re.I
)
# Matches the text before a predicate that is in an indirect question, or in the same clause as a refusal.
_UNASSERTED_PREFIX = re.compile(
    rf"(?:(?:\bwhether|(?<=[a-z] )if)\b(?:,[^,]*,)?|{_REFUSAL.pattern})"
    r"""(?:["“][^"“”]*["”]|[.,](?=[0-9])"""
    r"""|(?!\b(?:so|therefore|thus|hence|then|but|and (?:it|the (?:answer|statement)))\b)[^.!?\n,;:—"“])*\Z""",
    re.I,
)
_ANSWERED_QUESTION = re.compile(r"\banswer (?:as )?to\b[\w ]*?\b(?:whether|if)\b", re.I)
_SUBORDINATE_CLAUSE = re.compile(
    r",? (?:because|since|although|though|whereas|while|which|rather than|unlike)\b|, not\b"
)
_EXCLUDING_PREFIX = re.compile(
    r"(?:(?:\bnot|n['’]t|\bnever)\b(?:(?! (?:is|are|was|were) )[^,;:])*"
    r"|\b(?:(?:close|next|similar|compared|opposed) to|(?:km|kilomet\w+|miles|far|away|different|apart) from)"
    r"(?: the)?\W+)\Z"
)
_EXCLUDING_SUFFIX = re.compile(
    r"\W* (?:is|are|was|were|does|do|did)(?: not|n['’]t| never)\b|(?:, [\w ]{1,30}?){1,9},? or "
)
_APPOSITION = re.compile(r"\b(?:city|town|state|country|island) of\W+\Z")
_MAX_PREFIX_LENGTH = 200
_COPULAS = frozenset({"is", "are", "was", "were", "be", "it's", "that's"})
_FUNCTION_WORDS = _COPULAS | {"called", "named", "in", "on", "at", "by", "as", "from", "to", "for", "with", "so"}
_EXCLUDING_WORDS = frozenset({"or", "nor", "than", "near", "either"})


def normalize_text(text: str) -> tuple[str, ...]:
    """Return the words of `text` without case, accents, punctuation and articles; with no words, `(text.strip(),)`."""
    return tuple(_normalize_word(word[0]) for word in _find_content_words(_to_plain_text(text))) or (text.strip(),)


def _find_content_words(text: str) -> list[re.Match[str]]:
    """Return the words of `text` except articles. The last word, and the "A" of "vitamin A is", are always kept."""
    words = list(_WORD.finditer(text))

    def is_article(index: int) -> bool:
        if index == len(words) - 1 or words[index][0].lower() not in _ARTICLES:
            return False
        return not (index and words[index][0] == "A" and words[index + 1][0].islower())

    return [word for index, word in enumerate(words) if not is_article(index)]


def parse_boolean(text: str) -> bool | None:
    """Return the value of a text that is only `yes`, `no`, `true` or `false`."""
    return _BOOLEANS.get(" ".join(normalize_text(text)))


def read_boolean(reply: Reply) -> Span | None:
    """Return the span of the reply's `yes`, `no`, `true` or `false`."""
    text, lowered, start, end, truncated, _ = reply

    def is_boolean_claim(span: Span) -> bool:
        return bool(_find_boolean(text, span.start, span.end)) and _is_asserted(text[start : span.start])

    marked = find_marked_answer(text, lowered, start, end, truncated, is_boolean_claim)
    if marked:
        return marked if parse_boolean(marked.text) is not None else _find_boolean(text, *marked[:2]) or marked
    first = next(iter_sentences(text, start, end))
    last = first if truncated else next(iter_sentences_backwards(text, start, end), first)
    # A leading yes or no wins ("No. The opposite is true."), unless the last sentence concludes or starts with one.
    is_last_decisive = _CONCLUSION.match(text, *last) or _LEADING_BOOLEAN.match(text[slice(*last)])
    if _LEADING_BOOLEAN.match(text[slice(*first)]) and not is_last_decisive:
        return _find_boolean(text, *first)
    return _find_boolean(text, *last) or _find_boolean(text, *first)


def read_text(reply: Reply) -> Span | None:
    """Return the marked answer; otherwise a concluding last sentence; otherwise the reply's first sentence."""
    text, lowered, start, end, truncated, _ = reply
    masked = _INITIAL_PERIOD.sub(" ", text)  # Mask initials, so that "J. K. Rowling" is one sentence.
    span = find_marked_answer(masked, lowered, start, end, truncated)
    if span is None and (sentence := _find_answer_sentence(reply._replace(text=masked))):
        span = make_span(masked, *sentence)
    if span and span.text == masked[span.start : span.end]:
        span = span._replace(text=text[span.start : span.end])
    return None if span is None or span.text.endswith("?") or _REFUSAL.search(span.text) else span


def match_text(claim: Span, accepted: str) -> bool:
    """Return whether `claim` equals `accepted` after normalization, or its main clause asserts that phrase."""
    expected = normalize_text(accepted)
    if normalize_text(claim.text) == expected:
        return True
    clause = _SUBORDINATE_CLAUSE.split(_to_plain_text(claim.text).rpartition(" but ")[2], maxsplit=1)[0]
    words = _find_content_words(clause)
    normalized = [_normalize_word(word[0]) for word in words]
    return any(
        tuple(normalized[index : index + len(expected)]) == expected
        and _is_standalone_phrase(clause, words, index, index + len(expected))
        for index in range(len(words))
    )


def contains_text(text: str, accepted: str) -> bool:
    """Return whether the words of `accepted` occur anywhere in `text`."""
    return f" {' '.join(normalize_text(accepted))} " in f" {' '.join(normalize_text(text))} "


def _to_plain_text(text: str) -> str:
    """Remove LaTeX wrappers, compose accents, and join initials, so that "J. K." is one word like "J.K."."""
    return re.sub(r"(?<=\b[A-Z]\.) (?=[A-Z]\.)", "", unicodedata.normalize("NFC", unwrap_text(text)))


def _find_boolean(text: str, start: int, end: int) -> Span | None:
    sentence = text[start:end]
    predicates = (
        match
        for match in _PREDICATE_BOOLEAN.finditer(sentence)
        if "?" not in match[0] and _is_asserted(sentence[: match.start(1)])
    )
    match = _LEADING_BOOLEAN.match(sentence) or next(predicates, None)
    return match and make_span(text, start + match.start(1), start + match.end(1))


def _is_asserted(prefix: str) -> bool:
    """Return False if the value that follows `prefix` is part of an indirect question or of a refusal."""
    prefix = prefix[-_MAX_PREFIX_LENGTH:].rstrip(' \n,:*"')
    return not _UNASSERTED_PREFIX.search(_ANSWERED_QUESTION.sub("", prefix))


def _normalize_word(word: str) -> str:
    if word[-1].isdigit():
        return word.replace(",", "").casefold()
    # Remove only the combining marks U+0300 to U+036F. In scripts such as Devanagari, marks distinguish words.
    return re.sub(r"[\u0300-\u036f'’.]", "", unicodedata.normalize("NFKD", word)).casefold()


def _find_answer_sentence(reply: Reply) -> tuple[int, int] | None:
    text, _, start, end, truncated, _ = reply
    last = None if truncated else next(iter_sentences_backwards(text, start, end), None)
    if last and _CONCLUSION.match(text, *last):
        return last
    for left, right in iter_sentences(text, start, end):
        if _PLAN.match(text, left, right):
            break  # The reply reasons first, so its answer comes last.
        if not _PREAMBLE.fullmatch(text, left, right):
            return None if truncated and right == end and text[end - 1] not in ".!\n" else (left, right)
    return last


def _is_standalone_phrase(clause: str, words: list[re.Match[str]], start: int, end: int) -> bool:
    """Return False if `words[start:end]` is part of a longer name, is negated, or is one of several alternatives."""
    is_name = not words[start][0][0].islower()
    before = words[start - 1][0] if start else ""
    after = words[end][0] if end < len(words) else ""
    if {before.lower(), after.lower()} & _EXCLUDING_WORDS or before == "and":
        return False
    if after == "and" and not "".join(word[0] for word in words[end + 1 : end + 2]).islower():
        return False
    prefix = clause[: words[start].start()][-_MAX_PREFIX_LENGTH:]
    if _EXCLUDING_PREFIX.search(prefix) or _EXCLUDING_SUFFIX.match(clause, words[end - 1].end()):
        return False
    gap_before = clause[words[start - 1].end() : words[start].start()] if before else ":"
    gap_after = clause[words[end - 1].end() : words[end].start()] if after else "."
    # In a clause without a copula, the preceding word is more likely its verb than part of a longer noun phrase.
    is_object = start > 1 and _COPULAS.isdisjoint(prefix.lower().split())
    is_new_phrase = is_name or is_object or gap_before.strip() in _ARTICLES
    is_introduced = before.lower() in _FUNCTION_WORDS or (is_new_phrase and before.islower() and before != "of")
    is_introduced = is_introduced or bool(_APPOSITION.search(prefix))
    is_subject = "," in gap_before and (after in _COPULAS or (before.isdecimal() and words[start][0].isdecimal()))
    is_followed = after in _FUNCTION_WORDS or after == "not" or (is_name and after.islower() and after != "of")
    starts_phrase = is_introduced or is_subject or bool(set(gap_before) & set(':*"“')) or before in ("是", "为")
    return starts_phrase and (is_followed or gap_after.strip() not in ("", "-", "/"))
