"""Runs the recurrent layers of hybrid models (linear attention, convolutions, state spaces) on packed tokens."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache

from .forward_context import PassThroughCache, Recur, current_context
from .memory import upload
from .sites import get_hidden_states
from .transformers_backend import TransformersBackend

_STATE_ATTRIBUTES = ("conv_states", "recurrent_states")
_MAX_PADDING_RATIO = 1.25
_MAX_GROUP_TOKENS = 8192
"""The maximum of batch * length in one call of a recurrent layer. A longer sequence runs alone."""


class RecurrentLayer:
    """Wraps a module that keeps its state in a layer of transformers' cache. The module gets one sequence per row."""

    def __init__(self, index: int, module: nn.Module, cache: Any, cache_index: int) -> None:
        self._index, self._cache, self._cache_index = index, cache, cache_index
        self._forward, module.forward = module.forward, self._intercept
        self._args: tuple[Any, ...] = ()
        self._kwargs: dict[str, Any] = {}
        self._extra_outputs: tuple[None, ...] | None = None
        self.state_templates = [state[0] for state in self._get_states(cache)]
        """The state tensors of one sequence, which give the shapes, dtypes and devices to allocate."""

    def run_stateless(self, x: Tensor) -> Tensor:
        """Map whole sequences [batch, length, width] to outputs of the same shape."""
        return self._call(x, None)

    def run_prefill(self, x: Tensor, config: Any) -> tuple[Tensor, list[Tensor]]:
        """Like `run_stateless`, and also return the states after the last token."""
        cache = DynamicCache(config=config)
        return self._call(x, cache), self._get_states(cache)

    def run_decode(self, x: Tensor, states: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Advance `states` by one token x [batch, 1, width]."""
        cache, remaining = copy.copy(self._cache), iter(states)
        cache.layers = list(cache.layers)
        cache.layers[self._cache_index] = layer = copy.copy(cache.layers[self._cache_index])
        for name in _STATE_ATTRIBUTES:
            setattr(layer, name, {k: None if v is None else next(remaining) for k, v in getattr(layer, name).items()})
        return self._call(x, cache), self._get_states(cache)

    def _get_states(self, cache: Any) -> list[Tensor]:
        layer = cache.layers[self._cache_index]
        return [state for name in _STATE_ATTRIBUTES for state in getattr(layer, name).values() if state is not None]

    def _intercept(self, *args: Any, **kwargs: Any) -> Any:
        if (context := current_context.get()) is None:
            return self._forward(*args, **kwargs)
        self._args, self._kwargs = args, kwargs
        try:
            output = context.recur(self._index, (args[0] if args else kwargs["hidden_states"])[0])[None]
        finally:
            self._args, self._kwargs = (), {}
        return output if self._extra_outputs is None else (output, *self._extra_outputs)

    def _call(self, x: Tensor, cache: Any) -> Tensor:
        """Repeat the intercepted call on `x` and `cache`, without the masks and positions of the packed row."""

        def convert_argument(argument: Any) -> Any:
            if isinstance(argument, PassThroughCache):
                return cache
            return None if isinstance(argument, Tensor | tuple) else argument

        args = [x, *map(convert_argument, self._args[1:])] if self._args else []
        kwargs = {name: x if name == "hidden_states" else convert_argument(v) for name, v in self._kwargs.items()}
        output = self._forward(*args, **kwargs)
        self._extra_outputs = None if isinstance(output, Tensor) else (None,) * (len(output) - 1)
        return get_hidden_states(output)


def find_recurrent_layers(backend: TransformersBackend, tokens: Tensor) -> list[RecurrentLayer]:
    """Run tokens [1, length], and wrap each child of a block that initializes a recurrent state in the cache."""
    cache, modules = DynamicCache(config=backend.module.config), {}

    def record_new_states(module: nn.Module, *_: Any) -> None:
        for cache_index, layer in enumerate(cache.layers):
            states = (state for name in _STATE_ATTRIBUTES for state in getattr(layer, name, {}).values())
            if cache_index not in modules and any(state is not None for state in states):
                modules[cache_index] = module

    with ExitStack() as handles:
        if any(hasattr(layer, _STATE_ATTRIBUTES[0]) for layer in cache.layers):
            for child in (child for block in backend.blocks for child in block.children()):
                handles.enter_context(child.register_forward_hook(record_new_states))
        backend.forward(tokens, {}, cache=cache, use_cache=True)
    return [RecurrentLayer(i, module, cache, cache_index) for i, (cache_index, module) in enumerate(modules.items())]


def group_by_length(starts: Sequence[int] | np.ndarray, max_ratio: float) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Group the sequences at offsets `starts[:-1]`, so that longest / shortest <= `max_ratio` in each group.

    Yields each group's sequence indices [batch] and token offsets [batch, length], with -1 as right padding.
    """
    offsets, lengths = np.asarray(starts), np.diff(starts)
    remaining = np.argsort(-lengths, kind="stable")
    while len(remaining):
        steps = np.arange(int(lengths[remaining[0]]))
        count = min(int((lengths[remaining] * max_ratio >= len(steps)).sum()), max(_MAX_GROUP_TOKENS // len(steps), 1))
        group, remaining = np.split(remaining, [count])
        yield group, np.where(steps < lengths[group, None], offsets[group, None] + steps, -1)


def build_stateless_recur(
    layers: Sequence[RecurrentLayer], paths: np.ndarray, starts: Sequence[int] | np.ndarray
) -> Recur:
    """Return a `Recur` over a prefix tree, whose `paths` list the node of every token of every sequence."""
    groups = [offsets for _, offsets in group_by_length(starts, _MAX_PADDING_RATIO)] if layers else []

    def recur(index: int, x: Tensor) -> Tensor:
        output = torch.empty_like(x)
        for offsets in groups:
            # Right padding cannot affect earlier tokens. A shared node takes its first occurrence's output.
            nodes, first_indices = np.unique(paths[offsets[offsets >= 0]], return_index=True)
            sources = upload(np.flatnonzero(offsets >= 0)[first_indices], x.device)
            result = layers[index].run_stateless(x[upload(paths[offsets], x.device)])
            output[upload(nodes, x.device)] = result.flatten(0, 1)[sources]
        return output

    return recur
