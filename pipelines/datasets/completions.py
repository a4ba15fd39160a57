"""Read completions that were sampled outside layertap into one row per completion."""

import json
from typing import Any

import polars as pl

from ...store.views import DRAWS
from ..errors import InputError
from ..progress import Progress
from .columns import normalize_name
from .messages import CONVERSATION_PATTERN, parse_json
from .raw_table import RowLocations
from .responses import METADATA_PATTERN, RESPONSE_PATTERN, Choice, parse_response
from .table import Table

MESSAGE_COLUMN = "_layertap_message"
"""Stores a completion's message as JSON until tokenization, if it has reasoning or tool calls."""

_TRUNCATED_REASONS = (
    *("length", "max_tokens", "model_length", "true", "1"),
    *("abort", "aborted", "cancelled", "error", "failed", "content_filter", "repetition", "incomplete"),
)
_FINISHED_REASONS = (
    *("stop", "eos", "eos_token", "end_turn", "stop_sequence", "completed", "false", "0"),
    *("tool_calls", "function_call", "tool_use"),
)
_LIST_PATTERN = r"(?s)^\[[\d\['\"].*\]$"
_SCHEMA = {
    "row": pl.Int64,
    "text": pl.String,
    "completion_ids": DRAWS["completion_ids"],
    "prompt_ids": DRAWS["completion_ids"],
    "truncated": pl.Boolean,
    MESSAGE_COLUMN: pl.String,
}
_STRUCTURE_ERROR = (
    "a completion must be a text, a list of token ids or an OpenAI or vLLM response in JSON; "
    "select the text inside other structures with a dotted name, as in --completions output.text"
)


def read_completions(table: Table, column: str, progress: Progress) -> tuple[pl.DataFrame, dict[str, str]]:
    """Return a frame with a row per completion, and a map from its columns to their source columns in `table`.

    The frame's column `row` is the completion's row index in `table`.
    """
    input_columns, cells = _find_input_columns(table, column), table.frame[column].drop_nulls()
    locations, file = table.locations, table.locations.files[0]
    is_delimited = file.lower().removesuffix(".gz").endswith((".csv", ".tsv"))
    has_responses = any(
        parse_json(cell) is cell or _has_choices(cell) for cell in cells.filter(cells.str.contains(RESPONSE_PATTERN))
    )
    if is_delimited and not has_responses and len(cells) and cells.str.contains(_LIST_PATTERN).all():
        raise InputError(f"{file}: the cells of {column!r} look like lists, which need JSON Lines or Parquet")
    is_serialized = cells.str.contains(CONVERSATION_PATTERN) | cells.str.contains(METADATA_PATTERN)
    is_structured = column in table.nested or (len(cells) > 0 and is_serialized.all())
    rows, failed_rows = [], []
    for row, values in enumerate(zip(*(table.frame[name].to_list() for name in input_columns.values()), strict=True)):
        row_values = dict(zip(input_columns, values, strict=True))
        with locations.annotate_errors(row):
            choices = _read_response(row_values) if has_responses else _read_cell(row_values, is_structured)
            rows += [(row, *_validate_choice(choice)) for choice in choices]
        if not choices:
            failed_rows.append(row)
    if not rows:
        raise InputError(f"{file}: every request in {column!r} failed, so there are no completions")
    if failed_rows:
        progress.warn(f"{locations.format(failed_rows[0])}: {len(failed_rows):,} failed requests are skipped")
    frame = pl.DataFrame(rows, _SCHEMA, orient="row")
    if frame[MESSAGE_COLUMN].is_null().all():
        frame = frame.drop(MESSAGE_COLUMN)
    return frame, ({"truncated": column} if has_responses else {}) | input_columns


def validate_completions(
    frame: pl.DataFrame, locations: RowLocations, has_finish_reasons: bool, progress: Progress
) -> None:
    """Raise InputError if rows with the same prompt disagree about it, and warn about empty completions."""
    gold = pl.coalesce(pl.col("gold").cast(pl.String), "gold_text")
    for description, values in (("gold answers", gold), ("prompt token ids", pl.col("prompt_ids"))):
        if len(rows := frame.select((values.n_unique().over("prompt") > 1).arg_true()).to_series()):
            raise InputError(f"{locations.format(rows[0])}: this prompt appears with different {description}")
    if frame["prompt_ids"].count():
        locations.reject(frame["prompt_ids"].is_null(), "prompt token ids are missing, though other rows have them")
    is_empty = (frame["text"] == "").fill_null(frame["completion_ids"].list.len() == 0)
    if len(rows := is_empty.arg_true()):
        progress.warn(
            f"{locations.format(rows[0])}: {len(rows):,} empty completions count as off-topic; "
            "remove any that are failed requests"
        )
    if not has_finish_reasons:
        file = locations.files[0]
        progress.note(f"{file} has no finish_reason or truncated column, so no completion counts as truncated")


def _find_input_columns(table: Table, column: str) -> dict[str, str]:
    generic_id_names = "completion_token_ids", "completion_ids", "token_ids"
    candidates = {
        "text": (column,),
        "completion_ids": (f"{column}_token_ids", f"{column}_ids", *generic_id_names),
        "prompt_ids": ("prompt_token_ids", "prompt_ids"),
        "truncated": ("finish_reason", "truncated", "stop_reason"),
    }
    names_by_key, input_columns = {normalize_name(name): name for name in table.frame.columns}, {}
    for output_name, names in candidates.items():
        if matches := [names_by_key[key] for key in map(normalize_name, names) if key in names_by_key]:
            input_columns[output_name] = matches[0]
    if input_columns.get("completion_ids") == column:
        del input_columns["completion_ids"]
    return input_columns


def _has_choices(cell: str) -> bool:
    try:
        return bool(parse_response(parse_json(cell)))
    except InputError:  # The response is malformed. `_read_response` raises this error again, with the line number.
        return True


def _read_response(row_values: dict[str, Any]) -> list[Choice]:
    """Return the choices of an API response, with missing fields filled in from the row's other columns."""
    choices = [] if row_values["text"] is None else parse_response(parse_json(row_values["text"]))
    if choices is None:
        raise InputError(_STRUCTURE_ERROR)
    prompt_ids = parse_json(row_values.get("prompt_ids"))
    token_ids = parse_json(row_values.get("completion_ids")) if len(choices) == 1 else None
    return [
        choice._replace(
            token_ids=choice.token_ids or token_ids,
            prompt_token_ids=choice.prompt_token_ids or prompt_ids,
            finish_reason=choice.finish_reason or row_values.get("truncated"),
        )
        for choice in choices
    ]


def _read_cell(row_values: dict[str, Any], is_structured: bool) -> list[Choice]:
    """Return the choices of a cell that contains one completion (a text or token ids) or a list of them."""
    completions = row_values["text"]
    if is_structured and isinstance(parsed := parse_json(completions), list | dict):
        if (choices := parse_response(parsed)) is not None:
            return choices
        completions = parsed
    match completions:  # lm-evaluation-harness nests the repeats of a request in a list of requests.
        case [[str(), "True" | "False"], *_]:
            raise InputError("these are log-likelihood results, which contain no completion")
        case [[str(), *_] as repeats]:
            completions = repeats
    is_list = isinstance(completions, list) and not _is_token_id_list(completions)
    completions = completions if is_list else [completions]
    ids, prompt_ids, reasons = map(parse_json, map(row_values.get, ("completion_ids", "prompt_ids", "truncated")))
    ids = ids if is_list and ids is not None else [ids] * len(completions)
    reasons = reasons if isinstance(reasons, list) else [reasons] * len(completions)
    if not (isinstance(ids, list) and len(ids) == len(reasons) == len(completions)):
        raise InputError(f"each of the {len(completions)} completions needs its own token id list and finish reason")
    choices = []
    for completion, token_ids, reason in zip(completions, ids, reasons, strict=True):
        if isinstance(completion, str | None):
            choices.append(Choice(completion or "", token_ids, prompt_ids, reason))
        elif isinstance(completion, list) and all(isinstance(item, int | float) for item in completion):
            choices.append(Choice(None, completion, prompt_ids, reason))
        else:
            raise InputError(_STRUCTURE_ERROR)
    return choices


def _is_token_id_list(value: Any) -> bool:
    return isinstance(value, list) and all(type(token) is int and 0 <= token < 2**31 for token in value)


def _validate_choice(choice: Choice) -> tuple[Any, ...]:
    """Return the choice as the values of `_SCHEMA` after `row`."""
    if not all(value is None or _is_token_id_list(value) for value in (choice.token_ids, choice.prompt_token_ids)):
        raise InputError("token ids must be a list of non-negative integers such as [5, 9]")
    reason = str(choice.finish_reason).strip().lower()
    if choice.finish_reason is not None and reason not in (*_TRUNCATED_REASONS, *_FINISHED_REASONS):
        raise InputError(f"unknown finish reason {choice.finish_reason!r}; use length (truncated) or stop (finished)")
    message = choice.message and json.dumps(choice.message)
    return choice.text, choice.token_ids, choice.prompt_token_ids, reason in _TRUNCATED_REASONS, message
