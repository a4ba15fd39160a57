"""An export contains the selected rows unchanged, and no data from other rows."""

import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from safetensors.numpy import load_file

from layertap import pipelines
from layertap.pipelines.datasets.text_hashes import hash_text
from layertap.store import SITES, ExternalCompletions, Steering, Store, commits
from layertap.store.views import SPAN_RANGES, select_draws

TEXTS = [f"{'secret' if i % 3 else 'public'} {i}" for i in range(40)]
FIXTURE = Path(__file__).parent / "formats" / "1-annotated-repaired"


@pytest.fixture
def store(synthetic, small_parts):
    synthetic.add_dataset("a", TEXTS, columns={"label": np.arange(40) % 3}, layers=[0, 1, 2], sites=SITES)
    synthetic.add_dataset("b", TEXTS[:2], columns={"label": ["x", "y"]}, layers=[1, 2])
    return synthetic.store


def read_cells(path):
    """Return every string in the tables under `path`, and its log."""
    frames = [pl.read_parquet(file).select(pl.col(pl.String)) for file in path.rglob("*.parquet")]
    return {cell for frame in frames for row in frame.rows() for cell in row}, "".join(
        file.read_text() for file in path.rglob("*.json")
    )


def test_an_exported_store_has_only_the_chosen_rows_layers_and_sites(store, synthetic, tmp_path):
    options = {"dataset": "a", "layers": "0,2", "sites": "residual,mlp_output", "where": "label = 0"}
    table = pipelines.export(store, tmp_path / "export", **options)
    expected = store.tokens(dataset="a", with_sequence_columns=True).filter(label=0).collect()
    expected_logits, excluded = store.top_logits(expected), store.sequences().filter(label="1").collect()
    shutil.rmtree(store.path)

    exported = Store.open(tmp_path / "export")
    assert table.rows() == [("synthetic", "a", 14, len(expected))]
    assert_frame_equal(exported.tokens(with_sequence_columns=True).collect(), expected)
    for layer, site in ((0, "residual"), (2, "residual"), (2, "mlp_output")):
        synthetic.assert_activations(exported, expected, layer, site)
    np.testing.assert_array_equal(exported.top_logits(expected), expected_logits)
    assert {unit.site_layers for unit in exported.select_rows(expected).units} == {(0, 2, ("mlp_output", 2))}
    assert pipelines.verify(exported) == []
    assert pipelines.status(exported).select("lacking", "store_unused_bytes").row(0) == (0, 0)
    cells, log = read_cells(exported.path)
    assert "public 0" in cells and not any("secret" in cell for cell in cells)
    assert not any(key in log or key in cells for key in excluded["tokens_key"])


def test_a_condition_on_tokens_exports_only_those_tokens_and_shared_sequences_once(store, synthetic, tmp_path):
    table = pipelines.export(store, tmp_path / "export", layers=1, sites="residual", where="is_last OR position = 2")
    exported = Store.open(tmp_path / "export")
    rows = exported.tokens().collect()
    assert_frame_equal(rows, store.tokens().filter(pl.col("is_last") | (pl.col("position") == 2)).collect())
    synthetic.assert_activations(exported, rows)
    assert table["tokens"].to_list() == [80, 4] and len(exported.get_activation_index("synthetic").spans) == 80
    assert pipelines.status(exported).select("positions", "lacking").rows() == [("selected", 0)] * 2


@pytest.mark.parametrize(
    ("positions", "where", "exported_positions"),
    [("span:entity", "NOT is_special", "span:entity"), ("all", "position = index", "selected")],
)
def test_equal_texts_keep_their_different_tokens(synthetic, tmp_path, positions, where, exported_positions):
    ranges = pl.Series([[{"first": 0, "stop": 2}], [{"first": 1, "stop": 4}]], dtype=SPAN_RANGES)
    synthetic.add_dataset("a", ["abcd"] * 2, columns={"index": [0, 3], "span_ranges": ranges}, positions=positions)
    expected = synthetic.store.tokens(with_sequence_columns=True).filter(pl.sql_expr(where)).drop("span_ranges")
    pipelines.export(synthetic.store, tmp_path / "first", where=where)
    pipelines.export(tmp_path / "first", tmp_path / "second", where="index >= 0")
    for exported in map(Store.open, (tmp_path / "first", tmp_path / "second")):
        rows = exported.tokens(with_sequence_columns=True).drop("span_ranges").collect()
        assert_frame_equal(rows, expected.collect())
        synthetic.assert_activations(exported, rows)
        assert pipelines.status(exported).select("positions", "gaps").row(0) == (exported_positions, None)


@pytest.mark.parametrize(
    "where", ["captured AND (dataset = 'copy' OR label = 'correct')", "is_last OR dataset = 'copy'"]
)
def test_datasets_that_share_draws_keep_only_their_matching_samples_and_lack_none(tmp_path, where):
    store = Store.open(shutil.copytree(FIXTURE, tmp_path / "store"))
    [dataset] = store.list_datasets(dataset="prompts")
    copy = replace(dataset, name="copy", capture=replace(dataset.capture, samples="all"))
    commits.add_dataset(store, copy, store.read_inputs(dataset))
    pipelines.export(store, tmp_path / "first", dataset=["prompts", "copy"], where=where)
    pipelines.export(tmp_path / "first", tmp_path / "second", where="sample >= 0")
    columns = ["dataset", "sequence_id", "position", "token_id", "label"]
    tokens = store.tokens(with_sequence_columns=True).filter(pl.col("dataset").is_in(["prompts", "copy"]))
    expected = tokens.filter(pl.sql_expr(where)).select(columns).collect()
    for exported in map(Store.open, (tmp_path / "first", tmp_path / "second")):
        assert_frame_equal(exported.tokens(with_sequence_columns=True).select(columns).collect(), expected)
        assert exported.samples().collect()["sequence_id"].equals(expected["sequence_id"].unique(maintain_order=True))
        assert pipelines.status(exported).select("prompts_unfinished", "lacking").rows() == [(0, 0)] * 2
        np.testing.assert_array_equal(exported.residuals(expected, 1), store.residuals(expected, 1))


def test_external_completions_are_filtered_by_sample(tmp_path):
    store = Store.open(shutil.copytree(FIXTURE, tmp_path / "store"))
    [dataset] = store.list_datasets(dataset="prompts")
    rows = select_draws(dataset.sampling, store.read_inputs(dataset), store.read_draws(store.get_model(dataset.model)))
    commits.add_dataset(store, replace(dataset, name="external", sampling=ExternalCompletions({})), rows)
    pipelines.export(store, tmp_path / "export", dataset="external", where="is_last")
    exported, expected = Store.open(tmp_path / "export"), store.tokens(dataset="external").filter("is_last").collect()
    assert_frame_equal(exported.tokens().collect(), expected)
    assert exported.count_inputs(exported.list_datasets()[0]) == len(expected) < len(rows)


def test_the_directories_of_data_files_and_labelers_are_omitted(tmp_path):
    store = Store.open(shutil.copytree(FIXTURE, tmp_path / "store"))
    [dataset] = store.list_datasets(dataset="prompts")
    labels, source = store.get_labels(dataset), replace(dataset.source, file="/home/private/prompts.csv")
    commits.add_dataset(store, replace(dataset, source=source), store.read_inputs(dataset))
    commits.add_labels(store, dataset, labels.table, labels.labeler | {"function": "/home/private/a.py:label"}, None)
    pipelines.export(store, tmp_path / "export", dataset="prompts")
    _, log = read_cells(tmp_path / "export")
    assert "private" not in log and '"prompts.csv"' in log and '"a.py:label"' in log


def test_a_layer_of_an_earlier_capture_can_be_exported(synthetic, tmp_path):
    for layer in (1, 2):
        synthetic.add_dataset("a", TEXTS, layers=[layer])
    pipelines.export(synthetic.store, tmp_path / "export", layers=1)
    synthetic.assert_activations(Store.open(tmp_path / "export"), synthetic.store.tokens().collect(), 1)


def test_safetensors_rows_are_those_of_the_table(store, synthetic, tmp_path):
    options = {"layers": [1, 2], "sites": "residual", "where": "text LIKE 'public%'", "format": "safetensors"}
    table = pipelines.export(store, tmp_path / "export", **options)
    tokens, tensors = (
        pl.read_parquet(tmp_path / "export/tokens.parquet"),
        load_file(tmp_path / "export/activations.safetensors"),
    )
    assert table["sequences"].to_list() == [14, 1] and table["tokens"].sum() == len(tokens)
    assert tokens["label"].unique().sort().to_list() == ["0", "x"] and sorted(tensors) == ["residual.1", "residual.2"]
    for layer in (1, 2):
        expected = synthetic.compute_activations(tokens["token_id"], tokens["position"], layer)
        np.testing.assert_array_equal(tensors[f"residual.{layer}"], expected)


def test_samples_keep_their_labels_pairs_and_annotation(tmp_path):
    store = Store.open(FIXTURE)
    pipelines.export(store, tmp_path / "all")
    exported = Store.open(tmp_path / "all")
    assert_frame_equal(exported.sequences().collect(), store.sequences().collect())
    assert_frame_equal(exported.tokens().collect(), rows := store.tokens().collect())
    np.testing.assert_array_equal(exported.residuals(rows, [0, 1, 2]), store.residuals(rows, [0, 1, 2]))
    assert exported.results().collect().is_empty()

    samples = store.samples(dataset="sum").collect()
    is_kept = (pl.col("prompt") == samples["prompt"][0]) & (pl.col("sample") < 5)
    pipelines.export(store, tmp_path / "some", dataset="sum", where=f"prompt = '{samples['prompt'][0]}' AND sample < 5")
    columns = ["sequence_id", "text", "token_ids", "label"]
    assert_frame_equal(
        Store.open(tmp_path / "some").samples().select(columns).collect(), samples.filter(is_kept)[columns]
    )
    cells, log = read_cells(tmp_path / "some")
    assert not cells & {
        *samples.filter(~is_kept)["sequence_id"],
        *(id[11:] for id in samples.filter(~is_kept)["sequence_id"]),
    }
    assert samples["prompt"][-1] not in cells and "domains" not in log


def test_a_steering_direction_is_stored_once_and_exported_without_the_hashes_of_other_texts(synthetic, tmp_path):
    store, vector = synthetic.store, np.array([0.1, 2, -3, 4], np.float32)
    key = commits.add_direction(store, vector, ["x"])
    assert commits.add_direction(store, vector, []) == key != commits.add_direction(store, -vector, [])
    assert len(store.log.records("direction")) == 2
    commits.add_direction(store, vector, [hash_text("abc"), "x"])
    assert store.read_direction(key)[1] == ["x", hash_text("abc")]
    steering = Steering(key, 1, 4.0, "all", "sweep", False, "raw")
    synthetic.add_dataset("a", ["abc"], columns={"prompt": ["abc"]}, steering=steering)
    assert pipelines.repair(store).is_empty()
    pipelines.export(store, tmp_path / "export")
    exported = Store.open(tmp_path / "export")
    stored_vector, training_hashes = exported.read_direction(key)
    np.testing.assert_array_equal(stored_vector, vector)
    assert training_hashes == [hash_text("abc")] and exported.list_datasets()[0].steering == steering


def test_invalid_arguments_are_named_and_nothing_is_written(store, tmp_path):
    for options, message in (
        ({"layers": 3}, r"layers=\[3\] were not captured for dataset 'a'"),
        ({"layers": "all"}, r"layers=\[3\] were not captured for dataset 'a'"),
        ({"layers": "x"}, "layers: 'x'"),
        ({"sites": "mlp"}, r"sites=\['mlp'\]"),
        ({"dataset": "a", "layers": 0, "sites": "mlp_output"}, "do not exist at layer 0"),
        ({"dataset": "c"}, "dataset='c'"),
        ({"where": "unknown = 1"}, "'unknown'"),
        ({"where": "label > 1"}, "cannot be applied to dataset 'b'"),
        ({"where": "position = 99"}, "no row meets"),
        ({"format": "npz"}, "format='npz'"),
        ({"format": "safetensors"}, "different layers or sites"),
    ):
        with pytest.raises(pipelines.InputError, match=message):
            pipelines.export(store, tmp_path / "export", **options)
        assert not (tmp_path / "export").exists()
    with pytest.raises(pipelines.InputError, match="not an empty directory"):
        pipelines.export(store, store.path)


def test_the_documented_examples_run(add_planted_dataset, run_cli, tmp_path, monkeypatch, capsys):
    residuals = np.random.default_rng(0).standard_normal((13, 40, 8), np.float32)
    add_planted_dataset(tmp_path / "runs" / "cities", "cities", {"text": TEXTS, "label": np.arange(40) % 2}, residuals)
    monkeypatch.chdir(tmp_path)
    manual = (Path(__file__).parents[2] / "docs" / "storage.md").read_text()
    python_example, export_commands, *_ = re.findall(r"```\w+\n(.*?)```", manual, re.S)
    exec(python_example, {})
    assert capsys.readouterr().out.count("40, 8") == 3
    assert [run_cli(*shlex.split(line)[1:]).code for line in export_commands.splitlines()] == [0, 0]
    subset = Store.open("subset")
    np.testing.assert_array_equal(subset.residuals(subset.tokens(), 12), residuals[12, 1::2])
    np.testing.assert_array_equal(load_file("arrays/activations.safetensors")["residual.12"], residuals[12])
