"""Inferring a dataset's answer type, and rejecting gold answers that do not fit it."""

import pytest

from layertap.pipelines.answers.gold import find_invalid_gold, get_gold_value, infer_answer_type


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        (r"2,\! 502,\! 500", 2502500),
        (r"440\text{ cm}^2", 440),
        (r"90^\circ", 90),
        ("She has 18 eggs.", 18),
        ("The answer is 18 because 9 * 2 is 18 too.", 18),
        ("Half of 36 is 18, so she sells that many.\nShe makes 18 dollars", 18),
        ("12 Joules", 12),
        ("$5 per hour", 5),
    ],
)
def test_plain_numbers(cell, value):
    assert get_gold_value(cell) == value


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        *(
            (cell, "math")
            for cell in (
                r"\begin{pmatrix} 7 \\ -2 \end{pmatrix}", "x = 1 or x = 2", "x^2 = 4", "x + y = 5", "2x = 4",
                *("x + y + z - 1 = 0", "x^2 + y^2 = 25", r"3 \text{ and } 8", "3 and 8", "x = 1, y = 2"),
                *("$27 m^{6} n^{9}$", "6 r^2", "3 a", "112_{6}", "(12,102)", "[0, 1]", "x > 3", r"x \le 3", "1:2"),
                *("2 + 3i", "x", r"\infty", r"\pm 3", r"\{3\}", "2ab", r"y = 2x + 3", r"5 \pm 2", "f(x) = 2x"),
            )
        ),
        *((cell, "choice") for cell in ("B", " (A)", r"\text{(C)}", "b", "B) otter", "A, C", "The answer is (B).")),
        *((cell, "text") for cell in ("Paris", "UK", "Apollo 11", "June 20", "4 July", "1960s", "C. S. Lewis", "no")),
        ('["1969", "Apollo 11", "the Eagle"]', "text"),
        ('["3", "4"]', "number"),
    ],
)  # fmt: skip
def test_the_type_of_one_gold_answer(cell, expected):
    assert infer_answer_type([cell]) == expected


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["18", "So 2 * 9.\n#### 18", "3/4"], "number"),
        (["18", "(2,2)"], "math"),
        (["18", r"\text{even}", "(C)", "x+1"], "math"),
        (["a", "e", "j"], "choice"),
        (["A. trout", "B. otter"], "choice"),
        (["E. coli", "B. subtilis"], "text"),
        (["Paris", "1969", "Jane Austen", "K"], "text"),
    ],
)
def test_the_type_of_a_dataset(cells, expected):
    assert infer_answer_type(cells) == expected


@pytest.mark.parametrize(
    ("cells", "answer_type", "index"),
    [
        (["7", "1,5"], "auto", 1),
        (["7", "(1,200)"], "auto", 1),
        (["7", "1,5"], "math", None),
        (["7", "1,5", "x+1"], "auto", None),
        (["(1)", "(3)"], "auto", None),
        (["7", "8", "x+1"], "number", 2),
        (["A", "2"], "choice", 1),
    ],
)
def test_find_invalid_gold(cells, answer_type, index):
    invalid = find_invalid_gold(cells, answer_type)
    assert (invalid and invalid[0]) == index
