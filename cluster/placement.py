"""Computes the number of actors that fit on a cluster, and the resources of each."""

from dataclasses import dataclass, replace

from .errors import ClusterError
from .nodes import NodeResources

_DEFAULT_CORES_PER_GPU = 8
"""Used if a GPU node declares no CPU resource, as in aws.yaml. A worker caps its threads at its machine's cores."""


@dataclass(frozen=True)
class Placement:
    """The number of workers, the `gpus` and `cpus` that each reserves, and the `threads` that each runs."""

    workers: int
    gpus: int
    cpus: int
    threads: int
    memory_share: float
    """The fraction of its device's free memory that a worker may use."""
    elastic: bool = False
    """Whether the number of workers follows the cluster's size."""

    def count_capacity(self, nodes: NodeResources) -> int:
        """Return the number of workers that fit on `nodes`. For CPU workers, it is capped at the number of nodes."""
        if self.gpus:
            return sum(int(node.get("GPU", 0) // self.gpus) for node in nodes)
        core_counts = _get_core_counts(nodes)
        return min(len(core_counts), sum(count // self.cpus for count in core_counts)) if self.cpus else self.workers


def compute_placement(
    nodes: NodeResources, workers: int | None, gpus: int | None = None, max_nodes: NodeResources = ()
) -> Placement:
    """Assign each worker `gpus` GPUs of one node. On CPUs, place one worker per node, or split cores among `workers`.

    `max_nodes` is the cluster after its autoscaler has started the maximum number of nodes.
    """
    max_nodes = max_nodes or nodes
    max_gpus = max((int(node.get("GPU", 0)) for node in max_nodes), default=0)
    gpus = min(max_gpus, 1) if gpus is None else gpus
    if gpus > max_gpus:
        raise ClusterError(
            f"gpus_per_worker={gpus} exceeds the GPU count of every current or startable Ray node (at most "
            f"{max_gpus}); use larger nodes or a smaller model, or lower gpus_per_worker"
        )
    if gpus:
        return _place_on_gpus(nodes, workers, gpus, max_nodes)
    has_enough_cores = sum(_get_core_counts(nodes)) >= (workers or 1)
    return _place_on_cpus(_get_core_counts(nodes if has_enough_cores else max_nodes), workers)


def _get_core_counts(nodes: NodeResources) -> list[int]:
    return [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]


def _place_on_gpus(nodes: NodeResources, workers: int | None, gpus: int, max_nodes: NodeResources) -> Placement:
    gpu_nodes = [node for node in nodes if node.get("GPU", 0) >= gpus]
    gpu_nodes = gpu_nodes or [node for node in max_nodes if node.get("GPU", 0) >= gpus]
    cores_per_gpu = min(node.get("CPU", 0) / node["GPU"] or _DEFAULT_CORES_PER_GPU for node in gpu_nodes)
    # GPU workers reserve no core, so that tasks can share their nodes.
    placement = Placement(1, gpus=gpus, cpus=0, threads=max(1, int(cores_per_gpu * gpus)), memory_share=1.0)
    if workers is not None and workers > (capacity := placement.count_capacity(max_nodes)):
        raise ClusterError(
            f"{workers} workers need {workers * gpus} GPUs and Ray has {capacity * gpus} at most; lower --workers"
        )
    return replace(placement, workers=workers or max(1, placement.count_capacity(nodes)))


def _place_on_cpus(core_counts: list[int], workers: int | None) -> Placement:
    if not core_counts:
        raise ClusterError("no current or startable Ray node has a CPU; start one with --num-cpus above 0")
    workers = workers or len(core_counts)
    if workers > sum(core_counts):
        raise ClusterError(f"{workers} workers need {workers} cores and Ray has {sum(core_counts)}; lower --workers")
    cpus = max(n for n in range(1, max(core_counts) + 1) if sum(count // n for count in core_counts) >= workers)
    workers_per_node = min(workers, max(core_counts) // cpus)
    return Placement(workers, gpus=0, cpus=cpus, threads=cpus, memory_share=1 / workers_per_node)
