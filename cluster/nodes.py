"""The nodes that a cluster has, and those that its autoscaler can start."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

import yaml

from .connection import is_embedded
from .errors import ClusterError
from .ray_compat import BOOTSTRAP_CONFIG_NAME, HEAD_RESOURCE, ray

NodeResources = Sequence[Mapping[str, float]]
"""For each node, its Ray resources, such as CPU and GPU."""

_CLOUD_PROVIDERS = ("aws", "gcp", "azure", "aliyun")


@dataclass(frozen=True)
class Node:
    node_id: str
    address: str
    cpu_count: int
    gpu_count: int


def _list_live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def list_nodes() -> list[Node]:
    """Return the live nodes, with their Ray resources."""
    entries = map(itemgetter("NodeID", "NodeManagerAddress", "Resources"), _list_live_nodes())
    return [
        Node(node_id, address, int(resources.get("CPU", 0)), int(resources.get("GPU", 0)))
        for node_id, address, resources in entries
    ]


def get_current_resources() -> NodeResources:
    return [node["Resources"] for node in _list_live_nodes()]


def get_max_resources() -> NodeResources:
    """Return the resources at maximum scale, from the cluster file: Ray does not expose its autoscaler's limits."""
    live_nodes = get_current_resources()
    head_nodes = [node for node in live_nodes if HEAD_RESOURCE in node]
    return max(live_nodes, head_nodes + get_startable_resources(_read_cluster_config()), key=_count_gpus_and_cpus)


def _count_gpus_and_cpus(nodes: NodeResources) -> list[float]:
    return [sum(node.get(resource, 0) for node in nodes) for resource in ("GPU", "CPU")]


def get_startable_resources(config: Mapping[str, Any]) -> list[Mapping[str, float]]:
    """Return the resources of each startable worker node, from LAYERTAP_GPU_NODES or else the cluster `config`."""
    if (declaration := os.environ.get("LAYERTAP_GPU_NODES")) and not is_embedded():
        if not (match := re.fullmatch(r"(\d{1,4})x(\d+)", declaration)):
            raise ClusterError(f"LAYERTAP_GPU_NODES={declaration!r} is invalid; use 8x4 for up to 8 nodes of 4 GPUs")
        return [{"GPU": int(match[2])}] * int(match[1])
    max_workers = config.get("max_workers", 0)
    nodes = [
        node_type.get("resources", {})
        for node_type in config.get("available_node_types", {}).values()
        for _ in range(min(max_workers, node_type.get("max_workers", 0)))
    ]
    return sorted(nodes, key=lambda node: _count_gpus_and_cpus([node]), reverse=True)[:max_workers]


def count_pending_machines() -> int:
    """Count the cluster file's machines that declare no resources and have not joined, so their GPUs are unknown."""
    node_types = _read_cluster_config().get("available_node_types", {}).values()
    expected_count = sum(node_type.get("min_workers", 0) for node_type in node_types if not node_type.get("resources"))
    return max(0, 1 + expected_count - len(_list_live_nodes()))


def _read_cluster_config() -> dict[str, Any]:
    """Return the cluster file that `ray up` copied to the head, if this process runs on the head."""
    path = Path.home() / BOOTSTRAP_CONFIG_NAME
    if is_embedded() or not path.is_file():
        return {}
    node_id = ray.get_runtime_context().get_node_id()
    is_head = any(node["NodeID"] == node_id and HEAD_RESOURCE in node["Resources"] for node in _list_live_nodes())
    return (is_head and yaml.safe_load(path.read_bytes())) or {}


def is_on_head_disk(path: Path) -> bool:
    config = _read_cluster_config()
    if config.get("provider", {}).get("type") not in _CLOUD_PROVIDERS or not get_startable_resources(config):
        return False
    return next(parent for parent in (path, *path.parents) if parent.exists()).stat().st_dev == os.stat("/").st_dev
