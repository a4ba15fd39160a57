"""Labelled, grouped examples from one or more datasets."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from ....probes import InsufficientDataError
from ....probes.model_selection.arms import Arm, plan_arm
from ....store import Dataset, Store
from ....store.views import ANNOTATION, TOKENS, get_pair
from ...config.linear_probe import LinearProbeConfig
from ...datasets.columns import match_column
from ...errors import InputError
from ...progress import Progress
from .conditions import check_scalar_columns, find_column, get_column_names
from .control_set import ControlSet, build_control_set, select_control
from .features import ExampleFeatures, FeatureReader
from .grouping import NEAR_COPIES, GroupedRows, get_text_column, group_rows
from .population import Population, select_population
from .targets import encode_targets

_SHUFFLED_ROWS_PER_DATASET, _MAX_SHUFFLES = 2000, 10


class ArmName(NamedTuple):
    """The names of an arm's training datasets and of its test dataset."""

    train: tuple[str, ...]
    test: str

    def __str__(self) -> str:
        return f"{'+'.join(self.train)}->{self.test}"


@dataclass(frozen=True)
class Examples:
    table: pl.DataFrame
    """A row for each example: name (its dataset's name in arms), dataset, sequence_id, position, n_tokens, target."""
    classes: list[str] | None
    """None for a numeric target. With two classes, the second is the positive one."""
    labels: np.ndarray
    """[examples]: indices into `classes`, or the float targets."""
    group_keys: list[np.ndarray]
    """Codes [examples]. Examples that share a code of any key are one group. The first key is the text."""
    features: ExampleFeatures
    metadata: dict[str, dict[str, Any]]
    """For each dataset name, the constant columns of the result rows that test on it."""
    runs: pl.DataFrame
    """The concatenated `Population.runs`: the ranges of token positions that the examples read."""
    token_scope: str
    """The first dataset's `Population.token_scope`."""
    control_set: ControlSet | None = None

    def get_row_indices(self, names: Sequence[str]) -> np.ndarray:
        return self.table["name"].is_in(names).arg_true().to_numpy().astype(np.intp)

    def has_shared_group(self, first: str, second: str) -> bool:
        first_rows, second_rows = self.get_row_indices([first]), self.get_row_indices([second])
        return any(np.isin(key[first_rows], key[second_rows]).any() for key in self.group_keys)

    def plan_arm(self, train: Sequence[str], test: str, folds: int, seed: int, labels: np.ndarray | None = None) -> Arm:
        """Assign folds for training on the datasets `train` and testing on `test`. `labels` replaces `self.labels`.

        Raises:
            InsufficientDataError: A class has too few groups.
        """
        targets = self.labels if labels is None else labels
        if self.classes:  # Pass class names instead of indices, for the error messages.
            targets = np.array(self.classes)[targets]
        train_rows, test_rows = self.get_row_indices(train), self.get_row_indices([test])
        try:
            return plan_arm(train_rows, test_rows, targets, self.group_keys, folds, seed)
        except InsufficientDataError as error:
            grouped_by = ", ".join(dict.fromkeys(self.metadata[name]["grouped_by"] for name in (*train, test)))
            hint = "; --group COLUMN replaces the near copies" if NEAR_COPIES in grouped_by else ""
            if self.classes and len(self.classes) > 2 and self.table["target"].cast(float, strict=False).count():
                hint += "; --method ridge predicts a numeric target"
            raise InsufficientDataError(f"{error} (grouped by {grouped_by}{hint})") from None

    def shuffle_labels(self, seed: int) -> list[np.ndarray]:
        """Return permutations of the labels within each dataset. A sequence's run of equal labels moves as one unit.

        One permutation of a few hundred rows can score far from chance, so several are returned for small datasets.
        """
        rng = np.random.RandomState(seed)
        run_ids = self.table.select(pl.struct("sequence_id", "target").rle_id()).to_series().to_numpy()
        shuffle_count = min(_MAX_SHUFFLES, math.ceil(_SHUFFLED_ROWS_PER_DATASET * len(self.metadata) / len(self.table)))
        shuffles = np.tile(self.labels, (shuffle_count, 1))
        for name in self.metadata:
            rows = self.get_row_indices([name])
            _, run_starts, run_indices = np.unique(run_ids[rows], return_index=True, return_inverse=True)
            for labels in shuffles:
                labels[rows] = rng.permutation(labels[rows][run_starts])[run_indices]
        return list(shuffles)


def load_examples(
    store: Store, datasets: Mapping[str, Dataset], config: LinearProbeConfig, progress: Progress
) -> Examples:
    """Select, label and group the rows of `datasets`, whose keys are the names that arms and `config.control` use.

    Raises:
        InputError: `config` names a missing or unusable column.
        InsufficientDataError: No row is selected, or the target has one class.
    """
    labelled = {name: dataset for name, dataset in datasets.items() if name != config.control}
    pool = "sequence" if config.scores_sequences else config.pool
    populations, tables, row_sets, metadata, target = [], [], [], {}, config.target
    for name, (target, group_column) in resolve_columns(store, labelled, config).items():
        dataset = datasets[name]
        checked_columns = list(filter(None, [target, dataset.group, group_column]))
        columns = [*checked_columns, get_text_column(dataset)]
        populations.append(population := select_population(store, dataset, config.where, pool, columns, target))
        if population.pool in ("mean", "sequence") and is_token_column(target, dataset):
            raise InputError(f"target={target!r} varies by token, so a sequence has no label; use --pool none")
        check_scalar_columns(population.examples, name, checked_columns)
        tables.append(_build_table(population.examples, name, dataset, target))
        rows = population.examples
        # Bin a numeric target into quartiles for `group_rows`, whose chi-squared test needs categories.
        if config.is_regression and target not in (dataset.group, group_column):
            rows = rows.with_columns(pl.col(target).rank("min") * 4 // (pl.len() + 1))
        row_sets.append(GroupedRows(dataset, rows, group_column, target))
        metadata[name] = _build_metadata(store, dataset, population, target, config)
    if config.fpr and len(scopes := {population.token_scope for population in populations}) > 1:
        raise InputError(f"one threshold cannot hold for {' and '.join(sorted(scopes))}; choose with --pool or --where")
    table, pair = pl.concat(tables, how="vertical_relaxed"), get_pair(store.get_labels(row_sets[0].dataset))
    classes, labels = encode_targets(table["target"].alias(target), pair, config, progress)
    table = table.with_columns(target=pl.Series(classes).gather(labels) if classes else labels)
    top_k = min(dataset.capture.top_k for dataset in labelled.values())
    readers = [FeatureReader(p.selection, p.token_counts, top_k, config.site) for p in populations]
    features = ExampleFeatures(readers, config.center, is_per_token=pool == "none")

    control, has_annotation = None, any(dataset.problem for dataset in labelled.values())
    if config.control:
        control = select_control(store, datasets[config.control], config, populations[0], has_annotation)
    keys, descriptions = group_rows([*row_sets, control.grouped_rows] if control else row_sets, progress)
    for name, description in zip(metadata, descriptions, strict=False):
        metadata[name]["grouped_by"] = description
    control_set = control and build_control_set(control, features, classes or [], keys)
    runs = pl.concat(population.runs for population in populations)
    keys, token_scope = [key[: len(table)] for key in keys], populations[0].token_scope
    return Examples(table, classes, labels, keys, features, metadata, runs, token_scope, control_set)


def is_token_column(column: str, dataset: Dataset) -> bool:
    return column in (*TOKENS, *(ANNOTATION if dataset.problem else ()))


def resolve_columns(
    store: Store, datasets: Mapping[str, Dataset], config: LinearProbeConfig
) -> dict[str, tuple[str, str | None]]:
    """Return each dataset's spelling of `config.target` and of `config.group` (None if it lacks that column).

    Raises:
        InputError: A dataset lacks the target column, or all lack the group column.
    """
    columns = {name: get_column_names(store, dataset) for name, dataset in datasets.items()}
    if config.group:
        match_column(config.group, list(dict.fromkeys(c for names in columns.values() for c in names)), "--group")
    return {
        name: (match_column(config.target, names, datasets[name].name), find_column(config.group, names))
        for name, names in columns.items()
    }


def _build_metadata(
    store: Store, dataset: Dataset, population: Population, target: str, config: LinearProbeConfig
) -> dict[str, Any]:
    qualifiers = {
        f"at {config.site}": config.site != "residual",
        f"token scores aggregated by {config.aggregate}": config.aggregate,
        "pooled by attention": "attention" in config.methods,
        "or by the mean for the other methods": config.scores_sequences and not config.aggregate and config.methods[1:],
        "centred": config.center,
    }
    label_version = store.get_labels(dataset)
    return {
        "model": dataset.model,
        "dataset": dataset.name,
        "framing": dataset.framing.style,
        "target": target,
        "population": ", ".join([population.description, *(text for text, applies in qualifiers.items() if applies)]),
        "left_out": population.left_out,
        "pool": population.pool,
        "seed": config.seed,
        "label_version": label_version and label_version.version,
    }


def _build_table(rows: pl.DataFrame, name: str, dataset: Dataset, target: str) -> pl.DataFrame:
    values = pl.col(target).cast(pl.String) if rows[target].dtype == pl.Enum else pl.col(target)
    names = {"name": pl.lit(name), "dataset": pl.lit(dataset.name)}
    return rows.select("sequence_id", "position", "n_tokens", **names, target=values)
