"""Errors of Ray clusters, tasks and actors."""


class ClusterError(Exception):
    """Ray is unreachable, cannot satisfy a resource request, or loses workers repeatedly."""


class TaskDiedError(ClusterError):
    """The process that ran `items[index]` died on every attempt."""

    def __init__(self, index: int) -> None:
        super().__init__("a task's process died on every attempt, probably out of memory; free memory and rerun")
        self.index = index


class AssignmentError(ClusterError):
    """Raised by a worker when some input of its assignment fails. The other inputs may succeed."""


class BrokenWorkerError(ClusterError):
    """Raised by a worker whose process is no longer usable. It is handled as an actor failure."""
