"""The plain path's running batch: sequences of one prefix, in lockstep, on transformers' own cache."""

from collections import deque
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from torch import Tensor

from .draw import derive_keys
from .memory import start_download, upload
from .model import Model
from .prefix_tree import split_tags
from .requests import SelectTokens, SequenceState, SharedPrefix
from .sites import LOGITS, Hooks, chain_hooks
from .steering import SteeringTable

MAX_NUM_SEQS = 128


class PlainBatch:
    """Has the interface of `PagedBatch`. Hooks receive [sequences, positions, width] for the uncached positions."""

    can_run_ahead = False

    def __init__(
        self,
        model: Model,
        steering_table: SteeringTable,
        select_tokens: SelectTokens,
        max_length: int,
        max_num_seqs: int,
    ) -> None:
        self.sequences: list[SequenceState] = []
        self._backend, self._device, self._select_tokens = model.plain_backend, model.device, select_tokens
        self._steering_table = steering_table
        self._cache: Any = None
        row_bytes = 2 * model.n_layers * model.width * model.dtype.itemsize * max_length + 32 * model.vocabulary
        self.max_num_seqs = min(max(model.get_memory_budget() // row_bytes, 1), MAX_NUM_SEQS, max_num_seqs)

    def admit(self, queue: deque[SharedPrefix]) -> None:
        if self.sequences or not queue:
            return
        prefix = queue[0]
        self.sequences = [prefix.waiting.popleft() for _ in range(min(len(prefix.waiting), self.max_num_seqs))]
        if not prefix.waiting:
            queue.popleft()
        if len(prefix.tokens) > 1:
            tokens, tags = split_tags([prefix.tokens[:-1]])
            hooks = self._steering_table.build_hooks(tags)
            _, self._cache = self._backend.forward(self._upload(tokens), hooks, use_cache=True)
            self._select_cache_rows([0] * len(self.sequences))

    def start_step(self, hooks: Hooks) -> Callable[[], list[np.ndarray]]:
        tokens = [(*sequence.request.prompt, *sequence.tokens) for sequence in self.sequences]
        if not hasattr(self._cache, "reorder_cache") or len(tokens[0]) - 1 == self._backend.rope_switch_length:
            self._cache = None
        inputs = self._upload(tokens if self._cache is None else [row[-1:] for row in tokens])
        _, tags = split_tags(self.sequences[0].prefix.tokens)
        tags = np.pad(tags, (0, len(tokens[0]) - len(tags)), "edge")[-inputs.shape[1] :]
        hooks = chain_hooks(self._steering_table.build_hooks(tags), hooks)
        logits, self._cache = self._backend.forward(inputs, hooks, cache=self._cache, use_cache=True)
        if hook := hooks.get(LOGITS):
            hook(logits[:, 0])
        seeds = np.array([sequence.request.seed % 2**64 for sequence in self.sequences], np.uint64)
        keys = derive_keys(seeds, np.array([len(sequence.tokens) for sequence in self.sequences]))
        return start_download([self._select_tokens(logits[:, 0], self._upload(keys))])

    def retire(self, finished: Collection[SequenceState]) -> None:
        kept = [index for index, sequence in enumerate(self.sequences) if sequence not in finished]
        if len(kept) < len(self.sequences):
            self.sequences = [self.sequences[index] for index in kept]
            self._select_cache_rows(kept)

    def release(self, owner: SharedPrefix) -> None:
        """No-op: `retire` has already freed the cache."""

    def _select_cache_rows(self, indices: list[int]) -> None:
        if indices and hasattr(self._cache, "reorder_cache"):
            self._cache.reorder_cache(self._upload(indices))
        else:
            self._cache = None

    def _upload(self, values: Any) -> Tensor:
        return upload(np.asarray(values), self._device)
