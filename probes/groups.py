"""Groups of dependent rows, folds that keep each group together, and an ungrouped train-test split."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .arrays import Floats, Ints, check_finite, encode_classes, encode_groups, encode_values, is_regression

MIN_GROUPS = 10
_MAX_DISCRETE_TARGETS = 10


class InsufficientDataError(ValueError):
    """There are too few independent groups to compute a metric or fit a probe."""


def require_groups(labels: ArrayLike, groups: ArrayLike | None = None) -> tuple[Ints, list[Any], Ints]:
    """Return the label codes [rows], the classes that they index, and the group codes [rows].

    Raises `InsufficientDataError` unless there are two or more classes, each in at least `MIN_GROUPS` groups.
    """
    codes, classes = encode_values(labels, "labels")
    group_codes = encode_groups(groups, len(codes))
    pairs = np.unique(group_codes * len(classes) + codes)
    counts = np.bincount(pairs % max(len(classes), 1), minlength=len(classes))
    if len(classes) >= 2 and counts.min() >= MIN_GROUPS:
        return codes, classes, group_codes
    descriptions = [f"class {classes[code]!r} has {counts[code]}" for code in np.argsort(counts, kind="stable")[:6]]
    if len(descriptions) < len(classes):
        descriptions.append(f"of {len(classes)} classes")
    raise InsufficientDataError(
        f"not enough data: at least two classes are needed, each with {MIN_GROUPS} groups or more; "
        + (", ".join(descriptions) or "there are no rows")
    )


def require_varying_targets(targets: Floats, groups: Ints) -> None:
    """Raise `InsufficientDataError` if `targets` [rows] are constant or in fewer than `MIN_GROUPS` groups."""
    if (group_count := len(np.unique(groups))) < MIN_GROUPS:
        raise InsufficientDataError(f"not enough data: regression needs {MIN_GROUPS} groups, not {group_count}")
    if np.ptp(targets) == 0:
        raise InsufficientDataError(f"not enough data: all targets equal {targets[0]:g}")


def merge_groups(*keys: ArrayLike) -> Ints:
    """Return group codes [rows]: the connected components of rows that share a value of any key [rows].

    Values of different keys are never compared. Groups are numbered in the order of their first row.
    """
    if not keys:
        raise ValueError("merge_groups needs at least one key")
    rows = np.arange(np.size(keys[0]))
    parent = rows.copy()
    for key in keys:
        codes, first_rows = encode_groups(key, len(rows)), np.full(len(rows), len(rows))
        np.minimum.at(first_rows, codes, rows)
        # Union-find over edges from each row to the first row with its value. Linking roots to smaller roots and then
        # compressing paths takes a logarithmic number of rounds, even for one long chain.
        edge_targets = first_rows[codes]
        while not np.array_equal(left := parent.copy(), right := parent[edge_targets]):
            np.minimum.at(parent, np.maximum(left, right), np.minimum(left, right))
            while not np.array_equal(parent, grandparent := parent[parent]):
                parent = grandparent
    return np.unique(parent, return_inverse=True)[1]


def assign_group_folds(labels: ArrayLike, groups: ArrayLike | None, n_folds: int = 5, seed: int = 42) -> Ints:
    """Return each row's fold [rows], stratified by `labels` [rows], with all rows of a group in one fold.

    Without stratification, a fold with an excess of one class is scored by a probe trained on a deficit of it, which
    biases the pooled AUC downward. Raises `InsufficientDataError` if there are fewer groups than `n_folds`.
    """
    codes = _bin_targets(labels) if is_regression(np.asarray(labels)) else encode_classes(labels)[0]
    group_codes = encode_groups(groups, len(codes))
    n_groups, n_classes = int(group_codes.max()) + 1, int(codes.max()) + 1
    if n_folds < 2:
        raise ValueError(f"n_folds must be at least 2, not {n_folds}")
    if n_groups < n_folds:
        raise InsufficientDataError(f"not enough data: {n_folds} folds need as many groups, but there are {n_groups}")
    counts = np.bincount(group_codes * n_classes + codes, minlength=n_groups * n_classes).reshape(n_groups, -1)
    shares = counts / counts.sum(axis=0)

    # Groups with equal class counts are interchangeable, so they are assigned round-robin. Unlike `default_rng`,
    # `RandomState` gives the same numbers in every NumPy release.
    shuffled = np.random.RandomState(seed).permutation(n_groups)
    order = shuffled[np.lexsort(counts[shuffled].T)]
    buckets = np.split(order, np.flatnonzero(np.diff(counts[order], axis=0).any(axis=1)) + 1)
    group_folds = np.empty(n_groups, dtype=np.intp)
    for bucket in buckets:
        group_folds[bucket] = np.arange(len(bucket)) % n_folds
    remaining = np.concatenate([bucket[len(bucket) - len(bucket) % n_folds :] for bucket in buckets])

    # Assign each remaining group, largest first, to the fold that has the smallest share of that group's classes.
    fold_shares = np.zeros((n_folds, n_classes))
    for group in remaining[np.argsort(-shares[remaining].max(axis=1), kind="stable")]:
        group_folds[group] = fold = np.lexsort((fold_shares.sum(axis=1), (fold_shares * shares[group]).sum(axis=1)))[0]
        fold_shares[fold] += shares[group]
    return group_folds[group_codes]


def _bin_targets(targets: ArrayLike) -> Ints:
    """Return each target's stratum: the index of its value if there are few distinct values, else its quartile."""
    values, codes = np.unique(check_finite(targets, "labels"), return_inverse=True)
    if len(values) <= _MAX_DISCRETE_TARGETS:
        return codes
    return np.unique(np.searchsorted(np.quantile(codes, [0.25, 0.5, 0.75]), codes), return_inverse=True)[1]


def split_holdout(labels: ArrayLike, seed: int, test_size: float = 0.2) -> tuple[Ints, Ints]:
    """Return training and test row indices from scikit-learn's stratified `train_test_split`."""
    from sklearn.model_selection import train_test_split  # Takes most of a second to import.

    codes, _ = encode_classes(labels)
    train, test = train_test_split(np.arange(len(codes)), test_size=test_size, random_state=seed, stratify=codes)
    return np.asarray(train), np.asarray(test)
