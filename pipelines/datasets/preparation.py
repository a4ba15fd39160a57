"""Build the dataset record and token table for one model and framing."""

import hashlib
import itertools
import json
from dataclasses import dataclass, replace
from typing import Any

import polars as pl
from polars import selectors as cs

from ...store import CaptureSpec, Dataset, ExternalCompletions, Framing, SamplingParams, SpooledTable, Steering, Store
from ...store.keys import compute_digest
from ...store.views import OFFSETS
from ..config.study import StudyConfig
from ..errors import InputError
from ..progress import Progress
from .framing import FRAMING_SETTINGS, TOKEN_SCHEMA
from .models import ResolvedModel
from .rows import InputRows
from .token_table import DISTRIBUTION_SETTINGS, iterate_token_batches

TOKENIZATION_VERSION = 2
"""Increment this version when any input gets different token ids or roles. Stored datasets are then tokenized again."""

_MAX_CACHED_PARTS = 4  # To bound memory use, `_read_cached_tokens` reads only this many parts of a stored table.
_SAMPLING_SETTINGS = (*DISTRIBUTION_SETTINGS, "k", "max_new_tokens", "until_pair", "min_samples")


@dataclass(frozen=True)
class PreparedDataset:
    dataset: Dataset
    table: SpooledTable | None
    """The token table to commit, or None if the store already contains this version of the dataset."""


def prepare_dataset(
    store: Store,
    model: ResolvedModel,
    rows: InputRows,
    framing: str,
    study: StudyConfig,
    progress: Progress,
    steering: Steering | None = None,
) -> PreparedDataset:
    """Tokenize `rows` in `framing` (auto, raw or chat), unless they are already in `store`. Nothing is committed.

    Raises InputError if a row or a setting is invalid for the model, or conflicts with the stored dataset.
    """
    dataset = _build_dataset(model, rows, framing, study, progress, steering)
    stored = next((d for d in store.list_datasets() if (d.model, d.name) == (dataset.model, dataset.name)), None)
    retokenized = replace(dataset, content=compute_digest(dataset.content, TOKENIZATION_VERSION))
    if stored and stored in (dataset, retokenized):
        return PreparedDataset(stored, None)
    if stored:
        _check_replacement(store, stored, dataset, rows, progress)
    cached = _read_cached_tokens(store, stored, dataset, rows.column)
    table = SpooledTable(iterate_token_batches(model, rows, dataset, cached, progress))
    if not _was_stored_with_other_tokens(store, dataset, table):
        return PreparedDataset(dataset, table)
    if stored and stored.framing.version != TOKENIZATION_VERSION:
        progress.note(
            f"{dataset.name}: an earlier layertap stored different token ids or roles for {dataset.model}; "
            "the affected rows are computed again, and results on this dataset are stale"
        )
    return PreparedDataset(retokenized, table)


def _build_dataset(
    model: ResolvedModel, rows: InputRows, style: str, study: StudyConfig, progress: Progress, steering: Steering | None
) -> Dataset:
    record, has_prompts = model.record, rows.column == "prompt"
    default_style = "chat" if rows.has_conversations or (has_prompts and record.has_chat_template) else "raw"
    style = default_style if style == "auto" else style
    _check_settings(model, rows, style, study)

    def get_setting(name: str, applies: bool, scope: str) -> Any:
        """Return the setting, or None if it is unset or does not apply. None is omitted from the `content` digest."""
        if (value := getattr(study, name)) and not applies:
            progress.warn(f"{name} applies only to {scope}, so it has no effect on {rows.name} ({style})")
        return value if value and applies else None

    framing = Framing(
        style=style,
        instruction=study.instruction,
        conversations=rows.has_conversations,
        source_name=rows.name,
        revision=record.revision,
        date=record.date,
        version=TOKENIZATION_VERSION,
        chat_template_kwargs=get_setting("chat_template_kwargs", style == "chat", "the chat framing"),
        prefill=get_setting("prefill", has_prompts, "prompts"),
        row_kwargs=style == "chat" and rows.template_kwargs is not None,
    )
    stop = get_setting("stop", has_prompts and not rows.completion_columns, "completions that layertap samples")
    sampling, samples = None, None
    if has_prompts:
        params = SamplingParams(**{name: getattr(study, name) for name in _SAMPLING_SETTINGS}, stop=stop)
        sampling = ExternalCompletions(rows.completion_columns) if rows.completion_columns else params
        # Pairs of a correct and an incorrect sample need a labeler or gold answers. With neither, capture all samples.
        samples = study.capture or ("pairs" if study.labeler or rows.frame["gold_text"].count() else "all")
    layers, top_k = study.layers or list(range(record.n_layers)), min(study.top_k, record.vocabulary_size)
    capture = CaptureSpec(positions=study.positions, layers=layers, top_k=top_k, samples=samples, sites=study.sites)
    hashed_framing = {k: v for k, v in framing.to_record().items() if k not in ("of", "revision", "date", "version")}
    settings = [record.weights, record.date, hashed_framing, rows.group, sampling and sampling.to_record()]
    name, content = rows.name, _compute_content_digest(settings, rows)
    if steering:
        name, content = steering.dataset_name, compute_digest(content, steering.to_record())
    name = name if style == default_style else f"{name}.{style}"
    return Dataset(record.name, name, rows.source, framing, rows.group, sampling, capture, content, steering)


def _check_settings(model: ResolvedModel, rows: InputRows, style: str, study: StudyConfig) -> None:
    name, layer_count = model.record.name, model.record.n_layers
    if style == "chat" and not model.record.has_chat_template:
        raise InputError(f"{rows.name} needs a chat template, and {name} has none; use plain texts with framings=raw")
    if rows.has_conversations and (style == "raw" or study.instruction):
        raise InputError(f"{rows.name} contains conversations, so neither instruction nor framings=raw can be set")
    if style == "chat" and rows.column == "text" and not rows.has_conversations and not study.instruction:
        raise InputError("texts in the chat framing need a user's turn; add --set instruction=TEXT")
    if study.positions in ("assistant", "completion") and style == "raw" and rows.column == "text":
        raise InputError(
            f"positions={study.positions} needs conversations, samples or the chat framing, and {rows.name} has raw "
            "texts; use span:COLUMN to store a part of each text"
        )
    if study.layers and study.layers[-1] >= layer_count:
        raise InputError(f"{name} has layers 0 to {layer_count - 1}, so no layer {study.layers[-1]}; change --layers")


def _check_replacement(store: Store, stored: Dataset, dataset: Dataset, rows: InputRows, progress: Progress) -> None:
    """Raise InputError if `stored` has results and `dataset` conflicts with its kind, settings or source rows."""
    is_captured = store.sequences(stored.model, stored.name).select("captured").collect().to_series()
    if not (len(is_captured) if stored.sampling else is_captured.any()):
        return
    hint = "give the new dataset another name with --dataset, or use another --store"
    if stored.kind != dataset.kind:
        raise InputError(f"{store.path} contains {stored.name!r} as {stored.kind}, not {dataset.kind}; {hint}")
    if stored.steering != dataset.steering:
        raise InputError(
            f"{store.path} contains {stored.name!r} with another direction; rename the direction's file, {hint}"
        )
    old, new = (d.framing.to_record() | (d.sampling.to_record() if d.sampling else {}) for d in (stored, dataset))
    for name in (*DISTRIBUTION_SETTINGS, *FRAMING_SETTINGS, "stop"):
        if old.get(name) != new.get(name):
            raise InputError(
                f"{store.path} contains {stored.name!r} with {name} {old.get(name)!r}, not {new.get(name)!r}; {hint}"
            )
    columns, source = ["prompt", "text"] if rows.completion_columns else [rows.column], stored.source
    is_other_source = (source.location_key, source.column) != (rows.source.location_key, rows.source.column)
    if is_other_source:
        stored_rows = pl.concat(store.iterate_inputs(stored, columns))
        if len(stored_rows.join(rows.frame.select(columns), on=columns, how="anti")):
            raise InputError(
                f"{store.path} contains other rows as {stored.name!r}, from {source.file} ({source.column}); {hint}"
            )
    for name in ("k", "max_new_tokens") if dataset.sampling_params else ():
        if new[name] < old[name]:
            progress.warn(
                f"{stored.name} had {name} {old[name]} and now has {new[name]}. Samples beyond the new limit are "
                f"kept but hidden; to show them again, add --set {name}={old[name]}"
            )


def _read_cached_tokens(store: Store, stored: Dataset | None, dataset: Dataset, column: str) -> pl.DataFrame:
    """Return the texts and tokens of `stored` if `dataset` tokenizes texts identically, or else an empty table."""
    cached = pl.DataFrame(schema={column: pl.String, **TOKEN_SCHEMA})
    is_reusable = dataset.kind != "completions" and not dataset.framing.row_kwargs
    if stored and is_reusable and (stored.framing, stored.kind) == (dataset.framing, dataset.kind):
        for part in itertools.islice(store.iterate_inputs(stored), _MAX_CACHED_PARTS):
            if part.schema.get("token_offsets") == OFFSETS:  # Earlier releases stored no offsets.
                cached = pl.concat([cached, part.select(cs.by_name(cached.columns, require_all=False))], how="diagonal")
    return cached.unique(column)


def _was_stored_with_other_tokens(store: Store, dataset: Dataset, table: SpooledTable) -> bool:
    """Return whether an earlier `TOKENIZATION_VERSION` stored `dataset.content` with other token ids or roles."""
    records = store.log.records("dataset", model=dataset.model, name=dataset.name, content=dataset.content)
    if not records or Dataset.from_record(records[-1]).framing.version == TOKENIZATION_VERSION:
        return False
    columns = ["tokens_key" if "tokens_key" in table.schema else "token_ids", "token_roles"]
    old_rows, new_rows = (
        (row for part in parts for row in part.iter_rows())
        for parts in (store.iterate_inputs(dataset, columns), table.iterate_parts(columns))
    )
    return any(old != new for old, new in itertools.zip_longest(old_rows, new_rows))


def _compute_content_digest(settings: list[Any], rows: InputRows) -> str:
    """Return `compute_digest(*settings, json.dumps({column name: values}))`, serializing one batch at a time."""
    digest = hashlib.sha256(json.dumps([*settings, ""], sort_keys=True)[:-2].encode())
    batches = rows.split_into_batches()

    def update_digest(text: str) -> None:
        digest.update(json.dumps(text)[1:-1].encode())

    for column_index, column in enumerate(rows.frame):
        update_digest(f"{'], ' if column_index else '{'}{json.dumps(column.name)}: [")
        for batch in batches:
            update_digest((", " if batch.start else "") + json.dumps(column[batch].to_list(), default=repr)[1:-1])
    digest.update(b']}"]')
    return digest.hexdigest()[:32]
