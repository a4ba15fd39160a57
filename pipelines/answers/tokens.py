"""Splits prose, Markdown and LaTeX into numerals, operators and classes of words."""

import math
import re
import unicodedata
from typing import NamedTuple

_SEPARATOR = r"(?:,\\!\ ?|\{,\}|\\,|[, \u00a0\u2009\u202f])"
# The group `joined` matches the rest of "1,5" or "3:30", so that no part of such a token is read as a number.
NUMERAL = rf"""
    (?:[1-9][0-9]{{0,2}}(?:(?:,[0-9]{{2}}){{1,4}},[0-9]{{3}}|(?:{_SEPARATOR}[0-9]{{3}}(?![0-9]))++)(?![0-9])
       |[0-9]++|(?<![.\w])(?=\.[0-9]))
    (?:\.[0-9]*+\\(?:overline|bar)\{{[0-9]++\}}|\.[0-9]++)?(?:[eE][-+−]?[0-9]++)?
    (?P<joined>(?:(?:[,.:]|\{{,\}})[0-9]++)++)?
"""
_TOKEN = re.compile(
    rf"""\s*+(?:
      (?P<sqrt>(?:the\ )?square\ root\ of\b)
    | (?P<word>(?!(?<=[0-9])x[0-9]|Rs[0-9])[A-Za-z]++(?:['’][a-z]++)?[0-9₀-₉]*+
        (?:_\{{(?:[^{{}}]|\{{\w*+\}}){{0,30}}+\}}|_[^\W_]++)*+)
    | (?P<number>{NUMERAL})
    | (?P<digits>\\begin\{{[pbBv]?matrix\}}[^$]{{0,1000}}?(?:\\end\{{[pbBv]?matrix\}}|\Z))  # Not one number.
    | (?P<skip>(?<=[0-9])(?:_\{{(?:[0-9]{{1,2}}|\\text\{{\w{{1,9}}\}})\}}|_[1-9][0-9]?(?![0-9])|[₀-₉]++)  # A base.
        |<<[^<>\n]{{0,200}}>>|</?(?!(?<=<)sup>)[a-z]{{1,8}}>|(?<![\w)])\([A-E]\)|[`"“”&#~]|\\{{1,2}}[][(),;:! ]
        |Rs|\\{{1,2}}(?:begin|end|phantom|hspace|tag|color)\{{[^{{}}]{{0,30}}\}})
    | (?P<currency>\\{{0,2}}[$€£¥₹])
    | (?P<degree>\^\{{?\\{{1,2}}circ\b(?:(?<=\{{\\circ)\}})?|°|\\{{0,2}}%)
    | (?P<wrapper>\\{{1,2}}(?:text[a-z]{{0,4}}|math[a-z]{{2,4}}|[mf]box|boxed|boldsymbol|bm|underline)\s?\{{)
    | (?P<command>\\{{1,2}}(?:[dtc]?frac(?=[0-9])|[A-Za-z]++))
    | (?P<superscript>⁻?[⁰¹²³⁴-⁹]++)
    | (?P<vulgar>[¼-¾⅐-⅞])  # Unicode's vulgar fractions.
    | (?P<symbol>\*\*+|<sup>|[-=]>|[<>!]=|[πx]|[^\w\s])
    | (?P<non_ascii>[^\W0-9_π²³]++)
    )""",
    re.VERBOSE,
)
_NOT_DIGIT = re.compile(r"[^-+0-9.eE]")
_REPEATING = re.compile(r"([^.]*)\.([0-9]*)\\[a-z]+\{([0-9]+)\}")

_ONES = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen
    sixteen seventeen eighteen nineteen"""
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
NUMBER_WORDS: dict[str, float] = {word: float(n) for n, word in enumerate(_ONES.split())}
NUMBER_WORDS |= {word: 20.0 + 10 * n for n, word in enumerate(_TENS.split())}
SCALES = {"hundred": 1e2, "thousand": 1e3, "million": 1e6, "billion": 1e9, "trillion": 1e12}

_WORDS_BY_KIND = {
    "is": """is are was were be equals equal becomes gives giving yields get totals totaling totalling
        costs it's that's leaving leaves""",
    "hedge": """approximately approx about around roughly nearly exactly only just indeed still simply
        actually also us now""",
    "preposition": """of in on at for from by to per over during within into across among between than
        with out under""",
    "determiner": "the all these those his her their its each every both first last next other",
    "clause": """when whenever where if since because as after before given assuming using while although
        though unless until whereas once considering compared rounded""",
    "relative": "which that who",
    "so": "so therefore thus hence then",
    "and": "and but",
    "or": "or",
    "not": "not isn't instead rather",
    "label": "step steps case equation option figure part method eq",
    "number_word": " ".join(NUMBER_WORDS),
    "scale": " ".join(SCALES),
    "operator_word": "times plus minus negative divided multiplied squared",
    "sqrt": "sqrt",
    "pi": "pi",
    "skip": "usd eur gbp inr",
    "function": "sin cos tan log ln exp",
}
_SYMBOLS_BY_KIND = {
    "+": "+",
    "-": "- − –",
    "*": r"* × · ⋅ ∗ \times \cdot",
    "/": r"/ ÷ ⁄ \div \over",
    "^": "^ <sup>",
    "=": r"= ≈ ≃ ≅ ＝ \approx \simeq \cong \sim",
    "bound": r"< > <= >= != ≤ ≥ ≠ \le \leq \ge \geq \ne \neq \lt \gt \in",
    "±": r"± \pm \mp",
    "(": "( [",
    ")": ") ]",
    "{": "{",
    "}": "}",
    ",": ", ; — ，",
    ":": ": ： |",
    "so": r"=> -> → ⇒ ⟹ ∴ \implies \Rightarrow \rightarrow \to \therefore",
    "sqrt": r"√ \sqrt",
    "frac": r"\frac \dfrac \tfrac \cfrac",
    "pi": r"π \pi",
    "name": "x ∞",
    "word": r"\Omega \mu \checkmark",
    "skip": r"\left \right \big \Big \quad \qquad \displaystyle \rm \bf \boxed \ldots \dots \n \ '",
}
_WORD_KINDS = {word: kind for kind, words in _WORDS_BY_KIND.items() for word in words.split()}
_SYMBOL_KINDS = {symbol: kind for kind, symbols in _SYMBOLS_BY_KIND.items() for symbol in symbols.split()}


class Token(NamedTuple):
    kind: str
    """A group name of _TOKEN, or a key of _WORDS_BY_KIND or _SYMBOLS_BY_KIND. `name` is a variable's name, and
    `digits` contains digits but is not a single number, such as 3:30."""
    text: str
    start: int
    end: int


def tokenize(text: str, start: int, end: int) -> list[Token]:
    """Return the tokens of `text[start:end]` without markup, followed by four `end` tokens for lookahead."""
    tokens: list[Token] = []
    is_wrapper_stack: list[bool] = []  # For each open brace, whether it belongs to a command such as \text.
    for match in _TOKEN.finditer(text, start, end):
        kind = match.lastgroup or ""
        lexeme = match[kind]
        left, right = match.span(kind)
        if kind == "word":
            kind = _WORD_KINDS.get(lexeme.lower()) or ("name" if _is_variable_name(lexeme) else "word")
        elif kind == "symbol":
            kind = _SYMBOL_KINDS.get(lexeme, "other")
            if lexeme[0] == "*" and not _is_operator_asterisk(text, left, right):
                continue
            if lexeme == "**":
                kind = "^"
            elif kind == "{":
                is_wrapper_stack.append(False)
            elif kind == "}" and is_wrapper_stack and is_wrapper_stack.pop():
                continue
        elif kind == "command":
            kind = _SYMBOL_KINDS.get(lexeme[lexeme.rfind("\\") :], "function")
        elif kind == "number" and match["joined"]:
            kind = "digits"
        elif kind == "wrapper":
            is_wrapper_stack.append(True)
            continue
        elif kind == "non_ascii":
            kind = "name" if "Α" <= lexeme[0] <= "ω" else "word"
        if kind not in ("skip", "currency"):
            tokens.append(Token(kind, lexeme, left, right))
    return tokens + [Token("end", "", end, end)] * 4


def _is_variable_name(word: str) -> bool:
    """Return whether `word` looks like a variable name, such as x, LW, v0 or A_max."""
    return len(word) == 1 or (len(word) < 4 and word.isupper()) or "_" in word or word[-1].isdigit()


def _is_operator_asterisk(text: str, left: int, right: int) -> bool:
    """Distinguish `2 * 3` and `2**3` from Markdown emphasis, which is adjacent to a word on one side only."""
    before, after = text[left - 1 : left] or "\n", text[right : right + 1] or "\n"
    if before == " " and after == " ":
        return True
    if right - left > 1:
        starts_constant = text.startswith(("π", "pi", r"\pi", "√", "sqrt", r"\sqrt", r"\frac"), right)
        return (before.isalnum() or before == ")") and (after.isdigit() or after in "(-" or starts_constant)
    starts_operand = text[right + 1 : right + 2].isdigit() if after == "." else after.isalnum() or after in "(\\$-√"
    return starts_operand and (before.isalnum() or before in ")}%")


def parse_numeral(numeral: str) -> float:
    """Return the value of a `number`, `superscript` or `vulgar` token."""
    try:
        return float(numeral)
    except ValueError:
        pass
    if len(numeral) == 1:
        return unicodedata.numeric(numeral)
    if "overline" in numeral or "bar" in numeral:
        # Expand a repeating decimal to 20 repetitions, which exceeds float64 precision.
        numeral = _REPEATING.sub(lambda part: f"{part[1]}.{part[2]}{part[3] * 20}", numeral)
    digits = _NOT_DIGIT.sub("", unicodedata.normalize("NFKC", numeral).replace("−", "-"))
    return float(digits) if digits else math.nan
