"""The table schemas, and the views of texts and samples that are joined from committed tables."""

from functools import cache

import polars as pl

from .keys import compute_digest
from .records import Dataset, Labels, SamplingParams

CORRECT, INCORRECT, OFF_TOPIC = LABELS = ("correct", "incorrect", "off_topic")
ClassPair = tuple[str, str]
"""The positive and the negative class of a matched pair."""
DEFAULT_PAIR: ClassPair = (CORRECT, INCORRECT)

ROLE = pl.Enum(["system", "user", "assistant", "tool", "reasoning"])
_IDS = pl.List(pl.Int32)
OFFSETS = pl.List(pl.Struct({"start": pl.Int32, "end": pl.Int32}))
"""For each token, its character range in the text, or null."""
SPAN_RANGES = pl.List(pl.Struct({"first": pl.Int32, "stop": pl.Int32}))
EXPORTED_SAMPLES = "exported_samples"
"""The column that lists each prompt's `sample` indices in a filtered export, each with any `span_ranges`."""
# A draw is a sampled completion, before it is joined with its prompt. A verdict is the label of one sample.
DRAWS = pl.Schema(
    {
        "draw_key": pl.String,
        "sample": pl.Int64,
        "sample_key": pl.String,
        "parent_key": pl.String,  # The `sample_key` of the truncated draw that this one continues, if any.
        "completion_ids": _IDS,
        "tokens_key": pl.String,
        "text": pl.String,
        "token_ends": _IDS,  # The length of `text` after each completion token.
        "truncated": pl.Boolean,
        "completion_offsets": OFFSETS,
    }
)
VERDICTS = pl.Schema(
    {
        "sequence_id": pl.String,
        "gold_text": pl.String,
        "label": pl.String,
        "answer": pl.Float64,
        "answer_start": pl.Int64,
        "answer_end": pl.Int64,
        "holds_gold": pl.Boolean,  # Whether an off-topic completion contains the gold answer anywhere.
        "answer_text": pl.String,
    }
)
SEQUENCES = pl.Schema(
    {
        "sequence_id": pl.String,
        "model": pl.String,
        "dataset": pl.String,
        "text": pl.String,
        "token_ids": _IDS,
        "token_roles": pl.List(ROLE),
        "tokens_key": pl.String,
    }
)
SAMPLES = pl.Schema(
    {
        **SEQUENCES,
        "prompt_id": pl.String,
        "prompt": pl.String,
        "sample": pl.Int64,
        "truncated": pl.Boolean,
        "gold": pl.Float64,
        **VERDICTS,
        "in_pair": pl.Boolean,
        "diverges_at": pl.Int64,
        "prompt_length": pl.Int64,
        "always_drawn": pl.Boolean,  # False if `until_pair` drew the sample only because no pair existed yet.
        "parent_id": pl.String,
        "in_reasoning": pl.Boolean,  # Whether the prompt ends inside an open reasoning block.
    }
)
TOKENS = pl.Schema(
    {
        "position": pl.Int64,
        "token_id": pl.Int32,
        "token": pl.String,
        "role": ROLE,
        **dict.fromkeys(("is_last", "is_special", "is_prompt", "after_divergence"), pl.Boolean),
        **dict.fromkeys(("answer_offset", "offset_start", "offset_end"), pl.Int64),
    }
)
"""The columns whose values can differ between the tokens of one sequence."""
TOKEN_ROWS = pl.Schema({**dict.fromkeys(("model", "dataset", "sequence_id"), pl.String), **TOKENS})
DIRECTION = pl.Schema({"vector": pl.List(pl.Float32), "training_hashes": pl.List(pl.String)})
ANNOTATION = pl.Schema(
    {
        "sequence_id": pl.String,
        "position": pl.Int64,
        **dict.fromkeys(("category", "variable", "variable_role", "relation"), pl.String),
    }
)
RESULTS = pl.Schema(
    {
        **dict.fromkeys(("model", "dataset", "analysis", "arm"), pl.String),
        "layer": pl.Int64,
        "metric": pl.String,
        **dict.fromkeys(("value", "low", "high"), pl.Float64),
        "n": pl.Int64,
        "flag": pl.String,
    }
)
_INTERNAL_COLUMNS = ("n_tokens", "captured", "example", "prompt_ids", "token_offsets", "span_ranges", EXPORTED_SAMPLES)
RESERVED = frozenset({*DRAWS, *SAMPLES, *TOKENS, *_INTERNAL_COLUMNS})
"""Column names that a user's column cannot have."""


def concat_tables(frames: list[pl.DataFrame], schema: pl.Schema) -> pl.DataFrame:
    """Concatenate `frames`, with the columns of `schema` first. A user's column with several types gets a supertype."""
    frames = [pl.DataFrame(schema=schema), *frames]
    for name in {name for frame in frames for name in frame.columns} - set(schema):
        dtypes = {frame[name].dtype for frame in frames if name in frame}
        if len(dtypes) > 1 and not all(t.is_numeric() or t in (pl.String, pl.Boolean, pl.Null) for t in dtypes):
            frames = [_convert_to_string(frame, name) if name in frame else frame for frame in frames]
    return pl.concat(frames, how="diagonal_relaxed")


def _convert_to_string(frame: pl.DataFrame, name: str) -> pl.DataFrame:
    values = [None if value is None else str(value) for value in frame[name].to_list()]
    return frame.with_columns(pl.Series(name, values, pl.String))


@cache
def get_id_prefix(model: str, dataset: str) -> str:
    """Return the prefix of a dataset's `sequence_id`s, which makes them unique in the store."""
    return compute_digest(model, dataset, digits=10) + "-"


def add_dataset_columns(dataset: Dataset, rows: pl.DataFrame, schema: pl.Schema = SEQUENCES) -> pl.DataFrame:
    rows = rows.with_columns(model=pl.lit(dataset.model), dataset=pl.lit(dataset.name))
    rows = rows.cast({"token_roles": pl.List(ROLE)})  # A table from an earlier release has fewer ROLE categories.
    return rows.select(*schema, pl.exclude(*schema))


def select_draws(settings: SamplingParams, prompts: pl.DataFrame, draws: pl.DataFrame) -> pl.DataFrame:
    """Join each prompt with one draw per sample index: the earliest that these settings could have produced."""
    k, max_length, length = settings.k, settings.max_new_tokens, pl.col("completion_ids").list.len()
    draws = draws.filter(
        pl.col("sample") < k, pl.when("truncated").then(length == max_length).otherwise(length <= max_length)
    )
    draws = draws.unique(["draw_key", "sample"], keep="first", maintain_order=True).sort("sample")
    keys = ["draw_key"]
    if EXPORTED_SAMPLES in prompts:
        prompts, keys = prompts.explode(EXPORTED_SAMPLES).unnest(EXPORTED_SAMPLES), ["draw_key", "sample"]
    return prompts.join(draws, on=keys, maintain_order="left_right").drop("draw_key")


def get_pair(labels: Labels | None) -> ClassPair:
    """Return the two classes that make a matched pair in this label version."""
    positive, negative = (labels.labeler.get("pair") if labels else None) or DEFAULT_PAIR
    return positive, negative


def build_sample_view(
    dataset: Dataset, draws: pl.DataFrame, verdicts: pl.DataFrame, labels: Labels | None
) -> pl.DataFrame:
    """Join `draws`, which include their prompts' columns, with the `verdicts` of the label version `labels`."""
    prefix, settings = get_id_prefix(dataset.model, dataset.name), dataset.sampling_params
    verdicts = concat_tables([verdicts], VERDICTS)  # An older table may lack optional columns.
    labeler = labels.labeler if labels else {}
    if "file" in labeler:  # Imported labels cannot be recomputed, so they stay valid if either `gold_text` is null.
        current = draws.select(sequence_id=prefix + pl.col("sample_key"), current_gold="gold_text")
        has_both = pl.col("gold_text").is_not_null() & pl.col("current_gold").is_not_null()
        verdicts = (
            verdicts.join(current, on="sequence_id", maintain_order="left")
            .with_columns(gold_text=pl.when(has_both).then("gold_text").otherwise("current_gold"))
            .drop("current_gold")
        )
    verdicts = verdicts.unique(["sequence_id", "gold_text"], keep="first")  # Otherwise the join repeats samples.
    draws = draws.rename({"answer_text": "input_answer_text"}, strict=False)  # Old stores allowed this input column.
    rows = (
        draws.with_columns(
            sequence_id=prefix + pl.col("sample_key"),
            parent_id=prefix + pl.col("parent_key"),
            prompt_length=pl.col("token_ids").list.len().cast(pl.Int64),
            token_ids=pl.col("token_ids").list.concat("completion_ids"),
            always_drawn=pl.col("sample") < settings.min_samples if settings and settings.until_pair else True,
        )
        .drop("sample_key", "parent_key", "completion_ids")
        # A label is valid only for the gold answer that it was graded against.
        .join(verdicts, on=["sequence_id", "gold_text"], how="left", nulls_equal=True, maintain_order="left")
    )
    if labeler.get("answer_type", "number") != "number":
        # The first release stored a numeric `gold` for some non-numeric answer types, so it is cleared.
        rows = rows.with_columns(gold=pl.lit(None, pl.Float64))
    return add_dataset_columns(dataset, mark_pairs(rows, get_pair(labels)), SAMPLES)


def mark_pairs(rows: pl.DataFrame, pair: ClassPair) -> pl.DataFrame:
    """Add `in_pair`, true for the first sample of each class in `pair` if a prompt has both, and `diverges_at`.

    `diverges_at` is the first position at which the tokens of those two samples differ.
    """
    positives, negatives = [
        rows.filter(label=label)
        .unique("prompt_id", keep="first", maintain_order=True)
        .select("prompt_id", "sequence_id", "token_ids")
        for label in pair
    ]
    members = []
    for _, positive_id, positive, negative_id, negative in positives.join(negatives, on="prompt_id").iter_rows():
        differing = (i for i, (a, b) in enumerate(zip(positive, negative, strict=False)) if a != b)
        position = next(differing, min(len(positive), len(negative)))
        members += [(positive_id, position), (negative_id, position)]
    paired = pl.DataFrame(members, schema={"sequence_id": pl.String, "diverges_at": pl.Int64}, orient="row")
    return (
        rows.drop("diverges_at", strict=False)
        .join(paired, on="sequence_id", how="left", maintain_order="left")
        .with_columns(in_pair=pl.col("diverges_at").is_not_null())
    )
