import hashlib
import re

import polars as pl
import pytest

from layertap.pipelines.datasets.statements import build_statements


def test_half_of_the_arithmetic_statements_are_wrong_by_1_to_20():
    rows = build_statements("arithmetic")
    assert rows["label"].to_list().count(1) == rows["label"].to_list().count(0) == 300
    assert rows["statement"].str.split(" = ").list.first().n_unique() == 600
    for statement, label in rows.select("statement", "label").rows():
        left, sign, right, claimed = re.fullmatch(r"(\d+) ([-+x]) (\d+) = (-?\d+)", statement).groups()
        left, right = int(left), int(right)
        error = abs(int(claimed) - {"+": left + right, "-": left - right, "x": left * right}[sign])
        assert max(left, right) <= 100
        assert error == 0 if label else 1 <= error <= 20


def test_each_country_has_one_true_capital_and_one_false():
    plain, hard = build_statements("capitals"), build_statements("hard_capitals")
    capitals = set(plain.filter(label=1)["city"])
    assert len(capitals) == 150
    assert plain.filter(label=1).equals(hard.filter(label=1))
    assert set(plain.filter(label=0)["city"]) == capitals
    assert not set(hard.filter(label=0)["city"]) & capitals
    for rows in (plain, hard):
        for key in ("country", "city"):  # A split by pair must not separate rows that share either.
            assert rows.group_by(key).agg(pl.col("country_pair").n_unique())["country_pair"].max() == 1
        counts = rows.group_by("country").agg(pl.len(), pl.col("label").sum(), pl.col("city").n_unique())
        assert counts.drop("country").rows() == [(2, 1, 2)] * 150
        assert not rows["statement"].str.ends_with(".").any()


@pytest.mark.parametrize(
    ("name", "checksum"),
    [("arithmetic", "5ab2a42b3df9"), ("capitals", "7fa6b325687f"), ("hard_capitals", "e2886bdd754d")],
)
def test_statements_match_those_of_the_published_results(name, checksum):
    assert hashlib.sha256("\n".join(build_statements(name)["statement"]).encode()).hexdigest()[:12] == checksum
