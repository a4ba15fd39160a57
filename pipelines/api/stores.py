"""Resolves the `store`, `out`, `model` and `dataset` arguments of the public functions."""

import os
from pathlib import Path

from ...store import Dataset, Store
from ..errors import InputError

PathLike = str | os.PathLike[str]


def open_store(store: PathLike | Store, writable: bool = False) -> Store:
    """Return `store`, opened first if it is a path. Raises `InputError` if `writable` is set and it is read-only."""
    store = store if isinstance(store, Store) else Store.open(store)
    if writable and not store.is_writable:
        raise InputError(f"{store.path} is read-only, and this command writes to it; run it on a copy")
    return store


def resolve_output_path(out: PathLike) -> Path:
    if "://" in str(out):
        raise InputError(f"--out takes a local directory or file, not the URL {out}")
    return Path(out).expanduser().absolute()


def require_datasets(store: Store, model: str | None, dataset: str | None) -> list[Dataset]:
    """Return the datasets that match `model` and `dataset`. Raises `InputError` if the store has none."""
    if not (datasets := store.list_datasets(model, dataset)):
        raise InputError(f"{store.path} has no datasets; run `layertap capture` or `sample` first")
    return datasets
