"""The policy for retrying an interrupted assignment."""

from collections.abc import Sequence
from typing import Any

from .errors import AssignmentError, ClusterError

MAX_ACTOR_FAILURES = 3
"""An assignment is no longer retried after this many actor failures."""


class RetryPolicy:
    """Each method returns the assignments that replace `assignment`. By default, the whole assignment restarts."""

    def __init__(self) -> None:
        self._failed_assignments: list[Any] = []

    def handle_actor_failure(self, assignment: Any, cause: str) -> Sequence[Any]:
        self._failed_assignments.append(assignment)
        if sum(failed is assignment for failed in self._failed_assignments) >= MAX_ACTOR_FAILURES:
            raise ClusterError(
                f"a worker died {MAX_ACTOR_FAILURES} times on the same assignment ({cause}); "
                "committed work is kept, so free memory or lower --workers and rerun the command"
            )
        return [assignment]

    def handle_assignment_error(self, assignment: Any, error: AssignmentError) -> Sequence[Any]:
        raise error

    def split_remaining(self, assignment: Any, part_count: int) -> Sequence[Any]:
        """Return the unfinished work of `assignment`, which did not itself fail, in up to `part_count` parts."""
        return [assignment]
