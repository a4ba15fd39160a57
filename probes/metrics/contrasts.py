"""Comparisons within a factorial design: cosines between paired rows, and a permutation test across levels."""

import numpy as np

from ..arrays import Floats, Ints


def compute_pair_cosines(vectors: Floats, pairs: Ints) -> Floats:
    """Return the cosine [pairs] between the rows of vectors [rows, width] that pairs [pairs, 2] indexes."""
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    unit_vectors = vectors / np.where(norms > 0, norms, 1)
    chunks = np.array_split(pairs, 1 + pairs.size * vectors.shape[1] // 2**20)
    cosines = [np.vecdot(unit_vectors[chunk[:, 0]], unit_vectors[chunk[:, 1]]) for chunk in chunks]
    return np.concatenate(cosines, dtype=np.float64)


def compute_pair_means(values: Floats, groups: Ints, weights: Floats) -> Floats:
    """Return the mean [weightings] of values [pairs] with groups [pairs, 2], under weights [weightings, groups].

    A pair's weight is the product of its two groups' weights. The mean is NaN where all pairs have weight 0.
    """
    tables = np.zeros((2, weights.shape[1], weights.shape[1]), np.float32)
    for table, increment in zip(tables, (values - values.mean(), 1), strict=True):
        np.add.at(table, (groups[:, 0], groups[:, 1]), increment)
    sums, counts = np.vecdot(weights @ tables, weights)
    with np.errstate(invalid="ignore"):
        return values.mean() + sums.astype(np.float64) / counts


def compute_permutation_p_value(values: Floats, resamples: int, seed: int) -> float:
    """Return the p-value for equal column means of values [blocks, levels], by permuting the values within each row."""
    rng = np.random.default_rng(seed)
    shuffled = rng.permuted(np.broadcast_to(values, (resamples, *values.shape)), axis=2)
    is_as_extreme = shuffled.mean(axis=1).var(axis=1) >= values.mean(axis=0).var() - 1e-12
    return float((1 + is_as_extreme.sum()) / (1 + resamples))
