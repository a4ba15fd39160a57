"""Annotate each token with its category, and with a variable's role or an operator's relation."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..problems import Problem
from .disambiguation import parse_lexemes
from .lexer import OPERATORS
from .relations import find_operator_relations

CATEGORIES = ("variable", "operator", "number", "other")
"""A token whose characters are in several categories gets the one that is listed first."""


class TokenAnnotation(NamedTuple):
    category: str
    variable: str | None = None
    """The variable's name in the prompt."""
    variable_role: str | None = None
    relation: str | None = None


_UNNAMED, _NUMBER, _OTHER = TokenAnnotation("variable"), TokenAnnotation("number"), TokenAnnotation("other")

_DEFINITION = re.compile(r"\b(\w+) (?:is|represents) the (?:(\w+) )??(\w+)(?= ?[^\w ]| (?:of|at|above|and|from)\b|$)")

_TRAJECTORY = re.compile(r"\b(\w)(?:\(t\))? ?= ?\1_?[0₀i] ?[-+][^\n=]{0,60}t(?:\^2|²)")
"""Matches y = y0 + ut + at^2/2 and captures y, which the formula implicitly defines as a position."""
_POSITION_WORDS = {"height", "position", "distance", "displacement"}


def annotate_tokens(
    text: str, ends: Sequence[int], names: Mapping[str, str], problem: Problem
) -> list[TokenAnnotation]:
    """Return an annotation for each token. `ends` has the tokens' end offsets, and `names` maps roles to names."""
    lexemes = parse_lexemes(text, names, problem.placeholder_contexts)
    relations = find_operator_relations(lexemes, problem.relations)
    redefined_roles = _find_redefined_roles(text, names, problem)
    by_character = [_OTHER] * len(text)
    for lexeme in lexemes:
        if lexeme.kind == "symbol":
            has_role = lexeme.role and lexeme.role not in redefined_roles
            annotation = TokenAnnotation("variable", lexeme.text, lexeme.role) if has_role else _UNNAMED
        elif lexeme.kind in OPERATORS:
            annotation = TokenAnnotation("operator", relation=relations.get(lexeme.start))
        elif lexeme.kind == "number":
            annotation = _NUMBER
        else:
            continue
        by_character[lexeme.start : lexeme.end] = [annotation] * (lexeme.end - lexeme.start)
    return [_merge_annotations(set(by_character[start:end])) for start, end in zip([0, *ends], ends, strict=False)]


def _find_redefined_roles(text: str, names: Mapping[str, str], problem: Problem) -> set[str]:
    """Return the roles whose name the text assigns to another role, such as "y is the height" for a velocity y.

    A definition as a role of `problem.swap` is ignored, since either side of a rectangle may be called its length.
    """
    fixed_roles, redefined_roles = set(names) - set(problem.swap or ()), set()
    definitions = [(name, set(words)) for name, *words in _DEFINITION.findall(text)]
    for name, words in definitions + [(name, _POSITION_WORDS) for name in _TRAJECTORY.findall(text)]:
        meanings = words | _POSITION_WORDS if words & _POSITION_WORDS else words
        if fixed_roles & meanings:
            redefined_roles |= {role for role in names if names[role] == name} - meanings
    return redefined_roles


def _merge_annotations(annotations: set[TokenAnnotation]) -> TokenAnnotation:
    """Merge the annotations of a token's characters. If roles or relations conflict, only the category is kept."""
    annotations.discard(_OTHER)
    if len(annotations) < 2:
        return annotations.pop() if annotations else _OTHER
    category = min((annotation.category for annotation in annotations), key=CATEGORIES.index)
    candidates = [annotation for annotation in annotations - {_UNNAMED} if annotation.category == category]
    return candidates[0] if len(candidates) == 1 else TokenAnnotation(category)
