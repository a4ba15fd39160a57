"""Read a split of a Hugging Face dataset."""

import io
import json
from typing import Any

import numpy as np

from ..errors import InputError
from .raw_table import READ_BATCH_ROWS


def load_split(source: str, subset: str | None, split: str) -> bytes:
    """Return a split as JSON Lines. `source` is a hub id, optionally with `@revision`, or a local directory."""
    import datasets
    import datasets.config
    import datasets.exceptions

    datasets.disable_progress_bars()
    # Otherwise every load, even of a local directory, sends a request to a download counter.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    path, _, revision = source.partition("@")
    try:
        dataset = datasets.load_dataset(path, subset, split=split, revision=revision or None)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        cause = " ".join(str(error).split())[:400]
        raise InputError(f"{source}: cannot load split={split!r} as a Hugging Face dataset ({cause})") from None
    assert isinstance(dataset, datasets.Dataset)
    content, features = io.BytesIO(), dataset.features
    for start in range(0, len(dataset), READ_BATCH_ROWS):
        rows = dataset.select(range(start, min(start + READ_BATCH_ROWS, len(dataset)))).to_list()
        lines = "\n".join(json.dumps(_restore_value(row, features), default=str) for row in rows)
        content.write((f"\n{lines}" if start else lines).encode())
    return content.getvalue()


def _restore_value(value: Any, feature: Any) -> Any:
    """Remove the null fields that Arrow adds to structs, and convert a float32 such as 0.10000000149 back to 0.1."""
    if isinstance(value, dict) and isinstance(feature, dict):
        return {key: _restore_value(item, feature[key]) for key, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [_restore_value(item, feature.feature) for item in value]
    if isinstance(value, float) and getattr(feature, "dtype", None) == "float32":
        return float(str(np.float32(value)))
    return value
