"""The lens and patching on a model whose third block makes the error."""

import json
import re
import runpy
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from transformers import AutoModelForCausalLM

from layertap import pipelines
from layertap.pipelines import InputError
from layertap.pipelines.analyses.answer_pairs.selection import find_pairs
from layertap.pipelines.analyses.patching.analysis import select_cases
from layertap.pipelines.analyses.patching.runs import Patcher
from layertap.pipelines.analyses.registry import load_analysis
from layertap.pipelines.config.logit_lens import LogitLensConfig
from layertap.pipelines.config.patching import PatchingConfig
from layertap.pipelines.datasets.models import resolve_stored_model
from layertap.store import Steering, Store


def get_values(outcome, analysis, arm, metric):
    return outcome.results.filter(analysis=analysis, arm=arm, metric=metric).sort("layer")["value"].to_list()


def read_details(outcome, analysis, table="scores"):
    return outcome.store.details(outcome.results.filter(analysis=analysis)["result"][0], table)


def find_final_pairs(store):
    [dataset] = store.list_datasets()
    return find_pairs(store, dataset, resolve_stored_model(store, dataset), "final", PatchingConfig())[0]


def test_the_lens_finds_the_planted_layer(faulty_study):
    for suffix in ("", "-first"):
        assert get_values(faulty_study, "lens", "incorrect" + suffix, "takeover-layer") == [3]
        assert get_values(faulty_study, "lens", "incorrect" + suffix, "lead-rate") == [0, 0, 0, 1, 1, 1]
        assert get_values(faulty_study, "lens", "incorrect" + suffix, "wrong-rank") == [2, 1, 1, 1]
        assert get_values(faulty_study, "lens", "incorrect" + suffix, "takeover-gap") == [3]
        assert get_values(faulty_study, "lens", "incorrect" + suffix, "overturned-rate") == [1]
        assert get_values(faulty_study, "lens", "correct" + suffix, "gold-rank") == [1, 1, 1, 1]
        assert get_values(faulty_study, "lens", "correct" + suffix, "overturned-rate") == [0]
    assert get_values(faulty_study, "lens", "incorrect-first", "repeat-rate") == [1]
    assert get_values(faulty_study, "lens", "check", "logit-error")[0] < 1e-4
    assert set(read_details(faulty_study, "lens", "left_out")["reason"]) == {"a number is not in plain digits"}


def test_the_lens_scores_match_transformers(faulty_study, faulty_model):
    module = AutoModelForCausalLM.from_pretrained(faulty_model).requires_grad_(False)
    tokens = dict(faulty_study.store.samples().select("sequence_id", "token_ids").collect().rows())
    for row in read_details(faulty_study, "lens").filter(pl.col("layer").is_in([2, 4])).iter_rows(named=True):
        token_ids = tokens[row["sequence_id"]]
        residual = module(torch.tensor([token_ids[: row["position"] + 1]]), output_hidden_states=True).hidden_states
        logits = module.lm_head(module.model.norm(residual[row["layer"]][0, -1]))
        emitted, other = ("gold", "wrong") if row["arm"].startswith("correct") else ("wrong", "gold")
        assert row[f"{emitted}_token"] == token_ids[row["position"] + 1]
        margin = logits[row[f"{emitted}_token"]] - logits[row[f"{other}_token"]]
        assert row["margin"] == pytest.approx(margin.item(), abs=1e-3)
        for name in ("gold", "wrong"):
            assert row[f"{name}_rank"] == logits.argsort(descending=True).tolist().index(row[f"{name}_token"]) + 1
            assert row[f"{name}_probability"] == pytest.approx(logits.softmax(0)[row[f"{name}_token"]].item(), rel=1e-3)


def test_patching_finds_the_planted_layer_and_the_controls_do_not(faulty_study):
    for arm in ("correct", "reverse"):
        assert get_values(faulty_study, "patch", arm, "flip-rate") == [0, 0, 0, 1, 1, 1]
        assert get_values(faulty_study, "patch", arm, "onset-layer") == [3]
        assert get_values(faulty_study, "patch", arm, "recovered") == pytest.approx([0, 0, 0, 1, 1, 1], abs=0.03)
    assert get_values(faulty_study, "patch", "own", "changed-rate") == [0] * 6
    assert get_values(faulty_study, "patch", "own", "rounding")[0] < 1e-4
    assert get_values(faulty_study, "patch", "other-prompt", "flip-rate") == [0] * 6
    assert get_values(faulty_study, "patch", "other-prompt", "changed-rate") == [1] * 6
    assert max(get_values(faulty_study, "patch", "random", "flip-rate")) < 0.4
    assert [get_values(faulty_study, "patch", "unpatched", metric) for metric in ("right-rate", "same-rate")] == [
        [0],
        [1],
    ]
    assert set(faulty_study.results.filter("trivial")["layer"]) == {5}
    assert set(read_details(faulty_study, "patch").filter(arm="correct", layer=3)["text"]) == {"25. ", "36. "}


def test_a_random_vector_has_its_donors_norm_and_an_independent_seed(faulty_study):
    first, second = select_cases(find_final_pairs(faulty_study.store), 0.01, PatchingConfig())[:2]

    def get_vectors(case, layers, seed=0):
        config = PatchingConfig(layers=layers, seed=seed)
        patches = Patcher(faulty_study.store, *faulty_study.store.list_datasets(), config).build_runs(case)[0].patches
        return np.stack([patch.vectors for patch in patches]).reshape(4, len(layers), -1, 48)

    correct, *_, random = get_vectors(first, [1, 4])
    np.testing.assert_allclose(np.linalg.norm(random, axis=2), np.linalg.norm(correct, axis=2), rtol=1e-5)
    assert np.array_equal(get_vectors(first, [4])[3, 0], random[1])
    for other in (get_vectors(first, [4], seed=1), get_vectors(second, [4])):
        assert abs(np.corrcoef(other[3].ravel(), random[1].ravel())[0, 1]) < 0.5


def test_the_pair_limit_is_seeded_and_nested_and_control_donors_have_other_answers(faulty_study):
    pairs = find_final_pairs(faulty_study.store)

    def select_prompt_ids(candidates=pairs, **settings):
        return {case.pair.prompt_id for case in select_cases(candidates, 0.01, PatchingConfig(**settings))}

    assert len(select_prompt_ids(pairs=5)) == 5
    assert select_prompt_ids(pairs=5) == select_prompt_ids(pairs[::-1], pairs=5) != select_prompt_ids(pairs=5, seed=1)
    assert select_prompt_ids(pairs=5) < select_prompt_ids(pairs=8) < select_prompt_ids() == select_prompt_ids(pairs=99)
    assert all(case.control_donor.number != case.pair.gold for case in select_cases(pairs, 0.01, PatchingConfig()))
    assert not any(
        case.control_donor for case in select_cases([p for p in pairs if p.gold == 25], 0.01, PatchingConfig())
    )


def test_the_commands_print_the_stored_results_without_a_model(faulty_study, run_cli, forbid_model_loading):
    forbid_model_loading()
    lens, patch = run_cli("lens", faulty_study.store.path), run_cli("patch", faulty_study.store.path)
    assert "the wrong token takes over at layer 3 [3, 3] of 5" in lens.out
    assert "flip from layer 3 [3, 3]" in patch.out
    assert "At layer 3, the other-prompt control changes the answer in 100%" in patch.out
    assert "5 (trivial)" in patch.out
    assert all("a number is not in plain digits (1)" in output.out for output in (lens, patch))
    assert (
        json.loads(run_cli("patch", faulty_study.store.path, "--json").out)
        == faulty_study.results.filter(analysis="patch").to_dicts()
    )


def test_only_the_faulty_attention_flips_the_answer_and_three_pairs_give_no_estimates(faulty_study, run_cli, tmp_path):
    shutil.copytree(faulty_study.store.path, tmp_path / "store")
    output = run_cli("patch", tmp_path / "store", "--site", "first,attention_output", "--pairs", 3, "--layers", "2-5")
    assert "not enough data: 3 groups" in output.out
    store = Store.open(tmp_path / "store")
    rows = store.results().filter(analysis="patch", site="first").collect()
    assert rows.filter(pl.col("metric") != "rounding")["value"].count() == 0
    scores = store.details(rows["result"][0]).filter(arm="correct")
    assert scores.select("layer", "hit", "position").rows() == [(layer, layer == 3, 9) for layer in range(2, 6)] * 3
    assert set(rows["activation_site"]) == {"attention_output"} and not rows["trivial"].any()


@pytest.mark.parametrize(
    ("site", "expected"),
    [("residual", "final"), ("first,residual", "first"), ("mlp_output", "final,mlp_output"), (["first"], "first")],
)
def test_equivalent_sites_have_one_key(site, expected):
    assert PatchingConfig(site=site).model_dump()["site"] == expected


def test_runs_read_their_prefix_from_the_store(faulty_study):
    store, config = faulty_study.store, PatchingConfig()
    case = select_cases(find_final_pairs(store), 0.01, config)[0]
    run = Patcher(store, *store.list_datasets(), config).build_runs(case)[0]
    rows = store.tokens().filter(sequence_id=case.pair.incorrect.sequence_id).collect().head(len(run.tokens))
    np.testing.assert_array_equal(run.read_residuals(2), store.residuals(rows, 2))


def test_pairs_need_the_answer_positions_but_not_the_prefix(faulty_study, monkeypatch):
    tokens = faulty_study.store.tokens()
    monkeypatch.setattr(Store, "tokens", lambda *_: tokens.filter(~pl.col("is_prompt")))
    assert [pair.is_prefix_captured for pair in find_final_pairs(faulty_study.store)] == [False] * 12
    monkeypatch.setattr(Store, "tokens", lambda *_: tokens.filter("is_last"))
    with pytest.raises(InputError, match=r"position is not captured \(12\).*capture with --positions all"):
        pipelines.lens(faulty_study.store, seed=1)


def test_steered_datasets_and_missing_residuals_are_rejected(faulty_study):
    [dataset] = faulty_study.store.list_datasets()
    steered = replace(dataset, steering=Steering("key", 1, 4.0, "all", "sweep", False, "raw"))
    without_residuals = replace(dataset, capture=replace(dataset.capture, sites=["mlp_output"]))
    for config, candidate, message in [
        (PatchingConfig(), steered, "sums is steered"),
        (LogitLensConfig(), without_residuals, "site=residual is not captured"),
    ]:
        with pytest.raises(InputError, match=message):
            load_analysis(config.kind).plan_jobs(config, faulty_study.store, {"sums": candidate})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["lens", "--layers", "9"], "layers=[9] are not captured"),
        (["lens", "--layers", "late"], "'late' is not a layer index or range"),
        (["patch", "--site", "middle"], "site: expected one of residual, attention_output, mlp_output"),
        (["patch", "--site", "first,final"], "not 'first,final'"),
        (["patch", "--site", "mlp_output"], "site=mlp_output is not captured"),
        (["patch", "--site", "attention_output", "--layers", "0"], "layers=[0] are not captured"),
        (["patch", "--pairs", "0"], "pairs: Input should be greater than or equal to 1"),
        (["patch", "--group", "topic"], "topic"),
        (["lens", "--dataset", "other"], "has no dataset 'other'"),
    ],
)
def test_invalid_input_prints_a_one_line_error(arguments, message, faulty_study, run_cli, forbid_model_loading):
    forbid_model_loading()
    output = run_cli(arguments[0], faulty_study.store.path, *arguments[1:])
    assert (output.code, output.err.count("\n")) == (1, 1)
    assert message in output.err


def test_texts_and_an_edited_model_are_rejected(faulty_study, faulty_model, add_planted_dataset, tmp_path, monkeypatch):
    store = add_planted_dataset(tmp_path, "cities", {"text": ["a", "b"]}, np.zeros((2, 2, 4)))
    with pytest.raises(InputError, match="cities contains texts"):
        pipelines.lens(store)
    monkeypatch.setattr("layertap.pipelines.datasets.models._hash_file_metadata", lambda _: "later")
    monkeypatch.setattr("layertap.pipelines.datasets.models._hash_file_contents", lambda _: "edited")
    with pytest.raises(InputError, match="with different weights"):
        pipelines.lens(faulty_study.store, layers="all")


def test_the_benchmarks_reference_decodes_the_same_tokens(faulty_study, faulty_model, monkeypatch, capsys):
    monkeypatch.setattr(
        sys, "argv", ["patching.py", str(faulty_study.store.path), "--model", faulty_model, "--pairs", "1"]
    )
    runpy.run_path(str(Path(__file__).parents[4] / "benchmarks" / "patching.py"), run_name="__main__")
    error = re.search(r"32 of 32 decode the same tokens.* differ by (\S+)", capsys.readouterr().out)
    assert error and float(error[1]) < 1e-3
