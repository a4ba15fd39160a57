"""`--sites` and `--positions` from a file to the store, on real actors, against hooks on transformers' modules."""

import functools
import json
import shutil

import numpy as np
import polars as pl
import pytest
import torch
import transformers

from layertap import pipelines
from layertap.store import SITES, Store

TEXTS = ["The cat sat.", "The cat sat. It was tired.", "A dog"]
WIDTH, TOP_K = 32, 3


@pytest.fixture(scope="module")
def assert_matches_hooks(tiny_model):
    """Return a function that compares every stored token's activations at `sites` of layers 1 and 2 with hooks."""
    model, outputs = transformers.AutoModelForCausalLM.from_pretrained(tiny_model), {}

    def record_output(key, module, inputs, output):
        outputs[key] = (output[0] if isinstance(output, tuple) else output)[0].numpy()

    for layer, block in enumerate(model.model.layers, 1):
        for site, module in zip(SITES, (block, block.self_attn, block.mlp), strict=True):
            module.register_forward_hook(functools.partial(record_output, (site, layer)))

    def compare_store(store, sites):
        for sequence_id, token_ids in store.sequences().select("sequence_id", "token_ids").collect().rows():
            with torch.no_grad():
                model(torch.tensor([token_ids]))
            rows = store.tokens().filter(sequence_id=sequence_id).collect()
            assert len(rows)
            for site, layer in outputs:
                if site in sites:
                    expected = outputs[site, layer][rows["position"]]
                    actual = store.read_activations(rows, layer, site=site)
                    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)

    return compare_store


@pytest.fixture
def capture_rows(tiny_model, tmp_path):
    def run_capture(rows, store="store", **settings):
        (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return pipelines.capture(file, text="text", model=tiny_model, store=tmp_path / store, top_k=TOP_K, **settings)

    return run_capture


def count_stored_vectors(store):
    """Count the vectors in all sites, layers and units. A vector that is stored twice counts twice."""
    shapes = [json.loads(path.read_text())["shape"] for path in store.path.glob("units/*/*/zarr.json")]
    return sum(plane_count * row_count for plane_count, row_count, width in shapes if width == WIDTH)


def join_tokens(store):
    return (
        store.tokens().collect().group_by("sequence_id", maintain_order=True).agg(pl.col("token").str.join())["token"]
    )


def test_sites_match_hooks_and_a_rerun_computes_only_new_sites(
    capture_rows, assert_matches_hooks, forbid_model_loading
):
    rows, token_count = [{"text": text} for text in TEXTS], sum(len(text) + 1 for text in TEXTS)
    store = capture_rows(rows, sites="mlp_output").store
    assert count_stored_vectors(store) == 2 * token_count  # Layer 0 precedes the first block.
    assert_matches_hooks(store, ["mlp_output"])

    estimate = capture_rows(rows, sites=",".join(SITES), dry_run=True).status
    assert estimate["bytes"].item() == token_count * (5 * 4 * WIDTH + 8 * TOP_K + 8)
    capture_rows(rows, sites=",".join(SITES))
    assert count_stored_vectors(store) == 7 * token_count
    assert_matches_hooks(store, SITES)
    tokens = store.tokens().collect()
    for layer in (1, 2):
        block_output = sum(store.read_activations(tokens, layer, site=site) for site in SITES[1:])
        np.testing.assert_allclose(
            store.residuals(tokens, layer - 1) + block_output, store.residuals(tokens, layer), rtol=1e-4, atol=1e-5
        )
    assert pipelines.verify(store) == []
    forbid_model_loading()
    assert capture_rows(rows, sites=["attention_output"], positions="last").status["lacking"].item() == 0


def test_spans_of_one_text_are_merged_and_a_rerun_adds_only_new_positions(capture_rows, assert_matches_hooks):
    spans = ["cat", "at sa", "tired"]
    rows = [{"text": TEXTS[1], "entity": span} for span in spans] + [{"text": TEXTS[2], "entity": "dog"}]
    store = capture_rows(rows, positions="span:entity", sites=SITES).store
    assert join_tokens(store).to_list() == [*spans, "dog"]
    assert count_stored_vectors(store) == 7 * len("cat sa" + "tired" + "dog")
    assert_matches_hooks(store, SITES)

    capture_rows(rows, sites=SITES)
    assert count_stored_vectors(store) == 7 * sum(len(text) + 1 for text in TEXTS[1:])
    assert_matches_hooks(store, SITES)


def test_assistant_positions_store_only_those_rows_and_yield_the_same_probe(capture_rows, assert_matches_hooks):
    rng = np.random.default_rng(0)
    roles = ["system", "user", "assistant", "user", "assistant"]
    chats = [
        {
            "text": [{"role": role, "content": "".join(rng.choice(list("abc" + "de"[i % 2]), 4))} for role in roles],
            "label": i % 2,
            "id": i,
        }
        for i in range(40)
    ]
    full_store, partial_store = (
        capture_rows(chats, positions, positions=positions).store for positions in ("all", "assistant")
    )
    columns = ["sequence_id", "position"]
    expected_rows = (
        full_store.tokens().filter((pl.col("role") == "assistant") | pl.col("is_last")).select(columns).collect()
    )
    assert partial_store.tokens().select(columns).collect().equals(expected_rows)
    assert count_stored_vectors(partial_store) == 3 * len(expected_rows) < 0.2 * count_stored_vectors(full_store)
    assert_matches_hooks(partial_store, ["residual"])

    expected, actual = (pipelines.probe(store, group="id", layers=2) for store in (full_store, partial_store))
    assert actual.select("metric", "population", "n").equals(expected.select("metric", "population", "n"))
    np.testing.assert_allclose(actual["value"], expected["value"], atol=1e-4)


@pytest.mark.filterwarnings("ignore:questions on")
def test_completion_positions_store_only_the_sampled_tokens(questions_file, tiny_model, tmp_path, assert_matches_hooks):
    options = {"prompt": "question", "model": tiny_model, "store": tmp_path / "store", "k": 1, "max_new_tokens": 4}
    options |= {"positions": "completion", "sites": "attention_output", "top_k": TOP_K}
    estimate = pipelines.sample(questions_file, dry_run=True, **options).status
    assert estimate["bytes"].item() == 40 * 4 * (2 * 4 * WIDTH + 8 * TOP_K + 8)
    store = pipelines.sample(questions_file, **options).store
    samples = store.samples().collect()
    assert [text.removesuffix("</s>") for text in join_tokens(store)] == samples["text"].to_list()
    assert count_stored_vectors(store) == 2 * len(store.tokens().collect())
    assert_matches_hooks(store, ["attention_output"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"sites": "mlp"}, "sites.*mlp_output.*not 'mlp'"), ({"sites": "mlp_output", "layers": 0}, "layers=\\[0\\]")],
)
def test_invalid_sites_are_rejected_before_any_write(capture_rows, tmp_path, settings, message):
    with pytest.raises(pipelines.InputError, match=message):
        capture_rows([{"text": "A dog"}], **settings)
    assert not Store.exists(tmp_path / "store")


@pytest.mark.filterwarnings("ignore:.*slower path")
def test_unsupported_site_raises_one_error_and_no_input_is_skipped(tiny_model, tmp_path):
    directory = shutil.copytree(tiny_model, tmp_path / "mamba")
    vocabulary_size = transformers.AutoConfig.from_pretrained(tiny_model).vocab_size
    config = transformers.MambaConfig(vocab_size=vocabulary_size, hidden_size=WIDTH, num_hidden_layers=1)
    transformers.MambaForCausalLM(config).save_pretrained(directory)
    pl.DataFrame({"text": TEXTS}).write_csv(file := tmp_path / "rows.csv")
    with pytest.raises(pipelines.InputError, match=r"^\S+: this mamba model has no site 'mlp_output'.*--sites"):
        pipelines.capture(file, text="text", model=directory, store=tmp_path / "store", sites="mlp_output")
