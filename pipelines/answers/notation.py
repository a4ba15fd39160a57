"""Recognizes and normalizes mathematical notation without parsing it."""

import re

_TEXT_COMMAND = r"\\(?:text[a-z]{0,6}|math(?:rm|bf|it|sf)|mbox|boxed)\s?"
_TEXT_GROUP = re.compile(_TEXT_COMMAND + r"\{([^{}]*+)\}")
_DELIMITER = re.compile(r"\\?\$|(?<!\\)\\[][()]")
# `**` is a power if it has an operand on each side and symmetric spacing. Markdown bold adjoins text on one side only.
_POWER = re.compile(r"(?<=[a-zA-Z0-9)}])(?:\*\*| \*\* )(?=-?(?:[a-zA-Z0-9({]|\\(?!text|math|q?quad|right)[a-z]))")
_SPACING = re.compile(
    r"\\(?:left|right|[bB]igg?[lr]?|displaystyle|q?quad)(?![a-zA-Z])|(?<!\\)\\[,;: ]|\\!\s*|~"
    r"|\*\*(?![0-9(])|(?<=[-+=] )\*\*"
)
_UNICODE = str.maketrans(
    {"−": "-", "–": "-", "×": r"\times ", "·": r"\cdot ", "÷": "/", "π": r"\pi ", "∞": r"\infty "}
    | {"≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "∪": r"\cup ", "±": r"\pm ", "∈": r"\in ", "θ": r"\theta "}
    | {"²": "^2", "³": "^3", "°": r"^\circ ", "，": ","}
)
_SYNONYMS = {r"\dfrac": r"\frac", r"\tfrac": r"\frac", r"\varnothing": r"\emptyset", "∅": r"\emptyset"}
_SYNONYMS |= {"<=": r"\le ", ">=": r"\ge "}
_ROOT = re.compile(r"(?:√|(?<![\\a-z])sqrt)\s?(?:\(([^()]*+)\)|([0-9.]++|[a-z]))")
_BARE_COMMAND = re.compile(r"(?<![\\a-zA-Z])(pi|sin|cos|tan|log|ln)(?![a-zA-Z])")
_DEGREES = re.compile(r"\^\s?(?:\{\\circ\s?\}|\\circ)|\\degree")
# Math-Verify needs braces around an exponent that has a sign or is a command.
_BARE_EXPONENT = re.compile(r"\^(-?\\(?:pi|theta)\b|-(?:[0-9]++(?:\.[0-9]++)?|[a-zA-Z]|\([^()]*+\)))")
_TRAILING_UNIT = re.compile(
    rf"(?<=[\w}})\]])\s*(?:{_TEXT_COMMAND}\{{\s*[a-zA-Z][a-zA-Z ./]++\}}(?:\^\{{?[23]\}}?)?|(?: [a-z]{{4,}}+)+)\Z"
)
_WORD = re.compile(r"(?<![\\a-zA-Z])(?!(?:and|sin|cos|tan|log|sqrt|exp)\b)[a-zA-Z]{3,}+")
_NON_VARIABLE = re.compile(
    rf"{_TEXT_COMMAND}\{{[^{{}}]*+\}}|\\[a-zA-Z]++|[a-zA-Z]{{3,}}+|[a-zA-Z]\([^()]*+\)|_\{{[^{{}}]*+\}}|_\w"
)
_VARIABLE_TERM = re.compile(r"[0-9}]\s?[a-zA-Z]|[a-zA-Z]\^|[a-zA-Z]\s?[-+]\s?[0-9]|[0-9]\s?[-+]\s?[a-zA-Z]")
_PAIR = re.compile(r"[(\[][^()\[\]]*,(?!\\!)[^()\[\]]*[)\]]")
_ASSIGNMENTS = re.compile(r"[a-zA-Z]\w{0,2} ?=[^=]{1,40}?(?:,|\band|\bor) *[a-zA-Z]\w{0,2} ?=")
_HIGH_POWER = re.compile(r"[0-9]\s?[a-zA-Z](?:\^\{?[23]\}?\s?[a-z]\^|\^\{?(?:[4-9]|[0-9]{2}))")


def unwrap_text(latex: str) -> str:
    r"""Remove math delimiters, spacing commands and wrappers such as `\text{...}`."""
    plain = _SPACING.sub(lambda match: "" if "!" in match[0] else " ", _POWER.sub("^", _DELIMITER.sub("", latex)))
    return _TEXT_GROUP.sub(r"\1", _TEXT_GROUP.sub(r"\1", plain)).strip()


def normalize_expression(expression: str) -> str:
    """Rewrite LaTeX, Unicode or ASCII mathematics as LaTeX without delimiters, spacing, degrees or a unit."""
    latex = _POWER.sub("^", _DELIMITER.sub("", expression.translate(_UNICODE)))
    latex = _SPACING.sub("", latex).replace("**", "^")
    latex = _ROOT.sub(lambda root: rf"\sqrt{{{root[1] or root[2]}}}", latex).replace("√", r"\sqrt")
    latex = _DEGREES.sub("", _BARE_COMMAND.sub(r"\\\1", latex)).strip().rstrip(".,;")
    latex = _BARE_EXPONENT.sub(r"^{\1}", latex)
    for synonym, replacement in _SYNONYMS.items():
        latex = latex.replace(synonym, replacement)
    return " ".join(_TRAILING_UNIT.sub("", latex).split())


def count_words(text: str) -> int:
    r"""Count words of three or more letters, except "and", function names, LaTeX commands and `\text{}` content."""
    return len(_WORD.findall(re.sub(r"\\(?:begin|end|operatorname)\{[a-z*]++\}", "", _TEXT_GROUP.sub("", text))))


def is_general_equation(expression: str) -> bool:
    """Return whether `expression` is an equation such as `2x - y + 5 = 0`, unlike a result such as `a + b = 7`."""
    if expression.count("=") != 1:
        return False
    left_side, _, right_side = expression.partition("=")
    if count_words(left_side):
        return False
    left_side = _NON_VARIABLE.sub(" ", left_side)
    is_homogeneous = right_side.strip(" $.") == "0" and re.search("[a-z]", left_side)
    return bool(re.search(r"\S\s*[-+]", left_side) and (is_homogeneous or _VARIABLE_TERM.search(left_side)))


def is_symbolic(expression: str) -> bool:
    """Return whether `expression` is an equation, a list or a monomial, which must not be read as a number."""
    if not any(part in expression for part in ("=", ",", "^", " a")):
        return False
    plain = unwrap_text(expression)
    is_list = _PAIR.fullmatch(plain) or _ASSIGNMENTS.match(plain)
    is_monomial = _HIGH_POWER.search(expression) or re.fullmatch(r"-?[0-9.]+ a", plain)
    return bool(is_list or is_monomial or is_general_equation(expression))
