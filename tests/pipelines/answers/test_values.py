import pytest

from layertap.pipelines.answers.gold import get_gold_value
from layertap.pipelines.answers.values import contains_number, read_number


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1,200", 1200),
        ("3/4", 0.75),
        (r"\frac{3}{8}", 0.375),
        ("$54.00", 54),
        ("2.5e3", 2500),
        ("−8", -8),
        ("+8", 8),
        (" 18. ", 18),
        ("25%", 25),
        ("0", 0),
        ("2 + 3 * 4", 14),
        ("-2^2", -4),
        ("2^3^2", 512),
        ("8 / 4 / 2", 1),
        (r"7\sqrt{2}", 98**0.5),
    ],
)
def test_read_number(text, value):
    assert read_number(text) == pytest.approx(value)
    assert get_gold_value(text) == pytest.approx(value)


@pytest.mark.parametrize(
    "text", ["", "-", "x", "2x", "18 dollars", "1,5", "1 2", "(1", "1)", "1 +", "nan", "inf", "1e999", "1/0"]
)
def test_read_number_rejects_other_text(text):
    assert read_number(text) is None


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("She sells 16 - 7 = <<16-7=9>>9 eggs.\n#### 18", 18),
        ("3 * 400 = 1200\n#### 1,200", 1200),
        ("The answer is 18.", 18),
        (r"Thus $\boxed{\frac{1}{2}}$.", 0.5),
        ("19.8 m/s^2", 19.8),
        ("x = -3", -3),
        ("9 * 2 = 18 dollars", 18),
    ],
)
def test_gold_value_from_text(text, value):
    assert get_gold_value(text) == value


@pytest.mark.parametrize(
    "text",
    [
        *("", "Paris", "NaN", "1,5", "#### 1,5", "1.200,50", "12,34", "0,500", "1.2.3", "3:30", "2x", "B12"),
        *("3 or 4", "3, 4", "10-12", "2021-03-04", "1/2/2021", "(3, 4)", "x > 3", "between 3 and 4", "1 2"),
        *(
            "5 apples and 3 pears",
            r"\boxed{x + 1}",
            "3 is wrong, and no other is known",
            "2 hours 30 minutes",
        ),
    ],
)
def test_gold_value_is_none_for_ambiguous_text(text):
    assert get_gold_value(text) is None


@pytest.mark.parametrize(
    ("text", "value", "is_mentioned"),
    [
        ("so v = 19.80 m/s, and then", 19.799, True),
        ("so v = 19.9 m/s", 19.799, False),
        ("it costs $1,200 or so", 1200, True),
        ("it costs $1,200 or so", 200, False),
        ("x = -8", -8, True),
        ("x = -8", 8, False),
        ("10-8", 8, True),
        ("10-8", -8, False),
        (r"about \frac{3}{8} of it", 0.375, True),
        ("392/2", 392, True),
        ("392/2", 196, True),
        (r"v = 14\sqrt{2}", 19.799, True),
        (r"2.5 \times 10^{3}", 2500, True),
        ("9.8 m/s^2 of CO2", 2, False),
        ("the sides 3,4,5", 4, True),
        ("x = 0", 0, True),
        ("", 0, False),
    ],
)
def test_contains_number(text, value, is_mentioned):
    assert contains_number(text, value, 1e-3) is is_mentioned
