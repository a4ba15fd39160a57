"""Intervals against a bootstrap that copies rows, and the metrics of synthetic scores."""

from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import torch

from layertap.pipelines.analyses.answer_pairs.estimates import BootstrapEstimator
from layertap.pipelines.analyses.logit_lens.metrics import compute_lens_metrics
from layertap.pipelines.analyses.logit_lens.scoring import LogitLens
from layertap.pipelines.analyses.patching.findings import describe_result
from layertap.pipelines.analyses.patching.metrics import compute_patching_metrics
from layertap.pipelines.config.logit_lens import LogitLensConfig
from layertap.pipelines.config.patching import PatchingConfig
from layertap.pipelines.engine.readout import Readout
from layertap.probes.metrics.bootstrap import draw_group_counts


@pytest.mark.parametrize("seed", range(3))
def test_intervals_resample_entire_groups(seed):
    rng = np.random.default_rng(seed)
    groups = np.concatenate([np.arange(12), rng.integers(12, size=19 + seed)])
    a, b = rng.integers(1, 30, (2, len(groups)))
    rows = pl.DataFrame({"group": 5 * groups, "a": a, "b": b})
    estimator = BootstrapEstimator(PatchingConfig(resamples=200))
    samples = [np.repeat(np.arange(len(a)), counts[groups]) for counts in next(draw_group_counts(12, 200, 200, 42))]
    for estimate, statistic in [
        (estimator.estimate_mean(rows, pl.col("a"), bounded=False), lambda i: a[i].mean()),
        (estimator.estimate_median(rows, pl.col("a")), lambda i: np.median(a[i])),
        (estimator.estimate_ratio(rows, pl.col("a"), pl.col("b")), lambda i: a[i].sum() / b[i].sum()),
    ]:
        expected = [statistic(slice(None)), *np.percentile(list(map(statistic, samples)), [2.5, 97.5])]
        assert [estimate["value"], estimate["low"], estimate["high"]] == pytest.approx(expected)
        assert (estimate["n"], estimate["groups"]) == (len(a), 12)


def test_a_token_takes_over_where_it_stays_ahead_and_within_the_top_ranks():
    """The residuals are the logits. Token 0 is the gold one and 1 the wrong one, among 30 others at 0."""
    wrong_logits = {
        "oscillating": [5, 1, 5, 5],
        "low_rank": [-1, -1, -1, 5],
        "ends_behind": [5, 5, 5, 1],
        "correct": [5, 1, 1, 1],
    }
    kinds = ["oscillating"] * 11 + ["low_rank"] + ["ends_behind"] * 4 + ["correct"] * 16
    logits = np.zeros((4, 32, 32), np.float32)
    logits[:, :, 0] = [-2 if kind == "low_rank" else 3 for kind in kinds]
    logits[:, :, 1] = np.array([wrong_logits[kind] for kind in kinds]).T
    readout = Readout.__new__(Readout)
    readout.iterate_logits = lambda residuals: [(slice(None), torch.tensor(residuals))]
    readout.compute_token_logits = lambda residuals, _: residuals[:, :2]
    selection, run = SimpleNamespace(read_residuals=lambda layer: logits[layer // 2]), np.arange(32)
    runs = pl.DataFrame({"run": run, "arm": np.where(run >= 16, "correct", "incorrect"), "prompt_id": run % 16})
    runs = runs.with_columns(group="prompt_id", repeated=False, gold_token=0, wrong_token=1)

    def compute_scores(ranked_layers):
        frames = LogitLens(None, None, [0, 2, 4, 6], ranked_layers).score_layers(readout, runs, selection)
        return pl.concat(frames, how="diagonal").sort("run", "layer")

    assert compute_scores([6])["taken_over"].equals(compute_scores([0, 2, 4, 6])["taken_over"])
    assert compute_scores([6]).filter(run=11)["taken_over"].to_list() == [False, False, False, True]
    rows = compute_lens_metrics(compute_scores([2, 6]), LogitLensConfig())
    assert {r["metric"]: (r["value"], r["n"]) for r in rows if r["arm"] == "incorrect" and "layer" not in r} == {
        "takeover-layer": (4, 12),
        "takeover-rate": (12 / 16, 16),
        "overturned-rate": (11 / 16, 16),
        "takeover-gap": (pytest.approx((11 * 2 + 4) / 12), 12),
    }


def build_patching_rows(hit_layers, unpatched_hit_count=4, gap=2.0):
    """Return the result rows of 16 pairs. Those that are not correct unpatched are correct at `hit_layers`."""
    scores = []
    for i in range(16):
        for arm, layer in [("unpatched", None), ("unpatched-reverse", None), *(("correct", n) for n in range(4))]:
            hit = (i < unpatched_hit_count or layer in hit_layers) and arm != "unpatched-reverse"
            difference = gap if arm == "unpatched-reverse" else gap * (layer or 0) / 3
            trial = {"prompt_id": str(i), "group": i, "arm": arm, "layer": layer, "hit": hit, "sampled": 9.0}
            scores.append(trial | {"number": 2.0 if hit else 9.0, "logit_difference": difference - 1})
    return pl.DataFrame(compute_patching_metrics(pl.DataFrame(scores), 3, PatchingConfig()), infer_schema_length=None)


def test_runs_that_are_correct_unpatched_do_not_count_as_flips():
    rows = build_patching_rows({0, 2, 3})
    assert rows.filter(metric="flip-rate").select("value", "n").rows() == [(1, 12), (0, 12), (1, 12), (1, 12)]
    assert rows.filter(metric="recovered")["value"].to_list() == pytest.approx([0, 1 / 3, 2 / 3, 1])
    assert rows.filter(pl.col("layer").is_null())["value"].to_list() == [2, 0.25, 0.75, 2]
    flips = rows.filter(metric="flip-rate").select("low", "high").to_numpy()
    assert flips[:2] == pytest.approx(np.array([[0.7575, 1], [0, 0.2425]]), abs=1e-4)  # Wilson's, for 12 and 0 of 12.
    assert "100% [76%, 100%] of 12" in " ".join(describe_result(rows))
    assert "Sampling caused those errors" in " ".join(describe_result(rows))


@pytest.mark.parametrize(
    ("hit_layers", "unpatched_hit_count", "verdict"),
    [({3}, 4, "only at the last layer"), ({1}, 4, "no layer from which"), ({3}, 16, "not enough data: 0 groups")],
)
def test_the_verdict_reports_a_null_result(hit_layers, unpatched_hit_count, verdict):
    assert verdict in describe_result(build_patching_rows(hit_layers, unpatched_hit_count))[0]


def test_without_a_gap_nothing_is_recovered():
    assert build_patching_rows({3}, gap=0.0).filter(metric="recovered")["value"].count() == 0
