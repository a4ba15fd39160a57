"""Selecting the datasets of a store that the `probe` command reads."""

from ....store import Dataset, Store
from ...config.linear_probe import LinearProbeConfig
from ...datasets.columns import normalize_name
from ...errors import InputError
from ...progress import Progress
from ..base import NamedDatasets
from ..common.conditions import get_column_names
from ..dataset_checks import has_activations, warn_skipped_dataset
from .arm_planning import split_dataset_names


def select_datasets(
    store: Store, datasets: list[Dataset], config: LinearProbeConfig, progress: Progress
) -> list[NamedDatasets]:
    """Return each training model's usable datasets, and warn about the others.

    A dataset that `config` names is kept even if it is unusable, so that its job raises a specific error.
    """
    if not (datasets := [dataset for dataset in datasets if dataset.model not in (config.test_model or ())]):
        raise InputError(f"test_model={config.test_model} leaves no model to train on; name another with --model")
    requested_names = split_dataset_names([*(config.train or ()), *(config.test or ()), config.control or ""])
    by_model: dict[str, dict[str, Dataset]] = {}
    skipped = []
    for dataset in datasets:
        if dataset.name not in requested_names and (reason := _find_skip_reason(store, dataset, config.target)):
            skipped.append((dataset, reason))
        else:
            by_model.setdefault(dataset.model, {})[dataset.name] = dataset
    if not by_model:
        return [{datasets[0].name: datasets[0]}]  # All are unusable, so let the first one's job raise the error.

    # A model that lacks a requested dataset is skipped, unless every model lacks one.
    required_names = requested_names & {dataset.name for dataset in datasets}
    complete_models = [model for model in by_model if required_names <= set(by_model[model])] or list(by_model)
    for model_datasets in (by_model[model] for model in by_model if model not in complete_models):
        reason = f"its model lacks {', '.join(sorted(required_names - set(model_datasets)))}"
        skipped += [(dataset, reason) for name, dataset in model_datasets.items() if name in required_names]
    for dataset, reason in skipped:
        warn_skipped_dataset(store, dataset, reason, progress)
    return [by_model[model] for model in complete_models]


def _find_skip_reason(store: Store, dataset: Dataset, target: str) -> str | None:
    if normalize_name(target) not in map(normalize_name, get_column_names(store, dataset)):
        return f"it has no column {target}"
    return None if has_activations(store, dataset) else "it has no activations"
