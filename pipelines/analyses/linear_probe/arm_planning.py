"""Turning the `train`, `test`, `test_model` and `control` settings into arms."""

import itertools

from ....store import Dataset, Model, Store
from ...config.linear_probe import LinearProbeConfig
from ...errors import InputError
from ..base import NamedDatasets
from ..common.examples import ArmName


def find_test_model_datasets(config: LinearProbeConfig, store: Store, datasets: NamedDatasets) -> dict[str, Dataset]:
    """Return the datasets of the `config.test_model` models, keyed by NAME@MODEL. NAME is as in `datasets`."""
    width = store.get_model(next(iter(datasets.values())).model).width
    names, test_datasets = {dataset.name: name for name, dataset in datasets.items()}, {}
    for model in map(store.get_model, config.test_model or ()):
        require_width(model, width)
        for dataset in store.list_datasets(model.name):
            test_datasets[f"{names.get(dataset.name, dataset.name)}@{model.name}"] = dataset
    return test_datasets


def require_width(model: Model, width: int) -> None:
    if model.width != width:
        raise InputError(f"the probe reads activations of width {width}, but {model.name} has width {model.width}")


def plan_arm_sets(config: LinearProbeConfig, datasets: NamedDatasets) -> list[list[ArmName]]:
    """Return the arms of each job: one list if `config.test` is set, and otherwise one for each training set.

    A test dataset gets an arm on each model that has it. `datasets` must include `find_test_model_datasets`'s result.
    """
    test_models = config.test_model or []
    names = [name for name, dataset in datasets.items() if dataset.model not in test_models]
    if config.control:
        if config.control not in names:
            raise InputError(f"control={config.control!r} is not a dataset; there are {', '.join(names)}")
        names.remove(config.control)
        if not names or config.control in split_dataset_names([*(config.train or ()), *(config.test or ())]):
            raise InputError(
                f"control={config.control!r} calibrates the threshold, so it cannot be trained or tested on"
            )

    def plan_arms(training_sets: list[tuple[str, ...]], tests: list[str]) -> list[ArmName]:
        for model in test_models:
            if not any(f"{test}@{model}" in datasets for test in tests):
                raise InputError(f"test_model={model!r} has none of the test datasets {tests}; capture them with it")
        suffixes = ["", *(f"@{model}" for model in test_models)]
        test_names = [test + suffix for suffix in suffixes for test in tests if test + suffix in datasets]
        return list(itertools.starmap(ArmName, itertools.product(training_sets, test_names)))

    training_sets = _expand_dataset_names(config.train, names, names)
    if config.test is None:
        return [plan_arms([train], list(train)) for train in training_sets]
    known_names = [name.removesuffix(f"@{d.model}") if d.model in test_models else name for name, d in datasets.items()]
    test_sets = _expand_dataset_names(config.test, names, list(dict.fromkeys(known_names)))
    return [plan_arms(training_sets, list(dict.fromkeys(itertools.chain(*test_sets))))]


def split_dataset_names(entries: list[str]) -> set[str]:
    """Return every name that `entries` may refer to: "a+b" expands to "a", "b" and "a+b"."""
    return {name for entry in entries for name in (entry, *entry.split("+"))}


def _expand_dataset_names(
    entries: list[str] | None, all_names: list[str], known_names: list[str]
) -> list[tuple[str, ...]]:
    """Expand "a+b" to one tuple of names, and "all" to one tuple for each of `all_names`."""
    name_sets: list[tuple[str, ...]] = []
    for entry in entries or ["all"]:
        if entry == "all" and "all" not in known_names:
            name_sets += [(name,) for name in all_names]
            continue
        parts = [entry] if entry in known_names else entry.split("+")
        if unknown := [part for part in parts if part not in known_names]:
            raise InputError(f"there is no dataset {unknown[0]!r}; there are {', '.join(known_names)}")
        name_sets.append(tuple(dict.fromkeys(parts)))
    return list(dict.fromkeys(name_sets))
