"""Deletes the uncommitted files of writers that have exited. Other writers may be running meanwhile."""

import re
import time
from collections.abc import Iterator
from typing import NamedTuple

from ..commit_log import TABLE_PATH, UNIT_PATH
from ..errors import DiskFullError
from ..records import get_table_references
from ..store import Store

GRACE_SECONDS = 30 * 60
"""A writer of unknown state is presumed dead after this idle time. A running one commits within a minute or two."""
_WITNESS_GRACE_SECONDS = 30 * 24 * 3600
"""`Catalog.create_visibility_check` needs its `.witness` file while a job runs. It is empty, so keeping it is free."""
_TEMPORARY_FILE = r"\.[0-9a-f]{32}\.draft"
_MANAGED_NAMES = {
    "": rf"{_TEMPORARY_FILE}|\.[0-9a-f]{{32}}\.witness",
    "log": _TEMPORARY_FILE,
    "tables": rf"{_TEMPORARY_FILE}|[0-9a-f]{{32}}\.parquet",
    "units": r"[0-9a-f]{32}(\.lease)?",
}
"""For each directory, a regex of the file names that layertap creates. No other file is ever deleted."""


class GarbageEntry(NamedTuple):
    name: str
    size: int
    is_deleted: bool
    """False if the entry was kept because its writer may be running."""


def count_garbage_bytes(store: Store) -> int:
    """Return the total size of the files that `collect_garbage` would delete."""
    sizes, dead_names, expired_names = _find_garbage(store)
    return sum(sizes[name] for name in dead_names | expired_names if not name.endswith(".lease"))


def collect_garbage(store: Store) -> list[GarbageEntry]:
    """Delete the unreferenced files of dead writers, and return the entries found. The log must be undamaged."""
    sizes, dead_names, expired_names = _find_garbage(store)
    live = _remove_unless_live(store, dead_names)
    # A stalled writer may resume, so the repair record makes readers ignore any later commit of these files.
    if fenced := sorted(name for name in expired_names if UNIT_PATH.fullmatch(name) or TABLE_PATH.fullmatch(name)):
        try:
            store.log.commit("repair", attempts=fenced, tables=[], records=[])
        except DiskFullError:  # Delete the files first to make space. No writer can commit to a full disk either.
            live |= _remove_unless_live(store, expired_names)
            store.log.commit("repair", attempts=[name for name in fenced if name not in live], tables=[], records=[])
    live |= _remove_unless_live(store, expired_names)
    return [
        GarbageEntry(name, size, name in dead_names | expired_names)
        for name, size in sizes.items()
        if name not in live and not name.endswith((".lease", ".witness"))
    ]


def _find_garbage(store: Store) -> tuple[dict[str, int], set[str], set[str]]:
    """Return the size of each unreferenced name, the names whose writer is dead, and those past the grace period."""
    backend, sizes, dead_names, expired_names = store.backend, {}, set(), set()
    live, committed = _get_referenced_paths(store)
    for name in sorted(set(_list_managed_entries(store)) - live):
        if not (files := backend.list_files(name)):
            continue
        sizes[name], attempt = sum(file.size for file in files), name.removesuffix(".lease")
        files += backend.list_files(attempt) if attempt != name else []  # A lease has the age of its unit.
        age = time.time() - max(file.modified_time for file in files)
        is_alive = False if name in committed else backend.is_writer_alive(attempt)
        if is_alive is False:
            dead_names.add(name)
        elif is_alive is None and age > (_WITNESS_GRACE_SECONDS if name.endswith(".witness") else GRACE_SECONDS):
            expired_names.add(name)
    return sizes, dead_names, expired_names


def _remove_unless_live(store: Store, names: set[str]) -> set[str]:
    """Delete `names`, except those that a record now references. Return those exceptions."""
    live = names & _get_referenced_paths(store)[0]
    for name in sorted(names - live):  # A directory sorts before its lease.
        store.backend.remove_directory(name) if UNIT_PATH.fullmatch(name) else store.backend.remove(name)
    return live


def _get_referenced_paths(store: Store) -> tuple[set[str], set[str]]:
    """Return the paths that readers need, and all committed paths, including dropped units and lost tables."""
    log = store.log
    with log.snapshot():
        tables = {table["path"] for record in log.records() for table in get_table_references(record)}
        live = (tables - log.lost_tables) | {record["path"] for record in store.list_units()}
        return live, live | log.lost_tables | {record["path"] for record in log.records("activations")}


def _list_managed_entries(store: Store) -> Iterator[str]:
    for directory, pattern in _MANAGED_NAMES.items():
        if directory and not store.is_remote and (store.path / directory).is_symlink():
            continue  # Another store may share the directory, and its log may reference files in it.
        names = store.backend.list_names(directory)
        yield from (f"{directory}/{name}".lstrip("/") for name in names if re.fullmatch(pattern, name))
