"""Load a problem, and build its grid of prompts: every combination of a domain, variable names and numeric values."""

import itertools
import re
from functools import cached_property
from pathlib import Path
from typing import Self

import polars as pl
from pydantic import model_validator

from ..config.base import validate_config
from ..config.problem import ProblemConfig
from ..config.yaml_loader import read_yaml
from ..errors import InputError

AXES = ("names", "order", "domain", "values")
"""The columns that index the grid. The invariance analysis compares prompts that differ in exactly one of them."""
MAX_PROMPTS = 100_000
_SLOT = re.compile(r"(?<![^\W\d]|[}^])\{(\w+)\}")  # A placeholder such as {side}, but not LaTeX's \text{m} or x^{2}.
_FORMULA_TOKEN = re.compile(r"(?P<function>\w*)\s*\(|\)|(?<![\w.])(?<!\d[eE][-+])\d+(?![\w.])")
_ROUNDING_FUNCTIONS = ("ROUND", "TRUNC", "TRUNCATE")


class Problem(ProblemConfig):
    @model_validator(mode="after")
    def _validate_grid(self) -> Self:
        for domain, template in self.domains.items():
            _validate_placeholders(domain, f"{template} {self.ending}", {*self.roles, *self.values[0]})
        if len(self.get_variants()) < len(self.names) * (2 if self.swap else 1):
            raise ValueError("`names` has the same entry twice")
        if (size := len(self.domains) * len(self.get_variants()) * len(self.values)) > MAX_PROMPTS:
            raise ValueError(f"the grid has {size:,} prompts, and the limit is {MAX_PROMPTS:,}; list fewer values")
        if len(duplicates := self.build_grid().filter(pl.col("prompt").is_duplicated())):
            raise ValueError(f"two cells of the grid have the same prompt: {duplicates['prompt'][0][:60]!r}")
        return self

    def get_variants(self) -> dict[tuple[str, str], dict[str, str]]:
        """Return `{(names, order): {role: variable name}}`, where `names` and `order` are columns of the grid."""
        variants = {}
        for names in self.names:
            label = ", ".join(names[role] for role in self.roles)
            variants[label, "usual"] = names
            if self.swap:
                first, second = self.swap
                variants[label, "swapped"] = names | {first: names[second], second: names[first]}
        return variants

    @cached_property
    def placeholder_contexts(self) -> set[tuple[str, str]]:
        """The pairs (two preceding words in lowercase, key) of the `{key}` placeholders in the templates."""
        matches = re.findall(r"\b([^\W\d]+ [^\W\d]+) \{(\w+)\}", "\n".join([*self.domains.values(), self.ending]))
        return {(words.lower(), key) for words, key in matches}

    def build_grid(self, domains: int | None = None, values: int | None = None) -> pl.DataFrame:
        """Return `prompt`, `gold_text`, `gold` and `AXES`, for the first `domains` domains and `values` value sets."""
        for axis, count, entries in (("domains", domains, self.domains), ("values", values, self.values)):
            if (count or 0) > len(entries):
                raise InputError(f"{axis}={count}, but the problem has only {len(entries)}")
        rows = []
        for (numbers, gold), (domain, template), (variant, names) in itertools.product(
            list(zip(self.values, self._compute_gold_answers(), strict=True))[:values],
            list(self.domains.items())[:domains],
            self.get_variants().items(),
        ):
            prompt = _fill_placeholders(f"{template.strip()} {self.ending}".strip(), names | numbers)
            label = ", ".join(f"{key}={number}" for key, number in numbers.items())
            rows.append((prompt, repr(gold), gold, *variant, domain, label))
        return pl.DataFrame(rows, ["prompt", "gold_text", "gold", *AXES], orient="row")

    def _compute_gold_answers(self) -> pl.Series:
        numbers = pl.DataFrame(self.values, dict.fromkeys(self.values[0], pl.Float64))
        formula = _convert_integers_to_floats(self.gold)
        try:
            # Without the parentheses, SQL parses "2 side" as 2 with an alias. `over` limits MAX(side) to one row.
            gold = pl.sql_expr(f"({formula})").cast(pl.Float64).over(pl.int_range(pl.len()))
            answers = numbers.with_columns(gold.alias(" "))[" "]
        except pl.exceptions.PolarsError as error:
            cause = str(error).partition("\n")[0].replace(f"({formula})", self.gold)
            raise ValueError(f"`gold` cannot be computed ({cause}); write it like SQRT(POWER(side, 2) / 2)") from None
        if len(non_finite_rows := (~answers.is_finite().fill_null(False)).arg_true()):
            raise ValueError(f"`gold` is not a finite number for {self.values[non_finite_rows[0]]}")
        return answers


def _convert_integers_to_floats(formula: str) -> str:
    """Append `.0` to integer literals, since SQL evaluates 1/2 as 0. The decimal count of ROUND stays an integer."""
    open_functions = []

    def convert_token(token: re.Match[str]) -> str:
        if token["function"] is not None:
            open_functions.append(token["function"].upper())
        elif token[0] == ")":
            del open_functions[-1:]
        else:
            is_rounding = open_functions and open_functions[-1] in _ROUNDING_FUNCTIONS
            if not (is_rounding and formula[: token.start()].rstrip().endswith(",")):
                return f"{token[0]}.0"
        return token[0]

    return _FORMULA_TOKEN.sub(convert_token, formula)


def _validate_placeholders(domain: str, template: str, keys: set[str]) -> None:
    if unknown := set(_SLOT.findall(template)) - keys:
        raise ValueError(f"the domain {domain} has {{{min(unknown)}}}, which is neither a role nor a key of `values`")
    for match in re.finditer(r"\{(\w+)\}", template):
        if match[1] in keys and not _SLOT.match(template, match.start()):
            raise ValueError(
                f"the domain {domain} has {match[0]} where LaTeX would have an argument; "
                "put a space before the braces to substitute the value, or inside them to keep them as LaTeX"
            )


def _fill_placeholders(template: str, values: dict[str, str | int | float]) -> str:
    return _SLOT.sub(lambda slot: str(values[slot[1]]), template)


def list_builtin_problems() -> dict[str, Path]:
    return {file.stem: file for file in sorted(Path(__file__).with_name("builtin_problems").glob("*.yaml"))}


def load_problem(problem: str | Path) -> Problem:
    """Load a built-in problem by name, or a YAML file. Raises InputError if it is missing or invalid."""
    builtin_files = list_builtin_problems()
    file = builtin_files.get(str(problem)) or Path(problem).expanduser()
    if not file.is_file():
        raise InputError(f"{problem} is neither a file nor a built-in problem ({', '.join(builtin_files)})")
    if not isinstance(values := read_yaml(file, problem), dict):
        raise InputError(f"{problem} must be a mapping with `domains`, `names`, `values`, `gold` and `tolerance`")
    return validate_config(Problem, values, str(problem))
