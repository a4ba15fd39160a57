"""The concept study end to end, on a user-defined problem."""

import json
import re
from pathlib import Path

import polars as pl
import pytest

from layertap import pipelines
from layertap.pipelines.analyses.concepts.name_bias import measure_name_bias
from layertap.pipelines.api.study_files import load_study
from layertap.pipelines.config.concepts import ConceptsConfig
from layertap.pipelines.datasets.problems import load_problem
from layertap.store import Store

# The tiny model answers 3 or 4. Only this problem's tolerance makes 3 correct.
PROBLEM = """
domains:
  car: "A car goes {distance} = {meters} m in 1 s. Find {speed}."
  boat: "A boat goes {distance} = {meters} m in 1 s. Find {speed}."
  sled: "A sled goes {distance} = {meters} m in 1 s. Find {speed}."
  kite: "A kite goes {distance} = {meters} m in 1 s. Find {speed}."
names: [{speed: v, distance: d}, {speed: u, distance: x}]
swap: [speed, distance]
values: [{meters: 3.1}, {meters: 2.9}, {meters: 3.2}]
gold: meters
tolerance: 0.1
"""


@pytest.fixture(scope="module")
def study(tiny_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    (directory / "pace.yaml").write_text(PROBLEM)
    settings = {"models": [tiny_model], "datasets": [{"problem": "pace.yaml"}], "temperature": 1, "max_new_tokens": 24}
    settings |= {"k": 12, "until_pair": True, "analyses": [{"kind": "concept-probes", "tokens": "all"}]}
    (directory / "study.yaml").write_text(json.dumps(settings))
    return directory / "study.yaml"


def test_a_users_problem_gets_the_six_answers(study, tmp_path, run_cli, forbid_model_loading):
    output = run_cli("run", study, "--store", tmp_path)
    assert output.code == 0 and re.search(r"expect 192 to 576 samples .* GB .* min", " ".join(output.err.split()))
    assert re.findall(r"^(\d)\. ", output.out, re.M) == list("123456")
    assert "needs two models" in " ".join(output.out.split())

    store = Store.open(tmp_path)
    samples = store.samples().collect()
    assert set(samples.drop_nulls("answer").select("answer", "label").rows()) == {(3, "correct"), (4, "incorrect")}
    results = store.results().collect()
    assert results["pairs"].unique().item() == samples["in_pair"].sum() // 2 >= 30
    # The problem declares no relations, which the flag reports.
    assert "there are none" in results.filter(analysis="relation-probe")["flag"].item()
    assert results.filter(analysis="hypothesis", arm="binding-failure")["verdict"].to_list() == ["rejected"] * 2
    # Draws after the first round depend on the outcome, and are excluded from the accuracy.
    first_round = samples.filter(pl.col("sample") < 4, names="v, d")
    accuracy = results.filter(analysis="name-bias", arm="v, d", metric="accuracy")
    assert accuracy.select("value", "n").row(0) == (pytest.approx((first_round["label"] == "correct").mean()), 96)

    mentions = store.tokens().join(store.samples().select("sequence_id", "order"), on="sequence_id")
    roles = mentions.filter(variable="v").select("order", "variable_role").unique().collect()
    assert set(roles.rows()) == {("usual", "speed"), ("swapped", "distance")}

    forbid_model_loading()
    rerun = run_cli("run", study, "--store", tmp_path)
    assert rerun.out == output.out and "expect" not in rerun.err
    pipelines.relabel(tmp_path, builtin=True)
    assert Store.open(tmp_path).samples().collect()["label"].equals(samples["label"])
    with pytest.warns(UserWarning):
        pipelines.relabel(tmp_path, tolerance=0.001)
    assert "correct" not in Store.open(tmp_path).samples().collect()["label"]


def test_the_manuals_problem_can_be_run(tiny_model, tmp_path):
    page = (Path(__file__).parents[4] / "docs" / "problems.md").read_text()
    (problem_file := tmp_path / "problem.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.S)[1])
    datasets = [{"problem": str(problem_file), "domains": 1, "values": 1}]
    with pytest.warns(UserWarning):  # The tiny model cannot solve it.
        output = pipelines.run(
            "concept-probing", store=tmp_path / "store", models=tiny_model, datasets=datasets, analyses=[], k=2,
            max_new_tokens=4, framings="raw",
        )  # fmt: skip
    assert set(output.store.samples().collect()["prompt"]) == set(load_problem(problem_file).build_grid(1, 1)["prompt"])


def test_the_papers_study_has_its_models_problems_and_protocol():
    study = load_study("concept-probing-paper", {})
    assert len(study.models) * len(study.datasets) == 6
    assert (study.k, study.temperature, study.top_p, study.max_new_tokens) == (32, 0.7, 0.95, 512)
    assert not study.until_pair and [analysis.tokens for analysis in study.analyses] == ["all", "diverged"]
    problems = [(load_problem(d.problem), d) for d in study.datasets]
    assert [(len(p.build_grid(d.domains, d.values)), p.tolerance) for p, d in problems] == [(200, 0.01), (200, 0.02)]


@pytest.mark.filterwarnings("ignore:.*pairs are fewer than the minimum")
@pytest.mark.parametrize("biased", [False, True])
def test_name_bias_is_found_only_where_it_is_planted(plant_pairs, tmp_path, biased):
    store = plant_pairs(tmp_path / "store")
    (tmp_path / "labeler.py").write_text(
        "import random\n"
        "def label(text, prompt):\n"
        f"    probability = 0.05 if {biased} and 'side1' in prompt else 0.7\n"
        "    return 'correct' if random.Random(prompt + text).random() < probability else 'incorrect'\n"
    )
    pipelines.relabel(store, labeler=f"{tmp_path}/labeler.py:label")
    rows = list(measure_name_bias(store, store.list_datasets()[0], ConceptsConfig()))
    assert (rows[-1]["value"] < 0.01) if biased else (rows[-1]["value"] > 0.05)
    assert [row["arm"] for row in rows[:5] if row["high"] < 0.4] == ["side1, side2, A, P"] * biased
