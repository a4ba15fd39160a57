"""The parameters of an attention call, read from the arguments that transformers passes to its attention function."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .errors import UnsupportedModelError

UNBOUNDED = 2**30
# `sliding_window` is ignored because the mask encodes it too, and transformers' eager attention follows the mask.
_IGNORED_ARGUMENTS = {"position_ids", "cache_position", "use_cache", "return_dict", "sliding_window"}


class AttentionMask(NamedTuple):
    """A causal mask. A query attends to the last `window` positions within its chunk of `chunk_size` positions."""

    window: int = UNBOUNDED
    chunk_size: int = UNBOUNDED

    def is_visible(self, query_positions: Any, key_positions: Any) -> Any:
        """Evaluate the mask on broadcastable integer arrays or tensors."""
        distances = query_positions - key_positions
        return (distances >= 0) & (distances < self.window) & (distances <= query_positions % self.chunk_size)

    def limit_to(self, length: int) -> "AttentionMask":
        """Return this mask with its finite bounds lowered to at most `length`."""
        return AttentionMask(*(size if size == UNBOUNDED else min(size, length) for size in self))


@dataclass(frozen=True)
class AttentionSpec:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    value_dim: int
    scale: float
    mask: AttentionMask
    softcap: float | None
    sinks: Tensor | None
    """float32 [num_heads]: each head's attention sink, an extra softmax logit that has no value vector."""
    dtype: torch.dtype
    device: torch.device

    @property
    def group_size(self) -> int:
        return self.num_heads // self.num_kv_heads

    def get_signature(self) -> tuple["AttentionSpec", bool]:
        """Return a key that is equal for layers that run the same kernel."""
        return replace(self, sinks=None, scale=1.0), self.sinks is None


def identify_mask(mask_function: Callable[..., Tensor], local_size: int | None, device: torch.device) -> AttentionMask:
    """Return the causal, sliding or chunked mask that equals `mask_function` near multiples of `local_size`."""
    size = local_size or 2**16
    positions = (torch.arange(4, device=device)[:, None] * size + torch.arange(-3, 4, device=device)).flatten()
    positions = positions[positions >= 0]
    queries, keys = positions[:, None], positions[None, :]
    actual = mask_function(positions.new_zeros(1, 1), positions.new_zeros(1, 1), queries, keys)
    for mask in (AttentionMask(), AttentionMask(window=size), AttentionMask(chunk_size=size)):
        if torch.equal(mask.is_visible(queries, keys), actual):
            return mask
    raise UnsupportedModelError("the model's attention mask is not causal, sliding or chunked")


def build_attention_spec(
    query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask, **arguments: Any
) -> AttentionSpec:
    """Describe an attention call on [1, heads, tokens, dim] tensors. Raise if it has an unsupported argument."""
    scale, softcap, sinks = (arguments.pop(name, None) for name in ("scaling", "softcap", "s_aux"))
    for name, argument in arguments.items():
        if name not in _IGNORED_ARGUMENTS and (isinstance(argument, Tensor) or argument):
            raise UnsupportedModelError(f"the fast path does not implement the attention argument {name}")
    return AttentionSpec(
        num_heads=query.shape[1],
        num_kv_heads=key.shape[1],
        head_dim=query.shape[3],
        value_dim=value.shape[3],
        scale=query.shape[3] ** -0.5 if scale is None else float(scale),
        mask=mask,
        softcap=softcap,
        sinks=None if sinks is None else sinks.flatten().float(),
        dtype=query.dtype,
        device=query.device,
    )
