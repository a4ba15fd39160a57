"""Actors and tasks on a real Ray. Workers are defined inside the tests, so that they are pickled by value."""

import os
import subprocess
import sys
import time
import warnings
import weakref
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from layertap import cluster
from layertap.cluster.actor_pool import MIN_SLICE_SECONDS
from layertap.pipelines import Progress

TWO_WORKERS = cluster.Placement(workers=2, gpus=0, cpus=0, threads=1, memory_share=0.5)
ONE_WORKER = replace(TWO_WORKERS, workers=1)


@pytest.fixture
def executor():
    return cluster.Executor(None, Progress())


def test_tasks_get_one_thread_and_the_real_home(executor):
    def inspect_process(shared, item):
        import numpy  # noqa: F401
        from threadpoolctl import threadpool_info

        return shared + item, {pool["num_threads"] for pool in threadpool_info()}, Path.home()

    results = dict(executor.run_tasks(inspect_process, 10, [1, 2]))
    assert results == {0: (11, {1}, Path.home()), 1: (12, {1}, Path.home())}


def test_task_exception_is_reraised_and_task_crash_reports_its_index(executor):
    with pytest.raises(ZeroDivisionError):
        list(executor.run_tasks(lambda shared, item: shared / item, 1, [1, 0]))
    with pytest.raises(cluster.TaskDiedError) as error_info:
        list(executor.run_tasks(lambda _, item: item or os._exit(1), None, [1, 0, 1], retries=0))
    assert error_info.value.index == 1


def test_assignments_go_to_the_idle_actor(executor, tmp_path):
    class Worker:
        def process_index(self, index):
            # Assignment 0 blocks its actor until all the others are done.
            while index == 0 and len(list(tmp_path.iterdir())) < 5:
                time.sleep(0.02)
            (tmp_path / str(index)).touch()
            yield index, os.getpid()

    with executor.create_actor_pool(Worker, TWO_WORKERS) as pool:
        first_pids = dict(pool.run("process_index", range(6)))
        second_pids = dict(pool.run("process_index", [6, 7]))
    assert len({first_pids[index] for index in range(1, 6)} - {first_pids[0]}) == 1
    assert set(second_pids.values()) <= set(first_pids.values())


def test_assignment_of_a_dead_actor_is_retried(executor, tmp_path):
    class Worker:
        def divide(self, divisor):
            if divisor == "always crash" or (divisor == 1 and not (tmp_path / "crashed").exists()):
                (tmp_path / "crashed").touch()
                os._exit(1)
            yield 6 / divisor

    with executor.create_actor_pool(Worker, TWO_WORKERS) as pool:
        assert sorted(pool.run("divide", [1, 2, 3])) == [2, 3, 6]
        with pytest.raises(cluster.ClusterError, match="died 3 times"):
            list(pool.run("divide", ["always crash"]))
        with pytest.raises(ZeroDivisionError):
            list(pool.run("divide", [0]))


def test_idle_process_is_reused_without_its_worker_credentials_or_cores(executor, tmp_path, monkeypatch):
    class Worker:
        def __init__(self):
            self.cycle = self
            weakref.finalize(self, (tmp_path / "freed").touch)

        def inspect_process(self, assignment):
            if assignment == "fail":
                raise ValueError
            yield os.getpid(), os.getenv("AWS_SKIP_SIGNATURE"), (tmp_path / "freed").exists()

    def run_pool():
        with executor.create_actor_pool(Worker, executor.plan_placement(gpus=0)) as pool:
            [result] = pool.run("inspect_process", [None])
        return result

    cluster.connect()
    with monkeypatch.context() as patch:
        patch.setenv("AWS_SKIP_SIGNATURE", "true")
        pid, *state = run_pool()
    assert state == ["true", False]
    assert list(executor.run_tasks(pow, 2, [3])) == [(0, 8)]
    assert run_pool() == (pid, None, True)
    with executor.create_actor_pool(Worker, ONE_WORKER) as pool, pytest.raises(ValueError):
        list(pool.run("inspect_process", ["fail"]))
    assert run_pool()[0] == pid
    psutil.Process(pid).kill()
    assert run_pool()[0] != pid


def test_process_with_a_large_peak_memory_exits(executor):
    class Worker:
        def lower_limit(self, _):
            from layertap.cluster import host

            host._MAX_IDLE_PEAK_BYTES = 10**7
            yield os.getpid()

    with executor.create_actor_pool(Worker, ONE_WORKER) as pool:
        [process] = map(psutil.Process, pool.run("lower_limit", [None]))
    process.wait(timeout=60)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_embedded_ray_respects_cpu_affinity(executor):
    affinity = os.sched_getaffinity(0)
    cluster.disconnect()
    os.sched_setaffinity(0, {min(affinity)})
    try:
        assert executor.plan_placement(gpus=0).threads == 1
    finally:
        cluster.disconnect()
        os.sched_setaffinity(0, affinity)


def test_actor_runs_bounded_slices_without_the_driver_and_overlaps_background_work(executor, tmp_path):
    class Worker:
        def finish_in_background(self, index):
            if index == 0:
                self.future = Future()
                yield self.future
            else:
                self.future.set_result(None)
            yield index

        def count_slices(self, _):
            for index in range(100):
                (tmp_path / str(index)).touch()
                time.sleep(MIN_SLICE_SECONDS)
                yield index

    with executor.create_actor_pool(Worker, ONE_WORKER) as pool:
        assert sorted(pool.run("finish_in_background", [0, 1])) == [0, 1]
        events = pool.run("count_slices", [None])
        assert next(events) == 0
        time.sleep(3 * MIN_SLICE_SECONDS)  # The driver sends nothing until it is resumed.
        assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]


def test_each_warning_of_actors_and_tasks_is_reported_once(executor):
    class Worker:
        def __init__(self):
            warnings.warn("while loading", stacklevel=1)

        def process_index(self, index):
            warnings.warn("while working", stacklevel=1)
            warnings.warn("for developers", DeprecationWarning, stacklevel=1)
            yield index

    executor.progress.warn = (messages := []).append
    with executor.create_actor_pool(Worker, TWO_WORKERS) as pool:
        assert sorted(pool.run("process_index", range(4))) == [0, 1, 2, 3]
    list(executor.run_tasks(lambda text, _: warnings.warn(text, stacklevel=1), "in a task", [0, 1]))
    assert messages == ["while loading", "while working", "in a task"]


def test_warnings_are_recorded_although_pythonwarnings_ignores_all():
    script = (
        "import warnings; from layertap.cluster.worker_warnings import pop_messages, record_warnings\n"
        "with record_warnings() as records: warnings.warn('planted')\n"
        "assert pop_messages(records) == ['planted']"
    )
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"PYTHONWARNINGS": "ignore"}, check=True)


def test_ray_call_after_disconnect_does_not_start_ray_with_defaults(monkeypatch):
    cluster.connect()
    import ray

    cluster.disconnect()
    monkeypatch.setattr(ray, "init", lambda: pytest.fail("Ray initialized itself"))
    with pytest.raises(ray.exceptions.RaySystemError, match="not been started"):
        ray.put(0)


@pytest.mark.parametrize(
    "name",
    [
        "ray._private.ray_constants.ENABLE_RAY_CLUSTER",
        "ray._private.ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR",
        "ray._private.auto_init_hook.enable_auto_connect",
        "ray._private.node.Node.start_api_server",
    ],
)
def test_renamed_private_name_is_an_error_before_ray_starts(monkeypatch, name):
    cluster.disconnect()
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray was started"))
    monkeypatch.delattr(name)
    with pytest.raises(cluster.ClusterError, match=f"has changed .*{name.rpartition('.')[2]},"):
        cluster.connect()
