"""A store of the farmer problem's pairs with synthetic activations and no model, for benchmarks and tests."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from layertap.pipelines.datasets.problems import load_problem
from layertap.store import CaptureSpec, Dataset, Framing, Model, SamplingParams, Source, Store, commits
from layertap.store.keys import compute_digest, compute_tokens_key
from layertap.store.unit_writer import Span, UnitWriter
from layertap.store.views import SAMPLES, VERDICTS

# A word is a token. With the prompt's one token and the two below, a sequence has 40.
_SHARED_WORD, _FIRST_WORDS = "Well", {"correct": "Then", "incorrect": "Now"}
_LINES = {
    "perimeter-eq": "2 * length + 2 * width = param \n length + width = param / 2 \n",
    "area-eq": "area = 1 * length * 1 * width * 1 \n",
    "bound": "length > 0 \n width > 0",
}
Residuals = Callable[[pl.DataFrame, int], np.ndarray]
"""Maps rows of `_build_tokens` and a layer to float32 [rows, width]."""


def _build_tokens(grid: pl.DataFrame) -> pl.DataFrame:
    """pair, side, position, word, category, role and relation: the expected annotation."""
    variants, rows = load_problem("farmer").get_variants(), []
    for pair, variant in enumerate(grid.select("names", "order").rows()):
        for side, first_word in _FIRST_WORDS.items():
            words = [("Go", None), (_SHARED_WORD, None), (f"{first_word}:", None)]
            words += [(word, relation) for relation, line in _LINES.items() for word in line.split(" ")]
            for position, (word, relation) in enumerate(words):
                name, operator = variants[variant].get(word), word in "*+=/>"
                category = "variable" if name else "operator" if operator else "number" if word.isdigit() else "other"
                rows.append(
                    (pair, side, position, name or word, category, name and word, relation if operator else None)
                )
    columns = ["pair", "side", "position", "word", "category", "role", "relation"]
    return pl.DataFrame(rows, columns, orient="row", infer_schema_length=None)


def plant_pairs(
    path: Path, residuals: Residuals, layers: int, width: int, domains: int = 5, values: int = 4, name: str = "planted"
) -> Store:
    """Ten pairs for each domain and value. Sample 0 of a prompt is correct, and sample 1 incorrect."""
    problem, store = load_problem("farmer"), Store.create(path)
    grid = problem.build_grid(domains, values)
    tokens = _build_tokens(grid).with_columns(word_id=pl.col("word").rank("dense").cast(pl.Int32) - 1)
    words = tokens["word"].unique().sort()
    # Each prompt is one distinct token, so that no two sequences are equal.
    tokens = tokens.with_columns(
        token_id=pl.when(position=0).then(pl.col("pair") + len(words)).otherwise("word_id").cast(pl.Int32)
    )
    pieces = [f" {word}" for word in words] + ["Go"] * len(grid)
    model = Model(name, compute_digest(name), None, "bfloat16", layers, width, len(pieces), None, False, "2027-01-01")
    commits.add_model(store, model, pl.DataFrame({"token": pieces, "is_special": False}).with_row_index("token_id"))

    sampling = SamplingParams(seed=0, temperature=0.7, top_p=1, k=2, max_new_tokens=64, until_pair=False, min_samples=2)
    capture = CaptureSpec(layers=list(range(layers)), top_k=1, samples="pairs")
    framing = Framing(source_name="farmer")
    source = Source(problem=problem.model_dump(mode="json"))
    dataset = Dataset(name, "farmer", source, framing, None, sampling, capture, compute_digest(domains, values))
    keys = [f"{i:03d}" for i in range(len(grid))]
    prompts = grid.with_columns(
        pl.Series("token_ids", [[len(words) + i] for i in range(len(grid))], SAMPLES["token_ids"]),
        token_roles=pl.lit(None, SAMPLES["token_roles"]),
        in_reasoning=False,
        prompt_id=pl.Series(keys),
        draw_key=pl.Series(keys),
    )
    commits.add_dataset(store, dataset, prompts)

    draws: list[dict[str, Any]] = []
    for pair, side, ids in tokens.group_by("pair", "side", maintain_order=True).agg("token_id").rows():
        texts = [pieces[i] for i in ids[1:]]
        draws.append(
            {"draw_key": keys[pair], "sample": int(side != "correct"), "sample_key": f"{pair}-{side}"}
            | {
                "completion_ids": ids[1:],
                "tokens_key": compute_tokens_key(ids),
                "text": "".join(texts),
                "truncated": False,
            }
            | {"token_ends": np.cumsum(list(map(len, texts))).tolist()}
        )
    commits.add_samples(store, model.weights, draws)
    samples = store.samples(name).collect()
    labels = samples.with_columns(label=pl.Series(list(_FIRST_WORDS))[samples["sample"]]).select(*VERDICTS)
    commits.add_labels(store, dataset, labels, {"tolerance": 0.01, "regex": None, "function": None}, None)

    length = len(tokens) // len(draws)
    for start in range(0, len(draws), 40):
        spans = [Span(draw["tokens_key"], 0, length) for draw in draws[start : start + 40]]
        rows = tokens.slice(start * length, len(spans) * length)
        bits = np.stack([residuals(rows, layer).view(np.uint16)[:, 1::2] for layer in range(layers)])
        zeros, writer = np.zeros(len(rows), np.float32), UnitWriter(store.log, model.weights, "bfloat16", range(layers))
        writer.append(spans, bits, zeros[:, None].astype(np.int32), zeros[:, None], zeros, zeros - 1)
        writer.commit()
    return store
