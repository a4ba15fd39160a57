"""The specification matches what is written, and stores of each released format stay readable."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import zarr

from layertap import pipelines
from layertap.store import SITES, Steering, Store, commits
from layertap.store.format_version import FORMAT_VERSION
from layertap.store.units import read_spans

SPEC = (Path(__file__).parents[2] / "docs" / "store-format.md").read_text()
FIXTURES = Path(__file__).parent / "formats"
PROBLEM = {
    "domains": {"a": "{v} = {n} + 1?", "b": "{v} = 1 + {n}?"},
    "names": [{"v": "v"}],
    "values": [{"n": 2}],
    "gold": "n + 1",
    "tolerance": 0,
}


def parse_spec_table(section, with_optional=False):
    """Parse a table of the specification: each row's first cell, with the quoted names in its second."""
    text = SPEC.partition(f"## {section}\n")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \|([^|]*)\|", text if with_optional else re.sub(r"\(`.*?`\)", "", text), re.M)
    return {name: set(re.findall(r"`(\w+)`", cell)) for name, cell in rows}


def add_steered_dataset(store):
    """Add prompts with a steering record and no samples."""
    [dataset] = store.list_datasets(dataset="prompts")
    key = commits.add_direction(store, np.arange(32), ["hash"])
    steered = replace(dataset, name="steered", steering=Steering(key, 1, 4.0, "all", "sweep", False, "raw"))
    commits.add_dataset(store, steered, store.read_inputs(dataset).with_columns(pl.col("draw_key").str.reverse()))


def write_every_kind(path, model, directory):
    """This also generates the fixtures."""
    (texts := directory / "texts.csv").write_text("text,label\n" + "".join(f"t{i},{i % 2}\n" for i in range(20)))
    (dropped_texts := directory / "gone.csv").write_text("text\ndropped\n")
    (prompts := directory / "prompts.csv").write_text("prompt,gold_text\nA?,3\nB?,3\n")
    options = {"model": model, "store": path, "top_k": 3, "dtype": "bfloat16"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("layertap.store.spool.PART_TOKENS", 30)
        pipelines.capture([texts, dropped_texts], text="text", positions="last:2", sites=SITES, **options)
    (problem := directory / "sum.yaml").write_text(json.dumps(PROBLEM))
    datasets = [{"file": str(prompts), "prompt": "prompt", "gold": "gold_text"}, {"problem": str(problem)}]
    (study := directory / "study.yaml").write_text(json.dumps({"datasets": datasets, "models": [model]}))
    with pytest.warns(UserWarning):
        pipelines.run(study, k=8, max_new_tokens=6, positions="assistant", **options)
        pipelines.relabel(path, tolerance=0.01, dataset="prompts")
    pipelines.probe(path, train="texts", layers=2, resamples=100)
    pipelines.drop(path, dataset="gone")
    add_steered_dataset(store := Store.open(path))
    (path / store.list_label_versions()[0].table["path"]).unlink()
    pipelines.repair(path)
    return store


def read_everything(store):
    """Return all tables and arrays of `store` as built-in types."""
    rows = store.tokens().collect()
    frames = [
        store.sequences().collect(),
        rows,
        store.results().collect(),
        store.details(store.list_latest_results()[0]["number"]),
    ]
    arrays = [store.residuals(rows, layer) for layer in range(3)] + list(store.top_logits(rows)[:2])
    for site in SITES[1:] if store.format_version > 1 else ():
        arrays.append(store.read_activations(rows.filter(dataset="texts"), [1, 2], site))
    return [frame.to_dict(as_series=False) for frame in frames], [array.tolist() for array in arrays]


def test_the_specification_matches_the_written_store(tiny_model, tmp_path, begin_unit):
    root = (store := write_every_kind(tmp_path / "store", tiny_model, tmp_path)).path
    assert f"# The store format, version {FORMAT_VERSION}\n" in SPEC
    assert json.loads((root / "layertap.json").read_text()) == {"format": FORMAT_VERSION}
    records = [json.loads(path.read_text())["record"] for path in sorted(root.glob("log/*.json"))]
    for with_optional, combine in ((False, set.intersection), (True, set.union)):
        fields = {r["kind"]: combine(*(set(s) - {"kind"} for s in records if s["kind"] == r["kind"])) for r in records}
        assert fields == parse_spec_table("The log", with_optional)

    def get_columns(field, **fields):
        record = next(r for r in reversed(records) if fields.items() <= r.items())
        return {name for name in pl.read_parquet_schema(root / record[field]["path"]) if not name.startswith("input_")}

    assert parse_spec_table("Tables") == {
        "vocabulary": get_columns("vocabulary", kind="model"),
        "texts": get_columns("table", name="gone"),
        "prompts": get_columns("table", name="prompts"),
        "index": get_columns("table", name="texts"),
        "direction": get_columns("table", kind="direction"),
        "draws": get_columns("table", kind="samples"),
        "verdicts": get_columns("table", kind="labels"),
        "annotation": get_columns("table", kind="annotation"),
    }
    unit = next(r for r in records if r["kind"] == "activations")
    group, rows = zarr.open_group(root / unit["path"], mode="r"), sum(end - first for _, first, end in unit["spans"])
    assert set(group.array_keys()) == set(parse_spec_table("Activations"))
    assert [group[name].shape for name in parse_spec_table("Activations")] == [
        (3, rows, 32),
        *[(2, rows, 32)] * 2,
        *[(1, rows, 3)] * 2,
        *[(1, rows, 1)] * 2,
    ]
    dtypes = [group[name].dtype for name in parse_spec_table("Activations")]
    assert dtypes == [*[np.uint16] * 3, np.int32, *[np.float32] * 3]

    with store.create_visibility_check():
        writer = begin_unit(store, "uncommitted", np.ones((1, 1), np.float32))
        store.write_derived_file("report/a.csv", b"")
        names = {str(path.relative_to(root)) for pattern in ("*", "*/*") for path in root.glob(pattern)}
    writer.commit()
    written = {re.sub(r"\d{8}", "NUMBER", re.sub("[0-9a-f]{32}", "ATTEMPT", name)) for name in names}
    derived = {"report.html", "report", *(name for name in written if name.startswith("report/"))}
    specified = {line.split()[0].rstrip("/") for line in SPEC.split("```")[1].strip().splitlines()}
    assert written - derived - {"log", "tables", "units"} == specified - {"report.html", "report", "autoencoders"}
    assert "report" in specified


@pytest.mark.parametrize("version", [*map(str, range(1, FORMAT_VERSION + 1)), "1-annotated-repaired"])
def test_a_store_of_each_released_format_is_fully_readable(version):
    store = Store.open(FIXTURES / version)
    frames, arrays = json.loads((FIXTURES / f"{version}.json").read_text())
    read_frames, read_arrays = read_everything(store)
    assert read_arrays == arrays
    if version == "2":
        del frames[2]["stale"]  # It changes with the version of the linear probe.
    else:
        frames[2]["stale"] = [True] * len(frames[2]["stale"])  # These results have version 1 of the linear probe.
    for read, frame in zip(read_frames, frames, strict=True):
        assert {name: read[name] for name in frame} == frame
    assert pipelines.verify(store) == []
    missing_counts = pipelines.status(store).select("dataset", "lacking").rows()
    added_datasets = {"1": [], "1-annotated-repaired": ["sum"], "2": ["sum", "steered"]}[version]
    assert missing_counts == [("texts", 0), ("gone", 1), ("prompts", 0), *((name, 0) for name in added_datasets)]


def test_a_filtered_export_of_format_2_is_fully_readable():
    """The fixture is `export(FIXTURES / "2", ..., dataset=["texts", "prompts"], where="is_last")`."""
    store, source = Store.open(FIXTURES / "2-exported"), Store.open(FIXTURES / "2")
    rows = source.tokens().filter("is_last", pl.col("dataset").is_in(["texts", "prompts"])).collect()
    assert (tokens := store.tokens().collect()).equals(rows[tokens.columns])
    np.testing.assert_array_equal(store.residuals(rows, [0, 1, 2]), source.residuals(rows, [0, 1, 2]))
    assert pipelines.verify(store) == [] and pipelines.status(store)["gaps"].to_list() == [None, None]


@pytest.mark.parametrize(
    ("settings", "text_count", "expected_version"),
    [({}, 1, 1), ({}, 30, 2), ({"sites": SITES}, 1, 2), ({"positions": "assistant"}, 1, 2)],
)
def test_format_1_is_upgraded_only_by_what_older_releases_would_misread(
    settings, text_count, expected_version, create_synthetic, small_parts, tmp_path
):
    path = shutil.copytree(FIXTURES / "1", tmp_path / "store")
    synthetic, [old_model] = create_synthetic(path), Store.open(FIXTURES / "1").list_models()
    expected = synthetic.store.residuals(old_rows := synthetic.store.tokens(old_model.name).collect(), 1)
    texts = [f"text {i}" for i in range(text_count)]
    synthetic.add_dataset("new", texts, positions="last")
    synthetic.add_dataset("new", texts, **settings)
    store = Store.open(path)
    assert json.loads((path / "layertap.json").read_text()) == {"format": expected_version}
    if expected_version == 1:
        assert read_spans(store.list_units()[-2:]).select("first", "stop").rows() == [(5, 6), (0, 6)]
    synthetic.assert_activations(store, store.tokens("synthetic").collect())
    np.testing.assert_array_equal(store.residuals(old_rows, 1), expected)
