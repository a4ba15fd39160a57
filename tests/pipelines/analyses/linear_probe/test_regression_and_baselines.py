"""Ridge probes, the bag-of-words baseline, and probes across models."""

import numpy as np
import polars as pl
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import mean_absolute_error, r2_score, roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline

from layertap import pipelines
from layertap.cluster import Executor
from layertap.pipelines import InputError, Progress
from layertap.pipelines.analyses.common import bag_of_words
from layertap.pipelines.analyses.common.examples import load_examples
from layertap.pipelines.analyses.runner import run_analysis
from layertap.pipelines.config.linear_probe import LinearProbeConfig

COUNT = 200
LABELS = np.arange(COUNT) % 2


def get_value(results, **columns):
    return results.filter(**columns)["value"].item()


def test_ridge_predicts_a_numeric_target_and_controls_score_zero(add_planted_dataset, tmp_path):
    rng = np.random.default_rng(0)
    for name in ("a", "b"):
        residuals = rng.standard_normal((2, COUNT, 5))
        years = 1900 + 30 * residuals[1, :, 0] + 10 * rng.standard_normal(COUNT)
        columns = {"text": [f"{name}{i:03}" for i in range(COUNT)], "year": years}
        store = add_planted_dataset(tmp_path / "store", name, columns, residuals)
    options = {"target": "year", "train": "a", "test": "all", "resamples": 200}
    results = pipelines.probe(store, methods="ridge", save=tmp_path / "probe", **options)
    for arm in ("a->a", "a->b"):
        assert get_value(results, arm=arm, analysis="best-layer", metric="r2") == pytest.approx(0.9, abs=0.04)
        for analysis in ("shuffled-control", "length-baseline", "bag-of-words"):
            assert get_value(results, arm=arm, analysis=analysis) == pytest.approx(0, abs=0.06)
    transfer = results.filter(arm="a->b", analysis="ridge-probe", layer=1)
    predictions = pipelines.score(store, probe=tmp_path / "probe", dataset="b")
    assert get_value(transfer, metric="r2") == pytest.approx(r2_score(years, predictions["prediction"]))
    assert get_value(transfer, metric="mae") == pytest.approx(mean_absolute_error(*predictions["year", "prediction"]))
    assert results.filter(arm="a->b", analysis="best-layer", metric="r2")["refits"].item() == 20
    with pytest.raises(InputError, match="--method ridge predicts a numeric target"):
        pipelines.probe(store, **options)
    with pytest.raises(InputError, match="text holds 'a000'"):
        pipelines.probe(store, methods="ridge", target="text")


def test_a_probe_on_lexical_features_does_not_exceed_the_bag_of_words(add_planted_dataset, tmp_path):
    rng = np.random.default_rng(0)
    has_keyword = LABELS ^ (rng.random(COUNT) < 0.2)
    texts = [f"item{i} is {('bad', 'good')[is_good]}" for i, is_good in enumerate(has_keyword)]
    residuals = 0.1 * rng.standard_normal((2, COUNT, 3)) + np.stack([has_keyword, LABELS])[..., None]
    store = add_planted_dataset(tmp_path, "a", {"text": texts, "label": LABELS}, residuals)
    wording, beyond_wording = (pipelines.probe(store, layers=layer, resamples=200) for layer in (0, 1))
    scores = store.details(wording["result"][0])
    folds = scores.filter(analysis="linear-probe")["fold"]
    assert scores.filter(analysis="bag-of-words")["fold"].equals(folds)
    reference = make_pipeline(TfidfVectorizer(sublinear_tf=True), LogisticRegression(alpha=0.1))
    expected = cross_val_predict(reference, texts, LABELS, cv=PredefinedSplit(folds), method="decision_function")
    baseline = get_value(wording, analysis="bag-of-words")
    assert baseline == pytest.approx(roc_auc_score(LABELS, expected), abs=0.01)
    no_gain, gain = (r.filter(analysis="bag-of-words-difference").row(0, named=True) for r in (wording, beyond_wording))
    assert no_gain["low"] < 0 < no_gain["high"]
    assert gain["low"] > 0.1
    assert gain["value"] == pytest.approx(1 - baseline)


def test_the_bag_of_words_reads_no_token_after_the_probed_one_and_samples_large_datasets(
    add_sequences, tmp_path, monkeypatch
):
    store = add_sequences(tmp_path, "a", np.zeros((1, COUNT, 8, 2)), label=LABELS)
    datasets, where = {"a": store.list_datasets()[0]}, "position < 3"
    examples = load_examples(store, datasets, LinearProbeConfig(where=where, pool="none"), Progress())
    monkeypatch.setattr(bag_of_words, "_MAX_DOCUMENTS", 80)
    documents = bag_of_words.load_documents(store, datasets, examples, where, 0)
    prefixes = (
        store.tokens().filter(pl.sql_expr(where)).group_by("sequence_id", maintain_order=True).agg("token").collect()
    )
    assert documents.texts.to_list() == prefixes.filter(documents.indices[::3] >= 0)["token"].list.join("").to_list()
    scores = bag_of_words.score_baseline(documents, {"a": examples.plan_arm(["a"], "a", 5, 0)})["a"]
    assert len(scores.rows) == 3 * 80
    assert scores.labels.tolist() == examples.labels[scores.rows].tolist()


def test_a_probe_is_applied_to_another_model_only_by_name(add_planted_dataset, tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "probe"
    columns = {"text": [f"{i:03}" for i in range(COUNT)], "label": LABELS}
    residuals = rng.standard_normal((1, COUNT, 4)) + 2 * LABELS[:, None]
    for model, values in (("base", residuals), ("inverted", -residuals), ("wide", np.tile(residuals, 2))):
        store = add_planted_dataset(tmp_path / "store", "a", columns, values, model=model)
    results = pipelines.probe(store, model="base", test_model="inverted", resamples=100, save=path)
    aucs = results.filter(analysis="linear-probe", metric="auc")
    assert aucs.select("arm", "model").rows() == [("a->a", "base"), ("a->a@inverted", "inverted")]
    assert aucs["value"].to_list() == pytest.approx([1, 0], abs=0.03)
    assert set(store.details(results["result"][0]).filter(arm="a->a@inverted")["fold"]) == set(range(5))

    # In a study, the test model is not trained on.
    datasets, config = store.list_datasets()[:2], LinearProbeConfig(test_model=["inverted"], resamples=100)
    assert run_analysis(config, store, datasets, Executor(None, Progress())) == [results["result"][0]]

    scores = pipelines.score(store, probe=path, model=["base", "inverted"])
    base, inverted = scores.partition_by("model")
    assert roc_auc_score(inverted["label"], inverted["score"]) == pytest.approx(
        1 - roc_auc_score(LABELS, base["score"])
    )
    with pytest.warns(UserWarning, match="since the probe was trained on base"):
        assert set(pipelines.score(store, probe=path)["model"]) == {"base"}
    with pytest.raises(InputError, match="width 4, but wide has width 8"):
        pipelines.score(store, probe=path, model="wide")
    with pytest.raises(InputError, match="width 4, but wide has width 8"):
        pipelines.probe(store, model="base", test_model="wide")
