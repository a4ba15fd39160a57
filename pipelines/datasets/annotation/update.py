"""Keep the stored token annotation of a problem's dataset up to date."""

import numpy as np
import polars as pl

from ....store import Dataset, Store, commits
from ....store.keys import compute_digest
from ....store.views import ANNOTATION
from ..problems import Problem
from .tokens import annotate_tokens

ANNOTATOR_VERSION = 1
"""Increment in any release that changes the annotation of a token. Runs then annotate again."""


def update_annotation(store: Store, dataset: Dataset, override: Problem | None = None) -> None:
    """Annotate the captured sequences, unless the problem, `ANNOTATOR_VERSION` and the sequences are unchanged.

    `override` replaces the study's problem. Later runs keep it while `dataset.problem` has the digest `study_problem`.
    """
    if not dataset.problem:
        return
    stored, problem_digest = (store.get_annotation(dataset) or {}).get("annotator", {}), compute_digest(dataset.problem)
    definition = stored["problem"] if stored.get("study_problem") == problem_digest else dataset.problem
    problem = override or Problem.model_validate(definition)
    sequences = store.samples(dataset.model, dataset.name).filter("captured").collect()
    annotator = {
        "problem": problem.model_dump(mode="json"),
        "study_problem": problem_digest,
        "version": ANNOTATOR_VERSION,
        "sequences": compute_digest(sorted(sequences["sequence_id"])),
    }
    # Older records have a `code` hash and no `version`. They are compared as version 1.
    if len(sequences) and annotator != {"version": 1} | {key: stored[key] for key in stored if key != "code"}:
        tokens = _annotate_sequences(sequences, store.read_vocabulary(dataset.model), problem)
        commits.add_annotation(store, dataset, tokens, annotator)


def _annotate_sequences(sequences: pl.DataFrame, vocabulary: pl.DataFrame, problem: Problem) -> pl.DataFrame:
    pieces, variants, rows = vocabulary["token"].to_list(), problem.get_variants(), []
    for row in sequences.iter_rows(named=True):
        names, prompt_length = variants[row["names"], row["order"]], row["prompt_length"]
        roles = row["token_roles"] or ["user"] * prompt_length
        # Replace each token outside the user's text with a newline, so that it is not parsed as part of a formula.
        prompt = [pieces[i] if role == "user" else "\n" for i, role in zip(row["token_ids"], roles, strict=False)]
        annotations = annotate_tokens("".join(prompt), np.cumsum(list(map(len, prompt))).tolist(), names, problem)
        annotations += annotate_tokens(row["text"], row["token_ends"], names, problem)
        rows += [(row["sequence_id"], position, *annotation) for position, annotation in enumerate(annotations)]
    return pl.DataFrame(rows, ANNOTATION, orient="row")
