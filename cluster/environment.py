"""The process's environment variables and CPU affinity."""

import os
from collections.abc import Callable, Generator, Mapping
from contextlib import contextmanager
from typing import Any

Environment = Mapping[str, str | None]
"""Environment variables by name. A value of None unsets the variable."""

# Workers need these even if they are set after Ray starts. If one is set, its whole group replaces the worker's values.
_FORWARDED_GROUPS = (
    ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
    ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT"),
    ("AWS_REGION", "AWS_DEFAULT_REGION"),
    ("AWS_ALLOW_HTTP",),
    ("AWS_SKIP_SIGNATURE",),
    ("AWS_VIRTUAL_HOSTED_STYLE_REQUEST",),
    ("HF_TOKEN",),
    ("LAYERTAP_STORAGE_SECONDS",),
)


def get_forwarded_environment() -> Environment:
    """Return the variables to forward to workers. Pass them as an argument, since Ray logs runtime environments."""
    groups = (group for group in _FORWARDED_GROUPS if any(name in os.environ for name in group))
    return {name: os.environ.get(name) for group in groups for name in group}


def _set_environment(values: Environment) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextmanager
def override_environment(values: Environment) -> Generator[None]:
    previous = {name: os.environ.get(name) for name in values}
    _set_environment(values)
    try:
        yield
    finally:
        _set_environment(previous)


def call_with_environment(values: Environment, function: Callable[..., Any], *arguments: Any) -> Any:
    with override_environment(values):
        return function(*arguments)


def count_available_cores() -> int:
    """Return the number of cores in this process's CPU affinity."""
    return os.process_cpu_count() or 1
