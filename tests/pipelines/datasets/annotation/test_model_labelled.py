"""The annotation against tokens that a language model labelled without seeing it. docs/problems.md has the method."""

import json
import re
from pathlib import Path

import pytest

from layertap.pipelines.datasets.annotation.tokens import annotate_tokens
from layertap.pipelines.datasets.problems import load_problem

DIRECTORY = Path(__file__).parent
# Each of a completion's `labels` is a token's first character, its end, a column, and the token's value there.
COMPLETIONS = list(map(json.loads, (DIRECTORY / "model_labelled.jsonl").read_text("utf-8").splitlines()))


def iterate_predictions(name, column):
    """Yield the annotator's prediction and the label of each sampled token."""
    problem = load_problem(name)
    for completion in (entry for entry in COMPLETIONS if entry["problem"] == name):
        ends = sorted({offset for label in completion["labels"] for offset in label[:2]})
        annotations = dict(
            zip(ends, annotate_tokens(completion["text"], ends, completion["names"], problem), strict=True)
        )
        yield from (
            (getattr(annotations[end], key), label) for _, end, key, label in completion["labels"] if key == column
        )


@pytest.mark.parametrize("column", ["variable_role", "relation", "category"])
@pytest.mark.parametrize("name", ["farmer", "ball"])
def test_precision_is_95_percent_and_the_docs_give_the_counts(name, column):
    tokens = list(iterate_predictions(name, column))
    correct_count = sum(prediction == label for prediction, label in tokens if prediction)
    predicted_count, label_count = (sum(map(bool, side)) for side in zip(*tokens, strict=True))
    assert correct_count >= 0.95 * predicted_count > 0

    page = (DIRECTORY.parents[3] / "docs" / "problems.md").read_text("utf-8")
    row = re.search(rf"^\| {name} \| `{column}` \| (\d+) .*? (\d+)/(\d+) .*? (\d+)/(\d+) ", page, re.M)
    assert list(map(int, row.groups())) == [len(tokens), correct_count, predicted_count, correct_count, label_count]
