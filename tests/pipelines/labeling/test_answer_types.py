"""Answer types through `sample`, `relabel` and study files."""

import json
from dataclasses import replace

import polars as pl
import pytest

from layertap import pipelines
from layertap.pipelines import InputError
from layertap.pipelines.labeling.versions import read_label_table
from layertap.store import Store, commits

pytestmark = pytest.mark.filterwarnings("ignore:.* on .*model")

VECTOR = r"\begin{pmatrix} 8 \\ -6 \end{pmatrix}"
TASKS = {
    "math": [
        ("112_{6}", r"The digits are \boxed{112}.", "correct"),
        (r"2,\! 502,\! 500", r"It is \boxed{2502500}.", "correct"),
        (VECTOR, r"\boxed{\begin{pmatrix} 3 \\ -1 \end{pmatrix}}", "incorrect"),
        ("x + y + z - 1 = 0", r"\boxed{2x - y + 5 = 0}", "incorrect"),
    ],
    "choice": [("B", "The answer is (B).", "correct"), ("A", "Not (A) but (C).", "off_topic")],
    "text": [
        (["UK", "Britain"], "It is Britain.", "correct"),
        ([1969], "1969", "correct"),
        ("Rome", "Bari", "incorrect"),
    ],
}


def write_task(directory, name, rows):
    records = [{"question": f"{name} {i}?", "answer": gold, "output": text} for i, (gold, text, _) in enumerate(rows)]
    (path := directory / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    return {"file": str(path), "prompt": "question", "gold": "answer", "completions": "output"}


def get_column(store, dataset, column):
    return store.samples(dataset=dataset).collect()[column].to_list()


def get_answer_types(store):
    return {dataset.name: store.get_labels(dataset).labeler["answer_type"] for dataset in store.list_datasets()}


def test_each_dataset_is_graded_with_its_inferred_type(run_cli, tiny_model, tmp_path):
    files = [write_task(tmp_path, name, rows)["file"] for name, rows in TASKS.items()]
    path = tmp_path / "store"
    columns = ["--prompt=question", "--gold=answer", "--completions=output", "--model", tiny_model, "--store", path]
    sampled, store = run_cli("sample", *files, *columns), Store.open(path)
    assert sampled.code == 0 and all(f"of type {name}" in sampled.err for name in TASKS)
    assert get_answer_types(store) == {name: name for name in TASKS}
    for name, rows in TASKS.items():
        assert get_column(store, name, "label") == [label for *_, label in rows]
    assert store.samples().collect()["gold"].is_null().all()

    assert run_cli("relabel", path, "--dataset=choice", r"--regex=\(([A-C])\)").code == 0
    assert get_column(store, "choice", "label") == ["correct", "incorrect"]
    assert get_column(store, "choice", "answer_text") == ["B", "C"]

    assert "cannot be read as one number" in run_cli("relabel", path, "--dataset=math", "--answer-type=number").err
    assert "answer type text" in run_cli("relabel", path, "--dataset=math", "--answer-type=text").out
    pipelines.relabel(store, dataset="math", tolerance=0.01)
    assert run_cli("sample", *files, *columns).code == 0
    assert get_answer_types(store)["math"] == "text"
    pipelines.relabel(store, dataset="math", answer_type="auto")
    assert get_answer_types(store)["math"] == "math"


def test_a_study_sets_the_type_and_edited_gold_answers_change_an_inferred_one(tiny_model, tmp_path):
    rows = [("3", r"\boxed{(2, 3)}", None), ("4", "4", None)]
    datasets = [
        write_task(tmp_path, "explicit", rows) | {"answer_type": "math"},
        write_task(tmp_path, "inferred", rows),
    ]
    (study := tmp_path / "study.yaml").write_text(json.dumps({"models": [str(tiny_model)], "datasets": datasets}))
    store = pipelines.run(study, store=tmp_path / "store").store
    assert get_column(store, "explicit", "label") == ["incorrect", "correct"]
    assert get_column(store, "inferred", "label") == ["off_topic", "correct"]

    write_task(tmp_path, "inferred", [*rows, ("x+1", "x+1", None)])
    with pytest.warns(UserWarning, match="inferred: the gold answers are now of another type"):
        pipelines.run(study, store=tmp_path / "store")
    assert get_column(store, "inferred", "label") == ["incorrect", "correct", "correct"]


def test_a_stored_number_for_a_symbolic_gold_answer_is_ignored(released_store):
    store = released_store
    [dataset] = store.list_datasets(dataset="prompts")
    released, correct = store.get_labels(dataset), store.samples(dataset="prompts").filter(label="correct").collect()
    # The first release read the equation "2x + 3y = 7" as 7. It also allowed a user's answer_text column.
    equation = "2x + 3y = " + pl.col("gold_text")
    misread = replace(dataset, content="misread")
    commits.add_dataset(
        store, misread, store.read_inputs(dataset).with_columns(gold_text=equation, answer_text=pl.lit("?"))
    )
    table = read_label_table(store, released).with_columns(gold_text=equation)
    commits.add_labels(store, misread, table, released.labeler, released.study_labeler)
    assert get_column(store, "prompts", "label").count("correct") == len(correct) > 0

    pipelines.relabel(store, dataset="prompts")
    assert "correct" not in get_column(store, "prompts", "label")
    assert set(get_column(store, "prompts", "gold")) == {None}
    assert set(get_column(store, "prompts", "input_answer_text")) == {"?"}
    assert "?" not in get_column(store, "prompts", "answer_text")


def test_relabel_corrects_a_misread_gold_number(released_store):
    store = released_store
    [dataset] = store.list_datasets(dataset="prompts")
    # The first release read the last group of digits.
    inputs = store.read_inputs(dataset).with_columns(gold_text=pl.lit(r"2,\! 502,\! 500"), gold=500.0)
    commits.add_dataset(store, replace(dataset, content="misread"), inputs)
    pipelines.relabel(store, dataset="prompts")
    assert get_column(store, "prompts", "gold") == [2502500] * 16
    [corrected] = store.list_datasets(dataset="prompts")
    pipelines.relabel(store, dataset="prompts")
    assert store.list_datasets(dataset="prompts") == [corrected]


@pytest.mark.parametrize(
    ("gold", "message"), [({"value": "UK"}, "dotted name"), ([], "is empty"), ([["UK"]], "a list")]
)
def test_a_nested_gold_answer_is_an_error(tiny_model, tmp_path, gold, message):
    columns = write_task(tmp_path, "nested", [(gold, "UK", None)])
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        pipelines.sample(columns.pop("file"), **columns, model=tiny_model, store=tmp_path / "store")
