"""Store errors. Each message is one line that names the cause and the fix."""

import errno
from collections.abc import Generator
from contextlib import contextmanager

_TRANSIENT_ERRNOS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN, errno.EAGAIN)
"""The errors that a network file system returns while its server is unreachable."""


class StoreError(Exception):
    """A store is missing, is damaged, or does not contain the requested data."""


class DamagedError(StoreError):
    """A committed file is missing or fails its checksum."""


class StorageError(StoreError):
    """The disk or the server failed. This does not imply damaged data, so it is never a reason to repair."""


class DiskFullError(StorageError):
    """A disk or a quota has no space left."""


class UnavailableError(StorageError):
    """A transient storage failure: a retry may succeed."""


def create_damaged_error(path: object, cause: str) -> DamagedError:
    return DamagedError(f"{path} is damaged ({cause}); restore it from a backup, or run `layertap verify --repair`")


@contextmanager
def translate_os_errors(path: object) -> Generator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            message = f"the disk of {path} is full; nothing committed is lost, so free space and rerun"
            raise DiskFullError(message) from error
        error_class = UnavailableError if error.errno in _TRANSIENT_ERRNOS else StorageError
        message = f"cannot use {error.filename or path} ({error.strerror or error}); fix that and rerun"
        raise error_class(message) from error
