"""Tables that are larger than memory, kept as Parquet parts in a temporary file."""

import io
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import polars as pl

from .errors import translate_os_errors
from .ranges import split_by_total

PART_TOKENS = 2**18
"""The approximate token count of one part of a dataset's table. A scan yields one batch per part."""
_ROW_GROUPS_PER_PART = 16
"""Row groups are small, because reading a single row decodes its whole row group."""


class Spool:
    """A thread-safe store of byte strings in an unnamed temporary file."""

    def __init__(self) -> None:
        self._location = f"{tempfile.gettempdir()} (TMPDIR)"
        with translate_os_errors(self._location):
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def append(self, content: bytes) -> Callable[[], bytes]:
        """Store `content`, and return a function that reads it back."""
        with self._lock, translate_os_errors(self._location):
            offset = self._file.tell()
            self._file.write(content)
            self._file.flush()
        return partial(self._read, offset, len(content))

    def _read(self, offset: int, size: int) -> bytes:
        with translate_os_errors(self._location):
            return os.pread(self._file.fileno(), size, offset)


class SpooledTable:
    """A dataset's table before it is committed, in a temporary file as parts of about PART_TOKENS tokens."""

    def __init__(self, frames: Iterable[pl.DataFrame]) -> None:
        """Consume `frames`: one or more, with equal schemas and a `token_ids` column."""
        self._spool = Spool()
        self.part_readers: list[Callable[[], bytes]] = []
        """Each returns the Parquet bytes of one part."""
        self.row_count = 0
        remainder = None
        for frame in frames:
            frame = frame if remainder is None else pl.concat([remainder, frame])
            *parts, remainder = [frame[rows] for rows in split_into_parts(frame["token_ids"].list.len())] or [frame]
            for part in parts:
                self._append_part(part)
        if remainder is None:
            raise ValueError("frames must contain at least one DataFrame")
        self.schema = remainder.schema
        self._append_part(remainder)

    def _append_part(self, part: pl.DataFrame) -> None:
        buffer = io.BytesIO()
        part.write_parquet(buffer, row_group_size=len(part) // _ROW_GROUPS_PER_PART + 1, statistics=False)
        self.part_readers.append(self._spool.append(buffer.getvalue()))
        self.row_count += len(part)

    def iterate_parts(self, columns: list[str] | None = None) -> Iterator[pl.DataFrame]:
        return (pl.read_parquet(read_part(), columns=columns) for read_part in self.part_readers)


def split_into_parts(token_counts: pl.Series) -> list[slice]:
    return split_by_total(token_counts.cast(pl.Int64).to_numpy(), PART_TOKENS)
