"""Clustering from a distance matrix: silhouette coefficients under group weights, and k-means."""

import numpy as np

from ..arrays import Floats, Ints

_N_INIT, _MAX_ITERATIONS = 10, 100
_BLOCK_VALUES = 2**18


def compute_pairwise_distances(features: Floats) -> Floats:
    """Return the Euclidean distances float32 [rows, rows] between the rows of features [rows, width]."""
    # Residuals have a large mean, which would cause catastrophic cancellation.
    centered = np.subtract(features, features.mean(axis=0, dtype=np.float64).astype(np.float32), dtype=np.float32)
    squared = centered @ centered.T
    norms = squared.diagonal().copy()
    sums = norms[:, None] + norms
    squared *= -2
    squared += sums
    # Rounding gives equal rows (common at layer 0) a small squared distance, which the square root would magnify.
    squared[squared < 2e-6 * sums] = 0
    return np.sqrt(squared, out=squared)


def compute_silhouettes(distances: Floats, labels: Ints, groups: Ints, weights: Floats) -> tuple[Floats, Floats]:
    """Return the mean silhouette [weightings], and each row's silhouette [rows] under the first weighting.

    Takes distances [rows, rows], label and group codes [rows] and weights float32 [weightings, groups], where a
    weighting is one bootstrap resample. A resampled row's copies are excluded from its mean intra-class distance,
    because their distance of zero would bias the silhouette upward.
    """
    labels = np.unique(labels, return_inverse=True)[1]
    n_classes, n_groups = labels.max() + 1, weights.shape[1]
    cells = labels * n_groups + groups
    order = np.argsort(cells, kind="stable")
    nonempty_cells, starts = np.unique(cells[order], return_index=True)
    sums = np.zeros((n_classes * n_groups, len(labels)), np.float32)
    for cell, members in zip(nonempty_cells, np.split(order, starts[1:]), strict=True):
        sums[cell] = distances[members].sum(axis=0)
    sums = sums.reshape(n_classes, n_groups, -1)
    sizes = weights @ np.bincount(cells, minlength=n_classes * n_groups).reshape(n_classes, -1).T.astype(np.float32)

    total, row_values = np.zeros(len(weights)), np.zeros(len(labels))
    for label in range(n_classes):
        members = np.flatnonzero(labels == label)
        for rows in np.array_split(members, -(-len(members) * len(weights) // _BLOCK_VALUES)):
            row_weights, nearest_distance = weights[:, groups[rows]], np.float32(np.inf)
            with np.errstate(invalid="ignore", divide="ignore"):
                intra_distance = weights @ sums[label][:, rows] / (sizes[:, label, None] - row_weights)
                for other_label in set(range(n_classes)) - {label}:  # fmin skips the NaN of an absent class.
                    nearest_distance = np.fmin(
                        nearest_distance, weights @ sums[other_label][:, rows] / sizes[:, other_label, None]
                    )
                values = (nearest_distance - intra_distance) / np.maximum(intra_distance, nearest_distance)
            values[np.isnan(values)] = 0  # The convention for a class with one row.
            total += np.einsum("ij,ij->i", values, row_weights)
            row_values[rows] = values[0]
    with np.errstate(invalid="ignore"):
        return total / sizes.sum(axis=1), row_values


def fit_kmeans(distances: Floats, n_clusters: int, seed: int) -> Ints:
    """Return each row's cluster [rows] from the best of _N_INIT runs of Lloyd's algorithm with k-means++.

    A row's squared distance to a centroid follows from distances [rows, rows], so the cost of an iteration does not
    depend on the width, and one matrix product serves all runs.
    """
    squared, rng = np.square(distances), np.random.default_rng(seed)
    clusters = np.stack(
        [squared[_sample_kmeans_plusplus(squared, n_clusters, rng)].argmin(axis=0) for _ in range(_N_INIT)]
    )
    inertia = np.zeros(_N_INIT)
    active_runs = np.arange(_N_INIT)
    for _ in range(_MAX_ITERATIONS):
        membership = (clusters[active_runs, None] == np.arange(n_clusters)[:, None]).astype(np.float32)
        sizes = membership.sum(axis=2, keepdims=True)
        membership /= np.maximum(sizes, 1)
        mean_squared_distances = (membership.reshape(-1, len(squared)) @ squared).reshape(membership.shape)
        centroid_distances = np.where(
            sizes > 0,
            mean_squared_distances - (mean_squared_distances * membership).sum(axis=2, keepdims=True) / 2,
            np.inf,
        )
        inertia[active_runs], nearest = centroid_distances.min(axis=1).sum(axis=1), centroid_distances.argmin(axis=1)
        changed = (nearest != clusters[active_runs]).any(axis=1)
        clusters[active_runs] = nearest
        if not len(active_runs := active_runs[changed]):
            break
    return clusters[inertia.argmin()]


def _sample_kmeans_plusplus(squared: Floats, n_clusters: int, rng: np.random.Generator) -> list[int]:
    centers = [int(rng.integers(len(squared)))]
    while len(centers) < n_clusters and (nearest := squared[centers].min(axis=0).astype(np.float64)).any():
        centers.append(int(rng.choice(len(squared), p=nearest / nearest.sum())))
    return centers
