"""Kills actors, nodes and the driver at seeded random times. LAYERTAP_SOAK_KILLS=100 runs a longer soak."""

import itertools
import os
import random
import shutil
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest

KILL_COUNT = int(os.environ.get("LAYERTAP_SOAK_KILLS", 3))
KILLS_PER_RUN = 10


def generate_kill_conditions(rng, store, sample_count):
    """Yield the stage and the progress condition of each kill, in order. A commit has a few samples, or one batch."""
    kill_count = min(KILL_COUNT, KILLS_PER_RUN)
    for record_count in sorted(rng.sample(range(5, sample_count // 4), kill_count - kill_count // 2)):
        yield "sampling", lambda record_count=record_count: len(os.listdir(store / "log")) >= record_count
    for unit_count in sorted(rng.sample(range(1, 8), kill_count // 2)):
        yield "capturing", lambda unit_count=unit_count: len(list(store.glob("units/*"))) >= unit_count


@pytest.mark.filterwarnings("ignore:questions on")
def test_killed_runs_resume_to_the_reference_result(
    local_cluster, prepared_and_reference_stores, start_driver, tmp_path, assert_matches_reference
):
    rng, kill_counts = random.Random(int(os.environ.get("LAYERTAP_SOAK_SEED", 0))), Counter()
    targets = (target for _ in itertools.count() for target in rng.sample(["actor", "node", "driver"], 3))
    prepared_store, reference_store = prepared_and_reference_stores
    sample_count = len(reference_store.samples().collect())
    for gpu in "01":
        local_cluster.add_node(gpu)
    for run_index in itertools.takewhile(lambda _: kill_counts.total() < KILL_COUNT, itertools.count()):
        store = shutil.copytree(prepared_store, tmp_path / f"store-{run_index}")
        driver = start_driver(store, "--set=commit_seconds=0", env=local_cluster.environment)
        for stage, condition in generate_kill_conditions(rng, store, sample_count):
            # Most kills occur during writes. Some are delayed into the recovery from the previous kill.
            time.sleep(rng.uniform(0, 3) if kill_counts and rng.random() < 0.2 else 0)
            if kill_counts.total() == KILL_COUNT or not driver.wait_until(
                lambda: condition() and local_cluster.list_actors()  # noqa: B023
            ):
                break
            time.sleep(rng.uniform(0, 0.02))
            if driver.poll() is not None or not (actors := local_cluster.list_actors()):
                continue
            kill_counts[(target := next(targets)), stage] += 1
            if target == "actor":
                with suppress(psutil.NoSuchProcess):
                    rng.choice(actors).kill()
            elif target == "node":
                local_cluster.kill_node(gpu := rng.choice("01"))
                local_cluster.add_node(gpu)
            else:
                driver.kill()
                driver.wait()
                assert not psutil.wait_procs(actors, timeout=300)[1], "actors outlive their driver"
                driver = start_driver(store, "--set=commit_seconds=0", env=local_cluster.environment)
        assert driver.wait_for_exit() == 0, driver.read_output()
        assert_matches_reference(store)
        print(f"run {run_index + 1} matches the reference; kills so far: {dict(kill_counts)}")
    assert {target for target, _ in kill_counts} == {"actor", "node", "driver"}
