"""The Python functions of the commands that analyze samples: `lens`, `patch` and `steering`."""

from typing import Any

import polars as pl

from ...cluster import Executor
from ...store import Store
from ..analyses.runner import run_analysis
from ..config.base import validate_config
from ..config.logit_lens import LogitLensConfig
from ..config.pairs import PairAnalysisConfig
from ..config.patching import PatchingConfig
from ..config.steering import SteeringConfig
from ..dependencies import require_model_libraries
from ..progress import Progress
from .stores import PathLike, open_store, require_datasets


def lens(
    store: PathLike | Store,
    *,
    model: str | None = None,
    dataset: str | None = None,
    address: str | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> pl.DataFrame:
    """Apply the logit lens where the answers of each matched pair diverge, and return the result rows.

    Args:
        store: The store, or its path or URL.
        model: Analyze only this model's datasets.
        dataset: Analyze only this dataset.
        address: The Ray cluster. By default, an embedded Ray is started.
        progress: Receives progress and warnings.
        **settings: The fields of `LogitLensConfig`: `layers`, `group`, `resamples` and `seed`.

    Raises:
        InputError: A setting is invalid, or no dataset has usable pairs.
    """
    config = validate_config(LogitLensConfig, settings)
    return _run_on_samples(config, store, model, dataset, Executor(address, progress or Progress()))


def patch(
    store: PathLike | Store,
    *,
    model: str | None = None,
    dataset: str | None = None,
    address: str | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> pl.DataFrame:
    """Decode each pair's answers with each layer's activations swapped between its samples. Return the result rows.

    The arguments and errors are those of `lens`, except that `settings` are the fields of `PatchingConfig`.
    """
    config = validate_config(PatchingConfig, settings)
    return _run_on_samples(config, store, model, dataset, Executor(address, progress or Progress()))


def steering(
    store: PathLike | Store,
    *,
    model: str | None = None,
    address: str | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> pl.DataFrame:
    """Compare the label rates of steered samples by scale, and return the result rows.

    `sample` runs this analysis if `steer` or `ablate` is set, so call this function only to update it after `relabel`.
    The arguments are those of `lens`, except that `settings` are the fields of `SteeringConfig`.

    Raises:
        InputError: The store has no steered samples, or the scales of a sweep have different labelers.
    """
    config, store = validate_config(SteeringConfig, settings), open_store(store, writable=True)
    datasets = require_datasets(store, model, None)
    selected = [dataset for dataset in datasets if dataset.steering] or datasets
    return store.results(*run_analysis(config, store, selected, Executor(address, progress or Progress()))).collect()


def _run_on_samples(
    config: PairAnalysisConfig, store: PathLike | Store, model: str | None, dataset: str | None, executor: Executor
) -> pl.DataFrame:
    require_model_libraries(config.kind)
    store = open_store(store, writable=True)
    datasets = require_datasets(store, model, dataset)
    sampled_datasets = [candidate for candidate in datasets if candidate.sampling] or datasets
    return store.results(*run_analysis(config, store, sampled_datasets, executor)).collect()
