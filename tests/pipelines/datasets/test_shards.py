"""A directory or glob of shards gives the same dataset as one file with all rows."""

import gzip
import json

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from layertap.pipelines import InputError, Progress
from layertap.pipelines.api.study_files import load_study
from layertap.pipelines.config.study import StudyConfig
from layertap.pipelines.datasets.rows import read_rows

# The first shards alone would give `code` the type Int64 and `label` the values of a boolean.
ROWS = pl.DataFrame(
    {"text": [f"t{i}" for i in range(12)], "code": [*map(str, range(11)), "007"], "label": ["no"] * 6 + ["odd"] * 6}
)


def write_file(path, frame):
    path.parent.mkdir(parents=True, exist_ok=True)
    getattr(frame, f"write_{path.suffix[1:].replace('jsonl', 'ndjson')}")(path)
    return path


def read_dataset(path):
    study = StudyConfig(models=["m"], datasets=[{"file": path, "text": "text"}])
    return read_rows(study.datasets[0], study, Progress())


def read_shards(directory, extension, *shards):
    for index, shard in enumerate(shards):
        write_file(directory / f"{index}.{extension}", pl.DataFrame(shard))
    return read_dataset(directory).frame


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("extension", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize(("pattern", "name"), [("", "corpus"), ("*", "corpus"), ("**/train-*", "train")])
def test_shards_in_natural_order_equal_one_file(tmp_path, extension, pattern, name):
    directory = tmp_path / "[data]" / "corpus"
    for index in range(13):  # The last has no rows.
        write_file(directory / f"train-{index}.{extension}", ROWS[index : index + 1, :: 1 if index % 3 == 0 else -1])
    for ignored in (
        "_SUCCESS",
        f".train-0.{extension}.crc",
        f"_temporary/train-0.{extension}",
        f"train-99.{extension}",
    ):
        (directory / ignored).parent.mkdir(exist_ok=True)
        (directory / ignored).write_text("" if ignored.startswith("train") else "x")
    rows = read_dataset(directory / pattern)
    assert_frame_equal(rows.frame, read_dataset(write_file(tmp_path / f"all.{extension}", ROWS)).frame)
    assert rows.name == name
    assert rows.locations.format(10).startswith(f"{directory}/train-10.{extension}, ")


def test_a_study_file_has_a_glob_relative_to_its_directory(tmp_path):
    for index in (0, 1):
        (tmp_path / f"part{index}.jsonl.gz").write_bytes(gzip.compress(json.dumps({"text": str(index)}).encode()))
    (tmp_path / "study.yaml").write_text("models: m\ndatasets: [{file: 'part*.gz', text: text}]")
    study = load_study(tmp_path / "study.yaml", {})
    assert read_rows(study.datasets[0], study, Progress()).frame["text"].to_list() == ["0", "1"]


def test_an_added_shard_keeps_the_ids_of_stored_rows(prepare_store, tmp_path):
    write_file(tmp_path / "corpus" / "1.csv", ROWS[:6])
    old_ids = prepare_store(tmp_path / "corpus", text="text").sequences().collect()["sequence_id"]
    write_file(tmp_path / "corpus" / "0.csv", ROWS[6:])
    store = prepare_store(tmp_path / "corpus", text="text")
    assert store.sequences().collect()["sequence_id"][6:].equals(old_ids)
    assert [dataset.name for dataset in store.list_datasets()] == ["corpus"]


def test_json_shards_may_have_different_keys_and_types(tmp_path):
    frame = read_shards(tmp_path, "jsonl", {"text": "a", "x": 1}, {"text": "b", "x": "y", "z": 2})
    assert frame.rows() == [("a", "1", None), ("b", "y", 2)]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (pl.Series([1], dtype=pl.Int8), [2**40], [1, 2**40]),
        ([1], [0.5], [1.0, 0.5]),
        ([None], ["y"], [None, "y"]),
        ([{"a": 1}], [{"b": 2}], ['{"a": 1}', '{"b": 2}']),
    ],
)
def test_parquet_types_are_unified_without_loss(tmp_path, first, second, expected):
    frame = read_shards(tmp_path, "parquet", {"text": "a", "x": first}, {"text": "b", "x": second})
    assert frame["x"].to_list() == expected


@pytest.mark.parametrize(
    ("extension", "second", "message"),
    [
        ("csv", {"text": "b"}, r"only one of .*0\.csv and .*1\.csv has the column 'x'"),
        ("csv", {"body": "b", "x": 1}, r"1\.csv: no column 'text'"),
        ("jsonl", {"x": 1}, r"1\.jsonl, line 1: 'text' is empty"),
        ("parquet", {"text": "b", "x": "1"}, r"'x' is Int64 in .*0\.parquet but String in .*1\.parquet"),
        ("parquet", {"text": "b", "x": 0.5}, "'x' is Int64 in .* but Float64"),
    ],
)
def test_incompatible_shards_are_rejected(tmp_path, extension, second, message):
    with pytest.raises(InputError, match=message):
        read_shards(tmp_path, extension, {"text": "a", "x": 2**53 + 1}, second)


def test_files_that_are_not_shards_are_reported(tmp_path):
    with pytest.raises(InputError, match="has no file with one of the extensions"):
        read_dataset(tmp_path / "*.csv")
    write_file(tmp_path / "0.csv", ROWS)
    (tmp_path / "README.md").write_text("x")
    with pytest.warns(UserWarning, match="are skipped: 'README.md'"):
        read_dataset(tmp_path)
    (tmp_path / "0.csv.gz").write_bytes(gzip.compress((tmp_path / "0.csv").read_bytes()))
    with pytest.raises(InputError, match=r"has both 0\.csv and 0\.csv\.gz"):
        read_dataset(tmp_path)
    write_file(tmp_path / "1.jsonl", ROWS)
    with pytest.raises(InputError, match=r"different formats, 0\.csv and 1\.jsonl"):
        read_dataset(tmp_path)
    write_file(tmp_path / "test" / "0.csv", ROWS)
    with pytest.raises(InputError, match="contains the directory 'test'"):
        read_dataset(tmp_path)
