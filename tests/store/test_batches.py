"""Sequential and shuffled batches, and their partition among loader workers and ranks."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from layertap import pipelines
from layertap.store import StoreError
from layertap.store.batch_order import Partition, plan_buffers


@pytest.fixture(scope="module")
def synthetic(create_synthetic, tmp_path_factory):
    """Two units, of 301 tokens in all."""
    synthetic = create_synthetic(tmp_path_factory.mktemp("store"), "bfloat16")
    synthetic.add_dataset("a", ["abcdefghij" * 10, "k" * 99], sites=["residual", "mlp_output"])
    synthetic.add_dataset("b", ["lmn" * 34], sites=["residual", "mlp_output"])
    return synthetic


def list_batches(row_count, batch_size, shuffle=True, seed=0, partition=None, buffer_rows=2**12):
    buffers = plan_buffers(row_count, 1, batch_size, shuffle, seed, partition or Partition(), 8 * buffer_rows)
    return [buffer.rows[batch] for buffer in buffers for batch in buffer.batches]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.integers(0, 20_000), st.integers(2, 5000), st.booleans(), st.integers(1, 4), st.integers(1, 3))
def test_an_epoch_has_each_row_once_and_as_many_batches_on_every_rank(row_count, size, shuffle, world_size, workers):
    batches_by_rank = [
        [
            batch
            for worker in range(workers)
            for batch in list_batches(row_count, size, shuffle, 0, Partition(rank, world_size, worker, workers))
        ]
        for rank in range(world_size)
    ]
    rows = [row for batches in batches_by_rank for batch in batches for row in batch.tolist()]
    assert (sorted(rows) if shuffle else rows) == list(range(row_count))
    assert row_count < world_size or len(set(map(len, batches_by_rank))) == 1
    for batches in batches_by_rank:
        assert all(len(batch) == size for batch in batches[:-2]) and all(0 < len(batch) <= size for batch in batches)


def test_shuffled_batches_are_well_mixed_when_the_buffer_contains_a_small_part_of_the_rows():
    """The rows are sorted by class, and each 100 are one sequence."""
    batches = np.array(list_batches(2**20, 256, buffer_rows=2**15))
    class_shares = (batches < 2**19).mean(axis=1)
    assert class_shares.std() < 1.25 * np.sqrt(0.25 / 256)
    assert np.mean([len(set(batch // 100)) for batch in batches]) > 0.85 * 256


def test_shuffled_batches_contain_the_rows_of_their_indices_in_an_order_set_by_the_seed(synthetic):
    store, rows = synthetic.store, synthetic.store.tokens().collect().reverse()
    expected = synthetic.compute_activations(rows["token_id"], rows["position"], 1, "mlp_output")
    orders = []
    for seed in (0, 0, 1):
        options = {"shuffle": True, "seed": seed, "site": "mlp_output", "return_indices": True}
        indices, batches = zip(*store.residual_batches(rows, 1, 64, **options), strict=True)
        assert list(map(len, batches)) == [64, 64, 64, 64, 45]
        np.testing.assert_array_equal(np.concatenate(batches), expected[np.concatenate(indices)])
        orders.append(np.concatenate(indices).tolist())
    assert orders[0] == orders[1] != orders[2] and sorted(orders[2]) == list(range(301))
    small_buffers = list(store.select_rows(rows).iterate_batches(1, 7, "mlp_output", shuffle=True, buffer_bytes=1024))
    indices, batches = map(np.concatenate, zip(*small_buffers, strict=True))
    np.testing.assert_array_equal(batches[np.argsort(indices)], expected)
    with pytest.raises(StoreError, match="at least 1, not 0"):
        next(store.residual_batches(rows, 1, 0))


def test_the_torch_dataset_yields_each_row_once_across_workers_and_ranks(synthetic):
    rows = synthetic.store.tokens().collect()
    datasets = [
        pipelines.ActivationDataset(synthetic.store, rows, 1, 50, rank=rank, world_size=2, return_indices=True)
        for rank in range(2)
    ]
    loaders = [DataLoader(datasets[0], None, num_workers=2, persistent_workers=True), DataLoader(datasets[1], None)]
    orders = []
    for epoch in range(2):
        for dataset in datasets:
            dataset.set_epoch(epoch)
        batches_by_rank = [list(loader) for loader in loaders]
        assert list(map(len, batches_by_rank)) == list(map(len, loaders)) == [4, 4]
        indices, values = map(np.concatenate, zip(*batches_by_rank[0], *batches_by_rank[1], strict=True))
        assert sorted(indices) == list(range(301))
        np.testing.assert_array_equal(values, synthetic.store.residuals(rows, 1)[indices])
        orders.append(indices.tolist())
    assert orders[0] != orders[1]


def test_ranks_whose_rows_are_in_different_orders_yield_each_row_once(synthetic):
    rows, tokens = synthetic.store.tokens().collect(), []
    for rank, rank_rows in enumerate([rows, rows.reverse(), rows.sample(fraction=1, shuffle=True, seed=0)]):
        options = {"rank": rank, "world_size": 3, "return_indices": True}
        for indices, batch in pipelines.ActivationDataset(synthetic.store, rank_rows, 1, 50, **options):
            batch_rows = rank_rows[indices.numpy()]
            expected = synthetic.compute_activations(batch_rows["token_id"], batch_rows["position"], 1)
            np.testing.assert_array_equal(batch, expected)
            tokens += batch_rows.select("sequence_id", "position").rows()
    assert sorted(tokens) == sorted(rows.select("sequence_id", "position").rows())
