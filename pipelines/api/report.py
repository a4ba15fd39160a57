"""Writes a store's report, on request or at the end of a study."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

from ...store import Store
from ...store.backends.base import Backend
from ...store.backends.local import LocalBackend
from ...store.keys import compute_digest
from ..errors import InputError
from ..progress import Progress
from .stores import PathLike, open_store, require_datasets, resolve_output_path

_PAGE_NAME, _MANIFEST_NAME = "report.html", "report/contents.json"
_GENERATED_FILE_NAME = re.compile(r"(figures|tables)/[a-z0-9-]+\.(svg|png|csv)")


def report(store: PathLike | Store, *, out: PathLike | None = None, progress: Progress | None = None) -> str:
    """Write `report.html`, with its figures and tables in `report/`.

    Args:
        store: The store, or its path or URL.
        out: A local directory to write to instead of the store, or an .html file for only the page.
        progress: Receives the progress of drawing the charts.

    Returns:
        The path or URL of the page.

    Raises:
        InputError: The store has no dataset, it is read-only and `out` is None, or `out` is a URL.
    """
    store = open_store(store)
    require_datasets(store, None, None)
    if out is None and not store.is_writable:
        raise InputError(f"{store.path} is read-only; add --out DIRECTORY to write the report elsewhere")
    output_path = None if out is None else resolve_output_path(out)
    is_page_only = output_path is not None and output_path.suffix.lower() in (".html", ".htm")
    if output_path:
        (output_path.parent if is_page_only else output_path).mkdir(parents=True, exist_ok=True)
    # Deferred, so that `refresh_report` does not import matplotlib and every analysis if the report is up to date.
    from ..reporting.html import render_html
    from .report_contents import read_contents

    snapshot = Store.draft(store.path)  # A draft is isolated from the commits of a concurrent run.
    page, files = render_html(snapshot, *read_contents(snapshot), progress or Progress(), with_png=not is_page_only)
    if output_path and is_page_only:
        output_path.write_bytes(page)
        return str(output_path)
    _write_report(LocalBackend(output_path) if output_path else store.backend, page, files, _hash_state(snapshot))
    return f"{output_path or store.path}/{_PAGE_NAME}"


def refresh_report(store: Store, progress: Progress) -> str | None:
    """Write the report unless it is up to date, and return its path. On failure, warn and return None."""
    try:
        if _read_manifest(store.backend).get("state") == _hash_state(store) and store.backend.exists(_PAGE_NAME):
            return f"{store.path}/{_PAGE_NAME}"
        return report(store, progress=progress)
    except Exception as error:
        cause, command = f"{type(error).__name__}: {error}", f"layertap report {store.path}"
        progress.warn(f"the results are stored, but the report was not updated ({cause}); try: {command}")
        return None


def _hash_state(store: Store) -> str:
    """Return a digest of the layertap version and the commit log, which identifies the state that a report shows."""
    records = store.log.records()
    last_records = [record | {"spans": None} for record in records[-1:]]  # `spans` is an array, not JSON.
    return compute_digest(metadata.version("layertap"), len(records), last_records)


def _read_manifest(backend: Backend) -> dict:
    try:
        manifest = json.loads(backend.read(_MANIFEST_NAME) or b"{}")
    except ValueError:
        return {}
    return manifest if isinstance(manifest, dict) else {}


def _write_report(backend: Backend, page: bytes, files: dict[str, bytes], digest: str) -> None:
    """Replace the previous report. The manifest's `state` is set to `digest` last, so a partial write is redone."""
    for name in _read_manifest(backend).get("files", ()):
        if name not in files and _GENERATED_FILE_NAME.fullmatch(name):  # The manifest is untrusted input.
            backend.remove(f"report/{name}")
    backend.write(_MANIFEST_NAME, json.dumps({"files": list(files)}).encode())
    with ThreadPoolExecutor(8) as threads:  # The writes are I/O-bound.
        list(threads.map(backend.write, (f"report/{name}" for name in files), files.values()))
    backend.write(_PAGE_NAME, page)
    backend.write(_MANIFEST_NAME, json.dumps({"state": digest, "files": list(files)}).encode())
