"""Tokenize a batch of texts or prompts in a dataset's framing, that is, as raw text or through the chat template."""

import itertools
import json
from typing import Any

import numpy as np
import polars as pl

from ...store import Dataset, Framing
from ...store.views import OFFSETS, ROLE, SAMPLES
from ..answers.reasoning import opens_reasoning
from ..errors import InputError
from .chat_fields import split_reasoning
from .messages import get_texts
from .models import ResolvedModel
from .offsets import map_characters, map_chat_offsets, map_conversation
from .raw_table import RowWarnings
from .rows import InputRows
from .tokenizer import Encoding, Tokenizer

TOKEN_SCHEMA = pl.Schema(
    {name: SAMPLES[name] for name in ("token_ids", "token_roles", "in_reasoning")} | {"token_offsets": OFFSETS}
)
FRAMING_SETTINGS = ("instruction", "chat_template_kwargs", "prefill")


def add_tokens(
    model: ResolvedModel, rows: InputRows, dataset: Dataset, cached: pl.DataFrame, warnings: RowWarnings
) -> pl.DataFrame:
    """Return the rows with the columns of `TOKEN_SCHEMA`. The tokenizer loads only if a text is not in `cached`."""
    frame, prompt_ids = rows.frame.drop("prompt_ids", strict=False), rows.frame.get_column("prompt_ids", default=None)
    if prompt_ids is not None and prompt_ids.count():
        _validate_prompt_ids(model, rows, dataset)
        encodings = [Encoding(token_ids, np.zeros((len(token_ids), 2), int)) for token_ids in prompt_ids.to_list()]
        return frame.hstack(_build_token_columns(model.tokenizer, encodings, dataset))
    row_kwargs = rows.template_kwargs if dataset.framing.row_kwargs else pl.lit("{}")
    inputs, keys = frame.select(rows.column, kwargs=row_kwargs), [rows.column, "kwargs"]
    cached = cached.with_columns(kwargs=pl.lit("{}")).join(inputs, on=keys, how="semi")
    missing = inputs.with_row_index().join(cached, on=keys, how="anti", maintain_order="left")
    if len(missing := missing.unique(keys, keep="first", maintain_order=True)):
        encodings = _encode_rows(model.tokenizer, rows, dataset, missing)
        for row, encoding in zip(missing["index"], encodings, strict=True):
            if not encoding.token_ids:
                raise InputError(f"{rows.locations.format(row)}: {model.record.name} has no token for this text")
            for description in sorted(encoding.rendering.dropped) if encoding.rendering else ():
                warnings.add(rows.locations, row, f"the chat template of {model.record.name} drops {description}")
        columns = _build_token_columns(model.tokenizer, encodings, dataset)
        cached = pl.concat([cached, missing.drop("index").hstack(columns)], how="diagonal")
    table = frame.hstack(inputs.join(cached, on=keys, maintain_order="left").drop(keys))
    return table if dataset.sampling else table.drop("in_reasoning")


def merge_template_kwargs(framing: Framing, row_kwargs: str) -> dict[str, Any]:
    """Return the study's template variables, overridden by those of a row."""
    return (framing.chat_template_kwargs or {}) | json.loads(row_kwargs)


def _validate_prompt_ids(model: ResolvedModel, rows: InputRows, dataset: Dataset) -> None:
    if any(getattr(dataset.framing, name) for name in FRAMING_SETTINGS) or dataset.name != rows.name:
        raise InputError(
            f"{rows.source.file} has prompt token ids, so framings, {', '.join(FRAMING_SETTINGS)} cannot be applied"
        )
    prompts = rows.frame.select("prompt", "prompt_ids").with_row_index().unique("prompt", keep="first")
    for row, prompt, token_ids in prompts.iter_rows():
        text = "".join(get_texts(json.loads(prompt)[-1])) if rows.has_conversations else prompt
        decoded = model.tokenizer.decode(token_ids, special=True)
        if not token_ids or "".join(text.split()) not in "".join(decoded.split()):
            raise InputError(
                f"{rows.locations.format(row)}: with the tokenizer of {model.record.name}, the prompt token ids do not "
                "decode to the prompt; remove the token id columns"
            )


def _encode_rows(tokenizer: Tokenizer, rows: InputRows, dataset: Dataset, inputs: pl.DataFrame) -> list[Encoding]:
    """Encode `inputs` (columns: row index, text, template variables as JSON), with offsets into each text."""
    framing = dataset.framing
    prefix = f"{framing.instruction} " if framing.instruction else ""
    if framing.style == "raw":
        return tokenizer.encode_texts(inputs[rows.column].to_list(), prefix, framing.prefill or "")
    encodings = []
    for row, text, row_kwargs in inputs.iter_rows():
        with rows.locations.annotate_errors(row):
            if rows.has_conversations:
                messages = json.loads(text)
                maps = map_conversation(text, messages)
            elif tokenizer.starts_with_special_token(text):
                raise InputError("this text starts with a special token, like a rendered chat; add --set framings=raw")
            elif dataset.sampling:
                messages = [{"role": "user", "content": prefix + text}]
                maps = {(0, "content"): map_characters(len(prefix), text)}
            else:
                messages = [{"role": "user", "content": framing.instruction}, {"role": "assistant", "content": text}]
                maps = {(1, "content"): map_characters(0, text)}
            encoding = tokenizer.encode_chat(messages, merge_template_kwargs(framing, row_kwargs), framing.prefill)
        assert encoding.rendering is not None
        encodings.append(encoding._replace(offsets=map_chat_offsets(encoding.offsets, encoding.rendering, maps)))
    return encodings


def _build_token_columns(tokenizer: Tokenizer, encodings: list[Encoding], dataset: Dataset) -> pl.DataFrame:
    """Return the `TOKEN_SCHEMA` columns. They are aggregated from a row per token, which is faster than from lists."""
    token_ids, offsets, roles, _ = zip(*encodings, strict=True)
    starts, ends = np.concatenate(offsets).T.astype(np.int32)
    rows = pl.Series(np.repeat(np.arange(len(encodings)), list(map(len, token_ids)))).set_sorted()
    flat_ids = np.fromiter(itertools.chain.from_iterable(token_ids), np.int32, len(starts))
    token_offsets = pl.when(pl.col("start") < pl.col("end")).then(pl.struct("start", "end"))
    tokens = pl.DataFrame({"row": rows, "token_ids": flat_ids, "start": starts, "end": ends})
    tokens = tokens.select("row", "token_ids", token_offsets=token_offsets)
    if roles[0]:
        tokens = tokens.with_columns(token_roles=pl.Series(list(itertools.chain(*roles)), dtype=ROLE))
    columns = tokens.group_by("row", maintain_order=True).agg(pl.all()).drop("row")
    if dataset.sampling:
        prefill_ends_in_reasoning = split_reasoning(dataset.framing.prefill or "")[-1][0] == "reasoning"
        in_reasoning = [
            prefill_ends_in_reasoning
            or (bool(row_roles) and row_roles[-1] == "reasoning")
            or opens_reasoning(tokenizer.decode(row_ids[-12:], special=True))
            for row_ids, row_roles in zip(token_ids, roles, strict=True)
        ]
        columns = columns.with_columns(in_reasoning=pl.Series(in_reasoning))
    return pl.concat([TOKEN_SCHEMA.to_frame(), columns], how="diagonal")
