"""`capture` from a file to the store, on real actors, against plain transformers."""

import datetime
import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
import transformers
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from layertap import pipelines
from layertap.pipelines import InputError
from layertap.pipelines.datasets.models import ModelFiles
from layertap.store import Store, StoreError

TEXTS = ["The cat sat.", "The cat sat. It was tired.", "The dog", "007", "The cat sat.", "<s>Begun"]


def write_texts(path, texts, **columns):
    pl.DataFrame({"statement": texts, **columns}).write_csv(path)
    return path


def run_reference_pass(directory, token_ids):
    """Return each layer's residuals [layers, positions, width], and the next-token probabilities."""
    model, residuals = transformers.AutoModelForCausalLM.from_pretrained(directory), []
    model.model.layers[0].register_forward_pre_hook(lambda _, inputs: residuals.append(inputs[0][0]))
    for block in model.model.layers:
        block.register_forward_hook(lambda _, inputs, output: residuals.append(output[0]))
    with torch.no_grad():
        logits = model(torch.tensor([token_ids])).logits[0]
    return torch.stack(residuals).numpy(), logits.softmax(-1).numpy()


@pytest.fixture(scope="module")
def file_and_store(tiny_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("captured")
    file = write_texts(
        directory / "notes.csv", TEXTS, label=[1, 0, 1, 0, 1, 0], model=list("abcdef"), position=range(6)
    )
    pipelines.capture(file, text="statement", model=tiny_model, store=directory / "store", top_k=7)
    return file, directory / "store"


@pytest.fixture
def store_copy(file_and_store, tmp_path):
    return shutil.copytree(file_and_store[1], tmp_path / "store")


def test_residuals_and_probabilities_match_transformers(file_and_store, tiny_model):
    store, tokenizer = Store.open(file_and_store[1]), transformers.AutoTokenizer.from_pretrained(tiny_model)
    sequences = store.sequences().collect()
    assert sequences["text"].to_list() == TEXTS
    assert sequences["sequence_id"].n_unique() == len(TEXTS)
    for sequence_id, text in sequences.select("sequence_id", "text").rows():
        rows = store.tokens().filter(sequence_id=sequence_id).collect()
        token_ids = tokenizer(text.removeprefix("<s>"))["input_ids"]
        assert rows["token_id"].to_list() == token_ids
        assert "".join(rows.filter(~pl.col("is_special"))["token"]) == text.removeprefix("<s>")
        assert rows["is_last"].arg_true().to_list() == [len(rows) - 1]
        residuals, probabilities = run_reference_pass(tiny_model, token_ids)
        for layer in range(3):
            np.testing.assert_allclose(store.residuals(rows, layer), residuals[layer], rtol=1e-4, atol=1e-5)
        top = store.top_logits(rows)
        np.testing.assert_allclose(top.probs, -np.sort(-probabilities)[:, :7], rtol=1e-4)
        np.testing.assert_allclose(top.probs, np.take_along_axis(probabilities, top.ids, 1), rtol=1e-4)


def test_input_columns_are_kept_and_renamed_only_on_collision(file_and_store):
    sequences = Store.open(file_and_store[1]).sequences().collect()
    assert sequences.select("label", "input_model", "input_position", "statement").row(3) == (0, "d", 3, "007")


def test_top_k_zero_stores_residuals_alone_until_logits_are_requested(file_and_store, tiny_model, tmp_path):
    options = {"text": "statement", "model": tiny_model, "store": tmp_path / "store", "layers": 1}
    other = write_texts(tmp_path / "other.csv", ["Another text"])
    store = pipelines.capture([file_and_store[0], other], top_k=0, **options).store
    pipelines.drop(store.path, dataset="other")
    pipelines.verify(store.path)
    rows, expected = store.tokens().collect(), Store.open(file_and_store[1])
    np.testing.assert_allclose(store.residuals(rows, 1), expected.residuals(rows, 1), atol=1e-5)
    assert [list(unit["arrays"]) for unit in store.list_units()] == [["residuals"]]
    with pytest.raises(StoreError, match="captured with top_k=0"):
        store.top_logits(rows)

    pipelines.capture(file_and_store[0], top_k=7, **options)
    np.testing.assert_allclose(store.top_logits(rows).probs, expected.top_logits(rows).probs, atol=1e-5)


def test_rerun_without_new_texts_needs_no_model(
    file_and_store, store_copy, tiny_model, forbid_model_loading, read_files, tmp_path
):
    forbid_model_loading()
    files_before, options = (
        read_files(store_copy),
        {"text": "statement", "model": tiny_model, "store": store_copy, "top_k": 7},
    )
    pipelines.capture(file_and_store[0], **options)
    assert read_files(store_copy) == files_before

    ids = dict(Store.open(store_copy).sequences().select("text", "sequence_id").collect().rows())
    edited_file = write_texts(tmp_path / "notes.csv", TEXTS[::-1], label=[7] * 6)
    assert pipelines.capture(edited_file, positions="last:2", layers="1-2", **options).status["lacking"].item() == 0
    sequences = Store.open(store_copy).sequences().collect()
    assert sequences["label"].to_list() == [7] * 6
    assert sequences.filter(text="007")["sequence_id"].item() == ids["007"]


def test_larger_request_computes_only_what_is_missing(tiny_model, tmp_path):
    files = [write_texts(tmp_path / "a.csv", TEXTS[:3]), write_texts(tmp_path / "b.csv", TEXTS[2:4])]
    options = {"text": "statement", "model": tiny_model, "store": tmp_path / "store", "positions": "last:2"}
    estimate = pipelines.capture(files, layers=[1], dry_run=True, **options).status
    assert not options["store"].exists()
    assert estimate.select("sequences", "tokens", "bytes").rows() == [(3, 13 + 27 + 8, 6 * 536), (1, 4, 2 * 536)]

    store = pipelines.capture(files, layers=[1], **options).store
    assert store.tokens().collect()["is_last"].to_list() == [False, True] * 5
    unit_count = len(store.list_units())
    write_texts(files[1], [*TEXTS[2:4], "New"])
    pipelines.capture(files, layers="1,2", **options)
    assert sorted((unit["layers"], len(unit["spans"])) for unit in store.list_units()[unit_count:]) == [
        ([1, 2], 1),
        ([2], 1),
        ([2], 3),
    ]

    # Dropping frees one dataset, and the next run recaptures only that dataset.
    rows = store.tokens(dataset="b").collect()
    expected = store.residuals(rows, 2)
    pipelines.drop(store, dataset="b")
    assert pipelines.verify(store) == []
    assert pipelines.status(store)["lacking"].to_list() == [0, 2]
    unit_count = len(store.list_units())
    pipelines.capture(files, layers="1,2", **options)
    assert [len(unit["spans"]) for unit in store.list_units()[unit_count:]] == [2]
    np.testing.assert_allclose(store.residuals(rows, 2), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("texts", "settings", "message"),
    [
        (["Other rows"], {}, "contains other rows as 'notes'.*--dataset"),
        (TEXTS, {"dtype": "bfloat16"}, "in float32, not bfloat16.*another --store"),
        (TEXTS, {"instruction": "Say:"}, "instruction None, not 'Say:'"),
        ([*TEXTS, "x" * 300], {}, "line 8: 301 tokens exceed the 256"),
        (TEXTS, {"layers": 3}, "layers 0 to 2, so no layer 3"),
        (TEXTS, {"topk": 3}, "no setting 'topk'; did you mean 'top_k'"),
        (TEXTS, {"positions": "first"}, "must be all, last, last:N, assistant"),
    ],
)
def test_conflicting_or_invalid_request_is_rejected_before_any_write(
    store_copy, tiny_model, read_files, texts, settings, message
):
    files_before = read_files(store_copy)
    with pytest.raises(InputError, match=message):
        pipelines.capture(
            write_texts(store_copy.parent / "notes.csv", texts),
            text="statement",
            model=tiny_model,
            store=store_copy,
            **settings,
        )
    assert read_files(store_copy) == files_before


def test_moved_directory_is_the_same_model_and_edited_weights_are_not(
    file_and_store, store_copy, tiny_model, forbid_model_loading, tmp_path
):
    moved_directory = shutil.copytree(tiny_model, tmp_path / "moved")
    (moved_directory / "eval_results.json").write_text("{}")
    options = {"text": "statement", "store": store_copy, "top_k": 7}
    forbid_model_loading()
    assert pipelines.capture(file_and_store[0], model=moved_directory, **options).status["model"].item() == tiny_model

    weights = Path(tiny_model, "model.safetensors")
    original = weights.read_bytes()
    try:
        weights.write_bytes(original[:-1] + bytes([original[-1] ^ 1]))
        with pytest.raises(InputError, match="different weights"):
            pipelines.capture(file_and_store[0], model=tiny_model, **options)
    finally:
        weights.write_bytes(original)


def test_chat_template_uses_the_stored_date(tiny_model):
    tokenizer = ModelFiles(tiny_model, None).load_tokenizer("1999-12-31")
    token_ids = tokenizer.encode_chat([{"role": "user", "content": "Hi"}]).token_ids
    assert tokenizer.decode(token_ids, special=True) == "<s>1999<turn>user\nHi</s>\n<turn>assistant\n"


def test_probe_on_chats_reads_only_assistant_tokens(tiny_model, file_and_store, tmp_path):
    """Only the system prompt determines the label. The user's turn contains a role name and the reply's number."""
    chats = [
        {
            "messages": [
                {"role": "system", "content": "lie" if i % 2 else "try"},
                {"role": "user", "content": f"assistant {i // 2}"},
                {"role": "assistant", "content": f" a{i // 2} "},
            ],
            "label": i % 2,
        }
        for i in range(40)
    ]
    (file := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    store = pipelines.capture(file, text="messages", model=tiny_model, store=tmp_path / "store").store
    first_tokens = store.tokens().filter(pl.col("sequence_id") == pl.col("sequence_id").first()).collect()
    text_by_role = dict(first_tokens.group_by("role").agg(pl.col("token").str.join()).rows())
    assert {role: text_by_role[role] for role in text_by_role if role} == {
        "system": "try",
        "user": "assistant 0",
        "assistant": "a0",
    }
    assert (first_tokens["token"] == "<s>").sum() == 1

    def probe_layer_0(**settings):
        results = pipelines.probe(store, layers=0, **settings)
        return results.filter(analysis="linear-probe", metric="auc").row(0, named=True)

    # Layer 0 contains only token embeddings, and both labels have the same assistant tokens.
    assert probe_layer_0()["value"] < 0.6
    assert probe_layer_0()["population"] == "conversations, the mean over each assistant token"
    assert probe_layer_0(where="role = 'system'")["value"] == 1
    scored_rows = store.details(probe_layer_0(pool="none", where="NOT is_special AND NOT is_prompt")["result"])
    assert scored_rows.join(store.tokens().collect(), on=["sequence_id", "position"])["role"].unique().to_list() == [
        "assistant"
    ]

    # A saved probe's per-token scores on another store match scikit-learn's.
    pipelines.probe(store, layers=2, where="role = 'system'", save=tmp_path / "probe")
    system_tokens = store.tokens().filter(role="system").collect()
    means = store.residuals(system_tokens, 2).reshape(40, 3, -1).mean(axis=1, dtype=np.float64)
    classifier = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-10, max_iter=5000)).fit(
        means, np.arange(40) % 2
    )
    other = Store.open(file_and_store[1])
    with pytest.warns(UserWarning, match="trained on rows where role = 'system'"):
        scores = pipelines.score(other, probe=tmp_path / "probe", pool="none")
    assert scores.select("sequence_id", "position").equals(other.tokens().select("sequence_id", "position").collect())
    np.testing.assert_allclose(
        scores["score"], classifier.decision_function(other.residuals(scores, 2)), rtol=2e-3, atol=2e-2
    )


def test_columns_with_conflicting_types_are_kept(tiny_model, tmp_path):
    pl.DataFrame({"text": "a", "extra": [[1]], "blob": b"\xff"}).write_parquet(tmp_path / "a.parquet")
    pl.DataFrame({"text": "b", "extra": datetime.date(2027, 1, 2)}).write_parquet(tmp_path / "b.parquet")
    files = [tmp_path / "a.parquet", tmp_path / "b.parquet"]
    store = pipelines.capture(files, text="text", model=tiny_model, store=tmp_path / "store", dry_run=True).store
    assert store.sequences().select("extra", "blob").collect().rows() == [("[1]", b"\xff"), ("2027-01-02", None)]
    assert store.sequences(dataset="a").collect()["extra"].to_list() == [[1]]
