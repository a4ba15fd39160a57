"""Compares the engine's attention and kernels with dense torch code, on random inputs of a loaded model's shapes.

The inputs span several pages, tiles and windows. `self_check` runs the whole model, so its inputs must be shorter.
"""

from dataclasses import replace
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from . import torch_attention
from .attention_spec import AttentionSpec
from .draw import draw_tokens
from .elementwise_rewrites import ACTIVATIONS, apply_rotary
from .errors import UnsupportedModelError
from .memory import upload
from .packed_backend import PackedBackend
from .prefix_tree import PrefixTree

_SEQUENCES = [tuple(range(140)), (*range(70), *range(30))]
_MAX_WINDOW = 75


def check_operators(backend: PackedBackend, vocabulary: int) -> None:
    """Raise `UnsupportedModelError` if an operator differs from its reference."""
    for spec in {spec.get_signature(): spec for spec in backend.attention_specs}.values():
        _check_attention(backend, replace(spec, mask=spec.mask.limit_to(_MAX_WINDOW), scale=spec.head_dim**-0.5))
    if backend.kernels:
        dtype = backend.plain.module.get_input_embeddings().weight.dtype
        _check_elementwise_kernels(backend.kernels, dtype, backend.device)
        _check_draw_kernel(backend.kernels, vocabulary, dtype, backend.device)


def _generate_inputs(seed: int, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def _check_close(operator: str, actual: Tensor, expected: Tensor) -> None:
    difference = (actual.float() - expected.float()).flatten(1)
    error = float((difference.norm(dim=1) / expected.float().flatten(1).norm(dim=1)).max())
    if not error <= max(2 * torch.finfo(actual.dtype).eps, 1e-4):
        raise UnsupportedModelError(f"the {operator} differs from its reference (relative error {error:.2g})")


def _check_attention(backend: PackedBackend, spec: AttentionSpec) -> None:
    attention, size, device = backend.attention, backend.page_size, spec.device
    kind, tree = "kernel" if backend.kernels else "operator", PrefixTree.from_sequences(_SEQUENCES)
    shapes = (spec.num_heads, spec.head_dim), (spec.num_kv_heads, spec.head_dim), (spec.num_kv_heads, spec.value_dim)
    query, key, value = (_generate_inputs(i, (len(tree.tokens), *x), spec.dtype, device) for i, x in enumerate(shapes))
    actual = attention.build_tree_attention(tree)(0, spec, query, key, value)
    for path in upload(tree.paths, device).split([len(sequence) for sequence in _SEQUENCES]):
        positions = torch.arange(len(path), device=device)
        visible = spec.mask.is_visible(positions[:, None], positions)
        expected = torch_attention.compute_masked_attention(spec, query[path].float(), key[path], value[path], visible)
        _check_close(f"tree attention {kind}", actual[path], expected)

    # Store the first sequence, whose node indices equal its positions. Reversing its pages tests the page table.
    length = len(_SEQUENCES[0])
    page_table = np.arange(-(-length // size))[::-1]
    layouts = attention.get_page_layouts(spec, size)
    pages = [torch.full((len(page_table), *shape), torch.nan, dtype=dtype, device=device) for shape, dtype in layouts]
    slots = (page_table[:, None] * size + np.arange(size)).ravel()[:length]
    attention.write_pages(pages, upload(slots, device), key[:length], value[:length])
    positions = upload(np.array([0, size - 1, size, _MAX_WINDOW - 1, _MAX_WINDOW, length - 1]), device)
    attend = attention.build_paged_attention([pages], positions, upload(np.tile(page_table, (6, 1)), device), size)
    _check_close(f"paged attention {kind}", attend(0, spec, query[positions], key, value), actual[positions])


def _check_elementwise_kernels(kernels: ModuleType, dtype: torch.dtype, device: torch.device) -> None:
    gate, up = (3 * _generate_inputs(0, (3, 2 * 1040), dtype, device)).chunk(2, dim=1)
    for name, activation in ACTIVATIONS.items():
        _check_close(f"{name} kernel", kernels.apply_gated_activation(gate, up, name), activation(gate.float()) * up)
    x, (cos, sin) = _generate_inputs(1, (3, 10, 64), dtype, device), _generate_inputs(2, (2, 3, 48), dtype, device)
    expected = x.to(torch.float32, copy=True)
    apply_rotary(expected, cos.float(), sin.float())
    kernels.apply_rotary(x, cos, sin)
    _check_close("rotary kernel", x, expected)


def _check_draw_kernel(kernels: ModuleType, vocabulary: int, dtype: torch.dtype, device: torch.device) -> None:
    logits, keys = 2 * _generate_inputs(0, (16, vocabulary), dtype, device), torch.arange(16, device=device)
    actual, expected = (draw(logits, keys, 0.7, 0.6) for draw in (kernels.draw_tokens, draw_tokens))
    # One mismatch is allowed, since rounding can change a draw in which two tokens are nearly tied.
    if (mismatch_count := int((actual != expected).sum())) > 1:
        raise UnsupportedModelError(f"the sampling kernel differs from its reference in {mismatch_count} of 16 draws")
