"""Opening a store, and looking up its log records and derived files. `Store` adds the views and arrays."""

import os
from collections.abc import Callable, Generator
from contextlib import contextmanager, suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any, Concatenate, NamedTuple, Self

from .backends.base import DIRECTORIES, MARKER, Backend, generate_attempt_id
from .backends.resolution import resolve_backend
from .commit_log import CommitLog, DraftLog
from .errors import StorageError, StoreError
from .format_version import FORMAT_VERSION, MARKER_CONTENT, read_format_version
from .records import Dataset, Labels, Model, Record


class _CacheEntry(NamedTuple):
    log_number: int
    version: object
    value: Any


def in_snapshot[S: Catalog, T, **P](method: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], T]:
    """Decorate a method so that all of its reads see the same state of the log."""

    @wraps(method)
    def call_in_snapshot(catalog: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        with catalog.log.snapshot():
            return method(catalog, *args, **kwargs)

    return call_in_snapshot


class Catalog:
    def __init__(self, log: CommitLog) -> None:
        self.log, self.backend = log, log.backend
        self.path: Any = log.backend.path
        """A `Path` for a directory, and the URL as a string for S3."""
        self._cache: dict[object, _CacheEntry | None] = {}

    @staticmethod
    def exists(path: str | os.PathLike[str]) -> bool:
        return resolve_backend(path).exists(MARKER)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        """Open the store in a directory or at an s3:// URL. Raises StoreError if there is none."""
        if not read_format_version(backend := resolve_backend(path)):
            backend.list_names("")  # Raises if the bucket itself is missing.
            raise StoreError(f"{path} is not a layertap store (it has no {MARKER}); check the path")
        return cls(CommitLog(backend))

    @classmethod
    def draft(cls, path: str | os.PathLike[str]) -> Self:
        """Like `create`, but commits stay in memory and nothing is written to `path`."""
        if not (exists := bool(read_format_version(backend := resolve_backend(path)))):
            _check_empty(backend)
        return cls(DraftLog(backend, exists))

    @classmethod
    def create(cls, path: str | os.PathLike[str]) -> Self:
        """Open the store at `path`, or create one. Raises StoreError if `path` contains other files."""
        if not read_format_version(backend := resolve_backend(path)):
            _check_empty(backend)
            backend.initialize(MARKER_CONTENT)
        backend.is_writable()  # Raises StoreError if an S3 server ignores conditional writes.
        return cls(CommitLog(backend))

    @property
    def format_version(self) -> int:
        return read_format_version(self.backend) or FORMAT_VERSION

    @property
    def is_writable(self) -> bool:
        return self.backend.is_writable()

    @property
    def is_remote(self) -> bool:
        return isinstance(self.path, str)

    def get_free_bytes(self) -> int | None:
        """Return the free space of the store's disk, or None for object storage."""
        return self.backend.get_free_bytes()

    @contextmanager
    def create_visibility_check(self) -> Generator[Callable[[], None]]:
        """Provide a picklable function that raises StoreError on a node that sees no store, or a copy, at `path`."""
        if isinstance(self.log, DraftLog) or not self.is_writable:
            yield partial(_check_visible, self.backend, MARKER if self.backend.exists(MARKER) else None)
            return
        self.backend.touch(name := f".{generate_attempt_id()}.witness")
        try:
            yield partial(_check_visible, self.backend, name)
        finally:
            with suppress(StorageError):  # A failed cleanup must not mask the exception that ended the context.
                self.backend.remove(name)

    def write_derived_file(self, name: str, content: bytes) -> str:
        """Write or replace a file that no record references, such as `report.html`, and return its location."""
        if isinstance(self.log, DraftLog):
            raise StoreError(f"{self.path} is open read-only, so {name} cannot be written there")
        self.backend.write(_validate_derived_name(name), content)
        return f"{self.path}/{name}"

    def read_derived_file(self, name: str) -> bytes | None:
        return self.backend.read(_validate_derived_name(name))

    def _get_cached[T](
        self, key: object, create: Callable[[], T], get_version: Callable[[], object] | None = None
    ) -> T:
        """Return `create()`, cached until a commit changes `get_version()`, or by default until any commit."""
        log_number = self.log.refresh()
        entry = self._cache.get(key)
        if entry is None or entry.log_number != log_number:
            version = get_version() if get_version else log_number
            if entry is None or entry.version != version:
                entry = self._cache[key] = None  # The old value is freed before the new one is built.
            entry = self._cache[key] = _CacheEntry(log_number, version, entry.value if entry else create())
        return entry.value

    @in_snapshot
    def list_models(self) -> list[Model]:
        latest = {record["name"]: record for record in self.log.records("model")}
        return list(self._get_cached("models", lambda: list(map(Model.from_record, latest.values()))))

    def get_model(self, name: str) -> Model:
        models = {model.name: model for model in self.list_models()}
        if name not in models:
            raise StoreError(f"{self.path} has no model {name!r}; it has {', '.join(models) or 'none'}")
        return models[name]

    @in_snapshot
    def list_datasets(self, model: str | None = None, dataset: str | None = None) -> list[Dataset]:
        """Return the current version of each dataset. Raises StoreError if `model` or `dataset` matches none."""
        model_names = [entry.name for entry in (self.list_models() if model is None else [self.get_model(model)])]
        latest = {(record["model"], record["name"]): record for record in self.log.records("dataset")}
        datasets = self._get_cached("datasets", lambda: list(map(Dataset.from_record, latest.values())))
        datasets = [entry for entry in datasets if entry.model in model_names]
        if dataset is not None and dataset not in (names := dict.fromkeys(entry.name for entry in datasets)):
            raise StoreError(f"{self.path} has no dataset {dataset!r}; it has {', '.join(names) or 'none'}")
        return [entry for entry in datasets if dataset in (None, entry.name)]

    def check_current(self, model: str, dataset: str, content: str) -> None:
        """Raise StoreError if the version with the digest `content` was replaced, since reads use the latest one."""
        if self.list_datasets(model, dataset)[0].content != content:
            raise StoreError(
                f"another job has changed the rows or settings of {dataset} in {self.path}; "
                "wait for it to finish and rerun, or use another --store"
            )

    def list_label_versions(self) -> list[Labels]:
        """Return every label version, oldest first. A dataset's last version is its current one."""
        return [Labels.from_record({**record, "version": i}) for i, record in enumerate(self.log.records("labels"), 1)]

    def get_labels(self, dataset: Dataset) -> Labels | None:
        versions = [v for v in self.list_label_versions() if (v.model, v.dataset) == (dataset.model, dataset.name)]
        return versions[-1] if versions else None

    @in_snapshot
    def get_annotation(self, dataset: Dataset) -> Record | None:
        """Return the record of a problem's current token annotation."""
        records = self.log.records("annotation", model=dataset.model, dataset=dataset.name)
        record = records[-1] if records and dataset.problem else None
        if record and record["table"]["path"] in self.log.lost_tables:
            # With "lost", the recorded annotator equals no configured one, so the next run annotates again.
            return record | {"annotator": record["annotator"] | {"lost": True}}
        return record

    @in_snapshot
    def list_units(self, **fields: object) -> list[Record]:
        """Return the records of the units that have not been dropped, in order of precedence."""
        dropped = {number for record in self.log.records("drop") for number in record["units"]}
        units = (unit for unit in self.log.records("activations", **fields) if unit["number"] not in dropped)
        return sorted(units, key=lambda unit: unit["rank"] or unit["number"])

    def list_latest_results(self) -> list[Record]:
        """Return the last record of each result key."""
        return list({record["key"]: record for record in self.log.records("result")}.values())


def _validate_derived_name(name: str) -> str:
    segments = name.split("/")
    if segments[0] in (*DIRECTORIES, MARKER) or any(not segment or segment.startswith(".") for segment in segments):
        raise StoreError(f"{name!r} is not a valid name for a derived file")
    return name


def _check_empty(backend: Backend) -> None:
    expected_names = (*DIRECTORIES, MARKER)  # Another job may be creating the store concurrently.
    is_file = isinstance(backend.path, Path) and backend.path.is_file()
    if is_file or any(name not in expected_names and not name.startswith(".") for name in backend.list_names("")):
        raise StoreError(f"{backend.path} contains other files and is not a store; use a new or empty directory")


def _check_visible(backend: Backend, name: str | None) -> None:
    if name and not backend.exists(name):
        is_remote = isinstance(backend.path, str)
        fix = "give every node the same AWS_ variables" if is_remote else "use a shared directory or an s3:// URL"
        raise StoreError(f"this node does not see the store at {backend.path}; {fix}")
