import csv
import io

import polars as pl

from layertap.pipelines.table_files import encode_csv, write_table

FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "  =1", "\n=1", "\tx", "\rx", "＝1"]


def parse_csv(content):
    return list(csv.reader(io.StringIO(content.decode(), newline="")))


def test_no_cell_or_header_is_a_formula_whatever_its_type(tmp_path):
    table = pl.DataFrame(
        {
            "=name": FORMULAS,
            "enum": pl.Series(FORMULAS, dtype=pl.Enum(FORMULAS)),
            "categorical": pl.Series(FORMULAS, dtype=pl.Categorical),
            "list": [[text] for text in FORMULAS],
        }
    )
    write_table(table, tmp_path / "t.csv")
    header, *rows = parse_csv((tmp_path / "t.csv").read_bytes())
    assert header == ["'=name", "enum", "categorical", "list"]
    assert rows == [[f"'{text}"] * 4 for text in FORMULAS]


def test_numbers_and_plain_text_are_unchanged():
    table = pl.DataFrame({"text": ["-3.5", "a = b", None], "number": [-1.5, 2.0, None], "layers": [[0, 1], [2], None]})
    assert parse_csv(encode_csv(table))[1:] == [["-3.5", "-1.5", "0, 1"], ["a = b", "2.0", "2"], ["", "", ""]]
