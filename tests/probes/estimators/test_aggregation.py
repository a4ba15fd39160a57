"""Token-level linear probes, in memory and streamed, and the aggregation of their scores."""

import tracemalloc

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from layertap.probes import (
    AggregatingFitter,
    TokenSequences,
    aggregate_scores,
    cross_val_predict,
    fit_logistic,
    fit_mass_mean,
    fit_probe,
)


@pytest.mark.parametrize(
    ("aggregation", "expected"),
    [("mean", [2, -1, 2]), ("max", [6, -1, 3]), ("rolling:2", [3.5, -1, 2]), ("rolling:3", [8 / 3, -1, 2])],
)
def test_windows_stay_within_a_sequence(aggregation, expected):
    assert aggregate_scores([0, 6, 1, 1, -1, 1, 3], [4, 1, 2], aggregation) == pytest.approx(expected)


def test_aggregated_log_probabilities_are_normalized():
    scores = aggregate_scores(np.log([[0.6, 0.3, 0.1], [0.1, 0.1, 0.8]]), [2], "max")
    assert np.allclose(np.exp(scores), np.array([0.6, 0.3, 0.8]) / 1.7)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_token_probe_matches_scikit_learn_on_repeated_labels(make_residuals, make_stream, is_streamed, classes):
    tokens, token_labels = make_residuals(1200, 40, classes)
    tokens, token_labels = tokens[np.argsort(token_labels)], np.sort(token_labels)
    tokens[:, 5] = 0.1
    sequences, labels = TokenSequences.from_array(tokens, [3, 5] * 150), token_labels[::4]
    probe = fit_probe(
        AggregatingFitter(fit_logistic, "max"), make_stream(sequences) if is_streamed else sequences, labels
    )
    reference = make_pipeline(StandardScaler(), LogisticRegression(solver="newton-cg", tol=1e-10))
    predict = reference.fit(tokens.astype(float), token_labels).decision_function
    expected = (predict if classes == 2 else reference.predict_log_proba)(tokens.astype(float))
    assert np.allclose(probe.score_tokens(sequences), expected, atol=0.01)
    assert not probe.token_probe.weights[..., 5].any()


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("fit", [fit_logistic, fit_mass_mean])
def test_streamed_folds_match_folds_in_memory(make_residuals, make_stream, fit, classes):
    features, labels = make_residuals(600, 30, classes)
    actual, expected = (
        cross_val_predict(x, labels, np.arange(600) % 5, fit) for x in (make_stream(features), features)
    )
    assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)


def test_memory_does_not_grow_with_the_activations():
    embeddings = np.random.default_rng(0).standard_normal((1000, 256), dtype=np.float32)
    sequences = TokenSequences.from_reader(lambda rows: embeddings[rows % 1000], [300] * 200, 256, max_bytes=2**22)
    tracemalloc.start()
    fit_probe(AggregatingFitter(fit_mass_mean, "max"), sequences, np.arange(200) % 2).decision_function(sequences)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 256 * sequences.lengths.sum() / 5
