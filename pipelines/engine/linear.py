"""Linear layers whose weights are converted once to the layout that is fastest on their device."""

import platform

import torch
from torch import Tensor
from torch.nn import functional

_CALLS_BEFORE_PACKING = 24
"""The approximate number of matmuls that amortizes the cost of packing a half-precision weight."""


class Linear:
    """Applies several weights [outputs, inputs] to the same input with one matmul."""

    def __init__(self, weights: list[Tensor], bias: Tensor | None) -> None:
        self._weights, self._bias = weights, bias
        self._sizes = [len(weight) for weight in weights]
        self._is_joined = self._is_packed = False
        self._call_count = 0
        # On a CPU, half-precision weights stay memory-mapped at first, since packing would slow a short job.
        if not weights[0].is_cpu or weights[0].dtype == torch.float32:
            self.pack_weights()

    def pack_weights(self) -> None:
        """Concatenate the weights and, if supported, convert them to oneDNN's layout once instead of in every call."""
        if self._is_joined:
            return
        weight = torch.cat(self._weights) if len(self._weights) > 1 else self._weights[0]
        if is_packed := _can_pack(weight):
            weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 128)
        self._weights, self._is_joined, self._is_packed = [weight], True, is_packed

    def __call__(self, x: Tensor) -> list[Tensor]:
        """Return each weight's output. After `pack_weights`, the outputs are views of one tensor."""
        self._call_count += 1
        if self._call_count > _CALLS_BEFORE_PACKING:
            self.pack_weights()
        if not self._is_joined:
            biases = [None] * len(self._sizes) if self._bias is None else self._bias.split(self._sizes)
            return [functional.linear(x, weight, bias) for weight, bias in zip(self._weights, biases, strict=True)]
        if self._is_packed:
            output = torch.ops.mkldnn._linear_pointwise(x, self._weights[0], self._bias, "none", [], "")
        else:
            output = functional.linear(x, self._weights[0], self._bias)
        return list(output.split_with_sizes(self._sizes, -1))


def _can_pack(weight: Tensor) -> bool:
    if not (weight.is_cpu and torch.backends.mkldnn.is_available() and platform.machine() == "x86_64"):
        return False
    if weight.dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_fp16_supported()
