"""Settings of the linear probe's layer sweep."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from .base import (
    ActivationSite,
    BaseConfig,
    CliOption,
    CrossValidationConfig,
    Layers,
    Names,
    OptionalColumn,
    RowFilter,
    ScalarAsList,
    Unique,
)

DEFAULT_FPR = 0.01


def _check_aggregation(value: str) -> str:
    if not re.fullmatch(r"mean|max|rolling:[1-9][0-9]{0,8}", value):
        raise ValueError(f"must be mean, max or rolling:N, not {value!r}")
    return value


def _is_none(value: object) -> bool:
    return value is None


DatasetNames = Annotated[Names | None, CliOption(metavar="DATASET")]
Aggregation = Annotated[str, AfterValidator(_check_aggregation)]
Method = Literal["logistic", "mass-mean", "attention", "mlp", "ridge"]


class ProbeStatisticsConfig(CrossValidationConfig):
    # `exclude_if` omits the default from the result key, so results stored before this field existed keep their keys.
    intervals: Literal["wilson", "percentile"] = Field(default="wilson", exclude_if=lambda value: value == "wilson")
    """Confidence interval method: wilson keeps its coverage near 0 and 1; percentile is the plain bootstrap."""


class LinearProbeConfig(ProbeStatisticsConfig):
    """A cross-validated probe at each layer."""

    kind: Literal["linear-probe"] = "linear-probe"
    target: Annotated[str, CliOption(metavar="COLUMN")] = "label"
    """The column to predict."""
    group: OptionalColumn = None
    """Rows with the same value in this column share a fold. By default, rows are grouped by prompt and similar text."""
    train: DatasetNames = None
    """Datasets to train on: a name, a+b for their union, or all (the default) for each separately."""
    test: DatasetNames = None
    """Datasets to test on, or all. By default, the training set, cross-validated."""
    test_model: Annotated[Names | None, CliOption(metavar="MODEL")] = Field(default=None, exclude_if=_is_none)
    """Other models of the same width, such as fine-tunes, on whose test datasets the probe is also evaluated."""
    methods: Annotated[list[Method], ScalarAsList, Unique, CliOption("--method")] = Field(
        default=["logistic"], min_length=1
    )
    """The probe types to fit. attention pools a sequence's tokens itself, and ridge predicts a numeric target."""
    features: Literal["residuals", "top-k"] = "residuals"
    """The probe's input: activations, or the top-k next-token probabilities."""
    site: ActivationSite = Field(default="residual", exclude_if=lambda value: value == "residual")
    """The activations to read."""
    layers: Layers = None
    """Layers to probe, such as 0,12 or 4-8. By default, all that are stored."""
    where: RowFilter = None
    """A polars SQL condition on token and sequence columns that selects the rows."""
    pool: Literal["last", "mean", "none"] | None = None
    """How a sequence's tokens are pooled into an example. By default last for texts, mean for samples and chats."""
    aggregate: Annotated[Aggregation | None, CliOption(metavar="mean|max|rolling:N")] = Field(
        default=None, exclude_if=_is_none
    )
    """Train on tokens, and score a sequence by the mean, the maximum or the highest N-token mean of their scores."""
    center: Annotated[bool, CliOption("--center", "--centre")] = False
    """Subtract each dataset's mean activation first."""
    fpr: Annotated[float | None, CliOption(metavar="RATE")] = Field(default=None, gt=0, lt=1, exclude_if=_is_none)
    """Calibrate a threshold to this false-positive rate, and report the recall. With `control`, 0.01 by default."""
    control: Annotated[str | None, CliOption(metavar="DATASET")] = Field(default=None, exclude_if=_is_none)
    """The dataset of negatives on which the threshold is calibrated. By default, held-out training groups."""

    @property
    def is_regression(self) -> bool:
        return "ridge" in self.methods

    @property
    def scores_sequences(self) -> bool:
        """Whether a probe reads each token and scores the whole sequence."""
        return self.aggregate is not None or "attention" in self.methods

    @model_validator(mode="before")
    @classmethod
    def _set_default_fpr(cls, values: Any) -> Any:
        needs_default = isinstance(values, dict) and values.get("control") and values.get("fpr") is None
        return values | {"fpr": DEFAULT_FPR} if needs_default else values

    @model_validator(mode="after")
    def _reject_conflicts(self) -> Self:
        if self.is_regression and (len(self.methods) > 1 or self.fpr):
            raise ValueError("method=ridge predicts a number, so it cannot be combined with a classifier or with fpr")
        if self.aggregate and self.methods == ["attention"]:
            raise ValueError(f"method=attention pools the tokens itself; remove aggregate={self.aggregate}")
        if self.scores_sequences and self.pool not in (None, "none" if self.aggregate else "mean"):
            reader = f"aggregate={self.aggregate}" if self.aggregate else "method=attention"
            raise ValueError(f"{reader} reads each token and scores the sequence; remove pool={self.pool}")
        if self.features == "top-k" and (self.scores_sequences or self.site != "residual" or self.test_model):
            raise ValueError("features=top-k cannot be combined with aggregate, method=attention, site or test_model")
        if self.center and self.fpr:
            raise ValueError("center shifts each dataset's scores, which invalidates a threshold; remove center or fpr")
        return self


class ScoreConfig(BaseConfig):
    """How `score` applies a saved probe. Each setting defaults to the value with which the probe was trained."""

    model: Annotated[Names | None, CliOption(metavar="MODEL")] = None
    """Models to score, such as fine-tunes of the same width. By default, only the model it was trained on."""
    where: RowFilter = None
    """A polars SQL condition that selects the rows. If it names a token column, it replaces the probe's filter."""
    pool: Literal["last", "mean", "none"] | None = None
    """How a sequence's tokens are pooled. none scores each token. By default, as in training."""
    aggregate: Annotated[Aggregation | None, CliOption(metavar="mean|max|rolling:N")] = None
    """Score each token, and aggregate a sequence's scores in this way. By default, as in training."""
    site: ActivationSite | None = None
    """The activations to read. By default, as in training."""

    @model_validator(mode="after")
    def _reject_conflicts(self) -> Self:
        if self.aggregate and self.pool:
            raise ValueError(f"set either aggregate={self.aggregate} or pool={self.pool}")
        return self
