"""Opening a store, reading it, and its derived files."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from layertap import pipelines
from layertap.store import Store, StoreError
from layertap.store.backends.resolution import resolve_backend

VALUES = np.random.default_rng(0).standard_normal((2, 300, 64)).astype(np.float32)


@pytest.fixture
def store(add_planted_dataset, tmp_path):
    return add_planted_dataset(
        tmp_path / "store", "a", {"text": [f"text {i}" for i in range(300)], "n": range(300)}, VALUES
    )


def test_rows_are_returned_in_the_requested_order(store):
    rows = store.tokens().join(store.sequences().select("sequence_id", "n"), on="sequence_id").collect()
    rows = rows.sample(50, shuffle=True, seed=1)
    np.testing.assert_array_equal(store.residuals(rows, layer=1), VALUES[1, rows["n"]])
    batches = list(store.residual_batches(rows, layer=1, size=16))
    assert [len(batch) for batch in batches] == [16, 16, 16, 2]
    np.testing.assert_array_equal(np.concatenate(batches), VALUES[1, rows["n"]])
    assert store.residuals(rows.clear(), layer=1).shape == (0, 64)


def test_rows_of_several_models_are_rejected(store, add_planted_dataset):
    add_planted_dataset(store.path, "a", {"text": ["text 0"]}, VALUES[:, :1], model="other")
    with pytest.raises(StoreError, match=r"several models \(other, planted\)"):
        store.residuals(store.tokens().collect(), layer=0)


def test_open_requires_a_store_and_create_requires_an_empty_directory(store, tmp_path):
    (tmp_path / "notes.txt").write_text("user data")
    with pytest.raises(StoreError, match="not a layertap store"):
        Store.open(tmp_path)
    with pytest.raises(StoreError, match="contains other files"):
        Store.create(tmp_path)
    (store.path / "layertap.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(StoreError, match="upgrade layertap"):
        Store.open(store.path)


@pytest.mark.parametrize(
    "url",
    [
        "s3://id:secret/secret@bucket/a",
        "s3://bucket/a?token=secret",
        "https://id:secret@host/a",
        "gs://secret/a",
        "s3://b/../a",
    ],
)
def test_invalid_urls_are_rejected_without_being_echoed(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StoreError, match="URL") as raised:
        Store.create(url)
    assert "secret" not in str(raised.value) and not list(tmp_path.iterdir())


def test_a_url_converted_to_a_path_still_resolves_to_s3():
    assert resolve_backend(Path("s3://bucket/a/b/")).path == "s3://bucket/a/b"


def test_derived_files_cannot_escape_the_store_or_overwrite_its_data(store, tmp_path):
    assert store.read_derived_file("report/a.csv") is None
    for content in (b"old", b"new"):
        assert store.write_derived_file("report/a.csv", content) == str(store.path / "report" / "a.csv")
    assert pipelines.repair(store).is_empty() and store.read_derived_file("report/a.csv") == b"new"

    (store.path / "link").symlink_to(tmp_path)
    for name in ("../a", "/a", "log/00000001.json", "layertap.json", "link/a"):
        with pytest.raises(StoreError):
            store.write_derived_file(name, b"")
    with pytest.raises(StoreError, match="read-only"):
        Store.draft(store.path).write_derived_file("a", b"")
    assert not (tmp_path / "a").exists()


def test_the_visibility_check_distinguishes_the_store_from_a_copy(store, tmp_path, read_files):
    before = read_files(store.path)
    shutil.copytree(store.path, tmp_path / "copy")
    with store.create_visibility_check() as check_visible:
        pipelines.repair(store)
        pickle.loads(pickle.dumps(check_visible))()
        store.path.rename(tmp_path / "real")
        (tmp_path / "copy").rename(store.path)
        with pytest.raises(StoreError, match="does not see the store"):
            check_visible()
        shutil.rmtree(store.path)
        (tmp_path / "real").rename(store.path)
    assert read_files(store.path) == before


def test_dropping_a_dataset_keeps_sequences_shared_with_another(store, add_planted_dataset):
    # Its first 100 texts are in "a" too, whose earlier unit takes precedence.
    add_planted_dataset(store.path, "b", {"text": [f"text {i}" for i in range(200, 500)]}, -VALUES)
    rows = store.tokens(dataset="b").collect()
    before, unit_directory = store.residuals(rows, layer=1), store.path / store.list_units()[0]["path"]

    assert pipelines.drop(store, dataset="a", confirm=lambda planned: False).is_empty()
    assert unit_directory.exists()
    assert pipelines.drop(store, dataset="a").select("sequences", "kept").rows() == [(200, 100)]
    assert not unit_directory.exists()
    np.testing.assert_array_equal(store.residuals(rows, layer=1), before)
    assert store.sequences(dataset="a").filter(pl.col("captured")).collect()["n"].to_list() == list(range(200, 300))
    assert pipelines.verify(store) == []
