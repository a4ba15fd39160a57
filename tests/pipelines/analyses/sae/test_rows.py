"""Shared prefixes, against a comparison of all pairs of sequences."""

from itertools import product

import numpy as np
import polars as pl
import pytest

from layertap.pipelines.analyses.sae import rows


@pytest.mark.parametrize("max_frame_tokens", [100, 10_000])
def test_shared_prefixes_match_a_pairwise_comparison(max_frame_tokens, add_planted_dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "_MAX_FRAME_TOKENS", max_frame_tokens)
    generator = np.random.default_rng(0)
    texts = sorted({"".join(generator.choice(list("aaab"), generator.integers(1, 14))) for _ in range(60)})
    store = add_planted_dataset(tmp_path, "texts", {"text": texts}, np.zeros((1, len(texts), 4)))
    groups, firsts = generator.integers(4, size=(2, len(texts))) * [[1], [2]]
    sequences = store.sequences().select("sequence_id").collect().with_columns(group=groups, first=pl.Series(firsts))

    expected = [0] * len(texts)
    for i, j in product(range(len(texts)), repeat=2):
        for length in range(max(firsts[i], firsts[j]) + 1, min(len(texts[i]), len(texts[j])) + 1):
            if groups[i] != groups[j] and texts[i][:length] == texts[j][:length]:
                expected[i] = max(expected[i], length)
    assert max(expected) > 5 and min(expected) == 0
    assert rows.measure_shared_prefixes(store, *store.list_datasets(), sequences)["shared_length"].to_list() == expected
