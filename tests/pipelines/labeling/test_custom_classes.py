"""Tasks without gold answers: unlabelled sampling, a judge's classes, and a function's classes."""

from pathlib import Path

import polars as pl
import pytest

from layertap import pipelines
from layertap.pipelines import InputError
from layertap.store import Store

pytestmark = pytest.mark.filterwarnings("ignore:.* on .*model")


def test_unlabelled_samples_are_exported_judged_and_probed(
    run_cli, questions_file, tiny_model, tmp_path, monkeypatch, forbid_model_loading
):
    monkeypatch.chdir(tmp_path)
    sample = [
        "sample",
        questions_file,
        "--prompt=question",
        "--model",
        tiny_model,
        "--store=s",
        "-k4",
        "--max-new-tokens=4",
    ]
    sampled = run_cli(*sample)
    assert (sampled.code, "160 samples have no label" in sampled.out, "pairs" in sampled.err) == (0, True, False)
    store = Store.open("s")
    assert store.samples().collect()["captured"].all() and store.list_label_versions() == []
    forbid_model_loading()
    assert "no label" in run_cli("probe", "s").err

    assert run_cli("export-samples", "s", "judge.csv").code == 0
    has_box = pl.col("completion").fill_null("").str.contains("boxed")
    label = pl.when(has_box).then(pl.lit("boxed")).otherwise(pl.lit("plain"))
    (judged := pl.read_csv("judge.csv").with_columns(label=label)).write_csv("judge.csv")
    pair_count = judged.group_by("prompt").agg(pl.col("label").n_unique() == 2)["label"].sum()
    imported = run_cli("relabel", "s", "--labels=judge.csv", "--pair=boxed,plain")
    assert "unlabelled -> boxed" in imported.out and f"pairs: 0 before, {pair_count} after" in imported.out

    assert run_cli(*sample).code == 0  # A rerun keeps the imported labels.
    assert f"{(judged['label'] == 'boxed').mean():.1%} boxed" in run_cli("status", "s").out
    results = pipelines.probe(store, layers=0, resamples=100)
    assert results["n"][0] == 160 and results["value"][0] > 0.9
    scores = store.details(results["result"][0]).join(judged, on="sequence_id", suffix="_judged")
    means = dict(scores.group_by("label_judged" if "label_judged" in scores else "label").agg(pl.mean("score")).rows())
    assert means["boxed"] > means["plain"]  # The first class of the pair is the positive one.
    assert run_cli("report", "s").code == 0
    page = Path("s/report.html").read_text()
    assert "<h4>boxed</h4>" in page and "<h4>plain</h4>" in page and "% correct" not in page
    assert "correct and incorrect" in run_cli("lens", "s").err


def test_a_custom_labeler_pair_controls_until_pair_and_capture(questions_file, tiny_model, tmp_path):
    (tmp_path / "judge.py").write_text("def f(text): return '3' if '3' in text else 'four' if '4' in text else 'none'")
    options = {"labeler": f"{tmp_path}/judge.py:f", "pair": "3,four", "until_pair": True, "min_samples": 2, "k": 8}
    outcome = pipelines.sample(
        questions_file, prompt="question", model=tiny_model, store=tmp_path / "s", max_new_tokens=3, **options
    )
    samples = outcome.store.samples().collect()
    assert set(samples["label"]) == {"3", "four", "none"}
    for prompt in samples.partition_by("prompt_id"):
        labels = prompt["label"].to_list()
        assert len(labels) == next((end for end in (2, 4, 6) if {"3", "four"} <= set(labels[:end])), 8)
        expected = sorted(map(labels.index, ("3", "four"))) if {"3", "four"} <= set(labels) else []
        assert prompt.filter("in_pair")["sample"].to_list() == expected
    assert samples.filter("in_pair")["captured"].all() and not samples["captured"].all()
    assert outcome.status.select("prompts_unfinished", "gaps").row(0) == (0, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "contains 'prompts' with gold answers"),
        ({"dataset": "new", "regex": "(a)"}, "regex needs labels"),
        ({"dataset": "new", "until_pair": True}, "until_pair needs labels"),
        ({"gold": "gold", "pair": "a,b"}, "pair=a,b needs a --labeler"),
    ],
)
def test_settings_that_need_missing_labels_raise(released_store, read_files, options, message):
    before = read_files(released_store.path)
    with pytest.raises(InputError, match=message):
        pipelines.sample("prompts.csv", prompt="prompt", model="model", store="store", k=8, max_new_tokens=6, **options)
    assert read_files(released_store.path) == before
