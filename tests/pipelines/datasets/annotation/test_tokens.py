import itertools
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layertap.pipelines.datasets.annotation.tokens import CATEGORIES, TokenAnnotation, annotate_tokens
from layertap.pipelines.datasets.problems import load_problem

FARMER, BALL = load_problem("farmer"), load_problem("ball")


def get_variant(names):
    problem = FARMER if len(names.split()) == 4 else BALL
    return dict(zip(problem.roles, names.split(), strict=True)), problem


def annotate_pieces(tokens, names):
    return annotate_tokens("".join(tokens), list(itertools.accumulate(map(len, tokens))), *get_variant(names))


def format_mentions(text, names):
    """Return each run of characters that has a role, as text:role."""
    runs = itertools.groupby(zip(text, annotate_pieces(text, names), strict=True), lambda pair: pair[1].variable_role)
    return " ".join(f"{''.join(character for character, _ in run)}:{role}" for role, run in runs if role)


def list_operator_relations(text, names):
    """Return the relation of each operator's character."""
    return [annotation.relation for annotation in annotate_pieces(text, names) if annotation.category == "operator"]


@pytest.mark.parametrize(
    ("names", "text", "expected"),
    [
        ("L W A P", "2L + 2W = P", "L:length W:width P:param"),
        ("L W A P", "A = LW", "A:area L:length W:width"),
        ("W L A P", "A = LW", "A:area L:width W:length"),
        ("L W A P", "We maximize the product WL.", "W:width L:length"),
        ("L W A P", r"Let \( L \) be one side and $W$ the other.", "L:length W:width"),
        ("L W A P", r"A_{max} = 225, A_{\text{max}} = 225, Amax = 225", "A:area A:area A:area"),
        ("L W A P", r"\frac{dA}{dL} = \frac{P}{2} - 2L", "A:area L:length P:param L:length"),
        ("L W A P", "**L** and *W*", "L:length W:width"),
        ("L W A P", "A farmer has a field. A square is best, Let me say. We Put", ""),
        ("L W A P", "The area A grows. A is largest then.", "A:area A:area"),
        ("x y A P", "A = 15 x 15 = 15x15, or 15 m x 15 m", "A:area"),
        ("x y A P", "A = x x y", "A:area x:length y:width"),
        ("x y A P", "A = length x width", "A:area"),
        ("x y A P", "A = 30x - x^2", "A:area x:length x:length"),
        ("x y A P", "the x-coordinate of the next max by any way", ""),
        ("x y A P", "Any parabola ax^2 + bx + c has a vertex.", ""),
        ("x y k", "vy = v0y + ayt, and y^2 = 2ax", "y:velocity x:height"),
        ("x y k", "y = x - kt, where y is the final height, and k is the acceleration", "x:height k:g k:g"),
        ("x y k", "y is the final velocity, and x is the height of the roof", "y:velocity x:height"),
        ("x y A P", "y is the length, and P is the total length of the fence", "y:width P:param"),
        ("x y k", "y = y0 + v0*t + 0.5*k*t^2", "k:g"),
        ("x y k", "x = x0 + v0*t + 0.5*k*t^2, and y = y0 + kt", "x:height k:g y:velocity k:g"),
        ("height velocity gravity", "Acceleration due to gravity = 9.8, initial speed (velocity) = 0", ""),
        ("side1 side2 A P", "2side1 + 2(Side2) = side_{1} + side12", "side1:length Side2:width side_{1}:length"),
        ("length width A P", "The length of the fence is 2(length + width).", "length:length width:width"),
        ("length width A P", "Solve for width: its total length is known.", "width:width"),
        ("h v g", "v^2 = 2gh", "v:velocity g:g h:height"),
        ("h v g", "mgh = 2 g h", "g:g h:height g:g h:height"),
        ("h v g", "It weighs 2 kg or 2000 g, e.g. at 50 km/h for 2 h.", ""),
        ("h v g", "v_f = v_0 + v0 + v₀ + v_i + v(0)", "v:velocity"),
        ("d w c", "w = dd/dt, and w^2 = 2cd", "w:velocity d:height w:velocity c:g d:height"),
        ("height velocity gravity", "velocity = initial velocity + gravity * t", "velocity:velocity gravity:g"),
        ("height velocity gravity", "v = final velocity, and g = acceleration due to gravity", ""),
    ],
)
def test_variables_get_their_roles(names, text, expected):
    assert format_mentions(text, names) == expected


@pytest.mark.parametrize(
    ("names", "text", "count", "relation"),
    [
        ("x y A P", "2(x + y) = 60", 2, "perimeter-eq"),
        ("x y A P", "y = (P - 2x) / 2", 3, "perimeter-eq"),
        ("x y A P", "y = 30 - 15", 2, "perimeter-eq"),
        ("x y A P", "y = 30 - 30 = 0", 3, "perimeter-eq"),
        ("x y A P", "x + y = 61", 2, "perimeter-eq"),
        ("side1 side2 A P", "Perimeter = 2L + 2W", 2, "perimeter-eq"),
        ("x y A P", "A(x) = x(30 - x)\n= 30x - x²", 5, "area-eq"),
        ("x y A P", r"\[ A = 15 \times 15 \]", 6, "area-eq"),
        ("x y A P", "A = 15 x 15", 2, "area-eq"),
        ("x y A P", "0 < x ≤ 30", 2, "bound"),
        ("x y A P", "dA/dx = 30 - 2x", 3, None),
        ("x y A P", "A'(x) = 30 - 2x", 2, None),
        ("x y A P", "P - 4x = 0", 2, None),
        ("x y A P", "x = -b / 2a", 3, None),
        ("x y A P", "P = 60", 1, None),
        ("x y A P", "- a step-by-step **bold** and/or *slanted* list -> done\n---", 0, None),
        ("h v g", "v^2 = u^2 + 2as", 4, "kinematic-eq"),
        ("h v g", "v = 9.8 m/s^2 * 2 s", 2, "kinematic-eq"),
        ("h v g", "v = √(2 * 9.8 * 10) ≈ 14 m/s", 5, "sqrt-form"),
        ("h v g", r"t = \sqrt{2h/g}", 6, "sqrt-form"),
        ("h v g", "v = 9.8 m/s^2t", 1, "kinematic-eq"),
        ("h v g", "g = 9.8 m/s^2", 1, None),
    ],
)
def test_operators_take_the_relation_of_their_formula(names, text, count, relation):
    assert list_operator_relations(text, names) == [relation] * count


def test_formulas_on_one_line_get_separate_relations():
    relations = list_operator_relations("Put y = 30 - x into A = xy, where x > 0.", "x y A P")
    assert relations == ["perimeter-eq", "perimeter-eq", "area-eq", "bound"]


def test_every_token_of_a_name_has_its_role():
    side = TokenAnnotation("variable", "side1", "length")
    assert annotate_pieces(["So", " side", "1", " >", " ", "1", "0"], "side1 side2 A P") == [
        *(TokenAnnotation("other"), side, side, TokenAnnotation("operator", relation="bound")),
        *(TokenAnnotation("other"), TokenAnnotation("number"), TokenAnnotation("number")),
    ]


def test_a_token_with_two_roles_has_no_role_and_a_bracket_is_ignored():
    assert annotate_pieces(["A", "=(", "xy", ")*", "-x"], "x y A P") == [
        *(
            TokenAnnotation("variable", "A", "area"),
            TokenAnnotation("operator", relation="area-eq"),
            TokenAnnotation("variable"),
        ),
        *(TokenAnnotation("operator", relation="area-eq"), TokenAnnotation("variable", "x", "length")),
    ]


def test_a_token_with_one_role_and_an_unnamed_variable_keeps_the_role():
    assert annotate_pieces(["v", " =", " gt", " +", " at"], "h v g")[2::2] == [
        TokenAnnotation("variable", "g", "g"),
        TokenAnnotation("variable"),
    ]


@pytest.mark.parametrize("problem", [FARMER, BALL])
def test_a_prompt_mentions_its_names_in_its_slots_and_nowhere_else(problem):
    for row in problem.build_grid(values=1).iter_rows(named=True):
        names = problem.get_variants()[row["names"], row["order"]]
        slots = [role for role in re.findall(r"\{(\w+)\}", problem.domains[row["domain"]]) if role in names]
        expected = " ".join(f"{names[role]}:{role}" for role in slots)
        assert format_mentions(row["prompt"], " ".join(names.values())) == expected


FRAGMENTS = [*"xyAdgh0²√=<+-*/^_(){}$'\n é𝑥", "side1", "length", r"\frac", r"\text{", " m/s", "**", "Step 1", " x "]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*FRAGMENTS, ""])), st.sampled_from(["x y A P", "side1 length A P", "h v g", "d w c"]))
def test_any_text_gets_a_consistent_annotation_for_each_token(tokens, names):
    for token, annotation in zip(tokens, annotate_pieces(tokens, names), strict=True):
        assert annotation.category in (CATEGORIES if token.strip() else ["other"])
        assert annotation.category == "variable" or not annotation.variable_role
        assert annotation.category == "operator" or not annotation.relation
