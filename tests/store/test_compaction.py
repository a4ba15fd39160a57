"""Finding and freeing unused activations, concurrently with other jobs and on a full disk."""

import json
import os
import shutil
import tempfile
from contextlib import suppress

import numpy as np
import pytest

from layertap import pipelines
from layertap.store import StorageError, Store
from layertap.store.maintenance import compaction, relocation
from layertap.store.unit_writer import UnitWriter
from layertap.store.units import Span, read_spans

VALUES = np.random.default_rng(0).standard_normal((2, 400, 96)).astype(np.float32)


@pytest.fixture
def add_texts(add_planted_dataset):
    """Commits a version of a dataset with texts `start` to `stop - 1`, and a unit with all their activations."""

    def add(path, name, start, stop, sign=1):
        return add_planted_dataset(
            path, name, {"text": [f"text {i}" for i in range(start, stop)]}, sign * VALUES[:, start:stop]
        )

    return add


def fill_disk(directory):
    with open(directory / "filler", "ab", buffering=0) as file, suppress(OSError):
        while True:
            file.write(bytes(4096))
    assert shutil.disk_usage(directory).free == 0


def count_shard_bytes(store):
    return sum(path.stat().st_size for path in store.path.rglob("c.*"))


def assert_residuals(store, dataset, expected):
    store = Store.open(store.path)
    np.testing.assert_array_equal(store.residuals(store.tokens(dataset=dataset), 1), expected)
    assert pipelines.verify(store) == []
    assert not any(path.is_symlink() for path in store.path.rglob("*"))


def test_status_shows_and_drop_frees_replaced_rows_and_duplicates(add_texts, tmp_path, run_cli):
    add_texts(tmp_path, "a", 0, 300)
    store = add_texts(tmp_path, "a", 200, 400, sign=-1)  # 200 rows are replaced, and 100 are stored twice.
    state, total = store.get_dataset_state(store.list_datasets()[0]), count_shard_bytes(store)
    [row] = pipelines.status(store).to_dicts()
    assert row["bytes"] + row["store_unused_bytes"] == pytest.approx(total, abs=2)
    assert row["store_unused_bytes"] == pytest.approx(total * 300 / 500, rel=0.01)
    assert "is unused" in run_cli("status", tmp_path).out

    freed = json.loads(run_cli("drop", tmp_path, "--unused", "--yes", "--json").out)
    assert [(r["dataset"], r["sequences"]) for r in freed] == [("(no longer in a dataset)", 200), ("(duplicates)", 100)]
    assert_residuals(store, "a", np.concatenate([VALUES[1, 200:300], -VALUES[1, 300:]]))
    assert pipelines.status(store).select("bytes", "store_unused_bytes").row(0) == (count_shard_bytes(store), 0)
    assert store.get_dataset_state(store.list_datasets()[0]) == state, "results stay current"
    assert "is unused" not in run_cli("status", tmp_path).out


@pytest.mark.parametrize(
    ("first", "layers", "top_k", "is_duplicate"),
    [(5, [1], 2, True), (4, [1], 2, False), (5, [1, 2], 2, False), (5, [1], 4, False)],
)
def test_a_span_with_more_positions_layers_or_logits_is_not_a_duplicate(
    first, layers, top_k, is_duplicate, add_texts, tmp_path
):
    store = add_texts(tmp_path, "a", 0, 1)
    [unit], row_count = store.list_units(), 6 - first
    writer, zeros = UnitWriter(store.log, unit["weights"], "float32", layers), np.zeros(row_count, np.float32)
    residuals, logits = np.ones((len(layers), row_count, 96), np.float32), np.zeros((row_count, top_k), np.float32)
    [key] = read_spans([unit])["tokens_key"]
    writer.append([Span(key, first, 6)], residuals, logits.astype(np.int32), logits, zeros, zeros)
    writer.commit()
    pipelines.drop(store, unused=True)
    assert len(store.list_units()) == (1 if is_duplicate else 2)


def test_files_of_dead_writers_are_freed_and_those_of_running_writers_are_kept(add_texts, begin_unit, tmp_path):
    store = add_texts(tmp_path, "a", 0, 10)
    running = begin_unit(store, "key", VALUES[0], weights=store.list_models()[0].weights)
    (abandoned := tmp_path / "units" / ("0" * 32)).mkdir()
    (abandoned / "shard").write_bytes(bytes(5000))
    os.utime(abandoned / "shard", (0, 0))
    assert pipelines.status(store)["store_unused_bytes"][0] == 5000
    assert pipelines.drop(store, unused=True)["bytes"].to_list() == [5000]
    running.commit()
    assert not abandoned.exists() and len(store.list_units()) == 2 and pipelines.verify(store) == []


@pytest.mark.parametrize("race_point", ["confirmation", "commit"])
def test_rows_that_a_concurrent_job_reuses_are_kept(race_point, add_texts, tmp_path, monkeypatch):
    add_texts(tmp_path, "a", 0, 100)
    store = add_texts(tmp_path, "a", 100, 200)
    first_version = store.log.records("dataset")[0]

    def reuse_rows(*_):
        """Simulate a job that finds its activations already stored."""
        fields = {name: value for name, value in first_version.items() if name != "number"}
        return Store.open(tmp_path).log.commit(**fields | {"name": "b"})

    if race_point == "commit":
        try_commit = store.log._try_commit
        monkeypatch.setattr(store.log, "_try_commit", lambda *arguments: reuse_rows() and try_commit(*arguments))
    pipelines.drop(store, unused=True, confirm=reuse_rows if race_point == "confirmation" else None)
    assert store.sequences(dataset="b").collect()["captured"].to_list() == [True] * 100
    assert pipelines.verify(store) == []


@pytest.mark.parametrize("shared_rows", [0, 100])
def test_drop_works_on_a_full_disk(shared_rows, add_texts, small_disk, tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    add_texts(small_disk / "store", "a", 0, 300)
    store = add_texts(small_disk / "store", "b", 300 - shared_rows, 400)
    fill_disk(small_disk)
    assert pipelines.drop(store, dataset="a")["sequences"].to_list() == [300 - shared_rows]
    assert shutil.disk_usage(small_disk).free > 0.8 * VALUES[:, : 300 - shared_rows].nbytes
    assert_residuals(store, "b", VALUES[1, 300 - shared_rows :])
    assert not list(temporary.iterdir())


def test_a_relocated_unit_is_restored_if_garbage_collection_fails(add_texts, tmp_path, monkeypatch):
    def fail(store):
        raise StorageError("planted")

    store = add_texts(tmp_path / "store", "a", 0, 300)
    monkeypatch.setattr(relocation, "collect_garbage", fail)
    with pytest.raises(StorageError, match="planted"), relocation.relocate_unit(store, store.list_units()[0]):
        assert any(path.is_symlink() for path in store.path.rglob("*"))
    assert not any(path.is_symlink() for path in store.path.rglob("*"))
    assert_residuals(store, "a", VALUES[1, :300])


@pytest.mark.parametrize("failure", ["TMPDIR is full", "the copy fails"])
def test_a_rewrite_that_fails_on_a_full_disk_loses_nothing(failure, add_texts, small_disk, monkeypatch):
    add_texts(small_disk / "store", "a", 0, 300)
    store = add_texts(small_disk / "store", "b", 200, 400)
    fill_disk(small_disk)
    if failure == "TMPDIR is full":
        monkeypatch.setattr(tempfile, "tempdir", str(small_disk))
    else:
        copy_unit = compaction._copy_unit
        monkeypatch.setattr(
            compaction,
            "_copy_unit",
            lambda *arguments: copy_unit(*arguments[:2], read_spans([arguments[1]])),
        )
    with pytest.raises(StorageError, match="set TMPDIR" if failure == "TMPDIR is full" else "is full"):
        pipelines.drop(store, dataset="a")
    assert_residuals(store, "a", VALUES[1, :300])
    assert_residuals(store, "b", VALUES[1, 200:])
