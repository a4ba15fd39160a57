"""Compression, commits and labeling overlap with the model, and do not change what is stored."""

import threading
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import torch
import zarr

from layertap import cluster, pipelines
from layertap.pipelines import InputError
from layertap.pipelines.config.study import LabelerConfig
from layertap.pipelines.datasets.models import ModelFiles
from layertap.pipelines.engine import Sampler
from layertap.pipelines.labeling.labeler import Labeler
from layertap.pipelines.stages import sampling_loop, writers
from layertap.pipelines.stages.labeling_pool import LabelingPool
from layertap.pipelines.stages.model_loading import load_model_on_devices
from layertap.pipelines.stages.sample_planning import SamplingAssignment, find_prompts_to_sample
from layertap.pipelines.stages.writers import ActivationWriter, WritePipeline
from layertap.store import StorageError, Store
from layertap.store.unit_writer import Span, UnitWriter

TIMEOUT_SECONDS = 60
LABELER = """
import os, random, time, warnings

def label_slowly(text):
    time.sleep(random.uniform(0, 0.01))
    return label(text)

def label(text):
    return sum(map(ord, text)) % 3 == 0

def fail(text):
    warnings.warn("the labeler's warning")
    raise ValueError("planted")

def crash(text):
    os._exit(3)
"""


def create_batch(value):
    ones = np.ones((4, 1), np.float32)
    top = {"top_ids": ones.astype(np.int32), "top_logits": ones}
    return SimpleNamespace(residuals=value * ones[None], logsumexp=ones[:, 0], next_logprob=ones[:, 0], **top)


@pytest.fixture
def gated_writer(tmp_path):
    """A writer with one unit for each batch, whose commits wait until `gate` is set and then raise any `errors`."""
    state = SimpleNamespace(store=Store.create(tmp_path), gate=threading.Event(), errors=[], committed_keys=set())

    class GatedUnitWriter(UnitWriter):
        def commit(self):
            assert state.gate.wait(TIMEOUT_SECONDS)
            if state.errors:
                raise state.errors.pop()
            super().commit()

    state.writer = ActivationWriter(
        WritePipeline(), lambda: GatedUnitWriter(state.store.log, "w", "float32", [0]), 0, state.committed_keys
    )
    yield state
    state.gate.set()


def test_the_model_runs_ahead_of_a_blocked_commit_by_a_bounded_number_of_batches(gated_writer):
    append_signal = threading.Semaphore(0)

    def append_batches():
        for index in range(8):
            gated_writer.writer.append_batch([Span(str(index), 0, 4)], create_batch(index))
            append_signal.release()

    (model_thread := threading.Thread(target=append_batches)).start()
    for _ in range(writers.MAX_PENDING_COMMITS + writers.MAX_PENDING_BATCHES):
        assert append_signal.acquire(timeout=TIMEOUT_SECONDS)
    assert not append_signal.acquire(timeout=0.2)
    assert gated_writer.store.list_units() == []
    gated_writer.gate.set()
    model_thread.join()
    gated_writer.writer.close().result(TIMEOUT_SECONDS)
    units = [
        zarr.open_group(gated_writer.store.path / unit["path"], mode="r") for unit in gated_writer.store.list_units()
    ]
    assert [unit["residuals"][0, 0, 0] for unit in units] == list(range(8))
    assert gated_writer.committed_keys == set(map(str, range(8)))


def test_a_failed_commit_is_raised_and_leaves_no_files_of_it_or_later_batches(gated_writer):
    gated_writer.errors.append(StorageError("planted"))
    for index in range(3):
        gated_writer.writer.append_batch([Span(str(index), 0, 4)], create_batch(index))
    close_future = gated_writer.writer.close()
    assert not close_future.done()
    gated_writer.gate.set()
    with pytest.raises(StorageError, match="planted"):
        close_future.result(TIMEOUT_SECONDS)
    assert gated_writer.committed_keys == set()
    assert list((gated_writer.store.path / "units").iterdir()) == []


@pytest.fixture(scope="module")
def labeling_pool():
    return LabelingPool(2)


@pytest.fixture(scope="module")
def create_loop(tiny_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("overlap")
    (directory / "labeler.py").write_text(LABELER)
    pl.DataFrame({"question": [f"What is {i}?" for i in range(12)], "answer": 3}).write_csv(directory / "rows.csv")
    settings = {"prompt": "question", "gold": "answer", "k": 7, "min_samples": 2, "max_new_tokens": 12}
    store = pipelines.sample(
        directory / "rows.csv", model=tiny_model, store=directory / "store", until_pair=True, dry_run=True, **settings
    ).store
    [record], [dataset], files = store.list_models(), store.list_datasets(), ModelFiles(tiny_model, None)
    placement = cluster.Placement(workers=1, gpus=0, cpus=1, threads=torch.get_num_threads(), memory_share=1)
    model, tokenizer = load_model_on_devices(record, files, placement), files.load_tokenizer(record.date)

    def create_sampling_loop(function_name, rows, pool):
        labeler = Labeler.from_config(LabelerConfig(labeler=f"{directory}/labeler.py:{function_name}"))
        assignment = SamplingAssignment(labeler, find_prompts_to_sample(store, dataset, {}))
        return sampling_loop.SamplingLoop(model, tokenizer, assignment, {}, rows.append, pool)

    return create_sampling_loop


def test_label_latency_changes_neither_the_samples_nor_the_schedule(create_loop, labeling_pool, monkeypatch):
    monkeypatch.setattr(sampling_loop, "_MAX_SAMPLES_IN_FLIGHT", 7)
    monkeypatch.setattr(sampling_loop, "_LABEL_DELAY_STEPS", 3)
    add_request = Sampler.add

    def draw_samples(function_name, pool):
        rows, schedule = [], []

        def record_request(sampler, request):
            schedule.append((sampler.tokens_drawn, request.key))
            add_request(sampler, request)

        monkeypatch.setattr(Sampler, "add", record_request)
        reports = list(create_loop(function_name, rows, pool).run())
        assert sum(completed_count for completed_count, _, _ in reports) == 12 * 7
        labels = sorted(label for _, _, label in reports if label)
        assert len(labels) == len(rows)
        return (sorted(rows, key=lambda row: row["sample_key"]), labels), schedule

    expected, _ = draw_samples("label", None)
    assert 12 * 2 < len(expected[0]) < 12 * 7
    fast_samples, fast_schedule = draw_samples("label", labeling_pool)
    slow_samples, slow_schedule = draw_samples("label_slowly", labeling_pool)
    assert fast_samples == slow_samples == expected
    assert fast_schedule == slow_schedule


def test_an_early_exit_keeps_the_samples_that_were_not_yet_detokenized(create_loop, labeling_pool, monkeypatch):
    monkeypatch.setattr(sampling_loop, "_DETOKENIZED_TOKENS_PER_STEP", -1000)
    monkeypatch.setattr(sampling_loop, "_REPORT_SECONDS", 0)
    rows = []
    loop = create_loop("label", rows, labeling_pool)
    reports = loop.run()
    while not loop._finished:
        next(reports)
    finished_count = len(loop._finished)
    assert rows == []
    reports.close()
    assert len(rows) == finished_count


@pytest.mark.filterwarnings("ignore:the labeler")
def test_labeler_errors_warnings_and_crashes_propagate_to_the_worker(create_loop):
    with (
        pytest.warns(UserWarning, match="the labeler's warning"),
        pytest.raises(InputError, match="ValueError: planted"),
    ):
        list(create_loop("fail", [], LabelingPool(1)).run())
    with pytest.raises(cluster.BrokenWorkerError, match="exited with code 3"):
        list(create_loop("crash", [], LabelingPool(1)).run())
