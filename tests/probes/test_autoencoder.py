"""The autoencoder's parts, against autograd, scikit-learn, scipy and synthetic ground truth."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.decomposition import PCA

from layertap.probes import ConvergenceError, InsufficientDataError
from layertap.probes.autoencoder import PrincipalComponents
from layertap.probes.autoencoder_training import Trainer
from layertap.probes.paired_features import Differences, apply_holm_correction, compare_features

CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))


def make_sparse_rows(rows=8000, atoms=96, width=48, k=4):
    """Return rows with a large mean and scale, like residuals, and their dictionary."""
    generator = np.random.default_rng(0)
    dictionary = generator.standard_normal((atoms, width))
    dictionary /= np.linalg.norm(dictionary, axis=1, keepdims=True)
    active_atoms = dictionary[generator.random((rows, atoms)).argsort(axis=1)[:, :k]]
    values = (generator.uniform(15, 60, (rows, k, 1)) * active_atoms).sum(axis=1) + generator.normal(
        100, 0.3, (rows, width)
    )
    return torch.tensor(values, dtype=torch.float32), torch.tensor(dictionary, dtype=torch.float32)


def create_trainer(rows, examples, steps=500, learning_rate=0.1):
    return Trainer(examples, rows.mean(0), rows.var(0).sum().item(), 4, steps, learning_rate, seed=0)


def run_training(trainer, rows, steps):
    for batch in itertools.islice(itertools.cycle(rows.split(256)), steps):
        trainer.step(batch)
    return trainer.build_autoencoder()


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_training_recovers_a_planted_dictionary(device):
    rows, dictionary = (tensor.to(device) for tensor in make_sparse_rows())
    train, test = rows[:7000], rows[7000:]
    autoencoder = run_training(create_trainer(train, train[:96]), train, 500)
    assert (dictionary @ autoencoder.decoder.T).max(1).values.mean() > 0.95
    assert autoencoder.decoder.norm(dim=1).cpu().numpy() == pytest.approx(1, abs=1e-5)
    error = (autoencoder.decode(*autoencoder.encode(test)) - test).square().mean()
    assert error < 0.15 * test.var(0).mean()


def test_dead_features_are_resampled():
    rows, dictionary = make_sparse_rows()
    trainer = create_trainer(rows, rows[:96])
    trainer._encoder_bias[48:] = -1e4
    assert (dictionary @ run_training(trainer, rows, 500).decoder.T).max(1).values.mean() > 0.9


def test_the_sparse_gradients_are_those_of_autograd():
    raw, _ = make_sparse_rows(300)
    trainer = create_trainer(raw, raw[:40])
    run_training(trainer, raw, 20)
    trainer._encoder_bias -= 1.5  # So that some of the top-k features are clamped to zero.
    rows, parameters = trainer._standardize(raw), [p.clone().requires_grad_() for p in trainer._parameters]
    encoder, encoder_bias, decoder, decoder_bias = parameters
    top = (rows @ encoder.T + encoder_bias).topk(4)
    assert 0 < (top.values < 0).float().mean() < 1
    codes = torch.zeros(300, 40).scatter(1, top.indices, top.values.relu())
    ((codes @ (decoder / decoder.norm(dim=1, keepdim=True)) + decoder_bias - rows).square().sum() / 2).backward()
    _, gradients = trainer.compute_gradients(rows, top.indices, top.values.relu())
    for gradient, parameter in zip(gradients, parameters, strict=True):
        torch.testing.assert_close(gradient, parameter.grad, rtol=1e-3, atol=1e-3)


def test_the_scaling_is_folded_into_the_weights():
    raw, _ = make_sparse_rows(300)
    trainer = create_trainer(raw, raw[:40], steps=50)
    autoencoder, scale = run_training(trainer, raw, 50), trainer._scale
    top = (trainer._standardize(raw) @ trainer._encoder.T + trainer._encoder_bias).topk(4)
    codes = torch.zeros(300, 40).scatter(1, top.indices, top.values.relu())
    expected = (codes @ trainer._decoder + trainer._decoder_bias) * scale + raw.mean(0)
    torch.testing.assert_close(
        torch.zeros(300, 40).scatter(1, *autoencoder.encode(raw)), codes * scale, rtol=0, atol=1e-3
    )
    torch.testing.assert_close(autoencoder.decode(*autoencoder.encode(raw)), expected)


def test_a_loss_that_is_not_finite_stops_the_training():
    rows, _ = make_sparse_rows(300)
    with pytest.raises(ConvergenceError, match="lower its learning_rate"):
        run_training(create_trainer(rows, rows[:40], 20, learning_rate=1e30), rows, 20)


def test_the_pca_baseline_matches_scikit_learn():
    rows, _ = make_sparse_rows(600)
    train, test = rows[:500], rows[500:]
    reference = PCA(4, svd_solver="full").fit(train.double().numpy())
    reconstruction = PrincipalComponents.fit(train.split(128), train.mean(0), 4).reconstruct(test).numpy()
    assert reconstruction == pytest.approx(reference.inverse_transform(reference.transform(test.numpy())), abs=0.01)


def test_the_package_does_not_load_torch():
    code = "import sys, layertap.probes, layertap.pipelines.api.sae; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def make_differences(generator, n, make_activations):
    """Return `n` pairs with longer incorrect sides. `make_activations(length)` returns [length, features]."""
    lengths = np.stack([generator.integers(40, 120, n), generator.integers(70, 200, n)], axis=1)
    sides = [(make_activations(a), make_activations(b), min(a, b)) for a, b in lengths]
    return Differences(
        np.array([a.mean(0) - b.mean(0) for a, b, _ in sides]),
        np.array([a[:shared_length].mean(0) - b[:shared_length].mean(0) for a, b, shared_length in sides]),
        np.stack([np.log(lengths) @ [1, -1], 1 / lengths @ [1, -1]], axis=1),
    )


def test_features_that_depend_only_on_length_are_not_confirmed():
    generator = np.random.default_rng(0)

    def make_activations(length):
        positions = np.arange(length)
        features = [
            positions == length - 1,
            positions == 0,
            positions == length // 2,
            positions > 100,
            positions / 100,
            positions < length - 20,
            positions > length - 30,
        ]
        return np.stack(features, axis=1) * generator.uniform(0.8, 1.2, (length, 7))

    confirmed = 0
    for seed in range(20):
        differences = make_differences(generator, 120, make_activations)
        assert (stats.ttest_1samp(differences.full, 0).pvalue < 1e-4).all()
        confirmed += any(c.confirmed for c in compare_features(differences, np.arange(120) < 60, 7, 100, seed)[1])
    assert confirmed <= 2


def test_selection_among_many_features_confirms_only_a_real_one():
    generator, false_positives, true_positives = np.random.default_rng(1), 0, 0
    for seed in range(40):
        values = generator.standard_normal((40, 500)) * (generator.random((40, 500)) < 0.5)
        values[:, 7] = generator.normal(-1.2, 1, 40)
        differences = Differences(values, values, generator.standard_normal((40, 2)))
        _, candidates = compare_features(differences, np.arange(40) < 20, 5, 100, seed)
        false_positives += any(c.confirmed for c in candidates if c.feature != 7)
        true_positives += any(c.confirmed and c.difference.high < 0 for c in candidates if c.feature == 7)
    assert false_positives <= 3 and true_positives >= 34


def test_the_difference_and_its_p_value_are_those_of_least_squares():
    generator = np.random.default_rng(2)
    lengths = generator.normal(1, 1, (200, 1))
    values = 0.3 + 2 * lengths + generator.standard_normal((200, 1))
    differences, confirming = Differences(values, values, lengths), np.arange(200) < 100
    t, (candidate,) = compare_features(differences, confirming, 10, 20_000, 0)
    selection_fit, confirming_fit = (
        stats.linregress(lengths[mask, 0], values[mask, 0]) for mask in (~confirming, confirming)
    )
    assert t[0] == pytest.approx(selection_fit.intercept / selection_fit.intercept_stderr)
    assert candidate.difference.value == pytest.approx(confirming_fit.intercept)
    assert candidate.difference.high - candidate.difference.low == pytest.approx(
        3.92 * confirming_fit.intercept_stderr, rel=0.2
    )
    assert candidate.p_value == pytest.approx(
        2 * stats.t.sf(confirming_fit.intercept / confirming_fit.intercept_stderr, 98), abs=0.02
    )
    assert apply_holm_correction(np.array([0.04, 0.01, 0.03, 0.6])) == pytest.approx([0.09, 0.04, 0.09, 0.6])


def test_too_few_pairs_or_a_constant_length_difference_raise_an_error():
    values = np.random.default_rng(3).normal(1, 1, (30, 4))
    with pytest.raises(InsufficientDataError, match="in the same way in every pair"):
        compare_features(Differences(values, values, np.ones((30, 1))), np.arange(30) < 15, 2, 100, 0)
    with pytest.raises(InsufficientDataError, match="needs pairs in 15 groups, but there are 14"):
        compare_features(Differences(values[:14], values[:14], np.zeros((14, 1))), np.arange(14) < 10, 2, 100, 0)
