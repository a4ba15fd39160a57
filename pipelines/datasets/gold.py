"""Read a table's column of gold answers."""

import json

import polars as pl

from ..answers.gold import find_invalid_gold, get_gold_value, infer_answer_type
from ..errors import InputError
from ..progress import Progress
from .table import Table


def read_gold_columns(
    table: Table, column: str | None, file: str, answer_type: str, has_custom_labeler: bool, progress: Progress
) -> pl.DataFrame:
    """Return the verbatim `gold_text`, and `gold`, which is all null unless the answer type is `number`.

    A custom labeler interprets the gold answers itself, so an ambiguous number is then not an error.
    """
    schema, nulls = {"gold_text": pl.String, "gold": pl.Float64}, [None] * len(table.frame)
    if column is None:
        return pl.DataFrame([nulls, nulls], schema, orient="col")
    cells: list[str] = table.frame[column].to_list()
    if column in table.nested:
        cells = [_encode_answers(cell, table.locations.format(row)) for row, cell in enumerate(cells)]
    if not (has_custom_labeler and answer_type == "auto") and (invalid := find_invalid_gold(cells, answer_type)):
        raise InputError(f"{table.locations.format(invalid[0])}: {invalid[1]}")
    if answer_type == "auto":
        answer_type = infer_answer_type(cells)
        progress.note(f"{file}: the gold answers are of type {answer_type}; --answer-type overrides that")
    values = [get_gold_value(cell) for cell in cells] if answer_type == "number" else nulls
    return pl.DataFrame([cells, nulls if None in values else values], schema, orient="col")


def _encode_answers(cell: str, location: str) -> str:
    """Rewrite a JSON list of accepted answers as a list of strings, or as its only item."""
    try:
        items = json.loads(cell, parse_int=str, parse_float=str) if cell.startswith(("[", "{")) else [cell]
    except ValueError:  # A plain answer such as "[0, 1)" among the lists.
        return cell
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise InputError(
            f"{location}: a gold answer must be a text, a number or a list of those, not {cell[:40]!r}; "
            "select a nested field by its dotted name, such as --gold answer.aliases"
        )
    if not (items := [item for item in items if item.strip()]):
        raise InputError(f"{location}: the list of accepted answers is empty; fill it in or delete the row")
    return items[0] if len(items) == 1 else json.dumps(items, ensure_ascii=False)
