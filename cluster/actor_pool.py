"""A pool of actors that each run one worker, and the dispatch of assignments to them."""

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from .autoscaling import ActorAutoscaler
from .connection import get_worker_environment
from .errors import AssignmentError, BrokenWorkerError, ClusterError
from .host import SliceResult
from .host_cache import acquire_host, release_host
from .placement import Placement
from .ray_compat import ray
from .retry_policy import MAX_ACTOR_FAILURES, RetryPolicy

MIN_SLICE_SECONDS, MAX_SLICE_SECONDS = 0.5, 4.0
_SLICES_PER_SECOND = 20
"""The pool's maximum rate of time slices (`Host.advance` calls). A large pool uses longer slices to stay below it."""
_SLICES_IN_FLIGHT = 2
"""Each actor has one running slice, and one queued slice that starts without a round trip to the driver."""
_GRACE_SECONDS = 20.0
"""The timeout for the workers of a stopped run to commit their finished work."""
_PENDING_NOTE_SECONDS = 20.0

type _Method = Literal["ping", "load", "begin", "advance", "raise_error", "interrupt"]


class ProgressListener(Protocol):
    def note(self, message: str) -> None: ...

    def warn_once(self, message: str) -> None: ...


class _Call(NamedTuple):
    reference: Any
    method: _Method
    assignment_id: int | None


@dataclass(eq=False)
class _Actor:
    handle: Any
    calls: deque[_Call] = field(default_factory=deque)
    """The calls in flight, in execution order."""
    assignments: dict[int, Any] = field(default_factory=dict)
    """The assignments by id, oldest first. An actor has two while the older one finishes in the background."""
    waiting_ids: Sequence[int] = ()
    """The ids of the assignments that wait for a future, such as a commit, and need no more computation."""
    part_count: int = 1
    """If greater than 1, the newest assignment will be interrupted and split into this many parts."""

    def has_call(self, *methods: _Method) -> bool:
        return any(call.method in methods for call in self.calls)

    def send_call(self, method: _Method, *arguments: Any, assignment_id: int | None = None) -> None:
        self.calls.append(_Call(getattr(self.handle, method).remote(*arguments), method, assignment_id))

    @property
    def is_computing(self) -> bool:
        return any(assignment_id not in self.waiting_ids for assignment_id in self.assignments)

    @property
    def is_available(self) -> bool:
        is_blocked = self.has_call("ping", "load", "raise_error", "interrupt")
        return not is_blocked and not self.is_computing and len(self.assignments) < 2


class ActorPool(AbstractContextManager["ActorPool"]):
    """Starts actors when there is work for them, and keeps their workers loaded until the context exits."""

    def __init__(
        self, create_worker: Callable[[], Any], placement: Placement, progress: ProgressListener, pool_count: int = 1
    ) -> None:
        """`pool_count` pools share the cluster. Each is limited to an equal share until one of its actors loads."""
        self._create_worker, self._placement, self._progress = create_worker, placement, progress
        self._autoscaler = ActorAutoscaler(placement, pool_count)
        self._actors: list[_Actor] = []
        self._queue: deque[Any] = deque()
        self._assignment_ids = itertools.count()
        self._max_actor_count = self._startup_failure_count = 0

    @property
    def worker_count(self) -> int:
        """The number of workers that fit on the current nodes, or the number that the user requested."""
        return self._autoscaler.worker_count

    def __exit__(self, *_: object) -> None:
        try:
            self._cancel_assignments()
        finally:
            for actor in list(self._actors):
                if actor.is_available:
                    self._release_actor(actor)
                else:
                    self._kill_actor(actor)

    def run(
        self,
        method: str,
        assignments: Iterable[Any],
        stop_event: threading.Event | None = None,
        retry_policy: RetryPolicy | None = None,
    ) -> Iterator[Any]:
        """Call the workers' generator `method` on each assignment, and yield its events.

        An assignment is one unit of work. `assignments` is consumed lazily: at most two per worker are queued.
        Without a `retry_policy`, a dead actor's assignment restarts on another actor, so it must be idempotent.
        A worker's exception is re-raised. Another thread can end the run by setting `stop_event`.
        """
        self._cancel_assignments()
        source, self._queue, self._autoscaler.new_slot_count = iter(assignments), deque(), 0
        policy, note_deadline = retry_policy or RetryPolicy(), time.monotonic() + _PENDING_NOTE_SECONDS
        while self._refill_queue(source) or any(actor.assignments for actor in self._actors):
            if stop_event and stop_event.is_set():
                raise ClusterError("the run was stopped")
            self._dispatch_assignments(method, can_split=retry_policy is not None)
            for actor in self._actors:
                self._request_slices(actor)
            actor_by_reference = {actor.calls[0].reference: actor for actor in self._actors if actor.calls}
            for reference in ray.wait(list(actor_by_reference), timeout=0.5)[0]:
                yield from self._collect_reply(actor_by_reference[reference], policy)
            if any(not actor.has_call("ping") for actor in self._actors):
                note_deadline = time.monotonic() + _PENDING_NOTE_SECONDS
            elif time.monotonic() > note_deadline:
                self._progress.note(f"waiting for Ray to allocate {'a GPU' if self._placement.gpus else 'CPU cores'}")
                note_deadline = math.inf

    def _refill_queue(self, source: Iterator[Any]) -> bool:
        """Fill the queue to two assignments per worker (a backlog triggers scale-up). Return whether it has any."""
        self._queue.extend(itertools.islice(source, max(0, 2 * self.worker_count - len(self._queue))))
        return bool(self._queue)

    def _dispatch_assignments(self, method: str, can_split: bool) -> None:
        if not can_split:
            self._autoscaler.new_slot_count = 0
        running_count = sum(actor.part_count for actor in self._actors if actor.assignments)
        actor_count = self._autoscaler.get_target_count(len(self._queue) + running_count)
        while len(self._actors) < actor_count:
            self._actors.append(actor := _Actor(acquire_host(self._placement)))
            actor.send_call("ping")
        self._max_actor_count = max(self._max_actor_count, actor_count)
        available_actors = [actor for actor in self._actors if actor.is_available]
        for actor in sorted(available_actors, key=lambda actor: len(actor.assignments))[: len(self._queue)]:
            assignment_id, actor.part_count = next(self._assignment_ids), 1
            actor.assignments[assignment_id] = assignment = self._queue.popleft()
            actor.send_call("begin", assignment_id, method, assignment)
        if can_split and self._autoscaler.new_slot_count:
            self._request_splits()

    def _request_splits(self) -> None:
        """Increment the `part_count` of a running actor for each idle actor that a newly joined node has added."""
        running = [actor for actor in self._actors if actor.is_computing and not actor.has_call("interrupt")]
        idle_count = sum(actor.is_available and not actor.assignments for actor in self._actors)
        requested_count = sum(actor.part_count - 1 for actor in self._actors if actor.assignments)
        for _ in range(min(idle_count - requested_count, self._autoscaler.new_slot_count) if running else 0):
            min(running, key=lambda actor: actor.part_count).part_count += 1
            self._autoscaler.new_slot_count -= 1

    def _request_slices(self, actor: _Actor) -> None:
        # Run no slice until `begin` replies: `_handle_failure` does not count a crash while `begin` is in flight.
        if not actor.assignments or actor.has_call("begin", "raise_error", "interrupt"):
            return
        seconds = min(max(MIN_SLICE_SECONDS, len(self._actors) / _SLICES_PER_SECOND), MAX_SLICE_SECONDS)
        if actor.part_count > 1:
            if not actor.calls:
                actor.send_call("interrupt")
        elif actor.is_computing:
            while len(actor.calls) < _SLICES_IN_FLIGHT:
                actor.send_call("advance", seconds, False)
        elif not actor.calls:
            actor.send_call("advance", seconds, True)

    def _collect_reply(self, actor: _Actor, policy: RetryPolicy) -> list[Any]:
        call = actor.calls[0]
        try:
            reply = ray.get(call.reference)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, AssignmentError) and call.assignment_id is not None:
                actor.calls.popleft()
                self._actors.remove(actor)
                self._actors.append(actor)  # Move it last, so the retry prefers other actors: its node may be faulty.
                self._requeue(policy.handle_assignment_error(actor.assignments.pop(call.assignment_id), error.cause))
            elif isinstance(error.cause, BrokenWorkerError):
                self._handle_failure(actor, str(error.cause), policy)
            else:
                if list(actor.assignments) == [call.assignment_id]:  # Its process is idle and can be reused.
                    self._release_actor(actor)
                else:
                    self._cancel_actors([actor])
                raise error.cause from error
        except ray.exceptions.OutOfMemoryError:
            self._handle_failure(actor, "its node ran out of memory", policy)
        except ray.exceptions.RayActorError:
            self._handle_failure(actor, "its process crashed or was killed, or its node was lost", policy)
        except ray.exceptions.RayError as error:
            cause = str(error).partition("\n")[0]
            raise ClusterError(f"a Ray call to a worker failed ({cause}); rerun the command") from error
        else:
            return self._handle_reply(actor, actor.calls.popleft().method, reply, policy)
        return []

    def _handle_reply(self, actor: _Actor, method: _Method, reply: Any, policy: RetryPolicy) -> list[Any]:
        match method:
            case "ping":
                actor.send_call("load", get_worker_environment(), self._create_worker)
            case "load":
                self._autoscaler.record_actor_loaded()
                for message in reply:
                    self._progress.warn_once(message)
            case "interrupt":
                *older, newest = actor.assignments.values()
                part_count, actor.part_count, actor.assignments = actor.part_count, 1, {}
                self._requeue(policy.split_remaining(newest, part_count))
                self._requeue_remaining(older, policy)
            case "advance":
                return self._handle_slice(actor, reply)
        return []

    def _handle_slice(self, actor: _Actor, result: SliceResult) -> list[Any]:
        self._startup_failure_count, actor.waiting_ids = 0, result.waiting_ids
        for assignment_id in result.finished_ids:
            del actor.assignments[assignment_id]
        for assignment_id in result.failed_ids:
            actor.send_call("raise_error", assignment_id, assignment_id=assignment_id)
        for message in result.warnings:
            self._progress.warn_once(message)
        return result.events

    def _requeue(self, assignments: Sequence[Any]) -> None:
        self._queue.extendleft(reversed(assignments))

    def _requeue_remaining(self, assignments: Sequence[Any], policy: RetryPolicy) -> None:
        """Requeue the unfinished part of each assignment, without counting a failure."""
        self._requeue([part for assignment in assignments for part in policy.split_remaining(assignment, 1)])

    def _release_actor(self, actor: _Actor) -> None:
        self._actors.remove(actor)
        release_host(actor.handle, self._placement)

    def _kill_actor(self, actor: _Actor) -> None:
        self._actors.remove(actor)
        ray.kill(actor.handle)

    def _handle_failure(self, actor: _Actor, cause: str, policy: RetryPolicy) -> None:
        self._kill_actor(actor)  # The actor may be unreachable but still running.
        self._progress.note(f"a worker died ({cause}); starting a replacement")
        if actor.has_call("begin"):
            self._requeue([actor.assignments.popitem()[1]])
        if actor.assignments:
            # The older of two assignments was only being committed, so the newer one is the likely cause.
            *older, newest = actor.assignments.values()
            self._requeue(policy.handle_actor_failure(newest, cause))
            self._requeue_remaining(older, policy)
            return
        # The actor died while loading or idle, so no assignment caused it.
        self._startup_failure_count += 1
        has_loaded_actor = any(not other.has_call("ping", "load") for other in self._actors)
        if self._startup_failure_count >= MAX_ACTOR_FAILURES * self._max_actor_count and not has_loaded_actor:
            raise ClusterError(
                f"workers repeatedly die before they start work ({cause}), probably out of memory; "
                "free memory, lower --workers or use a smaller dtype"
            )

    def _cancel_assignments(self) -> None:
        """Cancel the assignments of a run whose iterator was not exhausted."""
        self._cancel_actors([actor for actor in self._actors if actor.assignments])

    def _cancel_actors(self, actors: Sequence[_Actor]) -> None:
        try:
            if references := [actor.handle.interrupt.remote() for actor in actors]:
                ray.wait(references, num_returns=len(references), timeout=_GRACE_SECONDS)
        finally:
            for actor in actors:
                self._kill_actor(actor)
