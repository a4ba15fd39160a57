"""Collects the Python warnings of actors and tasks, whose output is not shown to the user."""

import warnings
from collections.abc import Generator
from contextlib import contextmanager

_IGNORE_ALL = ("ignore", None, Warning, None, 0)
"""The filter that PYTHONWARNINGS=ignore adds, which `ray submit` sets."""


@contextmanager
def record_warnings() -> Generator[list[warnings.WarningMessage]]:
    """Record the warnings of every thread that Python would show by default."""
    with warnings.catch_warnings(record=True) as records:
        filters: list[object] = warnings.filters  # ty: ignore[invalid-assignment]
        filters[:] = [entry for entry in filters if entry != _IGNORE_ALL]
        yield records


def pop_messages(records: list[warnings.WarningMessage]) -> list[str]:
    """Remove and return the messages in `records`. Other threads may append to it concurrently."""
    return [str(records.pop(0).message) for _ in range(len(records))]
