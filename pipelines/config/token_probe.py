"""Settings of the token probe."""

from typing import Literal

from pydantic import Field

from .linear_probe import ProbeStatisticsConfig


class TokenProbeConfig(ProbeStatisticsConfig):
    """A probe on the next-token probabilities, within and across datasets."""

    kind: Literal["token-probe"] = "token-probe"
    tokens: int = Field(default=50, ge=1)
    """Number of vocabulary tokens to select as features, by Cohen's d."""
    test_share: float = Field(default=0.2, ge=0.05, le=0.95)
    """The fraction of each dataset that is held out from training."""
    splits: int = Field(default=20, ge=2)
    """Number of repeated splits, with consecutive seeds from `seed`."""
