"""The backend for a bucket on S3 or an S3-compatible server."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import BinaryIO

import numpy as np
from obstore.exceptions import AlreadyExistsError
from obstore.store import S3Store

from ..errors import StorageError, StoreError, create_damaged_error
from ..ranges import split_by_total
from .base import MARKER, FileInfo
from .s3_client import AccessDeniedError, S3Connection

_THREAD_COUNT = 16
_MAX_CONCURRENT_PARTS = 32
"""Concurrent part uploads, divided among a unit's files by size. One S3 connection transfers under 100 MB/s."""
_PART_BYTES = 8 * 2**20
_MAX_GAP_BYTES = 2**20
"""Transferring a gap up to this size takes less time than the latency of another request."""
_MAX_UNMERGED_REQUESTS = 32
"""A read with at most this many requests is not merged across gaps, since its requests already run concurrently."""
_FETCH_BYTES = 8 * 2**20


class S3Backend:
    def __init__(self, bucket: str, prefix: str) -> None:
        self.path = f"s3://{bucket}/{prefix}".rstrip("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self._connection = S3Connection(bucket, self.path)
        self._is_writable: bool | None = None

    def _send_request[T](self, name: str, operation: Callable[[S3Store, str], T]) -> T:
        return self._connection.send_request(lambda client: operation(client, (self._prefix + name).rstrip("/")))

    def _send_bucket_request[T](self, name: str, operation: Callable[[S3Store, str], T]) -> T:
        """Like `_send_request`, for an operation whose 404 response can only mean that the bucket is missing."""
        try:
            return self._send_request(name, operation)
        except FileNotFoundError:
            raise self._connection.create_missing_bucket_error() from None

    def map[T, R](self, function: Callable[[T], R], items: Sequence[T]) -> Iterable[R]:
        if len(items) < 2:
            return list(map(function, items))
        failures: list[StorageError] = []

        def call_unless_failed(item: T) -> R:
            if failures:  # Fail fast, or each remaining item would wait for its own timeout.
                raise failures[0]
            try:
                return function(item)
            except StorageError as error:
                failures.append(error)
                raise

        with ThreadPoolExecutor(_THREAD_COUNT) as pool:
            return list(pool.map(call_unless_failed, items))

    def exists(self, name: str) -> bool:
        return self._get_file_info(name) is not None

    def _get_file_info(self, name: str) -> FileInfo | None:
        with suppress(FileNotFoundError):
            metadata = self._send_request(name, S3Store.head)
            return FileInfo(name, metadata["size"], metadata["last_modified"].timestamp())

    def read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return self._send_request(name, lambda client, key: client.get(key).bytes().to_bytes())

    def _read_committed[T](self, name: str, operation: Callable[[S3Store, str], T]) -> T:
        try:
            return self._send_request(name, operation)
        except (FileNotFoundError, EOFError) as error:
            cause = "the file is truncated" if isinstance(error, EOFError) else "the file is missing"
            raise create_damaged_error(f"{self.path}/{name}", cause) from None

    def read_suffix(self, name: str, size: int) -> bytes:
        return bytes(
            self._read_committed(name, lambda client, key: client.get(key, options={"range": {"suffix": size}}).bytes())
        )

    def read_ranges(self, name: str, ranges: Sequence[Sequence[int]]) -> Iterator[bytes]:
        starts, lengths = np.array(ranges, np.int64).reshape(-1, 2).T
        gaps = np.append(starts[1:] - (starts + lengths)[:-1], 0)
        max_gap = _MAX_GAP_BYTES if np.count_nonzero(gaps) >= _MAX_UNMERGED_REQUESTS else 0
        for batch in split_by_total(lengths + np.where(gaps <= max_gap, gaps, 0), _FETCH_BYTES):
            bounds = {"starts": starts[batch].tolist(), "lengths": lengths[batch].tolist()}
            fetch = partial(S3Store.get_ranges, **bounds, coalesce=max_gap)
            yield from map(bytes, self._read_committed(name, fetch))

    def list_names(self, directory: str, after: str = "") -> list[str]:
        def list_keys(client: S3Store, key: str) -> list[str]:
            if after:
                return [entry["path"] for entry in client.list(key, offset=f"{key}/{after}").collect()]
            listing = client.list_with_delimiter(key or None)
            return [*listing["common_prefixes"], *(entry["path"] for entry in listing["objects"])]

        prefix = f"{self._prefix}{directory}/" if directory else self._prefix
        keys = self._send_bucket_request(directory, list_keys)
        # A web console creates a directory as an empty object whose key is the prefix itself.
        return list({key[len(prefix) :].partition("/")[0] for key in keys} - {""})

    def list_files(self, name: str) -> list[FileInfo]:
        infos = [
            FileInfo(entry["path"][len(self._prefix) :], entry["size"], entry["last_modified"].timestamp())
            for entry in self._send_bucket_request(name, lambda client, key: client.list(key).collect())
        ]
        return infos or ([info] if (info := self._get_file_info(name)) else [])

    def initialize(self, marker: bytes) -> None:
        self.create(MARKER, marker)

    def write(self, name: str, content: bytes) -> None:
        self._send_bucket_request(name, lambda client, key: client.put(key, content, chunk_size=_PART_BYTES))

    def upload(self, name: str, file: BinaryIO, max_concurrency: int) -> None:
        def put_file(client: S3Store, key: str) -> None:
            file.seek(0)
            client.put(key, file, chunk_size=_PART_BYTES, max_concurrency=max_concurrency)

        self._send_bucket_request(name, put_file)

    def create(self, name: str, content: bytes) -> bool:
        try:
            self._send_bucket_request(name, lambda client, key: client.put(key, content, mode="create"))
        except AlreadyExistsError:
            return False
        return True

    def touch(self, name: str) -> None:
        self.write(name, b"")

    def create_attempt(self, name: str) -> _S3Attempt:
        return _S3Attempt(self, name)

    def is_writer_alive(self, attempt: str) -> None:
        return None

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._send_request(name, S3Store.delete)

    def remove_directory(self, name: str) -> None:
        if keys := [self._prefix + file.name for file in self.list_files(name)]:
            self._send_bucket_request(name, lambda client, _: client.delete(keys))

    def is_writable(self) -> bool:
        """Test write access with a conditional write of the existing marker. Raises StoreError if that succeeds."""
        if self._is_writable is None and (marker := self.read(MARKER)) is not None:
            try:
                if self.create(MARKER, marker):
                    raise StoreError(
                        f"the server of {self.path} ignores conditional writes (If-None-Match), so one commit could "
                        "overwrite another; upgrade the server, or use a directory"
                    )
                self._is_writable = True
            except AccessDeniedError:
                self._is_writable = False
        return bool(self._is_writable)

    def get_free_bytes(self) -> None:
        return None


class _S3Attempt:
    """Stages a unit in unnamed temporary files until `persist` uploads it, because S3 objects cannot be appended to."""

    def __init__(self, backend: S3Backend, name: str) -> None:
        self.location = f"{tempfile.gettempdir()} (TMPDIR, where units are staged for upload)"
        self._backend, self._name = backend, name
        self._files: dict[str, BinaryIO] = {}

    def create_file(self, name: str) -> BinaryIO:
        self._files[f"{self._name}/{name}"] = file = tempfile.TemporaryFile()  # noqa: SIM115
        return file

    def persist(self) -> None:
        sizes = {name: file.seek(0, os.SEEK_END) for name, file in self._files.items()}  # A seek also flushes.
        total_bytes = sum(sizes.values())

        def upload_file(name: str) -> None:
            self._backend.upload(name, self._files[name], max(2, _MAX_CONCURRENT_PARTS * sizes[name] // total_bytes))

        self._backend.map(upload_file, list(sizes))

    def discard(self) -> None:
        """Delete only the staged files. Deleting uploads from a failing server would delay the caller's error."""
        for file in self._files.values():
            with suppress(OSError):
                file.close()

    def release(self, is_committed: bool) -> None:
        self.discard()
