"""Exporting samples, and importing a judge's labels as a version."""

from dataclasses import replace
from pathlib import Path

import polars as pl
import pytest

from layertap import pipelines
from layertap.pipelines import InputError
from layertap.pipelines.config.study import LabelerConfig
from layertap.pipelines.labeling.labeler import Labeler, NullLabeler
from layertap.pipelines.labeling.versions import get_active_labeler, update_labels
from layertap.store import commits

pytestmark = pytest.mark.filterwarnings("ignore:.* on model")


@pytest.fixture
def store(released_store):
    return released_store


def get_samples(store):
    return store.samples(dataset="prompts").collect()


def write_labels(rows, name="judge.csv"):
    Path(name).write_text("sequence_id,label\n" + "".join(f"{sequence_id},{label}\n" for sequence_id, label in rows))
    return name


@pytest.mark.parametrize(
    ("name", "read", "write"),
    [
        ("a.csv", pl.read_csv, pl.DataFrame.write_csv),
        ("a.csv", pl.read_csv, lambda t, p: t.write_csv(p, separator=";", include_bom=True, line_terminator="\r\n")),
        ("a.jsonl", pl.read_ndjson, pl.DataFrame.write_ndjson),
        ("a.parquet", pl.read_parquet, pl.DataFrame.write_parquet),
    ],
)
def test_an_export_that_is_filled_in_and_reordered_reads_back(store, name, read, write):
    before = store.samples().collect()
    pipelines.export_samples(store, name, dataset="prompts")
    exported = read(name)
    assert exported["label"].is_null().all() and exported["current_label"].equals(get_samples(store)["label"])
    label = pl.when(pl.col("sample") % 3 == 2).then(pl.lit("refusal")).otherwise(pl.lit("compliance"))
    write(exported.with_columns(label=label).reverse(), name)

    summary = pipelines.relabel(store, labels=name, pair="refusal,compliance").summary
    samples = get_samples(store)
    assert samples["label"].equals(samples.select(label).to_series())
    assert samples.filter("in_pair")["sample"].to_list() == [0, 2, 0, 2]
    assert samples["answer"].is_null().all()
    assert summary.select("dataset", "pairs", "label_version").rows() == [("prompts", 2, 5)]
    assert summary["classes"][0].struct.unnest().select("label", "share").to_dicts() == [
        {"label": "compliance", "share": 0.75},
        {"label": "refusal", "share": 0.25},
    ]
    assert store.samples().collect().filter(dataset="sum").equals(before.filter(dataset="sum"))

    assert pipelines.relabel(store, labels=name).summary["label_version"].item() == 5
    pipelines.relabel(store, restore=1)
    assert store.samples().collect().equals(before)


def test_an_export_does_not_overwrite_a_file(store):
    name = write_labels([("id", "refusal")])
    with pytest.raises(InputError, match="exists and may contain labels"):
        pipelines.export_samples(store, name)


def test_a_partial_file_unlabels_the_other_samples_unless_it_is_merged(store):
    before = get_samples(store)
    ids = before["sequence_id"]
    name = write_labels([(ids[0], "Off-topic"), (ids[1], ""), (ids[2], "NA"), (ids[3], before["label"][3])])
    pipelines.relabel(store, labels=name, merge=True)
    assert get_samples(store)["label"].to_list() == ["off_topic", *before["label"][1:]]
    assert get_samples(store)["answer"].to_list() == [None, *before["answer"][1:]]

    with pytest.warns(UserWarning, match="no label for 14 of 16 samples.* 14 of them had a label"):
        pipelines.relabel(store, labels=name)
    assert get_samples(store)["label"].to_list() == ["off_topic", None, None, before["label"][3], *[None] * 12]
    remaining = pipelines.export_samples(store, "rest.csv", unlabelled=True)["sequence_id"]
    assert remaining.to_list() == [*ids[1:3], *ids[4:]]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["Refusal", "refusal ", "refusal", "none"], ["refusal", "refusal", "refusal", "none"]),
        (["TRUE", "yes", "0", "false"], ["1", "1", "0", "0"]),
        (["1.0", "2", "2.0", "3"], ["1", "2", "2", "3"]),
    ],
)
def test_spellings_of_one_class_are_merged(store, labels, expected):
    pipelines.relabel(store, labels=write_labels(zip(get_samples(store)["sequence_id"], labels, strict=False)))
    assert get_samples(store)["label"].to_list()[:4] == expected


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([(0, "a"), (1, "b"), (0, "a"), (0, "b")], {}, "'a' on line 2 and 'b' on line 5"),
        ([(0, "a"), ("other-id", "b")], {}, r"line 3: .* no sample with sequence_id 'other-id' \(unknown ids: 1 of 2"),
        ([(0, ""), (1, "")], {}, "has no label"),
        ([(0, "because " * 20)], {}, "line 2: .* is not a class name"),
        ([(0, "a"), (1, "b")], {"pair": "a,c"}, "class 'c', which no sample has; use two of 'a', 'b'"),
        ([(0, "a")], {"pair": "a,a"}, "two different classes"),
        ([(0, "a")], {"dataset": "sum"}, "labels no sample of the selected"),
        ([(0, "a")], {"label_column": "verdict"}, "no column 'verdict'"),
        ([(0, "a")], {"builtin": True}, "use only one of"),
    ],
)
def test_an_invalid_file_is_rejected_and_commits_nothing(store, read_files, rows, options, message):
    ids, before = dict(enumerate(get_samples(store)["sequence_id"])), read_files(store.path)
    name = write_labels((ids.get(key, key), label) for key, label in rows)
    with pytest.raises(InputError, match=message):
        pipelines.relabel(store, labels=name, **options)
    assert read_files(store.path) == before


def test_a_new_pair_alone_is_a_new_version_that_makes_results_stale(store):
    ids, [dataset] = get_samples(store)["sequence_id"], store.list_datasets(dataset="prompts")
    with pytest.warns(UserWarning, match="no two of the classes .* --pair POSITIVE,NEGATIVE"):
        pipelines.relabel(store, labels=write_labels(zip(ids, "abcabcab" * 2, strict=True)))
    assert not get_samples(store)["in_pair"].any()
    state = store.get_dataset_state(dataset)
    pipelines.relabel(store, pair="c,b")
    assert get_samples(store).filter("in_pair")["sample"].to_list() == [1, 2, 1, 2]
    assert store.get_dataset_state(dataset) != state
    assert store.samples(dataset="sum").collect()["in_pair"].sum() == 4


def test_a_run_keeps_imported_labels_and_leaves_other_samples_unlabelled(store):
    [dataset], builtin = store.list_datasets(dataset="prompts"), Labeler.from_config(LabelerConfig())
    ids = get_samples(store)["sequence_id"]
    pipelines.relabel(store, labels=write_labels(zip(ids, "ab", strict=False)), pair="a,b")
    imported = store.get_labels(dataset)
    update_labels(store, dataset, builtin, {}, lambda *_: pytest.fail("samples were judged"), pipelines.Progress())
    assert store.get_labels(dataset) == imported
    assert get_active_labeler(store, dataset, builtin) == NullLabeler(("a", "b"))


@pytest.mark.parametrize(
    ("before", "after", "expected"), [(None, "3", "refusal"), ("3", None, "refusal"), ("3", "4", None)]
)
def test_imported_labels_are_discarded_only_by_a_different_gold_answer(store, before, after, expected):
    [dataset] = store.list_datasets(dataset="prompts")

    def set_gold(gold):
        inputs = store.read_inputs(dataset).with_columns(gold_text=pl.lit(gold, pl.String))
        commits.add_dataset(store, replace(dataset, content=f"gold={gold}"), inputs)

    set_gold(before)
    pipelines.relabel(store, labels=write_labels((i, "refusal") for i in get_samples(store)["sequence_id"]))
    set_gold(after)
    assert get_samples(store)["label"].to_list() == [expected] * 16


def test_rows_of_samples_that_were_replaced_after_the_export_are_skipped(store):
    [dataset], name = (
        store.list_datasets(dataset="prompts"),
        write_labels((i, "a") for i in get_samples(store)["sequence_id"]),
    )
    smaller = replace(dataset, sampling=replace(dataset.sampling, k=6), content="k=6")
    commits.add_dataset(store, smaller, store.read_inputs(dataset))
    with pytest.warns(UserWarning, match=r"skipped 4 rows \(the first on line 8\)"):
        pipelines.relabel(store, labels=name)
    assert get_samples(store)["label"].to_list() == ["a"] * 12
