"""A top-k sparse autoencoder and its PCA baseline. Importing this module imports torch."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

_MAX_PREACTIVATIONS = 2**24
"""The maximum number of elements in one dense product [rows, features], which bounds the memory of `encode`."""


@dataclass(frozen=True)
class Autoencoder:
    """A trained top-k autoencoder of unnormalized activations. All tensors are float32 and on one device."""

    encoder: Tensor  # [features, width]
    encoder_bias: Tensor  # [features]
    decoder: Tensor
    """[features, width], with unit-norm rows, so that a feature's activation has the units of the input."""
    decoder_bias: Tensor
    """[width]. It is also subtracted before encoding."""
    k: int

    def encode(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the top-k feature indices and activations (which may be 0), each [rows, k], of rows [rows, width]."""
        top_k = [
            torch.addmm(self.encoder_bias, chunk - self.decoder_bias, self.encoder.T).topk(self.k, sorted=False)
            for chunk in rows.split(max(1, _MAX_PREACTIVATIONS // len(self.encoder)))
        ]
        return torch.cat([top.indices for top in top_k]), torch.cat([top.values for top in top_k]).relu()

    def decode(self, features: Tensor, activations: Tensor) -> Tensor:
        """Return the reconstruction [rows, width] from the feature indices and activations that `encode` returns."""
        return sum_weighted_rows(features, activations, self.decoder) + self.decoder_bias


def sum_weighted_rows(indices: Tensor, weights: Tensor, table: Tensor) -> Tensor:
    """Return `(weights[..., None] * table[indices]).sum(1)` [rows, width], for `indices` and `weights` [rows, k]."""
    return embedding_bag(indices, table, per_sample_weights=weights, mode="sum")


@dataclass(frozen=True)
class PrincipalComponents:
    mean: Tensor  # [width]
    components: Tensor  # [width, k], orthonormal
    variance: float
    """The total variance of the training rows, summed over all dimensions."""

    @classmethod
    def fit(cls, batches: Iterable[Tensor], mean: Tensor, k: int) -> Self:
        """Fit the `k` leading components to float32 batches [rows, width], centered on `mean` [width]."""
        scatter, row_count = mean.new_zeros((len(mean), len(mean))), 0
        for batch in batches:
            centered = batch - mean
            scatter.addmm_(centered.T, centered)
            row_count += len(batch)
        components = torch.linalg.eigh(scatter / row_count).eigenvectors[:, -k:]
        return cls(mean, components.contiguous(), scatter.diagonal().double().sum().item() / row_count)

    def reconstruct(self, rows: Tensor) -> Tensor:
        return (rows - self.mean) @ self.components @ self.components.T + self.mean
