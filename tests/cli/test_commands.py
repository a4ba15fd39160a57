"""The output and the error messages of the commands."""

import json
import os
import subprocess
import sys
from datetime import date

import numpy as np
import polars as pl
import pytest

from layertap.cli.output.console import print_json
from layertap.cli.terminal import TerminalProgress


@pytest.fixture
def store(add_planted_dataset, tmp_path):
    columns = {"text": [f"[red]\x1b[2J{i}" for i in range(60)], "label": np.arange(60) % 2, "same": [1] * 60}
    return add_planted_dataset(
        tmp_path / "store", "notes", columns, np.random.default_rng(0).standard_normal((2, 60, 4))
    ).path


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("probe {store} --target lable", "no column 'lable' (did you mean 'label'?)"),
        ("probe {store} --group city", "no column 'city'"),
        ("probe {store} --out s3://bucket/results", "--out takes a local directory"),
        ("probe {store} --target same", "a probe needs two classes"),
        ("probe {store} --layers 5", "layers=[5] were not captured"),
        ("probe {store} --layers -1", "is not a layer index or range"),
        ("probe {store} --train note", "no dataset 'note'; there are notes"),
        ("probe {store} --model gpt", "no model 'gpt'; it has planted"),
        ("probe {store} --where label=yes", "names 'yes', which is not a column"),
        ("probe {store} --where label=", "is not a SQL condition"),
        ("probe {store} --where text+1", "cannot be applied"),
        ("probe {store} --where label=5", "no captured rows match"),
        ("probe {store} --set fold=3", "did you mean 'folds'"),
        ("probe {store}/nothing", "is not a layertap store"),
        ("probe {store} --set folds=many", "folds: Input should be a valid integer"),
        ("probe {store} --pool max", "pool: Input should be 'last', 'mean' or 'none'"),
        ("status {store}/nothing", "is not a layertap store"),
        ("status {questions}", "is not a layertap store"),
        ("report {store}/log", "is not a layertap store"),
        ("report {store} --out {questions}/output", "Not a directory"),
        ("run error-awareness --set temprature=1", "did you mean 'temperature'"),
        ("run error-awareness --set analyses.7.seed=1", "there is no setting 'analyses.7.seed'"),
        ("capture {questions} --text question --model ./no/directory --store {store}", "nor a hub id"),
        ("capture {questions} --text question --model m --store {store} --layers x", "is not a layer index or range"),
        ("capture {questions} --text question --model ./no/directory --store {questions}", "questions.csv"),
        ("relabel {store}", "has no samples"),
        ("relabel {store} --restore 4", "no label version 4"),
        ("drop {store}", "specify what to drop"),
        ("drop {store} --dataset notes", "add --yes"),
        ("run nothing", "neither a file nor a built-in study (concept-probing, "),
        ("capture {store}.csv --text x --model m --store {store}", "No such file"),
        ("capture {questions} --text questoin --model m --store {store}", "did you mean 'question'"),
        (
            "sample {questions} --prompt answer --gold question --answer-type number --model m --store {store}",
            "line 2: the gold answer",
        ),
        ("sample {questions} --prompt question --gold answer --model m --regex (", "not a valid regular expression"),
    ],
)
def test_invalid_input_prints_one_line_and_changes_nothing(
    run_cli, store, questions_file, read_files, arguments, message
):
    files_before = read_files(store)
    process = run_cli(*arguments.format(store=store, questions=questions_file).split())
    assert (process.code, process.err.count("\n")) == (1, 1)
    assert message in process.err
    assert read_files(store) == files_before


def test_probe_prints_each_layer_with_its_interval_and_json_has_the_same_rows(run_cli, store):
    stdout = run_cli("probe", store, "--target", "label").out
    rows = json.loads(run_cli("probe", store, "--json").out)
    aucs = [row for row in rows if (row["analysis"], row["metric"]) == ("linear-probe", "auc")]
    assert [(row["layer"], row["arm"], row["n"]) for row in aucs] == [(0, "notes->notes", 60), (1, "notes->notes", 60)]
    for row in aucs:
        assert f"{row['value']:.3f} [{row['low']:.3f}, {row['high']:.3f}]" in stdout


def test_status_verify_and_drop(run_cli, store):
    [row] = json.loads(run_cli("status", store, "--json").out)
    assert (row["rows"], row["captured"], row["bytes"]) == (60, 60, sum(p.stat().st_size for p in store.rglob("c.*")))
    assert "is intact" in run_cli("verify", store).out
    next(store.rglob("c.1.0.0")).unlink()
    assert (process := run_cli("verify", store)).code == 1
    assert "c.1.0.0 is damaged" in process.out
    assert "will be deleted" in run_cli("drop", store, "--model", "planted", "--yes").out
    assert "60 sequences lack activations" in run_cli("status", store).out
    assert run_cli("verify", store).code == 0


def test_control_characters_and_markup_are_escaped(run_cli, store, tmp_path):
    run_cli("probe", store, "--save", tmp_path / "probe")
    stdout = run_cli("score", store, "--probe", tmp_path / "probe").out
    assert "[red]\\x1b[2J0" in stdout
    assert "\x1b" not in stdout


@pytest.mark.parametrize(("tokens", "rate"), [(4000, "100 tokens/s"), (10, "4.0 s/token"), (0, "40.0 s/step")])
def test_progress_shows_rate_and_remaining_time(monkeypatch, capsys, tokens, rate):
    clock = iter([0, 0, *[40] * 9])
    monkeypatch.setattr("layertap.cli.terminal.time", type("Clock", (), {"monotonic": staticmethod(clock.__next__)}))
    with TerminalProgress().stage("capturing", 4) as advance:
        advance(1, tokens)
    assert f"capturing: 25%, {rate}, 0:02:00 left" in capsys.readouterr().err


def test_a_command_joins_an_existing_ray_and_needs_no_model_files(ray, store):
    import ray as ray_module

    from layertap.cluster.ray_compat import _get_private_home

    address = ray_module.get_runtime_context().gcs_address
    environment = os.environ | {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_TOKEN_PATH": f"{_get_private_home().name}/.ray/auth_token",
    }
    job_count = len(ray_module._private.state.jobs())
    command = [sys.executable, "-m", "layertap.cli", "probe", store, "--address", address, "--json"]
    rows = json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)
    assert {row["layer"] for row in rows if row["analysis"] == "linear-probe"} == {0, 1}
    assert len(ray_module._private.state.jobs()) == job_count + 1


def test_help_imports_no_slow_library():
    script = "import sys, layertap.cli.main; print(*{'numpy', 'polars', 'ray', 'torch'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout == "\n"


def test_status_imports_no_library_for_models_probes_or_plots(store):
    command = [sys.executable, "-X", "importtime", "-m", "layertap.cli", "status", store]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert imported & {"polars", "matplotlib", "ray", "scipy", "sklearn", "torch", "transformers", "zarr"} == {"polars"}


def test_json_output_converts_a_date_column_to_strings(capsys):
    print_json(pl.DataFrame({"day": [date(2027, 1, 9)]}))
    assert json.loads(capsys.readouterr().out) == [{"day": "2027-01-09"}]
