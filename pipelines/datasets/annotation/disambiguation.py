"""Distinguish variables and operators from the words, units and punctuation that look like them."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from .lexer import COMPARISONS, OPERATORS, Lexeme, split_lexemes


def _split_words(words: str) -> frozenset[str]:
    return frozenset(words.split())


_STOP_WORDS = _split_words(
    "an and any are be but by can do for get gives has have if in into is it its let no not now of on one or our per"
    " set since so than that the then thus to two up us use was we when where which with yes"
)
_WORDS_AFTER_VARIABLE = _split_words("and as be by can equals for from in into is must of or to will with")
_UNITS = _split_words("m s g h L N J W cm mm km kg mg ft mi ml mL hr min sec sq mph")
_QUALIFIERS = _split_words("initial starting original total average due")
"""A variable name within two words after one of these, as in "initial velocity", is not that variable."""
_VALUE_SUBSCRIPTS = _split_words("max min f final opt optimal impact")
"""Subscripts with which a variable keeps its role, as in A_max. With any other, as in v_0, it has no role."""
_GENERIC_PRODUCTS = _split_words("ax bx ay ux uy vx vy")
"""Letter pairs whose x or y has no role, since it is an axis (vx) or the unknown of a generic quadratic (bx)."""
_VARIABLE_CUES = frozenset(
    {"solve for", "solving for", "terms of", "respect to", "expression for", "express", "substitute", "substituting"}
)
_BRACKETS = ("open", "close")
_OPERANDS = ("symbol", "number")
_PADDING = Lexeme("newline", "", 0, 0)


def parse_lexemes(
    text: str, names: Mapping[str, str], placeholder_contexts: Collection[tuple[str, str]]
) -> list[Lexeme]:
    """Return the lexemes of `text`. Each variable has the kind `symbol` and, if known, its role.

    `names` maps roles to names. `placeholder_contexts` has (two preceding words, role) for each name in the prompts.
    """
    roles = {name: role for role, name in names.items()}
    lexemes = _remove_units([_PADDING, _PADDING, *split_lexemes(text, tuple(roles)), _PADDING, _PADDING], roles)
    _reclassify_punctuation(lexemes)
    # Drop brackets, so that the words in 2(length) + 2(width) adjoin operators. Keep the "(" of a remark: 15 (width).
    unbracketed = [
        lexeme
        for index, lexeme in enumerate(lexemes)
        if lexeme.kind not in _BRACKETS
        or (lexeme.text == "(" and lexeme.follows_space and lexemes[index - 1].kind == "number")
    ]
    symbols = {
        lexeme.start: variables
        for index, lexeme in enumerate(unbracketed)
        if lexeme.kind in ("word", "name")
        and (variables := _find_variables(unbracketed, index, roles, placeholder_contexts))
    }
    lexemes[2:-2] = [part for lexeme in lexemes[2:-2] for part in symbols.get(lexeme.start, [lexeme])]
    for index, lexeme in enumerate(lexemes):
        if lexeme.role and [neighbour.text for neighbour in lexemes[index + 1 : index + 4]] == ["(", "0", ")"]:
            lexeme.role = None  # An initial value such as v(0) is a different quantity.
        elif lexeme.kind in OPERATORS and not _has_operands(lexemes[index - 1], lexeme, lexemes[index + 1]):
            lexeme.kind = "other"
    return lexemes[2:-2]


def _remove_units(lexemes: list[Lexeme], roles: Mapping[str, str]) -> list[Lexeme]:
    kept, skip_count = lexemes[:2], 0
    for index in range(2, len(lexemes) - 2):
        before, lexeme, after = lexemes[index - 1 : index + 2]
        if skip_count:
            skip_count -= 1
        elif lexeme.kind == "word" and before.kind == "number" and _is_unit(lexeme, after, roles):
            has_caret_exponent = after.text == "^" and lexemes[index + 2].kind == "number"
            skip_count = 2 if has_caret_exponent else int(after.text in ("²", "³"))
        else:
            kept.append(lexeme)
    return kept + lexemes[-2:]


def _is_unit(lexeme: Lexeme, after: Lexeme, roles: Mapping[str, str]) -> bool:
    if lexeme.subscript:
        return False
    if lexeme.text not in _UNITS:  # An unlisted plural is a unit if an operator follows: 15 meters * 15 meters.
        is_plural = len(lexeme.text) > 3 and lexeme.text.endswith(("s", "feet"))
        return is_plural and lexeme.follows_space and _is_infix(after)
    if len(lexeme.text) > 1:
        return lexeme.follows_space or lexeme.text != "mg"
    if after.kind == "word" and len(after.text) == 1 and after.text != "x":  # In "2 g h", g is a factor.
        return False
    if lexeme.text in roles:
        return lexeme.follows_space and after.kind not in OPERATORS
    return lexeme.follows_space or lexeme.text == "m"


def _is_infix(lexeme: Lexeme) -> bool:
    """Return whether the lexeme can continue a formula from an operand on its left."""
    return (lexeme.kind in OPERATORS and lexeme.kind not in ("root", "function")) or lexeme.text == "x"


def _reclassify_punctuation(lexemes: list[Lexeme]) -> None:
    """Reclassify hyphens and Markdown asterisks as `other`, and an x between operands as a product."""
    for index, lexeme in enumerate(lexemes):
        if lexeme.text not in ("-", "*", "x", "X"):
            continue
        before, after = lexemes[index - 1], lexemes[index + 1]
        space_count = lexeme.follows_space + after.follows_space
        if lexeme.text == "-":
            words = [side.text for side in (before, after) if side.kind == "word" and len(side.text) > 1]
            is_prose = len(words) == 2 or any(len(word) > 2 or word.lower() in _STOP_WORDS for word in words)
            if is_prose and space_count == 0 and before.kind not in (*OPERATORS, "open"):
                lexeme.kind = "other"
                for side in (before, after):  # Hyphenated words, such as x-coordinate, are not variables.
                    side.kind = "other" if side.kind in ("word", "name") else side.kind
        elif lexeme.text == "*":
            if space_count == 1 and not {before.kind, after.kind} & {"number", *_BRACKETS}:
                lexeme.kind = "other"
        elif space_count == 2 and not lexeme.subscript and _is_multiplication_sign(lexemes[index - 2 : index + 3]):
            lexeme.kind = "product"


def _is_multiplication_sign(lexemes: list[Lexeme]) -> bool:
    earlier, before, _, after, later = lexemes

    def can_be_operand(lexeme: Lexeme) -> bool:
        is_letter = lexeme.kind == "word" and len(lexeme.text) == 1 and lexeme.text != "a"
        return is_letter or lexeme.kind in ("number", "name")

    if earlier.kind in OPERATORS and before.kind == after.kind == "word":  # A = base x height
        return not {before.text, after.text} & _STOP_WORDS
    starts_operand = after.kind == "root" or (after.kind == "open" and (can_be_operand(later) or later.kind == "sum"))
    return (can_be_operand(before) or before.kind in ("close", "power")) and (can_be_operand(after) or starts_operand)


def _find_variables(
    lexemes: list[Lexeme], index: int, roles: Mapping[str, str], placeholder_contexts: Collection[tuple[str, str]]
) -> list[Lexeme]:
    """Return the variables that a word denotes: none if it is prose, and several if it is a product like xy."""
    before, lexeme, after = lexemes[index - 1 : index + 2]
    word, subscript = lexeme.text, lexeme.subscript
    if lexeme.kind == "word" and len(word) > 2 and before.kind == after.kind == "word":
        return []
    follows_coefficient = before.kind == "number" and not lexeme.follows_space
    follows_operator = follows_coefficient or before.kind in (*OPERATORS, "derivative")
    # A sign with a space only before it is unary, as in "is -9.8", so the word is not its left operand.
    precedes_unary_sign = after.kind == "sum" and after.follows_space and not lexemes[index + 2].follows_space
    has_prime = after.kind == "derivative" and not after.follows_space
    precedes_operator = has_prime or (after.kind in OPERATORS and _is_infix(after) and not precedes_unary_sign)
    adjoins_operator = follows_operator or precedes_operator
    starts_description = after.text == "of" or (before.kind in COMPARISONS and after.kind == "word")  # v = final speed
    is_operand = precedes_operator or (follows_operator and not starts_description)

    if lexeme.kind == "name":
        phrase = f"{lexemes[index - 2].text} {before.text}".lower()
        has_cue = _VARIABLE_CUES & {phrase, before.text.lower()} or (phrase, roles[word]) in placeholder_contexts
        is_certain = not word.isalpha() or before.kind == after.kind == "quote" or (has_cue and after.text != "of")
        is_variable = is_certain or (is_operand and _QUALIFIERS.isdisjoint(phrase.split()))
        return [replace(lexeme, kind="symbol", role=roles[word])] if is_variable else []
    if not word.isalpha() or word.lower() in _STOP_WORDS:
        return []
    if len(word) == 1:
        if not (adjoins_operator or subscript) and _is_article(before, word, after):
            return []
    elif (word[1:] in _VALUE_SUBSCRIPTS or word[1:] == "i") and (adjoins_operator or word[0] in roles):
        word, subscript = word[0], word[1:]  # A subscript without an underscore, as in Amax or vi.
    elif len(word) > 3 or word.lower() in _VALUE_SUBSCRIPTS:
        adjoins_dash = "-" in (before.text, after.text) and not {before.kind, after.kind} & (OPERATORS - {"sum"})
        return [replace(lexeme, kind="symbol", text=word.lower())] if is_operand and not adjoins_dash else []
    elif not (adjoins_operator or (set(word) <= roles.keys() and word not in ("at", "as"))):
        return []
    letters = [Lexeme("symbol", c, i, i + 1, "", False, roles.get(c)) for i, c in enumerate(word, lexeme.start)]
    letters[0].follows_space = lexeme.follows_space
    if subscript and subscript.lower() not in _VALUE_SUBSCRIPTS:
        letters[-1].role = None
    # After a coefficient, as in v^2 = u^2 + 2ax, the second letter is a variable of the problem and keeps its role.
    if word[:2] in _GENERIC_PRODUCTS and before.kind not in ("number", "product"):
        letters[1].role = None
    return letters


def _is_article(before: Lexeme, letter: str, after: Lexeme) -> bool:
    if letter not in "aAI" or not after.follows_space or not after.text[:1].isalnum():
        return False
    starts_sentence = before.kind in ("newline", "quote") or before.text in (".", ":", "!", "?", ";", "-", "*")
    return letter == "I" or (after.text not in _WORDS_AFTER_VARIABLE and (letter == "a" or starts_sentence))


def _has_operands(before: Lexeme, lexeme: Lexeme, after: Lexeme) -> bool:
    has_left = before.kind in (*_OPERANDS, "close", "derivative") or before.text in ("²", "³")
    has_right = after.kind in (*_OPERANDS, "open", "derivative", "sum", "root", "function") or "frac" in after.text
    if lexeme.text in ("²", "³"):
        return has_left
    if lexeme.kind in COMPARISONS:
        return has_left or has_right
    return has_right or (has_left and after is _PADDING)  # A text may be truncated after an operator.
