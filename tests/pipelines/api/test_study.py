"""Study files: reading them, checking them, and running the built-in one on a tiny model."""

import hashlib
import json

import polars as pl
import pytest

from layertap import pipelines
from layertap.pipelines import InputError
from layertap.pipelines.api.study_files import list_builtin_studies, load_study, parse_assignment
from layertap.store import Store


@pytest.mark.parametrize("name", list_builtin_studies())
def test_init_writes_the_built_in_study_and_never_overwrites(name, tmp_path):
    file = pipelines.init(name, tmp_path / "study.yaml")
    assert load_study(file, {}) == load_study(name, {})
    with pytest.raises(InputError, match="already exists"):
        pipelines.init(name, file)


def test_set_overrides_nested_settings_and_keeps_text_verbatim():
    assignments = ["top-k=9", "framings=[raw, chat]", "analyses.0.splits=3", "instruction=[No]: 007", "layers=1-2"]
    study = load_study("error-awareness", dict(map(parse_assignment, assignments)))
    assert (study.top_k, study.framings, study.analyses[0].splits) == (9, ["raw", "chat"], 3)
    assert (study.instruction, study.layers) == ("[No]: 007", [1, 2])


@pytest.mark.parametrize("sites", ["mlp_output, residual", ["mlp_output", "residual"], ["residual,mlp_output"] * 2])
def test_sites_have_one_canonical_form(sites):
    assert load_study("error-awareness", {"sites": sites}).sites == ["residual", "mlp_output"]


@pytest.mark.parametrize(
    ("extra_lines", "message"),
    [
        ("temprature: 1", "no setting 'temprature'; did you mean 'temperature'"),
        ("top_p: 2", "top_p: Input should be less than or equal to 1, not 2"),
        ("k: 2\nk: 3", "line 4: this is not valid YAML .'k' is set twice"),
        ("k: [", "not valid YAML"),
        ("k: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("analyses: [{kind: token-probe, split: 3}]", "analyses.0: there is no setting 'split'; did you mean 'splits'"),
        ("analyses: [{kind: linear-probe, target: truth}]", "no column 'truth'"),
        ("analyses: [{kind: linear-probe, test: capital}]", "no dataset 'capital'; there are capitals"),
        ("analyses: [{kind: linear-probe, layers: 7}]", r"layers=\[7\]"),
        ("analyses: [{kind: probe}]", "analyses.0: expected a mapping with a `kind` of token-probe, "),
        ("top_k: 0\nanalyses: [{kind: token-probe}]", "reads logits"),
        ("sites: mlp", "sites.0: Input should be 'residual', "),
        ("framings: chat", "need a user's turn"),
    ],
)
def test_an_invalid_study_is_rejected_before_a_model_runs(tiny_model, tmp_path, extra_lines, message):
    (file := tmp_path / "study.yaml").write_text(
        f"models: {tiny_model}\ndatasets: [{{builtin: capitals}}]\n{extra_lines}"
    )
    with pytest.raises(InputError, match=message):
        pipelines.run(file, store=tmp_path / "store")
    assert not (tmp_path / "store").exists()


def test_the_built_in_study_runs_in_both_framings_with_an_input_file(
    tiny_model, tmp_path, run_cli, forbid_model_loading, read_files
):
    claims = pl.DataFrame({"claim": [f"Claim {i}." for i in range(120)], "label": ["yes", "no"] * 60})
    claims.write_csv(tmp_path / "claims.csv")
    file = pipelines.init("error-awareness", tmp_path / "study.yaml")
    file.write_text(
        file.read_text().replace(
            "  # - {file: statements.csv, text: statement, group: topic}", "  - {file: claims.csv, text: claim}"
        )
    )
    command = ["run", file, "--model", tiny_model, "--store", tmp_path / "store", "--set=framings=[raw, chat]"]
    command += ["--set=analyses.0.splits=2", "--set=analyses.0.resamples=100", "--set=analyses.1.resamples=100"]
    process = run_cli(*command)
    assert process.code == 0
    assert "token probe, raw and chat framing" in process.out

    store = Store.open(tmp_path / "store")
    tokens = store.read_vocabulary(tiny_model)["token"]
    prompts = [
        "".join(tokens.gather(store.sequences(dataset=name).collect()["token_ids"][0]))
        for name in ("claims", "claims.chat")
    ]
    instruction = "Finish the statement by writing only a period."
    assert prompts[0] == f"<s>{instruction} Claim 0"
    assert prompts[1].endswith(f"<turn>user\n{instruction}</s>\n<turn>assistant\nClaim 0")
    [study_record] = [record["study"] for record in store.log.records("study")]
    assert (
        study_record["data"]["claims"]["sha256"] == hashlib.sha256((tmp_path / "claims.csv").read_bytes()).hexdigest()
    )
    assert study_record["models"][tiny_model]["revision"] == store.get_model(tiny_model).revision
    assert {"torch", "transformers"} <= set(study_record["libraries"])

    forbid_model_loading()
    files_before = read_files(store.path)
    rows = pl.DataFrame(json.loads(run_cli(*command, "--json").out), infer_schema_length=None).filter(metric="auc")
    assert read_files(store.path) == files_before
    names = ("arithmetic", "capitals", "hard_capitals", "claims")
    arms = {(f"{train}->{test}", framing) for train in names for test in names for framing in ("raw", "chat")}
    for analysis, count in (("token-probe", 1), ("linear-probe", 3), ("mass-mean-probe", 3)):
        assert sorted(rows.filter(analysis=analysis).select("arm", "framing").rows()) == sorted([*arms] * count)


@pytest.mark.parametrize(
    ("labels", "message"),
    [(["honest", "lie"] * 20, r"needs the labels 1 \(true\) and 0"), ([1, 0] * 9, "class 0 has 9")],
)
def test_labels_that_the_token_probe_cannot_use_are_rejected_before_a_model_runs(tiny_model, tmp_path, labels, message):
    pl.DataFrame({"text": list(map(str, range(len(labels)))), "label": labels}).write_csv(
        file := tmp_path / "claims.csv"
    )
    with pytest.raises(InputError, match=message):
        pipelines.run(
            "error-awareness", model=tiny_model, store=tmp_path / "s", datasets=[{"file": file, "text": "text"}]
        )
    assert not (tmp_path / "s").exists()


def test_the_status_of_a_run_includes_its_recomputed_results(tiny_model, tmp_path):
    study = {"datasets": [{"file": "claims.csv", "text": "claim"}], "analyses": [{"kind": "linear-probe"}]}
    (tmp_path / "study.yaml").write_text(json.dumps(study))
    for row_count in (40, 60):
        claims = pl.DataFrame({"claim": [f"Claim {i}." for i in range(row_count)], "label": [0, 1] * (row_count // 2)})
        claims.write_csv(tmp_path / "claims.csv")
        outcome = pipelines.run(tmp_path / "study.yaml", model=tiny_model, store=tmp_path / "store")
    assert outcome.status.select("results", "stale_results").row(0) == (1, 0)
