import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from layertap.probes import TokenSequences


@pytest.fixture(autouse=True, scope="module")
def one_blas_thread():
    """Small products are many times slower when BLAS threads compete for busy cores."""
    with threadpool_limits(1):
        yield


@pytest.fixture(scope="session")
def make_residuals():
    """A factory of features like a residual stream's: a steep spectrum, large means and outlier dimensions."""

    def make_residuals(rows, width, classes=2, signal=1.0, seed=0):
        rng = np.random.default_rng(seed)
        labels = rng.permutation(rows) % classes
        latent = rng.standard_normal((rows, width))
        latent[:, 1 : classes + 1] += signal * np.eye(classes)[labels]
        features = (latent / np.arange(1, width + 1) ** 0.8) @ rng.standard_normal((width, width))
        features += 5 * rng.standard_normal(width)
        features[:, :2] = 3000 * features[:, :2] + 20_000
        return features.astype(np.float32), labels

    return make_residuals


@pytest.fixture(scope="session")
def make_sequences():
    """A factory of noise sequences. In each one of class c > 0, one random token is shifted along column c."""

    def make_sequences(count, length, width, signal, classes=2, seed=0):
        rng = np.random.default_rng(seed)
        labels, lengths = rng.permutation(count) % classes, rng.integers(length // 2, length * 3 // 2, count)
        tokens = rng.standard_normal((lengths.sum(), width), dtype=np.float32)
        planted_rows = np.cumsum(lengths) - lengths + rng.integers(lengths)
        tokens[planted_rows, labels] += signal * (labels > 0)
        return TokenSequences.from_array(tokens + 5, lengths), labels, planted_rows

    return make_sequences


@pytest.fixture(scope="session")
def make_stream():
    """Converts sequences or a matrix to sequences that do not fit in their `max_bytes`. It records each read."""

    def make_stream(features, reads=None):
        tokens, lengths = features, np.ones(len(features), int)
        if isinstance(features, TokenSequences):
            tokens, lengths = features.read_tokens(), features.lengths

        def read(rows):
            if reads is not None:
                reads.append(rows)
            return tokens[rows]

        return TokenSequences.from_reader(read, lengths, tokens.shape[1], max_bytes=tokens.nbytes // 2)

    return make_stream
