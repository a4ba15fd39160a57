"""The start token of raw texts, and datasets that an earlier version stored without it."""

from dataclasses import replace

import polars as pl
import pytest

from layertap.pipelines.datasets.tokenizer import Tokenizer
from layertap.store import Store, commits

TURNS = "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"


@pytest.mark.parametrize(
    ("template", "adds_start_token", "expected"),
    [
        ("{{ bos_token }}" + TURNS, False, "<s>Hi"),
        ("<s>" + TURNS, False, "<s>Hi"),
        ("{{ bos_token }}" + TURNS, True, "<s>Hi"),
        (TURNS, False, "Hi"),
        (TURNS.replace("<turn>", "<s>") + "<s>assistant", False, "Hi"),
        (TURNS.replace("<turn>", "{{ bos_token }}") + "{{ bos_token }}assistant", False, "Hi"),
    ],
    ids=["variable", "literal", "tokenizer", "unused", "role marker", "role marker variable"],
)
def test_raw_inputs_get_one_start_token_if_the_model_uses_it(
    prepare_store, decode_rows, make_model, template, adds_start_token, expected
):
    model, rows = make_model(template, adds_start_token), [{"t": "Hi", "g": 1}, {"t": "<s>Hi", "g": 1}]
    assert decode_rows(prepare_store(rows, model=model, text="t")) == [expected, "<s>Hi"]
    assert decode_rows(prepare_store(rows, {"framings": "raw"}, model, prompt="t", gold="g")) == [expected, "<s>Hi"]


@pytest.mark.parametrize("adds_start_token", [False, True])
def test_a_stored_dataset_changes_only_if_its_tokens_do(
    prepare_store, decode_rows, make_model, monkeypatch, forbid_model_loading, adds_start_token
):
    model, rows = make_model("{{ bos_token }}" + TURNS, adds_start_token), [{"t": "Hi"}]
    add_dataset = commits.add_dataset

    def add_unversioned_dataset(store, dataset, table):
        framing = replace(dataset.framing, version=None)
        roles = pl.List(pl.Enum(["system", "user", "assistant"]))
        add_dataset(
            store, replace(dataset, framing=framing), pl.concat(table.iterate_parts()).cast({"token_roles": roles})
        )

    with monkeypatch.context() as patch:
        patch.setattr(Tokenizer, "_template_writes_start_token", False)
        patch.setattr(commits, "add_dataset", add_unversioned_dataset)
        old_store = Store.open(prepare_store(rows, model=model, text="t").path)
        old_state = old_store.get_dataset_state(old_store.list_datasets()[0])
        assert len(old_store.sequences().collect()) == 1

    store = prepare_store(rows, model=model, text="t")
    state = store.get_dataset_state(store.list_datasets()[0])
    assert decode_rows(store) == ["<s>Hi"]
    assert (state == old_state) == adds_start_token
    forbid_model_loading()
    assert prepare_store(rows, {"top_k": 3}, model, text="t").list_datasets()[0].content == state["content"]
