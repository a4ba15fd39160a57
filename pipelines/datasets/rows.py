"""Read a dataset's rows, validate them and rename their columns for the store."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from ...probes.groups import MIN_GROUPS
from ...store import Source
from ...store.keys import compute_digest
from ...store.ranges import split_by_total
from ...store.views import RESERVED
from ..config.study import DatasetConfig, StudyConfig
from ..progress import Progress
from .columns import is_boolean_text, match_column
from .completions import read_completions, validate_completions
from .conversations import read_conversations, read_template_kwargs
from .gold import read_gold_columns
from .hub import load_split
from .json_records import read_json_lines
from .messages import CONVERSATION_PATTERN
from .problems import load_problem
from .raw_table import RowLocations
from .shards import read_input
from .spans import SpanColumn, read_span_cells
from .statements import build_statements
from .table import Table, build_table

BATCH_BYTES = 2**18
"""The number of bytes of text to tokenize per batch. Each token needs about 400 bytes as Python objects."""
_MIN_ROW_BYTES = 64
_TOTAL_ROW_TEXTS = ("total", "totals", "grand total", "sum")


@dataclass(frozen=True)
class InputRows:
    """A dataset before tokenization, independent of any model."""

    name: str
    source: Source
    frame: pl.DataFrame
    """The column `text` (for prompts: `prompt`, `gold_text` and `gold`), followed by the user's columns."""
    locations: RowLocations
    column: str
    """The name of the column to tokenize: `text` or `prompt`."""
    group: str | None
    has_conversations: bool = False
    """Whether each cell of `column` is a list of messages, as JSON."""
    completion_columns: dict[str, str] | None = None
    """For imported completions, a map from each stored column name, such as `text`, to its name in the input file."""
    template_kwargs: pl.Series | None = None
    """Each row's chat template variables as a JSON object, or None if no row has any."""
    spans: SpanColumn | None = None

    def split_into_batches(self, prefix_length: int = 0) -> list[slice]:
        """Return slices of rows with about `BATCH_BYTES` of text. Each row's size is increased by `prefix_length`."""
        columns = [self.frame.get_column(name, default=None) for name in ("text", "prompt")] + [self.template_kwargs]
        lengths = (column.str.len_bytes().fill_null(0) for column in columns if column is not None)
        sizes = sum(length.to_numpy().astype(np.int64) for length in lengths)
        return split_by_total(np.maximum(sizes + prefix_length, _MIN_ROW_BYTES), BATCH_BYTES)

    def select(self, rows: slice) -> InputRows:
        return replace(
            self,
            frame=self.frame[rows],
            locations=self.locations.select(rows),
            template_kwargs=None if self.template_kwargs is None else self.template_kwargs[rows],
            spans=self.spans and self.spans.select(rows),
        )


def read_rows(config: DatasetConfig, study: StudyConfig, progress: Progress) -> InputRows:
    """Read the dataset that `config` describes. Raises InputError, with the file and line, for invalid input."""
    if config.problem:
        table, source = _build_problem_table(config)
        rows = InputRows(config.dataset_name, source, table.frame, table.locations, "prompt", config.group)
        return _add_spans(rows, table, study.span_column, table.frame["prompt"])
    input_column, column = config.text or config.prompt or "statement", "prompt" if config.prompt else "text"
    table, source = _read_source(config, input_column, study.span_column, progress)
    texts, locations = table.frame[input_column], table.locations
    # Cells that contain serialized messages are read as conversations, unless the study's only framing is raw.
    has_conversations = input_column in table.nested or (
        study.framings != ["raw"] and texts.str.contains(CONVERSATION_PATTERN).any()
    )
    if has_conversations:
        texts = read_conversations(texts, column == "prompt", locations, progress)
    strips_period = study.strip_period and column == "text" and not has_conversations
    frame = (texts.str.replace(r"\.\s*$", "") if strips_period else texts).to_frame(column)
    if column == "prompt":
        answer_type = config.answer_type or study.answer_type
        gold = read_gold_columns(table, config.gold, source.file, answer_type, bool(study.labeler), progress)
        frame = frame.hstack(gold)
    stored_names = _assign_stored_names(table.frame.columns, column, input_column)
    frame = frame.hstack(table.frame.select(list(stored_names)).rename(stored_names))
    group = config.group or ("country_pair" if config.builtin and "country_pair" in stored_names else None)
    group = group and stored_names.get(match_column(group, table.frame.columns, source.file), column)
    rows = InputRows(config.dataset_name, source, frame, locations, column, group, has_conversations)
    if config.completions:
        completions, names = read_completions(table, config.completions, progress)
        indices = completions.drop_in_place("row")
        frame = frame.drop(stored_names[name] for name in set(names.values()))[indices].hstack(completions)
        rows = replace(rows, frame=frame, locations=locations.select(indices), completion_columns=names)
        table, texts = replace(table, raw_frame=table.raw_frame[indices]), frame["text"]
        validate_completions(frame, rows.locations, "truncated" in names, progress)
    elif column == "text" and "label" in frame:
        _report_labels(frame, locations, source.file, progress)
    if (last_text := frame[column][-1]).strip().casefold().rstrip(":") in _TOTAL_ROW_TEXTS:
        progress.warn(f"{locations.format(-1)}: {last_text!r} is read as data; delete the row if it is a total")
    if "chat" in study.framings or ("auto" in study.framings and (has_conversations or column == "prompt")):
        rows = replace(rows, template_kwargs=read_template_kwargs(frame, rows.locations))
    return _add_spans(rows, table, study.span_column, texts)


def _add_spans(rows: InputRows, table: Table, span_column: str | None, texts: pl.Series) -> InputRows:
    if span_column is None:
        return rows
    name = match_column(span_column, table.frame.columns, rows.source.file)
    cells = read_span_cells(table.raw_frame[name], texts, rows.locations)
    if rows.completion_columns:
        return replace(rows, spans=SpanColumn(cells, None, name in table.nested, in_conversations=False))
    return replace(rows, spans=SpanColumn(cells, texts, name in table.nested, rows.has_conversations))


def _build_problem_table(config: DatasetConfig) -> tuple[Table, Source]:
    problem = load_problem(file := str(config.problem))
    frame = problem.build_grid(config.domains, config.values)
    if config.group:
        match_column(config.group, frame.columns, file)
    table, source = _build_table_and_source(frame, file, config.dataset_name, "prompt")
    return table, replace(source, problem=problem.model_dump(mode="json"))


def _build_table_and_source(frame: pl.DataFrame, file: str, name: str, column: str) -> tuple[Table, Source]:
    source = Source(file, compute_digest(name), column, hashlib.sha256(frame.write_csv().encode()).hexdigest())
    return Table(frame, RowLocations.create(file, range(1, len(frame) + 1), "row"), frame), source


def _read_source(
    config: DatasetConfig, column: str, span_column: str | None, progress: Progress
) -> tuple[Table, Source]:
    if config.file is None:
        name = config.dataset_name
        return _build_table_and_source(build_statements(str(config.builtin)), name, name, column)
    path = config.file.expanduser()
    if config.split:
        location = str(path.resolve() if path.is_dir() else path)
        content = load_split(location, config.subset, config.split)
        raw, checksum = read_json_lines(content, path, "row"), hashlib.sha256(content).hexdigest()
        location += repr({"subset": config.subset, "split": config.split})
    else:
        (raw, checksum), location = read_input(path, column, progress), str(path.resolve())
    required, optional = ([name] if name else [] for name in (config.gold, config.completions))
    fields = [name for name in (config.group, span_column) if name]
    table = build_table(raw, str(path), column, required, optional, fields)
    if table.repeated_row_count:
        progress.note(f"{path}: {table.repeated_row_count:,} rows repeat a sample for another filter and are skipped")
    return table, Source(str(config.file), compute_digest(location), column, checksum, config.subset, config.split)


def _assign_stored_names(names: list[str], column: str, input_column: str) -> dict[str, str]:
    """Map the file's column names to names that are not reserved. In a file of texts, `label` keeps its name."""
    reserved_names = RESERVED - {"label"} if column == "text" else RESERVED
    stored_names = {name: name for name in names if not name == input_column == column}
    for name in stored_names:
        while stored_names[name] in reserved_names or (stored_names[name] != name and stored_names[name] in names):
            stored_names[name] = f"input_{stored_names[name]}"
    return stored_names


def find_possible_duplicates(texts: pl.Series) -> pl.Series:
    """Return the indices of the texts whose hash is not unique. Comparing hashes needs less memory than texts."""
    hashes = texts.hash()
    sorted_hashes = hashes.sort()
    return hashes.is_in(sorted_hashes.filter(sorted_hashes == sorted_hashes.shift()).implode()).arg_true()


def _report_labels(frame: pl.DataFrame, locations: RowLocations, file: str, progress: Progress) -> None:
    """Report missing labels, identical texts with different labels, and probable typos in labels."""
    labels, label = frame["label"].cast(pl.String), pl.col("label")
    if null_count := labels.null_count():
        progress.note(f"{file}: {null_count:,} rows have no label. They are captured, and probes exclude them")
    candidates = find_possible_duplicates(frame["text"])
    has_conflict = frame.select("text", "label")[candidates].select(label.drop_nulls().n_unique().over("text") > 1)
    if len(rows := candidates.filter(has_conflict.to_series())):
        progress.warn(
            f"{locations.format(rows[0], len(rows))}: {frame['text'][rows[0]][:40]!r} appears with different labels. "
            "All these rows are kept, on the same side of every split"
        )
    is_boolean, classes = is_boolean_text(labels), labels.unique(maintain_order=True)
    if 0 < len(rows := (~is_boolean).arg_true()) < min(MIN_GROUPS, is_boolean.sum() / 2):
        progress.warn(
            f"{locations.format(rows[0])}: the label {labels[rows[0]][:40]!r} is neither yes nor no, unlike "
            f"{is_boolean.sum():,} other labels, so it is a separate class; correct it if it is a typo or a total"
        )
    elif len(variants := classes.filter(~classes.str.to_lowercase().is_first_distinct())):
        progress.warn(
            f"{locations.format((labels == variants[0]).arg_true()[0])}: the label {variants[0][:40]!r} differs from "
            "an earlier one in letter case only, and is a separate class; use one spelling for one class"
        )
