"""The lens and patching on multiple choice."""

import itertools
import json
import re

import pytest
import yaml

from layertap import pipelines
from layertap.pipelines import InputError
from layertap.pipelines.analyses.answer_pairs.choices import decode_option
from layertap.pipelines.analyses.answer_pairs.divergence import UnusablePairError, find_choice_sides


def tokenize(text):
    """Split like GPT-4's tokenizer, where a word includes a leading space or bracket. A token's id is its text."""
    return re.findall(r"[ (]?[A-Za-z]+|.", text)


def make_sample(text, label):
    """Return a sample whose label came from a function or a file, and so has no span."""
    tokens = tokenize(text)
    return {
        "sequence_id": text, "text": text, "label": label, "gold_text": "B", "truncated": False, "answer_start": None,
        "answer_end": None, "prompt_length": 1, "token_ids": ["prompt", *tokens, "<stop>"],
        "token_ends": [*itertools.accumulate(map(len, tokens)), len(text)],
    }  # fmt: skip


def find_sides(correct, incorrect):
    return find_choice_sides(make_sample(correct, "correct"), make_sample(incorrect, "incorrect"), tokenize)


def test_the_counterpart_letter_is_tokenized_per_side():
    sides = find_sides("Not A. The answer is B.", "B is out. Answer:(C)")
    assert [("".join(side.tokens[1:]), side.emitted_token, side.counterpart_token, side.number) for side in sides] == [
        ("Not A. The answer is", " B", " C", 2),
        ("B is out. Answer:", "(C", "(B", 3),
    ]


@pytest.mark.parametrize("incorrect", ["The answer is A, C.", "The answer is B.", "No idea."])
def test_a_pair_without_two_single_letters_is_excluded(incorrect):
    with pytest.raises(UnusablePairError, match="not a single option letter"):
        find_sides("The answer is B.", incorrect)


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        ([" B"], (2, False)),
        ([" (", "C", ")"], (3, True)),
        ([" B", "ecause"], (None, True)),
        ([" **"], (None, False)),
        (["\n", "A"], (None, True)),
    ],
)
def test_a_decoded_letter_is_final_once_another_character_follows(pieces, expected):
    assert decode_option(pieces) == expected


@pytest.mark.filterwarnings("ignore:.*fewer than the minimum")
def test_the_lens_and_patching_find_the_planted_layer(faulty_choice_model, tmp_path, run_cli):
    answers = itertools.cycle([(":A", ":C"), ("=B", "=D")])
    rows = [
        {"prompt": f"q{name}\n", "gold": correct[1], "output": [f"answer{correct}.", f"!so answer{incorrect}."]}
        for name, (correct, incorrect) in zip("abcdefghijkl", answers, strict=False)
    ]
    rows.append({"prompt": "y\n", "gold": "A", "output": ["answer:A.", "answer:C."]})
    rows.append({"prompt": "z\n", "gold": "A", "output": ["answer:A.", "answer:A,C."]})
    (tmp_path / "choices.jsonl").write_text("\n".join(map(json.dumps, rows)))
    study = {
        "models": [faulty_choice_model],
        "datasets": [{"file": "choices.jsonl", "prompt": "prompt", "gold": "gold", "completions": "output"}],
        "analyses": [{"kind": "lens"}, {"kind": "patch"}],
        "tolerance": 0.9,  # It must not make option 2 equal to option 4.
    }
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(study))
    outcome = pipelines.run(tmp_path / "study.yaml", store=tmp_path / "store")

    def get_values(analysis, arm, metric):
        return outcome.results.filter(analysis=analysis, arm=arm, metric=metric).sort("layer")["value"].to_list()

    assert get_values("lens", "incorrect", "takeover-layer") == [3]
    assert get_values("lens", "correct", "gold-rank") == [1] * 4
    assert get_values("patch", "correct", "flip-rate") == [0, 0, 0, 1, 1, 1]
    assert get_values("patch", "other-prompt", "flip-rate") == [0] * 6
    assert get_values("patch", "own", "changed-rate") == [0] * 6
    assert outcome.results["site"].drop_nulls().unique().to_list() == ["final"]
    printed = run_cli("patch", outcome.store.path).out
    assert "In 1 of 13 pairs, both runs have the same tokens" in printed
    assert "an answer is not a single option letter (1)" in printed
    assert "first appearance" not in run_cli("lens", outcome.store.path).out
    with pytest.raises(InputError, match="multiple choice, which has no site=first"):
        pipelines.patch(outcome.store, site="first")
