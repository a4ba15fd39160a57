"""Selects the backend for a path or URL."""

import os
import re
from pathlib import Path

from ..errors import StoreError
from .base import Backend
from .local import LocalBackend


def resolve_backend(path: str | os.PathLike[str]) -> Backend:
    # `s3:/` matches too, because `Path` collapses the double slash.
    if not (url := re.match(r"(s3(?=:/)|[a-z][a-z0-9+.-]*(?=://)):/+(.*)", os.fspath(path), re.I | re.S)):
        return LocalBackend(Path(path).expanduser().absolute())
    # Error messages omit the URL, which may contain a secret.
    if url[1].lower() != "s3":
        raise StoreError(
            f"a store is a directory or an s3:// URL, not {url[1]}://; for another server set AWS_ENDPOINT_URL"
        )
    bucket, _, prefix = url[2].rstrip("/").partition("/")
    if not re.fullmatch(r"[\w.-]+", bucket) or re.search(r"[@?]", prefix):
        raise StoreError("a store URL must have the form s3://BUCKET/PREFIX; put credentials in the AWS_ variables")
    if prefix and not all(segment.isprintable() and segment.strip(".") for segment in prefix.split("/")):
        raise StoreError(f"the prefix {prefix!r} of the store URL has an empty, dots-only or unprintable segment")
    from .s3 import S3Backend

    return S3Backend(bucket, prefix)
