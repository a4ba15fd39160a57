"""The format version in a store's marker file.

Format 2 is a superset of format 1. A format 1 store is upgraded only by a commit that an older release would misread.
"""

import json

from .backends.base import MARKER, Backend
from .errors import StoreError
from .records import CaptureSpec, Record

FORMAT_VERSION = 2
MARKER_CONTENT = json.dumps({"format": FORMAT_VERSION}).encode()


def read_format_version(backend: Backend) -> int | None:
    """Return the format version, or None if there is no store. Raises StoreError if it is damaged or too new."""
    if (marker := backend.read(MARKER)) is None:
        return None
    try:
        version = json.loads(marker)["format"]
    except ValueError, KeyError, TypeError:
        raise StoreError(f"{backend.path}/{MARKER} is damaged; replace it with {MARKER_CONTENT.decode()}") from None
    if version not in range(1, FORMAT_VERSION + 1):
        raise StoreError(f"{backend.path} has format {version}, which is newer than {FORMAT_VERSION}; upgrade layertap")
    return version


def upgrade_format_for(backend: Backend, record: Record) -> None:
    """Upgrade the marker file if committing `record` requires it."""
    capture = CaptureSpec.from_record(record["capture"] if record["kind"] == "dataset" else {})
    has_new_field = bool({"parts", "sites", "steering"} & {*record, *capture.to_record()})
    if (has_new_field or record["kind"] == "direction" or not capture.is_suffix) and read_format_version(backend) == 1:
        backend.write(MARKER, MARKER_CONTENT)
