"""Faults within a run. Those of nodes, signals and other jobs are in tests/cluster."""

import errno
import os
import shutil
import subprocess
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import torch
import transformers

from layertap import cluster, pipelines
from layertap.pipelines import InputError, SetAsideError
from layertap.pipelines.config.study import LabelerConfig
from layertap.pipelines.datasets.models import ModelFiles
from layertap.pipelines.labeling.labeler import Labeler
from layertap.pipelines.stages import model_pipeline, storage
from layertap.pipelines.stages.capture_planning import CaptureAssignment, iterate_capture_windows
from layertap.pipelines.stages.model_loading import InsufficientMemoryError, load_model_on_devices
from layertap.pipelines.stages.recovery import SkippedInputs
from layertap.pipelines.stages.sample_planning import SamplingAssignment, find_prompts_to_sample
from layertap.pipelines.stages.worker import ModelWorker, WorkerEvent
from layertap.store import Store, StoreError, UnavailableError, commits

pytestmark = pytest.mark.filterwarnings("ignore:.* on /")
TEXTS = [f"Text {i}" + "." * i for i in range(9)]
SAMPLING = {"prompt": "question", "gold": "answer", "k": 6, "min_samples": 2, "max_new_tokens": 12, "until_pair": True}
CPU_PLACEMENT = cluster.Placement(workers=1, gpus=0, cpus=1, threads=1, memory_share=1)


@pytest.fixture
def capture_texts(tiny_model, tmp_path):
    def run_capture(texts=TEXTS, **options):
        pl.DataFrame({"text": texts}).write_csv(file := tmp_path / "notes.csv")
        options = {"model": tiny_model, "store": tmp_path / "store", "commit_seconds": 0, "top_k": 1} | options
        return pipelines.capture(file, text="text", **options)

    return run_capture


@pytest.fixture
def install_fake_worker(monkeypatch):
    """Return a function that installs a worker without torch, which calls `on_sequence` before each sequence."""

    def install_worker(on_sequence=lambda token_ids: None, on_load=lambda placement: None):
        class FakeWorker(ModelWorker):
            def load_model(self, placement):
                on_load(placement)

            def capture_batches(self, assignment):
                for i, ids in enumerate(assignment.sequences["token_ids"].to_list()):
                    on_sequence(ids)
                    values = np.random.default_rng(ids).standard_normal((3, len(ids), 32), np.float32)
                    column = values[0, :, 0]
                    top = {"top_ids": np.zeros((len(ids), 1), np.int32), "top_logits": column[:, None]}
                    yield SimpleNamespace(indices=[i], residuals=values, logsumexp=column, next_logprob=column, **top)

        monkeypatch.setattr(model_pipeline, "ModelWorker", FakeWorker)

    return install_worker


def wait_for_units(store_path, count):
    """Wait until `count` units are committed, since commits run in the background."""
    while len(Store.open(store_path).log.records("activations")) < count:
        time.sleep(0.01)


def count_unique_sequences(store):
    keys = store.get_activation_index(store.list_models()[0].name).spans["tokens_key"]
    return len(keys) if keys.is_unique().all() else None


def test_nan_inputs_are_skipped_and_the_rest_finishes(run_cli, tiny_model, tmp_path):
    broken_model = shutil.copytree(tiny_model, tmp_path / "broken")
    model, tokenizer = transformers.AutoModelForCausalLM, transformers.AutoTokenizer.from_pretrained(broken_model)
    model = model.from_pretrained(tiny_model)
    model.get_input_embeddings().weight.data[tokenizer.convert_tokens_to_ids("~")] = torch.nan
    model.save_pretrained(broken_model)
    pl.DataFrame({"text": [*TEXTS, "Text 4~"], "gold": 3}).write_csv(tmp_path / "rows.csv")
    (tmp_path / "study.yaml").write_text(
        "{models: broken, k: 2, max_new_tokens: 8, capture: all, datasets: "
        "[{file: rows.csv, name: texts, text: text}, {file: rows.csv, name: prompts, prompt: text, gold: gold}]}"
    )
    result = run_cli("run", tmp_path / "study.yaml", "--store", tmp_path / "store")
    assert result.code == 1
    assert result.err.splitlines()[-1].startswith("error: 2 inputs were skipped and all others succeeded")
    for description in ("the prompt 'Text 4~' of prompts", "the text 'Text 4~' of texts"):
        assert any(f"skipped {description}" in line and "NaN or infinite" in line for line in result.err.splitlines())
    store = Store.open(tmp_path / "store")
    assert store.sequences().filter(~pl.col("captured")).collect()["text"].to_list() == ["Text 4~"]
    assert store.samples().collect()["prompt"].sort().to_list() == sorted(TEXTS * 2)
    assert len(store.read_draws(store.list_models()[0])) == 18
    assert np.isfinite(store.residuals(store.tokens(), 2)).all()
    assert count_unique_sequences(store)


def test_input_that_crashes_its_worker_is_skipped_and_nothing_is_stored_twice(capture_texts, install_fake_worker):
    install_fake_worker(lambda ids: len(ids) == len(TEXTS[5]) + 1 and (time.sleep(0.2), os._exit(1)))
    with (
        pytest.warns(UserWarning, match="skipped the text"),
        pytest.raises(SetAsideError, match="its worker died 3") as error_info,
    ):
        capture_texts()
    store = error_info.value.outcome.store
    assert store.sequences().filter(~pl.col("captured")).collect()["text"].to_list() == [TEXTS[5]]
    assert count_unique_sequences(store) == len(TEXTS) - 1
    install_fake_worker()
    assert count_unique_sequences(capture_texts().store) == len(TEXTS)


@pytest.mark.filterwarnings("ignore:skipped a text")
@pytest.mark.parametrize(
    ("input_count", "crashed", "max_count"), [(3, False, 2), (99, False, 10), (400, False, 20), (99, 1, 3)]
)
def test_too_many_failing_inputs_end_the_run_with_the_cause(input_count, crashed, max_count):
    skipped = SkippedInputs(input_count, pipelines.Progress())
    for number in range(max_count):
        skipped.add(str(number), "a text", "NaN", crashed)
    with pytest.raises(InputError, match=r"too many inputs failed .* a text: NaN"):
        skipped.add("last", "a text", "NaN", crashed)


def test_prompt_that_could_exceed_the_context_is_rejected_before_any_write(tiny_model, tmp_path):
    pl.DataFrame({"question": ["Short?", "x" * 200], "answer": 3}).write_csv(file := tmp_path / "long.csv")
    with pytest.raises(InputError, match=r"long\.csv.* line 3: .* exceed the 256"):
        pipelines.sample(file, model=tiny_model, store=tmp_path / "store", **SAMPLING | {"max_new_tokens": 100})
    assert not (tmp_path / "store").exists()


def test_unit_dropped_during_a_run_is_recaptured(capture_texts, install_fake_worker, tmp_path):
    def drop_first_unit(ids):
        if len(ids) == len(TEXTS[5]) + 1:
            wait_for_units(tmp_path / "store", 1)
            store = Store.open(tmp_path / "store")
            store.log.commit("drop", units=[store.log.records("activations")[0]["number"]])

    install_fake_worker(drop_first_unit)
    store = capture_texts().store
    assert store.log.records("drop")
    assert count_unique_sequences(store) == len(TEXTS)


@pytest.mark.parametrize("changed", ["rows", "dtype"])
def test_run_fails_if_another_job_replaces_its_dataset_or_model(capture_texts, install_fake_worker, tmp_path, changed):
    def replace_record(ids):
        store = Store.open(tmp_path / "store")
        [dataset], [model] = store.list_datasets(), store.list_models()
        if changed == "rows":
            commits.add_dataset(store, replace(dataset, content="edited"), store.read_inputs(dataset).head(2))
        else:
            commits.add_model(store, replace(model, dtype="bfloat16"), store.read_vocabulary(model.name))

    install_fake_worker(replace_record)
    with pytest.raises((StoreError, InputError), match=f"another job has .* {changed}"):
        capture_texts()


def test_full_disk_ends_the_run_and_loses_nothing(capture_texts, install_fake_worker, small_disk):
    def fill_disk(ids):
        if len(ids) == len(TEXTS[5]) + 1:
            wait_for_units(small_disk / "store", 5)
            subprocess.run(["cp", "/dev/zero", small_disk / "filler"], capture_output=True)

    install_fake_worker(fill_disk)
    with pytest.raises(InputError, match="free disk space"):
        capture_texts([f"{i:200}." for i in range(40)], store=small_disk / "large")
    shutil.rmtree(small_disk / "large")
    with pytest.raises(StoreError, match="is full"):
        capture_texts(store=small_disk / "store")
    store = Store.open(small_disk / "store")
    assert count_unique_sequences(store) == 5
    (small_disk / "filler").unlink()
    install_fake_worker()
    capture_texts(store=store.path)
    assert count_unique_sequences(store) == len(TEXTS)
    assert pipelines.verify(store) == []


@pytest.fixture
def prepared_run(questions_file, tiny_model, tmp_path):
    """A store with no work done, and a worker in this process with an assignment of all its prompts."""
    options = {"model": tiny_model, "store": tmp_path / "store", **SAMPLING}
    with pytest.raises(cluster.ClusterError, match="9999 workers need"):
        pipelines.sample(questions_file, workers=9999, **options)
    store, threads = Store.open(options["store"]), torch.get_num_threads()
    [dataset], labeler = store.list_datasets(), Labeler.from_config(LabelerConfig())
    yield SimpleNamespace(
        store=store,
        worker=ModelWorker(store.path, store.list_models()[0], ModelFiles(tiny_model, None), CPU_PLACEMENT),
        plan_sampling=lambda: SamplingAssignment(labeler, find_prompts_to_sample(store, dataset, {})),
        complete_run=lambda: pipelines.sample(questions_file, **options),
    )
    torch.set_num_threads(threads)


def test_late_writes_of_a_worker_presumed_dead_change_no_result(prepared_run):
    """The stalled worker's samples differ from its replacement's, as they can in bfloat16. The first commit is used."""
    assignment = prepared_run.plan_sampling()
    reseeded_dataset = replace(
        assignment.prompts[0].dataset, sampling=replace(assignment.params, seed=assignment.params.seed + 1)
    )
    stalled_events = prepared_run.worker.sample(
        replace(assignment, prompts=[replace(p, dataset=reseeded_dataset) for p in assignment.prompts])
    )
    while len(prepared_run.store.log.records("samples")) < 15:
        next(stalled_events)
    early_ids = prepared_run.store.samples().collect()["sequence_id"]
    store = prepared_run.complete_run().store
    samples, rows = store.samples().collect(), store.tokens().collect()
    residuals = store.residuals(rows, 2)
    assert set(early_ids) <= set(samples["sequence_id"])
    assert not samples.select("prompt_id", "sample").is_duplicated().any()

    list(stalled_events)
    sequences = store.sequences().filter("captured").select("tokens_key", "token_ids").unique("tokens_key").collect()
    ranges = pl.concat_list(pl.struct(first=0, stop=pl.col("token_ids").list.len()))
    duplicate = CaptureAssignment((2,), 50, sequences.with_columns(ranges=ranges))
    prepared_run.worker._model.plain_backend.module.get_input_embeddings().weight.mul_(2)
    list(prepared_run.worker.capture(duplicate))
    assert count_unique_sequences(store) is None
    assert store.samples().collect().join(samples, on="sequence_id", how="semi").equals(samples)
    assert store.tokens().collect().equals(rows)
    np.testing.assert_array_equal(store.residuals(rows, 2), residuals)
    assert pipelines.verify(store) == []


def test_temporary_storage_failure_is_retried(prepared_run, monkeypatch):
    sync, calls, failing_calls = os.fsync, iter(range(10**9)), set()

    def sync_or_fail(descriptor):
        if next(calls) in failing_calls:
            raise OSError(errno.EIO, "Input/output error")
        sync(descriptor)

    def fail_after(count, times):
        start = next(calls) + count
        failing_calls.update(range(start, start + times))

    monkeypatch.setattr(os, "fsync", sync_or_fail)
    monkeypatch.setattr(storage, "time", SimpleNamespace(sleep=lambda seconds: None, monotonic=lambda: 0))
    store, worker = prepared_run.store, prepared_run.worker
    fail_after(0, times=10_000)
    with pytest.raises(StoreError, match="storage is unavailable after all retries"):
        list(worker.sample(prepared_run.plan_sampling()))
    failing_calls.clear()
    fail_after(41, times=5)
    events = list(worker.sample(prepared_run.plan_sampling()))
    assert sum("storage is unavailable" in str(event.note) for event in events) == 5
    assert {event.sample_label.sequence_id for event in events if event.sample_label} == set(
        store.samples().collect()["sequence_id"]
    )

    [dataset] = store.list_datasets()
    dataset = replace(dataset, capture=replace(dataset.capture, samples="all"))
    [missing] = iterate_capture_windows(store, [dataset])
    fail_after(30, times=1)
    assert any(isinstance(event, WorkerEvent) and event.note for event in list(worker.capture(missing)))
    assert list(iterate_capture_windows(store, [dataset])) == []
    assert pipelines.verify(store) == []

    fail_after(1, times=10_000)
    with pytest.raises(StoreError, match="storage is unavailable after all retries"):
        list(worker.capture(missing.slice(0, 1)))


def test_outages_hours_apart_do_not_exhaust_the_retries(monkeypatch):
    delays, clock = [], iter(range(0, 10**9, 7200))
    monkeypatch.setattr(storage, "time", SimpleNamespace(sleep=delays.append, monotonic=clock.__next__))

    def fail_twenty_times():
        if len(delays) < 20:
            raise UnavailableError("planted")
        return "result"

    assert storage.retry_storage_operation(fail_twenty_times, pipelines.Progress()) == "result"
    assert delays == [1] * 20


def test_node_with_different_model_files_is_rejected(capture_texts, tiny_model, tmp_path):
    [record] = capture_texts(dry_run=True).store.list_models()
    copy = shutil.copytree(tiny_model, tmp_path / "copy")
    ModelFiles(str(copy), None).verify_revision(record)
    (copy / "config.json").write_text((copy / "config.json").read_text() + "\n")
    for directory, message in ((copy, "differs from the model"), (tmp_path / "absent", "is missing on a worker")):
        with pytest.raises(InputError, match=message):
            load_model_on_devices(record, ModelFiles(str(directory), None), CPU_PLACEMENT)


def test_model_that_does_not_fit_gets_more_gpus(capture_texts, install_fake_worker, tmp_path, monkeypatch):
    def record_visible_gpus(placement):
        (tmp_path / f"gpus-{''.join(sorted(os.environ['CUDA_VISIBLE_DEVICES'].split(',')))}").touch()
        if placement.gpus < required_gpus:
            raise InsufficientMemoryError("out of memory while loading")

    cluster.disconnect()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    cluster.connect(num_gpus=2)
    try:
        install_fake_worker(on_load=record_visible_gpus)
        required_gpus = 2
        assert count_unique_sequences(capture_texts().store) == len(TEXTS)
        assert {path.name for path in tmp_path.glob("gpus-*")} in ({"gpus-3", "gpus-35"}, {"gpus-5", "gpus-35"})
        required_gpus = 3
        with pytest.raises(InputError, match="out of memory while loading"):
            capture_texts(store=tmp_path / "other", gpus_per_worker=2)
        with pytest.raises(cluster.ClusterError, match="gpus_per_worker=3 exceeds"):
            capture_texts(store=tmp_path / "other", gpus_per_worker=3)
        executor = cluster.Executor(None, pipelines.Progress())
        for prefer_gpu, expected in ((False, {""}), (True, {"3", "5"})):
            [(_, visible)] = executor.run_tasks(
                lambda name, _: os.environ[name], "CUDA_VISIBLE_DEVICES", [0], prefer_gpu=prefer_gpu
            )
            assert visible in expected
    finally:
        cluster.disconnect()


@pytest.mark.parametrize("gpus", [1, 2])
def test_capture_on_gpus_matches_capture_on_the_cpu(capture_texts, tmp_path, gpus):
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} CUDA devices")
    on_cpu, on_gpus = (capture_texts(store=tmp_path / str(n), gpus_per_worker=n).store for n in (0, gpus))
    rows = on_cpu.tokens().collect()
    np.testing.assert_allclose(on_gpus.residuals(rows, 2), on_cpu.residuals(rows, 2), rtol=1e-4, atol=1e-4)
