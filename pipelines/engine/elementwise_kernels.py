# ty: ignore[invalid-argument-type]  # Triton's stubs reject every call of one kernel function from another.
"""Triton kernels that replace several elementwise passes of a transformers module with one."""

# Triton evaluates the annotations of a kernel, so only `tl.constexpr` parameters are annotated.
# ruff: noqa: ANN001, ANN202

import triton
import triton.language as tl
from torch import Tensor

from .kernel_launch import launch_kernel

_BLOCK_SIZE = 1024
_BLOCK_HEADS = 8


def apply_gated_activation(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """Return activation(gate) * up for [..., width] tensors. `activation` is "silu" or "gelu_tanh"."""
    output, width = gate.new_empty(gate.shape), gate.shape[-1]
    gate, up = gate.reshape(-1, width), up.reshape(-1, width)
    grid = (len(gate) * triton.cdiv(width, _BLOCK_SIZE),)
    arguments = gate, up, output, gate.stride(0), up.stride(0)
    launch_kernel(_gated_activation_kernel, grid, *arguments, width, activation == "gelu_tanh", _BLOCK_SIZE)
    return output


@triton.jit
def _gated_activation_kernel(
    gate, up, output, gate_stride, up_stride, WIDTH: tl.constexpr, IS_GELU: tl.constexpr, BLOCK_SIZE: tl.constexpr
):
    block_count = tl.cdiv(WIDTH, BLOCK_SIZE)
    token = (tl.program_id(0) // block_count).to(tl.int64)
    columns = tl.program_id(0) % block_count * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    x = tl.load(gate + token * gate_stride + columns, columns < WIDTH).to(tl.float32)
    y = tl.load(up + token * up_stride + columns, columns < WIDTH).to(tl.float32)
    # (1 + tanh(z)) / 2 is sigmoid(2z), and the constant is 2 * sqrt(2 / pi).
    logit = 1.5957691216057308 * (x + 0.044715 * x * x * x) if IS_GELU else x
    tl.store(output + token * WIDTH + columns, x * tl.sigmoid(logit) * y, columns < WIDTH)


def apply_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    """Rotate the first `rotary_dim` columns of x [tokens, heads, dim] in place. cos and sin: [tokens, rotary_dim]."""
    (token_count, head_count, _), half = x.shape, cos.shape[1] // 2
    grid = token_count, triton.cdiv(head_count, _BLOCK_HEADS)
    arguments = x, cos.contiguous(), sin.contiguous(), *x.stride()[:2]
    launch_kernel(_rotary_kernel, grid, *arguments, head_count, half, _BLOCK_HEADS, triton.next_power_of_2(half))


@triton.jit
def _rotary_kernel(
    x,
    cos,
    sin,
    token_stride,
    head_stride,
    NUM_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    heads, dims = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None], tl.arange(0, BLOCK_D)[None, :]
    mask = (heads < NUM_HEADS) & (dims < HALF)
    cos += token * 2 * HALF + dims
    sin += token * 2 * HALF + dims
    x += token * token_stride + heads.to(tl.int64) * head_stride + dims
    first, second = tl.load(x, mask).to(tl.float32), tl.load(x + HALF, mask).to(tl.float32)
    tl.store(x, first * tl.load(cos, dims < HALF) - second * tl.load(sin, dims < HALF), mask)
    tl.store(x + HALF, second * tl.load(cos + HALF, dims < HALF) + first * tl.load(sin + HALF, dims < HALF), mask)
