"""The JSON metadata of a saved probe."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from .base import ActivationSite
from .linear_probe import Aggregation


class SavedProbeMetadata(BaseModel):
    """A saved probe's model, input and calibration. Files of earlier releases omit the fields that have a default."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    model: str
    revision: str
    dtype: str | None = None
    layer: int | None
    """The layer that the probe reads, or None if it reads next-token probabilities."""
    site: ActivationSite = "residual"
    top_k: int
    method: str = "logistic"
    trained_on: list[str] = []
    target: str = "label"
    classes: list[str] | None
    """The class names, or None for a numeric target. With two classes, the second is the positive one."""
    where: str | None
    has_annotation: bool | None = None
    """Whether a training dataset has a `problem`, so that a name such as `category` in `where` is a token column."""
    pool: Literal["last", "mean", "none", "sequence"]  # `sequence` means that `aggregate` or attention pooling is used.
    aggregate: Aggregation | None = None
    token_scope: str | None = None
    """The training tokens, such as "each reply token". `threshold` applies only to scores with an equal scope."""
    group: str | None = None
    center: bool
    class_distance: float | None = None
    """The distance between the two class means along the direction of a linear probe, in activation units."""
    fpr: float | None = None
    control: str | None = None
    threshold: float | None = None
    """The decision threshold, calibrated to `fpr` on `control` or else on held-out training groups."""
    threshold_bounds: tuple[float, float] | None = None
    """The 95% confidence interval of the threshold whose false-positive rate is exactly `fpr`."""
