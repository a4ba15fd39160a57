import csv

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from layertap.pipelines.datasets.table import read_table
from layertap.pipelines.errors import InputError

CLEAN = "text,label,city\nŁódź is in Poland.,1,Łódź\n東京 is in Peru.,0,東京\n"
EXPECTED = pl.DataFrame({"text": ["Łódź is in Poland.", "東京 is in Peru."], "label": [1, 0], "city": ["Łódź", "東京"]})


@pytest.fixture
def write_and_read(tmp_path):
    def write_and_read(content, name="f.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(tmp_path / name, "text")

    return write_and_read


VARIANTS = {
    "clean": (CLEAN, (2, 3)),
    "byte-order mark": ("\ufeff" + CLEAN, (2, 3)),
    "crlf": (CLEAN.replace("\n", "\r\n"), (2, 3)),
    "cr": (CLEAN.replace("\n", "\r"), (2, 3)),
    "no last line break": (CLEAN.rstrip(), (2, 3)),
    "semicolons": (CLEAN.replace(",", ";"), (2, 3)),
    "tabs": (CLEAN.replace(",", "\t"), (2, 3)),
    "spaces after commas": (CLEAN.replace(",", ", "), (2, 3)),
    "sep line": ("sep=;\n" + CLEAN.replace(",", ";"), (3, 4)),
    "title": ("My cities\n" + CLEAN, (3, 4)),
    "padded title": ("My cities,,\n,,\n" + CLEAN, (4, 5)),
    "title like the column": ("Text\n" + CLEAN, (3, 4)),
    "wide title above an empty line": ("Cities, towns, villages\n\n" + CLEAN, (4, 5)),
    "empty rows": (CLEAN.replace("\n", "\n\n , ,\n"), (4, 7)),
    "empty trailing columns": (CLEAN.replace("\n", ",,\n"), (2, 3)),
    "padded header only": (CLEAN.replace("\n", ",,\n", 1), (2, 3)),
    "padded rows only": (CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1), (2, 3)),
    "header case and spaces": (CLEAN.replace("text,label,city", " TEXT ,Label , city"), (2, 3)),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_format_variants_give_the_clean_result(write_and_read, variant):
    content, lines = VARIANTS[variant]
    result = write_and_read(content)
    assert_frame_equal(result.frame, EXPECTED)
    assert tuple(result.locations.numbers) == lines


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,a,a\nx,1,2\n", "2 columns are named 'a'"),
        ("text,label,Label\nx,1,0\n", "2 columns are named 'label'"),
        ("Text,TEXT\nx,y\n", "matches the columns 'Text', 'TEXT'"),
        ("Title\ntexts;label\nx, y;1\nz;0\n", "(did you mean 'texts'?); use one of 'texts', 'label'"),
        ("sentence\nx\ny, z\n", "use one of 'sentence'"),
        ("body,kind\nx,code\ny,text\nz,code\n", "line 1: this may be the header"),
        (",body,kind\n0,y,text\n1,z,code\n", "line 1: this may be the header"),
        ("text,label\nx,1\ntext,label\ny,0\n", "line 3: the header appears again"),
        ("text,label\nx,1\ny, z,0\n", "line 3: the header has 2 cells but this row has 3"),
        ("text,label\nx,1\ny\nz,0\n", "line 3: the header has 2 cells but this row has 1"),
        ("text,label,note\nx,1,\ny, z,0,\n", "line 3: the header has 3 cells but this row has 4"),
        ('text,label\nx,1\n"y,0\nz,1\n', "line 3: a cell opens with a quote"),
        ('text,label\n"x,1\ny,0\n"z, too",1\n', "line 2: a cell opens with a quote"),
        ('text,label\n"Hi" she said,1\n', "line 2: a cell opens with a quote"),
        ('text,label\n"x,1\n5 inches is 5",0\nz,1\n', "lines 2 to 3: quotes join"),
        ('kind,text\na,w\nb,x\na,"y\nb,z"\n', "lines 4 to 5: quotes join"),
        ('text\tnote\n"x\ta\ny"\tb\n', "lines 2 to 3: quotes join"),
        ('text\tlabel\nx\t0\n"Hello"\t1\n', "line 3: it is ambiguous whether the quotes"),
        ('text\tlabel\n"a ""b"""\t0\n"open\t1\n', "line 2: it is ambiguous whether the quotes"),
        ("text,label\nx,1\n,0\n  ,1\n", "line 3 (and 1 more): 'text' is empty"),
        ("text,label\nx,1\ny,0\nz,NA\n", "line 4: the label is neither yes nor no"),
        ("text,label\n", "no rows"),
        ("", "no header"),
        ("text\nx\ncafé\n".encode("cp1252"), "line 3: this is not UTF-8"),
        (CLEAN.encode("utf-16"), "save the file as UTF-8"),
    ],
)
def test_ambiguous_or_malformed_files_are_rejected(write_and_read, content, message):
    with pytest.raises(InputError) as raised:
        write_and_read(content)
    [error_message] = str(raised.value).splitlines()
    assert "f.csv" in error_message
    assert message in error_message


def test_a_pandas_index_gets_a_name(write_and_read):
    assert write_and_read(",text\n0,x\n1,y\n").frame.to_dict(as_series=False) == {
        "column_1": [0, 1],
        "text": ["x", "y"],
    }


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_quoted_line_breaks_stay_in_the_cell_and_count_as_lines(write_and_read, newline):
    result = write_and_read('text,label\n"Well, one\ntwo",1\nthree,0\n'.replace("\n", newline))
    assert result.frame["text"].to_list() == ["Well, one\ntwo", "three"]
    assert result.locations.numbers.to_list() == [2, 4]


@pytest.mark.parametrize("space", ["", " "])
def test_spaces_after_commas_are_detected_with_quoted_cells(write_and_read, space):
    frame = write_and_read(f'id, text, note\n1, Paris,{space}"a, b"\n2,{space}" c,\nd", e\n').frame
    assert frame.rows() == [(1, "Paris", "a, b"), (2, " c,\nd", "e")]


def test_leading_spaces_stay_unless_the_header_has_them_too(write_and_read):
    assert write_and_read('"id","text"\n1, the\n2, a\n').frame["text"].to_list() == [" the", " a"]


def test_unpaired_quotes_in_tsv_are_text(write_and_read):
    texts = ['"Open', 'a 5" nail', '"Hi," she said', '"Whole"', 'closed"']
    content = "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts)
    assert write_and_read(content, "f.tsv").frame["text"].to_list() == texts


@pytest.mark.parametrize("content", ['text\tn\n"a, b"\t1\n', '"text"\t"n"\n"a, b"\t1,5\n'], ids=["Excel", "all quoted"])
def test_quoted_tsv_is_unquoted(write_and_read, content):
    assert write_and_read(content, "f.tsv").frame["text"].to_list() == ["a, b"]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    texts=st.lists(st.text('aé ,;\t"\n\u2028', min_size=1).filter(str.strip), min_size=1, max_size=5),
    separator=st.sampled_from(",;\t"),
)
def test_csv_writer_output_round_trips(tmp_path_factory, texts, separator):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        rows = [(i, text, "end") for i, text in enumerate(texts)]
        csv.writer(file, delimiter=separator).writerows([("id", "text", "note"), *rows])
    assert read_table(path, "text").frame.rows() == rows


@pytest.mark.parametrize("separator", ",;|")
def test_a_row_of_a_single_column_tsv_is_not_the_header(write_and_read, separator):
    texts = [f"{separator} ".join(words) for words in (["image", "text", "audio"], "abc")]
    assert write_and_read("\n".join(["text", *texts]), "f.tsv").frame.to_dict(as_series=False) == {"text": texts}


def test_a_tsv_title_may_equal_the_text_column(write_and_read):
    assert_frame_equal(write_and_read("Text\n" + CLEAN.replace(",", "\t"), "f.tsv").frame, EXPECTED)
