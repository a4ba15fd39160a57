"""Preallocated state of running sequences: keys and values in shareable pages, and recurrent states in slots."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from .attention_spec import AttentionSpec
from .memory import allocate, upload
from .packed_backend import PackedBackend
from .prefix_tree import PrefixTree
from .recurrent import group_by_length
from .sites import Hooks

_COPY_BYTES = 2**27
"""The maximum size of the temporary tensor that copying pages or recurrent states allocates on a GPU."""

_Layout = tuple[tuple[int, ...], torch.dtype, torch.device]


class PagedKVCache:
    """Position t of a sequence is at offset t % page_size of page page_table[t // page_size]."""

    def __init__(self, backend: PackedBackend, page_count: int, slot_count: int) -> None:
        self._backend, self._attention = backend, backend.attention
        layouts = _get_page_layouts(backend)
        # Layers with the same layout share an array, so that copying a page takes few kernel launches.
        self._arrays = {
            (shape, dtype, device): allocate((layer_count, page_count, *shape), dtype, device)
            for (shape, dtype, device), layer_count in Counter(x for layer in layouts for x in layer).items()
        }
        views = {layout: iter(array) for layout, array in self._arrays.items()}
        self.pages = [[next(views[layout]) for layout in layer] for layer in layouts]
        """For each attention call of a forward pass, its key pages and its value pages."""
        self._states = [
            [allocate((slot_count, *state.shape), state.dtype, state.device) for state in layer.state_templates]
            for layer in backend.recurrent_layers
        ]

    @staticmethod
    def count_page_bytes(backend: PackedBackend) -> Counter[torch.device]:
        sizes: Counter[torch.device] = Counter()
        for shape, dtype, device in (layout for layer in _get_page_layouts(backend) for layout in layer):
            sizes[device] += math.prod(shape) * dtype.itemsize
        return sizes

    @staticmethod
    def count_slot_bytes(backend: PackedBackend) -> Counter[torch.device]:
        sizes: Counter[torch.device] = Counter()
        for state in (state for layer in backend.recurrent_layers for state in layer.state_templates):
            sizes[state.device] += state.nbytes
        return sizes

    def prefill(
        self,
        sequences: Sequence[tuple[int, ...]],
        page_tables: Sequence[Sequence[int]],
        slots: Sequence[int],
        build_hooks: Callable[[PrefixTree], Hooks],
    ) -> None:
        """Store each non-empty sequence's keys and values in its pages, and its recurrent states in its slot."""
        backend, size, tree = self._backend, self._backend.page_size, PrefixTree.from_sequences(sequences)
        token_slots = [
            (np.array(table)[:, None] * size + np.arange(size)).ravel()[: len(sequence)]
            for sequence, table in zip(sequences, page_tables, strict=True)
        ]
        tokens, positions, nodes, targets = (
            upload(x, backend.device) for x in (tree.tokens, tree.positions, tree.paths, np.concatenate(token_slots))
        )
        attend_in_tree = self._attention.build_tree_attention(tree)

        def attend(index: int, spec: AttentionSpec, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            sources = nodes.to(spec.device)
            self._attention.write_pages(self.pages[index], targets.to(spec.device), key[sources], value[sources])
            return attend_in_tree(index, spec, query, key, value)

        def recur(index: int, x: Tensor) -> Tensor:
            output = torch.empty_like(x)
            # Batch only sequences of equal length, because padding tokens would change the final recurrent state.
            for group, offsets in group_by_length(tree.starts, 1):
                sources, group_slots = upload(tree.paths[offsets], x.device), upload(np.array(slots)[group], x.device)
                output[sources], states = backend.recurrent_layers[index].run_prefill(x[sources], backend.plain.config)
                for array, state in zip(self._states[index], states, strict=True):
                    array[group_slots] = state
            return output

        backend.forward(tokens, positions, attend, recur, build_hooks(tree), last_layer=len(backend.plain.blocks))

    def decode(self, tokens: Tensor, positions: Tensor, slots: Tensor, page_table: Tensor, hooks: Hooks) -> Tensor:
        """Append one token to each row, and return the logits [rows, vocabulary] that follow."""
        backend, size = self._backend, self._backend.page_size
        targets = page_table.gather(1, positions[:, None] // size)[:, 0] * size + positions % size
        attend_in_pages = self._attention.build_paged_attention(self.pages, positions, page_table, size)

        def attend(index: int, spec: AttentionSpec, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            self._attention.write_pages(self.pages[index], targets.to(spec.device), key, value)
            return attend_in_pages(index, spec, query, key, value)

        def recur(index: int, x: Tensor) -> Tensor:
            arrays, rows = self._states[index], slots.to(x.device)
            output, states = backend.recurrent_layers[index].run_decode(x[:, None], [array[rows] for array in arrays])
            for array, state in zip(arrays, states, strict=True):
                array[rows] = state
            return output[:, 0]

        return backend.compute_logits(backend.forward(tokens, positions, attend, recur, hooks))

    def copy_pages(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for array in self._arrays.values():
            _copy_rows(array.transpose(0, 1), sources, targets)

    def copy_states(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for array in (array for layer in self._states for array in layer):
            _copy_rows(array, sources, targets)

    def clear_state(self, slot: int) -> None:
        for array in (array for layer in self._states for array in layer):
            array[slot].zero_()


def _get_page_layouts(backend: PackedBackend) -> list[list[_Layout]]:
    get_layouts = backend.attention.get_page_layouts
    return [
        [(shape, dtype, spec.device) for shape, dtype in get_layouts(spec, backend.page_size)]
        for spec in backend.attention_specs
    ]


def _copy_rows(array: Tensor, sources: Sequence[int], targets: Sequence[int]) -> None:
    if array.is_cpu:
        for source, target in zip(sources, targets, strict=True):
            array[target] = array[source]
    elif sources:
        for source, target in upload(np.array([sources, targets]), array.device).split(
            max(_COPY_BYTES // array[0].nbytes, 1), dim=1
        ):
            array[target] = array[source]
