# ty: ignore[invalid-argument-type]  # Triton's stubs reject every call of one kernel function from another.
"""The rejection sampling of `draw.py` as one Triton kernel, so that its retries need no host round trip."""

# Triton evaluates the annotations of a kernel, so only `tl.constexpr` parameters are annotated.
# ruff: noqa: ANN001, ANN202

import torch
import triton
import triton.language as tl
from torch import Tensor

from .draw import COUNTERS_PER_ROUND, GOLDEN, GROUP_SIZE, MIX_A, MIX_B
from .kernel_launch import launch_kernel

_GOLDEN, _MIX_A, _MIX_B = tl.constexpr(GOLDEN), tl.constexpr(MIX_A), tl.constexpr(MIX_B)
_GROUP_SIZE, _COUNTERS_PER_ROUND = tl.constexpr(GROUP_SIZE), tl.constexpr(COUNTERS_PER_ROUND)
_BLOCK_GROUPS = tl.constexpr(32)


def draw_tokens(logits: Tensor, keys: Tensor, temperature: float, top_p: float) -> Tensor:
    """Return a token per row of logits [rows, vocabulary], or -1 for a row whose maximum is not finite."""
    maxima = logits.amax(1)
    if temperature == 0:
        tokens = logits.argmax(1)
    else:
        tokens = torch.empty_like(keys)
        arguments = logits.contiguous(), maxima, keys, tokens, 1 / temperature, top_p, logits.shape[1]
        launch_kernel(_draw_kernel, (len(keys),), *arguments, num_warps=8)
    return torch.where(maxima.isfinite(), tokens, -1)


@triton.jit
def _draw_kernel(logits, maxima, keys, tokens, scale, top_p, VOCABULARY: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCABULARY
    maximum, key = tl.load(maxima + row).to(tl.float32), tl.load(keys + row).to(tl.uint64, bitcast=True)
    threshold, token, counter = tl.full([], float("-inf"), tl.float32), tl.full([], -1, tl.int32), 0
    mass, group = _sample_group(logits, maximum, scale, threshold, token, key, counter, VOCABULARY)
    limit, members = top_p * mass, tl.arange(0, _GROUP_SIZE)
    rejected = mass > 0
    while rejected:
        weights = _load_weights(logits, group * _GROUP_SIZE + members, maximum, scale, threshold, token, VOCABULARY)
        token = group * _GROUP_SIZE + tl.argmax(weights / _draw_exponentials(key, members + counter), 0)
        threshold = tl.load(logits + token).to(tl.float32)
        counter += _COUNTERS_PER_ROUND
        mass, group = _sample_group(logits, maximum, scale, threshold, token, key, counter, VOCABULARY)
        rejected = (mass >= limit) & (mass > 0) & (top_p < 1)
    tl.store(tokens + row, token)


@triton.jit
def _sample_group(logits, maximum, scale, threshold, token, key, counter, VOCABULARY: tl.constexpr):
    """Return the mass of the tokens that outrank `token`, and a group sampled by mass (Gumbel-max trick)."""
    total, max_rates = tl.zeros([_BLOCK_GROUPS], tl.float32), tl.zeros([_BLOCK_GROUPS], tl.float32)
    best_groups = tl.zeros([_BLOCK_GROUPS], tl.int32)
    for start in range(0, tl.cdiv(VOCABULARY, _GROUP_SIZE), _BLOCK_GROUPS):
        groups = start + tl.arange(0, _BLOCK_GROUPS)
        ids = groups[:, None] * _GROUP_SIZE + tl.arange(0, _GROUP_SIZE)[None, :]
        masses = tl.sum(_load_weights(logits, ids, maximum, scale, threshold, token, VOCABULARY), 1)
        rates = masses / _draw_exponentials(key, groups + _GROUP_SIZE + counter)
        best_groups = tl.where(rates > max_rates, groups, best_groups)
        max_rates = tl.maximum(rates, max_rates)
        total += masses
    return tl.sum(total, 0), tl.max(tl.where(max_rates == tl.max(max_rates, 0), best_groups, 0), 0)


@triton.jit
def _load_weights(logits, ids, maximum, scale, threshold, token, VOCABULARY: tl.constexpr):
    x = tl.load(logits + ids, ids < VOCABULARY, float("-inf")).to(tl.float32)
    return tl.where((x > threshold) | ((x == threshold) & (ids > token)), tl.exp((x - maximum) * scale), 0.0)


@triton.jit
def _draw_exponentials(key, counters):
    x = key + (counters + 1).to(tl.uint64) * _GOLDEN
    x = (x ^ (x >> 30)) * _MIX_A
    x = (x ^ (x >> 27)) * _MIX_B
    bits = (x ^ (x >> 31)) >> 12
    return (-tl.log((bits.to(tl.float64) + 0.5) * 2.0**-52)).to(tl.float32)
