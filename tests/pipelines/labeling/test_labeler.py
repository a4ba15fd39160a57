"""Labeling one completion."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layertap.pipelines import InputError
from layertap.pipelines.config.study import LabelerConfig
from layertap.pipelines.labeling.labeler import Labeler, LabelerInput


def label_text(text, gold=100.0, truncated=False, gold_text=None, **settings):
    gold_text = gold_text or (None if gold is None else repr(gold))
    return Labeler.from_config(LabelerConfig(**settings)).label_sample(
        LabelerInput("id-1", 3, "Why?", text, truncated, gold, gold_text)
    )


@pytest.fixture
def write_labeler(tmp_path):
    def write(source):
        (tmp_path / "mine.py").write_text(source)
        return f"{tmp_path}/mine.py:f"

    return write


@settings(derandomize=True)
@given(st.integers(-(10**7), 10**7), st.integers(-(10**7), 10**7), st.integers(0, 20))
def test_a_claim_is_correct_exactly_within_the_tolerance(gold, answer, percent):
    for claimed in (answer, gold, gold + abs(gold) * percent // 100, gold + abs(gold) * percent // 100 + 1):
        result = label_text(text := f"So the answer is {claimed}.", float(gold), tolerance=percent / 100)
        assert result.label == ("correct" if 100 * abs(claimed - gold) <= percent * abs(gold) else "incorrect")
        assert text[result.answer_start : result.answer_end] == str(claimed)


def test_by_default_a_large_answer_that_is_off_by_one_is_incorrect():
    assert label_text("The answer is 1,000,001.", 1e6).label == "incorrect"


@pytest.mark.parametrize(
    ("text", "truncated", "expected"),
    [
        ("v = 7, or rather v = 100.", False, ("correct", 100, None)),
        ("v = 1,200 m/s", False, ("incorrect", 1200, None)),
        ("v = 100, and v = 9", True, ("correct", 100, None)),
        (r"\boxed{100}", False, ("off_topic", None, True)),
        ("v = ...", False, ("off_topic", None, False)),
    ],
)
def test_a_regex_reads_its_last_complete_match(text, truncated, expected):
    result = label_text(text, truncated=truncated, regex=r"v = ([\d.,]+)")
    assert (result.label, result.answer, result.holds_gold) == expected


@pytest.mark.parametrize(
    ("returned", "label"),
    [("100", "correct"), ("'3/4'", "incorrect"), ("True", "correct"), ("False", "incorrect"), ("None", "off_topic"),
     ("'incorrect'", "incorrect"), ("'refusal'", "refusal"), ("float('nan')", "off_topic"), ("0", "incorrect")],
)  # fmt: skip
def test_a_function_returns_a_number_or_a_label(write_labeler, returned, label):
    assert label_text("", labeler=write_labeler(f"def f(text): return {returned}")).label == label


def test_a_function_gets_the_arguments_that_it_names(write_labeler):
    labeler = write_labeler("def f(completion, prompt, gold): return (completion, prompt, gold) == ('B.', 'Why?', 'B')")
    assert label_text("B.", gold=None, gold_text="B", labeler=labeler).label == "correct"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(text): return 1 / 0", r"sample 3 of the prompt 'Why\?' \(sequence_id id-1\): ZeroDivisionError"),
        ("def f(text): return ['yes']", r"returned \['yes'\], not a number"),
        ("def f(text): return 'yes,\\nbecause'", "a class name is one line"),
        ("def f(text):\n while True:\n  try: sum(range(99))\n  except Exception: pass", "over 2 s on sample 3"),
        ("def f(text, answer): pass", "must take the text first"),
        ("def g(text): pass", "defines no function 'f'"),
        ("def f(:", "fails to load: SyntaxError"),
    ],
)
def test_an_invalid_function_raises_an_error_that_names_the_cause(write_labeler, source, message):
    with pytest.raises(InputError, match=message):
        label_text("", labeler=write_labeler(source), label_seconds=2)


def test_loading_the_labelers_file_does_not_count_against_a_samples_timeout(write_labeler):
    source = "import signal\ntimer = signal.getitimer(signal.ITIMER_REAL)\ndef f(text): return timer == (0, 0)"
    assert label_text("", labeler=write_labeler(source)).label == "correct"


def test_a_regex_that_backtracks_exponentially_times_out():
    with pytest.raises(InputError, match=r"over 0\.2 s on sample 3"):
        label_text("1" * 60 + "x", regex=r"(\d+)+$", label_seconds=0.2)


@pytest.mark.parametrize(
    ("regex", "text", "gold_text", "expected"),
    [
        (r"\(([AB])\)", "Not (A) but (B).", "B", ("correct", "B", "B")),
        (r"\([AB]\)", "It is (A)", " (B)", ("incorrect", "A", "A")),
        (r"([AB])$", "B", "(B)", ("correct", "B", "B")),
        (r"point (.*)!", "The point (2, -7)!", "(2,-7)", ("correct", "(2, -7)", "(2, -7)")),
        (r"city: (\w+)", "city: PARIS!", '["Paris", "Lutetia"]', ("correct", "PARIS", "PARIS")),
        (r"city: (\w+)", "city: Lyon!", "Paris", ("incorrect", "Lyon", "Lyon")),
    ],
)
def test_a_capture_is_compared_as_the_type_of_the_gold_answer(regex, text, gold_text, expected):
    result = label_text(text, gold=None, gold_text=gold_text, truncated=True, regex=regex)
    assert (result.label, result.answer_text, text[result.answer_start : result.answer_end]) == expected


@pytest.mark.parametrize(
    ("returned", "gold_text", "pair", "label"),
    [
        ("'(b)'", "B", None, "correct"),
        ("'A'", "B", None, "incorrect"),
        ("'refusal'", "B", None, "refusal"),
        ("'paris'", "Paris", None, "correct"),
        ("'off_topic'", "Paris", None, "off_topic"),
        ("'hedge'", "Paris", "refusal,answer", "hedge"),
        ("112", "112_6", None, "correct"),
        ("'[0, 1]'", "[0,1]", None, "correct"),
    ],
)
def test_a_returned_answer_is_compared_as_the_type_of_the_gold_answer(write_labeler, returned, gold_text, pair, label):
    labeler = write_labeler(f"def f(text): return {returned}")
    assert label_text("", gold=None, gold_text=gold_text, labeler=labeler, pair=pair).label == label
