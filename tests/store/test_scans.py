"""Lazy views over tables in parts, compared with the same queries on tables in memory."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from layertap import pipelines
from layertap.store import DamagedError, SpooledTable, Store, StoreError, commits
from layertap.store.token_batch import TokenBatch
from layertap.store.token_rows import regroup_by_sequence
from layertap.store.views import get_id_prefix

TEXTS = [f"text {i}" + "!" * (i % 7) for i in range(60)]
IDS = [f"{get_id_prefix('synthetic', 'a')}{i}" for i in range(60)]


@pytest.fixture
def store(synthetic, small_parts):
    """Dataset a is in parts and b is not. Their `label` columns have different types."""
    synthetic.add_dataset("a", TEXTS, columns={"label": np.arange(60) % 3, "tags": [[i] for i in range(60)]})
    synthetic.add_dataset("b", ["xy", "z"], columns={"label": ["1", "no"], "tags": ["t", None]}, positions="last")
    assert len(synthetic.store.log.records("dataset")[0]["parts"]) == 6
    return Store.open(synthetic.store.path)


def test_tokens_and_sequences_have_the_registered_values(store, synthetic):
    tokens = store.tokens(dataset="a").collect()
    expected = [
        (sequence_id, position, character, position, position + 1, position == len(text) - 1)
        for sequence_id, text in zip(IDS, TEXTS, strict=True)
        for position, character in enumerate(text)
    ]
    assert tokens.select("sequence_id", "position", "token", "offset_start", "offset_end", "is_last").rows() == expected
    synthetic.assert_activations(store, tokens)
    sequences = store.sequences().collect()
    assert sequences["text"].to_list() == [*TEXTS, "xy", "z"] and sequences["captured"].all()
    assert sequences["label"].to_list() == [*(str(i % 3) for i in range(60)), "1", "no"]
    assert sequences["tags"].to_list() == [*(f"[{i}]" for i in range(60)), "t", None]
    dataset = store.list_datasets()[0]
    assert_frame_equal(
        store.read_inputs(dataset).select("text", "sequence_id"), sequences[:60].select("text", "sequence_id")
    )
    assert store.count_inputs(dataset) == 60


QUERIES = [
    lambda rows: rows.filter(sequence_id=IDS[31]),
    lambda rows: rows.filter(sequence_id="unknown"),
    lambda rows: rows.filter(sequence_id=pl.lit(None, pl.String)),
    lambda rows: rows.filter(pl.col("sequence_id").is_in([IDS[59], None, IDS[2], IDS[2]]), "is_last").select("token"),
    lambda rows: rows.filter(pl.col("sequence_id") != IDS[0], ~pl.col("is_last")),
    lambda rows: rows.filter(pl.col("is_last") | (pl.col("sequence_id") == IDS[3])),
    lambda rows: rows.filter(pl.sql_expr("label = '1' AND position > 0 AND n_tokens < 10 AND captured")),
    lambda rows: rows.filter(pl.col("text").str.contains("3"), dataset="a").select("offset_end", "tags"),
    lambda rows: rows.filter(pl.col("n_tokens") > pl.col("n_tokens").mean()),
    lambda rows: rows.filter(pl.col("position") == pl.col("position").max().over("label")),
    lambda rows: rows.filter(pl.col("token").is_last_distinct(), pl.int_range(pl.len()) % 2 == 0),
    lambda rows: rows.head(150).filter("is_last"),
    lambda rows: rows.filter("is_last").head(15),
    lambda rows: rows.slice(95, 20),
    lambda rows: rows.select(pl.len()),
    lambda rows: rows.join(rows.filter(position=5).select("sequence_id"), on="sequence_id", maintain_order="left"),
]


def test_pushed_down_queries_equal_those_on_a_frame_in_memory(store):
    tokens = store.tokens(with_sequence_columns=True)
    in_memory = tokens.collect().lazy()
    for query in QUERIES:
        assert_frame_equal(query(tokens).collect(), query(in_memory).collect())


def test_filters_on_sequences_and_last_tokens_are_applied_before_the_expansion(store, monkeypatch):
    expanded_counts, part_reads, initialize = [], [], TokenBatch.__init__
    monkeypatch.setattr(
        TokenBatch, "__init__", lambda *args: expanded_counts.append(len(args[-1])) or initialize(*args)
    )
    read_part = store.log.read_part
    monkeypatch.setattr(store.log, "read_part", lambda reference: part_reads.append(reference) or read_part(reference))
    tokens = store.tokens(dataset="a", with_sequence_columns=True)
    for query, expected_part_reads in (
        (tokens.filter("is_last").select("sequence_id", "position"), 0),
        (tokens.filter(sequence_id=IDS[40]), 1),
        (tokens.filter(pl.col("sequence_id").is_in(IDS[:2])).select("position"), 0),
        (tokens.filter(label=2, is_last=True), 6),
    ):
        expanded_counts.clear()
        part_reads.clear()
        assert len(query.collect()) == sum(expanded_counts) and len(part_reads) == expected_part_reads


def test_rows_may_be_a_frame_a_lazy_frame_or_a_stream(store):
    dataset, rows = store.list_datasets()[0], store.tokens(dataset="a", with_sequence_columns=True).filter(label=1)
    expected = store.residuals(rows.collect(), 1)
    np.testing.assert_array_equal(store.residuals(rows, 1), expected)
    frames = store.iterate_tokens(dataset, ["position", "sequence_id"], pl.col("label") == 1)
    np.testing.assert_array_equal(store.residuals(frames, 1), expected)
    assert store.residuals(rows.filter(label=9), 1).shape == (0, 4)
    for sequence_id, position, message in ((IDS[0], None, "null"), ("other", 0, "sequence_id='other'")):
        with pytest.raises(StoreError, match=message):
            store.residuals(pl.DataFrame({"sequence_id": [sequence_id], "position": [position]}), 1)


def test_a_lazy_frame_without_a_reproducible_row_order_is_rejected(store, synthetic):
    tokens, keys = store.tokens(dataset="a"), ("sequence_id", "position", "token_id")
    for rows, operation in (
        (tokens.join(store.sequences(), on="sequence_id", how="left").filter("is_last"), "LEFT JOIN"),
        (tokens.unique(keys), "UNIQUE"),
        (tokens.group_by(keys).len(), "AGGREGATE"),
    ):
        with pytest.raises(StoreError, match=f"with {operation},"):
            store.residuals(rows, 1)
        synthetic.assert_activations(store, rows.collect())
    rows = tokens.filter(pl.col("token") != "INNER JOIN").unique(keys, maintain_order=True)
    np.testing.assert_array_equal(store.residuals(rows, 1), store.residuals(tokens.collect(), 1))


def test_regrouped_frames_do_not_split_a_sequence():
    frames = [
        pl.DataFrame({"sequence_id": list(ids)}, {"sequence_id": pl.String}) for ids in ("aab", "", "b", "bc", "d")
    ]
    assert ["".join(frame["sequence_id"]) for frame in regroup_by_sequence(frames)] == ["aabbb", "c", "d"]


def test_a_spooled_table_is_committed_to_a_draft_and_then_to_the_store(synthetic, small_parts, read_files):
    table, store = synthetic.build_table("a", TEXTS), synthetic.store
    spooled, files = SpooledTable(table.iter_slices(7)), read_files(store.path)
    assert_frame_equal(pl.concat(spooled.iterate_parts()), table)
    synthetic.store = draft = Store.draft(store.path)
    dataset = synthetic.register("a", spooled)
    assert draft.sequences().collect()["text"].to_list() == TEXTS and read_files(store.path) == files
    commits.add_dataset(store, dataset, spooled)
    assert_frame_equal(store.sequences().collect(), draft.sequences().collect())


def test_a_damaged_part_is_an_error_and_repair_drops_its_dataset(store):
    assert pipelines.repair(store).is_empty()
    (store.path / (name := store.log.records("dataset")[0]["parts"][3]["path"])).write_bytes(b"")
    with pytest.raises(DamagedError, match=name):
        store.tokens().collect()
    assert pipelines.repair(store).row(0)[:2] == (name, "dropped")
    assert [dataset.name for dataset in store.list_datasets()] == ["b"]
