"""Errors that are caused by the user's input or environment."""


class InputError(ValueError):
    """Invalid input. The message is one line that states the cause and the fix."""


def is_user_error(error: BaseException) -> bool:
    """Return whether the message of `error` is written for users. Any other error is a bug, and needs a traceback."""
    from ..cluster import ClusterError
    from ..probes import ConvergenceError, InsufficientDataError
    from ..store import StoreError

    return isinstance(
        error, InputError | StoreError | ClusterError | InsufficientDataError | ConvergenceError | OSError
    )
