"""Match each formula of a text to one of a problem's relations."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ...config.problem import RelationConfig
from .lexer import COMPARISONS, OPERATORS, Lexeme

_FORMULA_KINDS = OPERATORS | {"symbol", "number", "open", "close", "derivative"}
_FACTOR_END_KINDS = ("symbol", "number", "close")


class EquationForm(NamedTuple):
    """The features of a formula that `RelationConfig` tests. The values of nonzero numbers are not among them."""

    comparisons: set[str]
    roles: set[str]
    symbols: set[str]  # The variables without a role.
    operations: set[str]
    linear: bool
    nonzero: bool


def _matches_relation(form: EquationForm, relation: RelationConfig) -> bool:
    if form.comparisons != {relation.sign} or (relation.uses and form.operations.isdisjoint(relation.uses)):
        return False
    if (relation.linear and not form.linear) or (relation.nonzero and not form.nonzero):
        return False
    # A derivative matches only if `uses` lists it: dA/dx = 30 - 2x has the roles of the area formula, but is not it.
    if "derivative" in form.operations and "derivative" not in relation.uses:
        return False
    symbols = {name if len(name) == 1 else name.lower() for name in (*relation.roles, *relation.symbols)}
    return len(form.roles.intersection(relation.roles)) + len(form.symbols & symbols) >= relation.at_least


def find_operator_relations(lexemes: Sequence[Lexeme], relations: Mapping[str, RelationConfig]) -> dict[int, str]:
    """Map each operator's start offset to the relation that its formula matches, if it matches exactly one."""
    relations_by_start = {}
    for formula in _split_formulas(lexemes):
        if any(lexeme.kind in COMPARISONS for lexeme in formula):
            form = _extract_form(formula)
            matches = {name for name, relation in relations.items() if _matches_relation(form, relation)}
            preferred = [name for name in matches if matches.isdisjoint(relations[name].unless)]
            if len(preferred) == 1:
                relations_by_start |= {lexeme.start: preferred[0] for lexeme in formula if lexeme.kind in OPERATORS}
    return relations_by_start


def _split_formulas(lexemes: Sequence[Lexeme]) -> Iterator[list[Lexeme]]:
    """Yield runs of mathematical lexemes. A line that starts with a comparison continues the previous line."""
    formula: list[Lexeme] = []
    after_newline = False
    for index, lexeme in enumerate(lexemes):
        if lexeme.kind == "newline":
            after_newline = True
            continue
        ends_formula = lexeme.kind not in _FORMULA_KINDS or (after_newline and lexeme.kind not in COMPARISONS)
        if formula and (ends_formula or _starts_parenthetical(formula[-1], lexemes[index : index + 3])):
            yield formula
            formula = []
        after_newline = False
        if lexeme.kind in _FORMULA_KINDS:
            formula.append(lexeme)
    yield formula


def _starts_parenthetical(previous: Lexeme, lexemes: Sequence[Lexeme]) -> bool:
    """Return whether `lexemes` start a parenthetical remark, as in "y = 25 - x (2)", not a factor: "2 (x + y)"."""
    if lexemes[0].text != "(" or not lexemes[0].follows_space or previous.kind not in _FACTOR_END_KINDS:
        return False
    return len(lexemes) < 3 or lexemes[2].kind not in (OPERATORS - COMPARISONS) | {"symbol"}


def _extract_form(formula: list[Lexeme]) -> EquationForm:
    formula = list(itertools.dropwhile(lambda lexeme: lexeme.kind == "open", formula))
    kinds = [lexeme.kind for lexeme in formula[:5]]
    if kinds[:2] == ["symbol", "open"] and kinds[3:] in (["close", sign] for sign in COMPARISONS):
        formula = formula[:1] + formula[4:]  # A(x) = is not a product.
    operations = {lexeme.kind for lexeme in formula} & (OPERATORS - COMPARISONS - {"sum"} | {"derivative"})
    for previous, lexeme in itertools.pairwise(formula):
        if previous.kind in _FACTOR_END_KINDS or previous.text in ("²", "³"):
            if lexeme.kind == "sum":
                operations.add("sum")
            elif lexeme.kind in ("symbol", "open", "root") and lexeme.text != "{":
                operations.add("product")
    runs = itertools.groupby(formula, lambda lexeme: lexeme.kind in COMPARISONS)
    side_runs = (run for is_comparison, run in runs if not is_comparison)
    sides = [[lexeme.text for lexeme in run if lexeme.kind not in ("open", "close")] for run in side_runs]
    return EquationForm(
        {lexeme.kind for lexeme in formula} & COMPARISONS,
        {lexeme.role for lexeme in formula if lexeme.role},
        {lexeme.text for lexeme in formula if lexeme.kind == "symbol" and not lexeme.role},
        operations,
        operations.isdisjoint(("power", "root", "function")) and not _multiplies_variables(formula),
        len(sides) > 2 or ["0"] not in sides,
    )


def _multiplies_variables(formula: list[Lexeme]) -> bool:
    stack: list[tuple[bool, bool]] = []
    term_has_variable = group_has_variable = False
    for lexeme in formula:
        is_variable_factor = lexeme.kind == "symbol"
        if lexeme.kind == "open":
            stack.append((term_has_variable, group_has_variable))
            term_has_variable = group_has_variable = False
        elif lexeme.kind == "close" and stack:
            is_variable_factor, (term_has_variable, group_has_variable) = group_has_variable, stack.pop()
        elif lexeme.kind == "sum" or lexeme.kind in COMPARISONS:
            term_has_variable = False
        if is_variable_factor:
            if term_has_variable:
                return True
            term_has_variable = group_has_variable = True
    return False
