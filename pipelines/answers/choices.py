"""Reads the option letters that a reply selects in a multiple-choice task."""

import re

from .notation import unwrap_text
from .prose import is_remark, iter_sentences_backwards
from .replies import Reply
from .spans import MAX_ATTEMPTS, Span

# The markup, quotes and brackets that may precede and follow an option letter.
_OPENING = r"""(?:[\s*_$"'`(\[{<（>✅✔️👉]|\\[(\[]|\\(?:text[a-z]{0,2}|math[a-z]{2}|boxed)\s?\{){0,24}+"""
_CLOSING = r"""(?:[*_$"'`)\]}>）]|\\[)\]]){0,8}+"""
# Several letters in alphabetical order that end a line: "AC", "A C".
_LETTER_RUN = r"(?=[A-J]\ ?[A-J])" + "".join(rf"(?:{letter}\ ?)?" for letter in "ABCDEFGHIJ") + r"(?=[*.]*(?:\n|\Z))"
_LETTERS = rf"""
    {_OPENING}(?:(?i:option|choice|letter|statement)s?\ {_OPENING})?
    (?P<letters>
        (?:(?<=\{{)[A-J]{{2,6}}(?=\}})|{_LETTER_RUN}|[A-Z]|(?<=[({{"])[a-j](?=[)}}"])|[a-j](?=\)|\.?\s*\Z))
        (?![A-Za-z0-9^]|['’][a-z]|-\w|\.[A-Z]|\ ?[=+])
        (?<!(?=[AI]\ (?!(?:because|since|as|and|or|is|which|with|for)\b)[a-z0-9]).)
        (?:{_CLOSING}\ ?(?:[,/&]|,?\ ?(?:and|or)\b){_OPENING}[A-J](?![A-Za-z0-9'’])
           (?!{_CLOSING}\ (?!and\b|or\b|because\b|since\b)[a-z])){{0,9}}
    )"""
_MARKED = re.compile(
    rf"""(?:\\(?:boxed|fbox)\s?|\#\#\#\#(?=\ ?\(?[A-J]\)?\s*\Z)|<answer>|(?:答案|故选|选择)(?:是|为|选项)?[:：]?
      |(?i:\b(?:answers?|ans|(?:correct|best|right|final|closest|my|appropriate|accurate|likely)
                \ (?:option|choice|letter|response|statement|one)s?|choice(?=["'*]*:))
        (?:\ (?:choice|option|letter|here))?(?:\ (?:to|for|from|among)\ [^\n.:]{{1,60}}?)?["'*_}}]{{0,3}}
        (?:,?\ (?:is|are|(?:should|must|will|would|seems\ to|appears\ to)\ be)\b
            (?:,?\ (?:therefore|thus|then|likely|most\ likely|probably|clearly|indeed|actually|still),?)?[\ *_]{{0,3}}:?
          |\ ?[:=：]|\ [-–—](?=\ )|[\ \t]*+(?=\n)))
      |(?i:\bI(?:'d|'ll|\ would|\ will)?\ (?:choose|pick|select|go\ with))
      |(?i:\b(?:wait|actually|correction|oops|sorry)\b[^\n]{{0,80}}?\b(?:it(?:'s|\ is|\ (?:should|must)\ be)|I\ meant))
        (?={_OPENING}[A-J](?:[*).!]|\s*\Z))
    ){_LETTERS}""",
    re.VERBOSE,
)
_CALLED_CORRECT = re.compile(
    rf"""(?:(?i:option|choice|answer)\ \(?|\(|\*\*|\b(?i:so|thus|hence)\ |(?<![^\n.,])\ ?)(?P<letters>[A-J]){_CLOSING}
    \ (?:is|must\ be|would\ be)\ (?:the\ )?(?:correct|right|best|answer)\b""",
    re.VERBOSE,
)
_FALSE_OPTION = re.compile(
    rf"(?i:the\ (?:only\ )?(?:incorrect|false|wrong)\ (?:answer|option|choice|statement)\ is:?){_LETTERS}", re.VERBOSE
)
"""Matches an answer to "Which statement is false?". It is used only if the reply selects no other option."""
_LEADING = re.compile(rf"{_LETTERS}(?:\)|{_CLOSING}(?:[.:,]|\ [-–—]|[ \t]*+(?:\n|\Z)))", re.VERBOSE)
_OPTION_LINE = re.compile(r"^[ \t*-]{0,8}+\(?([A-J])[).:]", re.M)
_MENTION = re.compile(
    r"(?:(?<![\w)])\((?=[A-J]\))|\*\*(?=[A-J][*).:])|\b(?i:option|choice) |(?<![^\s*])(?=[A-J]\) )"
    r"|\b(?:is|be|it's):?\s++(?=[A-J](?:\.|\s*\Z)))(?P<letters>[A-J])\b"
)
_NEGATION = re.compile(r"\b(?:not|incorrect|wrong|false|eliminat|rules? out|ruled out)|n't", re.I)
_BARE_CHOICE = re.compile(
    r"(?i:option |choice )?(?:\(?([A-Za-z])\)?\.?|\(?([A-Z])\) \S.*|([A-J])[.:] \S.*|([A-J](?:, ?[A-J])+))", re.S
)
_LETTER = re.compile(r"(?<![\\A-Za-z])(?:[A-Z]+|[a-z])(?![A-Za-z])")
_MAX_SEARCH_LENGTH = 20_000


def parse_letters(text: str) -> str | None:
    """Return the sorted upper-case letters of a text that is only a choice (`B`, `(b)`, `B) otter`, `A, C`)."""
    plain = unwrap_text(text).strip("*")
    if re.fullmatch(r"[A-J]{2,}", plain) and list(plain) == sorted(set(plain)):
        return plain
    match = _BARE_CHOICE.fullmatch(plain)
    return match and _sort_letters(match[match.lastindex or 0])


def read_choice(reply: Reply) -> Span | None:
    """Return the span of the selected letters, with its `text` sorted and in upper case."""
    # `_MARKED` takes precedence, because "B is correct" also occurs while a reply discusses the options.
    match = _find_last_match(_MARKED, reply) or _find_last_match(_CALLED_CORRECT, reply) or _find_unmarked_choice(reply)
    match = match or (None if reply.truncated else _find_last_match(_FALSE_OPTION, reply))
    return match and Span(*match.span("letters"), _sort_letters(match["letters"]), True)


def _sort_letters(text: str) -> str:
    return "".join(sorted(set("".join(_LETTER.findall(text)).upper())))


def _find_last_match(pattern: re.Pattern[str], reply: Reply) -> re.Match[str] | None:
    text, _, start, end, truncated, _ = reply
    for match in list(pattern.finditer(text, start, end))[: -MAX_ATTEMPTS - 1 : -1]:
        is_partial_word = truncated and text[match.start("letters") - 1 : end] in (" A", " I")
        is_question = text[match.end() : end].lstrip(")*").startswith("?")
        if not (is_partial_word or is_question or is_remark(text, start, match.start(), match.end())):
            return match
    return None


def _find_unmarked_choice(reply: Reply) -> re.Match[str] | None:
    """Match an option letter that starts the reply, or else the only letter of the last sentence that has any."""
    text, _, start, end, truncated, _ = reply
    lists_options = len(set(_OPTION_LINE.findall(text[start : min(end, start + _MAX_SEARCH_LENGTH)]))) > 1
    leading = _LEADING.match(text, start, end)
    if leading and not (lists_options and text[leading.end() : end].partition("\n")[0].strip()):
        return leading
    if truncated:
        return None
    for left, right in iter_sentences_backwards(text, start, end):
        mentions = list(_MENTION.finditer(text, left, right)) or [_LEADING.match(text, left, right)]
        if (last := mentions[-1]) is None:
            continue
        is_list_item = lists_options and (_OPTION_LINE.match(text[left:right]) or right < len(text[:end].rstrip()))
        is_ambiguous = len({mention["letters"] for mention in mentions if mention}) > 1
        is_asserted = text[right - 1] != "?" and not _NEGATION.search(text, left, right)
        return last if is_asserted and not (is_list_item or is_ambiguous) else None
    return None
