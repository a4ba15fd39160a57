"""`doctor` on a CPU, and the parts that classify and compare its measurements."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from layertap import cluster
from layertap.pipelines.diagnostics import node_checks
from layertap.pipelines.diagnostics.node_checks import CaptureThroughput, NodeChecks
from layertap.pipelines.diagnostics.storage_throughput import create_scratch_store
from layertap.store import Model, Store

RECORD = Model("example", "0", None, "bfloat16", 33, 4096, 128_256, None, False, "2027-01-01")
CPU_NODE = cluster.Node("0", "127.0.0.1", cpu_count=1, gpu_count=0)


def test_doctor_passes_and_leaves_the_store_unchanged(run_cli, read_files, tmp_path):
    Store.create(tmp_path)
    files_before, names_before = read_files(tmp_path), sorted(tmp_path.rglob("*"))
    result = run_cli("doctor", "--store", tmp_path, "--json")
    assert result.code == 0, result.err
    rows = {row["check"]: row for row in json.loads(result.out)}
    assert list(rows) == ["versions", "devices", "engine", "capture", "sampling", "storage", "bottleneck"]
    assert "matches transformers" in rows["engine"]["detail"]
    assert all(rows[check]["value"] > 0 for check in ("capture", "sampling", "storage", "bottleneck"))
    assert (read_files(tmp_path), sorted(tmp_path.rglob("*"))) == (files_before, names_before)


def test_a_store_that_does_not_exist_is_not_created(tmp_path):
    with create_scratch_store(tmp_path / "runs" / "new") as scratch_path:
        assert Store.exists(scratch_path)
    assert not list(tmp_path.iterdir())


def test_a_node_that_cannot_access_the_store_fails(tmp_path):
    checks = NodeChecks(None, f"{tmp_path}/.doctor", cluster_uses_gpus=True, driver_versions={"torch": "1.0+cpu"})
    versions, _, engine, storage = checks.run(CPU_NODE)
    assert (versions.status, engine.status, storage.status) == ("warning", "skipped", "failed")
    assert versions.detail.endswith("the driver has torch 1.0+cpu")
    assert f"cannot access {tmp_path};" in storage.detail


def test_a_gpu_that_ray_does_not_list_is_a_warning(tmp_path, monkeypatch):
    (device := tmp_path / "0000:01:00.0").mkdir()
    (device / "vendor").write_text("0x10de\n")
    (device / "class").write_text("0x030200\n")
    monkeypatch.setattr(node_checks, "_PCI_DEVICES", tmp_path)
    assert node_checks.check_devices(CPU_NODE).status == "warning"
    (device / "class").write_text("0x060400\n")  # A PCI bridge.
    assert node_checks.check_devices(CPU_NODE).status == "ok"


def test_an_unsupported_architecture_is_a_warning_and_a_mismatch_is_a_failure():
    assert node_checks.check_engine(RECORD, "no fast path for mamba", must_be_fast=False).status == "warning"
    assert node_checks.check_engine(RECORD, "decoding differs from transformers", False).status == "failed"


def test_the_slower_stage_is_the_bottleneck():
    """A layer has 8,192 bytes per token, so 10,000 tokens/s produce 82 MB/s per layer and 2.7 GB/s in total."""
    load = CaptureThroughput(RECORD, 10_000)
    model_bound, storage_bound = (node_checks.find_bottleneck(load, rate) for rate in (3e9, 1e9))
    assert (model_bound.detail.partition(":")[0], model_bound.value) == ("model", 10_000)
    assert storage_bound.detail.startswith("storage:")
    assert "enough for 12 layers" in storage_bound.detail
    assert storage_bound.value == pytest.approx(1e9 / (33 * 8192), rel=0.01)


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
def test_doctor_fails_on_an_error_planted_in_a_kernel(tmp_path):
    for name in ("cli", "cluster", "pipelines", "probes", "store"):
        shutil.copytree(Path(__file__).parents[3] / name, tmp_path / "layertap" / name)
    kernel = tmp_path / "layertap/pipelines/engine/attention_kernel.py"
    source, normalization = kernel.read_text(), "accumulator / sums[:, None]"
    assert normalization in source
    kernel.write_text(source.replace(normalization, f"1.01 * {normalization}"))
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "TRITON_INTERPRET": "1"}
    command = [sys.executable, "-m", "layertap.cli", "doctor"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 1, result.stdout + result.stderr
    assert re.search("the engine check failed on 127.0.0.1: .*attention.* differs from", result.stderr), result.stderr
