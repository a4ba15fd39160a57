"""A damaged file raises an error that names it, and a repair discards only what is damaged."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from layertap import pipelines
from layertap.pipelines.stages.capture_planning import iterate_capture_windows
from layertap.store import DamagedError, Store, StoreError, UnavailableError, commits
from layertap.store.backends.local import LocalBackend
from layertap.store.maintenance.garbage_collection import GRACE_SECONDS

VALUES = np.random.default_rng(0).standard_normal((2, 300, 64)).astype(np.float32)


@pytest.fixture
def store(add_planted_dataset, tmp_path):
    """Records: the model, then dataset a and its unit, then dataset b and its unit."""
    add_planted_dataset(tmp_path / "store", "a", {"text": [f"a {i}" for i in range(300)]}, VALUES)
    return add_planted_dataset(tmp_path / "store", "b", {"text": [f"b {i}" for i in range(300)]}, -VALUES)


def get_outcomes(steps):
    return dict(steps.select("file", "outcome").iter_rows())


def expire_grace_period(store):
    old_time = time.time() - GRACE_SECONDS - 60
    for path in store.path.rglob("*"):
        os.utime(path, (old_time, old_time))


@pytest.mark.parametrize(
    "pattern", ["units/*/residuals/c.1.0.0", "units/*/logsumexp/c.0.0.0", "tables/*", "log/*2.json", "log/*5.json"]
)
def test_damage_is_an_error_that_names_the_file(store, pattern, corrupt_file):
    corrupt_file(store, str((path := next(store.path.glob(pattern))).relative_to(store.path)))
    with pytest.raises(DamagedError, match=f"{path.name} is damaged"):
        reopened = Store.open(store.path)
        reopened.residuals(rows := reopened.tokens().collect(), layer=1)
        reopened.top_logits(rows)
    [message] = pipelines.verify(store.path)
    assert str(path) in message


def test_verify_detects_a_flipped_bit_in_any_committed_file(add_planted_dataset, tmp_path):
    store, rng = add_planted_dataset(tmp_path, "a", {"text": list("abc")}, VALUES[:, :3]), np.random.default_rng(0)
    files = [path for path in tmp_path.glob("*/**/*") if path.is_file() and path.stat().st_size]
    assert len(files) == 3 + 2 + 6 + 6 and pipelines.verify(store) == []
    for path in files:
        original = path.read_bytes()
        for offset in (0, len(original) - 1, *rng.integers(len(original), size=3)):
            path.write_bytes(
                original[:offset] + bytes([original[offset] ^ 1 << rng.integers(8)]) + original[offset + 1 :]
            )
            assert [message.partition(" is damaged")[0] for message in pipelines.verify(store)] == [str(path)]
        path.write_bytes(original)


def test_a_damaged_unit_is_dropped_and_only_its_sequences_are_missing(store, corrupt_file, run_cli):
    unit = store.list_units()[0]["path"]
    corrupt_file(store, name := f"{unit}/residuals/c.0.0.0")
    assert run_cli("verify", store.path).code == 1
    result = run_cli("verify", store.path, "--repair", "--json")
    assert result.code == 0 and get_outcomes(pl.DataFrame(json.loads(result.out))) == {name: "dropped", unit: "cleared"}
    assert not (store.path / unit).exists() and run_cli("verify", store.path).code == 0
    [missing] = iterate_capture_windows(store, store.list_datasets())
    assert sorted(missing.sequences["token_ids"].to_list()) == sorted(
        store.sequences(dataset="a").collect()["token_ids"].to_list()
    )
    np.testing.assert_array_equal(store.residuals(store.tokens().collect(), 1), -VALUES[1])


def test_an_io_error_is_not_reported_as_damage(store, monkeypatch, read_files):
    def raise_io_error(*_):
        raise OSError(5, "Input/output error")

    before = read_files(store.path)
    monkeypatch.setattr(os, "pread", raise_io_error)
    with pytest.raises(UnavailableError, match=r"c\.\d\.0\.0 \(Input/output error\)"):
        pipelines.repair(store)
    assert read_files(store.path) == before


def test_a_damaged_record_is_discarded_only_with_accept_loss(store, corrupt_file, run_cli, read_files):
    unit = store.list_units()[0]["path"]
    corrupt_file(store, "log/00000003.json")
    expire_grace_period(store)
    before, result = read_files(store.path), run_cli("verify", store.path, "--repair")
    assert result.code == 1 and "--accept-loss" in result.out and read_files(store.path) == before
    assert get_outcomes(pipelines.repair(store.path, accept_loss=True)) == {
        "log/00000003.json": "dropped",
        unit: "cleared",
    }
    assert pipelines.verify(store.path) == []
    assert pipelines.status(store.path).select("dataset", "lacking").rows() == [("a", 300), ("b", 0)]


def test_a_missing_log_is_an_error_and_not_an_empty_store(store):
    shutil.rmtree(store.path / "log")
    with pytest.raises(StoreError, match="log is missing"):
        Store.open(store.path).list_datasets()
    (store.path / "log").mkdir()
    with pytest.raises(StoreError, match="no log"):
        pipelines.repair(store.path)


def test_a_lost_dataset_does_not_restore_its_earlier_version(store, add_planted_dataset):
    add_planted_dataset(store.path, "a", {"text": ["edited"]}, VALUES[:, :1])
    commits.add_result(
        store,
        "k",
        {},
        [store.get_dataset_state(store.list_datasets(dataset="a")[0])],
        {"results": pl.DataFrame({"n": 1})},
    )
    (store.path / store.log.records("dataset")[-1]["table"]["path"]).unlink()
    pipelines.repair(store)
    assert [dataset.name for dataset in store.list_datasets()] == ["b"] and store.results().collect()["stale"].item()


def test_repair_keeps_the_files_of_a_running_job_and_deletes_those_of_a_killed_one(store, begin_unit):
    script = (
        "import sys, numpy as np; from layertap.store import Store; from layertap.store.unit_writer import *\n"
        "writer, one = UnitWriter(Store.open(sys.argv[1]).log, 'w', 'float32', [0]), np.ones((1, 1, 1), np.float32)\n"
        "writer.append([Span('x', 0, 1)], one, one[0].astype(np.int32), one[0], one[0, 0], one[0, 0])\n"
        "print(flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, store.path], **pipes) as job:
        job.stdout.readline()
        [(killed_unit, outcome)] = get_outcomes(pipelines.repair(store)).items()
        assert outcome == "spared"
        running_writer = begin_unit(store, "y", VALUES[0])
        expire_grace_period(store)  # A writer that holds its lease is kept at any age.
        assert list(get_outcomes(pipelines.repair(store)).values()) == ["spared"] * 2
        job.kill()
    assert [name for name, outcome in get_outcomes(pipelines.repair(store)).items() if outcome == "cleared"] == [
        killed_unit
    ]
    running_writer.commit()
    assert {f"units/{path.name}" for path in (store.path / "units").iterdir()} == {
        u["path"] for u in store.list_units()
    }
    assert pipelines.verify(store) == []


def test_garbage_is_deleted_after_the_grace_period_and_user_files_are_kept(store, read_files):
    for name in ("notes.txt", "units/notes.txt", "tables/mine.parquet"):
        (store.path / name).write_text("user data")
    before, table = read_files(store.path), store.log.write_table(pl.DataFrame({"a": [1]}))["path"]
    (store.path / (draft := f"log/.{'0' * 32}.draft")).write_text("half")
    assert get_outcomes(pipelines.repair(store)) == {table: "spared", draft: "spared"}
    expire_grace_period(store)
    assert get_outcomes(pipelines.repair(store)) == {table: "cleared", draft: "cleared"}
    assert {name for name in read_files(store.path) if name not in before} == {"log/00000006.json", "log/00000006.last"}
    assert {name for name in before if name not in read_files(store.path)} == {"log/00000005.last"}


def test_repairing_a_copy_with_symlinked_units_keeps_those_of_the_original(store, begin_unit, tmp_path):
    copy = shutil.copytree(store.path, tmp_path / "copy", ignore=shutil.ignore_patterns("units"))
    (copy / "units").symlink_to(store.path / "units")
    begin_unit(store, "later", VALUES[0]).commit()
    expire_grace_period(store)
    pipelines.repair(copy)
    assert pipelines.verify(store) == []


@pytest.fixture
def remote_writers(monkeypatch):
    """Writers are on another machine, so only the age of their files shows whether they are running."""
    monkeypatch.setattr(LocalBackend, "is_writer_alive", lambda *_: None)


def test_a_writer_presumed_dead_fails_to_commit(store, begin_unit, remote_writers):
    writer = begin_unit(store, "x", VALUES[0])
    assert list(get_outcomes(pipelines.repair(store)).values()) == ["spared"]
    expire_grace_period(store)
    assert list(get_outcomes(pipelines.repair(store)).values()) == ["cleared"]
    with pytest.raises(UnavailableError, match="was deleted"):
        writer.commit()
    assert store.list_units(weights="w") == [] and pipelines.verify(store) == []


@pytest.mark.parametrize("first", ["writer", "repair"])
def test_a_commit_that_races_a_repair_is_either_complete_or_void(store, begin_unit, remote_writers, monkeypatch, first):
    writer, create = begin_unit(Store.open(store.path), "x", VALUES[0]), LocalBackend.create
    expire_grace_period(store)

    def interleave_and_create(*arguments):
        monkeypatch.setattr(LocalBackend, "create", create)
        expire_grace_period(store)
        writer.commit() if first == "writer" else pipelines.repair(store.path)
        return create(*arguments)

    monkeypatch.setattr(LocalBackend, "create", interleave_and_create)
    pipelines.repair(store.path) if first == "writer" else writer.commit()
    assert len(store.log.records("repair")) == 1 and (store.path / "log/00000007.json").exists()
    assert len(store.list_units(weights="w")) == (first == "writer") and pipelines.verify(store) == []


def test_a_lost_annotation_is_recomputed_and_a_lost_result_is_dropped(tmp_path):
    store = Store.open(shutil.copytree(Path(__file__).parent / "formats" / "1-annotated-repaired", tmp_path / "store"))
    pipelines.annotate(store)
    before, [result] = store.tokens().collect(), store.list_latest_results()
    for table in (store.log.records("annotation")[-1]["table"], result["tables"]["scores"]):
        (store.path / table["path"]).write_bytes(b"")
    pipelines.repair(store)
    assert store.results().collect().is_empty() and store.tokens().collect()["category"].is_null().all()
    pipelines.annotate(store)
    assert store.tokens().collect().equals(before) and pipelines.verify(store) == []


@pytest.mark.filterwarnings("ignore:.*no answer")
def test_the_run_after_a_repair_recomputes_only_what_was_lost(tiny_model, questions_file, tmp_path):
    def run():
        options = {"prompt": "question", "gold": "answer", "k": 8, "max_new_tokens": 6, "dtype": "float32"}
        return pipelines.sample(questions_file, model=tiny_model, store=tmp_path, **options).store

    def read_views(store):
        samples = store.samples().select("sequence_id", "token_ids", "label", "in_pair").collect()
        return samples.rows(), store.tokens().collect().rows()

    run()
    pipelines.relabel(tmp_path, regex=r"(\d)")
    store = run()
    before, residuals = read_views(store), store.residuals(store.tokens().collect(), 2)
    [samples], [model], [dataset] = (store.log.records(kind) for kind in ("samples", "model", "dataset"))
    labels = store.list_label_versions()[-1]
    lost = [t["path"] for t in (labels.table, model["vocabulary"], dataset["table"], samples["table"])]
    for name in [*lost, f"{store.list_units()[0]['path']}/top_ids/c.0.0.0"]:
        (tmp_path / name).unlink()

    assert pipelines.repair(tmp_path).filter(outcome="damaged")["file"].to_list() == [samples["table"]["path"]]
    with pytest.raises(DamagedError):
        run()
    assert "draws them again" in pipelines.repair(tmp_path, accept_loss=True)["note"][0]
    store = run()
    assert read_views(store) == before and pipelines.verify(store) == []
    assert store.list_label_versions()[-1].labeler == labels.labeler and "losses" in store.get_dataset_state(
        store.list_datasets()[0]
    )
    np.testing.assert_allclose(store.residuals(store.tokens().collect(), 2), residuals, atol=1e-4)
