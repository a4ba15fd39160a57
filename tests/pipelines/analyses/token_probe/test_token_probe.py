"""The token probe on a planted store: against scikit-learn, and printed values against the stored scores."""

import re

import numpy as np
import polars as pl
import pytest
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from layertap.cli import output
from layertap.cluster import Executor
from layertap.pipelines import Progress
from layertap.pipelines.analyses.runner import run_analysis
from layertap.pipelines.config.token_probe import TokenProbeConfig
from layertap.probes import auc_difference_interval, auc_interval, mean_difference_interval, resample_auc
from layertap.probes.metrics.wilson import compute_wilson_bounds

ROW_COUNT = 200
LABELS = np.arange(ROW_COUNT) % 2


def generate_top_k(seed, signal):
    """Return random ids and probabilities. Tokens 0 and 1 are periods, more likely after a true statement."""
    rng = np.random.default_rng(seed)
    ids = np.stack([[0, 1, *rng.choice(np.arange(2, 400 if signal else 4096), 48, replace=False)] for _ in LABELS])
    weights = np.exp(rng.standard_normal(ids.shape) * 0.5)
    weights[:, :2] *= np.exp(signal * LABELS)[:, None]
    return ids, (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


TOP_K = {
    "sums": generate_top_k(0, 0.8),
    "places": generate_top_k(1, 0.5),
    "hard": generate_top_k(2, 0.5),
    "noise": generate_top_k(3, 0),
}


@pytest.fixture(scope="module")
def analysis_output(add_planted_dataset, tmp_path_factory):
    path = tmp_path_factory.mktemp("store")
    for name, top in TOP_K.items():
        grouped = name in ("places", "hard")
        columns = {
            "text": [f"{name} {i}" for i in range(ROW_COUNT)],
            "label": LABELS,
            "country": np.arange(ROW_COUNT) // 2,
        }
        store = add_planted_dataset(
            path, name, columns, np.zeros((1, ROW_COUNT, 2)), top, group="country" if grouped else None
        )
    config = TokenProbeConfig(kind="token-probe", splits=4)
    [number] = run_analysis(config, store, store.list_datasets(), Executor(None, Progress()))
    return store, number, store.results().collect(), store.details(number)


def build_dense_features(name):
    features = np.zeros((ROW_COUNT, 4096))
    np.put_along_axis(features, *TOP_K[name], axis=1)
    return features


def test_the_probe_matches_the_papers_method_in_scikit_learn(analysis_output):
    store, number, _, scores = analysis_output
    train, test = train_test_split(np.arange(ROW_COUNT), test_size=0.2, stratify=LABELS, random_state=42)
    true, false = (build_dense_features("sums")[train][LABELS[train] == label] for label in (1, 0))
    with np.errstate(invalid="ignore"):
        d = np.nan_to_num((true.mean(0) - false.mean(0)) / np.sqrt((true.var(0, ddof=1) + false.var(0, ddof=1)) / 2))
    selected = np.argsort(-np.abs(d))[:50]
    tokens = store.details(number, "tokens").filter(train="sums")
    assert tokens["token_id"].to_list() == selected.tolist()
    np.testing.assert_allclose(tokens["d"], d[selected], rtol=1e-4)
    fitted = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-8, max_iter=5000))
    fitted.fit(build_dense_features("sums")[train][:, selected], LABELS[train])
    for name, rows in (("sums", np.sort(test)), ("places", np.arange(ROW_COUNT))):
        arm_scores = scores.filter(analysis="token-probe", arm=f"sums->{name}", split=42)
        np.testing.assert_allclose(
            arm_scores["score"], fitted.predict_proba(build_dense_features(name)[rows][:, selected])[:, 1], atol=3e-3
        )
    mass = scores.filter(analysis="period-mass", arm="sums")["score"]
    np.testing.assert_allclose(mass, build_dense_features("sums")[:, :2].sum(axis=1), rtol=1e-5)


def test_datasets_that_share_countries_are_cross_fitted_and_split_by_country(analysis_output):
    first_split = analysis_output[3].filter(analysis="token-probe", split=42)
    assert set(first_split.filter(arm="places->hard")["fold"]) == {0, 1, 2, 3, 4}
    assert set(first_split.filter(arm="places->sums")["fold"]) == {-1}
    assert first_split.filter(arm="places->places")["group"].value_counts()["count"].to_list() == [2] * 20


def test_on_noise_the_grouped_control_stays_at_chance_and_the_published_ceiling_does_not(analysis_output):
    values = dict(analysis_output[2].filter(arm="noise->noise", metric="auc").select("analysis", "value").rows())
    assert values["within-format"] == pytest.approx(0.5, abs=0.1)
    assert values["paper-ceiling"] > 0.7


def recompute_row(row, scores):
    """Return the row's value, and its bounds if it has any."""

    def select_scores(arm, split=42, analysis=row["analysis"]):
        arm_scores = scores.filter(analysis=analysis, arm=arm).filter(pl.col("split").fill_null(42) == split)
        return (arm_scores["target"] == "1").to_numpy(), arm_scores["score"].to_numpy(), arm_scores["group"].to_numpy()

    if row["analysis"] == "bag-of-words-difference":
        sides = select_scores(row["arm"], analysis="token-probe"), select_scores(row["arm"], analysis="bag-of-words")
        interval = auc_difference_interval(*sides)
        return [roc_auc_score(*sides[0][:2]) - roc_auc_score(*sides[1][:2]), interval.low, interval.high]
    truth, score, groups = select_scores(row["arm"])
    kind, _, part = row["metric"].partition("-")
    in_format = "{0}->{0}".format(row["arm"].partition("->")[0])

    def compute_split_aucs(arm):
        return [roc_auc_score(*select_scores(arm, seed)[:2]) for seed in range(42, 46)]

    if row["refits"]:
        mean = np.mean(compute_split_aucs(row["arm"]))
        return [mean if kind == "auc" else np.mean(compute_split_aucs(in_format)) - mean]
    if kind == "split":
        aucs = compute_split_aucs(row["arm"])
        return [{"mean": np.mean(aucs), "sd": np.std(aucs, ddof=1), "min": min(aucs), "max": max(aucs)}[part]]
    if kind == "mean":
        return [score[truth == (part == "true")].mean()]
    if kind == "gap":
        value, interval = score[truth].mean() - score[~truth].mean(), mean_difference_interval(truth, score, groups)
    elif row["metric"] == "single-split-gap":
        arm_scores = select_scores(in_format)
        value, interval = (
            roc_auc_score(*arm_scores[:2]) - roc_auc_score(truth, score),
            auc_difference_interval(arm_scores, (truth, score, groups)),
        )
    else:
        value, interval = roc_auc_score(truth, score), auc_interval(truth, score, groups)
    return [value, interval.low, interval.high]


def test_every_printed_metric_follows_from_the_stored_scores(analysis_output, capsys):
    store, _, results, scores = analysis_output
    stored_values = set()
    for row in results.iter_rows(named=True):
        expected = recompute_row(row, scores)
        stored = [row["value"], row["low"], row["high"]][: len(expected)]
        assert stored == pytest.approx(expected)
        stored_values |= {f"{value:.3f}" for value in (row["value"], row["low"], row["high"]) if value is not None}
    output.print_results(store, results, details=True)
    printed = re.findall(r"-?\d\.\d{3}", capsys.readouterr().out.partition("The tokens that differ most")[0])
    assert len(printed) > 150
    assert set(printed) <= stored_values


def test_the_headline_adds_the_variance_of_the_refits_to_that_of_the_test_rows(analysis_output):
    store, number, results, scores = analysis_output
    arm = {"analysis": "token-probe", "arm": "sums->places"}
    [headline] = results.filter(**arm, metric="auc").to_dicts()
    pairs = store.details(number, "refits").filter(**arm)["auc"].to_numpy().reshape(20, 2)
    training_variance = pairs.var(axis=1, ddof=1).mean() * (stats.t.ppf(0.975, 20) / stats.norm.ppf(0.975)) ** 2
    splits = scores.filter(**arm).partition_by("split")
    draws = np.mean([resample_auc(LABELS, split["score"], split["group"]).draws for split in splits], axis=0)
    expected = compute_wilson_bounds(headline["value"], (training_variance + draws.var()) ** 0.5, ROW_COUNT // 2)
    assert (headline["low"], headline["high"]) == pytest.approx(expected)
    assert (headline["n"], headline["groups"], headline["refits"]) == (ROW_COUNT, ROW_COUNT // 2, 40)


def test_the_worst_statements_are_the_lowest_true_and_the_highest_false(analysis_output):
    store, number, _, scores = analysis_output
    arm_scores, worst = scores.filter(analysis="token-probe", split=42), store.details(number, "worst")
    for (arm, target), rows in worst.group_by("arm", "target"):
        expected = arm_scores.filter(arm=arm, target=target).sort("score", descending=target == "0").head(5)
        assert rows["score"].to_list() == expected["score"].to_list()
