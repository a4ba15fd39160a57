"""The registry and the runner, on the example analysis of CONTRIBUTING.md."""

import importlib
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from layertap.cluster import Executor
from layertap.pipelines import InputError, Progress
from layertap.pipelines.analyses.registry import ANALYSES
from layertap.pipelines.analyses.runner import read_result, run_analysis
from layertap.pipelines.api.report_contents import CURRENT, STALE, get_result_status
from layertap.probes import InsufficientDataError
from layertap.store import Store
from layertap.store.analysis_versions import ANALYSIS_VERSIONS

ROOT = Path(__file__).parents[3]


@pytest.fixture
def example(tmp_path, monkeypatch):
    """The example's module, with its one registry entry."""
    [source] = re.findall(r"```python\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.S)
    (tmp_path / "norm_example.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("norm_example")
    monkeypatch.setitem(ANALYSES, module.NormConfig, "norm_example:NormAnalysis")
    yield module
    del sys.modules["norm_example"]


@pytest.fixture
def store(add_planted_dataset, tmp_path):
    add_planted_dataset(tmp_path / "store", "small", {"text": ["a"]}, np.ones((2, 1, 4)))
    return add_planted_dataset(tmp_path / "store", "large", {"text": ["b", "c"]}, np.full((2, 2, 4), 3))


def run_config(config, store):
    return run_analysis(config, store, store.list_datasets(), Executor(None, Progress()))


def test_a_new_analysis_runs_from_a_study_file_and_appears_in_terminal_and_report(
    example, tiny_model, run_cli, tmp_path
):
    (tmp_path / "texts.csv").write_text("text\nOne.\nTwo.\n")
    study = {"datasets": [{"file": "texts.csv", "text": "text"}], "analyses": [{"kind": "norm", "layer": 1}]}
    (tmp_path / "study.yaml").write_text(json.dumps(study))
    process = run_cli("run", tmp_path / "study.yaml", "--model", tiny_model, "--store", tmp_path / "store")
    assert process.code == 0, process.err

    store = Store.open(tmp_path / "store")
    expected_norm = np.linalg.norm(store.residuals(store.tokens(), 1), axis=1).mean()
    for output in (process.out, (tmp_path / "store" / "report.html").read_text("utf-8")):
        assert "Residual norms" in output
        assert f"{expected_norm:.3f}" in output


def test_a_result_is_read_back_with_its_typed_config(example, store):
    results = [read_result(store, number) for number in run_config(example.NormConfig(layer=1), store)]
    assert {result.datasets[0].name: result.rows["value"].item() for result in results} == {"small": 2, "large": 6}
    assert results[0].config == example.NormConfig(layer=1)
    assert results[0].settings == {"kind": "norm", "layer": 1}


def test_reuse_depends_on_settings_and_inputs_but_not_on_the_package_version(
    example, store, add_planted_dataset, monkeypatch
):
    numbers = run_config(example.NormConfig(), store)
    monkeypatch.setattr("importlib.metadata.version", lambda _: "99.0")
    assert run_config(example.NormConfig(), store) == numbers
    assert min(run_config(example.NormConfig(layer=1), store)) > max(numbers)

    store = add_planted_dataset(store.path, "large", {"text": ["d"]}, np.ones((2, 1, 4)))
    [reused_number] = set(run_config(example.NormConfig(), store)) & set(numbers)
    assert read_result(store, reused_number).datasets[0].name == "small"


def test_a_new_version_invalidates_only_the_results_of_its_analysis(example, store, monkeypatch):
    numbers = run_config(example.NormConfig(), store)
    monkeypatch.setitem(ANALYSIS_VERSIONS, "lens", 99)
    assert run_config(example.NormConfig(), store) == numbers

    monkeypatch.setitem(ANALYSIS_VERSIONS, "norm", 2)
    assert store.results().collect()["stale"].to_list() == [True, True]
    assert get_result_status(store, store.list_latest_results()[0]) == STALE
    assert min(run_config(example.NormConfig(), store)) > max(numbers)
    assert store.results().collect()["stale"].to_list() == [False, False]


def test_the_result_of_a_dataset_that_a_repair_discarded_is_stale(example, store):
    run_config(example.NormConfig(), store)
    table_path = store.log.records("dataset", name="small")[-1]["table"]["path"]
    store.log.commit("repair", attempts=[], tables=[table_path], records=[])
    statuses = {r["inputs"][0]["dataset"]: get_result_status(store, r) for r in store.list_latest_results()}
    assert statuses == {"small": STALE, "large": CURRENT}


def test_results_from_before_analysis_versions_are_stale(tmp_path):
    store = Store.open(shutil.copytree(ROOT / "tests/store/formats/1", tmp_path / "store"))
    records = store.list_latest_results()
    assert records
    assert all("version" not in record and store.is_stale(record) for record in records)


def test_insufficient_data_is_a_warning_unless_no_job_has_a_result(example, store, monkeypatch):
    run_job = example.NormAnalysis.run_job

    def require_rows(self, job, store, executor):
        if job.dataset.name == "small" or job.config.layer == 1:
            raise InsufficientDataError("too few rows")
        return run_job(self, job, store, executor)

    monkeypatch.setattr(example.NormAnalysis, "run_job", require_rows)
    with pytest.warns(UserWarning, match="norm of planted on small: too few rows"):
        assert len(run_config(example.NormConfig(), store)) == 1
    with pytest.raises(InputError, match="too few rows"):
        run_config(example.NormConfig(layer=1), store)
