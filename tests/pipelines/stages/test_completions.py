"""`sample --completions`, and the relabeling rules that need samples of a known text."""

import json
import shutil
from pathlib import Path

import polars as pl
import pytest

from layertap import pipelines
from layertap.pipelines import InputError
from layertap.pipelines.datasets.models import ModelFiles

pytestmark = pytest.mark.filterwarnings("ignore:imported on", "ignore:.*empty completions")


@pytest.fixture
def import_completions(tiny_model, tmp_path):
    def run_sample(rows, name="imported.jsonl", **options):
        file = tmp_path / name
        if name.endswith(".jsonl"):
            file.write_text("\n".join(map(json.dumps, rows)))
        else:
            getattr(pl.DataFrame(rows), f"write_{file.suffix[1:]}")(file)
        defaults = {
            "prompt": "q",
            "gold": "gold",
            "completions": "out",
            "model": tiny_model,
            "store": tmp_path / "store",
        }
        return pipelines.sample(file, **defaults | options)

    return run_sample


@pytest.fixture(scope="module")
def vocabulary(tiny_model):
    vocabulary = ModelFiles(tiny_model, None).load_tokenizer("2027-01-01").build_vocabulary()
    return dict(vocabulary.select("token", "token_id").rows())


def test_imported_completions_are_labeled_paired_and_captured_from_their_token_ids(
    import_completions, vocabulary, forbid_model_loading
):
    # The tokenizer would encode these texts as one token per character.
    boxed_ids = [vocabulary[" so"], vocabulary[" \\boxed{3}"], vocabulary["</s>"]]
    rows = [
        {"q": "A?", "gold": 3, "out": " so \\boxed{3}", "token_ids": boxed_ids, "finish_reason": "stop", "server": "x"},
        {"q": "B?", "gold": 3, "out": "", "finish_reason": "stop", "server": "y"},
        {"q": "A?", "gold": 3, "out": "So it is 4", "finish_reason": "length", "server": "y"},
        {"q": "A?", "gold": 3, "out": "It is 4.", "finish_reason": "stop", "server": "z"},
    ]
    assert import_completions(rows, dry_run=True).status.select("samples", "at_most").row(0) == (0, True)
    store = import_completions(rows).store
    assert store.samples().select("prompt", "sample", "label", "in_pair", "captured", "server").collect().rows() == [
        ("A?", 0, "correct", True, True, "x"),
        ("B?", 0, "off_topic", False, False, "y"),
        ("A?", 1, "off_topic", False, False, "y"),
        ("A?", 2, "incorrect", True, True, "z"),
    ]
    tokens = store.tokens().filter(~pl.col("is_prompt")).collect()
    assert tokens["token_id"].to_list() == boxed_ids + [vocabulary[letter] for letter in "It is 4."]
    assert tokens.filter(answer_offset=0)["token"].to_list() == [" \\boxed{3}", "4"]
    assert store.residuals(tokens, 2).shape == (11, 32)
    forbid_model_loading()
    assert import_completions(rows).status.select("kind", "pairs", "gaps").row(0) == ("completions", 1, None)


@pytest.mark.parametrize("name", ["imported.jsonl", "imported.parquet"])
def test_a_cell_may_contain_a_list_of_texts_or_of_token_ids(import_completions, vocabulary, name):
    texts = {"q": "A?", "gold": 3, "out": ["007", "3"], "finish_reason": ["stop", "length"]}
    samples = import_completions([texts], name, dry_run=True).store.samples().collect()
    assert samples.select("text", "truncated").rows() == [("007", False), ("3", True)]
    id_row = {
        "q": "A?",
        "gold": 3,
        "out": [[vocabulary[" so"], 1, 1, 1], [vocabulary["4"]]],
        "prompt_token_ids": (prompt_ids := [0, vocabulary["A"], vocabulary["?"]]),
    }
    samples = import_completions([id_row], name, dry_run=True).store.samples().collect()
    assert samples.select("text", "token_ids").rows() == [
        (" so", [*prompt_ids, vocabulary[" so"], 1]),
        ("4", [*prompt_ids, vocabulary["4"]]),
    ]


def test_csv_completions_stay_text_and_token_ids_are_parsed(import_completions, vocabulary):
    rows = [
        {"q": "A?", "gold": 3, "out": "007", "out_ids": None},
        {"q": "A?", "gold": 3, "out": "3", "out_ids": f"[{vocabulary['3']}, 1]"},
    ]
    samples = import_completions(rows, "imported.csv", dry_run=True).store.samples().collect()
    assert samples["text"].to_list() == ["007", "3"]
    assert samples["token_ids"][1].to_list()[-2:] == [vocabulary["3"], 1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"token_ids": [9, 9]}, "line 2: with the tokenizer of .* the token ids decode to '55' and not 'x'"),
        ({"token_ids": [999]}, "line 2: token id 999 is outside the vocabulary"),
        ({"token_ids": [1.5]}, "line 2: .*a list of non-negative integers"),
        ({"finish_reason": "other"}, "line 2: unknown finish reason 'other'"),
        ({"prompt_ids": [0, 9]}, "line 1: this prompt appears with different prompt token ids"),
        ({"gold": 4}, "line 1: this prompt appears with different gold answers"),
        ({"out": "x" * 300}, "line 2: .* exceed the 256"),
        ({"q": "<turn>user\nA?"}, "line 2: this text starts with a special token"),
    ],
)
def test_ambiguous_completions_are_rejected(import_completions, change, message):
    row = {"q": "A?", "gold": 3, "out": "x"}
    with pytest.raises(InputError, match=message):
        import_completions([row, row | change])


def test_mismatched_prompt_ids_and_lists_in_csv_are_rejected(import_completions):
    with pytest.raises(InputError, match="token ids do not decode to the prompt"):
        import_completions([{"q": "A?", "gold": 3, "out": "x", "prompt_ids": [0, 9]}])
    with pytest.raises(InputError, match="look like lists"):
        import_completions([{"q": "A?", "gold": 3, "out": "['It is 3.', 'It is 4.']"}], "imported.csv")


@pytest.mark.parametrize(("prefix_tokens", "text"), [(["\n", "\n"], "is 3"), (["<turn>"], "is 3"), ([], "  is 3")])
def test_token_offsets_follow_the_imported_text(import_completions, vocabulary, prefix_tokens, text):
    tokens = [vocabulary[token] for token in (*prefix_tokens, *"is 3", "</s>")]
    [sample] = (
        import_completions([{"q": "A?", "gold": 3, "out": text, "token_ids": tokens}], dry_run=True)
        .store.samples()
        .collect()
        .to_dicts()
    )
    assert sample["text"] == text
    assert tokens[sum(end <= text.index("3") for end in sample["token_ends"])] == vocabulary["3"]


def test_sample_truncated_in_reasoning_opened_by_its_template_has_no_answer(import_completions, tiny_model, tmp_path):
    reasoning_model = shutil.copytree(tiny_model, tmp_path / "reasoning_model")
    template = reasoning_model / "chat_template.jinja"
    template.write_text(template.read_text().replace("<turn>assistant\n", "<turn>assistant\n<think>\n"))
    texts = ["The answer is 3. Wait, but first we", "Hm.</think>The answer is 3. To check, we"]
    store = import_completions(
        [{"q": "A?", "gold": 3, "out": texts, "truncated": True}], model=[tiny_model, reasoning_model]
    ).store
    assert store.samples().collect()["label"].to_list() == ["correct", "correct", "off_topic", "correct"]


def test_relabel_applies_to_new_models_and_is_overridden_only_with_a_warning(import_completions, tiny_model, tmp_path):
    other_model = shutil.copytree(tiny_model, tmp_path / "other")
    Path(other_model, "config.json").write_text(Path(other_model, "config.json").read_text() + "\n")
    rows, models = [{"q": "A?", "gold": 3, "out": "\\boxed{3}"}], [tiny_model, other_model]
    pipelines.relabel(import_completions(rows, regex="v = (.)").store)
    store = import_completions(rows, regex="v = (.)", model=models).store
    assert store.samples().collect()["label"].to_list() == ["correct"] * 2
    with pytest.raises(InputError, match=r"no label version 1 of these samples; they have \[3\]"):
        pipelines.relabel(store, restore=1, model=str(other_model))
    pipelines.relabel(store, restore=1)
    with pytest.warns(UserWarning, match="the labelers differ"):
        import_completions(rows, regex="v = (.)", model=models)
    with pytest.warns(UserWarning, match="has changed, so all samples were labelled again.*--restore"):
        import_completions(rows, regex="w = (.)", model=models)


def test_edit_to_a_module_that_the_labeler_imports_is_detected(import_completions, tmp_path):
    store = import_completions([{"q": "A?", "gold": 3, "out": "3"}]).store
    (tmp_path / "labeler.py").write_text("import sibling\ndef f(text): return sibling.VERDICT")
    for i, label in enumerate(("incorrect", "correct", "off_topic")):
        (tmp_path / "sibling.py").write_text(f"VERDICT = {label!r}" + "\n" * 9 * i)
        assert pipelines.relabel(store, labeler=f"{tmp_path}/labeler.py:f").transitions["after"].item() == label
