from pathlib import Path
from types import SimpleNamespace

import pytest

from layertap.cluster import ClusterError, Placement, autoscaling, nodes
from layertap.cluster.placement import compute_placement


def test_one_worker_per_gpu():
    resources = [{"CPU": 64}, {"CPU": 32, "GPU": 4}, {"CPU": 16, "GPU": 4}]
    assert compute_placement(resources, None) == Placement(workers=8, gpus=1, cpus=0, threads=4, memory_share=1)


def test_cpu_workers_split_cores_and_memory():
    assert compute_placement([{"CPU": 8}], None) == Placement(workers=1, gpus=0, cpus=8, threads=8, memory_share=1)
    assert compute_placement([{"CPU": 8}], 3) == Placement(workers=3, gpus=0, cpus=2, threads=2, memory_share=1 / 3)
    assert compute_placement([{"CPU": 4}, {"CPU": 4}, {}], None) == Placement(
        workers=2, gpus=0, cpus=4, threads=4, memory_share=1
    )


@pytest.mark.parametrize(("node", "message"), [({"CPU": 8, "GPU": 2}, "3 GPUs and Ray has 2"), ({"CPU": 2}, "3 cores")])
def test_unsatisfiable_request_fails_immediately(node, message):
    with pytest.raises(ClusterError, match=message):
        compute_placement([node], 3)


def test_gpus_of_a_worker_are_on_one_node():
    resources = [{"CPU": 8, "GPU": 3}, {"CPU": 8, "GPU": 4}, {"CPU": 8, "GPU": 1}]
    assert compute_placement(resources, None, gpus=2).workers == 3
    assert compute_placement(resources, None, gpus=0).cpus == 8
    with pytest.raises(ClusterError, match="gpus_per_worker=5 exceeds"):
        compute_placement(resources, None, gpus=5)


def test_declared_gpu_nodes_count_as_capacity(monkeypatch):
    monkeypatch.setattr(nodes, "is_embedded", lambda: False)
    monkeypatch.setenv("LAYERTAP_GPU_NODES", "3x2")
    head = [{"CPU": 8}]
    assert compute_placement(head, 6, max_nodes=head + nodes.get_startable_resources({})).gpus == 1
    with pytest.raises(ClusterError, match="7 GPUs and Ray has 6"):
        compute_placement(head, 7, max_nodes=head + nodes.get_startable_resources({}))
    monkeypatch.setenv("LAYERTAP_GPU_NODES", "many")
    with pytest.raises(ClusterError, match="use 8x4"):
        nodes.get_startable_resources({})


@pytest.mark.parametrize(
    ("provider", "path", "expected"), [("aws", "/new", 1), ("aws", "/dev/new", 0), ("local", "/", 0)]
)
def test_system_disk_of_a_cloud_head_is_detected(monkeypatch, provider, path, expected):
    config = {"provider": {"type": provider}, "max_workers": 2, "available_node_types": {"gpu": {"max_workers": 2}}}
    monkeypatch.setattr(nodes, "_read_cluster_config", lambda: config)
    assert nodes.is_on_head_disk(Path(path)) == expected


def test_long_run_scales_up_and_run_without_capacity_times_out(monkeypatch):
    clock, resources = SimpleNamespace(now=1), [{"GPU": 2}]
    monkeypatch.setattr(autoscaling, "time", SimpleNamespace(monotonic=lambda: clock.now))
    fake_nodes = SimpleNamespace(get_current_resources=lambda: resources, get_max_resources=lambda: resources)
    monkeypatch.setattr(autoscaling, "nodes", fake_nodes)
    autoscaler = autoscaling.ActorAutoscaler(
        Placement(2, gpus=1, cpus=0, threads=1, memory_share=1, elastic=True), pool_count=1
    )
    autoscaler.record_actor_loaded()
    assert autoscaler.get_target_count(9) == 2
    clock.now += 100
    assert [autoscaler.get_target_count(assignment_count) for assignment_count in (9, 3, 1)] == [4, 3, 1]
    resources.clear()
    clock.now += 500
    autoscaler.get_target_count(1)
    clock.now += 500
    with pytest.raises(ClusterError, match="no node with a worker's resources"):
        autoscaler.get_target_count(1)
