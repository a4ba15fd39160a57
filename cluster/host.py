"""`Host`, the Ray actor class. It holds one worker object, and runs its assignments (units of work) in time slices.

The driver keeps the next slice queued, so the worker never waits for a round trip. An actor that loses its
driver stops when the queued slices have run.

A worker's method is a generator of events. It may also yield a `Future` once only background work remains. The
generator is resumed when the future is done, and the actor runs its next assignment meanwhile.
"""

import gc
import resource
import sys
import time
from collections.abc import Callable, Generator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from .environment import Environment, call_with_environment, override_environment
from .ray_compat import ray
from .worker_warnings import pop_messages, record_warnings

GPU_RUNTIME_ENV = {"env_vars": {"LAYERTAP_GPU_PROCESS": "1"}}
"""A separate runtime environment stops Ray from reusing a CPU task's process, in which CUDA may have no devices."""
_MAX_IDLE_PEAK_BYTES = 2 * 2**30
"""A process with a higher peak RSS exits instead of idling, since its allocator may never return that memory."""


@dataclass
class SliceResult:
    events: list[Any] = field(default_factory=list)
    finished_ids: list[int] = field(default_factory=list)
    failed_ids: list[int] = field(default_factory=list)
    """The assignments that raised an exception, which `Host.raise_error` re-raises."""
    waiting_ids: list[int] = field(default_factory=list)
    """The assignments that are suspended on a `Future` that they yielded."""
    warnings: list[str] = field(default_factory=list)


class Host:
    def __init__(self) -> None:
        self._generators: dict[int, Generator[Any]] = {}
        self._futures: dict[int, Future[Any]] = {}
        self._errors: dict[int, Exception] = {}
        self._cleanup = ExitStack()

    def ping(self) -> None:
        """Do nothing. The reply shows that Ray has scheduled the actor and that its earlier calls have run."""

    def preload(self, environment: Environment, function: Callable[[], None]) -> None:
        call_with_environment(environment, function)

    def load(self, environment: Environment, create_worker: Callable[[], Any]) -> list[str]:
        """Create the worker, and return the warnings issued meanwhile."""
        # An exception in __init__ would reach the driver only as an actor failure, so the worker is created here.
        self._cleanup.enter_context(override_environment(environment))
        self._warnings = self._cleanup.enter_context(record_warnings())
        self._worker = create_worker()
        return pop_messages(self._warnings)

    def unload(self) -> None:
        """Free the worker and restore the environment, keeping the imported modules for the next `load`."""
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        if peak_bytes > _MAX_IDLE_PEAK_BYTES:
            ray.actor.exit_actor()
        del self._worker
        self._cleanup.close()
        gc.collect()
        gc.freeze()  # What remains is mostly modules, which later collections need not traverse.

    def begin(self, assignment_id: int, method: str, assignment: Any) -> None:
        self._generators[assignment_id] = _generate_events(getattr(self._worker, method), assignment)

    def advance(self, seconds: float, wait_for_futures: bool) -> SliceResult:
        """Run the assignments, oldest first, until one fails, none is runnable, or one yields after `seconds`.

        With `wait_for_futures`, first wait up to `seconds` for an assignment to become runnable.
        """
        result, deadline = SliceResult(), time.monotonic() + seconds
        if wait_for_futures and self._find_runnable() is None:
            wait(self._futures.values(), seconds, FIRST_COMPLETED)
        while (assignment_id := self._find_runnable()) is not None:
            self._resume_assignment(assignment_id, result)
            if result.failed_ids or time.monotonic() >= deadline:
                break
        result.waiting_ids, result.warnings = list(self._futures), pop_messages(self._warnings)
        return result

    def _find_runnable(self) -> int | None:
        if self._errors:  # Pause until the driver has collected each exception with `raise_error`.
            return None
        return next((key for key in self._generators if key not in self._futures or self._futures[key].done()), None)

    def _resume_assignment(self, assignment_id: int, result: SliceResult) -> None:
        self._futures.pop(assignment_id, None)
        try:
            event = next(self._generators[assignment_id])
        except StopIteration:
            del self._generators[assignment_id]
            result.finished_ids.append(assignment_id)
        except Exception as error:
            del self._generators[assignment_id]
            self._errors[assignment_id] = error
            result.failed_ids.append(assignment_id)
        else:
            if isinstance(event, Future):
                self._futures[assignment_id] = event
            else:
                result.events.append(event)

    def raise_error(self, assignment_id: int) -> None:
        """Re-raise an assignment's exception. It is a separate call, so that the preceding events are not lost."""
        raise self._errors.pop(assignment_id)

    def interrupt(self) -> None:
        """Close the assignments' generators. The worker's `finally` blocks can still commit."""
        generators, self._generators, self._futures = self._generators, {}, {}
        with ExitStack() as stack:
            for generator in generators.values():
                stack.callback(generator.close)


def _generate_events(method: Callable[[Any], Any], assignment: Any) -> Generator[Any]:
    yield from method(assignment)
