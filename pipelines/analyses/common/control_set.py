"""The control dataset: negatives on which a probe's threshold is calibrated."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ....probes import Controls, merge_groups
from ....store import Dataset, Store
from ...config.linear_probe import LinearProbeConfig
from ...errors import InputError
from .conditions import check_scalar_columns, find_column, get_column_names, get_token_condition
from .features import ExampleFeatures
from .grouping import GroupedRows, get_text_column
from .population import Population, select_population
from .targets import match_classes


class ControlCandidates(NamedTuple):
    population: Population
    grouped_rows: GroupedRows
    target: str | None
    """The target column, if the dataset has it."""


class ControlSet(NamedTuple):
    features: ExampleFeatures
    """The features of the examples, followed by those of the control dataset."""
    controls: Controls
    left_out: str | None
    """The counts of the excluded rows by reason, as text for the report."""


def select_control(
    store: Store, dataset: Dataset, config: LinearProbeConfig, training: Population, has_annotation: bool
) -> ControlCandidates:
    """Select the rows of `dataset` as the `score` command would, so that the threshold is valid for a saved probe.

    `has_annotation` is whether a labelled dataset has a `problem`.
    """
    names = get_column_names(store, dataset)
    target, group_column = find_column(config.target, names), find_column(config.group, names)
    group_columns = list(filter(None, [dataset.group, group_column]))
    columns = [*group_columns, *filter(None, [target]), get_text_column(dataset)]
    token_condition = get_token_condition(config.where, has_annotation)
    population = select_population(store, dataset, token_condition, training.pool, columns, None)
    if population.token_scope != training.token_scope:
        raise InputError(
            f"the probe reads {training.token_scope}, but control={dataset.name!r} gives {population.token_scope}; "
            "use controls of the training data's kind and --positions, or select the same tokens with --where"
        )
    check_scalar_columns(population.examples, dataset.name, group_columns)
    return ControlCandidates(population, GroupedRows(dataset, population.examples, group_column), target)


def build_control_set(
    candidates: ControlCandidates, features: ExampleFeatures, classes: list[str], keys: list[np.ndarray]
) -> ControlSet:
    """Keep the candidates that are unlabelled or negative, and that share no group with an example.

    `keys` are the group keys of the examples, followed by those of the candidates.
    """
    (population, _, target), groups = candidates, merge_groups(*keys)
    rows, example_count = population.examples, len(groups) - len(population.examples)
    is_other_class = np.zeros(len(rows), bool)
    if target:
        is_other_class = (rows[target].is_not_null() & match_classes(rows[target], classes).ne_missing(0)).to_numpy()
    is_shared = np.isin(groups[example_count:], groups[:example_count]) & ~is_other_class
    masks = {f"whose {target} is not {classes[0]}": is_other_class, "in a training or test group": is_shared}
    reasons = [f"{mask.sum():,} rows {reason}" for reason, mask in masks.items() if mask.any()]
    left_out = " and ".join(filter(None, [population.left_out, *reasons])) or None
    indices = example_count + np.flatnonzero(~is_other_class & ~is_shared)
    reader = replace(features.readers[0], selection=population.selection, token_counts=population.token_counts)
    return ControlSet(
        replace(features, readers=[*features.readers, reader]), Controls(indices, groups[indices]), left_out
    )
