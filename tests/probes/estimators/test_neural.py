"""The attention and MLP probes against plain PyTorch, and on planted signals."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn.preprocessing import StandardScaler

from layertap import probes
from layertap.probes import AggregatingFitter, AttentionFitter, MlpFitter, TokenSequences, fit_logistic, fit_probe
from layertap.probes.estimators import training
from layertap.probes.estimators.scaling import fit_scaler


@pytest.fixture(autouse=True, scope="module")
def one_torch_thread():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def compute_test_auc(fit, train, test):
    return probes.roc_auc_score(test[1], fit_probe(fit, *train[:2]).decision_function(test[0]))


def draw_xor(seed):
    features = np.random.default_rng(seed).standard_normal((1200, 8), dtype=np.float32)
    return 3 * features + 10, (features[:, 0] * features[:, 1] > 0).astype(int)


def test_a_signal_in_one_token_is_found_by_attention_and_max_but_not_by_the_mean(make_sequences):
    train, test = (make_sequences(count, 400, 16, signal=7, seed=seed) for count, seed in ((600, 0), (300, 1)))
    probe = fit_probe(AttentionFitter(), *train[:2])
    assert probes.roc_auc_score(test[1], probe.decision_function(test[0])) > 0.97
    assert np.median(probe.compute_attention(test[0])[test[2][test[1] == 1]]) > 0.3
    token_probe = fit_probe(AggregatingFitter(fit_logistic, "max"), *train[:2]).token_probe
    max_auc, mean_auc = (
        probes.roc_auc_score(test[1], probes.AggregatingProbe(token_probe, name).decision_function(test[0]))
        for name in ("max", "mean")
    )
    assert max_auc > 0.9 and mean_auc < 0.65


@pytest.mark.parametrize(
    "fit", [AttentionFitter(), AggregatingFitter(MlpFitter(), "mean"), AggregatingFitter(fit_logistic, "max")]
)
def test_noise_stays_at_chance(make_sequences, fit):
    sequences, labels, _ = make_sequences(600, 6, 32, signal=0)
    scores = probes.cross_val_predict(sequences, labels, probes.assign_group_folds(labels, None), fit)
    assert probes.roc_auc_score(labels, scores) == pytest.approx(0.5, abs=0.06)


def test_attention_generalizes_from_few_sequences_of_wide_correlated_features():
    rng, width, labels = np.random.default_rng(0), 256, np.arange(900) % 2
    latent = rng.standard_normal((900, 24, width))
    latent[labels == 1, 5:8, 10:30] += 0.9
    tokens = (latent / np.arange(1, width + 1) ** 0.5).reshape(-1, width) @ rng.standard_normal((width, width))
    sequences = TokenSequences.from_array(tokens, np.full(900, 24))
    assert compute_test_auc(AttentionFitter(), (sequences[:480], labels[:480]), (sequences[480:], labels[480:])) > 0.99


def test_the_mlp_learns_xor_and_a_linear_probe_does_not(make_stream):
    train, test = draw_xor(0), draw_xor(1)
    assert compute_test_auc(fit_logistic, train, test) < 0.6
    assert compute_test_auc(MlpFitter(), (make_stream(train[0]), train[1]), test) > 0.95


def test_attention_learns_three_classes_from_a_stream(make_sequences, make_stream):
    train, test = (make_sequences(300, 30, 8, signal=7, classes=3, seed=seed) for seed in (0, 1))
    scores = fit_probe(AttentionFitter(), make_stream(train[0]), train[1]).decision_function(make_stream(test[0]))
    assert np.allclose(np.exp(scores).sum(axis=1), 1)
    assert probes.roc_auc_score(test[1], scores) > 0.95


def forward_attention(tokens, weights, bias):
    projected = tokens @ weights.T + bias
    return (projected[:, 0] / training.ATTENTION_TEMPERATURE).softmax(0) @ projected[:, 1:]


def forward_mlp(tokens, hidden_weights, hidden_bias, weights, bias):
    return (tokens[0] @ hidden_weights.T + hidden_bias).relu() @ weights.T + bias


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    ("fit", "network", "forward"),
    [
        (AttentionFitter(), training.AttentionNetwork, forward_attention),
        (MlpFitter(), training.MlpNetwork, forward_mlp),
    ],
)
def test_an_epoch_matches_a_plain_pytorch_loop(make_sequences, monkeypatch, fit, network, forward, classes):
    monkeypatch.setattr(training, "_MAX_EPOCHS", 1)
    sequences, labels, _ = make_sequences(200, 8, 6, signal=3, classes=classes)
    if network is training.MlpNetwork:
        sequences = sequences.split_tokens()[:200]
    groups, subsets = np.arange(200) // 2, np.stack([np.arange(200) < 150, np.arange(200) >= 50])
    actual = fit.fit_subsets(sequences, labels, subsets, groups)[1].decision_function(sequences)

    rng, is_train = np.random.default_rng(fit.seed), subsets[1].copy()
    is_train[50:] = probes.assign_group_folds(labels[50:], groups[50:], 5, fit.seed) != 0
    mean, scale = training.fit_input_scaler(sequences, subsets[1:])
    inputs = torch.tensor((sequences.read_tokens() - mean) * scale).split(sequences.lengths.tolist())
    parameters = [torch.tensor(array, requires_grad=True) for array in network.initialize(6, classes // 3 * 2 + 1, rng)]
    learning_rate = training.LEARNING_RATE / 6**0.5
    decayed = {"params": parameters[:1], "weight_decay": network.get_weight_decay(200, 6) / learning_rate}
    optimizer = torch.optim.AdamW([decayed, {"params": parameters[1:]}], learning_rate, (0.9, 0.99), weight_decay=0)

    def predict_log_proba(indices):
        logits = torch.stack([forward(inputs[index], *parameters) for index in indices])
        return (torch.cat([0 * logits, logits], 1) if classes == 2 else logits).log_softmax(1)

    for indices, _ in sequences.iter_shuffled_batches(network.get_batch_size(200), rng):
        indices = indices[is_train[indices]]
        optimizer.zero_grad()
        (-predict_log_proba(indices)[range(len(indices)), labels[indices]].sum()).backward()
        optimizer.step()
    expected = predict_log_proba(range(200)).detach().numpy()
    assert np.allclose(actual, expected[:, 1] - expected[:, 0] if classes == 2 else expected, atol=1e-3)


@pytest.mark.parametrize("fit", [AttentionFitter(), AggregatingFitter(MlpFitter(), "max")])
def test_held_out_labels_and_features_do_not_affect_a_probe(make_sequences, fit):
    sequences, labels, _ = make_sequences(120, 6, 8, signal=5)
    is_held_out, groups = np.arange(120) >= 80, np.arange(120)
    subsets = np.stack([~is_held_out, groups >= 40])
    tokens = sequences.read_tokens() * np.repeat(1 + 9 * is_held_out, sequences.lengths)[:, None]
    scores, changed_scores = (
        [probe.decision_function(sequences) for probe in fit.fit_subsets(*data, subsets, groups)]
        for data in ((sequences, labels), (TokenSequences.from_array(tokens, sequences.lengths), labels ^ is_held_out))
    )
    assert np.array_equal(scores[0], changed_scores[0])
    assert not np.allclose(scores[1], changed_scores[1])


def test_the_seed_determines_the_probe(make_sequences):
    sequences, labels, _ = make_sequences(60, 6, 8, signal=5)
    first, second, third = (fit_probe(AttentionFitter(seed), sequences, labels).query for seed in (1, 1, 2))
    assert np.array_equal(first, second) and not np.array_equal(first, third)


def test_the_scaler_matches_scikit_learn_in_each_subset(make_residuals, make_stream):
    features, _ = make_residuals(300, 10)
    subsets = np.arange(300) % 3 != np.arange(3)[:, None]
    features[:, 3] = np.where(subsets[0], 0.1, 7)
    features[1, 4] = 1e7
    for rows, mean, scale in zip(subsets, *fit_scaler(make_stream(features), subsets), strict=True):
        expected = StandardScaler().fit(features[rows].astype(float))
        assert np.allclose(mean, expected.mean_, atol=1e-5)
        assert np.allclose(scale, np.where(expected.var_ > 1e-20, 1 / expected.scale_, 0), rtol=1e-4)
    features[0, 0] = np.inf
    with pytest.raises(ValueError, match="NaN or infinite"):
        fit_scaler(make_stream(features), subsets)


@pytest.mark.parametrize("copies", [1, 16])
def test_the_input_scale_compensates_for_correlated_features(copies):
    tokens = np.tile(np.random.default_rng(0).standard_normal((2000, 64 // copies)), copies)
    scaler = training.fit_input_scaler(TokenSequences.from_array(tokens, [4] * 500), np.ones((1, 500), bool))
    assert scaler.scale == pytest.approx(copies**-0.5, rel=0.15)


def test_saved_probes_are_scored_without_torch(make_sequences):
    sequences, labels, _ = make_sequences(60, 6, 8, signal=5, classes=3)
    fitters = {None: AttentionFitter(), "max": AggregatingFitter(MlpFitter(), "max")}
    fitters["rolling:3"] = AggregatingFitter(fit_logistic, "rolling:3")
    fitted = {aggregation: fit_probe(fit, sequences, labels) for aggregation, fit in fitters.items()}
    cases = [
        (probes.probe_to_tensors(p), aggregation, p.decision_function(sequences)) for aggregation, p in fitted.items()
    ]
    script = """
import pickle, sys
from layertap.probes import probe_from_tensors
sequences, cases = pickle.load(sys.stdin.buffer)
print(all((probe_from_tensors(*case[:2]).decision_function(sequences) == case[2]).all() for case in cases))
print('torch' in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps((sequences, cases)))
    assert output.split() == [b"True", b"False"]


@pytest.mark.parametrize(
    ("tensors", "aggregation", "message"),
    [
        ({"weights": np.ones(3)}, None, "'bias' is missing"),
        ({"weights": [np.nan], "bias": 0}, None, "'weights' is missing or not finite"),
        ({"weights": np.ones((3, 4)), "bias": 0}, None, "inconsistent shapes"),
        ({"weights": np.ones(3), "bias": 0, "query": np.ones(4)}, None, "inconsistent shapes"),
        ({"weights": [1], "bias": 0, "hidden_weights": [1], "hidden_bias": [1]}, None, "inconsistent shapes"),
        ({"weights": [1], "bias": 0, "query": [1]}, "max", "does not apply"),
        ({"weights": [1], "bias": 0}, "rolling:0", "must be mean, max or rolling:N"),
    ],
)
def test_invalid_tensors_raise(tensors, aggregation, message):
    with pytest.raises(ValueError, match=message):
        probes.probe_from_tensors(tensors, aggregation)
