"""`sample` on real actors: the samples, and their independence of placement, kills and max_new_tokens."""

import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import polars as pl
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from layertap import cluster, pipelines
from layertap.pipelines import InputError
from layertap.pipelines.stages import model_pipeline
from layertap.pipelines.stages.sample_planning import get_next_sample_indices
from layertap.store import Store

SETTINGS = {"prompt": "question", "gold": "answer", "k": 8, "min_samples": 2, "max_new_tokens": 12, "until_pair": True}
COLUMNS = ["prompt_id", "sample", "token_ids", "text", "truncated", "answer", "label", "in_pair"]
pytestmark = pytest.mark.filterwarnings("ignore:questions on")


@pytest.fixture(scope="module")
def reference_store(questions_file, tiny_model, tmp_path_factory):
    return pipelines.sample(questions_file, model=tiny_model, store=tmp_path_factory.mktemp("store"), **SETTINGS).store


def assert_stores_match(store, other_store, model=None):
    samples = store.samples(model).collect()
    assert samples.select(COLUMNS).equals(other_store.samples().select(COLUMNS).collect())
    rows, other_rows = store.tokens(model).collect(), other_store.tokens().collect()
    np.testing.assert_allclose(store.residuals(rows, 2), other_store.residuals(other_rows, 2), rtol=1e-4, atol=1e-4)


def test_sampling_stops_at_the_round_with_a_pair_and_only_pairs_are_captured(reference_store):
    samples = reference_store.samples().collect()
    assert samples["in_pair"].sum() >= 50
    assert set(samples.filter("captured")["tokens_key"]) == set(samples.filter("in_pair")["tokens_key"])
    for prompt_samples in samples.partition_by("prompt_id"):
        labels = prompt_samples["label"].to_list()
        first_indices = sorted(labels.index(label) for label in ("correct", "incorrect") if label in labels)
        assert prompt_samples["sample"].to_list() == list(
            range(first_indices[1] // 2 * 2 + 2 if len(first_indices) == 2 else 8)
        )
        assert prompt_samples["in_pair"].arg_true().to_list() == (first_indices if len(first_indices) == 2 else [])
    assert samples.filter(label="correct")["answer"].unique().to_list() == [3]
    assert samples.filter(label="incorrect")["answer"].unique().to_list() == [4]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.filterwarnings("error:.*(plain, slower path|runs on the CPU)")
def test_sampling_on_a_gpu_matches_the_cpu(reference_store, questions_file, tiny_model, tmp_path):
    assert cluster.Executor(None, pipelines.Progress()).plan_placement().gpus == 1
    on_cpu = pipelines.sample(questions_file, model=tiny_model, store=tmp_path, gpus_per_worker=0, **SETTINGS).store
    assert_stores_match(reference_store, on_cpu)


def test_tokens_mark_the_prompt_the_divergence_and_the_answer(reference_store):
    pairs = reference_store.samples().filter("in_pair").collect().partition_by("prompt_id")
    tokens = reference_store.tokens().collect()
    for pair in pairs:
        sides = [tokens.filter(sequence_id=sequence_id) for sequence_id in pair["sequence_id"]]
        shared = [side.filter(~pl.col("after_divergence")) for side in sides]
        np.testing.assert_allclose(*(reference_store.residuals(rows, 2) for rows in shared), rtol=1e-4, atol=1e-4)
        assert len({side.filter("after_divergence")["token_id"][0] for side in sides}) == 2
        for side, (prompt, text, answer) in zip(sides, pair.select("prompt", "text", "answer").rows(), strict=True):
            assert "".join(side.filter(role="user")["token"]) == prompt
            assert "".join(side.filter(~pl.col("is_prompt"))["token"]).removesuffix("</s>") == text
            assert f"{answer:g}" in side.filter(answer_offset=0)["token"].item()


def test_probe_on_samples_groups_by_prompt_by_default(reference_store, tmp_path):
    results = pipelines.probe(reference_store, target="label", out=tmp_path).filter(
        analysis="linear-probe", metric="auc"
    )
    pairs = reference_store.samples().filter("in_pair").collect()
    assert results.select("layer", "n", "groups").rows() == [(layer, len(pairs), len(pairs) // 2) for layer in range(3)]
    assert results["value"][0] > 0.8  # The pooled tokens include the answer token.
    assert results["classes"][0].to_list() == ["incorrect", "correct"]
    scores = pl.read_parquet(tmp_path / "scores.parquet").filter(analysis="linear-probe")
    folds = scores.join(pairs, on="sequence_id").group_by("prompt_id").agg(pl.col("fold").n_unique())
    assert folds["fold"].unique().to_list() == [1]


def test_two_workers_match_a_single_worker(reference_store, questions_file, tiny_model, tmp_path):
    store = pipelines.sample(questions_file, model=tiny_model, store=tmp_path, workers=2, **SETTINGS).store
    assert len(store.log.records("samples")) == 2
    assert_stores_match(store, reference_store)


def test_rerun_needs_no_model_and_changes_nothing(
    reference_store, questions_file, tiny_model, forbid_model_loading, read_files
):
    forbid_model_loading()
    files_before = read_files(reference_store.path)
    pipelines.sample(questions_file, model=tiny_model, store=reference_store.path, **SETTINGS)
    assert read_files(reference_store.path) == files_before
    with pytest.raises(InputError, match=r"temperature 0\.7, not 1\.0"):
        pipelines.sample(questions_file, model=tiny_model, store=reference_store.path, temperature=1, **SETTINGS)


def test_run_killed_during_sampling_and_capture_resumes(reference_store, questions_file, tiny_model, tmp_path):
    options = [f"--set={name}={value}" for name, value in SETTINGS.items() if name not in ("prompt", "gold")]
    command = [
        sys.executable,
        "-m",
        "layertap.cli",
        "sample",
        questions_file,
        "--prompt=question",
        "--gold=answer",
        *options,
    ]
    command += [f"--model={tiny_model}", f"--store={tmp_path}", "--set=commit_seconds=0"]
    for pattern in ("log/00000020.json", "units/*"):
        driver = psutil.Popen(command, stdout=subprocess.DEVNULL)
        children, listed_at = [], 0
        while not any(tmp_path.glob(pattern)):
            assert driver.poll() is None
            if time.monotonic() - listed_at > 0.5:  # List the children in advance, since that is slower than a commit.
                children, listed_at = driver.children(recursive=True), time.monotonic()
            time.sleep(0.002)
        # Kill the workers too, so that any of their writes can be interrupted.
        for process in (*reversed(children), driver):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs([driver, *children], timeout=1)
        status = pipelines.status(tmp_path).row(0, named=True)
        assert status["prompts_unfinished"] + status["lacking"] > 0

    store = pipelines.sample(questions_file, model=tiny_model, store=tmp_path, **SETTINGS).store
    assert_stores_match(store, reference_store)
    assert len(store.read_draws(store.list_models()[0])) == len(reference_store.samples().collect())
    assert store.get_activation_index(tiny_model).spans["tokens_key"].is_unique().all()
    assert pipelines.verify(store) == []


def test_raising_max_new_tokens_continues_samples_and_lowering_it_truncates_them(
    reference_store, questions_file, tiny_model, tmp_path
):
    short_settings = SETTINGS | {"max_new_tokens": 3, "until_pair": False}
    store = pipelines.sample(
        questions_file, model=tiny_model, store=tmp_path / "raised", capture="all", **short_settings
    ).store
    old_samples = store.samples().collect()
    assert len(old_samples) == 40 * 8
    assert old_samples["captured"].all()
    population = pipelines.probe(store, layers=1, where="in_pair")["population"][0]
    assert population == "matched pairs, the mean over each token after divergence where in_pair"
    assert pipelines.probe(store, layers=1)["n"][0] == len(old_samples.filter(pl.col("label") != "off_topic"))

    pipelines.sample(questions_file, model=tiny_model, store=store.path, **SETTINGS)
    new_samples = store.samples().collect()
    assert not new_samples.select("prompt_id", "sample").is_duplicated().any()
    expected = reference_store.samples().collect()
    assert (
        new_samples.join(expected, on=["prompt_id", "sample"], how="semi")
        .select(COLUMNS)
        .equals(expected.select(COLUMNS))
    )
    joined = new_samples.join(old_samples, on=["prompt_id", "sample"], suffix="_before")
    continued, finished = joined.filter("truncated_before"), joined.filter(~pl.col("truncated_before"))
    assert min(len(continued), len(finished)) > 30
    assert continued["parent_id"].equals(continued["sequence_id_before"])
    assert finished["sequence_id"].equals(finished["sequence_id_before"])

    lowered_path = shutil.copytree(reference_store.path, tmp_path / "lowered")
    with pytest.warns(UserWarning, match="had max_new_tokens 12 and now has 3"):
        pipelines.sample(questions_file, model=tiny_model, store=lowered_path, **short_settings)
    assert Store.open(lowered_path).samples().select(COLUMNS).collect().equals(old_samples.select(COLUMNS))


def test_models_run_concurrently_on_gpus(reference_store, questions_file, tiny_model, tmp_path, monkeypatch):
    """The GPUs are logical ones. The labeler blocks each worker until the other's has started too."""

    class CpuWorker(model_pipeline.ModelWorker):
        def load_model(self, placement):
            return super().load_model(replace(placement, gpus=0))

    monkeypatch.setattr(model_pipeline, "ModelWorker", CpuWorker)
    other_model = shutil.copytree(tiny_model, tmp_path / "other")
    (other_model / "config.json").write_text((other_model / "config.json").read_text() + "\n")  # Changes the revision.
    (gpu_directory := tmp_path / "gpus").mkdir()
    (tmp_path / "barrier.py").write_text(
        "import os, pathlib, time\n"
        "from layertap.pipelines import final_answer\n"
        "def label(text, truncated):\n"
        f"    directory = pathlib.Path({str(gpu_directory)!r})\n"
        "    (directory / os.environ['CUDA_VISIBLE_DEVICES']).touch()\n"
        "    while len(list(directory.iterdir())) < 2: time.sleep(0.05)\n"
        "    return final_answer(text, truncated)\n"
    )
    cluster.disconnect()
    cluster.connect(num_gpus=2)
    try:
        labeler = {"labeler": f"{tmp_path}/barrier.py:label", "label_seconds": 120}
        store = pipelines.sample(
            questions_file, model=[tiny_model, other_model], store=tmp_path / "s", **SETTINGS, **labeler
        ).store
    finally:
        cluster.disconnect()
    assert {path.name for path in gpu_directory.iterdir()} == {"0", "1"}
    assert len({record["weights"] for record in store.log.records("samples")[:2]}) == 2
    for model in (tiny_model, str(other_model)):
        assert_stores_match(store, reference_store, model)


@settings(derandomize=True)
@given(st.lists(st.sampled_from(["correct", "incorrect", "off_topic"]), min_size=1), st.integers(1, 5), st.randoms())
def test_until_pair_is_independent_of_completion_order(true_labels, round_size, random):
    sampling = SimpleNamespace(k=len(true_labels), min_samples=round_size, until_pair=True)
    labels = {}
    while indices := get_next_sample_indices(labels, sampling):
        index = random.choice(indices)
        labels[index] = true_labels[index]
    first_indices = [true_labels.index(label) for label in ("correct", "incorrect") if label in true_labels]
    end = (
        min(len(true_labels), (max(first_indices) // round_size + 1) * round_size)
        if len(first_indices) == 2
        else len(true_labels)
    )
    assert sorted(labels) == list(range(end))
