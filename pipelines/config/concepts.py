"""Settings of the concept probes."""

from typing import Literal

from pydantic import Field

from .base import CrossValidationConfig, Layers


class ConceptsConfig(CrossValidationConfig):
    """Compares how a problem's correct and incorrect samples represent its concepts, and tests for name bias."""

    kind: Literal["concept-probes"] = "concept-probes"
    tokens: Literal["diverged", "all"] = "diverged"
    """The tokens of a pair to use: those after its two samples diverge, or all but the first."""
    margin: float = Field(default=0.05, gt=0, lt=1)
    """The minimum metric difference between correct and incorrect samples that supports a failure hypothesis."""
    silhouette_rows: int = Field(default=2000, ge=100, le=10_000)
    """Maximum number of token rows in a silhouette score, for correct and for incorrect samples separately."""
    layers: Layers = None
    """Layers to probe, such as 0,12 or 4-8. By default, all that are stored."""
