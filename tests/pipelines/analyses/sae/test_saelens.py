"""The hook and the tokenization that the SAELens export describes."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from layertap.pipelines.analyses.sae.saelens import describe_tokenization, get_hook_name
from layertap.pipelines.datasets.models import resolve_model
from layertap.store import Store, commits


@pytest.mark.parametrize(
    ("texts", "bos_token_id", "first_token", "expected"),
    [
        (["\x01ab", "\x01cdef"], 1, "<|im_start|>", True),
        (["\x01ab", "\x01cdef"], -1, "<|im_start|>", False),
        (["ab", "\x01cdef"], 1, "<s>", False),
        (["\x01ab", "\x01cdef"], None, "<|begin_of_text|>", True),
        (["\x01ab", "\x01cdef"], None, "<|im_start|>", False),
    ],
)
def test_prepend_bos_follows_the_stored_tokens(
    texts, bos_token_id, first_token, expected, add_planted_dataset, tmp_path
):
    # A text's bytes are its token ids.
    store = add_planted_dataset(tmp_path, "a", {"text": texts}, np.zeros((1, 2, 4)))
    vocabulary = pl.DataFrame({"token_id": [1], "token": [first_token], "is_special": True})
    commits.add_model(store, replace(store.list_models()[0], bos_token_id=bos_token_id), vocabulary)
    metadata = describe_tokenization(store, store.list_datasets()[0])
    assert metadata["prepend_bos"] is expected
    assert metadata["context_size"] == 5


@pytest.mark.parametrize(
    ("layer", "site", "expected"),
    [
        (0, "residual", "blocks.0.hook_resid_pre"),
        (1, "residual", "blocks.0.hook_resid_post"),
        (1, "attention_output", "blocks.0.hook_attn_out"),
        (5, "mlp_output", "blocks.4.hook_mlp_out"),
    ],
)
def test_hook_names(layer, site, expected):
    assert get_hook_name(layer, site) == expected


def test_a_model_record_stores_the_bos_token_id(tiny_model, tmp_path):
    assert resolve_model(Store.draft(tmp_path), tiny_model, "float32", lambda: True).record.bos_token_id == 0
