"""The storage operations that the format needs, implemented by `local` and `s3`.

A `name` is a path relative to the store, such as `log/00000001.json`. Backend failures raise StorageError.
"""

import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

MARKER = "layertap.json"
DIRECTORIES = ("log", "tables", "units")


def generate_attempt_id() -> str:
    return uuid.uuid4().hex


class FileInfo(NamedTuple):
    name: str
    size: int
    modified_time: float


class Attempt(Protocol):
    """The files of one uncommitted unit (a Zarr group of activations), in a directory with a random name."""

    @property
    def location(self) -> object:
        """The local directory in which the files are written, for error messages."""

    def create_file(self, name: str) -> BinaryIO: ...

    def persist(self) -> None:
        """Make all files durable in the store."""

    def discard(self) -> None:
        """Delete the files. The caller must ensure that no log record references them."""

    def release(self, is_committed: bool) -> None:
        """Release the lock that marks the writer as alive. Garbage collection deletes any uncommitted files."""


class Backend(Protocol):
    """The file operations of a store. An implementation is picklable, and contains no credentials."""

    @property
    def path(self) -> Path | str: ...

    def map[T, R](self, function: Callable[[T], R], items: Sequence[T]) -> Iterable[R]:
        """Like the built-in `map`, but concurrent if the backend is remote."""

    def exists(self, name: str) -> bool: ...

    def read(self, name: str) -> bytes | None:
        """Return the file's content, or None if it does not exist."""

    def read_suffix(self, name: str, size: int) -> bytes:
        """Return the last `size` bytes, or fewer if the file is truncated. Raises DamagedError if it is missing."""

    def read_ranges(self, name: str, ranges: Sequence[Sequence[int]]) -> Iterator[bytes]:
        """Yield the bytes of each (offset, size) in `ranges`, sorted by offset. Errors are as in `read_suffix`."""

    def list_names(self, directory: str, after: str = "") -> list[str]:
        """List the direct children of `directory` that sort after `after`."""

    def list_files(self, name: str) -> list[FileInfo]:
        """List the file `name`, or recursively the files in the directory `name`."""

    def initialize(self, marker: bytes) -> None:
        """Create the store's layout and marker file, unless another job already has."""

    def write(self, name: str, content: bytes) -> None:
        """Write or replace a file, atomically and durably."""

    def create(self, name: str, content: bytes) -> bool:
        """Like `write`, but return False if the file exists, even if a retried request of this call created it."""

    def touch(self, name: str) -> None:
        """Create an empty file, which need not survive a crash."""

    def create_attempt(self, name: str) -> Attempt: ...

    def is_writer_alive(self, attempt: str) -> bool | None:
        """Return whether the process that writes the directory `attempt` is running, or None if that is unknown."""

    def remove(self, name: str) -> None:
        """Delete a file if it exists."""

    def remove_directory(self, name: str) -> None: ...

    def is_writable(self) -> bool: ...

    def get_free_bytes(self) -> int | None: ...
