import json
from decimal import Decimal

import polars as pl
import pytest

from layertap.pipelines.datasets import columns, files, raw_table, table
from layertap.pipelines.datasets.columns import match_column
from layertap.pipelines.datasets.table import read_table
from layertap.pipelines.errors import InputError

FORMATS = ["csv", "tsv", "jsonl", "parquet"]
CLEAN = "text,label,city\nŁódź is in Poland.,1,Łódź\n東京 is in Peru.,0,東京\n"


@pytest.fixture
def write_and_read(tmp_path):
    def write_and_read(content, name="f.csv", text="text", required=()):
        path = tmp_path / name
        if isinstance(content, pl.DataFrame):
            content.write_parquet(path)
        else:
            path.write_bytes(content.encode())
        return read_table(path, text, required)

    return write_and_read


@pytest.fixture
def round_trip(tmp_path):
    def round_trip(extension, data, required=()):
        path, frame = tmp_path / f"f.{extension}", pl.DataFrame(data)
        if extension == "parquet":
            frame.write_parquet(path)
        elif extension == "jsonl":
            frame.write_ndjson(path)
        else:
            frame.write_csv(path, separator="," if extension == "csv" else "\t")
        return read_table(path, "text", required)

    return round_trip


def get_error_message(call, *args, **kwargs):
    with pytest.raises(InputError) as raised:
        call(*args, **kwargs)
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize("extension", FORMATS)
@pytest.mark.parametrize("texts", [["007", "1.10"], ["NA", "null", "1/2", "  lead ", 'a "b"\tc\nd', "#x"]])
def test_required_columns_are_read_verbatim(round_trip, extension, texts):
    frame = round_trip(extension, {"Text": texts, "Gold Answer": texts}, ["gold_answer"]).frame
    assert frame.to_dict(as_series=False) == {"text": texts, "gold_answer": texts}


@pytest.mark.parametrize(
    ("extension", "location"), [("csv", "line 3"), ("tsv", "line 3"), ("jsonl", "line 2"), ("parquet", "row 2")]
)
def test_an_empty_required_cell_names_its_row(round_trip, extension, location):
    assert f"{location}: 'text' is empty" in get_error_message(
        round_trip, extension, {"text": ["x", None], "n": [1, 2]}
    )
    data = {"text": ["x", "y"], "gold": ["1", ""]}
    assert f"{location}: 'gold' is empty" in get_error_message(round_trip, extension, data, ["gold"])


@pytest.mark.parametrize("extension", FORMATS)
def test_empty_rows_are_skipped(round_trip, extension):
    result = round_trip(extension, {"text": ["x", None, "y"], "n": [1, None, 2]})
    assert result.frame.rows() == [("x", 1), ("y", 2)]
    assert result.locations.numbers[1] - result.locations.numbers[0] == 2


@pytest.mark.parametrize("extension", FORMATS)
@pytest.mark.parametrize("labels", [[1, 0], [1.0, 0.0], [True, False], ["TRUE", "False"], [" Yes", "nO "], ["1", "no"]])
def test_binary_labels_are_one_and_zero(round_trip, extension, labels):
    label = round_trip(extension, {"text": ["x", "y", "z"], "LABEL": [*labels, None]}).frame["label"]
    assert (label.dtype, label.to_list()) == (pl.Int64, [1, 0, None])


@pytest.mark.parametrize("extension", FORMATS)
@pytest.mark.parametrize("labels", [[" cat", "dog ", "NA"], ["yes", "no", "maybe"], [0, 1, 2]])
def test_other_labels_are_stripped_text_or_numbers(round_trip, extension, labels):
    label = round_trip(extension, {"text": ["x", "y", "z"], "label": labels}).frame["label"]
    assert label.to_list() == [name.strip() if isinstance(name, str) else name for name in labels]


@pytest.mark.parametrize(
    ("cells", "dtype", "values"),
    [
        (["1", " -2", ""], pl.Int64, [1, -2, None]),
        (["9007199254740993", "1"], pl.Int64, [9007199254740993, 1]),
        (["1.5", "2", "1e-3"], pl.Float64, [1.5, 2.0, 0.001]),
        (["TRUE", "false", " "], pl.Boolean, [True, False, None]),
        *(
            (cells, pl.String, cells)
            for cells in (
                ["007", "8"],
                ["1.10", "1.1"],
                ["1", "NA"],
                ["1.5", "NaN"],
                ["12345678901234567890123", "1"],
                ["9007199254740993", "0.5"],
                ["1e999", "1"],
                ["0", "-0"],
                ["+49", "50"],
                ["yes", "no"],
                [" the", "the"],
            )
        ),
    ],
)
def test_types_are_inferred_only_without_loss(write_and_read, cells, dtype, values):
    column = write_and_read("text,x\n" + "".join(f"t,{cell}\n" for cell in cells)).frame["x"]
    assert (column.dtype, column.to_list()) == (dtype, values)


def test_local_number_formats_are_not_guessed(write_and_read):
    frame = write_and_read("text;a;b;c;label\nx;3.000;1,5;1.25;1,0\ny;20;2;3.5;0,0\n").frame
    assert frame.rows() == [("x", "3.000", "1,5", 1.25, 1), ("y", "20", "2", 3.5, 0)]


def test_one_column_cannot_have_two_names(write_and_read):
    assert "match the same column" in get_error_message(write_and_read, CLEAN, required=["Text"])


def test_json_numbers_become_exact_decimal_text(write_and_read):
    golds = ["18", "1.10", "1e-7", "12345678901234567890123", '"1,200"']
    content = "".join(f'{{"text": "x", "gold": {gold}}}\n' for gold in golds)
    gold = write_and_read(content, "f.jsonl", required=["gold"]).frame["gold"]
    assert gold.to_list() == ["18", "1.10", "0.0000001", "12345678901234567890123", "1,200"]


def test_parquet_numbers_become_exact_decimal_text(write_and_read):
    data = {
        "text": pl.Series(["x", "y"], dtype=pl.Categorical),
        "a": pl.Series([0.1, 1e-7], dtype=pl.Float32),
        "b": [2**62 + 1, -3],
        "c": [Decimal("1.10"), Decimal("2.25")],
    }
    frame = write_and_read(pl.DataFrame(data), "f[1].parquet", required=["a", "b", "c"]).frame
    assert frame.rows() == [("x", "0.1", str(2**62 + 1), "1.10"), ("y", "0.0000001", "-3", "2.25")]


@pytest.mark.parametrize("name", ["*", "^t.*$"])
def test_names_that_would_select_other_columns_are_rejected(write_and_read, name):
    assert "as a pattern; rename it" in get_error_message(write_and_read, f"text,{name}\nx,1\n")


def test_json_keys_and_types_may_vary_between_lines(write_and_read):
    first = [{"text": "a\u2028b", "mixed": 1, "number": 1, "code": "12"}] * 2000
    last = {"text": "z", "mixed": "n/a", "number": 2.5, "late": True, "meta": {"é": [1, 0.5]}}
    lines = [json.dumps(record, ensure_ascii=False) for record in [*first, last]]
    result = write_and_read("\ufeff\r\n" + "\r\n".join(lines), "f.NDJSON")
    assert result.frame.row(0) == ("a\u2028b", "1", 1.0, "12", None, None)
    assert result.frame.row(-1) == ("z", "n/a", 2.5, None, True, '{"é": [1, 0.5]}')
    assert result.locations.numbers.to_list() == list(range(2, 2003))


def test_nan_is_a_missing_label(write_and_read):
    from_json = write_and_read('{"text": "x", "label": 1.0}\n{"text": "y", "label": NaN}', "f.jsonl")
    from_parquet = write_and_read(pl.DataFrame({"text": ["x", "y"], "label": [1.0, float("nan")]}), "f.parquet")
    assert from_json.frame["label"].to_list() == from_parquet.frame["label"].to_list() == [1, None]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "y",}', "not valid JSON"),
        ('["y"]', "not a JSON object"),
        ('{"other": "y"}', "'text' is empty"),
        ('{"text": "y", "label": [1]}', "such as a list"),
        ('{"text": "y", "text": "z"}', "appears twice"),
        ('{"text": "\\ud83d"}', "unpaired surrogate"),
        ('{"text": "y", "n": ' + "9" * 5000 + "}", "too large"),
        ('{"text": "y", "n": ' + "[" * 100 + "]" * 100 + "}", "more than 100 levels deep"),
        ('{"text": "y", "n": ' + "[" * 100_000 + "]" * 100_000 + "}", "more than 100 levels deep"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_json_lines_are_rejected(write_and_read, line, message):
    error_message = get_error_message(write_and_read, '{"text": "x"}\n' + line, "f.jsonl")
    assert "f.jsonl, line 2: " in error_message
    assert message in error_message


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("f.xlsx", "CSV UTF-8"),
        ("f.json", "one JSON object per line"),
        ("f.txt", "name the file .tsv"),
        ("f", "one of these formats"),
        ("f.parquet", "cannot read it as Parquet"),
    ],
)
def test_other_files_are_rejected(write_and_read, name, message):
    assert message in get_error_message(write_and_read, CLEAN, name)


def test_a_directory_and_a_missing_file_are_rejected(tmp_path):
    assert "is a directory" in get_error_message(read_table, tmp_path, "text")
    assert "No such file" in get_error_message(read_table, tmp_path / "missing.csv", "text")


def test_size_limits_are_enforced(write_and_read, tmp_path):
    longest = "x" * table.MAX_CELL_CHARACTERS
    assert write_and_read(f"text\n{longest}\n").frame["text"].to_list() == [longest]
    assert "line 2: 'text' has over 10,000,000 characters" in get_error_message(write_and_read, f"text\n{longest}x\n")
    assert "over 20,000 columns" in get_error_message(write_and_read, "text" + ",c" * raw_table.MAX_COLUMNS)
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(files.MAX_FILE_BYTES + 1)
    assert "split it" in get_error_message(read_table, tmp_path / "big.csv", "text")


def test_a_small_file_that_expands_to_a_huge_table_is_rejected(write_and_read, tmp_path):
    sparse = "".join(f'{{"text": "x", "key{i}": 1}}\n' for i in range(15_000))
    assert "over 100,000,000 cells" in get_error_message(write_and_read, sparse, "f.jsonl")
    empty = {f"c{i}": pl.lit(None, pl.Boolean) for i in range(100)}
    pl.select(text=pl.repeat("x", 1_000_000), **empty).write_parquet(tmp_path / "f.parquet")
    assert "over 100,000,000 cells" in get_error_message(read_table, tmp_path / "f.parquet", "text")


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (["Yes", "yes ", "NO", "1"], ["1", "1", "0", "1"]),
        (["yes", "no"], ["yes", "no"]),
        (["2.0", "2", "3"], ["2", "2", "3"]),
        (["Yes", "yes", "maybe"], ["Yes", "yes", "maybe"]),
    ],
)
def test_equivalent_class_names_are_merged(cells, classes):
    assert columns.normalize_classes(pl.Series(cells)).to_list() == classes


def test_match_column():
    assert match_column("größe", ["Gro\u0308ße"], "store") == "Gro\u0308ße"
    names = ["city", "City", "Correct  Country"]
    assert match_column("City", names, "store") == "City"
    assert match_column(" correct_country", names, "store") == "Correct  Country"
    assert "matches the columns 'city', 'City'" in get_error_message(match_column, "CITY", names, "store")
    assert get_error_message(match_column, "contry", ["text", "country"], "store") == (
        "store: no column 'contry' (did you mean 'country'?); use one of 'text', 'country'."
    )
