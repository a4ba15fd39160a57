"""The on-disk format: writing, committing and reading. docs/store-format.md is its specification."""

from .errors import DamagedError, StorageError, StoreError, UnavailableError
from .records import (
    SITES,
    Adapter,
    CaptureSpec,
    Dataset,
    ExternalCompletions,
    Framing,
    Labels,
    Model,
    SamplingParams,
    SiteLayer,
    Source,
    Steering,
)
from .selection import Selection, TopLogits
from .spool import SpooledTable
from .store import Store

__all__ = [
    "SITES", "Adapter", "CaptureSpec", "DamagedError", "Dataset", "ExternalCompletions", "Framing", "Labels", "Model",
    "SamplingParams", "Selection", "SiteLayer", "Source", "SpooledTable", "Steering", "StorageError", "Store",
    "StoreError", "TopLogits", "UnavailableError",
]  # fmt: skip
