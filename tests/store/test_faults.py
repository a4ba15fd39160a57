"""Fault injection on the local backend. The S3 backend's cases are in s3_cases.py."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from layertap import pipelines
from layertap.store import StorageError, Store, StoreError, UnavailableError, commits

VALUES = np.random.default_rng(0).standard_normal((3000, 64)).astype(np.float32)

FULL_DISK_SCRIPT = """
import os, sys
import numpy as np, polars as pl, pytest
from layertap.store import StorageError, Store
from layertap.store.maintenance.verification import Verifier
from layertap.store.unit_writer import Span, UnitWriter

store = Store.create(sys.argv[1])

def write_unit(rows):
    values = np.random.default_rng(0).standard_normal((1, rows, 64)).astype(np.float32)
    writer, ones = UnitWriter(store.log, "w", "float32", [0]), np.ones((rows, 1), np.float32)
    writer.append([Span("a", 0, rows)], values, ones.astype(np.int32), ones, ones[:, 0], ones[:, 0])
    writer.commit()

def assert_disk_full(operation):
    free = store.get_free_bytes()
    with pytest.raises(StorageError, match="is full; nothing committed is lost"):
        operation()
    assert store.get_free_bytes() == free

write_unit(1000)
assert_disk_full(lambda: write_unit(20_000))
with open(filler := store.path / "filler", "wb", buffering=0) as file:
    file.write(bytes(store.get_free_bytes()))
assert_disk_full(lambda: write_unit(10))
assert_disk_full(lambda: store.log.write_table(pl.DataFrame({"a": [1]})))
assert_disk_full(lambda: store.log.commit("study", study={}))
os.unlink(filler)
write_unit(1000)
assert len(store.list_units()) == len(os.listdir(store.path / "units")) == 2
assert Verifier(store).find_damaged_files() == []
"""


def test_a_full_disk_raises_a_storage_error_and_loses_no_commit(tmp_path):
    mount_command = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=2m none "$0" && exec "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mount_command, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace, for a small disk")
    subprocess.run([*mount_command, sys.executable, "-c", FULL_DISK_SCRIPT, tmp_path], check=True)


def test_a_link_that_succeeds_but_reports_failure_commits_once(tmp_path, monkeypatch):
    store, link = Store.create(tmp_path), os.link

    def link_twice(*paths):  # As NFS does when its response is lost.
        link(*paths)
        link(*paths)

    monkeypatch.setattr(os, "link", link_twice)
    assert [store.log.commit("study", study=i) for i in range(2)] == [1, 2]
    assert [record["study"] for record in Store.open(tmp_path).log.records()] == [0, 1]


def test_a_commit_with_an_unknown_outcome_keeps_its_files(tmp_path, monkeypatch, begin_unit, read_residuals):
    store, link = Store.create(tmp_path), os.link

    def link_then_fail(*paths):
        link(*paths)
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patch, pytest.raises(UnavailableError):
        patch.setattr(os, "link", link_then_fail)
        begin_unit(store, "a", VALUES).commit()
    assert pipelines.repair(store).is_empty() and len(os.listdir(tmp_path / "units")) == 1
    np.testing.assert_array_equal(read_residuals(store, "a", range(3000)), VALUES)


def test_a_unit_whose_sync_failed_is_never_committed(tmp_path, monkeypatch, begin_unit):
    def raise_io_error(_):
        raise OSError(errno.EIO, "Input/output error")

    writer = begin_unit(store := Store.create(tmp_path), "a", VALUES)
    with monkeypatch.context() as patch, pytest.raises(UnavailableError):
        patch.setattr(os, "fsync", raise_io_error)
        writer.commit()
    with pytest.raises(StorageError, match="has failed"):
        writer.commit()
    assert store.list_units() == [] and os.listdir(tmp_path / "units") == []


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
def test_all_of_a_unit_is_synced_before_its_record_appears(tmp_path, monkeypatch, begin_unit):
    store, events, fsync, link = Store.create(tmp_path), [], os.fsync, os.link
    monkeypatch.setattr(os, "fsync", lambda fd: (fsync(fd), events.append(os.readlink(f"/proc/self/fd/{fd}"))))
    monkeypatch.setattr(os, "link", lambda *paths: (events.append(("link", str(paths[0]))), link(*paths)))
    begin_unit(store, "a", VALUES).commit()
    *before, (_, temporary_file), after = events
    assert set(before) == {str(tmp_path / "units"), *map(str, (tmp_path / "units").rglob("*")), temporary_file}
    assert after == str(tmp_path / "log")


def test_a_stalled_writer_that_commits_after_its_replacement_has_no_effect(tmp_path, begin_unit, read_residuals):
    stalled_writer = begin_unit(store := Store.create(tmp_path), "a", VALUES + 1)
    begin_unit(Store.open(tmp_path), "a", VALUES).commit()
    stalled_writer.commit()
    np.testing.assert_array_equal(read_residuals(store, "a", range(3000)), VALUES)
    assert pipelines.verify(store) == []


def test_jobs_in_several_processes_lose_no_commit(tmp_path):
    script = (
        "import sys; from layertap.store import Store\n"
        "print(flush=True); sys.stdin.read(); log = Store.create(sys.argv[1]).log\n"
        "for i in range(50): log.commit('study', study=[sys.argv[2], i])"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    jobs = [subprocess.Popen([sys.executable, "-c", script, tmp_path, name], **pipes) for name in "ab"]
    for job in jobs:
        with job.stdout:
            job.stdout.readline()
    for job in jobs:
        job.stdin.close()
    assert [job.wait() for job in jobs] == [0, 0]
    studies = [record["study"] for record in Store.open(tmp_path).log.records()]
    assert sorted(studies, key=lambda study: study[0]) == [[name, i] for name in "ab" for i in range(50)]


def test_a_result_is_rejected_if_another_job_has_replaced_its_dataset(add_planted_dataset, tmp_path):
    """The result may be computed from the new rows, and would be reused if the old rows were restored."""
    store = add_planted_dataset(tmp_path, "a", {"text": ["x", "y"], "label": [0, 1]}, VALUES[None, :2])
    inputs = [store.get_dataset_state(store.list_datasets()[0])]
    add_planted_dataset(tmp_path, "a", {"text": ["x", "y"], "label": [1, 0]}, VALUES[None, :2])
    with pytest.raises(StoreError, match="another job has changed"):
        commits.add_result(store, "key", {}, inputs, {"results": pl.DataFrame({"n": 2})})
    assert store.list_latest_results() == []


def test_remote_commits_are_visible_despite_a_negative_lookup_cache(tmp_path, monkeypatch):
    """An NFS client caches failed lookups until the directory is opened."""
    cached_misses, is_file, os_open = set(), Path.is_file, os.open

    def cached_is_file(path):
        if not is_file(path):
            cached_misses.add(path)
        return path not in cached_misses

    def open_and_invalidate(directory, *arguments):
        cached_misses.difference_update([path for path in cached_misses if path.parent == Path(directory)])
        return os_open(directory, *arguments)

    reader, writer = Store.create(tmp_path), Store.open(tmp_path)
    for count in (1, 2):
        writer.log.commit("study", study=count)
        with monkeypatch.context() as patch:
            patch.setattr(Path, "is_file", cached_is_file)
            patch.setattr(os, "open", open_and_invalidate)
            assert len(reader.log.records()) == len(reader.log.records("study")) == count


def test_a_file_system_without_hard_links_raises_a_descriptive_error(tmp_path, monkeypatch):
    def raise_not_permitted(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    store = Store.create(tmp_path / "existing")
    monkeypatch.setattr(os, "link", raise_not_permitted)
    for operation in (lambda: Store.create(tmp_path / "new"), lambda: store.log.commit("study", study={})):
        with pytest.raises(StorageError, match="does not support hard links"):
            operation()
