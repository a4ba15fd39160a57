"""Selects an analysis's population, the tokens of a dataset that it reads, and pools them into examples."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from ....probes import InsufficientDataError
from ....store import Dataset, Selection, Store
from ....store.views import LABELS, OFF_TOPIC, get_pair
from ...errors import InputError
from ...labeling.versions import has_labeler
from .conditions import get_column_names, parse_condition

_PAIRS = "matched pairs"
_POOLS = {"last": "the last", "mean": "the mean over each", "none": "each", "sequence": "each"}
_IS_LAST_ROW = pl.col("sequence_id").is_last_distinct()


class PopulationStream:
    """The token rows of a dataset that match `where` and the default filters that it does not replace.

    Iterating yields DataFrame batches of whole sequences, with `sequence_id`, `position`, `n_tokens` and `columns`, and
    raises `InsufficientDataError` at the end if there was none. `pool`, `description`, `token_scope` and `left_out`
    are valid after a full pass. Rows with a null `target` are excluded.
    """

    def __init__(
        self,
        store: Store,
        dataset: Dataset,
        where: str | None,
        pool: str | None,
        columns: Sequence[str],
        target: str | None,
    ) -> None:
        self._store, self._dataset, self._where, self._target, self._given_pool = store, dataset, where, target, pool
        self._columns = list(dict.fromkeys(["sequence_id", "position", "n_tokens", *columns]))
        self._condition = parse_condition(where, get_column_names(store, dataset))
        self._where_columns = set(self._condition.meta.root_names())
        self._token_columns = set(store.tokens(dataset.model, dataset.name).collect_schema()) - {"sequence_id"}
        self._selects_tokens = bool(self._where_columns & self._token_columns)
        self.pool = pool or ("mean" if dataset.sampling or dataset.framing.conversations else "last")
        self.description, self.token_scope, self.left_out = "", "", None
        self._plan_sequences()

    def _plan_sequences(self) -> None:
        """Apply the filters that need no token, so that excluded sequences are never expanded into tokens."""
        store, dataset = self._store, self._dataset
        all_sequences = store.sequences(dataset.model, dataset.name)
        sequences, self._sequence_kind = _select_sequences(
            store, dataset, all_sequences, self._where_columns, self._target
        )
        filter_columns = self._where_columns - self._token_columns
        sequences = sequences.select(*{"sequence_id", "tokens_key", "n_tokens", "captured", *filter_columns}).collect()
        captured = sequences.filter("captured")
        selected = captured if self._selects_tokens else self._filter_rows(captured, self._condition)
        self._total = all_sequences.select(pl.len()).collect().item()
        is_pairs = self._sequence_kind == _PAIRS
        default_reason = "outside the captured matched pairs" if is_pairs else "of another class or unlabelled"
        self._planned_exclusions = {
            default_reason: self._total - len(sequences),
            "without activations": len(sequences) - len(captured),
            "excluded by --where": len(captured) - len(selected),
        }
        self._sequence_ids = selected["sequence_id"]
        self._suffix_length = _find_suffix_length(store, dataset, captured)
        if dataset.sampling and "in_pair" in self._where_columns:
            frames = (self._filter_rows(rows, self._condition) for rows in self._read_tokens())
            if all(rows["in_pair"].all() for rows in (frames if self._selects_tokens else [selected])):
                self._sequence_kind = _PAIRS

    def __iter__(self) -> Iterator[pl.DataFrame]:
        default_filter, token_kind = _get_default_token_filter(self._dataset, self._sequence_kind, self._where_columns)
        selects_tokens = token_kind != "token" or self._selects_tokens or self._target in self._token_columns
        reads_last_only = self.pool == "last" and self._dataset.capture.is_suffix and not selects_tokens
        filters = {"excluded by --where": self._condition} if self._selects_tokens else {}
        filters[f"with no {token_kind}"] = pl.when("is_prompt_only").then(_IS_LAST_ROW).otherwise(default_filter)
        if self._target:
            reason = f"with no {self._target}"  # If the target is `token`, this key may exist already.
            filters[reason] = filters.get(reason, pl.lit(True)) & pl.col(self._target).is_not_null()
        exclusions, read_count, sequence_count, prompt_count = Counter(self._planned_exclusions), 0, 0, 0
        exclusions.update(dict.fromkeys(filters, 0))  # Fixes the order of the reasons.
        for rows in self._read_tokens(reads_last_only):
            count = rows["sequence_id"].n_unique()
            read_count += count
            for reason, condition in filters.items():
                rows, previous_count = self._filter_rows(rows, condition), count
                count = rows["sequence_id"].n_unique()
                exclusions[reason] += previous_count - count
            sequence_count, prompt_count = sequence_count + count, prompt_count + len(rows.filter("is_prompt_only"))
            if count:
                yield (rows.filter(_IS_LAST_ROW) if self.pool == "last" else rows).select(self._columns)
        exclusions["without activations"] += len(self._sequence_ids) - read_count
        self._describe(token_kind, sequence_count, prompt_count, +exclusions)
        if not sequence_count:
            raise InsufficientDataError(
                f"no captured rows match the selection ({self.description}); excluded: {self.left_out or 'none'}; "
                "see `layertap status`, and --where"
            )

    def _read_tokens(self, last_only: bool = False) -> Iterator[pl.DataFrame]:
        dataset, condition = self._dataset, pl.col("is_last") if last_only else None
        if len(self._sequence_ids) < self._total:
            is_planned = pl.col("sequence_id").is_in(self._sequence_ids.implode())
            condition = is_planned if condition is None else condition & is_planned
        columns = {*self._columns, *filter(None, [self._target])}
        columns |= {"role", "is_last"} if dataset.framing.conversations or dataset.framing.style == "chat" else set()
        columns |= {"is_prompt", "after_divergence"} if dataset.sampling else set()
        # A conversation is prompt-only if it does not end in a reply. Its earlier replies may be few-shot examples.
        is_prompt_only = pl.lit(False)
        if dataset.framing.conversations and not (
            dataset.sampling or _has_spans(dataset) or "role" in self._where_columns
        ):
            is_prompt_only = (pl.col("is_last") & pl.col("role").ne_missing("assistant")).any().over("sequence_id")
        columns |= self._where_columns if self._selects_tokens else set()
        for rows in self._store.iterate_tokens(dataset, sorted(columns), condition):
            if self._suffix_length:
                rows = rows.filter(pl.col("position") >= pl.col("n_tokens") - self._suffix_length)
            yield rows.with_columns(is_prompt_only=is_prompt_only)

    def _filter_rows(self, rows: pl.DataFrame, condition: pl.Expr) -> pl.DataFrame:
        try:
            return rows.filter(condition)
        except pl.exceptions.PolarsError as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"--where {self._where!r} cannot be applied: {cause}") from None

    def _describe(self, token_kind: str, sequence_count: int, prompt_count: int, exclusions: Counter[str]) -> None:
        if 0 < prompt_count == sequence_count:
            self.pool, description = self._given_pool or "last", "prompt-only conversations, the last token"
            self.token_scope = "the last token of prompt-only conversations"
        else:
            description = f"{self._sequence_kind}, {_POOLS[self.pool]} {token_kind}"
            is_reply = token_kind in ("assistant token", "completion token")
            is_reply |= self.pool == "last" and token_kind == "token after divergence"
            self.token_scope = f"{_POOLS[self.pool]} {'reply token' if is_reply else token_kind}"
            if self._suffix_length and (self.pool != "last" or self._where):
                description += f" among the last {self._suffix_length}"
            if self._suffix_length and self.pool != "last":
                self.token_scope += f" among the last {self._suffix_length}"
            if prompt_count:
                description += f" (the last token of {prompt_count:,} that are prompt-only)"
        self.description = description + (f" where {self._where}" if self._where else "")
        if exclusions:
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in exclusions.items())
            self.left_out = f"{exclusions.total():,} of {self._total:,} sequences ({reasons})"


@dataclass(frozen=True)
class Population:
    examples: pl.DataFrame
    """Each example's last token row."""
    selection: Selection
    """The token rows of all examples, in order."""
    token_counts: np.ndarray
    """[examples]: the number of token rows of each example."""
    runs: pl.DataFrame
    """The token rows as runs of consecutive positions: `sequence_id`, `first` and `stop` (exclusive)."""
    pool: str
    description: str
    token_scope: str
    """Which tokens of a sequence are read. A threshold is valid only for the scope that it was calibrated on."""
    left_out: str | None
    """The counts of the excluded sequences by reason, as text for the report."""


def select_population(
    store: Store, dataset: Dataset, where: str | None, pool: str | None, columns: Sequence[str], target: str | None
) -> Population:
    """Collect a `PopulationStream` into examples. Memory scales with the number of examples, not of tokens.

    `pool` is last, mean or none, or sequence for a probe that pools a sequence's tokens itself.
    """
    token_columns = store.tokens(dataset.model, dataset.name).collect_schema()
    stream = PopulationStream(store, dataset, where, pool, [name for name in columns if name in token_columns], target)
    examples, runs, position = [], [], pl.col("position")

    def record_frames() -> Iterator[pl.DataFrame]:
        for rows in stream:
            if stream.pool == "none":
                examples.append(rows.with_columns(token_count=pl.lit(1, pl.UInt32)))
            else:
                examples.append(rows.with_columns(token_count=pl.len().over("sequence_id")).filter(_IS_LAST_ROW))
            run_id = pl.struct("sequence_id", position - pl.int_range(pl.len())).rle_id().alias("run")
            bounds = {"first": position.first(), "stop": position.last() + 1}
            runs.append(rows.group_by(run_id, maintain_order=True).agg(pl.first("sequence_id"), **bounds).drop("run"))
            yield rows.select("sequence_id", "position")

    selection, table = store.select_rows(record_frames()), pl.concat(examples, rechunk=True)
    token_counts = table.drop_in_place("token_count").to_numpy().astype(np.intp)
    if sequence_columns := [name for name in dict.fromkeys(columns) if name not in table.columns]:
        sequences = read_sequences(store, dataset, table["sequence_id"], sequence_columns)
        table = table.join(sequences, on="sequence_id", maintain_order="left")
    descriptions = stream.description, stream.token_scope, stream.left_out
    return Population(table, selection, token_counts, pl.concat(runs), stream.pool, *descriptions)


def read_sequences(store: Store, dataset: Dataset, sequence_ids: pl.Series, columns: Sequence[str]) -> pl.DataFrame:
    """Return `sequence_id` and `columns` of the sequences in `sequence_ids`, in the dataset's order."""
    sequences = store.sequences(dataset.model, dataset.name).select("sequence_id", *columns)
    return sequences.filter(pl.col("sequence_id").is_in(sequence_ids.unique().implode())).collect()


def _find_suffix_length(store: Store, dataset: Dataset, sequences: pl.DataFrame) -> int | None:
    """Return the length of the shortest captured suffix that is not a whole sequence.

    Only this many trailing tokens of each sequence are read. Datasets share the activations of identical sequences,
    so some sequences may have more positions stored.
    """
    if not dataset.capture.is_suffix:
        return None
    _, firsts, stops = store.get_activation_index(dataset.model).find_suffixes(sequences)
    return min((stops - firsts)[firsts > 0].tolist(), default=None)


def _has_spans(dataset: Dataset) -> bool:
    return dataset.capture.positions.startswith("span:")


def _get_default_token_filter(dataset: Dataset, sequence_kind: str, where_columns: set[str]) -> tuple[pl.Expr, str]:
    """Return the default token filter and its name. A filter is skipped if `where_columns` has a related column."""
    if _has_spans(dataset):
        return pl.lit(True), "span token"
    if sequence_kind == _PAIRS and not where_columns & {"role", "is_prompt", "after_divergence", "answer_offset"}:
        return pl.col("after_divergence"), "token after divergence"
    if dataset.sampling and not where_columns & {"role", "is_prompt"}:
        return ~pl.col("is_prompt"), "completion token"
    if not dataset.sampling and dataset.framing.style == "chat" and "role" not in where_columns:
        return pl.col("role") == "assistant", "assistant token"
    return pl.lit(True), "token"


def _select_sequences(
    store: Store, dataset: Dataset, rows: pl.LazyFrame, where_columns: set[str], target: str | None
) -> tuple[pl.LazyFrame, str]:
    if dataset.sampling is None:
        return rows, "conversations" if dataset.framing.conversations else "texts"
    classes = set(rows.select(pl.col("label").drop_nulls().unique()).collect().to_series())
    if target == "label" and not classes and not has_labeler(store, dataset):
        raise InsufficientDataError(
            "the samples have no labels; add some with `layertap export-samples` and `layertap relabel --labels`, "
            "or give another --target"
        )
    pair = get_pair(store.get_labels(dataset))
    is_pair_defined = set(pair) <= classes or classes <= set(LABELS)
    if dataset.capture.samples == "pairs":
        if not is_pair_defined:
            raise InsufficientDataError(
                f"only matched pairs are captured, and the labels do not have both classes of pair={','.join(pair)}; "
                "name two classes with `layertap relabel --pair`, or sample again with --capture all"
            )
        return rows.filter("in_pair").filter(pl.col("captured").all().over("prompt_id")), _PAIRS
    if target != "label" or "label" in where_columns:
        return rows, "samples"
    if is_pair_defined:
        return rows.filter(pl.col("label").is_in(pair)), f"{pair[0]} and {pair[1]} samples"
    return rows.filter(pl.col("label") != OFF_TOPIC), "labelled samples"
