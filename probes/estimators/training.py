"""Minibatch training of the attention and MLP probes. Importing this module loads torch.

Reading the features dominates the time, so the networks of all subsets train together on the same batches: every
parameter has a leading subset axis, and each network's loss is masked to its subset. Adam is elementwise, so the
networks stay independent.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.optim.adam import adam

from ..arrays import Floats, Ints
from ..groups import assign_group_folds
from ..sequences import TokenSequences
from .base import Subsets, count_outputs
from .scaling import Scaler, fit_scaler
from .solver import ConvergenceError

LEARNING_RATE = 0.07
"""Adam's learning rate times sqrt(width): the typical change of a first-layer output in one step."""
VALIDATION_FOLD_COUNT = 5
"""One of this many folds of each subset is held out for early stopping."""
ATTENTION_TEMPERATURE = 2
"""Divides the attention logits, so that the query is learned more slowly than the class weights and overfits less."""
_HIDDEN_SIZE = 64
_SAMPLE_TOKENS = 256
_MAX_EPOCHS = 200
_MIN_IMPROVEMENT = 1e-3
_PATIENCE_EPOCHS, _PATIENCE_STEPS = 2, 100
"""Early stopping: the minimum numbers of epochs and of steps without an improvement of the validation loss."""


class AttentionNetwork:
    """Attention pooling. Output 0 of the first layer is a token's attention logit, and the others are class logits."""

    @staticmethod
    def get_batch_size(row_count: int) -> int:
        return 32

    @staticmethod
    def get_weight_decay(row_count: int, width: int) -> float:
        """Return the fraction by which each step shrinks the weights. Few, wide rows overfit the most."""
        return min(width / 64, 5) / max(row_count, 600)

    @staticmethod
    def initialize(width: int, output_count: int, rng: np.random.Generator) -> list[Floats]:
        return [np.zeros((1 + output_count, width)), np.zeros(1 + output_count)]

    @staticmethod
    def forward(projected: Tensor, lengths: Ints, *parameters: Tensor) -> Tensor:
        # Pad the projections to equal length, rather than the tokens, which are much wider.
        counts = torch.as_tensor(lengths, device=projected.device)[:, None]
        positions = torch.arange(int(lengths.max()), device=projected.device)
        is_padding = positions >= counts
        rows = (counts.cumsum(0) - counts + positions).masked_fill(is_padding, 0)
        padded = projected.index_select(2, rows.flatten()).unflatten(2, rows.shape)
        attention = (padded[:, :1] / ATTENTION_TEMPERATURE).masked_fill(is_padding, -math.inf).softmax(3)
        return (attention * padded[:, 1:]).sum(3)


class MlpNetwork:
    """One hidden ReLU layer. Every sequence is a single token."""

    @staticmethod
    def get_batch_size(row_count: int) -> int:
        return min(max(row_count // 64, 32), 512)

    @staticmethod
    def get_weight_decay(row_count: int, width: int) -> float:
        return 0

    @staticmethod
    def initialize(width: int, output_count: int, rng: np.random.Generator) -> list[Floats]:
        hidden_weights = rng.standard_normal((_HIDDEN_SIZE, width)) / math.sqrt(width) / 2
        weights = rng.standard_normal((output_count, _HIDDEN_SIZE)) / math.sqrt(_HIDDEN_SIZE)
        return [hidden_weights, np.zeros(_HIDDEN_SIZE), weights, np.zeros(output_count)]

    @staticmethod
    def forward(projected: Tensor, lengths: Ints, *parameters: Tensor) -> Tensor:
        weights, bias = parameters
        return weights @ projected.relu() + bias[..., None]


type Network = type[AttentionNetwork | MlpNetwork]
"""The first two parameters from `initialize` are the weights [units, width] and the bias of a linear layer.

`forward` maps that layer's output [subsets, units, tokens] to logits [subsets, outputs, sequences].
"""


def fit_input_scaler(sequences: TokenSequences, subsets: Subsets) -> Scaler:
    """Return a `Scaler` that standardizes each subset and divides by the RMS eigenvalue of its correlation matrix.

    One Adam step changes a logit by that factor more on correlated features than on independent ones. The factor is
    well above 1 for residuals and varies by layer and width, so dividing by it lets all use one learning rate.
    """
    scaler = fit_scaler(sequences, subsets)
    for index, rows in enumerate(subsets):
        tokens = sequences[rows].split_tokens()
        sample = tokens[np.random.default_rng(0).choice(len(tokens), min(len(tokens), _SAMPLE_TOKENS), replace=False)]
        standardized = (sample.read_tokens() - scaler.mean[index]) * scaler.scale[index]
        # The squared dot product of two different tokens is an unbiased estimate of the sum of squared eigenvalues.
        products = (standardized @ standardized.T)[np.triu_indices(len(sample), 1)]
        scaler.scale[index] /= math.sqrt(max(np.square(products).mean() / sequences.width, 1))
    return scaler


class _Trainer:
    """Adam on one network per subset, whose first layer is parametrized for that subset's standardized features."""

    def __init__(
        self, network: Network, initial: list[Floats], scaler: Scaler, weight_decay: float, device: str
    ) -> None:
        self._network, self._weight_decay, self._device = network, weight_decay, device
        self._mean, self._scale = (self._to_device(array[:, None]) for array in scaler)
        self.parameters = [self._to_device(np.stack([array] * len(scaler.mean))).requires_grad_() for array in initial]
        self._moments = [[torch.zeros_like(parameter) for parameter in self.parameters] for _ in range(2)]
        self._step_counts = [torch.zeros((), device=device) for _ in initial]
        # Adam moves every weight by about the learning rate, and a logit sums `width` of them.
        self._learning_rate = LEARNING_RATE / math.sqrt(scaler.mean.shape[1])

    def step(self, tokens: Floats, lengths: Ints, labels: Ints, is_train: Subsets) -> Floats:
        """Update each network on its `is_train` sequences. Return all losses [subsets, sequences] before the update."""
        losses = self._compute_losses(tokens, lengths, labels)
        gradients = list(torch.autograd.grad(losses, self.parameters, self._to_device(is_train)))
        # The functional form avoids torch.optim.Adam, which takes seconds to import torch's compiler.
        with torch.no_grad():
            self.parameters[0] *= 1 - self._weight_decay
            adam(
                self.parameters, gradients, self._moments[0], self._moments[1], [], self._step_counts, fused=True,
                amsgrad=False, beta1=0.9, beta2=0.99, lr=self._learning_rate, weight_decay=0, eps=1e-8, maximize=False,
            )  # fmt: skip
        return losses.detach().cpu().numpy()

    def _compute_losses(self, tokens: Floats, lengths: Ints, labels: Ints) -> Tensor:
        # Folding the scaler into the weights lets one matrix product with the raw tokens serve all subsets.
        weights = self.parameters[0] * self._scale
        bias = self.parameters[1] - (weights * self._mean).sum(2)
        projected = (weights.flatten(0, 1) @ self._to_device(tokens).T).unflatten(0, bias.shape) + bias[..., None]
        logits = self._network.forward(projected, lengths, *self.parameters[2:])
        if logits.shape[1] == 1:
            logits = functional.pad(logits, (0, 0, 1, 0))  # Class 0 has the implicit logit 0.
        targets = torch.as_tensor(labels, dtype=torch.long, device=self._device).expand(len(logits), -1)
        return functional.cross_entropy(logits, targets, reduction="none")

    def _to_device(self, array: NDArray) -> Tensor:
        return torch.from_numpy(np.require(array, np.float32, ["C", "W"])).to(self._device)


def train_networks(
    network: Network,
    sequences: TokenSequences,
    labels: NDArray,
    subsets: Subsets,
    groups: Ints,
    seed: int,
    device: str | None,
) -> list[tuple[Floats, ...]]:
    """Train a network on each subset. Return its parameters for raw features, at its lowest validation loss."""
    rng, is_validation = np.random.default_rng(seed), np.zeros(subsets.shape, bool)
    initial_parameters = network.initialize(sequences.width, count_outputs(labels), rng)
    for index, rows in enumerate(subsets):
        is_validation[index, rows] = assign_group_folds(labels[rows], groups[rows], VALIDATION_FOLD_COUNT, seed) == 0
    scaler, is_train = fit_input_scaler(sequences, subsets), subsets & ~is_validation
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    weight_decay = network.get_weight_decay(len(sequences), sequences.width)
    trainer = _Trainer(network, initial_parameters, scaler, weight_decay, device)
    batch_size = network.get_batch_size(len(sequences))
    patience = max(_PATIENCE_EPOCHS, _PATIENCE_STEPS * batch_size / len(sequences))

    best_parameters = [np.zeros(parameter.shape) for parameter in trainer.parameters]
    best_losses, best_epochs = np.full(len(subsets), np.inf), np.zeros(len(subsets), np.intp)
    for epoch in range(_MAX_EPOCHS):
        # Validation rows are scored within the training batches, which saves a second pass over the features.
        losses = np.zeros(len(subsets))
        for indices, tokens in sequences.iter_shuffled_batches(batch_size, rng):
            batch_losses = trainer.step(tokens, sequences.lengths[indices], labels[indices], is_train[:, indices])
            losses += batch_losses.sum(axis=1, where=is_validation[:, indices]) / is_validation.sum(axis=1)
        if not np.isfinite(losses).all():
            raise ConvergenceError(f"the probe's validation loss is not finite in epoch {epoch + 1}")
        is_best = (losses < best_losses - _MIN_IMPROVEMENT) & (epoch - best_epochs <= patience)
        best_losses[is_best], best_epochs[is_best] = losses[is_best], epoch
        for best, parameter in zip(best_parameters, trainer.parameters, strict=True):
            best[is_best] = parameter.detach().cpu().numpy()[is_best]
        if epoch + 1 - best_epochs.max() > patience:
            break

    best_parameters[0] *= scaler.scale[:, None]
    best_parameters[1] -= np.vecdot(best_parameters[0], scaler.mean[:, None])
    return list(zip(*best_parameters, strict=True))
