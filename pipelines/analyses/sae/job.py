"""The input and the result of the training actor."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from ....store import Selection
from ...config.sae import SaeConfig
from .hyperparameters import Hyperparameters
from .pair_differences import PairDifferences

PROGRESS_STEPS = 100


@dataclass(frozen=True)
class TrainingJob:
    selection: Selection
    ranges: pl.DataFrame
    """`SelectedRows.ranges`. Expanding the ranges to positions gives the rows of `selection`, in order."""
    layer: int
    config: SaeConfig


@dataclass(frozen=True)
class TrainingResult:
    hyperparameters: Hyperparameters
    weights: dict[str, np.ndarray]
    """The tensors of the `Autoencoder`, by field name."""
    massive_rows: int
    """The number of rows that were excluded because their norm exceeds 10 times the median."""
    scores: pl.DataFrame
    """A row for each sequence: sequence_id, group, held_out, rows, variance, autoencoder_error, pca_error."""
    features: pl.DataFrame
    """A row for each feature: feature, density, held_out_density, mean_activation."""
    top_activations: pl.DataFrame
    """The result of `TopActivations.to_table`."""
    pair_differences: PairDifferences
