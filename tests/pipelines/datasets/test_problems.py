import hashlib
import math
import re

import polars as pl
import pytest
import yaml

from layertap.pipelines import InputError
from layertap.pipelines.datasets.problems import AXES, load_problem

TRIANGLE = {
    "domains": {"sail": "A sail has base {base} = {b} m and height {height} = {h} m. What is its area {area}?"},
    "names": [{"base": "b", "height": "h", "area": "A"}, {"base": "p", "height": "q", "area": "S"}],
    "values": [{"b": 3, "h": 5}, {"b": 2.5, "h": 8}],
    "gold": "1/2 * b * h",
    "tolerance": 0.01,
    "relations": {"area-eq": {"roles": "area", "uses": "product"}},
}


@pytest.fixture
def load_triangle(tmp_path):
    def load(**changes):
        (file := tmp_path / "triangle.yaml").write_text(yaml.safe_dump(TRIANGLE | changes, sort_keys=False))
        return load_problem(file)

    return load


def compute_largest_area(perimeter):
    return max(side * (perimeter / 2 - side) for side in (step / 8 for step in range(4 * perimeter)))


def compute_impact_speed(height):
    return 9.8 * math.sqrt(height / 4.9)


@pytest.mark.parametrize(
    ("name", "sizes", "compute_answer", "tolerance"),
    [("farmer", [5, 2, 5, 4], compute_largest_area, 0.01), ("ball", [5, 1, 5, 8], compute_impact_speed, 0.02)],
)
def test_a_builtin_problem_has_200_prompts_with_correct_gold_answers(name, sizes, compute_answer, tolerance):
    problem = load_problem(name)
    grid = problem.build_grid()
    assert len(grid) == grid["prompt"].n_unique() == grid.select(AXES).n_unique() == math.prod(sizes) == 200
    assert [grid[axis].n_unique() for axis in AXES] == sizes and problem.tolerance == tolerance
    for row in grid.iter_rows(named=True):
        meters = int(re.search(r"= (\d+) meters", row["prompt"])[1])
        assert row["gold"] == float(row["gold_text"]) == pytest.approx(compute_answer(meters), rel=1e-12)
        assert "{" not in row["prompt"]
        assert set(row["names"].split(", ")) <= set(re.findall(r"\w+", row["prompt"]))


@pytest.mark.parametrize("name", ["farmer", "ball"])
def test_no_number_in_a_prompt_is_a_correct_answer(name):
    problem = load_problem(name)
    for prompt, gold in problem.build_grid().select("prompt", "gold").rows():
        assert all(abs(float(number) / gold - 1) > problem.tolerance for number in re.findall(r"\d+\.?\d*", prompt))


def test_builtin_prompts_match_their_checksum():
    prompts = "\n".join(
        pl.concat([load_problem("farmer").build_grid(4, 2), load_problem("ball").build_grid(4, 4)])["prompt"]
    )
    assert hashlib.sha256(prompts.encode()).hexdigest()[:16] == "109512ce2d95b180"


def test_a_swap_exchanges_two_names_and_nothing_else():
    grid = load_problem("farmer").build_grid().filter(names="L, W, A, P")
    usual, swapped = (grid.filter(order=order)["prompt"] for order in ("usual", "swapped"))
    exchanged = [re.sub(r"\b[LW]\b", lambda name: "WL"[name[0] == "W"], prompt) for prompt in usual]
    assert len(exchanged) == 20 and exchanged == swapped.to_list()


@pytest.mark.parametrize(("name", "domains", "values"), [("farmer", 4, 2), ("ball", 4, 4), ("farmer", 1, 1)])
def test_a_smaller_grid_is_a_complete_subgrid(name, domains, values):
    problem = load_problem(name)
    full = problem.build_grid()
    subgrid = full.filter(
        pl.col(axis).is_in(full[axis].unique(maintain_order=True).to_list()[:count])
        for axis, count in (("domain", domains), ("values", values))
    )
    assert problem.build_grid(domains, values).equals(subgrid) and len(subgrid) == domains * values * len(
        problem.get_variants()
    )


def test_a_grid_cannot_be_larger_than_its_problem():
    with pytest.raises(InputError, match="values=5, but the problem has only 4"):
        load_problem("farmer").build_grid(values=5)


def test_a_problem_file_gives_its_prompts(load_triangle):
    grid = load_triangle(ending="Be brief.").build_grid()
    assert grid["prompt"][3] == "A sail has base p = 2.5 m and height q = 8 m. What is its area S? Be brief."
    assert grid["gold"].to_list() == [7.5, 7.5, 10, 10]


@pytest.mark.parametrize(
    ("gold", "expected"),
    [("7 / 2", [3.5, 3.5]), ("POWER(h, 1/3)", [5 ** (1 / 3), 2]), ("1e-1 * h", [0.5, 0.8]), ("MAX(h)", [5, 8])],
)
def test_gold_uses_float_arithmetic_on_one_value_set(load_triangle, gold, expected):
    assert load_triangle(gold=gold).build_grid()["gold"].to_list()[::2] == pytest.approx(expected)


def test_latex_in_a_template_is_kept(load_triangle):
    template = r"Is $2{area} = \frac{{b}}{2} x^{2}\,\text{m}$, with \text{ h } as {h}?"
    prompt = load_triangle(domains={"a": template}).build_grid()["prompt"][0]
    assert prompt == r"Is $2A = \frac{3}{2} x^{2}\,\text{m}$, with \text{ h } as 5?"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tolerence": 0.1}, "did you mean 'tolerance'"),
        ({"tolerance": "1%"}, "tolerance: .* not '1%'"),
        ({"tolerance": 2}, "tolerance: .* less than 1"),
        ({"names": [{"base": "b", "height": "b", "area": "A"}]}, "a distinct name"),
        ({"names": [TRIANGLE["names"][0], {"base": "p", "area": "S"}]}, r"every role \(base, height, area\)"),
        ({"names": TRIANGLE["names"][:1] * 2}, "same entry twice"),
        ({"values": [{"b": 1, "h": 2}, {"b": 1}]}, "the same keys"),
        ({"values": [{"b": "1,5", "h": 2}]}, "values.0.b.* not '1,5'"),
        ({"values": [{"b": 1, "h": 2}] * 2}, "have the same prompt"),
        ({"swap": ["base", "width"]}, "`swap` must name two of the roles"),
        ({"domains": {"sail": "What is {aera}?"}}, "sail has {aera}, which is neither a role"),
        ({"domains": {"sail": "{b} {h}: {area} = {base}{height}"}}, "sail has {height} where LaTeX"),
        ({"domains": {"sail": "What is {area}?"}}, "have the same prompt"),
        ({"gold": "b * c"}, '`gold` cannot be computed .*"c"'),
        ({"gold": "b^2"}, "`gold` cannot be computed .*POWER"),
        ({"gold": "0.5 * b h"}, "`gold` cannot be computed"),
        ({"gold": "2b"}, "`gold` cannot be computed"),
        ({"gold": "b--h"}, "`gold` cannot be computed"),
        ({"gold": "SQRT(6 - h)"}, "not a finite number for {'b': 2.5, 'h': 8}"),
        ({"relations": {"r": {"roles": "side"}}}, "r has side, which is not a role"),
        ({"relations": {"r": {"roles": "area", "unless": "r"}}}, "not another relation"),
        ({"relations": {"r": {"roles": "area", "uses": "times"}}}, "relations.r.uses.0: .* not 'times'"),
        ({"relations": {"r": {"roles": "area", "symbols": "xy"}}}, "write a single letter"),
        ({"relations": {"r": {"roles": "area", "at_least": 2}}}, "fewer roles and symbols"),
        (
            {"domains": dict.fromkeys(map(str, range(250)), "?"), "values": [{"b": b} for b in range(250)]},
            "125,000 prompts, and the limit is 100,000",
        ),
    ],
)
def test_an_invalid_problem_gets_a_one_line_error_with_the_file_name(load_triangle, changes, message):
    with pytest.raises(InputError, match=f"triangle.yaml: .*{message}") as raised:
        load_triangle(**changes)
    assert "\n" not in str(raised.value)


def test_a_missing_or_empty_file_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"famer is neither a file nor a built-in problem \(ball, farmer\)"):
        load_problem("famer")
    (tmp_path / "empty.yaml").touch()
    with pytest.raises(InputError, match=r"empty\.yaml must be a mapping"):
        load_problem(tmp_path / "empty.yaml")


@pytest.mark.parametrize(
    ("gold", "expected"),
    [("ROUND(h / 3, 2)", [1.67, 2.67]), ("round(POWER(h, 1/2), 1) + 1/2", [2.7, 3.3]), ("TRUNC(2/3, 1)", [0.6, 0.6])],
)
def test_gold_can_round_to_a_decimal_count(load_triangle, gold, expected):
    assert load_triangle(gold=gold).build_grid()["gold"].to_list()[::2] == pytest.approx(expected)
