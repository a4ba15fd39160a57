"""The audit's rates have intervals that treat each prompt's samples as one group."""

import polars as pl
import pytest
from scipy import stats

from layertap import pipelines
from layertap.pipelines.labeling.audit import audit_labels
from layertap.pipelines.reporting.label_audit import build_section


@pytest.mark.filterwarnings("ignore:.* on model")
@pytest.mark.parametrize("label", ["correct", "refusal"])
def test_a_unanimous_label_gets_a_wilson_interval_for_the_prompt_count(released_store, label):
    store, samples = released_store, released_store.samples(dataset="prompts").collect()
    samples.select("sequence_id", label=pl.lit(label)).write_csv("judge.csv")
    pipelines.relabel(store, labels="judge.csv")
    prompt_count = samples["prompt_id"].n_unique()
    assert prompt_count < len(samples)
    low = stats.binomtest(prompt_count, prompt_count).proportion_ci(method="wilson").low

    datasets = store.list_datasets(dataset="prompts")
    statistics = audit_labels(store, datasets[0])
    assert statistics["classes"] == [{"label": label, "share": 1, "low": pytest.approx(low), "high": 1}]
    assert (statistics["incorrect_low"], statistics["incorrect_high"]) == pytest.approx((0, 1 - low))
    assert build_section(store, datasets).findings[0].answers[0].verdict == f"100.0% {label} [{low:.1%}, 100.0%]."
