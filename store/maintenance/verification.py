"""Reads every committed byte, and reports the damaged files."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from ..commit_log import CommitLog, get_record_name
from ..errors import DamagedError, StoreError, create_damaged_error
from ..records import Record, get_table_references
from ..shards import get_shard_name, read_verified_chunks
from ..store import Store
from ..unit_writer import build_unit_metadata
from ..units import Unit


class DamagedFile(NamedTuple):
    name: str
    """The file's path relative to the store."""
    message: str
    record_number: int
    record_kind: str | None
    """The kind of the record that references the file. None if the file is the record itself."""


class Verifier:
    """Verifies the files that were committed when it was created."""

    def __init__(self, store: Store) -> None:
        self.store = Store(log := CommitLog(store.backend, skip_damaged_records=True))  # A new Store has empty caches.
        with log.snapshot():
            self._records = [record for record in log.records() if get_table_references(record)]
            self._records += self.store.list_units()
            if not log.records() and not log.damaged_records and len(store.backend.list_names("tables")) > 2:
                raise StoreError(f"{store.path} has tables but no log; restore its log/ from a backup")
        self.step_count = len(self._records)

    def find_damaged_files(self, on_step: Callable[[], object] = lambda: None) -> list[DamagedFile]:
        """Return the damaged files. A backend failure raises StorageError."""
        files, log = {}, self.store.log  # `files` is keyed by name, since two records may reference one table.
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            for record_files in pool.map(self._verify_record, self._records):
                files |= {file.name: file for file in record_files}
                on_step()
        with log.snapshot():  # Omit dropped units and lost tables, including those recorded during verification.
            dropped = {number for record in log.records("drop") for number in record["units"]}
            records = [DamagedFile(get_record_name(n), str(e), n, None) for n, e in log.damaged_records.items()]
        return records + [f for f in files.values() if f.record_number not in dropped and f.name not in log.lost_tables]

    def _verify_record(self, record: Record) -> list[DamagedFile]:
        checks = {t["path"]: partial(self.store.log.read_verified_bytes, t) for t in get_table_references(record)}
        if record["kind"] == "activations":
            checks = dict(_create_unit_checks(Unit.from_record(self.store.backend, record), record["dtype"]))

        def run_check(name: str) -> DamagedFile | None:
            try:
                checks[name]()
            except DamagedError as error:
                return DamagedFile(name, str(error), record["number"], record["kind"])

        return list(filter(None, self.store.backend.map(run_check, list(checks))))


def _create_unit_checks(unit: Unit, dtype: str) -> Iterator[tuple[str, Callable[[], object]]]:
    """Yield each file's name, and a function that reads the file and raises DamagedError if it is damaged."""

    def compare_content(name: str, expected: bytes) -> None:
        if (content := unit.backend.read(name)) != expected:
            cause = "the file is missing" if content is None else "it differs from the commit record"
            raise create_damaged_error(f"{unit.backend.path}/{name}", cause)

    for file, expected in build_unit_metadata(unit, dtype).items():
        yield (name := f"{unit.name}/{file}"), partial(compare_content, name, expected)
    for array, layout in unit.arrays.items():
        for layer_index in range(layout.planes):
            name = f"{unit.name}/{get_shard_name(array, layer_index)}"
            chunks = read_verified_chunks(unit.backend, name, layout, np.arange(layout.chunk_count))
            yield name, partial(deque, chunks, maxlen=0)
