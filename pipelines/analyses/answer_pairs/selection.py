"""Selects the usable matched pairs of a dataset, and records why the others are excluded."""

from array import array
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

import polars as pl

from ....probes import InsufficientDataError, merge_groups
from ....store import Dataset, Store
from ....store.views import CORRECT, INCORRECT
from ...config.pairs import Occurrence, PairAnalysisConfig
from ...datasets.columns import match_column
from ...datasets.models import ResolvedModel
from ...errors import InputError
from ...labeling.versions import check_default_pair
from .choices import is_multiple_choice
from .divergence import Side, UnusablePairError, find_choice_sides, find_sides, get_gold

_EXCLUSION_SCHEMA = pl.Schema(dict.fromkeys(("prompt_id", "site", "reason"), pl.String))
_NOT_CAPTURED = "the answer's position is not captured"


@dataclass(frozen=True)
class Pair:
    """The correct and the incorrect sample of one prompt. `group` is the unit that the bootstrap resamples."""

    prompt_id: str
    group: int
    gold: float
    """The gold number or, for multiple choice, the option number of the correct side."""
    correct: Side
    incorrect: Side
    is_prefix_captured: bool = False
    """Whether every position before the answer is captured on both sides."""


def check_pairs(store: Store, dataset: Dataset, config: PairAnalysisConfig) -> None:
    """Raise `InputError` unless `dataset` can have correct/incorrect pairs and has the column `config.group`."""
    if not dataset.sampling:
        raise InputError(f"{dataset.name} contains texts, which have no pairs; create pairs with `layertap sample`")
    check_default_pair(store, dataset, config.kind)
    _get_group_columns(store, dataset, config)


def get_occurrences(store: Store, dataset: Dataset) -> tuple[Occurrence, ...]:
    """Return the occurrences that can be analyzed. Multiple choice has no "first": a reply may list every option."""
    return ("final",) if is_multiple_choice(store, dataset) else ("final", "first")


def _get_group_columns(store: Store, dataset: Dataset, config: PairAnalysisConfig) -> list[str]:
    columns = store.samples(dataset.model, dataset.name).collect_schema().names()
    group_column = match_column(config.group, columns, "--group") if config.group else dataset.group
    return ["prompt", group_column] if group_column else ["prompt"]


def find_pairs(
    store: Store, dataset: Dataset, model: ResolvedModel, occurrence: Occurrence, config: PairAnalysisConfig
) -> tuple[list[Pair], pl.DataFrame]:
    """Return the pairs that diverge at `occurrence`, and a table of why the others are excluded.

    Raises `InsufficientDataError` if the dataset has no matched pair.
    """
    samples = store.samples(dataset.model, dataset.name).filter("in_pair").collect().sort("prompt_id")
    correct_rows, incorrect_rows = samples.filter(label=CORRECT), samples.filter(label=INCORRECT)
    if correct_rows.is_empty():
        raise InsufficientDataError("no prompt has both a correct and an incorrect sample; sample with a higher k")
    keys = (correct_rows[column].rank("dense").fill_null(0) for column in _get_group_columns(store, dataset, config))
    groups, pairs, exclusions = merge_groups(*(key.to_numpy() for key in keys)).tolist(), [], []
    is_choice = is_multiple_choice(store, dataset)

    def tokenize(text: str) -> list[int]:
        return model.tokenizer.encode_continuation(text)[0]

    rows = zip(correct_rows.iter_rows(named=True), incorrect_rows.iter_rows(named=True), groups, strict=True)
    for correct, incorrect, group in rows:
        try:
            if is_choice:
                sides = find_choice_sides(correct, incorrect, tokenize)
            else:
                sides = find_sides(correct, incorrect, occurrence, tokenize)
        except UnusablePairError as error:
            exclusions.append((correct["prompt_id"], occurrence, str(error)))
        else:
            # An int32 array takes a ninth of the memory of a tuple of Python integers.
            correct_side, incorrect_side = (replace(side, tokens=array("i", side.tokens)) for side in sides)
            gold = correct_side.number if is_choice else get_gold(correct)
            pairs.append(Pair(correct["prompt_id"], group, gold, correct_side, incorrect_side))

    pairs, uncaptured = _split_by_capture(store, dataset, pairs)
    exclusions += [(pair.prompt_id, occurrence, _NOT_CAPTURED) for pair in uncaptured]
    return pairs, pl.DataFrame(sorted(exclusions), _EXCLUSION_SCHEMA, orient="row")


def _split_by_capture(store: Store, dataset: Dataset, pairs: list[Pair]) -> tuple[list[Pair], list[Pair]]:
    rows = [(s.sequence_id, s.position, len(s.remaining_tokens)) for p in pairs for s in (p.correct, p.incorrect)]
    answers = pl.DataFrame(rows, {"sequence_id": pl.String, "start": pl.Int64, "length": pl.Int64}, orient="row")
    offset = pl.col("position") - pl.col("start")
    coverage = (
        store.tokens(dataset.model, dataset.name)
        .filter(pl.col("sequence_id").is_in(answers["sequence_id"].implode()))
        .select("sequence_id", "position")
        .join(answers.lazy(), on="sequence_id")
        .group_by("sequence_id", "start", "length")
        .agg(answer_count=offset.is_between(0, pl.col("length"), "left").sum(), prefix_count=(offset < 0).sum())
        .collect(engine="streaming")
    )
    answer_ids = set(coverage.filter(answer_count=pl.col("length"))["sequence_id"])
    prefix_ids = set(coverage.filter(prefix_count=pl.col("start"))["sequence_id"])
    captured, uncaptured = [], []
    for pair in pairs:
        ids = {pair.correct.sequence_id, pair.incorrect.sequence_id}
        (captured if ids <= answer_ids else uncaptured).append(replace(pair, is_prefix_captured=ids <= prefix_ids))
    return captured, uncaptured


def format_exclusion_reasons(exclusions: pl.DataFrame) -> str:
    return "; ".join(f"{reason} ({count})" for reason, count in Counter(exclusions["reason"]).most_common())


def require_pairs(pairs: list[Pair], exclusions: pl.DataFrame) -> None:
    if not pairs:
        hint = "; capture with --positions all" if _NOT_CAPTURED in exclusions["reason"] else ""
        raise InsufficientDataError(f"no pair can be used: {format_exclusion_reasons(exclusions)}{hint}")


def build_token_rows(ranges: Iterable[tuple[Side, range]]) -> pl.DataFrame:
    """Return a `sequence_id` and `position` row, as `store.select_rows` takes, for each position in `ranges`."""
    rows = [(side.sequence_id, position) for side, positions in ranges for position in positions]
    return pl.DataFrame(rows, {"sequence_id": pl.String, "position": pl.Int64}, orient="row")
