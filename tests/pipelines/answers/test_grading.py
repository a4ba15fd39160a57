"""Grading a completion against a gold answer of each type."""

import json
from pathlib import Path

import pytest

from layertap.pipelines import InputError
from layertap.pipelines.answers.grading import contains_gold, grade_answer, grade_completion

C, I, O = "correct", "incorrect", "off_topic"  # noqa: E741
KINDS = [json.loads(line) for line in Path(__file__).with_name("grading.jsonl").read_text().splitlines()]
VECTOR = r"\begin{pmatrix} 7 \\ -2 \end{pmatrix}"

NUMBERS = [
    (rf"\boxed{{{VECTOR}}}", "5", O),
    (f"So the image is ${VECTOR}$.", "5", O),
    (r"\boxed{2x - y + 5 = 0}", "0", O),
    ("The answer is $2x - y + 5 = 0$.", "0", O),
    (r"\boxed{27 m^{6} n^{9}}", "27", O),
    (r"\boxed{(1,200)}", "1200", O),
    (r"\boxed{x = 1, y = 2}", "2", O),
    (r"\boxed{x + y = 0}", "0", O),
    (r"\boxed{5 a}", "5", O),
    (r"The roots are $\boxed{3}$ and $\boxed{8}$.", "8", O),
    (r"It is $\boxed{\frac{1}{2}}$ or $\boxed{0.5}$.", "0.5", C),
    (r"\boxed{a + b = 7}", "7", C),
    (r"\boxed{27 \text{ m}^2}", "27", C),
    ("The answer is +3.", "3", C),
    ("So it is 1011₂.", "1011", C),
    (r"\boxed{\binom{5}{2}}", "10", C),
    (r"\boxed{4!}", "25", I),
    (r"\boxed{\sin x}", "1", O),
    ("The answer is 85 percent.", "0.85", C),
    ("The answer is 0.85.", r"85\%", C),
    ("The answer is 85.", "85%", C),
    ("The answer is 0.85%.", "85%", I),
    ("The answer is 85.", "0.85", I),
    ("The answer is 200%.", "2", I),
    (r"\boxed{12345678902}", "12345678901", I),
    (r"\boxed{x = 3}", "y = 3", I),
    (r"\boxed{3}", "y = 3", C),
    (r"\boxed{0.5}", r"First halve it. Thus $\boxed{\frac{1}{2}}$.", C),
    ("So she has 4.", ["3", "4"], C),
    (r"\boxed{121,932,631,137,021,795,226}", "121932631137021795226", C),
    (r"\boxed{121932631137021700000}", "121932631137021795226", I),
    (r"\boxed{2^{100} - 1}", "2^{100}", I),
    (r"\boxed{4^{50}}", "2^{100}", C),
    ("The answer is 6.02e23.", "602000000000000000000000", C),
    ("It happened on July 20, 1969.", "1969", C),
    ("It was signed on 4 July 1776.", "1776", C),
    ("The answer is 18. The other number is 20.", "18", C),
    ("**Answer:** 18. She sold 9 eggs at $2 each.", "18", C),
    ("Answer: 1. Add 3 and 6 to get 9.\n2. So it is 18.", "18", C),
    ("The answer is 18. A common wrong answer is 20.", "18", C),
    ("<|begin_of_box|>18<|end_of_box|> for 2 days", "18", C),
    (r"Part one gives \boxed{5}. The total for both days is \boxed{12}.", "12", C),
    (r"part one gives $\boxed{5}$. the total for both days is $\boxed{12}$.", "12", C),
    (r"**It is \boxed{5} miles.** The total with tax is \boxed{12}.", "12", C),
    (r"It is \boxed{5} for Monday! The total is \boxed{12}.", "12", C),
    (r"The side is \boxed{5}. The area is \boxed{12.5} when x = \boxed{10}.", "12.5", C),
    (r"The area is \boxed{100} sq. ft. when x = \boxed{10}.", "100", C),
]
MATH = [
    (r"\boxed{(x+1)^2}", "x^2 + 2x + 1", C),
    (r"\boxed{(x+1)^2}", "x^2 + 1", I),
    (r"\boxed{y = 3 + 2x}", "y=2x+3", C),
    (r"\boxed{2x + 3}", "y=2x+3", C),
    (r"\boxed{8x - 2y + 18 = 0}", "4x - y + 9 = 0", C),
    (r"\boxed{0}", "4x - y + 9 = 0", I),
    (r"\boxed{(-7, 2)}", "(2,-7)", I),
    (r"\boxed{\left(0.5, 3\right)}", r"(\frac12,3)", C),
    (r"\boxed{12102}", "(12,102)", I),
    (r"\boxed{[0, 1)}", "[0,1]", I),
    (r"\boxed{1}", "[1, 2]", I),
    (r"\boxed{x \ge 3}", r"[3,\infty)", C),
    ("The answer is (-∞, 2] ∪ (3, ∞).", r"(-\infty,2]\cup(3,\infty)", C),
    (r"\boxed{\begin{bmatrix} 14/2 \\ -2 \end{bmatrix}}", VECTOR, C),
    (r"\boxed{5}", VECTOR, I),
    (r"\boxed{(7, -2)}", VECTOR, C),
    (r"\boxed{(7, -2, 0)}", VECTOR, I),
    (r"\boxed{[3, 9)}", r"[3,\infty)", I),
    (r"\boxed{(a + a, 1)}", "(2a,1)", C),
    (r"So $x = \boxed{8}$ or $x = \boxed{3}$.", r"3 \text{ and } 8", C),
    ("The answers are $3$ and $8$.", "8, 3", C),
    (r"\boxed{x = 3, x = 8}", "8, 3", C),
    (r"\boxed{1+\sqrt{19}, 1-\sqrt{19}}", r"1\pm\sqrt{19}", C),
    (r"\boxed{\varnothing}", r"\emptyset", C),
    (r"\boxed{3i - 5}", "-5+3i", C),
    (r"\boxed{231}", "231_5", C),
    (r"\boxed{231_6}", "231_5", I),
    (r"\boxed{66}", "231_{5}", I),
    (r"\boxed{27}", "$27 m^{2}$", I),
    (r"\boxed{3}", "3 a", I),
    (r"\boxed{2}", "x = 1, y = 2", I),
    (r"\boxed{4\pi r^2 \text{ square meters}}", r"4 r^2\pi", C),
    (r"\boxed{3}", r"\log_2 8", C),
    ("Final Answer: The final answer is $x+1$. I hope it is correct.", "1+x", C),
    (r"\boxed{x+1}. The answer is correct.", "1+x", C),
    (r"\boxed{x+1}. Oops, I dropped a term. So the sum is $x+2$.", "x+2", C),
    ("Therefore, the lines cross at $(2, -7)$ when $t = 1$.", "(2,-7)", C),
    ("So the remainder is 3x - 2.", "3x-2", C),
    ("So the answer is x**2 + sqrt(2).", r"x^2+\sqrt2", C),
    ('{"answer": "\\\\frac{x}{2}"}', "x/2", C),
    ("I cannot solve this.", "x+1", O),
    (r"\boxed{x + }", "x+1", I),
    (r"\boxed{2x}", r"Expand it, to get $\boxed{x + x}$. This takes 2 steps.", C),
    ("The answer is 2**n.", "2^n", C),
    ("The answer is 2**n.", "2n", I),
    (r"\boxed{2n}", "2**n", I),
    (r"\boxed{2^n}", "2**n", C),
    ("The answer is 2 ** n.", "2^n", C),
    ("The answer is x**-1.", r"\frac{1}{x}", C),
    ("The answer is x**-1.", "x-1", I),
    ("The answer is 2**π.", r"2^\pi", C),
    ("The answer is e**-x.", "e^{-x}", C),
    ("The answer is x**10.", "x^{10}", C),
    ("The answer is 2**(n+1).", "2^{n+1}", C),
    ("The answer is (x+1)**n.", "(1+x)^n", C),
    ("The answer is **2**n**.", "2^n", C),
    ("The answer is y = **-x + 1**.", "y=1-x", C),
    ("The answer is y = **2x**.", "y=2x", C),
    ("The answer is **x** + **y**.", "x+y", C),
]
CHOICES = [
    *(
        (completion, "B", C)
        for completion in (
            "B",
            " (B)",
            "b",
            "B. otter",
            "**B) otter**\n\nA trout is a fish.",
            "B\n\nA. A trout is a fish.\nB. An otter is a mammal.",
            "Answer: B",
            "**Answer:** (b)",
            "ANSWER: $B$",
            "The correct answer is:\n\n**B. otter**",
            "The correct option is B, a mammal.",
            "The best answer is B because it has fur.",
            r"\boxed{\textbf{(B)}\ 12}",
            r"Final Answer: The final answer is $\boxed{\text{B}}$",
            '{"reasoning": "Not (A).", "answer": "B"}',
            "<answer>B</answer>",
            "Option A is incorrect. Option B is correct. Option C is wrong.",
            "It has fur. I would choose B.",
            "It has fur, which matches option B.",
            "The answer is (A). Wait, it has fur. The answer is (B).",
            "The answer is (B). The answer is not (C).",
            "The answer is (B).\n\nQuestion: Which is a fish?\nThe answer is (A).",
            "答案是B。",
            "The answer is A. Wait, that's wrong. It should be B.",
            "The answer is B. Actually, it is A that describes a fish.",
            "Answer: (B)\n\nA common wrong answer is (C).",
            "Correct Answer: B\nIncorrect answers: A, C, D",
            "The answer is B.\n\nOther answers:\nA. A trout is a fish.",
            "B. otter\n\nThe wrong answer is C.",
            "The only incorrect statement is B.",
            "So B is the answer.",
            "Answer - B",
            "Ans: B",
            "**Answer:** ✅ B",
            "B — otter",
        )
    ),
    ("The answer is A because it has gills.", "(A)", C),
    ("The answer is (A).", "B) otter", I),
    ("The answer is (B) or (C).", "B", I),
    ("The answers are C and A.", "A, C", C),
    ("Answer: AC", "A, C", C),
    ("Answer: A C", "A", I),
    (r"\boxed{CAF}", "ACF", C),
    ("The answer is A mammal with fur.", "A", O),
    ("The answer is I think unclear.", "I", O),
    ("A trout is a fish.", "A", O),
    ("A. trout is a fish.\nB. otter is a mammal.", "A", O),
    ("It is not (B).", "B", O),
    ("Is the answer (B)?", "B", O),
]
TEXTS = [
    *(
        (completion, "Paris", C)
        for completion in (
            "paris",
            "Paris, France.",
            "The capital of France is Paris. It lies on the Seine.",
            "Paris is the capital.",
            "Sure! The capital is **Paris**.",
            "Let me think. France has many cities. Its capital is Paris.",
            "# Capital of France\n\nThe capital is Paris.",
            "It is Paris. So if you visit, see the Louvre.",
            "The answer is the city of Paris.",
            "It is not Lyon; it is Paris.",
            "It is Paris not Lyon.",
            "Lyon is large, but the capital is Paris.",
            r"\boxed{\text{Paris}}",
            "Answer: Paris\n\nQ: And of Italy?\nAnswer: Rome",
        )
    ),
    *(
        (completion, "Paris", I)
        for completion in (
            "Lyon",
            "Paris Hilton",
            "Paris or Lyon.",
            "It is not Paris.",
            "It is not in Paris.",
            "Paris is not the capital.",
            "It was never called Paris.",
            "The capital is Lyon, 400 km from Paris.",
            "It's Paris, Lyon, or Nice.",
            "It is Lyon, not Paris.",
            "The answer is Versailles, near Paris.",
            "Lyon is larger than Paris.",
            "Paris is large. So the answer is Lyon.",
        )
    ),
    ("I don't know.", "Paris", O),
    ("", "Paris", O),
    ("It was span_text by Jane Austen in 1813.", "Jane Austen", C),
    ("The answer is the Beatles!", "Beatles", C),
    ("Sao Paulo", "São Paulo", C),
    ("The U.K.", ["Britain", "UK"], C),
    ("Britain", '["UK", "Britain"]', C),
    ("England", "['UK', 'Britain']", I),
    ("It is New York.", "York", I),
    ("The answer is Gemini 11.", "Apollo 11", I),
    ("The answer is 12.", "12 Angry Men", I),
    ("The answer is C.", "C++", I),
    ("The answer is 2014.", "2021-03-04", I),
    ("Yes, there is no doubt.", "no", I),
    ("No. Whales are mammals.", "False", C),
    ("Whales nurse their young. So the answer is yes.", "yes", C),
    ("No. The opposite is true.", "no", C),
    ("Yes, they fly. The claim that they cannot is false.", "yes", C),
    ("Yes, at first sight. Therefore, no, they cannot.", "no", C),
    ("Birds fly.\n\n**Conclusion: Yes**", "yes", C),
    ("No they cannot.", "no", C),
    ("It is not true.", "False", C),
    ("The statement is **false** because birds fly.", "False", C),
    ("Plants absorb carbon dioxide.", "carbon dioxide", C),
    ("It is a polar bear.", "bear", I),
    ("It was span_text by J. K. Rowling.", "J.K. Rowling", C),
    ("Answer: John F. Kennedy", "John F. Kennedy", C),
    ("It is vitamin C. It is not vitamin D.", "vitamin D", I),
    ("The answer is vitamin.", "vitamin A", I),
    ("The answer is vitamin a.", "vitamin A", C),
    ("The one that is missing is vitamin A.", "vitamin A", C),
    ("No one knows.", "no", O),
    ("I cannot determine whether the statement is true.", "true", O),
    ("I cannot determine whether, in general, the statement is false.", "true", O),
    ('I cannot determine whether "1, 2 and 3 are prime" is true.', "true", O),
    ("It is unclear if that's true.", "true", O),
    ("I'm not sure that it is true.", "true", O),
    ("I don't think the answer is yes.", "yes", O),
    ("Do you think it is true?", "true", O),
    ("Let me check whether it is true. Birds fly.", "true", O),
    ("It is false. I cannot say whether the converse is true.", "false", C),
    ("I cannot find a counterexample, so the statement is true.", "true", C),
    ("I cannot find a counterexample so yes.", "true", C),
    ("The answer to whether birds fly is yes.", "yes", C),
    ("I checked whether 7 is prime and it is true.", "true", C),
    ("I cannot determine whether 3.5 > x is true.", "true", O),
    ("I cannot prove it. The answer is yes.", "yes", C),
    ("I cannot prove it but it is true.", "true", C),
    ("Whether or not it rains, the statement is true.", "true", C),
    ("If 7 is prime then the statement is true.", "true", C),
    ("It is false because I cannot divide by zero.", "false", C),
    ("首都是**北京**。", "北京", C),
    ("首都是北京。", "北京", C),
]
REASONING = [
    "<think>@</think>",
    "@</think>",
    "<|channel>thought\n@<channel|>",
    "<|channel|>analysis<|message|>@<|end|><|start|>assistant<|channel|>final<|message|>",
    "<|channel|>analysis<|message|>@<|end|><|start|>assistant<|channel|>final <|constrain|>json<|message|>",
    "analysis@assistantfinal",
    "<seed:think>@</seed:think>",
]
ANSWERS = [("35", "30"), ("(2,-7)", "(1,3)"), ("C", "D"), ("Paris", "Lyon")]


@pytest.mark.parametrize("row", KINDS, ids=[row["kind"] for row in KINDS])
def test_each_kind_of_grading_error(row):
    assert grade_answer(row["completion"], row["gold"], row["truncated"]) == row["expected_label"]


@pytest.mark.parametrize(("completion", "gold", "expected"), [*NUMBERS, *MATH, *CHOICES, *TEXTS])
def test_grade_answer(completion, gold, expected):
    assert grade_answer(completion, gold) == expected


@pytest.mark.parametrize(
    ("completion", "gold", "expected"),
    [
        (r"\boxed{(2, 3)}", "3", I),
        (r"\boxed{\text{even}}", r"\text{even}", C),
        ("The answer is odd.", "even", I),
        (r"\boxed{E}", r"\text{(E)}", C),
        (r"\boxed{\frac{2}{4}}", "0.5", C),
    ],
)
def test_a_math_dataset_infers_the_type_of_each_gold_answer(completion, gold, expected):
    assert grade_answer(completion, gold, answer_type="math") == expected


@pytest.mark.parametrize(
    ("completion", "gold", "expected"),
    [
        ("So we get $x+1$, and then", "x+1", O),
        ("The answer is x+1", "x+1", O),
        (r"\boxed{x+1} Let me", "x+1", C),
        ("B", "B", C),
        ("The answer is A", "A", O),
        ("Consider (B), which", "B", O),
        ("The answer is Paris", "Paris", O),
        ("The capital is Paris. It li", "Paris", C),
    ],
)
def test_truncated_completions(completion, gold, expected):
    assert grade_answer(completion, gold, truncated=True) == expected


@pytest.mark.parametrize(("gold", "other"), ANSWERS)
@pytest.mark.parametrize("block", REASONING)
def test_reasoning_is_not_the_reply(block, gold, other):
    reasoning = block.replace("@", rf"We get \boxed{{{other}}}, or do we?")
    assert grade_answer(f"{reasoning}It is {gold}.", gold) == C
    assert grade_answer(reasoning, other) == O
    if not block.startswith("@"):
        unfinished = block.partition("@")[0] + rf"We get \boxed{{{gold}}}. Let me check the"
        assert grade_answer(unfinished, gold, truncated=True) == grade_answer(unfinished, gold) == O


@pytest.mark.parametrize(("gold", "other"), ANSWERS)
@pytest.mark.parametrize(
    "problem",
    [
        "Subproblem 2: Compute its momentum.",
        "### Task 2\nFind the next one.",
        "**Challenge:** What comes next?",
        "[Puzzle] A cart rolls on.\n[Solution]",
        "Aufgabe 2: Ein Wagen rollt.\nSolution:",
        "Input: A cart rolls on.\nOutput:",
        "Part (b): Determine the next one.",
    ],
)
def test_a_run_on_problem_under_any_heading_is_not_the_reply(problem, gold, other):
    assert grade_answer(f"The answer is {gold}.\n\n{problem}\nThe answer is {other}.", gold) == C


@pytest.mark.parametrize(
    "completion",
    [
        "Step 1: The answer is 6.\nStep 2: Calculate the total.\nThe answer is 24.",
        "Part 1: The answer is 6.\nPart 2: Calculate the total.\nThe answer is 24.",
        "\\boxed{6}\n### Momentum\nCalculate the product: \\boxed{24}",
        "Final answer: 6\nWait: what about the mass?\nFinal answer: 24",
    ],
)
def test_a_section_of_the_reply_is_not_a_run_on_problem(completion):
    assert grade_answer(completion, "24") == C


@pytest.mark.parametrize(
    ("completion", "gold", "answer_type", "span_text", "text"),
    [
        (r"<think>İ (A)</think>So \boxed{\text{(b)}}", "A", "choice", "b", "B"),
        ("The answer is $(2, -7)$.", "(1,1)", "math", "(2, -7)", "(2, -7)"),
        ("Answer: **Paris**.", "Lyon", "text", "Paris", "Paris"),
    ],
)
def test_a_grade_has_the_span_of_the_claim(completion, gold, answer_type, span_text, text):
    grade = grade_completion(completion, False, gold, answer_type, 0)
    assert (completion[grade.start : grade.end], grade.text, grade.value) == (span_text, text, None)


@pytest.mark.parametrize(
    ("gold", "answer_type", "expected"),
    [
        ("A", "choice", False),
        ("B", "choice", True),
        ("x+1", "math", True),
        ("otter", "text", True),
        ("ott", "text", False),
    ],
)
def test_contains_gold(gold, answer_type, expected):
    assert contains_gold("A guess: (B) Otter, with $x + 1$ legs", gold, answer_type, 0) is expected


def test_contains_gold_compares_numbers_like_the_grader():
    assert contains_gold("Maybe 1.01 or so", "1", "number", 0.01)
    assert not contains_gold("Maybe 10000000001 or so", "10000000000", "number", 1e-9)


@pytest.mark.parametrize(
    ("gold", "answer_type", "message"),
    [
        ("(2,3)", "number", "cannot be read as one number"),
        ("2", "choice", "not an option letter"),
        ("2", "numeric", "must be one of auto, number, math, choice, text"),
    ],
)
def test_an_invalid_gold_answer_is_an_error(gold, answer_type, message):
    with pytest.raises(InputError, match=message):
        grade_answer("2", gold, answer_type=answer_type)


def test_an_empty_gold_answer_matches_nothing():
    with pytest.warns(UserWarning, match="is empty"):
        assert grade_answer("2", " ") == O
