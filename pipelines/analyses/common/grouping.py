"""Groups the rows that must stay in one fold, by equal texts, group columns, shared prompts and near copies."""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from ....probes.groups import MIN_GROUPS, InsufficientDataError, merge_groups
from ....store import Dataset
from ...datasets.messages import get_texts
from ...datasets.statements import build_statements
from ...progress import Progress
from .near_copies import Corpus, cluster_near_copies

NEAR_COPIES = "near copies"
_BATCH_ROWS = 2000
"""The number of texts that are transformed at once. Each transformation copies them, so this bounds the memory."""
_MAX_P_VALUE, _MIN_CRAMERS_V = 0.001, 0.1
"""Thresholds of the chi-squared test that prompts predict the target. In a 2 x 2 table, V = 0.1 is an AUC of 0.55."""


class GroupedRows(NamedTuple):
    """The rows of one dataset. Their columns include `sequence_id`, `get_text_column(dataset)` and the groups."""

    dataset: Dataset
    rows: pl.DataFrame
    group_column: str | None
    """The analysis's group column, if the dataset has it."""
    target: str | None = None
    """The column to predict. It is only used to test whether the prompts predict it, and never changes the groups."""


class Grouping(NamedTuple):
    keys: list[np.ndarray]
    """Codes [rows of all datasets]. Rows that share a code of any key are one group. The first key is the text."""
    descriptions: list[str]
    """For each dataset, how its rows were grouped."""


def get_text_column(dataset: Dataset) -> str:
    return "prompt" if dataset.sampling else "text"


def extract_contents(conversation: str) -> str:
    """Return the texts of all messages of a conversation that is stored as JSON."""
    return "\n".join(text for message in json.loads(conversation) for text in get_texts(message))


def group_rows(parts: Sequence[GroupedRows], progress: Progress) -> Grouping:
    """Return the group keys of `parts`. Near copies are grouped in the datasets that have no group column.

    Raises:
        InsufficientDataError: In such a dataset, the prompts predict the target but are too few to group by.
    """
    key_tables, corpora, name_lists, indices = [], [], [], []
    for dataset, rows, group_column, target in parts:
        columns = list(dict.fromkeys(filter(None, [dataset.group, group_column])))
        # The rows may be tokens, and one row per sequence is enough to compare their texts.
        run_ids = rows.select(pl.struct(*{"sequence_id", *columns}).rle_id()).to_series()
        first_rows = rows.filter(run_ids.is_first_distinct())
        keys, corpus, key_names = _group_dataset(dataset, first_rows, columns, target, progress)
        indices.append(run_ids.to_numpy() + sum(map(len, key_tables)))
        key_tables.append(keys)
        corpora.append(corpus)
        name_lists.append(key_names)

    clusters = cluster_near_copies(corpora)
    dataset_counts = np.bincount(np.concatenate([np.unique(codes) for codes in clusters]))
    for key_names, corpus, codes in zip(name_lists, corpora, clusters, strict=True):
        if len(np.unique(codes)) < len(np.unique(corpus.groups)) or dataset_counts[codes].max() > 1:
            key_names.append(NEAR_COPIES)
    keys = [*map(_encode_key, pl.concat(key_tables, how="diagonal").iter_columns()), np.concatenate(clusters)]
    return Grouping([key[np.concatenate(indices)] for key in keys], list(map(" and ".join, name_lists)))


def _group_dataset(
    dataset: Dataset, rows: pl.DataFrame, columns: list[str], target: str | None, progress: Progress
) -> tuple[pl.DataFrame, Corpus, list[str]]:
    """Return the exact-match keys of `rows`, the corpus to search for near copies, and the names of the keys."""
    texts = rows[get_text_column(dataset)]
    key_columns = {"text": pl.col(texts.name)}
    if columns:
        key_columns["group"] = _normalize_group(columns[-1])
    if dataset.group:
        key_columns["dataset_group"] = _normalize_group(dataset.group)
    keys = _hash_keys(rows, **key_columns)
    names = [*columns] or [texts.name]

    if not dataset.framing.conversations:
        keys = keys.with_columns(prompt="text", user_turns="text")
    else:
        conversations = _hash_conversations(texts)
        extended = keys.hstack(conversations.select("prompt"))
        by_prompt = bool(dataset.sampling) or _has_enough_groups(extended) or not _has_enough_groups(keys)
        if by_prompt:
            keys, names = extended, list(dict.fromkeys([*columns, "prompt"]))
        # Appending "" copies the texts, which would otherwise keep all prompts of their batch in memory.
        compared = pl.col("prompts").list.last() + "" if by_prompt else pl.col("contents")
        texts = pl.concat(batch.select(compared).to_series() for batch in _parse_conversations(texts))
        for name in ("first_prompt", "user_turns"):
            if _has_enough_groups(extended := keys.hstack(conversations.select(name))):
                keys = extended
        if target and (prompt_count := _count_leaking_prompts(conversations, _merge_keys(keys), rows[target])):
            message = (
                f"{target} depends on {prompt_count:,} prompts of {dataset.name} that cannot be held out, since that "
                f"would leave fewer than {MIN_GROUPS} groups, so a probe can score by recognizing the prompt"
            )
            if not columns:
                raise InsufficientDataError(
                    f"not enough data: {message}. Add prompts or, if they are experimental conditions, name the "
                    f"independent units with --group (--group {get_text_column(dataset)} for each distinct one)"
                )
            progress.warn(message)
    return keys, Corpus(texts, _merge_keys(keys), bool(columns) or _is_builtin_arithmetic(texts)), names


def _count_leaking_prompts(conversations: pl.DataFrame, groups: np.ndarray, targets: pl.Series) -> int:
    """Return the number of prompts that occur in several groups, if they predict `targets`, and otherwise 0."""
    for column in ("prompt", "opening", "all_user_turns"):
        table = pl.DataFrame({"prompt": conversations[column], "target": targets, "group": groups}).unique()
        table = table.filter(pl.col("group").n_unique().over("prompt") > 1)
        if table["prompt"].n_unique() < 2 or table["target"].n_unique() < 2:
            continue
        from scipy.stats import contingency  # A slow import, which few datasets need.

        counts = np.asarray(contingency.crosstab(_encode_key(table["prompt"]), _encode_key(table["target"]))[1])
        p_value = np.asarray(contingency.chi2_contingency(counts, correction=False)[1])
        if p_value < _MAX_P_VALUE and contingency.association(counts) > _MIN_CRAMERS_V:
            return len(counts)
    return 0


def _parse_conversations(values: pl.Series) -> Iterator[pl.DataFrame]:
    """Yield batches with `contents` (all messages), `prompts` (the messages before each reply) and `user_turns`.

    `user_turns` is the last prompt without system and developer messages. It includes earlier replies.
    """
    for batch in values.to_frame("json").iter_slices(_BATCH_ROWS):
        contents, prompts, user_turns = [], [], []
        for messages in map(json.loads, batch["json"]):
            roles = [message["role"] for message in messages]
            turns = ["\n".join(get_texts(message)).strip() for message in messages]
            ends = [i for i, role in enumerate(roles) if role == "assistant"]
            if roles[-1] != "assistant":
                ends.append(len(roles))
            contents.append("\n".join(turns))
            prompts.append(["\n".join(turns[:end]) for end in ends])
            user_turns.append("\n".join(turns[i] for i in range(ends[-1]) if roles[i] not in ("system", "developer")))
        yield batch.hstack(pl.DataFrame({"contents": contents, "prompts": prompts, "user_turns": user_turns}))


def _hash_conversations(values: pl.Series) -> pl.DataFrame:
    """Return a 64-bit hash of each of these parts of each conversation:

    - `prompt`: the messages before the last reply, or all if it does not end in a reply.
    - `first_prompt`: the shortest uncommon prefix that precedes a reply. This skips shared few-shot examples.
    - `opening`: the messages before the first reply.
    - `all_user_turns`: the prompt without the system message.
    - `user_turns`: `all_user_turns`, or null if that text is common.

    A text is common if more than 1 / `MIN_GROUPS` of the distinct conversations have it.
    """
    json_hashes = values.hash()
    hashes = pl.col("json", "user_turns").hash(), pl.col("prompts").list.eval(pl.element().hash())
    table = pl.concat(batch.select(hashes) for batch in _parse_conversations(values[json_hashes.arg_unique()]))
    max_frequency = max(1, len(table) // MIN_GROUPS)

    def is_uncommon(column: str) -> pl.Expr:
        return pl.len().over(column) <= max_frequency

    first_prompts = table.select("json", first_prompt="prompts").explode("first_prompt")
    first_prompts = first_prompts.filter(is_uncommon("first_prompt")).unique("json", keep="first")
    table = table.join(first_prompts, on="json", how="left").select(
        "json",
        "first_prompt",
        prompt=pl.col("prompts").list.last(),
        opening=pl.col("prompts").list.first(),
        all_user_turns="user_turns",
        user_turns=pl.when(is_uncommon("user_turns")).then("user_turns"),
    )
    return json_hashes.to_frame("json").join(table, on="json", how="left", maintain_order="left").drop("json")


def _is_builtin_arithmetic(texts: pl.Series) -> bool:
    """Return whether `texts` are the built-in `arithmetic` statements, which the published protocol splits by row."""
    return texts.is_in(build_statements("arithmetic")["statement"].implode()).all()


def _normalize_group(column: str) -> pl.Expr:
    """Map values such as "Paris" and "paris ", or 1 and 1.0, to one group. Merging too much cannot leak data."""
    return pl.col(column).cast(pl.String).str.strip_chars().str.to_lowercase().str.strip_suffix(".0")


def _hash_keys(rows: pl.DataFrame, **columns: pl.Expr) -> pl.DataFrame:
    """Select `columns` and hash their non-null values. A collision only merges groups, so it causes no data leakage."""
    hashes = pl.when(pl.all().is_not_null()).then(pl.all().hash())
    return pl.concat(batch.select(**columns).select(hashes) for batch in rows.iter_slices(_BATCH_ROWS))


def _encode_key(column: pl.Series) -> np.ndarray:
    """Return integer codes [rows], with a distinct code for each null."""
    codes = column.rank("dense").fill_null(0).to_numpy().astype(np.intp)
    return np.where(codes > 0, codes, -1 - np.arange(len(codes)))


def _merge_keys(keys: pl.DataFrame) -> np.ndarray:
    return merge_groups(*map(_encode_key, keys.iter_columns()))


def _has_enough_groups(keys: pl.DataFrame) -> bool:
    return _merge_keys(keys).max() + 1 >= MIN_GROUPS
