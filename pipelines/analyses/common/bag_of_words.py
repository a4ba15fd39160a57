"""The bag-of-words baseline: a linear model on the text alone, with the same folds as the probe."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from .... import probes
from ....probes.model_selection.arms import Arm, score_arms
from ....store import Dataset, Store
from .conditions import get_token_condition
from .examples import Examples, is_token_column
from .grouping import extract_contents
from .population import read_sequences
from .result_tables import Scores

_MAX_DOCUMENTS, _MAX_TOKENS = 50_000, 10_000_000
"""Limits per dataset. A larger dataset is subsampled, which bounds the baseline's time and memory."""


class Documents(NamedTuple):
    texts: pl.Series
    labels: np.ndarray
    """[documents]: each document's class index or numeric target."""
    indices: np.ndarray
    """[examples]: each example's document index, or -1 if its document was not sampled."""


def load_documents(
    store: Store, datasets: Mapping[str, Dataset], examples: Examples, where: str | None, seed: int
) -> Documents:
    """Return the text that each example's activations can depend on, or its token if the target varies by token."""
    texts, indices, document_count = [], np.full(len(examples.table), -1), 0
    for name, metadata in examples.metadata.items():
        dataset, rows = datasets[name], examples.get_row_indices([name])
        by_token = examples.features.is_per_token and is_token_column(metadata["target"], dataset)
        table = examples.table[rows].with_columns(
            document=pl.int_range(pl.len()) if by_token else pl.col("sequence_id").rle_id().cast(pl.Int64)
        )
        documents = table.filter(pl.col("document").is_last_distinct())
        order = np.random.RandomState(seed).permutation(len(documents))[:_MAX_DOCUMENTS]
        if not by_token:
            order = order[documents["n_tokens"].to_numpy()[order].cumsum() <= _MAX_TOKENS]
        sampled_indices = np.full(len(documents), -1)
        sampled_indices[np.sort(order)] = document_count + np.arange(len(order))
        indices[rows], document_count = sampled_indices[table["document"].to_numpy()], document_count + len(order)
        documents = documents[np.sort(order)].select("sequence_id", "position")
        if by_token or get_token_condition(where, bool(dataset.problem)):
            texts.append(_decode_tokens(store, dataset, documents, by_token))
        else:
            texts.append(_read_texts(store, dataset, documents))
    labels = np.empty(document_count, examples.labels.dtype)
    labels[indices[indices >= 0]] = examples.labels[indices >= 0]
    return Documents(pl.concat(texts), labels, indices)


def score_baseline[K](documents: Documents, arms: Mapping[K, Arm]) -> dict[K, Scores | str]:
    """Return each arm's scores on its sampled test rows, or an error message if the documents are too few."""
    document_arms = [_map_arm(arm, documents.indices) for arm in arms.values()]
    try:
        for arm in document_arms if documents.labels.dtype.kind != "f" else ():
            probes.require_groups(documents.labels[arm.test], arm.test_groups)
        features = probes.build_bag_of_words(documents.texts.to_list())
        outputs = score_arms(features, documents.labels, document_arms, probes.BagOfWordsFitter())
    except probes.InsufficientDataError as error:
        return dict.fromkeys(arms, str(error))
    results: dict[K, Scores | str] = {}
    for (key, arm), document_arm, output in zip(arms.items(), document_arms, outputs, strict=True):
        arm = arm.select_test_rows(documents.indices[arm.test] >= 0)
        indices = documents.indices[arm.test]
        values = output.scores[np.searchsorted(document_arm.test, indices)]
        results[key] = Scores(arm.test, arm.test_groups, arm.test_folds, documents.labels[indices], values)
    return results


def _map_arm(arm: Arm, document_indices: np.ndarray) -> Arm:
    """Return `arm` with example indices replaced by distinct document indices. Unsampled documents are dropped."""
    fields = {}
    for side in ("train", "test"):
        documents, first_rows = np.unique(document_indices[getattr(arm, side)], return_index=True)
        first_rows = first_rows[documents >= 0]
        fields[side] = documents[documents >= 0]
        fields |= {name: getattr(arm, name)[first_rows] for name in (f"{side}_folds", f"{side}_groups")}
    return replace(arm, **fields)


def _read_texts(store: Store, dataset: Dataset, rows: pl.DataFrame) -> pl.Series:
    columns = ["prompt", "text"] if dataset.sampling else ["text"]
    sequences = read_sequences(store, dataset, rows["sequence_id"], columns)
    sequences = rows.join(sequences, on="sequence_id", maintain_order="left")
    if dataset.framing.conversations:
        sequences = sequences.with_columns(pl.Series(columns[0], map(extract_contents, sequences[columns[0]])))
    return sequences.select(text=pl.concat_str(columns, separator="\n")).to_series()


def _decode_tokens(store: Store, dataset: Dataset, rows: pl.DataFrame, by_token: bool) -> pl.Series:
    sequences = read_sequences(store, dataset, rows["sequence_id"], ["token_ids"])
    vocabulary, texts = store.read_vocabulary(dataset.model)["token"].fill_null("").to_list(), []
    token_ids = {sequence_id: ids.to_numpy() for sequence_id, ids in zip(*sequences, strict=True)}
    for sequence_id, position in rows.iter_rows():
        ids = token_ids[sequence_id][position if by_token else 0 : position + 1].tolist()
        # A model's head may have more rows than its tokenizer has tokens.
        texts.append("".join(vocabulary[token_id] for token_id in ids if token_id < len(vocabulary)))
    return pl.Series("text", texts, pl.String)
