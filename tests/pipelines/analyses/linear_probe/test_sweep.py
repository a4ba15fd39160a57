"""The layer sweep on planted stores, against scikit-learn."""

import json
import stat
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from safetensors.numpy import load_file
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, f1_score, roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from layertap import pipelines
from layertap.pipelines import InputError
from layertap.probes import auc_interval, resample_auc
from layertap.probes.model_selection.arms import plan_arm
from layertap.probes.model_selection.refitting import split_halves
from layertap.store import Store, commits

ROW_COUNT, WIDTH = 240, 20
LABELS = np.arange(ROW_COUNT) % 2


def create_reference_probe():
    return make_pipeline(StandardScaler(), LogisticRegression(tol=1e-8, max_iter=5000))


def generate_residuals(seed, sign=1, shift=0):
    """Layer 0 is constant, 1 is noise, 2 encodes the label along axis 0, and 3 encodes it weakly."""
    values = np.random.default_rng(seed).standard_normal((4, ROW_COUNT, WIDTH))
    values[0] = 1
    values[2, :, 0] += sign * 2.5 * (LABELS - 0.5) + shift
    values[3, :, 0] += sign * (LABELS - 0.5)
    return values.astype(np.float32)


RESIDUALS = {
    "a": generate_residuals(0),
    "negated": generate_residuals(1, sign=-1),
    "shifted": generate_residuals(2, shift=8),
}


@pytest.fixture
def store(add_planted_dataset, tmp_path):
    for name, values in RESIDUALS.items():
        columns = {"text": [f"{name} {i:03}" for i in range(ROW_COUNT)], "label": LABELS}
        if name != "shifted":
            columns |= {"city": [f"city {i // 2}" if name == "a" else f"City {i // 2} " for i in range(ROW_COUNT)]}
        store = add_planted_dataset(tmp_path / "store", name, columns, values)
    return store


def get_metric(results, arm, layer=2, analysis="linear-probe", metric="auc"):
    rows = results.filter(arm=arm, analysis=analysis, metric=metric)
    return (rows if layer is None else rows.filter(layer=layer))["value"].item()


def test_cross_validation_matches_scikit_learn_and_finds_the_planted_layer(store):
    results = pipelines.probe(store, train="a", group="city")
    scores = store.details(results["result"][0]).filter(analysis="linear-probe", layer=2)
    assert scores.group_by("group").agg(pl.col("fold").n_unique())["fold"].to_list() == [1] * (ROW_COUNT // 2)
    expected = cross_val_predict(
        create_reference_probe(),
        RESIDUALS["a"][2],
        LABELS,
        cv=PredefinedSplit(scores["fold"]),
        method="decision_function",
    )
    assert np.linalg.norm(scores["score"].to_numpy() - expected) < 0.005 * np.linalg.norm(expected)
    assert get_metric(results, "a->a") == pytest.approx(roc_auc_score(LABELS, expected), abs=1e-3)
    assert get_metric(results, "a->a", 0) == 0.5
    assert get_metric(results, "a->a", 2, "best-layer") == pytest.approx(get_metric(results, "a->a"))
    for analysis, layer in (("linear-probe", 1), ("shuffled-control", 2), ("length-baseline", None)):
        assert get_metric(results, "a->a", layer, analysis) == pytest.approx(0.5, abs=0.12)


def test_every_metric_follows_from_the_stored_scores(store):
    results = pipelines.probe(store, test="all", group="city", methods=["logistic", "mass-mean"], layers="2-3")
    scores = store.details(results["result"][0])
    for row in results.filter(pl.col("metric") != "cosine", pl.col("analysis") != "bag-of-words-difference").iter_rows(
        named=True
    ):
        row_scores = scores.filter(analysis=row["analysis"], arm=row["arm"], method=row["method"])
        row_scores = row_scores.filter(pl.col("layer").eq_missing(row["layer"]))
        truth = row_scores["target"] == row["classes"][1]
        if row["metric"].endswith("auc") and not row["refits"]:
            interval = auc_interval(truth, row_scores["score"], row_scores["group"])
            assert (row["low"], row["high"], row["n"]) == (interval.low, interval.high, interval.n)
        expected = {
            "auc": roc_auc_score(truth, row_scores["score"]),
            "accuracy": accuracy_score(truth, row_scores["score"] > 0),
            "macro-f1": f1_score(truth, row_scores["score"] > 0, average="macro"),
        }
        assert row["value"] == pytest.approx(expected[row["metric"].removeprefix("single-fit-")])


def test_a_transfer_headline_includes_refitting_and_the_choice_of_a_layer(add_planted_dataset, tmp_path, run_cli):
    """Both layers are equally good in training, but one transfers and the other inverts."""
    rng = np.random.default_rng(0)
    train, test = rng.standard_normal((2, 2, ROW_COUNT, 5))
    train[1] = train[0][(rng.permutation(ROW_COUNT // 2)[:, None] * 2 + [0, 1]).ravel()]
    train[:, :, 0] += LABELS
    test[:, :, 0] += np.outer([2, -2], LABELS)
    for name, values in (("train", train), ("test", test)):
        store = add_planted_dataset(
            tmp_path, name, {"text": [f"{name}{i:03}" for i in range(ROW_COUNT)], "label": LABELS}, values
        )
    results = pipelines.probe(store, train="train", test="all")
    rows = results.filter(analysis="best-layer", arm="train->test")
    headline, single_fit = (rows.row(by_predicate=pl.col("metric") == m, named=True) for m in ("auc", "single-fit-auc"))
    assert headline["value"] == single_fit["value"] and (headline["refits"], single_fit["refits"]) == (20, None)
    assert headline["low"] < 0.5 < headline["high"] and not single_fit["low"] < 0.5 < single_fit["high"]
    assert results.filter(arm="train->train")["refits"].count() == 0

    refits, rows = store.details(results["result"][0], "refits"), np.arange(2 * ROW_COUNT)
    labels = np.tile(LABELS, 2)
    halves = split_halves(plan_arm(rows[:ROW_COUNT], rows[ROW_COUNT:], labels, [rows], 5, 42), labels, 10, 42)
    assert set(refits["layer"]) == {0, 1} and (halves[::2] != halves[1::2]).all()
    for half, (layer, auc) in zip(halves, refits.select("layer", "auc").rows(), strict=True):
        scores = create_reference_probe().fit(train[layer][half], LABELS[half]).decision_function(test[layer])
        assert auc == pytest.approx(roc_auc_score(LABELS, scores), abs=2e-3)

    printed = run_cli("probe", tmp_path, "--train", "train", "--test", "all", "--details").out
    for row in (headline, single_fit):
        assert f"[{row['low']:.3f}, {row['high']:.3f}]" in printed
    one_layer = pipelines.probe(store, train="train", test="test", layers=0).filter(analysis="linear-probe")
    assert one_layer.filter(metric="auc")["refits"].item() == 20 and one_layer.filter(metric="auc")["low"].item() > 0.8


def test_percentile_intervals_are_a_setting(store):
    results = pipelines.probe(store, train="a", layers=2, intervals="percentile")
    scores = store.details(results["result"][0]).filter(analysis="linear-probe")
    expected = resample_auc(LABELS, scores["score"], scores["group"]).compute_interval("percentile")
    assert results.filter(analysis="linear-probe", metric="auc").select("low", "high").row(0) == (
        expected.low,
        expected.high,
    )


def test_the_transfer_matrix_matches_scikit_learn_and_is_never_flipped(store):
    results = pipelines.probe(
        store, train=["all", "a+shifted"], test="all", layers=2, methods=["logistic", "mass-mean"]
    )
    for train, test in (("a", "negated"), ("a", "shifted"), ("negated", "a"), ("a+shifted", "negated")):
        features = np.concatenate([RESIDUALS[name][2] for name in train.split("+")])
        fitted = create_reference_probe().fit(features, np.resize(LABELS, len(features)))
        expected = roc_auc_score(LABELS, fitted.decision_function(RESIDUALS[test][2]))
        assert get_metric(results, f"{train}->{test}") == pytest.approx(expected, abs=1e-3)
    assert get_metric(results, "a->negated") < 0.1
    a, negated = (
        RESIDUALS[name][2][LABELS == 1].mean(0) - RESIDUALS[name][2][LABELS == 0].mean(0) for name in ("a", "negated")
    )
    assert get_metric(results, "a->shifted", analysis="mass-mean-probe") == pytest.approx(
        roc_auc_score(LABELS, RESIDUALS["shifted"][2] @ a)
    )
    cosine = get_metric(results.filter(method="mass-mean"), "a~negated", analysis="direction-cosine", metric="cosine")
    assert cosine == pytest.approx(a @ negated / np.linalg.norm(a) / np.linalg.norm(negated), abs=1e-5)


def test_a_cosine_is_flagged_for_shared_groups_without_an_arm_between_its_datasets(add_planted_dataset, tmp_path):
    for name, values in RESIDUALS.items():
        topics = np.arange(ROW_COUNT) + (ROW_COUNT if name == "shifted" else 0)
        columns = {"text": [f"{name} {i:03}" for i in range(ROW_COUNT)], "label": LABELS, "topic": topics}
        store = add_planted_dataset(tmp_path / "store", name, columns, values)
    options = {"train": ["a", "negated"], "test": "shifted", "layers": 2, "methods": "mass-mean"}
    for group, expected in (("topic", "shared groups"), ("text", None)):
        results = pipelines.probe(store, group=group, **options)
        assert results.filter(analysis="direction-cosine", arm="a~negated")["flag"].to_list() == [expected]


def test_centring_removes_per_dataset_offsets(store):
    plain, centred = (pipelines.probe(store, train="a", test="shifted", layers=2, center=c) for c in (False, True))
    assert get_metric(plain, "a->shifted", metric="accuracy") == 0.5
    assert get_metric(centred, "a->shifted", metric="accuracy") > 0.8


def test_shared_groups_and_texts_never_reach_both_sides_of_a_fit(add_planted_dataset, tmp_path):
    """Each group has a random label and a fingerprint, so only leakage can raise the AUC above chance."""
    rng = np.random.default_rng(0)
    fingerprints, labels = rng.standard_normal((1, 100, 300)), rng.integers(2, size=100)
    for name, texts in (("one", "x"), ("other", "y"), ("copy", "x")):
        columns = {"text": [f"{texts}{i}" for i in range(100)], "label": labels, "city": range(100)}
        store = add_planted_dataset(
            tmp_path, name, columns, fingerprints + 0.1 * rng.standard_normal(fingerprints.shape)
        )
    assert get_metric(pipelines.probe(store, train="one", test="other"), "one->other", 0) > 0.99
    assert get_metric(pipelines.probe(store, train="one", test="other", group="city"), "one->other", 0) < 0.65
    assert get_metric(pipelines.probe(store, train="one", test="copy"), "one->copy", 0) < 0.65
    assert get_metric(pipelines.probe(store, train="one+copy", test="one"), "one+copy->one", 0) < 0.65


def test_on_noise_nested_layer_selection_is_at_chance_and_the_peak_auc_is_not(add_planted_dataset, tmp_path):
    chosen, highest = [], []
    for seed in range(6):
        noise = np.random.default_rng(seed).standard_normal((24, 100, 3))
        store = add_planted_dataset(
            tmp_path / str(seed), "a", {"text": list(map(str, range(100))), "label": LABELS[:100]}, noise
        )
        results = pipelines.probe(store, resamples=100).filter(metric="auc")
        chosen.append(get_metric(results, "a->a", None, "best-layer"))
        highest.append(results.filter(analysis="linear-probe")["value"].max())
    assert np.mean(highest) > 0.6
    assert np.mean(chosen) == pytest.approx(0.5, abs=0.05)


def test_several_classes_top_k_features_and_any_estimator(add_planted_dataset, tmp_path):
    rng, kinds = np.random.default_rng(0), np.arange(ROW_COUNT) % 3
    values = rng.standard_normal((1, ROW_COUNT, 6)) + 1.5 * np.eye(6)[kinds]
    top = np.stack([kinds + 10, rng.integers(20, 30, ROW_COUNT)], axis=1), np.tile([0.5, 0.2], (ROW_COUNT, 1))
    columns = {"text": list(map(str, range(ROW_COUNT))), "kind": np.array(["x", "y", "z"])[kinds]}
    store = add_planted_dataset(tmp_path, "a", columns, values, top)
    for estimator, analysis in ((None, "linear-probe"), (KNeighborsClassifier(), "estimator-probe")):
        results = pipelines.probe(store, target="Kind", estimator=estimator)
        folds = PredefinedSplit(store.details(results["result"][0]).filter(analysis=analysis)["fold"])
        expected = cross_val_predict(
            estimator or create_reference_probe(), values[0], kinds, cv=folds, method="predict_proba"
        )
        assert get_metric(results, "a->a", 0, analysis) == pytest.approx(
            roc_auc_score(kinds, expected, multi_class="ovr"), abs=1e-3
        )
    assert get_metric(pipelines.probe(store, target="kind", features="top-k"), "a->a", None, "top-k-probe") == 1


def test_too_few_groups_report_the_counts_and_no_estimate(store, add_planted_dataset):
    with pytest.raises(InputError, match=r"not enough data.*class '0' has 9"):
        pipelines.probe(store, train="a", where="text < 'a 018'")
    with pytest.raises(InputError, match="label is '1' in all 120 rows"):
        pipelines.probe(store, train="a", where="label = 1")
    add_planted_dataset(store.path, "few", {"text": list("abcdef"), "label": LABELS[:6]}, RESIDUALS["a"][:, :6])
    [row] = pipelines.probe(store, train="a", test="all", layers=2).filter(arm="a->few").to_dicts()
    assert row["value"] is None
    assert "class '0' has 3" in row["flag"]


def test_a_repeated_probe_is_read_from_the_store_until_its_labels_change(store, add_planted_dataset):
    first = pipelines.probe(store, train="a", layers=2)
    assert pipelines.probe(store, train="a", layers=2).equals(first)
    assert len(store.log.records("result")) == 1
    add_planted_dataset(
        store.path,
        "a",
        {"text": [f"a {i:03}" for i in range(ROW_COUNT)], "label": np.arange(ROW_COUNT) // 120},
        RESIDUALS["a"],
    )
    assert store.results().collect()["stale"].all()
    assert get_metric(pipelines.probe(store, train="a", layers=2), "a->a") < 0.65
    assert not store.results().collect()["stale"].any()


def test_probing_does_not_modify_a_read_only_store(store, tmp_path, read_files):
    before = read_files(store.path)
    for path in (store.path, *store.path.rglob("*")):
        path.chmod(path.stat().st_mode & ~(stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH))
    results = pipelines.probe(store.path, train="a", out=tmp_path / "out")
    with pytest.warns(UserWarning, match="read-only"):
        assert pipelines.probe(store.path, train="a").equals(results)
    assert read_files(store.path) == before
    assert pl.read_parquet(tmp_path / "out" / "results.parquet").equals(results)


def test_a_saved_probe_scores_another_store_as_the_estimator_does(store, add_planted_dataset, tmp_path, run_cli):
    file = tmp_path / "truth.safetensors"
    pipelines.probe(store, train="a", test="shifted", save=file)
    texts = ["=SUM(A1)", *(f"new {i}" for i in range(1, ROW_COUNT))]
    other_store = add_planted_dataset(tmp_path / "other", "unlabelled", {"text": texts}, RESIDUALS["negated"])
    scores = pipelines.score(other_store, probe=file, out=tmp_path / "scores.csv")
    fitted = create_reference_probe().fit(RESIDUALS["a"][2], LABELS)
    np.testing.assert_allclose(scores["probability"], fitted.predict_proba(RESIDUALS["negated"][2])[:, 1], atol=2e-3)
    tensors = load_file(file)
    np.testing.assert_allclose(scores["score"], RESIDUALS["negated"][2] @ tensors["weights"] + tensors["bias"])
    assert pl.read_csv(tmp_path / "scores.csv")["text"][0] == "'=SUM(A1)"
    assert json.loads(run_cli("score", other_store.path, "--probe", file, "--json").out) == scores.to_dicts()

    other_model_store = add_planted_dataset(tmp_path / "foreign", "a", {"text": texts}, RESIDUALS["a"], model="another")
    with pytest.raises(InputError, match=r"trained on planted.*are of another"):
        pipelines.score(other_model_store, probe=file)
    with pytest.raises(InputError, match="not a saved probe"):
        pipelines.score(Store.open(other_store.path), probe=tmp_path / "scores.csv")


def test_a_centred_probe_scores_a_row_independently_of_the_selected_rows(store, tmp_path):
    pipelines.probe(store, train="a", layers=2, center=True, save=tmp_path / "probe")
    all_scores, positive_scores = (
        pipelines.score(store, probe=tmp_path / "probe", dataset="shifted", where=w) for w in (None, "label = 1")
    )
    assert (all_scores["predicted"].cast(int) == pl.Series(LABELS)).mean() > 0.8
    np.testing.assert_allclose(positive_scores["score"], all_scores["score"].to_numpy()[LABELS == 1])


def test_per_dataset_groups_apply_across_datasets_and_numeric_dtypes(add_planted_dataset, tmp_path):
    rng = np.random.default_rng(0)
    fingerprints, labels = rng.standard_normal((1, 60, 200)).repeat(2, axis=1), rng.integers(2, size=60).repeat(2)
    for name, ids in (("whole", np.arange(120) // 2), ("float", np.arange(120) // 2 * 1.0)):
        columns = {"text": [f"{name}{i}" for i in range(120)], "label": labels, "id": ids, "first": range(120)}
        store = add_planted_dataset(tmp_path, name, columns, fingerprints, group="id")
    results = pipelines.probe(store, train="whole", test="all", group="first")
    assert results.filter(analysis="linear-probe", metric="auc")["n"].to_list() == [120, 120]
    assert max(get_metric(results, "whole->whole", 0), get_metric(results, "whole->float", 0)) < 0.7


def test_a_result_uses_the_requested_top_k_even_if_more_logits_are_stored(add_planted_dataset, tmp_path):
    top = np.stack([np.full(ROW_COUNT, 5), 10 + LABELS], axis=1), np.tile([0.5, 0.2], (ROW_COUNT, 1))
    store = add_planted_dataset(
        tmp_path, "a", {"text": list(map(str, range(ROW_COUNT))), "label": LABELS}, RESIDUALS["a"], top
    )
    assert get_metric(pipelines.probe(store, features="top-k"), "a->a", None, "top-k-probe") == 1
    [dataset] = store.list_datasets()
    commits.add_dataset(store, replace(dataset, capture=replace(dataset.capture, top_k=1)), store.read_inputs(dataset))
    assert store.results().collect()["stale"].all()
    assert get_metric(pipelines.probe(store, features="top-k"), "a->a", None, "top-k-probe") == 0.5


def test_a_result_is_stale_once_other_activations_replace_dropped_ones(add_planted_dataset, tmp_path):
    columns = {"text": list(map(str, range(ROW_COUNT))), "label": LABELS}
    store = add_planted_dataset(tmp_path, "a", columns, RESIDUALS["a"])
    [dataset], state = store.list_datasets(), store.get_dataset_state(store.list_datasets()[0])
    pipelines.drop(store, dataset="a")
    add_planted_dataset(tmp_path, "b", columns, RESIDUALS["a"][:2])
    assert store.get_dataset_state(dataset) != state


def test_an_unusable_dataset_does_not_stop_the_others(store, add_planted_dataset, tmp_path):
    add_planted_dataset(store.path, "few", {"text": list("abcdef"), "label": LABELS[:6]}, RESIDUALS["a"][:, :6])
    with pytest.warns(UserWarning, match="few: not enough data"):
        assert set(pipelines.probe(store, layers=2)["dataset"]) == set(RESIDUALS)
    pipelines.probe(store, train="a", layers=2, save=tmp_path / "probe")
    pipelines.drop(store, dataset="few")
    with pytest.warns(UserWarning, match="few on planted: all 6 sequences are excluded"):
        assert set(pipelines.score(store, probe=tmp_path / "probe")["dataset"]) == set(RESIDUALS)
    with pytest.raises(InputError, match="not a scikit-learn classifier"):
        pipelines.probe(store, estimator=StandardScaler())
