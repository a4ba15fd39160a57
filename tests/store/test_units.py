"""Writing and reading activations, compared with the written arrays and with zarr."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
import torch
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from layertap.store import Store, StoreError
from layertap.store.activations import ActivationIndex
from layertap.store.unit_writer import Span, UnitWriter


def create_batch(rng, spans, layers, width, dtype, k=4):
    """The arguments of `append`, and the residuals as float32."""
    rows = sum(span.stop - span.first for span in spans)
    values = torch.from_numpy(rng.standard_normal((len(layers), rows, width)) * 100).to(getattr(torch, dtype))
    stored = (values.view(torch.uint16) if dtype == "bfloat16" else values).numpy()
    floats = [rng.standard_normal(shape, dtype=np.float32) for shape in ((rows, k), rows, rows)]
    return (spans, stored, rng.integers(9999, size=(rows, k), dtype=np.int32), *floats), values.float().numpy()


def write_unit(store, rng, spans, layers, width=8, k=4):
    writer = UnitWriter(store.log, "w", "float32", layers)
    arguments, values = create_batch(rng, spans, layers, width, "float32", k)
    writer.append(*arguments)
    writer.commit()
    return values


def select_tokens(store, tokens, width=8):
    rows = pl.DataFrame(tokens, {"tokens_key": pl.String, "first": pl.Int64}, orient="row")
    return ActivationIndex(store.backend, store.list_units(), width).select_spans(
        rows.with_columns(stop=pl.col("first") + 1)
    )


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    st.integers(0, 2**32 - 1),
    st.sampled_from(["float32", "bfloat16", "float16"]),
    st.sampled_from([1, 7, 576, 9001]),
    st.lists(
        st.lists(st.tuples(st.integers(0, 5), st.integers(1, 40)), min_size=1, max_size=3), min_size=1, max_size=4
    ),
)
def test_any_rows_round_trip_through_selection_and_zarr(tmp_path_factory, seed, dtype, width, batches):
    rng, layers = np.random.default_rng(seed), [0, 3]
    store = Store.create(tmp_path_factory.mktemp("store"))
    writer, written, values, tokens = UnitWriter(store.log, "w", dtype, layers), [], [], []
    for i, sizes in enumerate(batches):
        spans = [Span(f"{i}-{j}", first, first + count) for j, (first, count) in enumerate(sizes)]
        arguments, floats = create_batch(rng, spans, layers, width, dtype)
        writer.append(*arguments)
        written.append(arguments)
        values.append(floats)
        tokens += [(key, position) for key, first, stop in spans for position in range(first, stop)]
    writer.commit()
    ids, logits, logsumexp, logprob = (np.concatenate([w[i] for w in written]) for i in range(2, 6))

    for indices in (np.arange(len(tokens)), rng.integers(len(tokens), size=30)):
        selection = select_tokens(store, [tokens[i] for i in indices], width)
        expected = np.concatenate(values, axis=1)[1, indices]
        np.testing.assert_array_equal(selection.read_residuals(3), expected)
        np.testing.assert_array_equal(selection.slice_rows(0, 9).read_residuals(3), expected[:9])
        top = selection.read_top_logits()
        np.testing.assert_array_equal(top.ids, ids[indices])
        np.testing.assert_array_equal(top.probs, np.exp(logits[indices] - logsumexp[indices, None]))
        np.testing.assert_array_equal(selection.read_next_logprobs(), logprob[indices])

    group = zarr.open_group(store.path / store.list_units()[0]["path"], mode="r")
    np.testing.assert_array_equal(group["residuals"][:], np.concatenate([w[1] for w in written], axis=1))
    np.testing.assert_array_equal(group["top_logits"][0], logits)
    assert dict(group["residuals"].attrs) == {"dtype": dtype, "layers": layers}


def test_a_unit_is_invisible_until_committed(tmp_path):
    store = Store.create(tmp_path)
    writer = UnitWriter(store.log, "w", "float32", [0])
    writer.append(*create_batch(np.random.default_rng(0), [Span("a", 0, 5000)], [0], 8, "float32")[0])
    assert Store.open(tmp_path).list_units() == []
    writer.commit()
    assert len(store.list_units()) == 1


def test_the_earliest_unit_takes_precedence_and_later_ones_fill_its_gaps(tmp_path):
    store, rng = Store.create(tmp_path), np.random.default_rng(0)
    first = write_unit(store, rng, [Span("a", 2, 3)], [1], k=2)
    second = write_unit(store, rng, [Span("a", 0, 3)], [1, 2], k=5)
    selection = select_tokens(store, [("a", 2), ("a", 0)])
    np.testing.assert_array_equal(selection.read_residuals(1), [first[0, 0], second[0, 0]])
    np.testing.assert_array_equal(selection.read_residuals(2), second[1, [2, 0]])
    assert selection.read_top_logits().ids.shape == (2, 5)


def test_coverage_depends_on_sequence_positions_layers_and_top_k(tmp_path):
    store, rng = Store.create(tmp_path), np.random.default_rng(0)
    write_unit(store, rng, [Span("a", 2, 3), Span("b", 0, 3)], [1])
    write_unit(store, rng, [Span("b", 0, 3)], [2])
    index = ActivationIndex(store.backend, store.list_units(), 8)
    spans = [Span("a", 2, 3), Span("a", 1, 3), Span("b", 1, 3), Span("c", 0, 1)]
    assert index.find_missing_site_layers(spans, [1, 2], top_k=4) == [(2,), (1, 2), (), (1, 2)]
    assert index.find_missing_site_layers(spans[2:3], [1, 2], top_k=5) == [(2,)]


def test_reading_uncaptured_data_raises(tmp_path):
    store = Store.create(tmp_path)
    write_unit(store, np.random.default_rng(0), [Span("a", 2, 3)], [1])
    for token in (("a", 1), ("a", 3), ("b", 2)):
        with pytest.raises(StoreError, match="1 of 2 rows were not captured"):
            select_tokens(store, [("a", 2), token])
    with pytest.raises(StoreError, match="layer 0 was not captured"):
        select_tokens(store, [("a", 2)]).read_residuals(0)
    with pytest.raises(StoreError, match="from 1 to 4"):
        select_tokens(store, [("a", 2)]).read_top_logits(5)


def test_values_of_another_dtype_are_rejected_rather_than_cast(tmp_path):
    writer = UnitWriter(Store.create(tmp_path).log, "w", "bfloat16", [0])
    with pytest.raises(ValueError, match="uint16"):
        writer.append(*create_batch(np.random.default_rng(0), [Span("a", 0, 2)], [0], 8, "float32")[0])


def test_concurrent_commits_get_distinct_numbers(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        numbers = list(pool.map(lambda i: Store.create(tmp_path).log.commit("study", study=i), range(60)))
    records = Store.open(tmp_path).log.records("study")
    assert [record["number"] for record in records] == list(range(1, 61))
    assert [records[number - 1]["study"] for number in numbers] == list(range(60))
