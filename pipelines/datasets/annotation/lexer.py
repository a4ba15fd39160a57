"""Split a mix of prose, Markdown, plain formulas and LaTeX into lexemes."""

import functools
import re
from dataclasses import dataclass

LETTER = r"[^\W\d_²³¹⁰-₟¼-¾]"
_OPERATORS = {
    "equation": r"==?|≈|\\(?:approx|equiv)",
    "inequality": r"[<>]=?|[≤≥⩽⩾]|\\(?:[lg]eq?|[lg]t|[lg]eqslant)",
    "power": r"\^|\*\*|[²³]",
    "sum": r"[-+−–±]|\\pm",
    "product": r"[*×·⋅∗]|\\(?:times|cdot)",
    "quotient": r"[/÷]|\\(?:[dt]?frac|div)",
    "root": r"√|\\?sqrt",
    "function": r"!=|≠|\\neq?|\\?(?:sin|cos|tan|log|ln|exp)",
}
OPERATORS = frozenset(_OPERATORS)
COMPARISONS = frozenset({"equation", "inequality"})

_EXPONENT = r"(?: ?\^(?:-?\d|\{-?\d\})|[²³])?"
_COMPOUND_UNIT = (
    rf"(?:[kc]?m|ft|mi|kg|[NJ]|met(?:er|re)s?){_EXPONENT}"
    rf"(?: {{0,8}}/ {{0,8}}(?:s|sec|seconds?|hr?|hour|kg){_EXPONENT})+(?!(?<=[a-z]){LETTER})"
)
_LATEX_TEXT = re.compile(r"(\\(?:text(?:bf|it|rm)?|math(?:rm|bf|it))\{)([^{}\n]{0,80})\}")
_MARKUP = re.compile(
    r"^[ \t]*(?:[-*+•>#]{1,6}|\d{1,2}[.)]|\(?[a-z]\))(?= )"  # A bullet.
    r"|(?<![\w)] )(?<![\w)])\*\*|(?<=[\w)])\*\*(?![\d(])|(?<=[\w)] )\*\*(?! [\d(])"  # Bold, but not x**2 or x ** 2.
    r"|\\(?:left|right|boxed|displaystyle)\b|\\[,;:! ]|&",
    re.MULTILINE,
)
_ORDINAL = re.compile(
    r"\b(?:[Ss]teps?|[Ee]quations?|[Ee]q\.) (?:\(\d\d?\)|\d\d?(?![\w(]|\.\d))(?! ?[-+*/=^×<>] ?[\w(]{1,2}\b)(?! ?=)"
    r"|\b(?:i\.e|e\.g)\.|\b\d+(?:st|nd|rd|th)\b"
)


@dataclass(slots=True)
class Lexeme:
    kind: str
    """One of OPERATORS, or word, number, open, close, derivative, quote, newline, arrow, other, name (a variable
    name from the prompt, which may also be an ordinary word) or symbol (confirmed to be a variable)."""
    text: str
    start: int
    end: int
    subscript: str = ""
    """The subscript after the offset `end`, such as 1 in x_1, 0 in v0 or max in A_{max}."""
    follows_space: bool = True
    role: str | None = None  # The quantity of the problem that a variable denotes, such as the area.


def split_lexemes(text: str, names: tuple[str, ...]) -> list[Lexeme]:
    """Return the lexemes, without markup and units such as m/s. A `name` lexeme's text is its entry of `names`."""
    derivative, pattern = _compile_patterns(names)
    # Each substitution preserves the length, so offsets refer to the original text.
    text = _LATEX_TEXT.sub(lambda match: f"{' ' * len(match[1])}{match[2]} ", text)
    text = _MARKUP.sub(lambda match: " " * len(match[0]), text)
    text = _ORDINAL.sub(lambda match: ";".ljust(len(match[0])), text)
    text = re.sub(r"(?<=\d)x(?=\d)", "×", text)
    text = derivative.sub(lambda match: f"∂{match[1]}∂", text)
    lexemes, previous_end = [], -1
    for match in pattern.finditer(text):
        kind, (start, end) = match.lastgroup or "", match.span()
        if kind == "word":
            subscript = (match["subscript"] or "").strip("_{ }")
            lexemes.append(Lexeme(kind, match["letters"], start, match.end("letters"), subscript, start > previous_end))
        elif kind.startswith("name"):
            lexemes.append(Lexeme("name", names[int(kind[4:])], start, end, "", start > previous_end))
        elif kind != "unit":
            lexemes.append(Lexeme(kind, match[0], start + (text[start] == "\\"), end, "", start > previous_end))
        previous_end = end
    return lexemes


def _build_name_pattern(name: str) -> str:
    """Return a pattern for the variants of a name: side1 also matches Side1, side_1 and side_{1}."""
    if parts := re.fullmatch(rf"({LETTER}+)(?:_?(\d+)|_\{{?(\w+)\}}?)", name):
        stem, index = parts[1] if len(parts[1]) == 1 else f"(?i:{parts[1]})", parts[2] or parts[3]
        end = r"(?!\d)" if parts[2] else f"(?!{LETTER})"
        return rf"{stem}(?:(?: ?_)?{index}{end}| ?_\{{{index}\}})"
    pattern = f"(?i:{name})" if name.isalpha() and len(name) > 3 else re.escape(name)
    return rf"{pattern}(?!{LETTER}|[\d_])"


@functools.lru_cache(maxsize=256)
def _compile_patterns(names: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    name_patterns = {
        index: _build_name_pattern(name) for index, name in enumerate(names) if not re.fullmatch(LETTER, name)
    }
    symbol = "(?:" + "|".join([*name_patterns.values(), rf"{LETTER}(?!{LETTER})", r"\(\w{1,20}\)"]) + ")"
    derivative = rf"(?<!{LETTER})d({_EXPONENT} ?{symbol}?(?:\(\w\))? ?(?:/|\}}\{{) ?)d(?= ?{symbol})"
    kinds = {
        **{f"name{index}": name_pattern for index, name_pattern in name_patterns.items()},
        "unit": _COMPOUND_UNIT,
        "arrow": r"[-=]{1,3}>|<[-=]{1,3}>|-{2,}|={3,}",
        **{kind: rf"(?:{kind_pattern})(?!(?<=[a-z])[a-z])" for kind, kind_pattern in _OPERATORS.items()},
        "word": rf"(?P<letters>{LETTER}+(?:['’](?:s|t|d|m|ll|re|ve)\b)?)"
        rf"(?P<subscript>_\{{[^{{}}\n]{{1,24}}\}}|_ {{0,8}}{LETTER}+|_?[0₀][xyz]|_?\d+|[₀-₉]+)?",
        "number": r"\d{1,3}(?:,\d{3})+(?:\.\d+)?|\d+(?:\.\d+)?|[¼-¾π]|\\pi\b",
        "open": r"[(\[{]",
        "close": r"[)\]}]",
        "derivative": r"∂|\\partial|(?<=\w)['′]{1,2}(?=\(| ?=)",
        "quote": r"""\\[()\[\]]|[$`'"]""",
        "newline": r"\n|\\\\",
    }
    pattern = "|".join(f"(?P<{kind}>{kind_pattern})" for kind, kind_pattern in kinds.items())
    # The look-ahead rejects whitespace before any alternative is tried.
    return re.compile(derivative), re.compile(rf"(?![^\S\n])(?:{pattern}|(?P<other>\\[A-Za-z]+|\S))")
