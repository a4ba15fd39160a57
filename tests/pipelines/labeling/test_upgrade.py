"""A store written by the first release can be extended with more samples, and an upgrade keeps the user's relabel."""

import polars as pl
import pytest

from layertap import pipelines
from layertap.pipelines import InputError
from layertap.pipelines.config.study import LabelerConfig
from layertap.pipelines.datasets.annotation import update
from layertap.pipelines.labeling.labeler import LABELER_VERSION, Labeler
from layertap.pipelines.labeling.versions import get_active_labeler, update_labels
from layertap.store import commits

BUILTIN = Labeler.from_config(LabelerConfig())
pytestmark = pytest.mark.filterwarnings("ignore:.* on model", "ignore:.*is now version")


@pytest.fixture
def store(released_store):
    return released_store


def get_labels(store):
    return dict(store.samples().select("sequence_id", "label").collect().rows())


def update_in_process(store, dataset):
    update_labels(
        store,
        dataset,
        BUILTIN,
        {},
        lambda labeler, inputs: list(map(labeler.label_sample, inputs)),
        pipelines.Progress(),
    )


def test_a_released_store_can_be_extended(store):
    before, records = get_labels(store), {d.name: store.get_labels(d).labeler for d in store.list_datasets()}
    status = pipelines.run("study.yaml", store="store", k=10).status
    assert status.select("samples", "unlabelled", "lacking").rows() == [(20, 0, 0)] * 3
    assert len(before) == 48 and before.items() <= get_labels(store).items()
    assert store.read_draws(store.list_models()[0]).filter(pl.col("sample") < 8).height == 32  # None was drawn again.
    for dataset in store.list_datasets():
        labeler = store.get_labels(dataset).labeler
        assert labeler["version"] == LABELER_VERSION
        assert (labeler["regex"], labeler["tolerance"]) == (
            records[dataset.name]["regex"],
            records[dataset.name]["tolerance"],
        )
    assert records["relabelled"]["regex"] is not None


def test_an_upgrade_that_changes_no_label_keeps_results_current(store):
    [dataset] = store.list_datasets(dataset="prompts")
    state = store.get_dataset_state(dataset)
    update_in_process(store, dataset)
    assert store.get_labels(dataset).labeler["version"] == LABELER_VERSION
    assert store.get_dataset_state(dataset) == state


def test_an_upgrade_reports_its_transitions_and_a_rollback_is_kept(store):
    [dataset], expected = store.list_datasets(dataset="prompts"), get_labels(store)
    released = store.get_labels(dataset)
    table = store.log.read_table(released.table)
    outdated = table.with_columns(pl.col("label").replace("correct", "off_topic"))
    commits.add_labels(store, dataset, store.log.write_table(outdated), released.labeler, released.study_labeler)
    version, outdated_labels, count = (
        store.get_labels(dataset).version,
        get_labels(store),
        len(table.filter(label="correct")),
    )

    with pytest.warns(UserWarning, match=f"{count} of 16 labels changed: {count} off_topic -> correct.*{version}$"):
        update_in_process(store, dataset)
    assert get_labels(store) == expected != outdated_labels

    pipelines.relabel(store, restore=version)
    update_in_process(store, dataset)
    assert get_labels(store) == outdated_labels
    with pytest.raises(InputError, match="restores labels of built-in labeler version 1"):
        get_active_labeler(store, dataset, BUILTIN)


def test_annotation_is_redone_only_for_a_new_annotator_version(store, monkeypatch):
    [dataset] = store.list_datasets(dataset="sum")
    released = store.get_annotation(dataset)
    update.update_annotation(store, dataset)
    assert store.get_annotation(dataset) == released
    monkeypatch.setattr(update, "ANNOTATOR_VERSION", 2)
    update.update_annotation(store, dataset)
    assert store.get_annotation(dataset)["annotator"]["version"] == 2
