"""The wheel's contents, the declared dependencies, and the laptop install."""

import ast
import os
import shutil
import subprocess
import sys
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PACKAGES = ("cli", "cluster", "pipelines", "probes", "store")
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in (*PACKAGES, "benchmarks"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", source / "dist", source]
    subprocess.run(command, check=True, capture_output=True, cwd=source.parent)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as archive:
        yield archive


def test_wheel_contains_every_module_and_data_file(wheel):
    paths = [path for name in PACKAGES for path in (ROOT / name).rglob("*") if "__pycache__" not in path.parts]
    expected_names = {f"layertap/{path.relative_to(ROOT)}" for path in paths if path.is_file()}
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected_names


def list_imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_declared_dependencies_are_the_imported_ones():
    paths = [path for name in PACKAGES for path in (ROOT / name).rglob("*.py")]
    modules = {module for path in paths for module in list_imported_modules(path)}
    # torch installs triton, and transformers imports accelerate.
    modules = modules - sys.stdlib_module_names - {"layertap", "triton"} | {"accelerate"}
    distributions = metadata.packages_distributions()
    imported = {canonicalize_name(name) for module in modules for name in distributions[module]}
    assert {canonicalize_name(Requirement(line).name) for line in PYPROJECT["project"]["dependencies"]} == imported


def resolve_distributions(lines, extras=("",)):
    """Yield the installed distributions that the requirement `lines` need, directly or not."""
    for requirement in map(Requirement, lines):
        if not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in extras):
            distribution = metadata.distribution(requirement.name)
            yield distribution
            yield from resolve_distributions(distribution.requires or (), ("", *requirement.extras))


@pytest.fixture(scope="module")
def run_on_laptop(wheel, tmp_path_factory):
    """Runs Python in a virtual environment with the wheel, and links to only the `laptop` group's distributions."""
    prefix = tmp_path_factory.mktemp("laptop")
    venv.create(prefix, symlinks=True)
    [site_packages] = prefix.glob("lib/python*/site-packages")
    wheel.extractall(site_packages)
    distributions = {entry.name: entry for entry in resolve_distributions(PYPROJECT["dependency-groups"]["laptop"])}
    targets = {
        file.parts[0]: entry.locate_file(file.parts[0]) for entry in distributions.values() for file in entry.files
    }
    for name in targets.keys() - {"..", "__pycache__"}:
        (site_packages / name).symlink_to(targets[name])
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return lambda *arguments: subprocess.run(
        [prefix / "bin/python", *arguments], env=environment, cwd=prefix, capture_output=True, text=True
    )


def test_the_laptop_group_has_the_same_versions_as_the_full_install():
    assert set(PYPROJECT["dependency-groups"]["laptop"]) < set(PYPROJECT["project"]["dependencies"])


LAPTOP_SCRIPT = """
import importlib.util, sys
from layertap import pipelines
from layertap.store import Store

export, samples = sys.argv[1:]
assert not any(map(importlib.util.find_spec, ["torch", "transformers", "tokenizers", "huggingface_hub"]))
assert pipelines.__file__.startswith(sys.prefix)
store = Store.open(export)
assert store.residuals(store.tokens(), 1).shape == (60, 4)
results = pipelines.probe(store, save="probe.safetensors", resamples=100)
assert results.filter(analysis="linear-probe", metric="auc")["value"].to_list() == [1]
assert len(pipelines.score(store, probe="probe.safetensors")) == 60
assert "<svg" in open(pipelines.report(store), encoding="utf-8").read()
assert len(pipelines.relabel(samples, tolerance=0.5).summary)
assert pipelines.grade_answer(r"\\boxed{2x + 2}", "2(x + 1)") == "correct"
"""


def test_an_export_is_read_probed_scored_and_reported_on_a_laptop(
    run_on_laptop, run_cli, add_planted_dataset, tmp_path
):
    labels = np.arange(80) % 2
    residuals = np.random.default_rng(0).standard_normal((2, 80, 4)) + 10 * labels[:, None]
    columns = {"text": list(map(str, range(80))), "label": labels, "row": range(80)}
    store = add_planted_dataset(tmp_path / "store", "texts", columns, residuals)
    process = run_cli("export", store.path, tmp_path / "export", "--layers", "1", "--where", "row < 60")
    assert process.code == 0, process.err
    samples = shutil.copytree(ROOT / "tests/store/formats/1-extendable/store", tmp_path / "samples")
    process = run_on_laptop("-c", LAPTOP_SCRIPT, tmp_path / "export", samples)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("command", ["run error-awareness", "doctor", "lens {store}", "sae {store}"])
def test_a_model_command_on_a_laptop_names_the_missing_libraries(run_on_laptop, command, tmp_path):
    store = shutil.copytree(ROOT / "tests/store/formats/1-extendable/store", tmp_path / "store")
    process = run_on_laptop("-m", "layertap.cli", *command.format(store=store).split())
    assert (process.returncode, process.stderr.count("\n")) == (1, 1)
    assert "needs torch and transformers" in process.stderr
