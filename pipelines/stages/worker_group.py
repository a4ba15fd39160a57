"""One model's actors, which start on first use. Each reserves as many GPUs as the model needs."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ...cluster import ActorPool, ClusterError, Executor, Placement
from ...store import Store
from .model_loading import InsufficientMemoryError
from .storage import check_shared_storage, retry_storage_operation


@dataclass
class WorkerGroup:
    store: Store
    create_worker: Callable[[Placement], Any]
    executor: Executor
    workers: int | None = None
    gpus_per_worker: int | None = None
    pool_count: int = 1
    """The number of worker groups that share the cluster."""
    _placement: Placement | None = None
    _pool: ActorPool | None = None
    _cleanup: ExitStack = field(default_factory=ExitStack)

    def run_with_retries[T](self, work: Callable[[], T]) -> T:
        """Return `work()` and close the pool. Retry after a storage outage, or if the model needs more GPUs."""
        try:
            while True:
                try:
                    return retry_storage_operation(work, self.executor.progress)
                except InsufficientMemoryError as error:
                    self._increase_gpus(error)
        finally:
            self._close_pool()

    def get_pool(self) -> ActorPool:
        if self._pool is None:
            self._placement = self._placement or self.executor.plan_placement(self.workers, self.gpus_per_worker)
            check_visibility = self._cleanup.enter_context(check_shared_storage(self.store, self.executor))
            create_worker = partial(self.create_worker, self._placement)

            def create_checked_worker() -> Any:
                check_visibility()  # A node that joined late may not have access to the store.
                return create_worker()

            pool = self.executor.create_actor_pool(create_checked_worker, self._placement, self.pool_count)
            self._pool = self._cleanup.enter_context(pool)
        return self._pool

    def release_cores(self) -> None:
        """Close the pool if its actors reserve CPU cores, so that Ray can schedule tasks on those cores."""
        if self._placement and self._placement.cpus:
            self._close_pool()

    def _close_pool(self) -> None:
        self._pool = None
        self._cleanup.close()

    def _increase_gpus(self, error: InsufficientMemoryError) -> None:
        """Increase the GPUs per worker, at most twofold. Raise `error` if that fails or the user set the number."""
        old_gpus = self._placement.gpus if self._placement else 0
        self._close_pool()
        for gpus in range(2 * old_gpus, old_gpus, -1) if self.gpus_per_worker is None else ():
            with suppress(ClusterError):
                self._placement = self.executor.plan_placement(self.workers, gpus)
                self.executor.progress.note(f"the model does not fit with gpus_per_worker={old_gpus}; using {gpus}")
                return
        raise error
