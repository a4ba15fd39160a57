"""Recovery of an interrupted assignment: retry its uncommitted part, and isolate an input that always fails."""

from collections.abc import Callable
from dataclasses import replace

from ...cluster import MAX_ACTOR_FAILURES, AssignmentError, RetryPolicy
from ..errors import InputError
from ..progress import Progress
from .capture_planning import CaptureAssignment
from .sample_planning import SamplingAssignment

_SPLIT_FACTOR = 8
"""A failing assignment is split into this many parts. Each round of splitting may cost a model load."""
_MAX_SKIPPED_COUNT, _MAX_SKIPPED_FRACTION = 10, 0.05
"""A stage fails if it skips all its inputs or exceeds both limits, because the cause is then probably systematic."""
_MAX_CRASH_COUNT = 3
"""A stage also fails when more than this many inputs were skipped because they crashed their workers."""


class SkippedInputs:
    def __init__(self, input_count: int, progress: Progress) -> None:
        self.messages: dict[str, str] = {}
        """Maps the key of each skipped input to a message that names the input and the cause."""
        self._input_count, self._progress, self._crash_count = input_count, progress, 0

    def add(self, key: str, name: str, cause: str, crashed: bool) -> None:
        """Record a skipped input and warn about it. Raises `InputError` if too many inputs have failed."""
        self.messages[key] = message = f"{name}: {cause}"
        self._crash_count += crashed
        max_count = min(self._input_count - 1, max(_MAX_SKIPPED_COUNT, self._input_count * _MAX_SKIPPED_FRACTION))
        if len(self.messages) > max_count or self._crash_count > _MAX_CRASH_COUNT:
            raise InputError(f"too many inputs failed ({len(self.messages):,} so far); the last is {message}")
        self._progress.warn(f"skipped {message}")


class FailureRecovery[A: (CaptureAssignment, SamplingAssignment)](RetryPolicy):
    def __init__(
        self, get_remaining: Callable[[A], A], identify_input: Callable[[A], tuple[str, str]], skipped: SkippedInputs
    ) -> None:
        """`get_remaining` returns an assignment's uncommitted part. `identify_input` returns (key, description)."""
        self._get_remaining, self._identify_input, self._skipped = get_remaining, identify_input, skipped

    def handle_actor_failure(self, assignment: A, cause: str) -> list[A]:
        """Return the parts to retry. Committed progress resets the failure count, since nodes also fail at random."""
        remaining = self._get_remaining(assignment)
        failure_count = 1 if remaining.remaining_work < assignment.remaining_work else assignment.failure_count + 1
        if len(remaining) == 1 and failure_count >= MAX_ACTOR_FAILURES:
            cause = f"its worker died {failure_count} times ({cause}); it may need more memory"
            self._skipped.add(*self._identify_input(remaining), cause, crashed=True)
            return []
        if len(remaining) == 1 or failure_count == 1:
            return [replace(part, failure_count=failure_count) for part in remaining.split(1)]
        # Parts with several inputs get failure_count=1, to be split at their next failure. Single inputs restart at 0.
        return [replace(part, failure_count=int(len(part) > 1)) for part in remaining.split(_SPLIT_FACTOR)]

    def handle_assignment_error(self, assignment: A, error: AssignmentError) -> list[A]:
        remaining = self._get_remaining(assignment)
        if len(assignment) == len(remaining) == 1:
            self._skipped.add(*self._identify_input(remaining), str(error), crashed=False)
            return []
        return remaining.split(_SPLIT_FACTOR)

    def split_remaining(self, assignment: A, part_count: int) -> list[A]:
        return self._get_remaining(assignment).split(part_count)
