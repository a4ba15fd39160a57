"""Selects the annotated tokens of a problem's pairs, and the labeled rows of each side that a probe reads."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from ....probes import InsufficientDataError
from ....probes.groups import MIN_GROUPS
from ....store import Dataset, Selection, Store
from ....store.views import CORRECT, INCORRECT
from ...datasets.problems import AXES
from ..common.features import FeatureReader

SIDES = (CORRECT, INCORRECT)


def read_pair_tokens(store: Store, dataset: Dataset) -> pl.DataFrame:
    """Return all tokens of the fully captured pairs, with `AXES`, `side` (the label) and `pair` (a 0-based index)."""
    samples = store.samples(dataset.model, dataset.name).filter("in_pair")
    samples = samples.select("sequence_id", "prompt_id", "n_tokens", "diverges_at", *AXES, side="label").collect()
    is_in_pair = pl.col("sequence_id").is_in(samples["sequence_id"].implode())
    tokens = store.tokens(dataset.model, dataset.name).filter(is_in_pair).collect().join(samples, on="sequence_id")
    rows = (
        tokens.filter(pl.len().over("sequence_id") == pl.col("n_tokens"))
        .filter(pl.col("side").n_unique().over("prompt_id") == 2)
        .with_columns(pair=pl.col("prompt_id").rank("dense").cast(pl.Int64) - 1)
        .sort("pair", "side", "position")
    )
    if (pair_count := rows["pair"].n_unique()) < MIN_GROUPS:
        raise InsufficientDataError(f"not enough data: {pair_count} matched pairs are captured; need {MIN_GROUPS}")
    return rows


@dataclass(frozen=True)
class LabeledTokens:
    rows: pl.DataFrame
    """The columns sequence_id, position, token_id, pair and target."""
    selection: Selection
    classes: list[str]

    @property
    def labels(self) -> np.ndarray:
        return self.rows["target"].cast(pl.Enum(self.classes)).to_physical().to_numpy().astype(np.intp)

    @property
    def pairs(self) -> np.ndarray:
        return self.rows["pair"].to_numpy()


def select_labeled_tokens(
    store: Store, tokens: pl.DataFrame, column: str, max_rows: int | None, seed: int
) -> dict[str, LabeledTokens]:
    """Sample up to `max_rows` tokens per side. Keep the classes of `column` with `MIN_GROUPS` pairs on each side."""
    rows = tokens.select("sequence_id", "position", "token_id", "pair", "side", target=column).drop_nulls("target")
    rows = pl.concat([sample_rows(rows.filter(side=side), max_rows, seed) for side in SIDES])
    counts = rows.group_by("target").agg(
        pairs=pl.min_horizontal(pl.col("pair").filter(pl.col("side") == side).n_unique() for side in SIDES)
    )
    classes = counts.filter(pl.col("pairs") >= MIN_GROUPS)["target"].sort().to_list()
    if len(classes) < 2:
        sizes = ", ".join(f"{name} has {count}" for name, count in counts.sort("target").rows()) or "there are none"
        raise InsufficientDataError(f"not enough data: two classes of {column} need {MIN_GROUPS} pairs each; {sizes}")
    by_side = {side: rows.filter(pl.col("target").is_in(classes), side=side).drop("side") for side in SIDES}
    return {side: LabeledTokens(table, store.select_rows(table), classes) for side, table in by_side.items()}


def sample_rows(rows: pl.DataFrame, max_rows: int | None, seed: int) -> pl.DataFrame:
    """Return up to `max_rows` random rows, in order. `RandomState` is reproducible across NumPy versions."""
    return rows[np.sort(np.random.RandomState(seed).permutation(len(rows))[:max_rows])]


def pool_tokens(store: Store, rows: pl.DataFrame, *keys: str) -> tuple[FeatureReader, pl.DataFrame]:
    """Group `rows` by `keys`. Return a reader of each group's mean residual, and each group's last row."""
    rows = rows.sort(*keys, "position").with_columns(example=pl.struct(keys).rle_id().cast(pl.Int64))
    last_rows = rows.filter(pl.col("example").is_last_distinct())
    return FeatureReader(store.select_rows(rows), np.bincount(rows["example"])), last_rows
