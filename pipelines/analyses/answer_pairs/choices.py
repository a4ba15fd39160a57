"""Option letters of multiple-choice answers. The analyses represent a letter by its number: A is 1, B is 2."""

import re
from collections.abc import Sequence
from typing import Any

from ....store import Dataset, Store
from ...answers.gold import infer_answer_type
from ...answers.grading import grade_completion
from ...labeling.versions import has_gold
from .numerals import Span

_DECODED_LETTER = re.compile(r"[^\w\n]*([A-Za-z])(?!\w)")
_INCOMPLETE_OPTION = re.compile(r"[^\w\n]*[A-Za-z]?")


def is_multiple_choice(store: Store, dataset: Dataset) -> bool:
    """Return whether the answer type of the current labels, or else that of the gold answers, is `choice`."""
    labels = store.get_labels(dataset)
    if labels and (answer_type := labels.labeler.get("answer_type")):
        return answer_type == "choice"
    return has_gold(store, dataset) and infer_answer_type(store.read_inputs(dataset)["gold_text"]) == "choice"


def get_option_number(letter: str) -> float:
    return float(ord(letter.upper()) - ord("A") + 1)


def find_letter(sample: dict[str, Any]) -> Span | None:
    """Return the span of the letter that a row of `store.samples()` selects, or None unless there is exactly one.

    A label from a function or a file has no span. The built-in labeler's span is used if the two labels agree.
    """
    text, start, end = sample["text"], sample["answer_start"], sample["answer_end"]
    if start is None:
        grade = grade_completion(text, sample["truncated"], sample["gold_text"], "choice", tolerance=0)
        if grade.label != sample["label"] or grade.start is None or grade.end is None:
            return None
        start, end = grade.start, grade.end
    return (start, end) if re.fullmatch("[A-Za-z]", text[start:end]) else None


def decode_option(pieces: Sequence[str]) -> tuple[float | None, bool]:
    """Return the option number (or None) that the token texts `pieces` start with, and whether it is final."""
    text = "".join(pieces)
    match = _DECODED_LETTER.match(text)
    return get_option_number(match[1]) if match else None, not _INCOMPLETE_OPTION.fullmatch(text)
