"""The commit log: numbered JSON records. A table or unit exists only once a record references it."""

import io
import json
import re
import time
from collections import defaultdict
from collections.abc import Callable, Container, Generator
from contextlib import contextmanager, suppress
from functools import cached_property, partial

import google_crc32c
import polars as pl

from . import views
from .backends.base import Backend, generate_attempt_id
from .errors import DamagedError, StorageError, StoreError, UnavailableError, create_damaged_error
from .format_version import upgrade_format_for
from .records import Record, TableReference, get_table_references
from .spool import Spool
from .units import pack_spans

_KINDS = (
    "model", "dataset", "samples", "labels", "annotation", "activations", "direction", "drop", "result", "study",
    "repair",
)  # fmt: skip
UNIT_PATH, TABLE_PATH = re.compile(r"units/[0-9a-f]{32}"), re.compile(r"tables/[0-9a-f]{32}\.parquet")
_MAX_MISSING_RECORDS = 10_000
"""A larger gap in the record numbers is one error, probably a misnamed file. Reading each number could take hours."""
_LOST_TABLE_SCHEMAS = {"samples": views.DRAWS, "labels": views.VERDICTS, "annotation": views.ANNOTATION}
"""Records of these kinds stay valid if their table is lost. The table reads as empty, and the next run refills it."""


def _compute_checksum(content: bytes) -> str:
    return f"{google_crc32c.value(content):08x}"


def _add_envelope(body: bytes) -> bytes:
    return b'{"crc32c":"%s","record":%s}' % (_compute_checksum(body).encode(), body)


def _encode_record(kind: str, fields: dict[str, object]) -> bytes:
    return _add_envelope(json.dumps({"kind": kind, **fields}, allow_nan=False).encode())


_BODY = slice(len(_add_envelope(b"")) - 1, -1)  # The bytes of a log file that contain the record.


def get_record_name(number: int, extension: str = "json") -> str:
    return f"log/{number:08d}.{extension}"


class CommitLog:
    def __init__(self, backend: Backend, skip_damaged_records: bool = False) -> None:
        """With `skip_damaged_records`, the error of a damaged record is stored in `damaged_records` and not raised."""
        self.backend, self._skip_damaged_records = backend, skip_damaged_records
        self._snapshot_depth = 0
        self._part_readers: dict[str, Callable[[], bytes]] = {}
        self._reset()

    def _reset(self) -> None:
        self.damaged_records: dict[int, DamagedError] = {}
        self.lost_tables: set[str] = set()
        self._fenced_paths: set[str] = set()  # Garbage-collected paths. A later record that references one is ignored.
        self._records: dict[str | None, list[Record]] = defaultdict(list)
        self._tables: dict[str, pl.DataFrame] = {}
        self._last_read = self._last_known = 0  # The highest record number parsed, and the highest known to exist.

    def records(self, kind: str | None = None, **fields: object) -> list[Record]:
        """Return the committed records of `kind` (default: all) that have these field values, oldest first."""
        self.refresh()
        return [record for record in self._records[kind] if fields.items() <= record.items()]

    @contextmanager
    def snapshot(self) -> Generator[None]:
        """Stop polling for other writers' commits, so that reads in the context are consistent and send no request."""
        self.refresh()
        self._snapshot_depth += 1
        try:
            yield
        finally:
            self._snapshot_depth -= 1

    def refresh(self) -> int:
        """Read the records committed since the last call, and return the number of the last record."""
        if self._last_read == self._last_known and (
            self._snapshot_depth or (self._last_read and not self.backend.exists(get_record_name(self._last_read + 1)))
        ):
            return self._last_read
        numbers = range(self._last_read + 1, self._find_last_number() + 1)
        contents = self.backend.map(self.backend.read, list(map(get_record_name, numbers)))
        for number, content in zip(numbers, contents, strict=True):
            try:
                self._add_record(self._parse_record(number, content))
            except DamagedError as error:  # A later repair record may void it.
                self.damaged_records[number] = error
            self._last_read = number
        if self.damaged_records and not self._skip_damaged_records:
            first_error = self.damaged_records[min(self.damaged_records)]
            self._reset()
            raise first_error
        return self._last_read

    def _find_last_number(self) -> int:
        names = self.backend.list_names("log", after=f"{self._last_known:08d}.z" if self._last_known else "")
        numbered = (name for name in sorted(names, reverse=True) if re.fullmatch(r"[0-9]{8}\.(json|last)", name))
        last = int(next(numbered, f"{self._last_known:08d}")[:8])
        if last - self._last_known > len(names) + _MAX_MISSING_RECORDS:
            raise StoreError(f"{self.backend.path}/log is missing most records before {last}; restore it from a backup")
        self._last_known = last
        return last

    def _parse_record(self, number: int, content: bytes | None) -> Record:
        path = f"{self.backend.path}/{get_record_name(number)}"
        if content is None or _add_envelope(content[_BODY]) != content:
            raise create_damaged_error(path, "the file is missing" if content is None else "wrong checksum")
        record = json.loads(content[_BODY])
        if record["kind"] not in _KINDS:
            raise StoreError(f"{path} has the unknown record kind {record['kind']!r}; upgrade layertap")
        # Maintenance deletes referenced paths, so a record must not be able to reference one outside the store.
        if record["kind"] == "activations" and not UNIT_PATH.fullmatch(record["path"]):
            raise create_damaged_error(path, "invalid unit path")
        if not all(TABLE_PATH.fullmatch(table["path"]) for table in get_table_references(record)):
            raise create_damaged_error(path, "invalid table path")
        return record | {"number": number}

    def _add_record(self, record: Record) -> None:
        # A writer that was presumed dead may commit after its files were deleted.
        if self._fenced_paths & {record.get("path"), *(table["path"] for table in get_table_references(record))}:
            return
        if record["kind"] == "repair":
            self._apply_repair(record)
        elif record["kind"] == "activations":
            record["spans"] = pack_spans(record["spans"])
        self._records[None].append(record)
        self._records[record["kind"]].append(record)

    def _apply_repair(self, repair: Record) -> None:
        self._fenced_paths.update(repair["attempts"])
        self.lost_tables.update(repair["tables"])
        voided = set(repair["records"])
        self.damaged_records = {number: error for number, error in self.damaged_records.items() if number not in voided}
        for record in self._records[None]:
            if not any(table["path"] in repair["tables"] for table in get_table_references(record)):
                continue
            if record["kind"] in _LOST_TABLE_SCHEMAS:
                self._tables[record["table"]["path"]] = _LOST_TABLE_SCHEMAS[record["kind"]].to_frame()
            elif record["kind"] == "dataset":  # Void the earlier versions too, or one of them would become current.
                earlier = (r for r in self._records["dataset"] if r["number"] <= record["number"])
                voided |= {r["number"] for r in earlier if (r["model"], r["name"]) == (record["model"], record["name"])}
            elif record["kind"] in ("result", "direction"):
                voided.add(record["number"])
        for kind, records in self._records.items():
            self._records[kind] = [record for record in records if record["number"] not in voided]

    def commit(self, kind: str, **fields: object) -> int:
        """Append a record and return its number. Every file that it references must already be durable."""
        content = _encode_record(kind, fields)
        upgrade_format_for(self.backend, {"kind": kind, **fields})
        number = self._find_last_number() + 1
        while not self._try_commit(number, content):
            number = max(number, self._find_last_number()) + 1
        return number

    def commit_unless_superseded(self, number: int, ignored_kinds: Container[str], kind: str, **fields: object) -> bool:
        """Commit only if every record after `number` is of `ignored_kinds`, atomically. Return True on success."""
        while True:
            with self.snapshot():
                if any(r["number"] > number and r["kind"] not in ignored_kinds for r in self.records()):
                    return False
                number = self._last_read
            if self._try_commit(number + 1, _encode_record(kind, fields)):
                return True

    def _mark_last(self, number: int) -> None:
        self._last_known = number
        # Readers detect a missing newest record by its `.last` file. The commit is valid even if this write fails.
        with suppress(StorageError):
            self.backend.touch(get_record_name(number, "last"))
            self.backend.remove(get_record_name(number - 1, "last"))

    def _try_commit(self, number: int, content: bytes) -> bool:
        """Return False if another writer has committed a record with this number."""
        name = get_record_name(number)
        for delay in (0.01, 0.1, 0.5, 1, 2, 4, 8):
            existing = content if self.backend.create(name, content) else self.backend.read(name)
            if existing == content:  # If a response was lost, the retried write conflicts with this writer's record.
                self._mark_last(number)
            if existing is not None:
                return existing == content
            time.sleep(delay)  # Another writer's request for this number is in flight, and may still fail.
        raise UnavailableError(f"{self.backend.path}/{name} can be neither written nor read; rerun")

    def write_table(self, table: pl.DataFrame) -> TableReference:
        """Write a Parquet file and return the reference to put in a record."""
        buffer = io.BytesIO()
        table.write_parquet(buffer)
        return self.write_part(buffer.getvalue)

    def write_part(self, read_parquet_bytes: Callable[[], bytes]) -> TableReference:
        """Like `write_table`, for a function that returns the table's Parquet bytes."""
        name, content = f"tables/{generate_attempt_id()}.parquet", read_parquet_bytes()
        self.backend.write(name, content)
        return {"path": name, "crc32c": _compute_checksum(content)}

    def read_part(self, reference: TableReference) -> bytes:
        """Return a table's Parquet bytes. They are not cached in memory; those from S3 are cached under TMPDIR."""
        if read_cached := self._part_readers.get(reference["path"]):
            return read_cached()
        content = self.read_verified_bytes(reference)
        if isinstance(self.backend.path, str):
            self._part_readers[reference["path"]] = self._spool.append(content)
        return content

    @cached_property
    def _spool(self) -> Spool:
        return Spool()

    def read_table(self, reference: TableReference) -> pl.DataFrame:
        name = reference["path"]
        if name not in self._tables:
            read_bytes = self._part_readers.get(name) or partial(self.read_verified_bytes, reference)
            self._tables[name] = pl.read_parquet(read_bytes())
        return self._tables[name]

    def read_verified_bytes(self, reference: TableReference) -> bytes:
        content, path = self.backend.read(reference["path"]), f"{self.backend.path}/{reference['path']}"
        if content is None or _compute_checksum(content) != reference["crc32c"]:
            raise create_damaged_error(path, "the file is missing" if content is None else "wrong checksum")
        return content


class DraftLog(CommitLog):
    """A log whose commits stay in memory, so that a run can be planned without modifying the store."""

    def __init__(self, backend: Backend, exists: bool) -> None:
        super().__init__(backend)
        if exists:
            super().refresh()

    def refresh(self) -> int:
        return self._last_read

    def commit(self, kind: str, **fields: object) -> int:
        self._last_read += 1
        self._add_record({"kind": kind, **fields, "number": self._last_read})
        return self._last_read

    def write_part(self, read_parquet_bytes: Callable[[], bytes]) -> TableReference:
        self._part_readers[name := generate_attempt_id()] = read_parquet_bytes
        return {"path": name}
