"""Sites and position ranges: what is requested, stored, listed and freed."""

import numpy as np
import polars as pl
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from layertap import pipelines
from layertap.pipelines.analyses.common.population import PopulationStream
from layertap.store import SITES, Store, StoreError
from layertap.store.views import SPAN_RANGES

CHATS = ["abcdefghij", "klmnop", "qrs"]
ROLES = ["uu-aauurra", "uuaau-", "uuu"]


def list_positions(store, dataset):
    tokens = store.tokens(dataset=dataset).collect()
    return tokens.group_by("sequence_id", maintain_order=True).agg("position")["position"].to_list()


def build_span_ranges(rows):
    return pl.Series([[{"first": first, "stop": stop} for first, stop in row] for row in rows], dtype=SPAN_RANGES)


@pytest.mark.parametrize(
    ("positions", "expected"),
    [
        ("last:4", [[6, 7, 8, 9], [2, 3, 4, 5], [0, 1, 2]]),
        ("assistant", [[3, 4, 7, 8, 9], [2, 3, 5], [2]]),
        ("completion", [[7, 8, 9], [5], [2]]),
        ("span:entity", [[0, 1, 2, 5], [1]]),
    ],
)
def test_only_the_requested_positions_are_stored_and_listed(synthetic, positions, expected):
    columns = {"span_ranges": build_span_ranges([[(5, 6), (0, 2), (1, 3)], [], [(1, 2)]])}
    dataset = synthetic.add_dataset("chats", CHATS, ROLES, columns, positions=positions)
    store, token_count = synthetic.store, sum(map(len, expected))
    assert list_positions(store, "chats") == expected
    assert store.list_units()[0]["arrays"]["residuals"]["rows"] == token_count
    assert pipelines.status(store).select("tokens", "lacking").row(0) == (token_count, 0)
    assert synthetic.capture(dataset) == 0
    synthetic.assert_activations(store, store.tokens().collect())


def test_a_full_capture_stores_only_missing_positions_and_leaves_a_ranged_dataset_unchanged(synthetic):
    store = synthetic.store
    synthetic.add_dataset("replies", CHATS, ROLES, positions="assistant")
    expected = list_positions(store, "replies")
    assert synthetic.capture(synthetic.register("full", synthetic.build_table("full", CHATS, ROLES))) == 19 - 9
    assert list_positions(store, "replies") == expected
    assert list_positions(store, "full") == [list(range(len(text))) for text in CHATS]
    synthetic.assert_activations(store, store.tokens(dataset="full").collect())
    assert pipelines.drop(store, unused=True).is_empty()


def test_a_suffix_dataset_omits_the_span_positions_of_equal_sequences(synthetic):
    store, columns = synthetic.store, {"span_ranges": build_span_ranges([[(0, 2)], [(1, 2)], [(0, 1)]])}
    synthetic.add_dataset("spans", CHATS, columns=columns, positions="span:entity")
    dataset = synthetic.add_dataset("ends", CHATS, positions="last:2")
    assert list_positions(store, "ends") == [[8, 9], [4, 5], [0, 1, 2]]
    assert pl.concat(PopulationStream(store, dataset, None, "mean", [], None))["position"].to_list() == [
        8, 9, 4, 5, 1, 2,
    ]  # fmt: skip


_RANGE = st.tuples(st.integers(0, 11), st.integers(1, 12)).filter(lambda bounds: bounds[0] < bounds[1])
_CAPTURE = st.tuples(st.lists(_RANGE, min_size=1, max_size=3), st.sets(st.integers(1, 3), min_size=1))


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.lists(_CAPTURE, min_size=2, max_size=4))
def test_overlapping_captures_agree_with_a_set_of_positions_and_layers(create_synthetic, tmp_path_factory, captures):
    synthetic, stored = create_synthetic(tmp_path_factory.mktemp("store")), set()
    for i, (ranges, layers) in enumerate(captures):
        table = synthetic.build_table(str(i), ["abcdefghijkl"], span_ranges=build_span_ranges([ranges]))
        dataset = synthetic.register(str(i), table, positions="span:entity", layers=sorted(layers))
        requested = {(position, layer) for bounds in ranges for position in range(*bounds) for layer in layers}
        assert synthetic.capture(dataset) == len({position for position, _ in requested - stored})
        stored |= requested
    pipelines.drop(synthetic.store, unused=True)
    for i, (ranges, layers) in enumerate(captures):
        rows = synthetic.store.tokens(dataset=str(i)).collect()
        assert rows["position"].to_list() == sorted({position for bounds in ranges for position in range(*bounds)})
        for layer in layers:
            synthetic.assert_activations(synthetic.store, rows.reverse(), layer)


def test_sites_are_added_incrementally_and_read_by_name(synthetic, run_cli):
    store, table = synthetic.store, synthetic.build_table("a", CHATS)
    synthetic.capture(synthetic.register("a", table, layers=[0, 2]))
    rows = store.tokens().collect()
    with pytest.raises(StoreError, match=r"site='mlp_output'.*--sites mlp_output"):
        store.read_activations(rows, 2, site="mlp_output")
    with pytest.raises(StoreError, match="site='mlp' is not one of"):
        store.read_activations(rows, 2, site="mlp")

    dataset = synthetic.register("a", table, layers=[0, 2], sites=SITES[::-1])
    assert store.list_datasets() == [dataset]
    assert pipelines.status(store).select("lacking", "sites").row(0) == (3, list(SITES))
    assert "mlp_output" in run_cli("status", store.path).out
    synthetic.capture(dataset)
    unit = store.list_units()[-1]
    assert (unit["layers"], unit["sites"]) == ([], {"attention_output": [2], "mlp_output": [2]})
    for site in SITES:
        synthetic.assert_activations(store, rows, 2, site)
    assert store.select_rows(rows).get_layers("mlp_output") == [2]
    np.testing.assert_array_equal(store.residuals(rows, [2, 0]), [store.residuals(rows, 2), store.residuals(rows, 0)])
    array = zarr.open_group(store.path / unit["path"], mode="r")["mlp_outputs"]
    assert array.shape == (1, 19, 4) and dict(array.attrs) == {"dtype": "bfloat16", "layers": [2]}


def test_drop_verify_and_repair_handle_sites_and_ranges(synthetic):
    store, settings = synthetic.store, {"positions": "assistant", "sites": SITES[1:], "layers": [1, 3]}
    synthetic.add_dataset("a", CHATS, ROLES, **settings)
    synthetic.add_dataset("b", CHATS[:2], ROLES[:2], **settings)
    rows = store.tokens(dataset="b").collect()
    expected_logits = store.top_logits(rows)
    assert pipelines.drop(store, dataset="a").select("sequences", "kept").row(0) == (1, 2)
    synthetic.assert_activations(store, rows, 3, "attention_output")
    synthetic.assert_activations(store, rows, 1, "mlp_output")
    np.testing.assert_array_equal(store.top_logits(rows), expected_logits)

    [unit] = store.list_units()
    assert unit["arrays"]["mlp_outputs"]["rows"] == len(rows) and pipelines.verify(store) == []
    (store.path / unit["path"] / "mlp_outputs/c.1.0.0").write_bytes(b"")
    assert pipelines.repair(store)["outcome"].to_list() == ["dropped", "cleared"]
    assert pipelines.status(Store.open(store.path))["lacking"].to_list() == [3, 2]
