"""Attention in plain torch, for CPUs and for GPUs that Triton does not support. `kernels` has the same interface."""

from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .attention_spec import AttentionMask, AttentionSpec
from .forward_context import Attend
from .logits import LOG2_E
from .memory import upload
from .prefix_tree import PrefixTree

_TILE_SIZE = 64


def build_tree_attention(tree: PrefixTree) -> Attend:
    """Return an `Attend` in which each node of `tree` attends to itself and its ancestors."""

    @cache
    def get_tiles(mask: AttentionMask, device: torch.device) -> list[tuple[Tensor, Tensor]]:
        tiles = (_build_tile(tree, start, mask) for start in range(0, len(tree.tokens), _TILE_SIZE))
        return [(upload(nodes, device), upload(visible, device)) for nodes, visible in tiles]

    def attend(_: int, spec: AttentionSpec, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        tiles = zip(query.split(_TILE_SIZE), get_tiles(spec.mask, query.device), strict=True)
        return torch.cat(
            [
                compute_masked_attention(spec, tile, key.index_select(0, nodes), value.index_select(0, nodes), visible)
                for tile, (nodes, visible) in tiles
            ]
        )

    return attend


def _build_tile(tree: PrefixTree, start: int, mask: AttentionMask) -> tuple[np.ndarray, np.ndarray]:
    """Return the key nodes for the query nodes from `start` on, and the visibility [queries, keys]."""
    queries = np.arange(start, min(start + _TILE_SIZE, len(tree.tokens)))
    offsets, positions = tree.starts[tree.sequence_indices[queries], None], tree.positions[queries, None]
    # In depth-first order, an ancestor from before the tile is an ancestor of the tile's first node.
    earliest = max(positions.min() - min(mask) + 1, 0)
    keys = np.concatenate([tree.paths[offsets[0, 0] + earliest : offsets[0, 0] + positions[0, 0]], queries])
    is_ancestor = tree.paths[offsets + np.minimum(tree.positions[keys], positions)] == keys
    return keys, is_ancestor & mask.is_visible(positions, tree.positions[keys])


def compute_masked_attention(spec: AttentionSpec, query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> Tensor:
    """Attend in float32. The tensors are [tokens, heads, dim], and `visible` is bool [queries, keys]."""
    q, k, v = (x.transpose(0, 1)[None].float() for x in (query, key, value))
    if spec.softcap or spec.sinks is not None:
        scores = (q.unflatten(1, (spec.num_kv_heads, -1)) @ k[:, :, None].mT).mul_(spec.scale)
        scores = _apply_softcap(scores, spec).masked_fill_(~visible, -torch.inf)
        output = (scores.softmax(-1) @ v[:, :, None]).flatten(1, 2)
        if spec.sinks is not None:
            output *= (scores.logsumexp(-1, keepdim=True).flatten(1, 2) - spec.sinks[:, None, None]).sigmoid()
    else:
        output = functional.scaled_dot_product_attention(q, k, v, visible, scale=spec.scale, enable_gqa=True)
    return output[0].transpose(0, 1).to(query.dtype)


def _apply_softcap(scores: Tensor, spec: AttentionSpec) -> Tensor:
    return scores.div_(spec.softcap).tanh_().mul_(spec.softcap) if spec.softcap else scores


def get_page_layouts(spec: AttentionSpec, page_size: int) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """Return the shape and dtype of one page of keys and of values."""
    # Scores take the keys' dtype, and half precision is too coarse for large scores.
    return [
        ((spec.num_kv_heads, spec.head_dim, page_size), torch.float32),
        ((spec.num_kv_heads, page_size, spec.value_dim), spec.dtype),
    ]


def write_pages(pages: list[Tensor], slots: Tensor, key: Tensor, value: Tensor) -> None:
    """Store key and value [tokens, heads, dim] at `slots`, each of which is page * page_size + offset."""
    keys, values = pages
    page_indices, offsets = slots // keys.shape[3], slots % keys.shape[3]
    # Attention reads whole pages, and masking does not remove uninitialized NaNs, so the first write zeroes a page.
    if len(new_pages := page_indices[offsets == 0]):
        keys[new_pages], values[new_pages] = 0, 0
    keys[page_indices, :, :, offsets] = key.float()
    values[page_indices, :, offsets] = value


def build_paged_attention(pages: list[list[Tensor]], positions: Tensor, page_table: Tensor, page_size: int) -> Attend:
    """Build decode attention, with one query per row. `embedding_bag` computes both matmuls without copying pages."""

    @cache
    def get_pages(mask: AttentionMask, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """Return the row, the index and the additive mask [1, page_size] of every page that a query sees."""
        key_positions = torch.arange(page_table.shape[1] * page_size, device=positions.device).view(-1, page_size)
        visible = mask.is_visible(positions[:, None, None], key_positions)
        rows, columns = visible.any(2).nonzero().T
        bias = torch.where(visible[rows, columns, None], 0.0, -torch.inf)
        return rows.to(device), page_table[rows, columns].to(device), bias.to(device)

    @cache
    def get_bags(mask: AttentionMask, device: torch.device, num_heads: int, num_kv_heads: int, size: int) -> Tensor:
        """Return `embedding_bag` indices [visible pages * num_heads, size] into the flattened key or value pages."""
        kv_heads = torch.arange(num_heads, device=device) // (num_heads // num_kv_heads)
        tiles = (get_pages(mask, device)[1][:, None] * num_kv_heads + kv_heads).view(-1, 1).int()
        return tiles * size + torch.arange(size, dtype=torch.int32, device=device)

    def multiply_pages(spec: AttentionSpec, array: Tensor, weights: Tensor) -> Tensor:
        bags = get_bags(spec.mask, spec.device, spec.num_heads, spec.num_kv_heads, array.shape[2])
        flat_weights = weights.reshape(bags.shape).to(array.dtype)
        sums = functional.embedding_bag(bags, array.flatten(0, 2), mode="sum", per_sample_weights=flat_weights)
        return sums.view(*weights.shape[:2], -1).float()

    def attend(index: int, spec: AttentionSpec, query: Tensor, *_: Tensor) -> Tensor:
        (keys, values), (rows, _page_indices, bias) = pages[index], get_pages(spec.mask, spec.device)
        scores = _apply_softcap(multiply_pages(spec, keys, (query.float() * spec.scale).index_select(0, rows)), spec)
        scores += bias
        sinks = scores.new_full((), -torch.inf) if spec.sinks is None else spec.sinks
        maxima = sinks.expand(query.shape[:2]).clone(memory_format=torch.contiguous_format)
        maxima.scatter_reduce_(0, rows[:, None].expand(-1, spec.num_heads), scores.amax(2), "amax")
        weights = scores.sub_(maxima[rows, :, None]).mul_(LOG2_E).exp2_()
        # Normalizing first keeps a page's sum within float16's range.
        weights /= (sinks - maxima).exp_().index_add_(0, rows, weights.sum(2))[rows, :, None]
        output = scores.new_zeros(*query.shape[:2], spec.value_dim)
        return output.index_add_(0, rows, multiply_pages(spec, values, weights)).to(query.dtype)

    return attend
