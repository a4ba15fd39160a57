import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components
from sklearn.model_selection import StratifiedGroupKFold, train_test_split

from layertap.probes import InsufficientDataError, assign_group_folds, merge_groups, require_groups, split_holdout


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 30), st.text("ab", max_size=5)), min_size=1, max_size=50))
def test_merged_groups_are_connected_components(rows):
    adjacency = np.array([[a[0] == b[0] or a[1] == b[1] for a in rows] for b in rows])
    assert np.array_equal(merge_groups(*zip(*rows, strict=True)), connected_components(adjacency)[1])


def test_a_long_chain_becomes_one_group():
    index = np.random.default_rng(0).permutation(100_000)
    assert not merge_groups(index // 2, (index + 1) // 2).any()


@settings(derandomize=True, deadline=None)
@given(n_groups=st.integers(7, 80), classes=st.integers(2, 4), n_folds=st.integers(2, 7), seed=st.integers(0, 99))
def test_folds_do_not_split_groups_and_ignore_row_order(n_groups, classes, n_folds, seed):
    rng = np.random.default_rng(seed)
    groups = np.repeat(np.arange(n_groups), rng.integers(1, 6, size=n_groups))
    labels, order = rng.permutation(len(groups)) % classes, rng.permutation(len(groups))
    folds = assign_group_folds(labels, groups, n_folds, seed)
    assert set(folds) == set(range(n_folds))
    assert len(set(zip(groups, folds, strict=True))) == n_groups
    assert np.array_equal(assign_group_folds(labels[order], groups[order], n_folds, seed), folds[order])


def test_single_rows_are_stratified_to_within_one():
    labels = np.repeat([0, 1, 2], [100_003, 52, 11])
    folds = assign_group_folds(labels, None)
    assert all(np.ptp(np.bincount(folds[labels == code], minlength=5)) <= 1 for code in range(3))


@pytest.mark.parametrize("pure", [True, False])
def test_uneven_groups_are_stratified_as_well_as_by_scikit_learn(pure):
    actual, expected = [], []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        groups = np.repeat(np.arange(60), rng.geometric(0.1, size=60))
        shares = rng.random(60) < 0.35 if pure else rng.beta(1, 2, size=60)
        labels = rng.random(len(groups)) < shares[groups]
        folds = assign_group_folds(labels, groups)
        actual.append(np.std([labels[folds == fold].mean() for fold in range(5)]))
        expected.append(
            np.std([labels[test].mean() for _, test in StratifiedGroupKFold().split(labels, labels, groups)])
        )
    assert np.mean(actual) <= 1.1 * np.mean(expected)


def test_folds_are_determined_by_the_seed():
    labels = np.arange(12) % 2
    assert assign_group_folds(labels, None, 3).tolist() == [1, 2, 0, 2, 1, 1, 2, 1, 2, 0, 0, 0]
    assert assign_group_folds(labels, None, 3, seed=1).tolist() != assign_group_folds(labels, None, 3).tolist()


def test_too_few_groups_raise():
    with pytest.raises(InsufficientDataError, match="5 folds need as many groups, but there are 4"):
        assign_group_folds([0, 1] * 4, np.arange(8) // 2)
    with pytest.raises(InsufficientDataError, match=r"^not enough data.*class 'no' has 9, class 'yes' has 9"):
        require_groups(["no", "yes"] * 90, np.arange(180) // 20)


def test_holdout_split_matches_scikit_learn():
    labels = np.random.default_rng(0).random(600) < 0.4
    expected = train_test_split(np.arange(600), test_size=0.2, random_state=42, stratify=labels)
    assert all(map(np.array_equal, split_holdout(labels, 42), expected, strict=True))
