"""The built-in true and false statements. They omit the final period, whose probability the study measures."""

import operator
from pathlib import Path

import numpy as np
import polars as pl

_OPERATORS = {"+": operator.add, "-": operator.sub, "x": operator.mul}


def build_statements(name: str) -> pl.DataFrame:
    """Return `statement`, `label` (1 for true) and the columns from which each statement was generated."""
    # NumPy guarantees the same random numbers across versions only for `RandomState`.
    generator = np.random.RandomState(42)
    if name == "arithmetic":
        return _build_arithmetic(generator)
    return _build_capitals(generator, hard=name == "hard_capitals")


def _build_arithmetic(generator: np.random.RandomState) -> pl.DataFrame:
    """Return 200 distinct equations per operator, with operands from 0 to 100. Half are wrong by 1 to 20."""
    rows = []
    for symbol, apply in _OPERATORS.items():
        for index, problem in enumerate(generator.choice(101 * 101, 200, replace=False).tolist()):
            left, right = divmod(problem, 101)
            offset = int(generator.randint(1, 21) * generator.choice([-1, 1])) if index % 2 else 0
            rows.append((f"{left} {symbol} {right} = {apply(left, right) + offset}", int(offset == 0), symbol, offset))
    frame = pl.DataFrame(rows, ["statement", "label", "operator", "offset"], orient="row")
    return frame[generator.permutation(len(frame))]


def _build_capitals(generator: np.random.RandomState, hard: bool) -> pl.DataFrame:
    """Pair each country with its capital, and with another country's capital or, if `hard`, one of its other cities."""
    countries = pl.read_csv(Path(__file__).with_name("countries.csv").read_bytes()).rows()
    # Two countries exchange capitals, and `country_pair` keeps both on one side of a split. Otherwise a city labelled
    # false in the training rows would be labelled true in the test rows, and the AUC of early layers would approach 0.
    first, second = generator.permutation(len(countries)).reshape(2, -1).tolist()
    partner = dict(zip(first + second, second + first, strict=True))
    rows = [
        (f"The capital of {country} is {city}", label, country, city, min(country, countries[partner[index]][0]))
        for index, (country, capital, other_city) in enumerate(countries)
        for label, city in ((1, capital), (0, other_city if hard else countries[partner[index]][1]))
    ]
    return pl.DataFrame(rows, ["statement", "label", "country", "city", "country_pair"], orient="row")
