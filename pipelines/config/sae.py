"""Settings of the sparse autoencoder."""

from typing import Annotated, Literal

from pydantic import Field

from .base import ActivationSite, AnalysisConfig, CliOption, OptionalColumn, Resamples, RowFilter, Seed


class SaeConfig(AnalysisConfig):
    """A top-k sparse autoencoder on one layer."""

    kind: Literal["sae"] = "sae"
    layer: int | None = Field(default=None, ge=0)
    """The layer to train on. By default, the stored layer nearest to seven eighths of the depth."""
    site: ActivationSite = Field(default="residual", exclude_if=lambda site: site == "residual")
    """The activations to train on."""
    features: int | None = Field(default=None, ge=1)
    """Number of features. By default about one per 8 training rows, and at most 16 times the width."""
    k: Annotated[int | None, CliOption("-k", "--k")] = Field(default=None, ge=1)
    """Active features per token, and components of the PCA baseline. By default 32, or a quarter of the width."""
    steps: int | None = Field(default=None, ge=1)
    """Training steps. By default 500, or four epochs if that is more."""
    batch: int | None = Field(default=None, ge=1, le=2**16)
    """Batch size. By default from 128 to 4,096, depending on the number of rows."""
    learning_rate: float | None = Field(default=None, gt=0)
    """Adam's peak learning rate is this value / sqrt(width). By default 0.1, and less beyond 500 steps."""
    where: RowFilter = None
    """A polars SQL condition on token and sequence columns that selects the rows."""
    group: OptionalColumn = None
    """Rows with the same value in this column share a split. By default, samples are grouped by prompt."""
    held_out: float = Field(default=0.2, gt=0, le=0.5)
    """Fraction of the groups to hold out from training. At least 10 groups are held out."""
    candidates: int = Field(default=10, ge=1, le=100)
    """Number of features to select and test for a difference between correct and incorrect samples."""
    buffer_mb: int = Field(default=1024, ge=1)
    """Size of the shuffle buffer in MiB. A layer that fits is read only once."""
    resamples: Resamples = 2000
    seed: Seed = 42
    """Seed of the splits, the training and the bootstrap."""
    gpus_per_worker: int | None = Field(default=None, ge=0, exclude=True)
    """0 trains on CPUs. Otherwise training uses one GPU, if the cluster has any."""
