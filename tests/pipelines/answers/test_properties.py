import math
import subprocess
import sys
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layertap.pipelines.answers import final_answer, final_claim
from layertap.pipelines.answers.gold import get_gold_value
from layertap.pipelines.answers.grading import grade_completion
from layertap.pipelines.answers.values import contains_number, read_number

deterministic = settings(derandomize=True, database=None, deadline=None, max_examples=300)

DERIVATIONS = [
    "",
    "Step 1: We know that g = 9.8 m/s^2 and h = 20 m.\nStep 2: v^2 = 2 * 9.8 * 20 = 392\n\n",
    "1. She has 16 eggs.\n2. So she sells 16 - 7 = 9 of them.\n\n",
    "<think>Maybe \\boxed{7}? No, the answer is 8.</think>\n",
    "\\[\nA = x(30 - x)\n\\]\n",
]
CLAIMS = [
    "Thus \\[ \\boxed{@} \\] m/s^2.",
    "$\\boxed{@ \\text{ m}^2}$",
    "#### @",
    "**Final Answer:** @",
    "The answer is **@** meters.",
    '{"steps": 3, "answer": "@"}',
    "<answer>@</answer>",
    "So the maximum area is @ m², reached when L = W = 10.",
    "Therefore, the speed after 3 seconds is approximately \\(@\\) meters per second.",
]
SUFFIXES = [
    "\n",
    "\n\nI hope this helps! Let me know if you have 2 more questions.",
    "\n\nTo check, 14 * 16 = 224.",
    "\n\nNote that we took g = 9.8.",
    "\n\nQuestion: Tom has 9 bags of 10 nuts. How many nuts?\nThe answer is \\boxed{90}.",
]
FRAGMENTS = r"""\boxed{ \frac \sqrt \text{ { } ( ) [ ] ^ _ - + * ** / = ± , . : ? ! $ % \ " 0 1 12
    1,000 9e999 ² ½ ⁻ √ π x
    m by times twenty million is so when or answer Answer: "answer": #### <think> </think> <answer> İ
    0.\overline{3} Step Check""".split()  # noqa: SIM905


@st.composite
def draw_formatted_number(draw):
    integer = draw(st.integers(0, 10**7))
    numerator, denominator = sorted(draw(st.lists(st.integers(1, 99), min_size=2, max_size=2, unique=True)))
    text, value = draw(
        st.sampled_from(
            [
                (f"{integer}", integer),
                (f"{integer:,}", integer),
                (f"{integer:,}".replace(",", "{,}"), integer),
                (f"${integer / 100:,.2f}", integer / 100),
                (f"{numerator}/{denominator}", numerator / denominator),
                (f"\\frac{{{denominator}}}{{{numerator}}}", denominator / numerator),
                (f"{denominator} {numerator}/{denominator}", denominator + numerator / denominator),
                (f"{numerator}\\sqrt{{{denominator}}}", numerator * denominator**0.5),
                (f"{numerator / 10} \\times 10^{{-{denominator}}}", numerator / 10 ** (denominator + 1)),
                (f"{numerator}e{denominator}", numerator * 10**denominator),
            ]
        )
    )
    sign = draw(st.sampled_from(["", "-", "−"]))
    return sign + text, -value if sign else value


@deterministic
@given(draw_formatted_number(), *map(st.sampled_from, (DERIVATIONS, CLAIMS, SUFFIXES)), st.booleans())
def test_planted_answer_is_found_and_its_span_reads_back(number, derivation, claim, suffix, truncated):
    number_text, value = number
    text = derivation + claim.replace("@", number_text) + suffix
    actual = final_claim(text, truncated)
    assert actual.value == pytest.approx(value, rel=1e-12, abs=0)
    assert actual.start >= len(derivation)
    assert read_number(text[actual.start : actual.end]) == actual.value
    assert contains_number(text, value, 1e-9)


@deterministic
@given(draw_formatted_number(), st.sampled_from(CLAIMS))
def test_no_truncation_yields_part_of_a_number(number, claim):
    number_text, value = number
    text = claim.replace("@", number_text)
    for length in range(len(text)):
        actual = final_answer(text[:length], truncated=True)
        assert actual is None or actual == pytest.approx(value, rel=1e-12, abs=0), text[:length]


def combine_expressions(parts):
    (left, a), (right, b), operator = parts
    return {
        "+": (f"({left} + {right})", a + b),
        "-": (f"\\left({left} - {right}\\right)", a - b),
        "*": (f"{left} \\cdot {right}", a * b),
        "/": (f"{{\\frac{{{left}}}{{{right}}}}}", a / b) if b else (left, a),
    }[operator]


expressions = st.recursive(
    st.integers(1, 20).map(lambda n: (str(n), Fraction(n))),
    lambda inner: st.tuples(inner, inner, st.sampled_from("+-*/")).map(combine_expressions),
    max_leaves=6,
)


@deterministic
@given(expressions)
def test_arithmetic_agrees_with_exact_fractions(expression):
    text, value = expression
    assert read_number(text) == pytest.approx(float(value), abs=1e-9)


def check_invariants(text):
    for truncated in (False, True):
        if claim := final_claim(text, truncated):
            assert math.isfinite(claim.value)
            assert 0 <= claim.start < claim.end <= len(text)
    number = read_number(text)
    assert number is None or math.isfinite(number)
    assert contains_number(text, math.e, 0) is False
    gold = get_gold_value(text)
    assert gold is None or math.isfinite(gold)
    for answer_type in ("choice", "text"):
        grade = grade_completion(text, False, "B", answer_type, 0)
        assert grade.start is None or 0 <= grade.start < grade.end <= len(text)


@deterministic
@given(st.text() | st.lists(st.sampled_from([*FRAGMENTS, *" " * 12, *"\n" * 4]), max_size=40).map("".join))
def test_arbitrary_text_raises_nothing(text):
    check_invariants(text)


@pytest.mark.parametrize(
    "body",
    [
        "9^9^9^9",
        "9" * 100_000,
        "{" * 100_000,
        "(" * 400 + "1" + ")" * 400,
        "1 + " * 50_000 + "1",
        "\\frac" * 9999,
    ],
    ids=["tower", "digits", "braces", "brackets", "sum", "fractions"],
)
@pytest.mark.parametrize("template", ["\\boxed{@}", "The answer is @.", "So x = @"])
def test_oversized_values_are_no_claim(template, body):
    assert final_answer(template.replace("@", body)) is None


def test_claim_is_found_in_a_huge_text():
    filler = "Nothing of note happens here. " * 40_000
    assert final_answer(filler + "So she has 7 pens.") == 7
    assert final_answer("\\boxed{7}\n" + filler) == 7


def test_code_is_not_run(tmp_path):
    target = tmp_path / "made"
    assert final_answer(f"\\boxed{{open({str(target)!r}, 'w')}}") is None
    assert not target.exists()


def test_import_loads_no_heavy_library():
    code = "import sys, layertap.pipelines.answers; print({'torch', 'polars', 'sympy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
