"""The attention and MLP probes. They are trained with torch, and scored with NumPy alone."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..arrays import Floats, Ints
from ..sequences import TokenSequences, check_rows, check_sequences
from .base import Features, SubsetFitter, Subsets, normalize_logits
from .linear import compute_logits, squeeze_outputs


@dataclass(frozen=True, eq=False)
class AttentionProbe:
    """A linear probe on the mean of a sequence's tokens, weighted by `softmax(tokens @ query)`.

    All parameters apply to raw features. `query` is [width]. `weights` and `bias` are as in `LinearProbe`.
    """

    query: Floats
    weights: Floats
    bias: Floats

    @property
    def width(self) -> int:
        return len(self.query)

    def decision_function(self, sequences: TokenSequences) -> Floats:
        """Return log-odds [sequences] of class 1, or log-probabilities [sequences, classes]."""
        attention, logits = self._attend(sequences)
        starts = np.cumsum(sequences.lengths) - sequences.lengths
        return normalize_logits(np.add.reduceat(attention[:, None] * logits, starts))

    def score_tokens(self, sequences: TokenSequences) -> Floats:
        """Return the score, [tokens] or [tokens, classes], that each token would get if it had all the attention."""
        return normalize_logits(self._attend(sequences)[1])

    def compute_attention(self, sequences: TokenSequences) -> Floats:
        """Return the attention weights [tokens], which sum to 1 in each sequence."""
        return self._attend(sequences)[0]

    def _attend(self, sequences: TokenSequences) -> tuple[Floats, Floats]:
        """Return the attention weights [tokens] and the logits [tokens, outputs]."""
        lengths, vectors = check_sequences(sequences, self.width).lengths, np.vstack([self.query, self.weights])
        projected = sequences.map_tokens(lambda tokens: compute_logits(tokens, vectors))
        starts = np.cumsum(lengths) - lengths
        attention = np.exp(projected[:, 0] - np.repeat(np.maximum.reduceat(projected[:, 0], starts), lengths))
        return attention / np.repeat(np.add.reduceat(attention, starts), lengths), projected[:, 1:] + self.bias


@dataclass(frozen=True, eq=False)
class MlpProbe:
    """One hidden ReLU layer on raw features, with `hidden_weights` [hidden, width] and `hidden_bias` [hidden].

    `weights` and `bias` are those of a `LinearProbe` on the hidden units.
    """

    hidden_weights: Floats
    hidden_bias: Floats
    weights: Floats
    bias: Floats

    @property
    def width(self) -> int:
        return self.hidden_weights.shape[1]

    def decision_function(self, features: Features) -> Floats:
        """Return log-odds [rows] of class 1, or log-probabilities [rows, classes], for features [rows, width]."""

        def forward(rows: Floats) -> Floats:
            hidden = np.maximum(compute_logits(rows, self.hidden_weights) + self.hidden_bias, 0)
            return compute_logits(hidden, self.weights) + self.bias

        return normalize_logits(check_rows(features, self.width).map_tokens(forward))


@dataclass(frozen=True)
class AttentionFitter(SubsetFitter):
    """Trains an `AttentionProbe` on `TokenSequences`. By default, `device` is CUDA if that is available."""

    seed: int = 42
    device: str | None = None

    def fit_subsets(self, features: Features, labels: NDArray, subsets: Subsets, groups: Ints) -> list[AttentionProbe]:
        from .training import ATTENTION_TEMPERATURE, AttentionNetwork, train_networks  # Imports torch.

        sequences = check_sequences(features)
        results = train_networks(AttentionNetwork, sequences, labels, subsets, groups, self.seed, self.device)
        return [
            AttentionProbe(weights[0] / ATTENTION_TEMPERATURE, *squeeze_outputs(weights[1:], bias[1:]))
            for weights, bias in results
        ]


@dataclass(frozen=True)
class MlpFitter(SubsetFitter):
    """Trains an `MlpProbe` on features [rows, width]. By default, `device` is CUDA if that is available."""

    seed: int = 42
    device: str | None = None

    def fit_subsets(self, features: Features, labels: NDArray, subsets: Subsets, groups: Ints) -> list[MlpProbe]:
        from .training import MlpNetwork, train_networks  # Imports torch.

        results = train_networks(MlpNetwork, check_rows(features), labels, subsets, groups, self.seed, self.device)
        return [MlpProbe(*result[:2], *squeeze_outputs(*result[2:])) for result in results]
