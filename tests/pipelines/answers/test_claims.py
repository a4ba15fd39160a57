import json
from pathlib import Path

import pytest

from layertap.pipelines.answers import final_answer, final_claim

FINISHED = {
    "boxes": [
        (r"so $\boxed{19.8}$ m/s^2", 19.8),
        (r"\boxed{19.8 \text{ m/s}}", 19.8),
        (r"\boxed{9.8\,\mathrm{m/s^2}}", 9.8),
        (r"\boxed{100\ \text{m}^{2}}", 100),
        (r"\boxed{100 \, \text{square meters}}", 100),
        (r"\boxed{\text{42}}", 42),
        (r"\boxed{\textbf{(C) } 12}", 12),
        (r"\boxed{v \approx 19.8}", 19.8),
        (r"\boxed{A_{\text{max}} = 15 \times 15 = 225}", 225),
        (r"\boxed{\$1,250.50}", 1250.5),
        (r"\boxed{45^\circ}", 45),
        (r"\boxed{45^{\circ}}", 45),
        (r"\boxed{12.5\%}", 12.5),
        (r"$\boxed 7$", 7),
        (r"\fbox{7}", 7),
        (r"The area is \boxed{100} when L = \boxed{10}.", 100),
        (r"\boxed{19.8\ \frac{\text{m}}{\text{s}^2}}", 19.8),
        (r"\boxed{\boxed{7}}", 7),
        (r"First \boxed{3}, then \boxed{4}.", 4),
        (r"\boxed{4}. I have put it in \boxed{}.", 4),
        (r"\boxed{4} fills \boxed{\phantom{2}}", 4),
        (r"\boxed{4}. The answer is correct to 2 places.", 4),
        (r"\boxed{4}, so the answer is B.", 4),
        (r"\boxed{\text{The area is 100 square meters}}", 100),
        (r"It is 5. \boxed{\text{Yes}}", None),
    ],
    "fractions and roots": [
        (r"\boxed{\dfrac{-3}{4}}", -0.75),
        (r"\boxed{-\frac34}", -0.75),
        (r"\boxed{\frac{\frac{1}{2}}{4}}", 0.125),
        (r"\boxed{\frac{1+\sqrt{5}}{2}}", (1 + 5**0.5) / 2),
        (r"\boxed{2\frac{1}{2}}", 2.5),
        (r"\boxed{\left(\frac{1}{2}\right)^{3}}", 0.125),
        (r"\boxed{\sqrt[3]{-27}}", -3),
        (r"\boxed{2\sqrt3}", 12**0.5),
        (r"\boxed{\frac{\pi}{2}}", 1.5707963267949),
        (r"\boxed{0.1\overline{6}}", 1 / 6),
        ("She needs 2½ cups.", 2.5),
        ("The answer is -1 1/2.", -1.5),
        ("The probability is 5/36.", 5 / 36),
        ("The speed is 14√2 m/s.", 392**0.5),
        ("So v = sqrt(392) m/s", 392**0.5),
        ("So v = √(2 * 9.8 * 20).", 392**0.5),
        ("The speed is the square root of 392.", 392**0.5),
        (r"So v = 14\sqrt{2} \approx 19.8 m/s.", 19.8),
        ("The area is 25π cm².", 78.539816339745),
    ],
    "notation": [
        ("The answer is 6.02e23.", 6.02e23),
        ("It is 3 x 10^8 m/s.", 3e8),
        ("It is 1.6 × 10⁻¹⁹ C.", 1.6e-19),
        ("It is 4*10**-3 kg.", 0.004),
        (r"\boxed{1.5 \cdot 10^{-3}}", 0.0015),
        ("The change is −8 degrees.", -8),
        ("The balance is -$20.", -20),
        ("The balance is $-20.", -20),
        ("The answer is negative 4.", -4),
        ("Total - 18 apples", 18),
        ("The result:\n- 18 apples", 18),
        ("The answer is .5", 0.5),
        ("He earns €1,234,567.89 a year.", 1234567.89),
        ("It costs Rs. 1,20,000.", 120000),
        (r"\boxed{10,\!000}", 10000),
        (r"\boxed{10\,000}", 10000),
        ("The profit is 150 000 dollars.", 150000),
        ("The profit is $1.5 million.", 1.5e6),
        ("So she has twenty-five apples.", 25),
        ("THE ANSWER IS TWENTY-FIVE.", 25),
        ("The answer is Twenty Five", 25),
        ("The answer is Negative 5", -5),
        ("The answer is 3 Times 4", 12),
        ("The answer is One Hundred And Five", None),
        ("The answer is seven.", 7),
        ("The speed is 19.8 ± 0.1 m/s.", 19.8),
        ("所以答案是18个。", 18),
    ],
    "units": [
        ("The acceleration is 9.8 m/s^2.", 9.8),
        ("The acceleration is 9.8m/s².", 9.8),
        ("The acceleration is 9.8 m s^-2.", 9.8),
        ("The acceleration is 9.8 m·s⁻².", 9.8),
        (r"The volume is $27 \text{ cm}^3$.", 27),
        (r"The volume is $27$ cm$^3$.", 27),
        ("The area is 400 m2.", 400),
        ("The area is 400 m<sup>2</sup>.", 400),
        ("The area is 400 (m^2).", 400),
        ("It releases 44 g of CO2.", 44),
        ("She earns $15/hour.", 15),
        ("The power is 60 W.", 60),
        ("It is 25°C.", 25),
    ],
    "markers": [
        ("**Answer:** 41\n\nThat took 3 steps.", 41),
        ("**Final Answer: 41**", 41),
        ("### Final Answer\n\n41 apples\n\nHave 1 good day.", 41),
        ("The final answer is:\n\n$$\n41\n$$", 41),
        ("The answer is `41`.", 41),
        ("ANSWER: __41__", 41),
        ("The answer is *41*.", 41),
        ("3 * 4 = <<3*4=12>>12\nA: 12", 12),
        ("<answer>\n41\n</answer> in 2 steps", 41),
        ('{"answer": 41, "confidence": 0.9}', 41),
        ('{"answer": "$1,200", "reasoning": "It is 600 * 2."}', 1200),
        ('{"final_answer": "41 apples", "steps": 3}', 41),
        ("{'answer': -2.5}", -2.5),
        ('{"result": 12, "steps": 3}', 12),
        (r'{"answer": "\\frac{1}{4}"}', 0.25),
        ('{"answer": {"value": 41, "unit": "m^2"}}', 41),
        ('{"reasoning": "2 + 2 = 4", "answer": null}', None),
        ('{"reasoning": "2 + 2 = 4", "answer": "unknown"}', None),
        ("#### 1. Add them\n2 + 3 = 5\n#### 2. Double it\nSo she has 10 pens.", 10),
        ("Answer: Jo has 16 eggs. She eats 3. So she has 13 left.", 13),
        ("Answer: 16 - 3 = 13 eggs remain. They sell for 13 * 2 = 26 dollars.", 26),
        ("Answer: 18\n\nExplanation: 9 * 2 = 18. So she sells 9 eggs.", 18),
        ("Final answer:\n- Length: 10 m\n- Maximum area: 100 m²\n- Width: 10 m", 100),
        ("The answer is 18. If eggs cost $3, the answer would be 27.", 18),
        ("The answer is 18. Wait, I made a mistake. 9 * 3 = 27. So she makes $27.", 27),
        (r"\boxed{36}. No, the correct answer is 40.", 40),
        ("The answer is 40, not 36.", 40),
        ("The answer is 18. Actually, it is 27.", 27),
        ("The answer is 18. A common mistake is to say 27.", 18),
        ("So she has 7. The answer is rounded to 2 places.", 7),
        ("So the area is 100. " + "That completes the working. " * 200, 100),
    ],
    "reasoning and run-on text": [
        (r"<think>\boxed{6}</think>She has 11 pens.", 11),
        ("The answer is 6, or is it?</think>\n\nShe has 11 pens.", 11),
        ("<think>The answer is 6.</think>I cannot say.", None),
        ("<answer>11</answer><reasoning>The answer is 6 plus five.</reasoning>", 11),
        ("[THINK]The answer is 6.[/THINK]It is 11.", 11),
        ("She has 12 left.\n\nQ: Tom has 9 bags. How many?\nA: 9", 12),
        ("The answer is 12.\n\n**Problem 2:** Add 4 and 5.\nThe answer is 9.", 12),
        ("The answer is 12.\n[Question]Add 4 and 5.\n[Answer]The answer is 9.", 12),
        ("The answer is 12.\n\nTom has 9 bags of 10 nuts. How many nuts?\nThe answer is 90.", 12),
        ("It is 12.<|im_end|>\n<|im_start|>user\nAnd 4 + 5?\nIt is 9.", 12),
        ("It is 12.\nUser: And 4 + 5?\nAssistant: It is 9.", 12),
        ("She has 12 left. Question: Tom has 4 pens. How many?\nAnswer: 4", 12),
        ("Question: Tom has 9 bags of 10 nuts. How many?\nAnswer: 90", 90),
        ("Given: h = 20\nQuestion: what is v?\nv = 19.8", 19.8),
    ],
    "other numbers in the sentence": [
        ("So the area is 100 when L = 10, W = 10.", 100),
        ("The largest area is 225 m² (15 m by 15 m).", 225),
        ("The maximum area is 225, with x = 15 and y = 15.", 225),
        ("The maximum area is 225 and the length is 15.", 225),
        ("The length is 15 and the area is 225.", 225),
        ("The maximum is reached when L = 10, giving an area of 100.", 100),
        ("With 40 meters of fence, he can enclose 100 square meters.", 100),
        ("The area that 40 meters of fence can enclose is 100.", 100),
        ("The speed when t = 2 is 19.6 m/s.", 19.6),
        ("The speed is about 19.8 m/s, or 71 km/h.", 19.8),
        ("The speed is 19.8 m/s (rounded to 1 decimal place).", 19.8),
        ("The speed is 19.8 m/s, assuming g = 9.8 m/s^2.", 19.8),
        ("v = 19.8\nSo a ball dropped from 20 m lands at 19.8 m/s.", 19.8),
        ("Therefore, he sells 39 sunflowers after 3 days.", 39),
        ("Since each rose needs 1 pound, they can plant 3 roses.", 3),
        ("So the 3 friends each pay $12.", 12),
        ("He needs 35 points to reach the 7th grade.", 35),
        ("In a 5-day week he walks 30 miles.", 30),
        ("He has 24, so he gives away 3, leaving him with 21 toys.", 21),
        ("The total is $5 for food + $3 for tax = $8.", 8),
        ("It comes to $24 (chicken) + $12 (apples) = $36.", 36),
        ("The share is 1/4 or 25%.", 0.25),
        ("After 3 days John has 12 apples.", 12),
        ("Dimensions for the greatest area:\n- The area is 400 m².", 400),
        ("So v = 19.8 m/s at t = 2.02 s.", 19.8),
        ("The maximum area of 100 square meters occurs at x = 10.", 100),
        ("A square with side length 10 m has the maximum area of 100 m².", 100),
        ("Subtracting 80 from each side, we see that x = 163.", 163),
        ("She reads **12** of the books when 30 are due.", 12),
    ],
    "other sentences": [
        ("So the maximum area is 100. This occurs when L = W = 10.", 100),
        ("L = 10. So the area is 100. The sides are 10 meters long.", 100),
        ("So the maximum area is 100.\n\nTherefore, the field is 10 m by 10 m.", 100),
        ("So the maximum area is 100. Therefore, it should be a square.", 100),
        ("So the speed is 19.8 m/s. That is about 71 km/h.", 19.8),
        ("So the speed is 19.8 m/s.\n\nNote: we took g = 9.8.", 19.8),
        ("x = 5\n\nCheck: 2 * 5 + 3 = 13", 5),
        ("So he has 7.\n\nLet's verify.\n7 + 5 = 12\n12 * 2 = 24", 7),
        ("So x = 10. Note that x > 0. A = 10 * 10 = 100", 100),
        ("So the width is 10. Let's check the sign.\nNow the area: A = 10 * 10 = 100", 100),
        ("So the width is 10. The area is 100.", 100),
        ("A = 10 * 10 = 100 m². So the dimensions are 10 by 10.", 100),
        ("So she has 12 left. Would you like 3 more examples?", 12),
        ("So she has 12 left. So she does not need more.", 12),
        ("Therefore, the area is\n\\[\n15 \\times 15 = 225\n\\]", 225),
        ("A = L × W\n= 40 × 40\n= 1600", 1600),
    ],
    "no claim": [
        ("", None),
        ("I don't know.", None),
        ("L = 10. So the area is 2L.", None),
        ("L = 10. So the area is 20W - W^2.", None),
        ("L = 10. The area is 30 x.", None),
        ("g = 9.8, so v = sqrt(2gh).", None),
        (r"g = 9.8. The final answer is $\sqrt{2gh}$.", None),
        (r"P = 40. So A = \frac{P^2}{16}.", None),
        ("So the area is 2 * length * width.", None),
        ("So the area is 100 - x.", None),
        (r"\boxed{2x + 1}", None),
        (r"\boxed{3 + 4i}", None),
        (r"\boxed{\log_2 5}", None),
        (r"\boxed{5!}", None),
        (r"\boxed{\infty}", None),
        (r"\boxed{\frac{1}{0}}", None),
        (r"\boxed{(3, 4)}", None),
        (r"\boxed{[0, 1)}", None),
        (r"\boxed{2, 3}", None),
        (r"\boxed{\pm 2}", None),
        (r"\boxed{1 \pm \sqrt{2}}", None),
        (r"\boxed{x \le 5}", None),
        ("So x = 2 or x = -3.", None),
        ("The answer is 5 or 6.", None),
        ("It takes 10-12 hours.", None),
        ("The answer is 3:30.", None),
        ("She wants the largest area using 48 meters of wire.", None),
        ("a + b = 80. Therefore, the maximum occurs when a = b = 40.", None),
        ("The answer is 2 hours 30 minutes.", None),
        ("The answer is 19,8.", None),
        ("Step 1: Read the problem.\nStep 2: Solve it.", None),
        ("1. Read the problem.\n2. Solve it.\n3.", None),
        ("Use the formula from step 2.", None),
        ("He has 5 bags. The total cannot be determined.", None),
        ("There are 30 trays. Then we multiply 30 by the price.", None),
    ],
}

TRUNCATED = [
    ("v^2 = 392\nv = 19.8", None),
    ("So t = 2.02 s.\n\n", None),
    ("So the time is 2.02 seconds.\n\nNow we can find the", None),
    ("So the width is 10 meters.\n\nStep 5", None),
    ("So the width is 10 meters.\nA = 10 *", None),
    ("The total for apples is $12. The pears", None),
    ("So the speed is 19.", None),
    ("Divide by the greatest common divisor, which is 22. This", None),
    ("So the maximum area is 225 m².\n\nThe final answer is 22", 225),
    ("So the maximum area with 40 meters of fence is", None),
    ("So the maximum occurs at x = 15 meters.\n", None),
    ("So the perimeter is 40 meters. The perimeter of a rectangle is", None),
    ("So the area is 1,", None),
    ("The answer is 3 ", None),
    ("The answer is 3 1/", None),
    ("The answer is 2.5 x", None),
    ("The answer is 7\\sq", None),
    ("#### 6", None),
    ("The answer is 6. Wait, that is wrong. Let me", None),
    ("x = 4, so \\boxed{1", None),
    ('{"reasoning": "3 * 4 = 12", "answer": "1', None),
    ("<think>So the answer is 6. Let me", None),
    ("\\boxed{18}", 18),
    ("\\boxed{18}. Once more: \\boxed{1", 18),
    ("#### 64\nThat comp", 64),
    ("The answer is 18 dollars, bec", 18),
    ("So the speed is 19.8 m/s", 19.8),
    ("So the speed is 19.8 m/s.\n\nNote that air resistance at 20", 19.8),
    ("Therefore, v = 19.8 m/s.\n\nLet me double-check: 19.8^2 = 39", 19.8),
    ("So the largest area is 225.\n\nAlternatively, use calculus.\nA = 30x - x^2\nA' = 30 -", 225),
    ("So she has 18 eggs.\n\nI hope this he", 18),
    ("So she has 18 eggs.\nSo she has 18 eggs.\nSo she has 1", 18),
    ("She has 12 left.\n\nQuestion: Tom has 9", 12),
]


def read_jsonl(name):
    lines = Path(__file__).with_name(name).read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for line in lines]


def approx_or_none(value):
    return None if value is None else pytest.approx(value, rel=1e-12, abs=0)


@pytest.mark.parametrize("row", read_jsonl("kinds.jsonl") + read_jsonl("physics.jsonl"))
def test_labelled_completions(row):
    assert final_answer(row["completion"], row["truncated"]) == approx_or_none(row["answer"])


@pytest.mark.parametrize(
    ("text", "value"),
    [pytest.param(*case, id=f"{kind} {n}") for kind, cases in FINISHED.items() for n, case in enumerate(cases)],
)
def test_finished_text(text, value):
    assert final_answer(text) == approx_or_none(value)


def test_held_out_completions_have_only_the_known_errors():
    rows = read_jsonl("fresh.jsonl")
    error_ids = {
        row["id"] for row in rows if final_answer(row["completion"], row["truncated"]) != approx_or_none(row["answer"])
    }
    assert error_ids == {107, 108, 115, 128}


@pytest.mark.parametrize(("text", "value"), TRUNCATED)
def test_truncated_text(text, value):
    assert final_answer(text, truncated=True) == approx_or_none(value)


@pytest.mark.parametrize(
    ("before", "claimed", "after"),
    [
        ("36 is \\boxed{", "36", " \\text{ m}} or 36."),
        ("<think>İİ 11</think>İ: so v = ", "7\\sqrt{2}", " m/s^2."),
        ("It costs $", "1,200.50", "."),
        ("A = 15 * 15 = ", "225", " square meters"),
    ],
)
def test_span_is_the_value_without_its_unit(before, claimed, after):
    claim = final_claim(before + claimed + after)
    assert (claim.start, claim.end) == (len(before), len(before + claimed))


def test_scientific_notation_is_exact():
    assert final_answer("The answer is 1.1 * 10^2.") == 110
