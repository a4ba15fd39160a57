"""The batch size changes neither a dataset's identity nor its table."""

import json

import pytest

from layertap.pipelines import InputError
from layertap.pipelines.datasets import rows as rows_module
from layertap.store import Store
from layertap.store.keys import compute_digest

ROWS = [{"t": f'a é "{index % 4}"\n', "c": f"c{index}", "x": index / 2, "s": str(index % 4)} for index in range(9)]


@pytest.mark.parametrize(
    "columns",
    [{"text": "t"}, {"prompt": "t"}, {"prompt": "t", "completions": "c"}],
    ids=lambda columns: list(columns)[-1],
)
def test_small_batches_give_the_same_dataset_and_table(prepare_store, tmp_path, monkeypatch, columns):
    def prepare_table():
        store = prepare_store(ROWS, {"positions": "span:c" if "completions" in columns else "span:s"}, **columns)
        [dataset] = store.list_datasets()
        return dataset, store.read_inputs(dataset).rows()

    expected = prepare_table()
    (tmp_path / "store").rename(tmp_path / "first")
    monkeypatch.setattr(rows_module, "BATCH_BYTES", 100)
    assert prepare_table() == expected


def test_identities_equal_digests_of_the_entire_table(prepare_store, monkeypatch):
    monkeypatch.setattr(rows_module, "BATCH_BYTES", 100)
    store = prepare_store(ROWS, text="t")
    [dataset], [model] = store.list_datasets(), store.list_models()
    cells = {"text": [row["t"] for row in ROWS]} | {key: [row[key] for row in ROWS] for key in ROWS[0]}
    framing = {"style": "raw", "instruction": None, "conversations": False}
    assert dataset.content == compute_digest(model.weights, model.date, framing, None, None, json.dumps(cells))
    row_ids = store.read_inputs(dataset)["sequence_id"].str.tail(16).to_list()
    assert row_ids == [compute_digest(row["t"], index // 4, digits=16) for index, row in enumerate(ROWS)]


def test_an_invalid_row_in_the_last_batch_commits_nothing(prepare_store, tmp_path, monkeypatch):
    monkeypatch.setattr(rows_module, "BATCH_BYTES", 100)
    with pytest.raises(InputError, match="line 10: 301 tokens exceed"):
        prepare_store([*ROWS, {"t": "x" * 300}], text="t")
    assert not Store.open(tmp_path / "store").list_models()
