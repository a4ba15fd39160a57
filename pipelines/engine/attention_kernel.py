# ty: ignore[invalid-argument-type]  # Triton's stubs reject every call of one kernel function from another.
"""Attention over a prefix tree or a paged KV cache, as one Triton kernel. `torch_attention` has the same interface."""

# Triton evaluates the annotations of a kernel, so only `tl.constexpr` parameters are annotated.
# ruff: noqa: ANN001, ANN202

from functools import cache

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from .attention_spec import AttentionSpec
from .forward_context import Attend
from .kernel_launch import launch_kernel
from .memory import upload
from .prefix_tree import PrefixTree

_TILE_BYTES = 16384
"""The target size of a key tile. With query and value tiles and num_stages=2, it fits in GPU shared memory."""


def build_tree_attention(tree: PrefixTree) -> Attend:
    """Build attention over `tree`. The kernel reads each sequence's path of nodes as a page table with page_size=1."""
    branch_offsets = np.arange(len(tree.tokens)) - np.searchsorted(tree.sequence_indices, tree.sequence_indices)

    @cache
    def get_metadata(segment_length: int, device: torch.device) -> tuple[Tensor, Tensor]:
        starts = np.flatnonzero(branch_offsets % segment_length == 0)
        counts = np.diff(starts, append=len(tree.tokens))
        segments = np.stack([starts, counts, tree.starts[tree.sequence_indices[starts]], tree.positions[starts]], 1)
        return upload(segments, device), upload(tree.paths, device)

    def attend(_: int, spec: AttentionSpec, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        block_m = max(min(2 * _count_tile_rows(spec), 128), triton.next_power_of_2(spec.group_size))
        segments, paths = get_metadata(block_m // spec.group_size, query.device)
        return _run_attention(spec, query, key, value, segments, paths, 1, block_m)

    return attend


def get_page_layouts(spec: AttentionSpec, page_size: int) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """Return the shape and dtype of one page of keys and of values."""
    return [((page_size, spec.num_kv_heads, dim), spec.dtype) for dim in (spec.head_dim, spec.value_dim)]


def write_pages(pages: list[Tensor], slots: Tensor, key: Tensor, value: Tensor) -> None:
    """Store key and value [tokens, heads, dim] at `slots`, each of which is page * page_size + offset."""
    for array, x in zip(pages, (key, value), strict=True):
        array.flatten(0, 1).index_copy_(0, slots, x)


def build_paged_attention(pages: list[list[Tensor]], positions: Tensor, page_table: Tensor, page_size: int) -> Attend:
    """Build decode attention, with one query per row of `page_table`."""
    rows = torch.arange(len(page_table), device=page_table.device)
    segments = torch.stack([rows, torch.ones_like(rows), rows * page_table.shape[1], positions], dim=1)
    get_metadata = cache(lambda device: (segments.to(device), page_table.to(device).contiguous()))

    def attend(index: int, spec: AttentionSpec, query: Tensor, *_: Tensor) -> Tensor:
        keys, values = (array.flatten(0, 1) for array in pages[index])
        block_m = max(16, triton.next_power_of_2(spec.group_size))
        return _run_attention(spec, query, keys, values, *get_metadata(query.device), page_size, block_m)

    return attend


def _pad_dim(dim: int) -> int:
    return max(16, triton.next_power_of_2(dim))


def _count_tile_rows(spec: AttentionSpec) -> int:
    return max(8, min(64, _TILE_BYTES // (_pad_dim(spec.head_dim) * spec.dtype.itemsize)))


def _run_attention(
    spec: AttentionSpec,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Tensor,
    page_table: Tensor,
    page_size: int,
    block_m: int,
) -> Tensor:
    """Launch the kernel on `segments`, each of which is a range of consecutive queries of one sequence.

    A row of `segments` is (first query's index, query count, offset into `page_table`, first query's position).
    """
    query, key, value = (x if x.stride(2) == 1 else x.contiguous() for x in (query, key, value))
    output = query.new_empty(len(query), spec.num_heads, spec.value_dim)
    tile_rows = _count_tile_rows(spec)
    launch_kernel(
        _attention_kernel,
        (len(segments) * spec.num_kv_heads,),
        *(query, key, value, output, spec.sinks, segments, page_table),
        *(stride for x in (query, key, value) for stride in x.stride()[:2]),
        *(spec.scale, *spec.mask),
        SOFTCAP=spec.softcap or 0.0,
        NUM_KV_HEADS=spec.num_kv_heads,
        GROUP_SIZE=spec.group_size,
        HEAD_DIM=spec.head_dim,
        VALUE_DIM=spec.value_dim,
        PAGE_SIZE=page_size,
        BLOCK_M=block_m,
        BLOCK_N=max(16, tile_rows),
        BLOCK_D=_pad_dim(spec.head_dim),
        BLOCK_V=_pad_dim(spec.value_dim),
        num_warps=8 if block_m * _pad_dim(spec.value_dim) > 8192 else 4,
        num_stages=2 if tile_rows >= 16 else 1,
    )
    return output


@triton.jit(do_not_specialize=["window", "chunk_size"])
def _attention_kernel(
    query,
    key,
    value,
    output,
    sinks,
    segments,
    page_table,
    query_stride,
    query_head_stride,
    key_stride,
    key_head_stride,
    value_stride,
    value_head_stride,
    scale,
    window,
    chunk_size,
    SOFTCAP: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_V: tl.constexpr,
):
    """Compute one segment for one KV head by online softmax. Its query heads share a tile, so keys are read once."""
    segment, kv_head = segments + 4 * (tl.program_id(0) // NUM_KV_HEADS), tl.program_id(0) % NUM_KV_HEADS
    count, first_position = tl.load(segment + 1).to(tl.int32), tl.load(segment + 3).to(tl.int32)
    page_table += tl.load(segment + 2)
    rows, dims, value_dims = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :], tl.arange(0, BLOCK_V)[None, :]
    tokens, heads = tl.load(segment) + rows // GROUP_SIZE, (kv_head * GROUP_SIZE + rows % GROUP_SIZE).to(tl.int64)
    positions = first_position + rows // GROUP_SIZE
    is_valid = (rows // GROUP_SIZE < count)[:, None]
    query += (tokens * query_stride + heads * query_head_stride)[:, None]
    q = tl.load(query + dims, is_valid & (dims < HEAD_DIM), 0.0)
    key += kv_head.to(tl.int64) * key_head_stride
    value += kv_head.to(tl.int64) * value_head_stride
    first_visible = tl.maximum(positions - window + 1, positions - positions % chunk_size)
    maxima, sums = tl.full([BLOCK_M], -1e30, tl.float32), tl.zeros([BLOCK_M], tl.float32)
    if sinks is not None:
        maxima, sums = tl.load(sinks + heads), sums + 1.0
    accumulator = tl.zeros([BLOCK_M, BLOCK_V], tl.float32)
    end = first_position + count
    for start in range(tl.min(first_visible, 0), end, BLOCK_N):
        key_positions = start + tl.arange(0, BLOCK_N)
        is_stored = key_positions < end
        slots = tl.load(page_table + key_positions // PAGE_SIZE, is_stored, 0) * PAGE_SIZE + key_positions % PAGE_SIZE
        k = tl.load(key + slots[:, None] * key_stride + dims, is_stored[:, None] & (dims < HEAD_DIM), 0.0)
        value_mask = is_stored[:, None] & (value_dims < VALUE_DIM)
        v = tl.load(value + slots[:, None] * value_stride + value_dims, value_mask, 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
        visible = (key_positions[None, :] <= positions[:, None]) & (key_positions[None, :] >= first_visible[:, None])
        scores = tl.where(visible, scores, float("-inf"))
        new_maxima = tl.maximum(maxima, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - new_maxima[:, None]), tl.exp(maxima - new_maxima)
        sums = sums * rescale + tl.sum(weights, 1)
        accumulator = tl.dot(weights.to(v.dtype), v, accumulator * rescale[:, None], input_precision="ieee")
        maxima = new_maxima
    output += ((tokens * (NUM_KV_HEADS * GROUP_SIZE) + heads) * VALUE_DIM)[:, None]
    tl.store(output + value_dims, accumulator / sums[:, None], is_valid & (value_dims < VALUE_DIM))
