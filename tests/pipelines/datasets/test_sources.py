"""JSON arrays, gzip, dotted names and Hugging Face datasets."""

import gzip
import json
import socket

import polars as pl
import pytest

from layertap.pipelines import InputError
from layertap.pipelines.datasets import files
from layertap.pipelines.datasets.table import read_table


def test_a_json_array_has_a_row_for_each_object(prepare_store, tmp_path):
    store = prepare_store("json_array.json", prompt="question", gold="answer", completions="output")
    assert store.samples().select("text", "gold").collect().rows() == [("There are 18 eggs.", 18)]
    (path := tmp_path / "f.json").write_text('[{"text": "a"},\n\n{"text": ""  , "n": 1}]')
    with pytest.raises(InputError, match="row 2: 'text' is empty"):
        read_table(path, "text")


@pytest.mark.parametrize(
    ("name", "content"), [("f.csv.gz", "t\nHi\n"), ("f.jsonl.GZ", '{"t": "Hi"}'), ("f.json.gz", '{"t": "Hi"}\n')]
)
def test_gzip_is_decompressed(prepare_store, tmp_path, name, content):
    (tmp_path / name).write_bytes(gzip.compress(content.encode()))
    assert prepare_store(tmp_path / name, text="t").sequences().select("dataset", "text").collect().rows() == [
        ("f", "Hi")
    ]


def test_truncated_and_oversized_gzip_files_are_rejected(tmp_path, monkeypatch):
    content, path = gzip.compress(b"t\n" + b"x" * 1000), tmp_path / "f.csv.gz"
    path.write_bytes(content[:-10])
    with pytest.raises(InputError, match="cannot decompress"):
        read_table(path, "t")
    path.write_bytes(content)
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 500)
    with pytest.raises(InputError, match="over the limit"):
        read_table(path, "t")


@pytest.mark.parametrize("extension", ["jsonl", "parquet"])
def test_dotted_names_select_nested_fields(prepare_store, tmp_path, extension):
    rows = pl.DataFrame([{"doc": {"q": "Q", "gold": 1e-7, "topic": 3}, "outputs": [{"text": "007"}], "doc.q": "Exact"}])
    path = tmp_path / f"f.{extension}"
    (rows.write_ndjson if extension == "jsonl" else rows.write_parquet)(path)
    store = prepare_store(path, prompt="doc.q", gold="doc.gold", completions="outputs.0.text", group="doc.topic")
    assert store.samples().select("prompt", "gold_text", "text", "doc.topic").collect().rows() == [
        ("Exact", "0.0000001", "007", 3)
    ]
    with pytest.raises(InputError, match=r"no row has the field 'answer' of 'doc.answer'; use one of 'q', 'gold'"):
        read_table(path, "doc.answer")


def test_a_hugging_face_dataset_is_read_by_split_without_a_connection(
    prepare_store, decode_rows, tmp_path, monkeypatch
):
    attempts = []

    def reject_lookup(host, *_, **__):
        attempts.append(host)
        raise OSError("no connections in this test")

    monkeypatch.setattr(socket, "getaddrinfo", reject_lookup)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (directory := tmp_path / "chats").mkdir()
    for split in ("train", "test"):
        conversations = [[{"role": "user", "content": f"{split} {i}"}] for i in range(3)]
        conversations[1].append({"role": "assistant", "content": "A", "weight": 1})
        (directory / f"{split}.jsonl").write_text("\n".join(json.dumps({"m": m, "label": 1}) for m in conversations))
    store = prepare_store(directory, text="m", split="test[:2]")
    assert decode_rows(store, "user") == ["test 0", "test 1"]
    assert store.list_datasets()[0].name == "chats-test-2"
    with pytest.raises(InputError, match=r"cannot load split='dev'.*train"):
        prepare_store(directory, text="m", split="dev")
    assert not attempts
