"""The schema of a problem file (see docs/problems.md). A role is a variable's meaning, independent of its name."""

from collections.abc import Collection, Sequence
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from .base import BaseConfig, Names, ScalarAsList

Operation = Literal["sum", "product", "quotient", "power", "root", "function", "derivative"]


class RelationConfig(BaseConfig):
    """The conditions under which a formula states a relation."""

    sign: Literal["equation", "inequality"] = "equation"
    """The kind of comparison between the formula's sides."""
    roles: Names = Field(min_length=1)
    """The roles that the relation involves."""
    symbols: Names = []
    """Letters and words that a model may introduce for these roles, or for quantities without a role."""
    at_least: int = Field(default=1, ge=1)
    """How many distinct entries of `roles` and `symbols` the formula must contain."""
    uses: Annotated[list[Operation], ScalarAsList] = []
    """Operations of which the formula must contain at least one. If empty, `x = 15` matches too."""
    linear: bool = False
    """Whether the formula must have no power, root or product of variables."""
    nonzero: bool = False
    """Whether to exclude an expression that is only set to 0, such as a derivative."""
    unless: Names = []
    """Relations that take precedence if they match too."""

    def validate_references(self, name: str, roles: Sequence[str], relation_names: Collection[str]) -> None:
        """Raise ValueError if the relation `name` refers to an undefined role or relation, or can never match."""
        if undefined := set(self.roles) - set(roles):
            raise ValueError(f"the relation {name} has {min(undefined)}, which is not a role ({', '.join(roles)})")
        if undefined := set(self.unless) - (set(relation_names) - {name}):
            raise ValueError(f"the relation {name} has {min(undefined)} in `unless`, which is not another relation")
        if invalid := [symbol for symbol in self.symbols if not symbol.isalpha() or len(symbol) in (2, 3)]:
            raise ValueError(
                f"the relation {name} has the symbol {invalid[0]!r}; write a single letter, which also matches it "
                "with a subscript, or a word of four letters or more"
            )
        if self.at_least > len(self.roles) + len(self.symbols):
            raise ValueError(f"the relation {name} lists fewer roles and symbols than at_least={self.at_least}")


class ProblemConfig(BaseConfig):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    domains: dict[str, str] = Field(min_length=1)
    """A template for each scenario. {role} is replaced by a variable's name, and {key} by one of `values`."""
    ending: str = ""
    """Appended to each template."""
    names: list[dict[str, str]] = Field(min_length=1)
    """The naming variants, each with a name for every role."""
    swap: tuple[str, str] | None = None
    """Two roles that also appear with their names exchanged."""
    values: list[dict[str, int | float]] = Field(min_length=1)
    """The sets of numbers to substitute."""
    gold: str
    """The correct answer, as a polars SQL expression in the keys of `values`."""
    tolerance: float = Field(ge=0, lt=1)
    """The largest relative error of a correct answer."""
    relations: dict[str, RelationConfig] = {}
    """The relations with which operators are annotated."""

    @property
    def roles(self) -> list[str]:
        return list(self.names[0])

    @model_validator(mode="after")
    def _validate_roles(self) -> Self:
        roles, keys = set(self.roles), set(self.values[0])
        if any(
            set(names) != roles or len({*map(str.strip, names.values())} - {""}) < len(roles) for names in self.names
        ):
            raise ValueError(f"each entry of `names` must map every role ({', '.join(self.roles)}) to a distinct name")
        if any(set(values) != keys for values in self.values) or not keys or keys & roles:
            raise ValueError("all entries of `values` must have the same keys, and none that is a role")
        if self.swap and len(set(self.swap) & roles) < 2:
            raise ValueError(f"`swap` must name two of the roles ({', '.join(self.roles)})")
        for name, relation in self.relations.items():
            relation.validate_references(name, self.roles, self.relations)
        return self
