"""Connects transformers' attention, mask and cache interfaces to the packed pass that is running."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from .attention_spec import AttentionMask, AttentionSpec, build_attention_spec, identify_mask
from .errors import UnsupportedModelError

ATTENTION_IMPLEMENTATION = "layertap"

Attend = Callable[[int, AttentionSpec, Tensor, Tensor, Tensor], Tensor]
"""Maps an attention call's index and spec, and query, key and value [tokens, heads, dim], to [tokens, heads, dim]."""
Recur = Callable[[int, Tensor], Tensor]
"""Maps a recurrent layer's index and its input [tokens, width] to its output [tokens, width]."""


@dataclass
class ForwardContext:
    """Supplies attention and recurrence, the only operations of a packed forward pass that mix tokens."""

    attention_specs: list[AttentionSpec]
    attend: Attend
    recur: Recur
    is_tracing: bool = False
    """Whether this pass fills `attention_specs`."""
    attention_calls: int = 0


current_context: ContextVar[ForwardContext | None] = ContextVar("current_context", default=None)


@dataclass(frozen=True)
class _PositionOffsets:
    """Returned by `get_seq_length`, so that Llama 4's `arange(tokens) + length` evaluates to `positions`."""

    positions: Tensor

    def __radd__(self, indices: Tensor) -> Tensor:
        return indices + self.positions.to(indices.device) - torch.arange(len(self.positions), device=indices.device)


class PassThroughCache:
    """Replaces transformers' cache, since the keys and values are stored by `ForwardContext.attend`."""

    is_compileable = False

    def __init__(self, positions: Tensor) -> None:
        self._positions = positions

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key, value

    def get_seq_length(self, *_: Any) -> _PositionOffsets:
        return _PositionOffsets(self._positions)

    def get_query_offset(self, *_: Any, **__: Any) -> int:
        return 0

    def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        return len(self._positions), 0


@dataclass(frozen=True)
class _TracedMask:
    """A placeholder for the mask tensor of an attention call. Gemma 4 slices it, with no effect."""

    mask: AttentionMask

    def __getitem__(self, _: Any) -> "_TracedMask":
        return self


def _get_context() -> ForwardContext:
    context = current_context.get()
    assert context is not None
    return context


def _run_attention(_: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **arguments: Any) -> Any:
    context = _get_context()
    index, context.attention_calls = context.attention_calls, context.attention_calls + 1
    if context.is_tracing:
        if not isinstance(attention_mask, _TracedMask) or arguments.pop("is_causal", None) is False:
            raise UnsupportedModelError("it builds its own attention mask")
        context.attention_specs.append(build_attention_spec(query, key, value, attention_mask.mask, **arguments))
    query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
    return context.attend(index, context.attention_specs[index], query, key, value)[None], None


def _build_mask(
    mask_function: Callable[..., Tensor], device: torch.device, local_size: int | None = None, **_: Any
) -> Any:
    return _TracedMask(identify_mask(mask_function, local_size, device)) if _get_context().is_tracing else None


AttentionInterface.register(ATTENTION_IMPLEMENTATION, _run_attention)
AttentionMaskInterface.register(ATTENTION_IMPLEMENTATION, _build_mask)
