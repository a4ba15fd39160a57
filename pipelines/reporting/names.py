"""Display names of models and files. A report is shared, so it must not reveal local directories."""

import itertools
import json
import re
from collections.abc import Mapping
from typing import Any

import polars as pl

from ...store import Store

_MODEL_COLUMNS = pl.selectors.by_name("model", "dataset", "arm", require_all=False)


def get_base_name(path: object) -> str:
    return str(path).rstrip("/").rpartition("/")[2]


def get_model_names(store: Store) -> dict[str, str]:
    """Map each model to the last component of its name, plus the parent components that disambiguate it."""
    components = {model.name: model.name.split("/")[::-1] for model in store.list_models()}
    names = {}
    for name, (base_name, *parents) in components.items():
        conflicts = [parts[1:] for other, parts in components.items() if other != name and parts[0] == base_name]
        indices = {next(i for i in itertools.count() if parents[i : i + 1] != other[i : i + 1]) for other in conflicts}
        qualifier = ", ".join(parent for i, parent in enumerate(parents) if parent and i in indices)
        names[name] = f"{base_name} ({qualifier})" if qualifier else base_name
    return names


def get_public_model_names(store: Store) -> dict[str, str]:
    """Map each hub model to its full id, and each local model to its display name."""
    names = get_model_names(store)  # Only a local model has a `stamp`, the digest of its directory listing.
    return {model.name: names[model.name] if model.stamp else model.name for model in store.list_models()}


def replace_model_names(rows: pl.DataFrame, names: Mapping[str, str]) -> pl.DataFrame:
    """Replace each model name in `rows` by its entry in `names`, also in values of the form `DATASET@MODEL`."""
    for model, name in names.items():
        pattern = f"(^|@){pl.escape_regex(model)}$"
        rows = rows.with_columns(_MODEL_COLUMNS.str.replace(pattern, "${1}" + name.replace("$", "$$")))
    return rows


def replace_model_settings(settings: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """Return `settings` with each model that they mention replaced by its entry in `names`."""
    text = json.dumps(settings)
    for model, name in names.items():
        text = re.sub(f'(?<=["@]){re.escape(json.dumps(model)[1:])}', lambda _, name=name: json.dumps(name)[1:], text)
    return json.loads(text)
