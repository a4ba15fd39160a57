"""Frees space on a full disk by moving a unit to TMPDIR, while the unit stays readable."""

import os
import shutil
import tempfile
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

from ..errors import DiskFullError, translate_os_errors
from ..records import Record
from ..store import Store
from .garbage_collection import collect_garbage


@contextmanager
def relocate_unit(store: Store, record: Record) -> Generator[None]:
    """Within the context, replace the unit's files by symbolic links to copies under TMPDIR.

    On exit, restore the files unless the unit was dropped. Raises DiskFullError if TMPDIR has no space for the unit.
    """
    error = DiskFullError(
        f"rewriting {store.path}/{record['path']} without the dropped sequences needs up to "
        f"{record['bytes'] / 1e6:,.1f} MB on the store's disk or under TMPDIR; "
        "set TMPDIR to a directory on a disk with that much free space and rerun"
    )
    if store.is_remote:  # A remote store stages its units under TMPDIR, so TMPDIR's disk is the full one.
        raise error
    directory, backup = store.path / record["path"], None
    try:
        backup = Path(tempfile.mkdtemp(prefix="layertap-"))
        shutil.copytree(directory, backup, copy_function=_copy_durably, dirs_exist_ok=True)
    except OSError:
        if backup:
            shutil.rmtree(backup)
        raise error from None
    names = [path.relative_to(backup) for path in backup.rglob("*") if path.is_file()]
    try:
        with translate_os_errors(directory):
            for name in names:  # Unlink first, because a full disk may have no space for the symbolic link.
                (directory / name).unlink()
                (directory / name).symlink_to(backup / name)
        yield
    finally:
        is_dropped = all(unit["number"] != record["number"] for unit in store.list_units())
        try:
            if not is_dropped:
                collect_garbage(store)  # Delete any uncommitted copy, to make space for the restored files.
        finally:
            if not is_dropped:
                _restore_files(backup, directory, names)
            shutil.rmtree(backup)


def _restore_files(backup: Path, directory: Path, names: list[Path]) -> None:
    for name in names:
        (path := directory / name).unlink(missing_ok=True)
        try:
            _copy_durably(backup / name, path)
        except OSError:
            path.unlink(missing_ok=True)
            path.symlink_to(backup / name)
            raise DiskFullError(
                f"the disk of {directory} is full, so some of its files are symbolic links into {backup}; "
                "keep that directory until you have freed space and run the same command again"
            ) from None


def _copy_durably(source: str | Path, target: str | Path) -> None:
    shutil.copyfile(source, target)
    with open(target, "rb") as file:
        os.fsync(file.fileno())
