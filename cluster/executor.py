"""The interface through which pipelines run work on Ray."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from . import connection, host_cache, nodes
from .actor_pool import ActorPool, ProgressListener
from .environment import Environment, call_with_environment, override_environment
from .errors import ClusterError, TaskDiedError
from .host import GPU_RUNTIME_ENV
from .nodes import Node
from .placement import Placement, compute_placement
from .ray_compat import ray
from .worker_warnings import pop_messages, record_warnings


class Executor[Listener: ProgressListener = Any]:
    """Runs tasks and actors on the cluster at `address` (see `connect`), to which it connects on first use.

    `progress` receives notes and the Python warnings of workers. Methods raise `ClusterError` if Ray is unreachable
    or lacks the requested resources.
    """

    def __init__(self, address: str | None, progress: Listener) -> None:
        self._address, self.progress = address, progress

    @property
    def is_joined(self) -> bool:
        """Whether the cluster is an existing one, which may span machines. Reading this does not connect to it."""
        return connection.is_joined(self._address)

    def run_tasks[Shared, Item, Result](
        self,
        function: Callable[[Shared, Item], Result],
        shared: Shared,
        items: Sequence[Item],
        *,
        retries: int = 2,
        prefer_gpu: bool = False,
    ) -> Iterator[tuple[int, Result]]:
        """Yield `(index, function(shared, items[index]))` in completion order. A task has one thread.

        A task reserves one GPU if `prefer_gpu` is set and a live node has one. Otherwise it sees no GPUs.
        A task's exception is re-raised. If its process dies more than `retries` times, `TaskDiedError` is raised.
        """
        if not len(items):
            return
        connection.connect(self._address)
        environment, current_resources = connection.get_worker_environment(), nodes.get_current_resources()
        if prefer_gpu and any(node.get("GPU", 0) >= 1 for node in current_resources):
            host_cache.trim_idle_hosts()  # Idle actors may have reserved every GPU.
            options: dict[str, Any] = {"num_cpus": 0, "num_gpus": 1, "runtime_env": GPU_RUNTIME_ENV}
        elif any(node.get("CPU", 0) >= 1 for node in (*current_resources, *nodes.get_max_resources())):
            options, environment = dict[str, Any](num_cpus=1), {**environment, "CUDA_VISIBLE_DEVICES": ""}
        else:
            raise ClusterError("no current or startable Ray node has a CPU for tasks; start one with --num-cpus")
        task: Any = ray.remote(max_retries=retries, **options)(_run_task)
        shared_id, errors = ray.put(shared), ray.exceptions
        pending = {task.remote(environment, function, shared_id, item): index for index, item in enumerate(items)}
        try:
            while pending:
                (finished_reference,), _ = ray.wait(list(pending))
                index = pending.pop(finished_reference)
                try:
                    result, warning_messages = ray.get(finished_reference)
                except errors.RayTaskError as error:
                    raise error.cause from error
                except (errors.WorkerCrashedError, errors.OutOfMemoryError, errors.NodeDiedError) as error:
                    raise TaskDiedError(index) from error
                except errors.ObjectLostError as error:
                    raise ClusterError("a task's result was lost when its node failed; rerun the command") from error
                for message in warning_messages:
                    self.progress.warn_once(message)
                yield index, result
        finally:
            for pending_reference in pending:
                ray.cancel(pending_reference, force=True)

    def plan_placement(self, workers: int | None = None, gpus: int | None = None) -> Placement:
        """Return the placement of `workers` actors with `gpus` GPUs each. Default: one per GPU, else one per node."""
        connection.connect(self._address)
        placement = compute_placement(nodes.get_current_resources(), workers, gpus, nodes.get_max_resources())
        if gpus is None and not placement.gpus and (pending_count := nodes.count_pending_machines()):
            raise ClusterError(
                f"Ray has no GPU, but {pending_count} of the cluster file's machines have not joined yet; wait until "
                "`ray status` lists them, or run on CPUs with --set gpus_per_worker=0"
            )
        return replace(placement, elastic=workers is None and self.is_joined)

    def create_actor_pool(
        self, create_worker: Callable[[], Any], placement: Placement, pool_count: int = 1
    ) -> ActorPool:
        """Return a pool whose actors each call `create_worker` once. `pool_count` pools share the cluster."""
        connection.connect(self._address)
        return ActorPool(create_worker, placement, self.progress, pool_count)

    def prestart_actors(self, placement: Placement, preload: Callable[[], None]) -> None:
        """Start actors for a future pool, each of which calls `preload`. `close` kills those that remain unused."""
        connection.connect(self._address)
        host_cache.prestart_hosts(placement, preload)

    def close(self) -> None:
        host_cache.trim_idle_hosts()

    def is_on_head_disk(self, path: Path) -> bool:
        """Return whether `path` is on the system disk of a cloud cluster's head, which workers cannot access."""
        connection.connect(self._address)
        return nodes.is_on_head_disk(path)

    def run_on_nodes[Result](
        self, function: Callable[[Node], Result], reserves_gpus: bool = True
    ) -> dict[Node, Result | Exception]:
        """Call `function(node)` on all nodes concurrently, by default in a new process that reserves the node's GPUs.

        The result of a call that raises is its exception, and that of a call whose process dies is a `ClusterError`.
        """
        connection.connect(self._address)
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        references, environment = {}, connection.get_worker_environment()
        for node in nodes.list_nodes():
            options: dict[str, Any] = {"scheduling_strategy": NodeAffinitySchedulingStrategy(node.node_id, soft=False)}
            if reserves_gpus:
                options |= {"num_gpus": node.gpu_count, "runtime_env": GPU_RUNTIME_ENV, "max_calls": 1}
            task: Any = ray.remote(num_cpus=0, max_retries=0, **options)(call_with_environment)
            references[node] = task.remote(environment, function, node)
        return {node: _get_result_or_error(reference) for node, reference in references.items()}

    def check_nodes(self, check: Callable[[], None]) -> None:
        """Call `check` on each node. If it raises, raise a `ClusterError` that names the node."""
        errors = self.run_on_nodes(lambda _: check(), reserves_gpus=False)
        # Ignore a ClusterError: it means that the check's process or node died, and a dead node receives no work.
        if failed := [node for node, error in errors.items() if error and not isinstance(error, ClusterError)]:
            cause, suffix = errors[failed[0]], f" and {len(failed) - 1} more" if len(failed) > 1 else ""
            raise ClusterError(f"on node {failed[0].address}{suffix}: {cause}") from cause


def _run_task(
    environment: Environment, function: Callable[[Any, Any], Any], shared: Any, item: Any
) -> tuple[Any, list[str]]:
    from threadpoolctl import threadpool_limits

    # With a task on every core, more BLAS threads would only oversubscribe the cores.
    with override_environment(environment), threadpool_limits(1), record_warnings() as records:
        return function(shared, item), pop_messages(records)


def _get_result_or_error(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        return error.cause
    except ray.exceptions.RayError as error:
        return ClusterError(f"the process or its node died ({type(error).__name__})")
