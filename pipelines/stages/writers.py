"""Writes to the store in background threads, so that the model does not wait for storage.

A unit is a Zarr group of activations. It is written, persisted (by fsync or upload), and then committed to the log.
"""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, Any

import polars as pl

from ...store import Store, commits, views
from ...store.unit_writer import Span, UnitWriter

if TYPE_CHECKING:
    from ..engine import Captured

MIN_UNIT_BYTES = 2**28
"""From this uncompressed size, a unit is committed as soon as fewer than `MAX_PENDING_COMMITS` are running."""
MAX_UNIT_BYTES = 2 * 2**30
"""A unit of this size is submitted even if `can_commit` is false, which blocks the writer thread."""
MAX_PENDING_BATCHES = 2
MAX_PENDING_COMMITS = 2
"""Writing one unit's data overlaps the final round trips of the previous unit's commit."""


class WritePipeline:
    """A worker's threads for writing, persisting and committing, shared by its assignments.

    At most `MAX_PENDING_BATCHES` batches wait or are being written, and `MAX_PENDING_COMMITS` units are
    committed while the next is written. Slow storage therefore slows the model instead of filling memory or TMPDIR.
    """

    def __init__(self) -> None:
        self._write_executor = ThreadPoolExecutor(1, "write")
        self._persist_executor = ThreadPoolExecutor(MAX_PENDING_COMMITS, "persist")
        self._commit_executor = ThreadPoolExecutor(1, "commit")
        self._writes: deque[Future[None]] = deque(maxlen=MAX_PENDING_BATCHES)
        self._commits: deque[Future[None]] = deque(maxlen=MAX_PENDING_COMMITS)

    @property
    def can_commit(self) -> bool:
        return len(self._commits) < MAX_PENDING_COMMITS or self._commits[0].done()

    def submit_write(self, write: Callable[[], None]) -> None:
        """Blocks while `MAX_PENDING_BATCHES` writes are unfinished."""
        if len(self._writes) == MAX_PENDING_BATCHES:
            self._writes[0].result()
        self._writes.append(self._write_executor.submit(write))

    def submit_commit(self, persist: Callable[[], None], commit: Callable[[Future[None]], None]) -> None:
        """Block the writer thread until `can_commit`, then schedule `persist()` and `commit(persist_future)`."""
        if not self.can_commit:
            wait([self._commits[0]])
        self._commits.append(self._commit_executor.submit(commit, self._persist_executor.submit(persist)))

    def submit_barrier(self, callback: Callable[[], None], last_write: Callable[[], None]) -> None:
        """Without blocking, schedule `last_write`, then `callback` after every commit submitted until then."""
        self._write_executor.submit(last_write)
        self._write_executor.submit(lambda: self._commit_executor.submit(callback))


class ActivationWriter:
    """Writes the batches of one assignment as units. After a failure it drops whatever is not committed."""

    def __init__(
        self,
        pipeline: WritePipeline,
        open_unit: Callable[[], UnitWriter],
        commit_seconds: float,
        committed_keys: set[str],
    ) -> None:
        """When a unit is committed, the `tokens_key` of each of its sequences is added to `committed_keys`."""
        self._pipeline, self._open_unit, self._commit_seconds = pipeline, open_unit, commit_seconds
        self._committed_keys = committed_keys
        self._error: Exception | None = None
        self._closed: Future[None] | None = None
        self._reset_unit()

    def _reset_unit(self) -> None:
        self._unit: UnitWriter | None = None
        self._unit_spans: list[Span] = []
        self._unit_bytes, self._unit_deadline = 0, time.monotonic() + self._commit_seconds

    def append_batch(self, spans: list[Span], batch: Captured) -> None:
        """Queue `batch`, whose arrays must not change afterwards. Raises the error of an earlier write or commit."""
        self._pipeline.submit_write(self._guard(lambda: self._write_batch(spans, batch)))
        if self._error:
            raise self._error

    def close(self) -> Future[None]:
        """Commit the remaining batches. The future resolves when they are durable, or fails with the first error."""
        if self._closed is None:
            self._closed = Future()
            self._pipeline.submit_barrier(self._resolve_future, self._guard(self._submit_unit))
        return self._closed

    def _resolve_future(self) -> None:
        assert self._closed is not None
        if self._unit:
            self._unit.discard()
        if self._error:
            self._closed.set_exception(self._error)
        else:
            self._closed.set_result(None)

    def _guard(self, action: Callable[[], None]) -> Callable[[], None]:
        """Wrap `action` so that it records its error, and is skipped after an earlier one."""

        def run_action() -> None:
            try:
                if not self._error:
                    action()
            except Exception as error:
                self._error = self._error or error

        return run_action

    def _write_batch(self, spans: list[Span], batch: Captured) -> None:
        self._unit = self._unit or self._open_unit()
        self._unit.append(spans, batch.residuals, batch.top_ids, batch.top_logits, batch.logsumexp, batch.next_logprob)
        self._unit_spans += spans
        self._unit_bytes += batch.residuals.nbytes + batch.top_ids.nbytes + batch.top_logits.nbytes
        size_limit = MIN_UNIT_BYTES if self._pipeline.can_commit else MAX_UNIT_BYTES
        if self._unit_bytes >= size_limit or time.monotonic() >= self._unit_deadline:
            self._submit_unit()

    def _submit_unit(self) -> None:
        unit, spans = self._unit, self._unit_spans
        if unit is None:
            return

        def commit_unit(persisted: Future[None]) -> None:
            wait([persisted])
            self._guard(persisted.result)()
            self._guard(commit_spans)()
            unit.discard()

        def commit_spans() -> None:
            unit.commit()
            self._committed_keys.update(span.tokens_key for span in spans)

        self._pipeline.submit_commit(unit.persist, commit_unit)
        self._reset_unit()


class SampleWriter:
    """Collects finished samples, and commits them in a background thread."""

    def __init__(self, store: Store, weights: str, commit_seconds: float) -> None:
        self._store, self._weights, self._commit_seconds = store, weights, commit_seconds
        self._executor = ThreadPoolExecutor(1, "commit")
        self._frames: list[pl.DataFrame] = []
        self._commit: Future[None] | None = None
        self._submitted_count = 0
        self._deadline = time.monotonic() + commit_seconds

    def add_sample(self, row: dict[str, Any]) -> None:
        # Convert each row now: converting all rows at commit time would hold the GIL for many decode steps.
        self._frames.append(pl.DataFrame([row], schema=views.DRAWS))

    @property
    def has_failed(self) -> bool:
        return self._commit is not None and self._commit.done() and self._commit.exception() is not None

    @property
    def is_due(self) -> bool:
        return len(self._frames) > self._submitted_count and time.monotonic() >= self._deadline

    def start_commit(self) -> None:
        """Wait for the previous commit. Unless it failed, start a commit of all uncommitted samples."""
        wait([self._commit] if self._commit else [])
        if self.has_failed:
            return
        self.wait_for_commit()
        if frames := list(self._frames):
            self._submitted_count = len(frames)
            self._commit = self._executor.submit(self._commit_frames, frames)
        self._deadline = time.monotonic() + self._commit_seconds

    def _commit_frames(self, frames: list[pl.DataFrame]) -> None:
        commits.add_samples(self._store, self._weights, pl.concat(frames, rechunk=True))

    def wait_for_commit(self) -> None:
        """Wait for the pending commit. If it fails, raise its error and keep its samples for the next commit."""
        commit, count, self._commit, self._submitted_count = self._commit, self._submitted_count, None, 0
        if commit:
            commit.result()
            del self._frames[:count]

    def flush(self) -> None:
        self.wait_for_commit()
        self.start_commit()
        self.wait_for_commit()
