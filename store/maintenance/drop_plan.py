"""Selects the activations that `drop` frees."""

from dataclasses import dataclass, field
from functools import partial

import polars as pl

from ..records import Dataset
from ..store import Store
from .compaction import free_spans, list_spans
from .garbage_collection import collect_garbage, count_garbage_bytes

_SCHEMA = {**dict.fromkeys(("model", "dataset"), pl.String), **dict.fromkeys(("sequences", "bytes", "kept"), pl.Int64)}
_ORPHANED, _DUPLICATES, _GARBAGE = "(no longer in a dataset)", "(duplicates)", "(left by interrupted jobs)"


@dataclass
class DropPlan:
    datasets: list[Dataset]
    """The datasets whose activations are dropped."""
    collects_garbage: bool = False
    rows: list[tuple[str | None, str, int, int, int]] = field(default_factory=list)
    _spans: dict[str, list[pl.DataFrame]] = field(default_factory=dict)
    """The spans to free, by `Model.weights`."""

    @property
    def table(self) -> pl.DataFrame:
        """Per dataset: the `sequences` and `bytes` to free, and the count `kept` because other datasets share them."""
        return pl.DataFrame(self.rows, _SCHEMA, orient="row")

    def add_spans(self, weights: str, model: str | None, name: str, spans: pl.DataFrame, kept_count: int = 0) -> None:
        self.rows.append((model, name, spans["tokens_key"].n_unique(), round(spans["bytes"].sum()), kept_count))
        self._spans.setdefault(weights, []).append(spans)

    def execute(self, store: Store) -> None:
        if self.collects_garbage:
            collect_garbage(store)
        for rewrite in (False, True):  # Units that need no copy are freed first, which makes space for the copies.
            for weights, frames in self._spans.items():
                spans = pl.concat(frames)
                get_dropped_keys = partial(self._get_dropped_keys, store, weights, spans)
                free_spans(store, weights, set(spans["unit_number"].unique()), get_dropped_keys, rewrite=rewrite)

    def _get_dropped_keys(self, store: Store, weights: str, spans: pl.DataFrame) -> pl.Series:
        """Return the keys of `spans` that no remaining dataset has. Another job may have added one since planning."""
        remaining_datasets = _list_datasets(store, weights, excluded=self.datasets)
        return spans.filter(~_has_key_in(_read_keys(store, remaining_datasets)))["tokens_key"]


def plan_drop(store: Store, datasets: list[Dataset]) -> DropPlan:
    """Plan to free the activations of `datasets`, except those of sequences that are also in another dataset."""
    plan = DropPlan(datasets)
    with store.log.snapshot():
        for weights in dict.fromkeys(store.get_model(dataset.model).weights for dataset in datasets):
            remaining_datasets = _list_datasets(store, weights, excluded=datasets)
            needed_keys = _read_keys(store, remaining_datasets)
            spans = list_spans(store, weights).filter(~_has_key_in(needed_keys))
            for dataset in (dataset for dataset in datasets if store.get_model(dataset.model).weights == weights):
                if len(keys := _read_keys(store, [dataset]).unique()):
                    kept_count = int(keys.is_in(needed_keys.implode()).sum())
                    plan.add_spans(weights, dataset.model, dataset.name, spans.filter(_has_key_in(keys)), kept_count)
                    spans = spans.filter(~_has_key_in(keys))
            if not remaining_datasets and len(spans):  # The remaining spans belong to earlier dataset versions.
                plan.add_spans(weights, _find_model_name(store, weights), _ORPHANED, spans)
    return plan


def plan_drop_unused(store: Store, model: str | None = None) -> DropPlan:
    """Plan to free duplicate spans, spans of no current dataset and, if `model` is None, the files of dead writers."""
    with store.log.snapshot():
        # With an empty log, every file would appear to be garbage.
        plan = DropPlan([], collects_garbage=model is None and bool(store.log.records()))
        all_weights = [store.get_model(model).weights] if model else [unit["weights"] for unit in store.list_units()]
        for weights in dict.fromkeys(all_weights):
            spans = list_spans(store, weights)
            is_needed = spans["tokens_key"].is_in(_read_keys(store, _list_datasets(store, weights, [])).implode())
            for category, is_freed in ((_ORPHANED, ~is_needed), (_DUPLICATES, is_needed & spans["is_duplicate"])):
                if is_freed.any():
                    plan.add_spans(weights, model or _find_model_name(store, weights), category, spans.filter(is_freed))
    if plan.collects_garbage and (size := count_garbage_bytes(store)):
        plan.rows.append((None, _GARBAGE, 0, size, 0))
    return plan


def _list_datasets(store: Store, weights: str, excluded: list[Dataset]) -> list[Dataset]:
    return [d for d in store.list_datasets() if d not in excluded and store.get_model(d.model).weights == weights]


def _read_keys(store: Store, datasets: list[Dataset]) -> pl.Series:
    frames = [store.sequences(d.model, d.name).filter("captured").select("tokens_key").collect() for d in datasets]
    return pl.concat([pl.Series(dtype=pl.String), *(frame.to_series() for frame in frames)])


def _has_key_in(keys: pl.Series) -> pl.Expr:
    return pl.col("tokens_key").is_in(keys.implode())


def _find_model_name(store: Store, weights: str) -> str | None:
    return next((model.name for model in store.list_models() if model.weights == weights), None)
