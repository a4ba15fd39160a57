"""Column names, gold answers, conversations and labels of a dataset's rows."""

import json

import polars as pl
import pytest

from layertap.pipelines import InputError, Progress
from layertap.pipelines.config.study import StudyConfig
from layertap.pipelines.datasets.rows import read_rows

GREETING = [{"role": "user", "content": "Hi"}]


def write_and_read(path, rows, settings=None, **columns):
    if path.suffix == ".csv":
        path.write_bytes(rows.encode())
    elif path.suffix == ".parquet":
        pl.DataFrame(rows).write_parquet(path)
    else:
        path.write_text("\n".join(map(json.dumps, rows)))
    study = StudyConfig(models=["m"], datasets=[{"file": path, **columns}], **settings or {})
    return read_rows(study.datasets[0], study, Progress())


def test_columns_that_collide_keep_their_values_under_another_name(tmp_path):
    row = {"q": "Why?", "answer": "So. #### 1,200", "label": 1, "text": "t", "input_text": "i"}
    rows = write_and_read(tmp_path / "f.jsonl", [row], prompt="q", gold="answer", group="Text")
    assert rows.frame.row(0, named=True) == {
        **{"prompt": "Why?", "gold_text": "So. #### 1,200", "gold": 1200, "q": "Why?"},
        **{"input_answer": "So. #### 1,200", "input_label": 1, "input_input_text": "t", "input_text": "i"},
    }
    assert rows.group == "input_input_text"


@pytest.mark.parametrize("separator", [",", ";"])
def test_a_spreadsheet_export_gives_the_clean_rows(tmp_path, separator):
    lines = ["Größen||", "||", " Question |GOLD answer|", '"Łódź\r\n東京"|"1,200"|', "", "007|1/2|", "NA|-3.5|"]
    content = "\ufeff" + "\r\n".join(lines).replace("|", separator)
    rows = write_and_read(tmp_path / "f.csv", content, prompt="question", gold="gold_answer")
    assert rows.frame.select("prompt", "gold").rows() == [("Łódź\n東京", 1200), ("007", 0.5), ("NA", -3.5)]
    assert rows.locations.numbers.to_list() == [4, 7, 8]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a;7;x\nb;1.200;y", "thousands or have three decimals"),
        ("a;7;2,5\nb;1,200;3", "thousands or have three decimals"),
        ("a;7.5;0,125\nb;1.200;3", "thousands or have three decimals"),
        ("a;7;x\nb;1,5;y", "'1,5' cannot be read"),
    ],
)
def test_an_ambiguous_gold_number_is_rejected(tmp_path, body, message):
    with pytest.raises(InputError, match=f"f.csv, line 3: .*{message}"):
        write_and_read(tmp_path / "f.csv", f"q;g;other\n{body}\n", prompt="q", gold="g")


def test_a_gold_answer_in_brackets_may_be_negative_unless_all_are(tmp_path):
    with pytest.raises(InputError, match=r"f.csv, line 3: the gold answer '\(3\)' may be a negative"):
        write_and_read(tmp_path / "f.csv", "q,g\na,7\nb,(3)\n", prompt="q", gold="g")
    assert write_and_read(tmp_path / "f.csv", "q,g\na,(1)\nb,(3)\n", prompt="q", gold="g").frame["gold"].to_list() == [
        1,
        3,
    ]


def test_a_final_row_of_totals_gives_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="f.csv, line 4: 'Total' is read as data"):
        assert len(write_and_read(tmp_path / "f.csv", "q,g\na,7\nb,3\nTotal,10\n", prompt="q", gold="g").frame) == 3


def test_gold_answers_are_numbers_for_all_rows_or_for_none(tmp_path):
    rows = [{"q": "a", "g": "66"}, {"q": "b", "g": "Paris"}]
    with pytest.raises(InputError, match="line 2: the gold answer 'Paris'"):
        write_and_read(tmp_path / "f.jsonl", rows, {"answer_type": "number"}, prompt="q", gold="g")
    frame = write_and_read(tmp_path / "f.jsonl", rows, prompt="q", gold="g").frame
    assert frame.select("gold", "gold_text").rows() == [(None, "66"), (None, "Paris")]


@pytest.mark.parametrize("name", ["f.jsonl", "f.parquet"])
def test_conversations_are_read_from_json_and_parquet(tmp_path, name):
    rows = write_and_read(tmp_path / name, [{"chat": [{"content": "Hi", "role": "user", "name": "x"}]}], text="chat")
    assert rows.has_conversations
    assert rows.frame["text"].to_list() == [json.dumps(GREETING)]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("plain", "a list of messages"),
        ("[not json]", "a list of messages"),
        ([], "a list of messages"),
        (["Hi"], "a list of messages"),
        ([{"role": "narrator", "content": "Hi"}], "one of system, developer, user, assistant, tool"),
        ([*GREETING, {"role": "assistant", "content": "Yes"}], "ends with an assistant message"),
    ],
)
def test_an_invalid_conversation_is_rejected_with_its_line(tmp_path, cell, message):
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        write_and_read(
            tmp_path / "f.jsonl", [{"chat": GREETING, "g": 1}, {"chat": cell, "g": 1}], prompt="chat", gold="g"
        )


def test_conflicting_and_empty_labels_are_kept_and_reported(tmp_path, monkeypatch):
    notes = []
    monkeypatch.setattr(Progress, "note", lambda _, message: notes.append(message))
    rows = [{"text": text, "label": label} for text, label in (("a", 2), ("b", 1), ("b", "2.0"), ("a", None))]
    with pytest.warns(UserWarning, match=r"line 2 \(and 1 more\): 'b' appears with different labels"):
        assert write_and_read(tmp_path / "f.jsonl", rows, text="text").frame["label"].to_list() == [2, 1, 2, None]
    assert "1 rows have no label" in notes[0]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([1, 0, 1, 0, 2], "line 6: the label '2' is neither yes nor no"),
        (
            ["TRUE", "false", "ture", "True", ""],
            "line 4: the label 'ture' is neither yes nor no, unlike 3 other labels",
        ),
        (["0", "１", "1", "0"], "line 3: the label '１' is neither"),
        (["cat", "dog", "Cat"], "line 4: the label 'Cat' differs from an earlier one in letter case"),
    ],
)
def test_a_probable_typo_in_a_label_gives_a_warning(tmp_path, labels, message):
    with pytest.warns(UserWarning, match=f"f.csv, {message}"):
        write_and_read(
            tmp_path / "f.csv", "text,label\n" + "".join(f"t{i},{x}\n" for i, x in enumerate(labels)), text="text"
        )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("labels", [[0, 1, 2] * 10, ["cat", "dog", "", "eel"], ["Yes", "yes", "NO"], ["", ""]])
def test_valid_labels_give_no_warning(tmp_path, labels):
    content = "text,label\n" + "".join(f"t{i},{label}\n" for i, label in enumerate(labels))
    assert len(write_and_read(tmp_path / "f.csv", content, text="text").frame) == len(labels)
