"""Compares the fast path of a freshly loaded model with transformers' forward pass.

Every block gets the reference's input, so errors do not accumulate and each layer has a tight tolerance.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from .cuda_graphs import CudaGraphRunner, pad_rows
from .errors import ModelError, UnsupportedModelError, build_non_finite_error, get_first_line
from .kv_cache import PagedKVCache
from .memory import is_out_of_memory, upload
from .packed_backend import PackedBackend
from .prefix_tree import PrefixTree
from .sites import Hooks, residual_site
from .transformers_backend import TransformersBackend

_FLOAT32_TOLERANCE = 2e-4
_NOISE_MULTIPLE = 3
_GPU_PAGE_SIZE, _CPU_PAGE_SIZE = 16, 4
"""The check's sequences fill 2.5 pages. Pages are smaller on a CPU, where longer sequences would delay loading."""
# In most vocabularies these are common word pieces, on which a model behaves as it does on text.
_TOKENS = (464, 318, 262, 530, 286, 345, 284, 307, 422, 290, 326, 340, 373, 329, 351, 319, 355, 379, 416)


@dataclass(frozen=True)
class Reference:
    """transformers' results for two sequences that share a prefix."""

    tokens: Tensor
    """[2, length]"""
    outputs: list[Tensor]
    """Each layer's residuals and then the logits, as [2 * length, width]."""
    tolerances: list[Tensor]
    """For each output, the relative error [2 * length] that each row may have."""
    quantile: float
    """The fraction of the rows that must be within their tolerance."""

    def measure_error(self, index: int, actual: Tensor, rows: Tensor) -> float:
        """Return the `quantile` of error / tolerance of `actual` against `outputs[index][rows]`. Up to 1 passes."""
        errors = _compute_relative_errors(actual, self.outputs[index][rows])
        return float((errors / self.tolerances[index][rows]).quantile(self.quantile))


def _compute_relative_errors(actual: Tensor, expected: Tensor) -> Tensor:
    expected = expected.float()
    return ((actual.to(expected) - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-20)).cpu()


def _get_page_size(device: torch.device) -> int:
    return _GPU_PAGE_SIZE if device.type == "cuda" else _CPU_PAGE_SIZE


def compute_reference(backend: TransformersBackend, vocabulary: int, device: torch.device) -> Reference:
    length = _get_page_size(device) * 5 // 2
    tokens = torch.tensor(_TOKENS)[torch.arange(2 * length).view(2, length) % len(_TOKENS)].to(device) % vocabulary
    tokens[1, : length // 2] = tokens[0, : length // 2]
    outputs: list[Tensor] = []
    hooks = {
        residual_site(i): lambda x: outputs.append(x.flatten(0, 1).clone()) for i in range(len(backend.blocks) + 1)
    }
    logits, _ = backend.forward(tokens, hooks, length)
    if not logits.amax(2).isfinite().all():
        raise build_non_finite_error()
    if [x.shape for x in outputs] != [(2 * length, outputs[0].shape[-1])] * len(hooks):
        raise _build_residual_stream_error(backend)
    outputs.append(logits.flatten(0, 1))
    reference = Reference(tokens, outputs, _measure_tolerances(backend, tokens, outputs), _choose_quantile(backend))
    # The hooked tensors are the whole residual stream only if the last of them determines the logits.
    last_hook = {residual_site(len(backend.blocks)): lambda x: x[0].copy_(outputs[-2][:2])}
    logits, _ = backend.forward(tokens[1:, -2:], last_hook, 2)
    if not reference.measure_error(-1, logits[0], torch.arange(2)) <= 1:
        raise _build_residual_stream_error(backend)
    return reference


def _choose_quantile(backend: TransformersBackend) -> float:
    """Return `Reference.quantile`. Half precision causes outliers, most of all where rounding changes MoE routing."""
    if backend.module.get_input_embeddings().weight.dtype == torch.float32:
        return 1.0
    return 0.5 if any("experts" in name for name, _ in backend.body.named_modules()) else 0.75


def _build_residual_stream_error(backend: TransformersBackend) -> ModelError:
    return ModelError(
        f"the output of this {backend.config.model_type} model's last block does not reproduce its logits; "
        "use a model with a single residual stream"
    )


def _measure_tolerances(backend: TransformersBackend, tokens: Tensor, outputs: list[Tensor]) -> list[Tensor]:
    """Return `Reference.tolerances`. In half precision, they scale with the effect of rounding noise in each input."""
    if (dtype := backend.module.get_input_embeddings().weight.dtype) == torch.float32:
        return [torch.full((tokens.numel(),), _FLOAT32_TOLERANCE)] * len(outputs)
    eps, generator, noise = torch.finfo(dtype).eps, torch.Generator().manual_seed(0), []

    def perturb_layer(expected: Tensor, x: Tensor) -> None:
        noise.append(_compute_relative_errors(x.flatten(0, 1), expected))
        factors = 1 + eps / 4 * torch.randn(expected.shape, generator=generator)
        x.copy_((expected * factors.to(x.device)).view(x.shape))

    hooks = {residual_site(layer): partial(perturb_layer, x) for layer, x in enumerate(outputs[:-1])}
    noise.append(
        _compute_relative_errors(backend.forward(tokens, hooks, tokens.shape[1])[0].flatten(0, 1), outputs[-1])
    )
    return [(_NOISE_MULTIPLE * errors.clamp(min=errors.quantile(0.75))).clamp(min=1.5 * eps) for errors in noise]


class _Comparison:
    """Compares each layer of one pass with `rows` of the reference, and then overwrites it with those rows."""

    def __init__(self, reference: Reference, rows: np.ndarray, operation: str) -> None:
        self._reference, self._rows, self._operation = reference, torch.from_numpy(rows), operation
        self.hooks: Hooks = {residual_site(i): partial(self._check_layer, i) for i in range(len(reference.outputs) - 1)}

    def check_logits(self, logits: Tensor) -> None:
        self._compare(-1, logits, "in the logits")

    def _check_layer(self, layer: int, x: Tensor) -> None:
        x[0] = self._compare(layer, x[0], f"at layer {layer}")

    def _compare(self, index: int, actual: Tensor, location: str) -> Tensor:
        if not (error := self._reference.measure_error(index, actual, self._rows)) <= 1:
            raise UnsupportedModelError(
                f"the fast path's {self._operation} differs from transformers {location}, "
                f"by {error:.3g} times the tolerance"
            )
        return self._reference.outputs[index][self._rows]


def check_packed_backend(backend: PackedBackend, reference: Reference) -> None:
    """Raise `UnsupportedModelError` if capture, prefill or decoding differs from the reference."""
    sequences = [tuple(sequence) for sequence in reference.tokens.tolist()]
    tree = PrefixTree.from_sequences(sequences)
    comparison = _Comparison(reference, tree.sequence_indices * len(sequences[0]) + tree.positions, "capture")
    comparison.check_logits(backend.compute_logits(backend.forward_tree(tree, comparison.hooks)))
    page_size = backend.page_size
    try:
        backend.page_size = _get_page_size(backend.device)
        _check_decoding(backend, reference)
    finally:
        backend.page_size = page_size


def _check_decoding(backend: PackedBackend, reference: Reference) -> None:
    """Check prefill and two decode steps, with cached lengths before, at and after page boundaries."""
    length, size = reference.tokens.shape[1], backend.page_size
    cached_lengths = sorted({1, 3, size - 1, size, size + 2, 2 * size - 1, 2 * size, length - 2})
    cases = [(0, n) for n in cached_lengths] + [(1, n) for n in cached_lengths if n > length // 2]
    prefixes = [tuple(reference.tokens[sequence, :position].tolist()) for sequence, position in cases]
    sequence_indices, positions = np.array(cases).T
    slots, page_table = np.arange(1, len(cases) + 1), np.arange(1, 3 * len(cases) + 1).reshape(-1, 3)
    cache, tree = PagedKVCache(backend, page_table.size + 1, len(slots) + 1), PrefixTree.from_sequences(prefixes)
    cache.clear_state(0)
    prefill_rows = sequence_indices[tree.sequence_indices] * length + tree.positions

    def run_prefill() -> None:
        hooks = _Comparison(reference, prefill_rows, "prefill").hooks
        cache.prefill(prefixes, page_table.tolist(), slots.tolist(), lambda _: hooks)

    def run_decode(hooks: Hooks, inputs: Tensor) -> Tensor:
        tokens, token_positions, state_slots = inputs[:, :3].T.contiguous()
        return cache.decode(tokens, token_positions, state_slots, inputs[:, 3:], hooks)

    def build_inputs(step: int) -> np.ndarray:
        tokens = reference.tokens.cpu().numpy()[sequence_indices, positions + step]
        return np.column_stack([tokens, positions + step, slots, page_table])

    run_prefill()
    for step in range(2):
        comparison = _Comparison(reference, sequence_indices * length + positions + step, "decoding")
        comparison.check_logits(run_decode(comparison.hooks, upload(build_inputs(step), backend.device)))
    if backend.use_graphs and (reason := _check_graph(backend, reference, run_prefill, run_decode, build_inputs(0))):
        warnings.warn(f"sampling will be slower, since it runs without CUDA graphs: {reason}", stacklevel=1)
        backend.use_graphs = False


def _check_graph(
    backend: PackedBackend,
    reference: Reference,
    run_prefill: Callable[[], None],
    run_decode: Callable[[Hooks, Tensor], Tensor],
    inputs: np.ndarray,
) -> str | None:
    """Return None if a CUDA graph reproduces the decode step on `inputs`, and otherwise the reason why it does not."""
    padded, sync_mode = upload(pad_rows(inputs), backend.device), torch.cuda.get_sync_debug_mode()
    try:
        run_prefill()
        # Recording a step that waits for the device would fail halfway and leave the stream unusable.
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error")
        try:
            expected = run_decode({}, padded)[: len(inputs)]
        finally:
            torch.cuda.set_sync_debug_mode(sync_mode)
        run_prefill()
        actual = CudaGraphRunner(partial(run_decode, {}), backend.device)(pad_rows(inputs))[: len(inputs)]
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return get_first_line(error)
    is_equal = _compute_relative_errors(actual, expected).quantile(reference.quantile) <= reference.tolerances[-1].min()
    return None if is_equal else "a replayed graph's logits differ from those computed without a graph"
