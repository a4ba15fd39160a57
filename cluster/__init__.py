"""Runs tasks and actors on Ray. Ray is imported on first use, so a command that has no work starts fast."""

from .actor_pool import ActorPool
from .connection import connect, disconnect
from .environment import count_available_cores
from .errors import AssignmentError, BrokenWorkerError, ClusterError, TaskDiedError
from .executor import Executor
from .nodes import Node
from .placement import Placement
from .ray_compat import is_in_job_copy
from .retry_policy import MAX_ACTOR_FAILURES, RetryPolicy
