"""Thresholds at a fixed false-positive rate, from calibration to the scores of fresh data."""

import json

import numpy as np
import polars as pl
import pytest
from scipy import stats

from layertap import pipelines, probes
from layertap.pipelines import InputError
from layertap.pipelines.analyses.linear_probe.saved_probe import SavedProbe
from layertap.pipelines.datasets.text_hashes import hash_texts
from layertap.pipelines.formatting import Estimate

pytestmark = pytest.mark.filterwarnings("ignore:.*since it has no column label")

ROLES = ["user"] * 3 + ["assistant"] * 4
SHIFT = 1.0
"""The offset of each reply token of a positive conversation, along axis 0. The mean of four tokens has d' = 2."""


@pytest.fixture(scope="module")
def store(add_sequences, tmp_path_factory):
    path, rng = tmp_path_factory.mktemp("store"), np.random.default_rng(0)
    sizes = {"train": (600, 0.5), "test": (600, 0.5), "control": (1000, 0), "fresh": (3000, 0)}
    for name, (count, positive_share) in sizes.items():
        labels = (np.arange(count) < count * positive_share).astype(int)
        activations = rng.standard_normal((2, count, len(ROLES), 6))
        activations[1, :, 3:, 0] += SHIFT * labels[:, None]
        columns = {"label": labels, "score": np.arange(count), "notes": [{"a": 1}] * count} if positive_share else {}
        store = add_sequences(path, name, activations, roles=ROLES, **columns)
    return store


def get_row(results, arm, metric):
    return results.filter(analysis="calibrated-probe", arm=arm, metric=metric).row(0, named=True)


@pytest.mark.parametrize("control", ["control", None])
def test_the_saved_threshold_gives_its_false_positive_rate_on_fresh_controls(store, tmp_path, control):
    options = {"train": "train", "test": ["train", "test"], "aggregate": "mean", "fpr": 0.05, "resamples": 100}
    results = pipelines.probe(store, control=control, save=tmp_path / "probe", **options)
    flagged = pipelines.score(store, probe=tmp_path / "probe", dataset="fresh")["flagged"]
    assert "accuracy" not in results["metric"]
    control_count = 1000 if control else 100
    assert flagged.mean() == pytest.approx(0.05, abs=2.5 * np.sqrt(0.05 * 0.95 * (1 / control_count + 1 / 3000)))

    scores = store.details(results["result"][0]).filter(analysis="calibrated-probe")
    for arm in ("train->train", "train->test"):
        recall = get_row(results, arm, "recall")
        assert recall["low"] < stats.norm.sf(stats.norm.isf(0.05) - 2 * SHIFT) < recall["high"]
        assert (recall["layer"], recall["n"]) == (2, 300)
        rates = scores.filter(arm=arm).group_by("target").agg((pl.col("score") > pl.col("threshold")).mean())
        assert dict(rates.rows()) == pytest.approx(
            {"1": recall["value"], "0": get_row(results, arm, "false-positive-rate")["value"]}
        )
    transcripts = store.details(results["result"][0], "transcripts").filter(arm="train->test")
    assert transcripts["positions"].to_list() == [[3, 4, 5, 6]] * 16
    np.testing.assert_allclose(transcripts["token_scores"].list.mean(), transcripts["score"], atol=1e-5)
    assert transcripts.filter(target="1")["score"].min() == scores.filter(arm="train->test", target="1")["score"].min()


def test_the_cli_trains_saves_and_applies_a_monitor_on_conversations(store, tmp_path, run_cli):
    path, scores_path = tmp_path / "monitor.safetensors", tmp_path / "scores.csv"
    output = run_cli("probe", store.path, "--train", "train", "--control", "control", "--layers", 2, "--save", path)
    assert "the logistic probe on layer 2 (residual), trained on train, with threshold" in " ".join(output.err.split())
    saved = SavedProbe.read(path)
    control_scores = pipelines.score(store, probe=path, dataset="control")["score"]
    assert saved.metadata.threshold == pytest.approx(control_scores.sort(descending=True)[9])
    assert saved.get_direction()[0] > 0.95
    assert saved.metadata.class_distance == pytest.approx(SHIFT, abs=0.12)
    assert len(saved.control_hashes) == 2 * 1000  # Each conversation, and its user turn.
    for name, is_trained in (("train", True), ("test", False)):
        user_turn = store.sequences(dataset=name).collect()["text"].str.json_path_match("$[0].content")[0]
        assert bool(hash_texts([user_turn], False)[0] & saved.training_hashes) == is_trained

    notes = " ".join(run_cli("score", store.path, "--probe", path, "--out", scores_path).err.split())
    scores = pl.read_csv(scores_path).filter(dataset="test")
    assert f"recall {scores.filter(label=1)['flagged'].mean():.3f} [" in notes
    assert "600 rows with a training or control text are excluded" in notes
    assert scores["input_score"].to_list() == list(range(600))
    assert "flagged" not in pipelines.score(store, probe=path, dataset="test", pool="last").columns


def test_controls_exclude_positives_and_the_groups_of_training_and_test_rows(add_sequences, tmp_path):
    activations, labels = np.random.default_rng(0).standard_normal((1, 100, 8, 2)), np.arange(100) % 2
    add_sequences(tmp_path, "train", activations, label=labels, topic=range(100))
    store = add_sequences(tmp_path, "control", activations, label=["yes"] * 10 + ["no"] * 90, topic=range(70, 170))
    results = pipelines.probe(store, control="control", group="topic", resamples=100)
    recall = get_row(results, "train->train", "recall")
    assert recall["value"] is None
    assert "needs 99 independent control groups, but there are 70" in recall["flag"]
    assert recall["left_out"] == (
        "10 rows whose label is not 0 and 20 rows in a training or test group of the control dataset control"
    )
    with pytest.raises(InputError, match=r"was not written.*needs 99"):
        pipelines.probe(store, control="control", group="topic", resamples=100, save=tmp_path / "probe")
    with pytest.raises(InputError, match="cannot be trained or tested on"):
        pipelines.probe(store, control="control", test="control")


def test_a_threshold_is_not_applied_to_other_tokens(store, add_sequences, tmp_path):
    pipelines.probe(store, train="train", control="control", layers=2, resamples=100, save=tmp_path / "probe")
    activations = np.random.default_rng(0).standard_normal((2, 100, len(ROLES), 6))
    other = add_sequences(tmp_path / "store", "prompts", activations, roles=["user"] * len(ROLES))
    assert "flagged" not in pipelines.score(other, probe=tmp_path / "probe").columns
    add_sequences(other.path, "chats", activations, roles=ROLES, label=np.arange(100) % 2)
    with pytest.raises(InputError, match="reply token, but control='prompts' gives the last token"):
        pipelines.probe(other, train="chats", control="prompts")


def test_scores_rates_exclude_training_prompts_and_use_the_probes_group(add_sequences, tmp_path, run_cli):
    rng, labels, path = np.random.default_rng(0), np.arange(400) % 2, tmp_path / "probe"
    activations = rng.standard_normal((1, 400, len(ROLES), 6)) + labels[:, None, None] / 3
    store = add_sequences(tmp_path / "store", "train", activations, roles=ROLES, label=labels, topic=range(400))
    pipelines.probe(store, aggregate="mean", group="topic", fpr=0.1, resamples=100, save=path)
    prompts = store.sequences().collect()["text"].str.json_path_match("$[0].content")[:100].to_list()
    prompts += [rng.bytes(6).hex() for _ in range(300)]
    texts = [json.dumps([{"role": "user", "content": x}, {"role": "assistant", "content": x[::-1]}]) for x in prompts]
    topics = np.arange(400) // 20
    repeated = activations[:, 2 * topics + labels]  # The rows of a topic and label are equal, so grouping matters.
    add_sequences(store.path, "later", repeated, roles=ROLES, text=texts, label=labels, topic=topics)

    notes = run_cli("score", store.path, "--probe", path, "--dataset", "later", "--out", tmp_path / "scores.csv").err
    scores, threshold = pl.read_csv(tmp_path / "scores.csv")["score"].to_numpy(), SavedProbe.read(path).threshold
    expected = Estimate.from_row(vars(probes.recall_interval(labels[100:], scores[100:], threshold, topics[100:])))
    assert "100 rows with a training or control text" in (notes := " ".join(notes.split()))
    assert f"recall {expected}" in notes


def test_a_users_column_with_an_annotation_name_filters_only_the_training_rows(add_sequences, tmp_path):
    activations, path = np.random.default_rng(0).standard_normal((1, 200, 8, 2)), tmp_path / "probe"
    add_sequences(tmp_path / "store", "train", activations, label=np.arange(200) % 2, category=[*"aabb"] * 50)
    store = add_sequences(tmp_path / "store", "control", activations, category=["b"] * 200)
    pipelines.probe(store, where="category = 'a'", control="control", resamples=100, save=path)
    assert SavedProbe.read(path).metadata.has_annotation is False
    scores = pipelines.score(store, probe=path)
    assert len(scores) == scores["flagged"].count() == 400
    filtered_scores = pipelines.score(store, probe=path, dataset="train", where="category = 'b'")
    assert len(filtered_scores) == filtered_scores["flagged"].count() == 100
