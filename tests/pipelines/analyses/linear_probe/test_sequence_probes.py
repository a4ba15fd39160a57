"""Probes that read each token and score sequences, on planted signals and against scikit-learn."""

import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from layertap import pipelines, probes
from layertap.pipelines import InputError, Progress
from layertap.pipelines.analyses.common.examples import load_examples
from layertap.pipelines.analyses.common.features import LayerFeatures
from layertap.pipelines.config.linear_probe import LinearProbeConfig

COUNT, LENGTH, WIDTH = 300, 300, 4
LABELS = np.arange(COUNT) % 2
SIGNAL_POSITIONS = np.random.default_rng(1).integers(LENGTH, size=COUNT)
ACTIVATIONS = np.random.default_rng(0).standard_normal((2, COUNT, LENGTH, WIDTH)).astype(np.float32)
ACTIVATIONS[1, np.arange(COUNT), SIGNAL_POSITIONS, 0] += 8 * LABELS
"""Layer 1 is noise. At layer 2, one token of each positive sequence contains the signal."""


@pytest.fixture(scope="module")
def store(add_sequences, tmp_path_factory):
    return add_sequences(tmp_path_factory.mktemp("store"), "long", ACTIVATIONS, label=LABELS)


def get_aucs(results, analysis):
    return dict(results.filter(analysis=analysis, metric="auc").select("layer", "value").rows())


def test_attention_and_max_find_one_token_in_a_long_sequence_and_the_mean_does_not(store, tmp_path):
    results = pipelines.probe(store, methods=["attention", "logistic"], aggregate="max", resamples=100)
    for analysis in ("attention-probe", "linear-probe"):
        assert get_aucs(results, analysis) == pytest.approx({1: 0.5, 2: 1}, abs=0.1)
    assert results.filter(analysis="shuffled-control")["value"].to_list() == pytest.approx([0.5, 0.5], abs=0.06)
    assert set(results["pool"]) == {"sequence"}
    assert set(results.filter(analysis="best-layer")["n"]) == {COUNT}
    assert get_aucs(pipelines.probe(store, pool="mean", layers=2, resamples=100), "linear-probe")[2] < 0.7

    transcripts = store.details(results["result"][0], "transcripts").filter(target="1")
    assert transcripts["method"].to_list() == ["attention"] * 8 + ["logistic"] * 8
    for sequence_id, positions, scores in transcripts.select("sequence_id", "positions", "token_scores").rows():
        assert positions[np.argmax(scores)] == SIGNAL_POSITIONS[int(sequence_id.split("-")[1])]


def test_aggregated_scores_match_scikit_learn_in_the_sweep_and_from_the_saved_probe(store, tmp_path):
    tokens, path = ACTIVATIONS[1, :, :12], tmp_path / "probe"

    def compute_token_scores(train):
        reference = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-9))
        reference.fit(tokens[train].reshape(-1, WIDTH), LABELS[train].repeat(12))
        return reference.decision_function(tokens.reshape(-1, WIDTH)).reshape(COUNT, 12)

    def compute_rolling_mean(scores):
        return np.max([scores[:, start : start + 3].mean(axis=1) for start in range(10)], axis=0)

    options = {"aggregate": "rolling:3", "where": "position < 12", "site": "mlp_output", "layers": 2}
    results = pipelines.probe(store, save=path, resamples=100, **options)
    scores = store.details(results["result"][0]).filter(analysis="linear-probe")
    for fold in range(5):
        is_test = (scores["fold"] == fold).to_numpy()
        expected = compute_rolling_mean(compute_token_scores(~is_test))
        np.testing.assert_allclose(scores["score"].to_numpy()[is_test], expected[is_test], atol=2e-3)

    expected = compute_token_scores(np.ones(COUNT, bool))
    for overrides, reference in (
        ({}, compute_rolling_mean(expected)),
        ({"aggregate": "max"}, expected.max(axis=1)),
        ({"pool": "mean"}, expected.mean(axis=1)),
        ({"pool": "none"}, expected.ravel()),
    ):
        np.testing.assert_allclose(pipelines.score(store, probe=path, **overrides)["score"], reference, atol=1e-4)
    other_site = pipelines.score(store, probe=path, pool="none", site="residual")["score"]
    assert np.corrcoef(other_site, expected.ravel())[0, 1] == pytest.approx(-1)


def test_a_saved_attention_probe_scores_tokens_with_their_attention(store, tmp_path):
    pipelines.probe(store, methods="attention", layers=2, where="position < 20", resamples=100, save=tmp_path / "probe")
    by_sequence, by_token = (pipelines.score(store, probe=tmp_path / "probe", pool=pool) for pool in (None, "none"))
    weighted = by_token.group_by("sequence_id", maintain_order=True).agg(pl.col("score").dot("attention"))
    np.testing.assert_allclose(weighted["score"], by_sequence["score"], atol=1e-6)
    with pytest.raises(InputError, match="pools the tokens itself"):
        pipelines.score(store, probe=tmp_path / "probe", aggregate="max")


def test_an_mlp_finds_a_signal_that_is_not_linear(add_planted_dataset, tmp_path):
    residuals = np.random.default_rng(0).standard_normal((2, 600, 4))
    labels = residuals[1, :, 0] * residuals[1, :, 1] > 0
    store = add_planted_dataset(
        tmp_path / "store", "a", {"text": list(map(str, range(600))), "label": labels}, residuals
    )
    results = pipelines.probe(store, methods="mlp", resamples=100, save=tmp_path / "probe")
    assert get_aucs(results, "mlp-probe") == pytest.approx({0: 0.5, 1: 1}, abs=0.1)
    assert probes.roc_auc_score(labels, pipelines.score(store, probe=tmp_path / "probe")["score"]) > 0.95


def test_each_token_of_several_centred_datasets_is_read_as_a_stream(add_sequences, tmp_path):
    for name, offset in (("a", 0), ("b", 5)):
        store = add_sequences(tmp_path, name, ACTIVATIONS[:1, :40, :9] + offset, label=LABELS[:40])
    datasets = {dataset.name: dataset for dataset in store.list_datasets()}
    examples = load_examples(store, datasets, LinearProbeConfig(pool="none", center=True), Progress())
    rows, tokens = (
        LayerFeatures(examples.features, 1).get(probes.fit_logistic),
        ACTIVATIONS[0, :40, :9].reshape(-1, WIDTH),
    )
    assert isinstance(rows, probes.TokenSequences)
    np.testing.assert_allclose(rows.read_tokens(), np.tile(tokens - tokens.mean(axis=0), (2, 1)), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"aggregate": "median"}, "must be mean, max or rolling:N, not 'median'"),
        ({"aggregate": "max", "pool": "last"}, "remove pool=last"),
        ({"methods": "attention", "aggregate": "max"}, "remove aggregate=max"),
        ({"methods": ["ridge", "logistic"]}, "method=ridge predicts a number"),
        ({"center": True, "fpr": 0.1}, "remove center or fpr"),
        ({"features": "top-k", "site": "mlp_output"}, "features=top-k cannot be combined"),
        ({"aggregate": "max", "target": "token_id"}, "target='token_id' varies by token"),
        ({"site": "attention_output"}, "--sites attention_output"),
    ],
)
def test_conflicting_settings_are_rejected(store, options, message):
    with pytest.raises(InputError, match=message):
        pipelines.probe(store, **options)
