"""The interface through which a run reports progress and warnings."""

import warnings
from collections.abc import Callable, Generator
from contextlib import contextmanager
from functools import cached_property

ProgressCallback = Callable[[int, int], None]
"""Takes the number of steps and of tokens completed since the last call."""


class Progress:
    """Discards progress and notes, and issues warnings through `warnings.warn`. Subclass it to display them."""

    @contextmanager
    def stage(self, title: str, total: int | None = None) -> Generator[ProgressCallback]:
        """Enter a stage of `total` steps, and yield the callback that advances it."""
        yield lambda steps, tokens: None

    def note(self, message: str) -> None:
        """Report information that needs no action."""

    def warn(self, message: str) -> None:
        warnings.warn(message, stacklevel=2)

    def warn_once(self, message: str) -> None:
        """Warn unless `message` was already issued. Many actors and tasks may issue the same warning."""
        if message not in self._warned_messages:
            self._warned_messages.add(message)
            self.warn(message)

    @cached_property
    def _warned_messages(self) -> set[str]:
        return set()
