"""Real runs on several nodes with logical GPUs, with node failures, signals and concurrent jobs."""

import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest
import torch

from layertap.store import Store

pytestmark = pytest.mark.filterwarnings("ignore:questions on")

# Its workers record each model load, and after five samples pause until a file named `resume` exists.
INSTRUMENTED_WORKER = """
import os, pathlib, time
from layertap.pipelines.stages import model_pipeline, worker

directory = pathlib.Path({directory!r})

class InstrumentedWorker(worker.ModelWorker):
    def load_model(self, placement):
        import ray

        gpu, node = os.getenv("CUDA_VISIBLE_DEVICES"), ray.get_runtime_context().get_node_id()
        (directory / f"load-{{os.getpid()}}-{{time.time_ns()}}").write_text(f"{{gpu}} {{node}}")
        return super().load_model(placement)

    def sample(self, assignment):
        from layertap.pipelines.stages.sampling_loop import SamplingLoop

        def record_sample(loop, finished, finish_sample=SamplingLoop._finish_sample):
            (directory / f"finished-{{finished.key}}").touch()
            return finish_sample(loop, finished)

        SamplingLoop._finish_sample = record_sample
        events, sample_count = super().sample(assignment), 0
        try:
            for event in events:
                yield event
                sample_count += event.sample_label is not None
                while sample_count >= 5 and not (directory / "resume").exists():
                    (directory / f"paused-{{os.getpid()}}").touch()
                    time.sleep(0.05)
                    yield worker.WorkerEvent()
        finally:
            events.close()

model_pipeline.ModelWorker = InstrumentedWorker
"""


@pytest.fixture
def start_instrumented_driver(start_driver, tmp_path):
    return lambda *arguments, **popen_options: start_driver(
        *arguments, prelude=INSTRUMENTED_WORKER.format(directory=str(tmp_path)), **popen_options
    )


@pytest.fixture
def create_pause_condition(tmp_path):
    return lambda count: lambda: len(list(tmp_path.glob("paused-*"))) >= count


@pytest.fixture
def three_node_cluster(local_cluster):
    for gpu in "456":
        if gpu not in local_cluster.nodes_by_gpu:
            local_cluster.add_node(gpu)
    return local_cluster


def test_new_node_gets_work_and_node_failure_changes_no_result(
    three_node_cluster, store, start_instrumented_driver, create_pause_condition, tmp_path, assert_matches_reference
):
    driver = start_instrumented_driver(store, "--set=commit_seconds=0", env=three_node_cluster.environment)
    assert driver.wait_until(create_pause_condition(3)), driver.read_output()
    three_node_cluster.add_node("7")
    assert driver.wait_until(create_pause_condition(4)), driver.read_output()
    three_node_cluster.kill_node("7")
    (tmp_path / "resume").touch()
    assert driver.wait_for_exit() == 0, driver.read_output()
    assert "a worker died" in driver.read_output()
    gpus, node_ids = zip(*(path.read_text().split() for path in tmp_path.glob("load-*")), strict=True)
    assert sorted(gpus) == list("4567")
    assert len(set(node_ids)) == 4
    assert_matches_reference(store)


def test_two_concurrent_jobs_match_a_single_job(
    three_node_cluster, store, start_instrumented_driver, create_pause_condition, tmp_path, assert_matches_reference
):
    drivers = [
        start_instrumented_driver(store, "--workers=1", "--set=commit_seconds=0.05", env=three_node_cluster.environment)
        for _ in range(2)
    ]
    assert drivers[0].wait_until(create_pause_condition(2)), drivers[0].read_output()
    (tmp_path / "resume").touch()
    for driver in drivers:
        assert driver.wait_for_exit() == 0, driver.read_output()
    assert_matches_reference(store, is_unique=False)


@pytest.mark.skipif(not os.path.isdir("/proc/self/cwd"), reason="needs /proc")
def test_unshared_store_is_rejected_before_loading(three_node_cluster, store, start_instrumented_driver, tmp_path):
    """The path resolves to a different directory in each process, like a path on a node's local disk."""
    driver = start_instrumented_driver("/proc/self/cwd/store", env=three_node_cluster.environment, cwd=store.parent)
    assert driver.wait_for_exit() == 1
    assert "does not see the store" in driver.read_output().splitlines()[-1]
    assert "Traceback" not in driver.read_output()
    assert not list(tmp_path.glob("load-*"))


@pytest.mark.parametrize(("signal_number", "is_joined"), [(signal.SIGINT, False), (signal.SIGTERM, True)])
def test_stopped_run_commits_finished_samples_and_leaves_no_process(
    three_node_cluster, store, start_instrumented_driver, create_pause_condition, tmp_path, signal_number, is_joined
):
    driver = start_instrumented_driver(
        store, "--workers=1", "--set=commit_seconds=3600", env=three_node_cluster.environment if is_joined else None
    )
    assert driver.wait_until(create_pause_condition(1)), driver.read_output()
    processes = three_node_cluster.list_actors() if is_joined else driver.children(recursive=True)
    os.killpg(driver.pid, signal_number)
    assert driver.wait_for_exit() == 128 + signal_number, driver.read_output()
    assert driver.read_output().splitlines()[-1].startswith("stopped; ")
    assert "Traceback" not in driver.read_output()
    # A worker with a GPU labels in the background, so it has finished more samples than it has reported.
    assert len(Store.open(store).samples().collect()) == len(list(tmp_path.glob("finished-*"))) >= 5
    assert processes
    assert not [p for p in psutil.wait_procs(processes, timeout=60)[1] if p.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the nodes' GPUs must not exist")
def test_doctor_fails_on_each_node_whose_gpu_torch_cannot_use(local_cluster):
    if not local_cluster.nodes_by_gpu:
        local_cluster.add_node("4")
    command = [sys.executable, "-m", "layertap.cli", "doctor", "--json"]
    result = subprocess.run(command, env=local_cluster.environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 1, result.stderr
    failures = [row for row in json.loads(result.stdout) if row["status"] == "failed"]
    assert [row["check"] for row in failures] == ["devices"] * len(local_cluster.nodes_by_gpu)
    assert re.search("devices check failed on 127.0.0.1: .*(no NVIDIA driver|CPU-only build)", result.stderr)
