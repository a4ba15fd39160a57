"""Select the reader for a file by its extension."""

import codecs
import gzip
import hashlib
import re
import zlib
from pathlib import Path

import polars as pl

from ..errors import InputError
from .delimited import read_delimited
from .json_records import read_json_array, read_json_lines
from .raw_table import RawTable, RowLocations, check_table_size

MAX_FILE_BYTES = 2**30
EXTENSIONS = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")

_CONVERSION_HINTS = {
    ".txt": "put a column name on the first line and name the file .tsv",
    **dict.fromkeys((".xlsx", ".xls", ".ods"), 'save the sheet as "CSV UTF-8"'),
    **dict.fromkeys((".zip", ".zst"), "decompress it first"),
}


def get_extension(path: Path) -> str:
    """Return the lowercase extension, without a final `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_file(path: Path, text_column: str) -> RawTable:
    """Read a CSV, TSV, JSON, JSON Lines or Parquet file. `text_column` identifies the header in CSV and TSV."""
    content, extension = _read_bytes(path), get_extension(path)
    if extension == ".parquet":
        return _read_parquet(content, path)
    content = content.removeprefix(codecs.BOM_UTF8)
    # If no line ends in a bare LF, an editor or git may have converted the breaks inside cells too. Restore LF.
    if content.count(b"\r\n") == content.count(b"\n"):
        content = content.replace(b"\r\n", b"\n")
        content = content.replace(b"\r", b"\n")
    try:
        if extension in (".csv", ".tsv"):
            return read_delimited(content, "," if extension == ".csv" else "\t", text_column, str(path))
        is_array = extension == ".json" and re.match(rb"\s*\[", content)
        return read_json_array(content, path) if is_array else read_json_lines(content, path)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, content.find(error.object) + error.start) + 1
        raise InputError(
            f'{path}, line {line}: this is not UTF-8; save the file as UTF-8 (in Excel, "CSV UTF-8").'
        ) from None


def _read_bytes(path: Path) -> bytes:
    extension = get_extension(path)
    try:
        if path.is_dir():
            raise InputError(f"{path}: this is a directory; name one file.")
        size = path.stat().st_size
        if extension not in EXTENSIONS:
            hint = _CONVERSION_HINTS.get(extension, "save it in one of these formats")
            raise InputError(f"{path}: the extension is none of {', '.join(EXTENSIONS)}; {hint}.")
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            if size > MAX_FILE_BYTES or len(content := file.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
                raise InputError(f"{path}: over the limit of {MAX_FILE_BYTES:,} bytes; split it into shards.")
            return content
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: cannot decompress it as gzip ({error}); write the file again.") from None
    except OSError as error:
        hint = "" if extension else ", or add --split for a Hugging Face dataset"
        raise InputError(f"{path}: {error.strerror}; check the path and its permissions{hint}.") from None


def _read_parquet(content: bytes, path: Path) -> RawTable:
    try:
        scan = pl.scan_parquet(content)
        check_table_size(scan.select(pl.len()).collect().item(), len(scan.collect_schema()), path)
        frame = scan.collect()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise InputError(f"{path}: cannot read it as Parquet ({cause}); write the file again.") from None
    columns = [column.cast(pl.String) if column.dtype in (pl.Categorical, pl.Enum) else column for column in frame]
    nested = [name for name, dtype in frame.schema.items() if dtype.is_nested() or dtype in (pl.Binary, pl.Duration)]
    locations = RowLocations.create(path, range(1, len(frame) + 1), "row")
    return RawTable(columns, locations, nested=dict.fromkeys(nested, 0))
