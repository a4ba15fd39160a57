"""The concept probes on a store whose layers encode only names, noise, concepts, and concepts on one side."""

import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import f1_score, silhouette_score

from layertap import pipelines
from layertap.pipelines.analyses.concepts.analysis import ConceptsAnalysis
from layertap.pipelines.analyses.concepts.questions import answer_questions
from layertap.pipelines.analyses.concepts.results import build_comparison_table, read_concept_rows, split_results
from layertap.pipelines.analyses.concepts.section import _build_findings
from layertap.pipelines.config.concepts import ConceptsConfig
from layertap.pipelines.errors import InputError

NAMES, NOISE, CONCEPTS, BROKEN = range(4)


def get_row(rows, analysis, arm, layer=None, side="correct", scaling="raw", **filters):
    [row] = rows.filter(
        pl.col("side").fill_null(side) == side,
        pl.col("scaling").fill_null(scaling) == scaling,
        pl.col("layer") == layer if layer is not None else True,
        analysis=analysis,
        arm=arm,
        **filters,
    ).to_dicts()
    return row


def read_diverged_tokens(store, side):
    samples = store.samples().select("sequence_id", "label", "prompt_id", "names", "order", "domain", "values")
    return store.tokens().join(samples, on="sequence_id").filter("after_divergence", label=side).collect()


@pytest.mark.parametrize("scaling", ["raw", "standardized"])
@pytest.mark.parametrize(("analysis", "arm"), [("role-clusters", "roles"), ("category-clusters", "categories")])
def test_clusters_are_found_only_where_they_are_planted(planted_results, analysis, arm, scaling):
    rows = planted_results[1]
    assert get_row(rows, analysis, arm, CONCEPTS, scaling=scaling)["low"] > 0.3
    assert get_row(rows, analysis, arm, NOISE, scaling=scaling)["high"] < 0.02
    assert abs(get_row(rows, analysis, "shuffled", CONCEPTS, scaling=scaling)["value"]) < 0.1
    assert get_row(rows, analysis, arm, BROKEN, "gap", scaling)["low"] > 0.3
    assert abs(get_row(rows, analysis, arm, CONCEPTS, "gap", scaling)["value"]) < 0.02


def test_k_means_recovers_only_planted_roles(planted_results):
    actual, on_noise = (
        get_row(planted_results[1], "role-clusters", "k-means", n, metric="ari") for n in (CONCEPTS, NOISE)
    )
    assert actual["value"] > 0.99 and abs(on_noise["value"]) < 0.02


def test_invariance_distinguishes_roles_from_names(planted_results):
    def get_cosine(arm, layer):
        return get_row(planted_results[1], "invariance", arm, layer, scaling="standardized")["value"]

    assert [get_cosine("role-swap", NAMES), get_cosine("domain-swap", NAMES)] == pytest.approx([1, 1], abs=1e-5)
    assert get_cosine("rename", NAMES) < 0.3 and get_cosine("rename-minus-role-swap", NAMES) < -0.7
    assert get_cosine("rename", CONCEPTS) > 0.9 and get_cosine("rename-minus-role-swap", CONCEPTS) > 0.3
    assert get_cosine("unrelated", CONCEPTS) < 0.65
    assert all(abs(get_cosine(arm, NOISE)) < 0.08 for arm in ("rename", "role-swap", "domain-swap", "unrelated"))


def test_the_rename_cosine_matches_a_plain_loop(planted_results):
    store, rows = planted_results
    means = {}
    for key, mentions in (
        read_diverged_tokens(store, "incorrect")
        .drop_nulls("variable_role")
        .group_by("order", "domain", "values", "variable_role", "names", "variable")
    ):
        mean = store.residuals(mentions, CONCEPTS).mean(axis=0)
        means[key] = mean / np.linalg.norm(mean)
    cosines = [u @ v for a, u in means.items() for b, v in means.items() if a[:4] == b[:4] and a[5] < b[5]]
    actual = get_row(rows, "invariance", "rename", CONCEPTS, "incorrect")
    assert (actual["n"], actual["value"]) == (len(cosines), pytest.approx(np.mean(cosines), abs=1e-5))


def test_relations_are_decoded_only_where_they_are_planted(planted_results):
    def get_f1(arm, layer=None):
        return get_row(planted_results[1], "relation-probe", arm, layer)["value"]

    assert get_f1("relations", CONCEPTS) > 0.99 and get_f1("relations", NOISE) < 0.4
    assert (
        get_f1("relations", NAMES) == pytest.approx(get_f1("token-identity"), abs=0.01)
        and get_f1("token-identity") < 0.85
    )
    assert get_f1("control-task", NAMES) == 1 and get_f1("control-task", NOISE) < 0.45


def test_silhouette_and_f1_match_scikit_learn(planted_results):
    store, rows = planted_results
    mentions = read_diverged_tokens(store, "correct").drop_nulls("variable_role")
    for layer in range(4):
        expected = silhouette_score(store.residuals(mentions, layer).astype(np.float64), mentions["variable_role"])
        assert get_row(rows, "role-clusters", "roles", layer)["value"] == pytest.approx(expected, abs=1e-5)
        scores = store.details(rows["result"][0]).filter(arm="relations", side="incorrect", layer=layer)
        expected = f1_score(scores["target"], scores["predicted"], average="macro")
        assert get_row(rows, "relation-probe", "relations", layer, "incorrect")["value"] == pytest.approx(expected)


def test_the_correctness_probe_finds_the_layer_where_the_sides_differ(planted_results):
    def get_auc(arm, layer=None):
        return get_row(planted_results[1], "correctness-probe", arm, layer)

    assert get_auc("residuals", BROKEN)["value"] == get_auc("best-layer")["value"] == 1
    assert all(get_auc("residuals", n)["low"] < 0.5 < get_auc("residuals", n)["high"] for n in (NOISE, CONCEPTS))
    assert get_auc("length")["value"] == get_auc("log-probability")["value"] == 0.5


def test_verdicts_follow_the_planted_gap(plant_pairs, probe_concepts, planted_results, tmp_path):
    def list_verdicts(rows):
        return set(rows.filter(analysis="hypothesis").select("verdict", "layer").rows())

    assert list_verdicts(planted_results[1]) == {("supported", BROKEN)}
    assert "yes, at a margin of 0.05" in answer_questions(planted_results[1])[3].lines[0]
    unaffected = probe_concepts(plant_pairs(tmp_path), layers=[NAMES, CONCEPTS])
    assert {verdict for verdict, _ in list_verdicts(unaffected)} == {"rejected"}


def get_verdicts(rows):
    """Return the first sentence of each answer."""
    return [answer.lines[0].partition(": ")[2].partition(". ")[0] for answer in answer_questions(rows)]


def filter_layers(rows, *layers):
    is_summary = pl.col("layer").is_null() | pl.col("analysis").is_in(["hypothesis", "correctness-probe"])
    return rows.filter(is_summary | pl.col("layer").is_in(layers))


def replace_values(rows, where, **values):
    return rows.with_columns(pl.when(**where).then(pl.lit(v)).otherwise(name).alias(name) for name, v in values.items())


def test_verdicts_follow_the_included_layers(planted_results):
    assert get_verdicts(filter_layers(planted_results[1], NAMES, NOISE))[:3] == ["not shown", "not shown", "no"]
    assert get_verdicts(filter_layers(planted_results[1], NAMES, CONCEPTS))[:3] == ["yes", "yes", "yes"]
    assert not any(
        "layer 0" in answer.lines[0] for answer in answer_questions(filter_layers(planted_results[1], CONCEPTS))[:3]
    )


def test_the_role_verdict_requires_exceeding_layer_0_and_the_role_swap(planted_results):
    rows = filter_layers(planted_results[1], NAMES, CONCEPTS)
    assert get_verdicts(rows.filter(~pl.col("arm").str.contains("role-swap")))[1] == "at least in part"
    assert get_verdicts(replace_values(rows, {"arm": "rename-minus-role-swap"}, low=-0.1))[1] == "at least in part"
    assert get_verdicts(replace_values(rows, {"arm": "rename-minus-role-swap"}, low=-0.2, high=-0.1))[1] == "in part"
    # Names of one role with similar embeddings, whose similarity does not increase.
    assert get_verdicts(replace_values(rows, {"arm": "rename-minus-unrelated"}, low=0.3, high=0.4))[1] == "not shown"


def test_a_verdict_is_quoted_with_the_gap_that_decides_it(planted_results):
    where = {"analysis": "hypothesis", "scaling": "raw"}
    rows = replace_values(
        planted_results[1], {"analysis": "hypothesis", "arm": "relation-collapse"}, verdict="rejected"
    )
    assert (
        get_verdicts(replace_values(rows, where, verdict="rejected"))[3]
        == "no (standardized: yes), at a margin of 0.05"
    )

    [line] = answer_questions(replace_values(planted_results[1], where, layer=NOISE, value=0.9, low=0.0, high=1.8))[
        3
    ].lines
    deciding_gap = get_row(planted_results[1], "role-clusters", "roles", BROKEN, "gap")
    assert f"supported, with a largest gap of 0.900 [0.000, 1.800] at layer 1 and {deciding_gap['value']:.3f} [" in line
    assert "AUC of 1.00 [0.94, 1.00]," in line  # Wilson's interval for 60 of 60.


def test_few_pairs_get_no_verdict_and_a_comparison_needs_two_models(plant_pairs, probe_concepts, tmp_path):
    store = plant_pairs(tmp_path, domains=2, values=1)
    hypotheses = probe_concepts(store, layers=BROKEN).filter(analysis="hypothesis")
    assert set(hypotheses.select("verdict", "flag").rows()) == {(None, "no verdict: 20 pairs, fewer than 30")}
    assert get_verdicts(read_concept_rows(store))[:3] == ["no verdict: 20 pairs, fewer than 30"] * 3
    assert "needs two models" in pipelines.concept_answers(store)[4].lines[0]

    probe_concepts(plant_pairs(tmp_path, domains=2, values=1, name="larger"), "larger", layers=BROKEN)
    [comparison] = pipelines.concept_answers(store)[4].lines
    assert comparison.startswith(
        "farmer: no verdict, as no question is decided for two models. This compares planted (20 pairs) and larger"
    )
    table = build_comparison_table(read_concept_rows(store))
    assert table.filter(source="this store")["model"].to_list() == ["planted", "larger"] and len(table) == 8

    # Results with other settings are excluded.
    all_tokens = probe_concepts(store, layers=BROKEN, tokens="all")
    assert read_concept_rows(store)["model"].unique().to_list() == ["planted"]
    assert get_row(all_tokens, "category-clusters", "categories")["n"] == 20 * 39


def test_the_model_comparison_counts_the_verdicts_that_agree(planted_results):
    other = filter_layers(planted_results[1], NAMES, NOISE).with_columns(model=pl.lit("other"))
    [comparison] = answer_questions(pl.concat([filter_layers(planted_results[1], NAMES, CONCEPTS), other]))[4].lines
    assert (
        comparison.startswith("farmer: 1 of 4 verdicts agree.")
        and "Clusters: yes for planted; no for other" in comparison
    )


def test_the_model_comparison_ignores_an_undecided_verdict(planted_results):
    decided = filter_layers(planted_results[1], NAMES, CONCEPTS)
    wide_bounds = {
        bound: pl.when(analysis="role-clusters").then(value).otherwise(bound)
        for bound, value in (("low", -1.0), ("high", 1.0))
    }
    undecided = decided.with_columns(model=pl.lit("noisy"), **wide_bounds)
    [comparison] = answer_questions(pl.concat([decided, undecided]))[4].lines
    assert (
        comparison.startswith("farmer: 3 of 3 verdicts agree.") and "yes for planted; undecided for noisy" in comparison
    )
    [comparison] = answer_questions(pl.concat([decided.with_columns(**wide_bounds), undecided]))[4].lines
    assert comparison.startswith("farmer: 3 of 3 verdicts agree.") and "Clusters: undecided for each" in comparison


def test_ten_pairs_report_why_there_is_no_verdict(plant_pairs, probe_concepts, tmp_path):
    rows = probe_concepts(store := plant_pairs(tmp_path, domains=1, values=1), layers=CONCEPTS)
    assert rows["verdict"].is_null().all()
    assert (
        all(text.startswith("no verdict") for text in get_verdicts(rows)[:3])
        and "not enough data" in get_verdicts(rows)[5]
    )
    pipelines.report(store)
    assert "no verdict: 10 pairs" in (tmp_path / "report.html").read_text()


def test_shared_tokens_are_excluded_by_default(planted_results):
    assert get_row(planted_results[1], "category-clusters", "categories", NOISE)["n"] == 2000
    scores = planted_results[0].details(planted_results[1]["result"][0]).filter(arm="categories")
    assert scores["position"].min() == 2
    assert scores.group_by("sequence_id", "position").len()["len"].unique().to_list() == [4 * 2]


def test_too_few_pairs_raise_an_error(plant_pairs, probe_concepts, tmp_path):
    store = plant_pairs(tmp_path, domains=1, values=1)
    with pytest.warns(UserWarning):
        pipelines.relabel(store, regex="nothing")
    with pytest.raises(InputError, match="0 matched pairs"):
        probe_concepts(store)


@pytest.mark.parametrize(
    ("capture", "message"),
    [({"sites": ["mlp_output"]}, "site=residual is not captured"), ({"positions": "completion"}, "positions to all")],
)
def test_missing_residuals_or_positions_are_rejected(planted_results, capture, message):
    [dataset] = planted_results[0].list_datasets()
    datasets = {dataset.name: replace(dataset, capture=replace(dataset.capture, **capture))}
    with pytest.raises(InputError, match=message):
        ConceptsAnalysis().plan_jobs(ConceptsConfig(), planted_results[0], datasets)


def test_the_annotation_is_recomputed_offline_and_can_be_probed(plant_pairs, probe_concepts, tmp_path, run_cli):
    store = plant_pairs(tmp_path / "store", domains=2, values=1)
    probe_concepts(store, layers=CONCEPTS)
    actual = pipelines.probe(store, target="variable_role", pool="none", layers=CONCEPTS, resamples=100)
    assert actual.filter(analysis="linear-probe", metric="macro-f1")["value"].item() > 0.99
    assert "use --pool none" in run_cli("probe", store.path, "--target", "relation").err

    definition = json.loads(json.dumps(store.list_datasets()[0].problem))
    del definition["relations"]["bound"]
    (edited := tmp_path / "edited.yaml").write_text(json.dumps(definition))
    assert (
        "area-eq" in (output := run_cli("annotate", store.path, "--problem", edited)).out and "bound" not in output.out
    )
    assert store.results().collect()["stale"].all() and pipelines.concept_answers(store) == []
    # Annotating with the dataset's unedited problem keeps the edited annotation.
    rerun = probe_concepts(store, layers=CONCEPTS)
    assert get_row(rerun, "relation-probe", "relations")["classes"] == ["area-eq", "perimeter-eq"]
    assert "other roles or names" in run_cli("annotate", store.path, "--problem", "ball").err


@pytest.mark.parametrize(("pair_count", "expected"), [(29, "at least in part"), (30, "yes")])
def test_the_role_swap_decides_a_verdict_only_with_30_pairs(planted_results, pair_count, expected):
    rows = filter_layers(planted_results[1], NAMES, CONCEPTS)
    assert get_verdicts(replace_values(rows, {"arm": "rename-minus-role-swap"}, groups=pair_count))[1] == expected


def test_a_dataset_name_may_be_a_prefix_of_another(planted_results):
    names = ["ball", "ball-hard"]
    rows = pl.concat(planted_results[1].with_columns(dataset=pl.lit(name)) for name in names)
    comparison = _build_findings(rows, dict(zip(names, split_results(rows), strict=True)))[4]
    assert [answer.subject for answer in comparison.answers] == names


def test_score_keeps_a_filter_on_the_annotation_of_a_problem(plant_pairs, tmp_path):
    store, path = plant_pairs(tmp_path / "store", domains=2, values=1), tmp_path / "probe"
    pipelines.annotate(store)
    options = {"target": "variable_role", "pool": "none", "layers": CONCEPTS, "resamples": 100}
    pipelines.probe(store, where="category = 'variable'", save=path, **options)
    assert len(pipelines.score(store, probe=path)) == len(store.tokens().filter(category="variable").collect())


def test_exporting_unlabelled_samples_suggests_merge(plant_pairs, tmp_path, run_cli):
    store, path = plant_pairs(tmp_path / "store", domains=1, values=1), tmp_path / "all.csv"
    assert "--merge" not in run_cli("export-samples", store.path, path).out
    pl.read_csv(path).head(2).with_columns(label=pl.Series(["correct", "incorrect"])).write_csv(path)
    assert run_cli("relabel", store.path, "--labels", path).code == 0
    assert run_cli("export-samples", store.path, tmp_path / "rest.csv", "--unlabelled").out.split()[-1] == "--merge"
