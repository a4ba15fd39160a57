"""A Ray cluster of several nodes on loopback, drivers that join it, and a reference run without faults."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from layertap import cluster, pipelines
from layertap.store import Store

SETTINGS = {"k": 8, "min_samples": 2, "max_new_tokens": 12, "until_pair": True, "capture": "all", "dtype": "float32"}
COLUMNS = ["prompt_id", "sample", "token_ids", "text", "truncated", "answer", "label", "in_pair"]
# For each input line, it starts a node with that logical GPU and prints the process id of its raylet.
CLUSTER_SCRIPT = """
import os, sys, tempfile
from ray._private import utils
from ray.cluster_utils import Cluster

utils.get_dashboard_dependency_error = lambda: ImportError("metrics are disabled")
tempfile.TMP_MAX = 10_000  # Ray numbers its nodes' sockets up to this, which is 20 by default.
cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
print(cluster.address, flush=True)
for gpu in sys.stdin:
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu.strip()
    node = cluster.add_node(num_cpus=0, num_gpus=1, wait=False)
    print(node.all_processes["raylet"][0].process.pid, flush=True)
"""
# The nodes' GPUs are only Ray resources, which a worker would reject, so it loads the model on the CPU.
CPU_WORKER = """
from dataclasses import replace
from layertap.pipelines.stages import model_pipeline

class CpuWorker(model_pipeline.ModelWorker):
    def load_model(self, placement):
        return super().load_model(replace(placement, gpus=0, threads=1))

model_pipeline.ModelWorker = CpuWorker
"""


def kill_process_tree(process):
    """Kill `process` and its descendants, to simulate the loss of a machine."""
    with suppress(psutil.NoSuchProcess):
        for member in [*reversed(process.children(recursive=True)), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()


class LocalCluster:
    """A head with one core and no GPU, and GPU nodes that can be added and killed."""

    def __init__(self, home):
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # Without it Ray requests cloud metadata addresses.
        self.environment = os.environ | {
            "HOME": str(home),
            "RAY_TMPDIR": str(home),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
            "CUDA_VISIBLE_DEVICES": "",
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = psutil.Popen([sys.executable, "-c", CLUSTER_SCRIPT], env=self.environment, cwd=home, **pipes)
        self.environment["RAY_ADDRESS"] = self.process.stdout.readline().strip()
        assert self.environment["RAY_ADDRESS"].startswith("127.0.0.1:")
        self.nodes_by_gpu = {}

    def add_node(self, gpu):
        print(gpu, file=self.process.stdin, flush=True)
        self.nodes_by_gpu[gpu] = psutil.Process(int(self.process.stdout.readline()))

    def kill_node(self, gpu):
        kill_process_tree(self.nodes_by_gpu.pop(gpu))

    def list_actors(self):
        actors = []
        for process in (child for node in self.nodes_by_gpu.values() for child in node.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                if "".join(process.cmdline()).startswith("ray::Host"):
                    actors.append(process)
        return actors


@pytest.fixture(scope="module")
def local_cluster():
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:  # Socket paths must be short.
        yield (instance := LocalCluster(Path(home)))
        kill_process_tree(instance.process)
        instance.process.communicate()


@pytest.fixture(scope="session")
def prepared_and_reference_stores(questions_file, tiny_model, tmp_path_factory):
    """The path of a store with only the prompts, so that a driver need not tokenize, and a finished store."""
    directory = tmp_path_factory.mktemp("stores")
    options = {"prompt": "question", "gold": "answer", "model": tiny_model, **SETTINGS}
    with pytest.raises(cluster.ClusterError, match="lower --workers"):
        pipelines.sample(questions_file, store=directory / "prepared", workers=9999, **options)
    finished = shutil.copytree(directory / "prepared", directory / "finished")
    return directory / "prepared", pipelines.sample(questions_file, store=finished, **options).store


@pytest.fixture
def store(prepared_and_reference_stores, tmp_path):
    return shutil.copytree(prepared_and_reference_stores[0], tmp_path / "store")


@pytest.fixture
def assert_matches_reference(prepared_and_reference_stores):
    """Return a function that asserts that a store equals the reference store and, if `is_unique`, has no duplicates."""

    def assert_matches(path, is_unique=True):
        store, expected = Store.open(path), prepared_and_reference_stores[1]
        samples, rows, expected_rows = store.samples().collect(), store.tokens().collect(), expected.tokens().collect()
        assert samples.select(COLUMNS).equals(expected.samples().select(COLUMNS).collect())
        assert rows.equals(expected_rows)
        for layer in range(3):
            np.testing.assert_allclose(*(s.residuals(rows, layer) for s in (store, expected)), rtol=1e-4, atol=1e-4)
        assert pipelines.verify(store) == []
        [model] = store.list_models()
        if is_unique:
            assert len(store.read_draws(model)) == len(samples)
            assert store.get_activation_index(model.name).spans["tokens_key"].is_unique().all()

    return assert_matches


class Driver(psutil.Popen):
    def read_output(self):
        return self._log.read_text()

    def wait_until(self, condition):
        """Return whether `condition` became true before the driver exited."""
        deadline = time.monotonic() + 900
        while not condition():
            assert time.monotonic() < deadline, self.read_output()
            if self.poll() is not None:
                return False
            time.sleep(0.01)
        return True

    def wait_for_exit(self):
        self.wait_until(lambda: False)
        return self.poll()


@pytest.fixture
def start_driver(questions_file, tiny_model, tmp_path):
    """Return a function that runs the Python code `prelude` and then `layertap sample`, in a new process group."""
    drivers = []

    def start_process(store, *options, prelude="", **popen_options):
        script = f"{prelude}\n{CPU_WORKER}\nfrom layertap.cli.main import main\nmain()"
        command = [sys.executable, "-c", script, "sample", questions_file, "--prompt=question", "--gold=answer"]
        command += [f"--model={tiny_model}", f"--store={store}", *(f"--set={k}={v}" for k, v in SETTINGS.items())]
        with open(log := tmp_path / f"driver-{len(drivers)}.log", "w") as file:
            driver = Driver([*command, *options], stdout=file, stderr=file, start_new_session=True, **popen_options)
        driver._log = log
        drivers.append(driver)
        return driver

    yield start_process
    for driver in drivers:
        kill_process_tree(driver)
        driver.wait()
