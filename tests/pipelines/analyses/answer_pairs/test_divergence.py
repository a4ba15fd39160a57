"""Finding the token at which two numbers differ, and a number's first appearance."""

import itertools
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layertap.pipelines import final_claim
from layertap.pipelines.analyses.answer_pairs.divergence import UnusablePairError, find_sides
from layertap.pipelines.analyses.answer_pairs.numerals import decode_number, find_first_appearance

DIGITS, WORDS = r" ?[A-Za-z]+|.|\n", r" ?[A-Za-z]+| ?\d{1,3}|.|\n"
"""Token patterns like those of SmolLM2 and Qwen (DIGITS) and of GPT-2 (WORDS). A token's text serves as its id."""


def make_sample(text, gold, pattern, prompt="Fence of 60?", stopped=True):
    tokens, claim = re.findall(pattern, text), final_claim(text)
    ends = list(itertools.accumulate(map(len, tokens)))
    return {
        "sequence_id": text, "text": text, "prompt": prompt, "prompt_length": 1, "gold": gold,
        "token_ids": [prompt, *tokens] + ["<stop>"] * stopped, "token_ends": ends + [len(text)] * stopped,
        "answer": claim.value, "answer_start": claim.start, "answer_end": claim.end,
    }  # fmt: skip


def find_text_sides(correct_text, incorrect_text, gold, pattern=DIGITS, occurrence="final", **options):
    samples = (make_sample(text, gold, pattern, **options) for text in (correct_text, incorrect_text))
    return find_sides(*samples, occurrence, lambda text: re.findall(pattern, text))


def describe_side(side):
    return "".join(side.tokens[1:]), side.emitted_token, side.counterpart_token


@pytest.mark.parametrize(
    ("correct_text", "incorrect_text", "gold", "pattern", "correct_side", "incorrect_side"),
    [
        ("A = 225.", "So A = 900.", 225, DIGITS, ("A = ", "2", "9"), ("So A = ", "9", "2")),
        ("A = 225.", "So A = 250.", 225, DIGITS, ("A = 2", "2", "5"), ("So A = 2", "5", "2")),
        ("A = 225 m", "A = 2250 m", 225, DIGITS, ("A = 225", " m", "0"), ("A = 225", "0", " m")),
        ("A = 225", "A = 22", 225, DIGITS, ("A = 22", "5", "<stop>"), ("A = 22", "<stop>", "5")),
        ("225", "900", 225, DIGITS, ("", "2", "9"), ("", "9", "2")),
        ("A = 225.", "A = -225.", 225, DIGITS, ("A = ", "2", "-"), ("A = ", "-", "2")),
        ("v = 17.15", "v = 17.8", 17.146, WORDS, ("v = 17.", "15", "8"), ("v = 17.", "8", "15")),
        ("A = 225.", r"\boxed{900}", 225, WORDS, ("A =", " 225", " 900"), (r"\boxed{", "900", "225")),
        ("A = 144.", "A = 1,250.", 144, DIGITS, ("A = 1", "4", ","), ("A = 1", ",", "4")),
    ],
)
def test_the_sides_split_at_the_first_token_that_differs(
    correct_text, incorrect_text, gold, pattern, correct_side, incorrect_side
):
    assert list(map(describe_side, find_text_sides(correct_text, incorrect_text, gold, pattern))) == [
        correct_side,
        incorrect_side,
    ]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.integers(0, 3000), min_size=2, max_size=2, unique=True), st.sampled_from([DIGITS, WORDS]))
def test_the_tokens_of_a_side_reproduce_its_text_and_decode_to_its_number(numbers, pattern):
    texts = [f"Let x = 7.\nThe answer is {numbers[0]} m.", f"The answer is {numbers[1]} m."]
    try:
        sides = find_text_sides(*texts, numbers[0], pattern)
    except UnusablePairError:
        assert pattern == WORDS
        assert str(numbers[0]).startswith(str(numbers[1])[:3])
        return
    for side, other, text, number in zip(sides, sides[::-1], texts, numbers, strict=True):
        assert "".join(side.tokens[1:] + side.remaining_tokens) == text[:-1]
        assert side.emitted_token == other.counterpart_token != side.counterpart_token
        assert decode_number(side.number_prefix, side.remaining_tokens) == (number, True)


@pytest.mark.parametrize(
    ("correct_text", "incorrect_text", "gold", "options", "reason"),
    [
        ("v = 14 m", "v = 14.7 m", 14, {}, "still a prefix"),
        ("v = 13.9", "v = 14.7", 14, {}, "still a prefix"),
        ("A = 1225", "A = 1,250", 1225, {}, "still a prefix"),
        ("A = 225", "A = 225/4", 225, {}, "plain digits"),
        ("A = 225", "A = 2 million", 225, {"occurrence": "first"}, "plain digits"),
        ("A = 225", "A = 22", 225, {"stopped": False}, "ends before"),
        ("A = 225", "P = 60, so A = 60", 225, {"occurrence": "first"}, "prompt already contains"),
        ("v = 14", "From rest, v0 = 0.\nSo v = 0", 14, {"occurrence": "first"}, "common constant"),
    ],
)
def test_a_pair_without_a_usable_divergence_is_excluded(correct_text, incorrect_text, gold, options, reason):
    with pytest.raises(UnusablePairError, match=reason):
        find_text_sides(correct_text, incorrect_text, gold, **options)


def test_a_labeler_must_return_a_number_but_needs_no_span():
    correct, incorrect = (
        make_sample(text, 25, DIGITS) | {"answer_start": None} for text in ("25, so 25", "27, so 27 or 127")
    )
    assert describe_side(find_sides(correct, incorrect, "final", list)[1]) == ("27, so 2", "7", "5")
    with pytest.raises(UnusablePairError, match="does not occur in the text"):
        find_sides(correct, incorrect | {"answer": None}, "final", list)


def test_the_first_occurrence_is_where_each_side_first_writes_its_number():
    correct_side, incorrect_side = find_text_sides(
        "15 * 15 = 225", "A = 30 * 30 = 900\nSo A = 900.", 225, occurrence="first"
    )
    assert (describe_side(correct_side), correct_side.repeated) == (("15 * 15 = ", "2", "9"), False)
    assert (describe_side(incorrect_side), incorrect_side.repeated) == (("A = 30 * 30 = ", "9", "2"), True)


@pytest.mark.parametrize(
    "marked",
    [
        "1900, 9000 and 0.900 give «900», so 900",
        "x^2, y^{2}, side2, v_2, x^{-2} and m/s^2 give «2», so 2",
        "Step 3: go\n3. on\n**3.** and (1:3) give «3», so 3",
        "S = -225 + 450 = «225», so 225",
        "450-«225» = 225",
        "x - 5, x-5 and «-5», so -5",
        r"v \approx«31.304», so 31.3",
        "31.36 and «31.30», so 31.3",
        "g = 9.8, so «10»",
        "«1,600», so 1600",
    ],
)
def test_find_first_appearance(marked):
    text, start = re.sub("[«»]", "", marked), marked.index("«")
    assert find_first_appearance(text, re.search(r"\S+$", text).span()) == (start, marked.index("»") - 1)


@pytest.mark.parametrize(
    ("prefix", "pieces", "expected"),
    [
        ("2", ["2", "5"], (225, False)),
        ("2", ["2", "5", "."], (225, False)),
        ("2", ["2", "5", ".", "\n"], (225, True)),
        ("2", [" 5"], (2, True)),
        ("", [" ", "-", "1", ",", "200", ".", "5", "}"], (-1200.5, True)),
        ("", ["{25"], (25, False)),
        ("", [" "], (None, False)),
        ("", [" x", "2"], (None, True)),
    ],
)
def test_decode_number(prefix, pieces, expected):
    assert decode_number(prefix, pieces) == expected
