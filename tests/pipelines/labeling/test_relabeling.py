"""Relabeling a store whose regex misses boxed answers."""

import shlex
import shutil
import subprocess
import sys

import polars as pl
import pytest

from layertap import pipelines
from layertap.pipelines import InputError
from layertap.pipelines.config.study import LabelerConfig
from layertap.pipelines.labeling.labeler import Labeler
from layertap.pipelines.labeling.versions import update_labels
from layertap.store import Store, commits

SETTINGS = {"prompt": "question", "gold": "answer", "k": 20, "top_p": 1, "max_new_tokens": 60, "regex": r"v = (\d+)"}
pytestmark = pytest.mark.filterwarnings("ignore:questions")


@pytest.fixture(scope="module")
def mislabelled_run(questions_file, tiny_model, tmp_path_factory):
    with pytest.warns(UserWarning) as caught:
        store = pipelines.sample(questions_file, model=tiny_model, store=tmp_path_factory.mktemp("s"), **SETTINGS).store
    pipelines.probe(store, layers=1)
    return store, [str(warning.message) for warning in caught]


@pytest.fixture
def store(mislabelled_run, tmp_path):
    return Store.open(shutil.copytree(mislabelled_run[0].path, tmp_path / "store"))


def get_labels(store):
    return store.samples().collect()["label"].to_list()


def test_the_audit_matches_a_count_and_warns(mislabelled_run):
    store, warnings = mislabelled_run
    texts, audit = store.samples().collect()["text"], pipelines.status(store).row(0, named=True)
    missed = texts.filter(~texts.str.contains("v = "))
    assert audit["off_topic"] == pytest.approx(len(missed) / len(texts))
    assert audit["off_topic_holding_gold"] == pytest.approx(missed.str.contains("3").mean())
    assert audit["off_topic_truncated"] + audit["off_topic_no_claim"] == pytest.approx(audit["off_topic"])
    assert any("contains the gold value" in warning for warning in warnings)
    assert any("fewer than the minimum of 30" in warning for warning in warnings)


def test_the_command_in_the_warning_fixes_the_labels_and_only_new_pairs_are_computed(
    store, run_cli, questions_file, tiny_model, read_files
):
    old, arrays = pipelines.status(store).row(0, named=True), read_files(store.path / "units")
    sample_records, captured_keys = (
        store.log.records("samples"),
        set(store.get_activation_index(tiny_model).spans["tokens_key"]),
    )

    printed = run_cli(*shlex.split(old["warnings"][0].partition("Fix it with: layertap ")[2])).out
    new = pipelines.status(store).row(0, named=True)
    assert old["pairs"] < 30 and new["pairs"] == 40
    assert f"pairs: {old['pairs']} before, 40 after" in printed
    assert "off_topic -> correct" in printed
    assert new["pairs_lacking"] > 0
    assert f"{new['pairs_lacking']} pairs lack activations" in run_cli("status", store.path).out
    assert store.results().collect()["stale"].all()
    assert f"{new['pairs_lacking']} pairs lack activations" in run_cli("probe", store.path, "--layers=2").err

    # The study still names the regex, and must not reactivate it.
    outcome = pipelines.sample(questions_file, model=tiny_model, store=store.path, **SETTINGS)
    assert outcome.status.select("pairs", "pairs_lacking", "off_topic_holding_gold").row(0) == (40, 0, 0)
    paired = set(store.samples().filter("in_pair").collect()["tokens_key"])
    assert sorted(store.get_activation_index(tiny_model).spans["tokens_key"]) == sorted(captured_keys | paired)
    assert store.log.records("samples") == sample_records
    assert arrays.items() <= read_files(store.path / "units").items()
    new_results = pipelines.probe(store, layers=1)
    assert new_results.select("n", "stale", "label_version").row(0) == (80, False, new["label_version"])


def test_relabeling_prints_its_transitions_and_can_be_undone(store):
    before = get_labels(store)
    relabeling = pipelines.relabel(store)
    expected = pl.DataFrame({"before": before, "after": get_labels(store)}).group_by("before", "after").len()
    assert sorted(relabeling.transitions.select("before", "after", "samples").rows()) == sorted(expected.rows())
    assert pipelines.relabel(store).summary["label_version"].item() == 2  # Nothing changed, so no version.
    assert "incorrect" not in pipelines.relabel(store, tolerance=0.34).transitions["after"]
    assert "incorrect" not in pipelines.relabel(store, regex=r"(\d)").transitions["after"]  # The tolerance is kept.
    pipelines.relabel(store, restore=1)
    assert get_labels(store) == before
    assert not store.results().collect()["stale"].any()


def test_a_change_of_the_study_labeler_or_gold_relabels_with_no_model(
    store, questions_file, tiny_model, forbid_model_loading, tmp_path
):
    forbid_model_loading()
    before, options = get_labels(store), {"model": tiny_model, "store": store.path} | SETTINGS
    (edited := tmp_path / "questions.csv").write_text(questions_file.read_text().replace("#### 3", "#### 4"))
    pipelines.sample(edited, **options)
    assert get_labels(store) == [{"correct": "incorrect", "incorrect": "correct"}.get(label, label) for label in before]
    pipelines.sample(edited, **options | {"tolerance": 0.3})
    assert "incorrect" not in get_labels(store)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("1 / 0", "failed on"),
        ("time.sleep(99)", r"took over 2 s on"),
        ("sum(itertools.count())", "hung or crashed its process on"),
    ],
)
def test_a_labeler_that_raises_or_hangs_names_the_sample_and_changes_nothing(
    store, tmp_path, read_files, body, message
):
    failing_sample = store.samples().filter(pl.col("text").is_unique()).collect().row(5, named=True)
    (tmp_path / "mine.py").write_text(
        f"import itertools, time\ndef f(text):\n if text == {failing_sample['text']!r}: {body}"
    )
    before = read_files(store.path)
    with pytest.raises(
        InputError, match=f"{message} sample {failing_sample['sample']} .*{failing_sample['sequence_id']}"
    ):
        pipelines.relabel(store, labeler=f"{tmp_path}/mine.py:f", label_seconds=2)
    assert read_files(store.path) == before


def test_new_samples_need_the_labeler_that_made_the_current_labels(
    store, questions_file, tiny_model, forbid_model_loading, tmp_path
):
    (file := tmp_path / "mine.py").write_text("def f(text): return None")
    pipelines.relabel(store, labeler=f"{file}:f")
    file.write_text("def f(text): return True")
    forbid_model_loading()
    options = {"model": tiny_model, "store": store.path} | SETTINGS
    pipelines.sample(questions_file, **options)
    with pytest.raises(InputError, match=r"need the labeler of label version 2 .*mine\.py:f"):
        pipelines.sample(questions_file, **options | {"k": 21})


def test_after_a_relabel_until_pair_samples_only_the_prompts_that_lost_their_pair(questions_file, tiny_model, tmp_path):
    options = SETTINGS | {"model": tiny_model, "store": tmp_path, "regex": None, "until_pair": True, "k": 8}
    store = pipelines.sample(questions_file, **options).store
    pipelines.relabel(store, regex=r"^ \\boxed\{(\d)")
    before = store.samples().collect().group_by("prompt_id").agg(pl.len(), pl.col("in_pair").any())
    pipelines.sample(questions_file, **options)
    counts = before.join(store.samples().collect().group_by("prompt_id").len("after"), on="prompt_id")
    assert counts["in_pair"].any() and not counts["in_pair"].all()
    assert counts["after"].to_list() == [
        count if paired else 8 for count, paired in counts.select("len", "in_pair").rows()
    ]
    assert store.get_labels(store.list_datasets()[0]).labeler["regex"] is not None


def test_relabeling_imports_no_torch(store, tmp_path):
    (tmp_path / "mine.py").write_text("import sys\ndef f(text): return 'torch' not in sys.modules")
    script = (
        f"import sys; from layertap.pipelines import relabel; relabel(sys.argv[1], labeler='{tmp_path}/mine.py:f')\n"
    )
    subprocess.run([sys.executable, "-c", script + "assert 'torch' not in sys.modules", store.path], check=True)
    assert set(get_labels(store)) == {"correct"}


def test_labels_that_another_job_commits_concurrently_are_not_added_twice(store, monkeypatch):
    [dataset], other = store.list_datasets(), Store.open(store.path)
    complete_labels, read = store.get_labels(dataset), store.samples
    table = store.log.read_table(complete_labels.table)
    commits.add_labels(other, dataset, table[:5], complete_labels.labeler, complete_labels.study_labeler)

    def read_then_commit_concurrently(*arguments):
        samples = read(*arguments)
        commits.add_labels(
            other, dataset, complete_labels.table, complete_labels.labeler, complete_labels.study_labeler
        )
        return samples

    monkeypatch.setattr(store, "samples", read_then_commit_concurrently)
    labeler = Labeler.from_config(LabelerConfig(regex=SETTINGS["regex"]))
    update_labels(
        store,
        dataset,
        labeler,
        {},
        lambda labeler, inputs: list(map(labeler.label_sample, inputs)),
        pipelines.Progress(),
    )
    last = other.get_labels(dataset)
    assert last.version == complete_labels.version + 3
    assert other.log.read_table(last.table).equals(table)


def test_a_sample_with_two_label_rows_counts_once(store):
    [dataset], before = store.list_datasets(), store.samples().collect()
    current = store.get_labels(dataset)
    duplicated = pl.concat([store.log.read_table(current.table)] * 2)
    commits.add_labels(store, dataset, duplicated, current.labeler, current.study_labeler)
    assert store.samples().collect().equals(before)
