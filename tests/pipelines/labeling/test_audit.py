"""The audit's advice about missing pairs depends on the dataset's settings."""

from dataclasses import replace

import polars as pl
import pytest

from layertap.pipelines.labeling import audit
from layertap.store import commits
from layertap.store.views import VERDICTS


def get_warnings(store, labels, capture="pairs", **sampling):
    """Return the warnings for two prompts whose samples have these labels: c for correct, i for incorrect."""
    [dataset] = store.list_datasets(dataset="prompts")
    changed = replace(
        dataset,
        capture=replace(dataset.capture, samples=capture),
        sampling=replace(dataset.sampling, k=len(labels) // 2, **sampling),
        content="changed",
    )
    commits.add_dataset(store, changed, store.read_inputs(dataset))
    table = store.samples(dataset="prompts").select(*VERDICTS).collect()
    label = pl.Series("label", list(labels)).replace({"c": "correct", "i": "incorrect"})
    commits.add_labels(store, changed, table.with_columns(label), store.get_labels(dataset).labeler, None)
    return audit.audit_labels(store, changed)["warnings"]


@pytest.mark.parametrize(
    ("labels", "options", "min_pair_count", "advice"),
    [
        ("ci" "ic", {}, 30, "Every prompt has its pair, so add prompts."),
        ("ci" "cc", {}, 30, "there are 2, so add prompts."),
        ("ci" "cc", {}, 2, "--set k=4"),
        ("cc" "cc", {}, 30, "No sample is labelled 'incorrect'"),
        ("c" "i", {}, 30, "--capture all"),
        ("cc" "ii", {"temperature": 0}, 30, "--capture all"),
    ],
)  # fmt: skip
def test_a_larger_k_is_advised_only_where_it_can_reach_min_pair_count(
    released_store, monkeypatch, labels, options, min_pair_count, advice
):
    monkeypatch.setattr(audit, "MIN_PAIR_COUNT", min_pair_count)
    [warning] = get_warnings(released_store, labels, **options)
    assert advice in warning
    assert ("k=" in warning) == ("k=" in advice)


def test_a_dataset_that_captures_every_sample_needs_no_pairs(released_store):
    assert get_warnings(released_store, "cicc", capture="all") == []
