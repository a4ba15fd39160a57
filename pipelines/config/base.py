"""The base classes of all configs, shared field types, and validation with one-line errors."""

import difflib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from ..errors import InputError


class CliOption:
    """Field metadata that sets the flags and metavar of the field's option. The default flag is `--field-name`."""

    def __init__(self, *flags: str, metavar: str | None = None) -> None:
        self.flags, self.metavar = flags, metavar


def _wrap_in_list(value: Any) -> list[Any]:
    values = value if isinstance(value, list | tuple | range) else [value]
    return [str(item) if isinstance(item, Path) else item for item in values]


def parse_layers(value: Any) -> list[int] | None:
    """Convert 12, [0, 12], "0,12" or "4-8" to sorted layer indices, and "all" to None."""
    if value is None or value == "all":
        return None
    layers: set[int] = set()
    for part in ",".join(map(str, _wrap_in_list(value))).split(","):
        match = re.fullmatch(r"\s*(\d{1,4})(?:\s*-\s*(\d{1,4}))?\s*", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError(f"{part!r} is not a layer index or range; expected a form such as 0,12 or 4-8")
        layers.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(layers)


ScalarAsList = BeforeValidator(_wrap_in_list)
Unique = AfterValidator(lambda values: list(dict.fromkeys(values)))
Names = Annotated[list[str], ScalarAsList, Unique]
Layers = Annotated[list[int] | None, BeforeValidator(parse_layers), CliOption(metavar="LAYERS")]
ActivationSite = Literal["residual", "attention_output", "mlp_output"]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Resamples = Annotated[int, Field(ge=100, description="Number of bootstrap resamples for each interval.")]
OptionalColumn = Annotated[str | None, CliOption(metavar="COLUMN")]
RowFilter = Annotated[str | None, CliOption(metavar="SQL")]


class BaseConfig(BaseModel):
    """An immutable config that rejects unknown settings."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_settings(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                [closest] = difflib.get_close_matches(str(key), cls.model_fields, n=1, cutoff=0)
                raise ValueError(f"there is no setting {key!r}; did you mean {closest!r}?")
        return values


class AnalysisConfig(BaseConfig):
    """The settings of one analysis. Its `model_dump()` is hashed into the key of a result.

    A field that does not affect the result needs `exclude=True`. A field that is added later needs `exclude_if` for
    its default, so that stored results keep their keys.
    """

    kind: str
    """The name of the analysis in study files and stores. A subclass narrows it to a `Literal` with a default."""
    triggers: ClassVar[tuple[str, ...]] = ()
    """Names of study settings. Setting any of them adds this analysis to the study."""

    @classmethod
    def is_triggered_by(cls, study: BaseConfig) -> bool:
        return any(getattr(study, name) for name in cls.triggers)


class CrossValidationConfig(AnalysisConfig):
    folds: int = Field(default=5, ge=3, le=100)
    """Number of cross-validation folds."""
    resamples: Resamples = 2000
    seed: Seed = 42
    """Seed of the splits and the bootstrap."""


def validate_config[C: BaseConfig](
    config_class: type[C], values: Any, source: str = "", context: Mapping[str, Any] | None = None
) -> C:
    """Return `values` as a `config_class`, passing `context` to its validators.

    Raises `InputError` for the first invalid setting. The message starts with `source`, such as a file name.
    """
    try:
        return config_class.model_validate(values, context=context)
    except ValidationError as error:
        details = error.errors()[0]
        message = details["msg"].removeprefix("Value error, ")
        if details["type"] not in ("value_error", "missing") and not isinstance(details["input"], dict):
            message += f", not {details['input']!r}"
        raise InputError(": ".join(filter(None, [source, ".".join(map(str, details["loc"])), message]))) from None
