"""The backend for a directory on a local or network file system."""

import errno
import fcntl
import os
import shutil
import socket
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from ..errors import StorageError, StoreError, create_damaged_error, translate_os_errors
from .base import DIRECTORIES, MARKER, FileInfo, generate_attempt_id

_NOT_FOUND_ERRORS = (FileNotFoundError, NotADirectoryError)
_NO_HARD_LINK_ERRNOS = (errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EMLINK)


@dataclass(frozen=True)
class LocalBackend:
    path: Path

    def map[T, R](self, function: Callable[[T], R], items: Sequence[T]) -> Iterable[R]:
        return map(function, items)

    def exists(self, name: str) -> bool:
        path = f"{self.path}/{name}"
        with translate_os_errors(self.path):
            # NFS caches a failed lookup for up to a minute, unless the parent directory is reopened.
            with suppress(*_NOT_FOUND_ERRORS, PermissionError):
                os.close(os.open(os.path.dirname(path), os.O_RDONLY | os.O_DIRECTORY))
            return os.path.isfile(path)

    def read(self, name: str) -> bytes | None:
        with translate_os_errors(path := self.path / name), suppress(*_NOT_FOUND_ERRORS):
            return path.read_bytes()

    @contextmanager
    def _open_committed(self, name: str) -> Generator[int]:
        with translate_os_errors(path := f"{self.path}/{name}"):
            try:
                with open(path, "rb", buffering=0) as file:
                    yield file.fileno()
            except _NOT_FOUND_ERRORS:
                raise create_damaged_error(path, "the file is missing") from None

    def read_suffix(self, name: str, size: int) -> bytes:
        with self._open_committed(name) as descriptor:
            return os.pread(descriptor, size, max(0, os.fstat(descriptor).st_size - size))

    def read_ranges(self, name: str, ranges: Sequence[Sequence[int]]) -> Iterator[bytes]:
        with self._open_committed(name) as descriptor:
            yield from (os.pread(descriptor, size, offset) for offset, size in ranges)

    def list_names(self, directory: str, after: str = "") -> list[str]:
        with translate_os_errors(self.path), suppress(*_NOT_FOUND_ERRORS):
            return [name for name in os.listdir(self.path / directory) if name > after]
        if directory == "log":  # Returning [] for a missing log would make the store appear to be empty.
            raise StoreError(f"{self.path / directory} is missing; restore it from a backup")
        return []

    def list_files(self, name: str) -> list[FileInfo]:
        infos, root = [], self.path / name
        with translate_os_errors(root):
            paths = [directory / file for directory, _, files in root.walk() for file in files]
            for path in paths or [root]:  # An empty directory is listed itself, so that it can be deleted.
                with suppress(*_NOT_FOUND_ERRORS):
                    status = path.lstat()
                    infos.append(FileInfo(str(path.relative_to(self.path)), status.st_size, status.st_mtime))
        return infos

    def initialize(self, marker: bytes) -> None:
        with translate_os_errors(self.path):
            for name in DIRECTORIES:
                (self.path / name).mkdir(parents=True, exist_ok=True)
            self.create(MARKER, marker)
            _sync_directory(self.path.parent)

    def write(self, name: str, content: bytes) -> None:
        with self._write_temporary_file(name, content) as temporary_path:
            temporary_path.replace(self.path / name)

    def create(self, name: str, content: bytes) -> bool:
        with self._write_temporary_file(name, content) as temporary_path:
            try:
                os.link(temporary_path, self.path / name)  # Unlike a rename, a link never replaces its target.
            except FileExistsError:
                return False
            except OSError as error:
                if error.errno not in _NO_HARD_LINK_ERRNOS:
                    raise
                raise StorageError(
                    f"the file system of {self.path} does not support hard links ({error.strerror}), which commits "
                    "need; use another disk, or an s3:// URL in place of a mounted bucket"
                ) from error
        return True

    @contextmanager
    def _write_temporary_file(self, name: str, content: bytes) -> Generator[Path]:
        directory, parent_name = (self.path / name).parent, name.rpartition("/")[0]
        path = self.path / (parent_name if parent_name in DIRECTORIES else "") / f".{generate_attempt_id()}.draft"
        with translate_os_errors(self.path):
            self._check_within_store(name)
            directory.mkdir(parents=True, exist_ok=True)
            try:
                with open(path, "xb") as file:
                    file.write(content)
                    _sync_file(file)
                yield path
            finally:
                path.unlink(missing_ok=True)
            _sync_directory(directory)

    def _check_within_store(self, name: str) -> None:
        """Raise StoreError if a symbolic link redirects `name` outside the store. DIRECTORIES may be such links."""
        directory = (self.path / name).parent
        if name.partition("/")[0] not in DIRECTORIES and not directory.resolve().is_relative_to(self.path.resolve()):
            raise StoreError(f"{directory} resolves to a path outside the store; remove that symbolic link")

    def touch(self, name: str) -> None:
        with translate_os_errors(self.path):
            (self.path / name).touch()

    def create_attempt(self, name: str) -> _LocalAttempt:
        return _LocalAttempt(self.path / name)

    def is_writer_alive(self, attempt: str) -> bool | None:
        try:
            with open(f"{self.path}/{attempt}.lease", "rb") as lease:
                fcntl.flock(lease, fcntl.LOCK_SH | fcntl.LOCK_NB)
                # Some network file systems do not share locks, so a free lock proves an exit only on the writer's host.
                return False if lease.read() == socket.gethostname().encode() else None
        except BlockingIOError:
            return True
        except OSError:
            return None

    def remove(self, name: str) -> None:
        with translate_os_errors(self.path):
            self._check_within_store(name)
            (self.path / name).unlink(missing_ok=True)

    def remove_directory(self, name: str) -> None:
        if (directory := self.path / name).is_symlink():
            return self.remove(name)
        with translate_os_errors(directory), suppress(FileNotFoundError):
            shutil.rmtree(directory)

    def is_writable(self) -> bool:
        directories = [self.path / name for name in DIRECTORIES if (self.path / name).exists()] or [self.path]
        # The mode is checked too, because `access` always succeeds for root.
        return all(os.access(path, os.W_OK) and path.stat().st_mode & 0o222 for path in directories)

    def get_free_bytes(self) -> int:
        return shutil.disk_usage(next(path for path in (self.path, *self.path.parents) if path.exists())).free


class _LocalAttempt:
    """Writes a unit in its final directory, and holds a lock on its `.lease` file until `release` or process exit."""

    def __init__(self, location: Path) -> None:
        self.location = location
        self._files: dict[Path, BinaryIO] = {}
        self._lease: BinaryIO | None = None

    def create_file(self, name: str) -> BinaryIO:
        if self._lease is None:
            self.location.parent.mkdir(exist_ok=True)
            self._lease = open(self.location.with_suffix(".lease"), "xb", buffering=0)  # noqa: SIM115
            with suppress(OSError):  # Without lock support the lease stays empty, and the writer's state is unknown.
                fcntl.flock(self._lease, fcntl.LOCK_EX)
                self._lease.write(socket.gethostname().encode())
        (path := self.location / name).parent.mkdir(parents=True, exist_ok=True)
        self._files[path] = open(path, "xb")  # noqa: SIM115
        return self._files[path]

    def persist(self) -> None:
        with ThreadPoolExecutor(16) as pool:  # fsync is I/O-bound, so the calls overlap.
            list(pool.map(_sync_file, self._files.values()))
        for file in self._files.values():
            file.close()
        for directory in {self.location.parent, self.location, *(path.parent for path in self._files)}:
            with suppress(FileNotFoundError):  # `UnitWriter.persist` raises a clearer error for a deleted unit.
                _sync_directory(directory)

    def discard(self) -> None:
        for file in self._files.values():
            with suppress(OSError):
                file.close()
        shutil.rmtree(self.location, ignore_errors=True)
        self.release(is_committed=False)

    def release(self, is_committed: bool) -> None:
        if self._lease:
            with self._lease, suppress(OSError):
                if is_committed or not self.location.exists():
                    os.unlink(self._lease.name)


def _sync_file(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def _sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
