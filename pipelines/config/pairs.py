"""Settings that the analyses of matched pairs share."""

from typing import Literal

from .base import AnalysisConfig, OptionalColumn, Resamples, Seed

Occurrence = Literal["final", "first"]
"""Which occurrence of the answer in a completion is analyzed. Settings and tables store it under the name `site`."""


class PairAnalysisConfig(AnalysisConfig):
    group: OptionalColumn = None
    """Pairs with the same value in this column are resampled together. By default, the dataset's group or prompt."""
    resamples: Resamples = 2000
    seed: Seed = 42
    """Seed of the bootstrap and of all other random choices."""
