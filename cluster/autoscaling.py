"""Computes the number of actors to request from Ray as nodes join and leave."""

import time

from . import nodes
from .errors import ClusterError
from .placement import Placement

_POLL_SECONDS = 1.0
_SCALE_UP_DELAY_SECONDS = 60.0
"""Extra nodes are requested only after this delay, since a shorter run would end before they start."""
_NO_CAPACITY_TIMEOUT_SECONDS = 600.0


class ActorAutoscaler:
    def __init__(self, placement: Placement, pool_count: int) -> None:
        self._placement, self._pool_count = placement, pool_count
        self.worker_count = placement.workers
        """The number of workers that fit on the current nodes, or the number that the user requested."""
        self.new_slot_count = 0
        """The number of additional workers that fit on newly joined nodes, and for which no assignment is queued."""
        self._polled_at = self._had_capacity_at = time.monotonic()
        self._first_loaded_at: float | None = None

    def record_actor_loaded(self) -> None:
        """Stop limiting the pool to 1/`pool_count` of the workers. The first call starts the scale-up delay."""
        self._pool_count, self._first_loaded_at = 1, self._first_loaded_at or time.monotonic()

    def get_target_count(self, assignment_count: int) -> int:
        now = time.monotonic()
        if now - self._polled_at >= _POLL_SECONDS:
            self._poll_capacity(now)
        self.new_slot_count = max(0, min(self.new_slot_count, self.worker_count - assignment_count))
        # To scale up, request twice the actors that fit: Ray adds nodes only for actors that it cannot schedule.
        can_scale = self._placement.elastic and now - (self._first_loaded_at or now) > _SCALE_UP_DELAY_SECONDS
        max_count = max(1, self.worker_count * (2 if can_scale else 1) // self._pool_count)
        return min(max_count, assignment_count + self.new_slot_count)

    def _poll_capacity(self, now: float) -> None:
        self._polled_at, capacity = now, self._placement.count_capacity(nodes.get_current_resources())
        if self._placement.elastic:
            self.new_slot_count += max(0, capacity - self.worker_count)
            self.worker_count = max(1, capacity)
        if capacity or self._placement.count_capacity(nodes.get_max_resources()):
            self._had_capacity_at = now
        elif now - self._had_capacity_at > _NO_CAPACITY_TIMEOUT_SECONDS:
            raise ClusterError(
                f"for {_NO_CAPACITY_TIMEOUT_SECONDS / 60:g} minutes Ray has had no node with a worker's resources; "
                "committed work is kept, so add a node and rerun the command"
            )
