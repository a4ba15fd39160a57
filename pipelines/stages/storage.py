"""Checks that a store is persistent, shared by all nodes and large enough, and retries after storage outages."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

from ...cluster import Executor, is_in_job_copy
from ...store import StorageError, Store, UnavailableError
from ..errors import InputError
from ..progress import Progress

MIN_COMPRESSION_RATIO = 0.7
"""A lower bound on compressed size / uncompressed size, for the activations of real models."""
_RETRY_DELAYS = (1, 2, 4, 8, 15, 30, 60, 120, 120, 120, 120)
_RETRY_RESET_SECONDS = 3600
"""If an attempt runs longer than this before it fails, the backoff restarts at the first of `_RETRY_DELAYS`."""
_SHARED_STORE_HINT = "set --store to an s3:// URL, or to a directory that every node mounts at the same path"


def check_store_is_persistent(store: Store) -> None:
    if not store.is_remote and is_in_job_copy(Path(store.path)):
        raise InputError(
            f"{store.path} is inside the job's copy of its working directory, which Ray deletes; {_SHARED_STORE_HINT}"
        )


def check_free_space(store: Store, required_bytes: int) -> None:
    """Raise `InputError` if `store` has too little free space for `required_bytes` of uncompressed activations."""
    free_bytes = store.get_free_bytes() if required_bytes else None
    if free_bytes is not None and free_bytes < MIN_COMPRESSION_RATIO * required_bytes:
        raise InputError(
            f"the activations need about {required_bytes / 1e9:,.1f} GB and {store.path} has "
            f"{free_bytes / 1e9:,.1f} GB available; free disk space, or capture less with --layers or --positions"
        )


@contextmanager
def check_shared_storage(store: Store, executor: Executor) -> Generator[Callable[[], None]]:
    """Check that every node of an external cluster can access `store`. Yield the check for new nodes to call."""
    if not executor.is_joined:
        yield lambda: None
        return
    if not store.is_remote and executor.is_on_head_disk(Path(store.path)):
        raise InputError(
            f"{store.path} is on the head's system disk, which workers cannot access; {_SHARED_STORE_HINT}"
        )
    with store.create_visibility_check() as check_visibility:
        executor.check_nodes(check_visibility)
        yield check_visibility


def retry_storage_generator[T, Note](
    generate: Callable[[], Iterable[T] | None], create_note: Callable[[str], Note]
) -> Iterator[T | Note]:
    """Yield from `generate()`, which must be idempotent, restarting it with backoff while storage is unavailable.

    Before each restart, yield `create_note(message)`. Raises `StorageError` once the delays are exhausted.
    """
    delays = iter(_RETRY_DELAYS)
    while True:
        start_time = time.monotonic()
        try:
            yield from generate() or ()
            return
        except UnavailableError as error:
            if _is_generator_closing(error):
                raise
            if time.monotonic() - start_time > _RETRY_RESET_SECONDS:
                delays = iter(_RETRY_DELAYS)
            if (delay := next(delays, None)) is None:
                raise StorageError(f"storage is unavailable after all retries: {error}") from None
        time.sleep(delay)
        yield create_note("storage is unavailable; retrying")


def retry_storage_operation[T](operation: Callable[[], T], progress: Progress) -> T:
    """Return `operation()`, which must be idempotent, retrying it with backoff while storage is unavailable."""
    *_, result = retry_storage_generator(lambda: [operation()], progress.note)
    return cast(T, result)


def _is_generator_closing(error: BaseException | None) -> bool:
    """Return whether `error` was raised while a generator was being closed, when it can no longer be retried."""
    return error is not None and (isinstance(error, GeneratorExit) or _is_generator_closing(error.__context__))
