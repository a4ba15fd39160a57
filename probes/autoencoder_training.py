"""Trains a top-k sparse autoencoder. Importing this module imports torch.

Only the encoder's forward pass is a dense product. The decoder and all gradients involve only a row's k active
features, so the gradients are computed explicitly instead of by autograd.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize
from torch.optim.adam import adam

from .autoencoder import Autoencoder, sum_weighted_rows
from .estimators.solver import ConvergenceError

_WARMUP_FRACTION, _DECAY_FRACTION = 0.05, 0.5
"""The fractions of the steps over which the learning rate rises at the start and falls at the end."""
_MAX_RESAMPLINGS, _RESAMPLING_FRACTION = 8, 0.6
"""Dead features are resampled at most `_MAX_RESAMPLINGS` times, in the first `_RESAMPLING_FRACTION` of the steps."""
_DEAD_FEATURE_THRESHOLD = 32
"""A feature is dead if it is inactive over a period in which an average feature is active this many times."""


class Trainer:
    """Runs Adam on the squared error of rows that are centered, and scaled to a mean variance of 1 per dimension."""

    def __init__(
        self, examples: Tensor, mean: Tensor, variance: float, k: int, steps: int, learning_rate: float, seed: int
    ) -> None:
        """Initialize one feature from each of `examples` [features, width]. `variance` is summed over dimensions."""
        feature_count, width = examples.shape
        self._mean, self._scale = mean, math.sqrt(variance / width)
        self._k, self._total_steps, self._step = k, steps, 0
        self._learning_rate = learning_rate / math.sqrt(width)  # Entries of a unit-norm row are about 1/sqrt(width).
        self._matmul_dtype = _get_fastest_dtype(mean.device)

        # The noise separates features that are initialized from equal rows.
        noise = torch.randn(feature_count, width, generator=torch.Generator().manual_seed(seed)).to(mean.device)
        rows = self._standardize(examples)
        self._decoder = normalize(rows + noise)
        self._encoder = self._decoder.clone()
        self._encoder_bias, self._decoder_bias = mean.new_zeros(feature_count), torch.zeros_like(mean)
        # Correlated features make the initial reconstruction too large, so scale the encoder by a least-squares factor.
        # Fit it on sums of two rows, because a single row is reconstructed too well by the feature initialized from it.
        rows = rows[:1024].roll(1, 0) + rows[:1024]
        reconstruction = sum_weighted_rows(*self._encode(rows), self._decoder)
        self._encoder *= (reconstruction * rows).sum() / reconstruction.square().sum()

        self._parameters = [self._encoder, self._encoder_bias, self._decoder, self._decoder_bias]
        self._moments = [[torch.zeros_like(parameter) for parameter in self._parameters] for _ in range(2)]
        self._step_counts = [mean.new_zeros(()) for _ in self._parameters]
        self._was_active, self._rows_since_resampling = torch.zeros_like(self._encoder_bias), 0

    def step(self, batch: Tensor) -> None:
        """Update the weights from unnormalized float32 rows [rows, width]. Raises `ConvergenceError`."""
        rows = self._standardize(batch)
        features, activations = self._encode(rows)
        errors, gradients = self.compute_gradients(rows, features, activations)
        self._step += 1
        if not (loss := errors.square().mean()).isfinite():
            raise ConvergenceError(f"the autoencoder's loss is {loss} at step {self._step}; lower its learning_rate")
        progress = self._step / (self._total_steps + 1)
        learning_rate = self._learning_rate * min(progress / _WARMUP_FRACTION, 1, (1 - progress) / _DECAY_FRACTION)
        # The functional form avoids torch.optim.Adam, which takes seconds to import torch's compiler.
        adam(
            self._parameters, gradients, self._moments[0], self._moments[1], [], self._step_counts, fused=True,
            amsgrad=False, beta1=0.9, beta2=0.99, lr=learning_rate, weight_decay=0, eps=1e-8, maximize=False,
        )  # fmt: skip
        normalize(self._decoder, out=self._decoder)
        if progress < _RESAMPLING_FRACTION:
            self._resample_dead_features(features, activations, errors)

    def compute_gradients(self, rows: Tensor, features: Tensor, activations: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the errors [rows, width], and each parameter's gradient of half the summed squared error."""
        activations = activations.detach().requires_grad_()
        with torch.enable_grad():
            reconstruction = sum_weighted_rows(features, activations, self._decoder)
        errors = reconstruction.detach() + self._decoder_bias - rows
        (activation_gradients,) = torch.autograd.grad(reconstruction, activations, errors)
        activations = activations.detach()
        activation_gradients *= activations > 0

        # After sorting by feature, each feature's rows are one bag of `embedding_bag`.
        sorted_features, order = features.flatten().sort(stable=True)
        offsets = torch.searchsorted(sorted_features, torch.arange(len(self._decoder), device=rows.device))

        def sum_by_feature(weights: Tensor, table: Tensor) -> Tensor:
            sorted_weights = weights.flatten()[order]
            return embedding_bag(order // self._k, table, offsets, per_sample_weights=sorted_weights, mode="sum")

        ones = rows.new_ones(len(rows), 1)
        encoder, encoder_bias = (sum_by_feature(activation_gradients, table) for table in (rows, ones))
        decoder = sum_by_feature(activations, errors)
        # Decoder rows are renormalized, so remove the gradient's component parallel to each row.
        decoder.addcmul_(sum_by_feature(activation_gradients * activations, ones), self._decoder, value=-1)
        return errors, [encoder, encoder_bias.flatten(), decoder, errors.sum(0)]

    def build_autoencoder(self) -> Autoencoder:
        """Fold the centering and scaling into the biases. The result shares its matrices with this trainer."""
        if not all(parameter.isfinite().all() for parameter in self._parameters):
            raise ConvergenceError("the autoencoder's weights are not finite; lower its learning_rate")
        shift = self._scale * self._decoder_bias
        encoder_bias = self._scale * self._encoder_bias + self._encoder @ shift
        return Autoencoder(self._encoder, encoder_bias, self._decoder, self._mean + shift, self._k)

    def _standardize(self, rows: Tensor) -> Tensor:
        return (rows - self._mean) / self._scale

    def _encode(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        product = rows.to(self._matmul_dtype) @ self._encoder.to(self._matmul_dtype).T
        top = (product + self._encoder_bias).topk(self._k, sorted=False)
        return top.indices, top.values.relu()

    def _resample_dead_features(self, features: Tensor, activations: Tensor, errors: Tensor) -> None:
        """Reinitialize dead features to the directions of the batch's largest reconstruction errors."""
        self._was_active[features[activations > 0]] = 1
        self._rows_since_resampling += len(errors)
        min_period = _RESAMPLING_FRACTION * self._total_steps * len(errors) / _MAX_RESAMPLINGS
        if self._rows_since_resampling < max(_DEAD_FEATURE_THRESHOLD * len(self._was_active) / self._k, min_period):
            return
        dead_features = (self._was_active == 0).nonzero()[: len(errors), 0]
        directions = normalize(-errors[errors.square().sum(1).topk(len(dead_features)).indices])
        self._encoder[dead_features] = directions * self._encoder.norm(dim=1).median()
        self._decoder[dead_features], self._encoder_bias[dead_features] = directions, 0
        self._was_active.zero_()
        self._rows_since_resampling = 0


def _get_fastest_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.bfloat16 if has_bfloat16 else torch.float32
