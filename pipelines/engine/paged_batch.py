"""Continuous batching on the fast path: a waiting sequence of any prompt starts when another finishes."""

from collections import deque
from collections.abc import Callable, Collection
from functools import partial

import numpy as np
import torch
from torch import Tensor

from .cuda_graphs import CudaGraphRunner, pad_rows
from .draw import derive_keys
from .errors import build_out_of_memory_error
from .kv_cache import PagedKVCache
from .memory import start_download, upload
from .model import Model
from .packed_backend import PackedBackend
from .prefix_tree import split_tags
from .requests import SelectTokens, SequenceState, SharedPrefix
from .sites import LOGITS, Hooks, chain_hooks
from .steering import SteeringTable

MAX_NUM_SEQS = {"cuda": 1024, "cpu": 128}
"""The maximum number of running sequences per device type. Larger batches do not increase throughput."""
MAX_PREFILL_TOKENS = {"cuda": 8192, "cpu": 1024}
# The columns of a running sequence's row: its slot (an index into the recurrent states and `_last_tokens`), position,
# steering tag, random key of this step, seed, and completion length. The remaining columns are its page table.
_SLOT, _POSITION, _TAG, _KEY, _SEED, _STEP, _PAGE_TABLE = range(7)


class PagedBatch:
    """Decodes on a paged KV cache. Prefill omits a prefix's last token, which is each sequence's first decode input.

    Sequences share the prefix's full pages and copy the partly filled one. A sequence reserves pages for all of
    `max_new_tokens`, so it never waits for memory once it runs. Page 0 and slot 0 receive the writes of padding rows.
    """

    def __init__(
        self,
        model: Model,
        steering_table: SteeringTable,
        select_tokens: SelectTokens,
        max_length: int,
        max_num_seqs: int,
        backend: PackedBackend,
        max_new_tokens: int,
    ) -> None:
        self.sequences: list[SequenceState] = []
        self.can_run_ahead = backend.kernels is not None
        """Whether a step may be queued before the tokens of the previous step have been read."""
        self._backend, self._steering_table, self._max_new_tokens = backend, steering_table, max_new_tokens
        self._sequence_pages = self._count_pages(max_new_tokens) + 1
        # Pack the weights before measuring free memory, because packing allocates.
        backend.pack_weights()
        device_type = "cuda" if backend.kernels else "cpu"
        # The KV cache may fill the whole memory budget, so a prefill must fit in the free memory outside that budget.
        token_limit = model.count_tokens_within(model.get_memory_budget() // 12)
        self._max_prefill_tokens = min(MAX_PREFILL_TOKENS[device_type], token_limit)
        self.max_num_seqs, page_count = self._plan_memory(
            model, max_length, min(MAX_NUM_SEQS[device_type], max_num_seqs)
        )
        slot_count = 2 * self.max_num_seqs  # Each sequence may have a distinct prefix.
        self._cache = PagedKVCache(backend, page_count + 1, slot_count + 1)
        self._cache.clear_state(0)
        self._free_pages, self._free_slots = list(range(page_count, 0, -1)), list(range(slot_count, 0, -1))
        self._rows = np.zeros((0, _PAGE_TABLE + self._count_pages(max_length)), np.int64)
        self._last_tokens = torch.zeros(slot_count + 1, dtype=torch.long, device=backend.device)
        # A bound method would form a reference cycle, which keeps the cache allocated after the batch is dropped.
        self._decode = partial(_decode_rows, self._cache, self._last_tokens, steering_table, select_tokens)
        self._graphs = CudaGraphRunner(partial(self._decode, {}), backend.device) if backend.use_graphs else None

    def admit(self, queue: deque[SharedPrefix]) -> None:
        """Start waiting sequences while there are rows and pages for them."""
        # A prefill reads all the weights however short it is, so wait until 1/8 of `max_num_seqs` is free.
        may_prefill = len(self.sequences) <= self.max_num_seqs * 7 // 8
        new_prefixes: list[SharedPrefix] = []
        new_sequences: list[SequenceState] = []
        while queue and len(self.sequences) + len(new_sequences) < self.max_num_seqs:
            prefix = queue[0]
            is_new, cached_length = prefix.pages is None, len(prefix.tokens) - 1
            prefix_pages = self._count_pages(cached_length) if is_new else 0
            fits = len(self._free_pages) >= prefix_pages + self._sequence_pages and len(self._free_slots) > is_new
            if not fits or (is_new and not may_prefill):
                break
            if is_new:
                prefix.pages, prefix.slot = self._allocate_pages(prefix_pages), self._free_slots.pop()
                new_prefixes.append(prefix)
            sequence = prefix.waiting.popleft()
            private_length = cached_length % self._backend.page_size + self._max_new_tokens - len(sequence.tokens)
            sequence.pages = self._allocate_pages(self._count_pages(private_length))
            sequence.slot = self._free_slots.pop()
            new_sequences.append(sequence)
            if not prefix.waiting:
                queue.popleft()
        self._prefill(new_prefixes)
        if new_sequences:
            self._start_sequences(new_sequences)

    def start_step(self, hooks: Hooks) -> Callable[[], list[np.ndarray]]:
        """Queue one token for each of `sequences`, and return a function that waits for them.

        Sequences that reach `max_new_tokens` in this step are retired immediately, before their tokens are read.
        """
        rows, device = self._rows, self._backend.device
        rows[:, _KEY] = derive_keys(rows[:, _SEED].view(np.uint64), rows[:, _STEP])
        if hooks or not self._backend.kernels:
            tokens = self._decode(hooks, upload(rows, device))
        else:
            padded = pad_rows(rows)
            tokens = self._graphs(padded) if self._graphs else self._decode(hooks, upload(padded, device))
        wait = start_download([tokens[: len(rows)].clone()])
        rows[:, [_POSITION, _STEP]] += 1
        self.retire({self.sequences[i] for i in np.flatnonzero(rows[:, _STEP] == self._max_new_tokens)})
        return wait

    def retire(self, finished: Collection[SequenceState]) -> None:
        if not finished:
            return
        is_kept = [sequence not in finished for sequence in self.sequences]
        for sequence in (sequence for sequence in self.sequences if sequence in finished):
            self.release(sequence)
        self._rows = self._rows[np.array(is_kept, bool)]
        self.sequences = [sequence for sequence in self.sequences if sequence not in finished]

    def release(self, owner: SharedPrefix | SequenceState) -> None:
        self._free_pages += owner.pages or []
        self._free_slots.append(owner.slot)

    def _plan_memory(self, model: Model, max_length: int, max_num_seqs: int) -> tuple[int, int]:
        """Return the sequence count and the page count that fit every device."""
        page_bytes = PagedKVCache.count_page_bytes(self._backend)
        # Reserve 3 copies of the recurrent states and 16 bytes per logit for each sequence.
        row_bytes = PagedKVCache.count_slot_bytes(self._backend)
        row_bytes = {device: 3 * row_bytes[device] + 16 * model.vocabulary for device in page_bytes + row_bytes}
        budgets = {device: model.get_memory_budget(device) for device in row_bytes}
        prefix_pages = self._count_pages(max_length)
        for device, budget in budgets.items():
            sequence_bytes = self._sequence_pages * page_bytes[device] + row_bytes[device]
            max_num_seqs = min(max_num_seqs, (budget - prefix_pages * page_bytes[device]) // sequence_bytes)
        max_num_seqs, min_pages = max(max_num_seqs, 1), prefix_pages + self._sequence_pages
        limits = [(budgets[device] - max_num_seqs * row_bytes[device]) // size for device, size in page_bytes.items()]
        if (page_count := min([max_num_seqs * min_pages, *limits])) < min_pages:
            raise build_out_of_memory_error(f"for one sample of {max_length} tokens")
        return max_num_seqs, page_count

    def _count_pages(self, token_count: int) -> int:
        return -(-token_count // self._backend.page_size)

    def _allocate_pages(self, count: int) -> list[int]:
        return [self._free_pages.pop() for _ in range(count)]

    def _prefill(self, prefixes: list[SharedPrefix]) -> None:
        for prefix in (prefix for prefix in prefixes if not prefix.pages):
            self._cache.clear_state(prefix.slot)
        waiting = sorted((prefix.tokens[:-1], prefix.pages, prefix.slot) for prefix in prefixes if prefix.pages)
        while waiting:
            token_counts = np.cumsum([len(tokens) for tokens, _, _ in waiting])
            count = max(int((token_counts <= self._max_prefill_tokens).sum()), 1)
            sequences, page_tables, slots = zip(*waiting[:count], strict=True)
            self._cache.prefill(sequences, page_tables, slots, lambda tree: self._steering_table.build_hooks(tree.tags))
            del waiting[:count]

    def _start_sequences(self, sequences: list[SequenceState]) -> None:
        rows = np.zeros((len(sequences), self._rows.shape[1]), np.int64)
        rows[:, _SEED] = np.array([sequence.request.seed % 2**64 for sequence in sequences], np.uint64).view(np.int64)
        sources, targets = [], []
        for row, sequence in zip(rows, sequences, strict=True):
            position, prefix_pages = len(sequence.prefix.tokens) - 1, sequence.prefix.pages or []
            full_count = position // self._backend.page_size
            page_table = prefix_pages[:full_count] + sequence.pages
            row[[_SLOT, _POSITION, _STEP]] = sequence.slot, position, len(sequence.tokens)
            row[_PAGE_TABLE : _PAGE_TABLE + len(page_table)] = page_table
            if full_count < len(prefix_pages):
                sources.append(prefix_pages[full_count])
                targets.append(sequence.pages[0])
        self._cache.copy_pages(sources, targets)
        self._cache.copy_states([sequence.prefix.slot for sequence in sequences], rows[:, _SLOT].tolist())
        last_tokens, rows[:, _TAG] = split_tags([sequence.prefix.tokens[-1] for sequence in sequences])
        slots, tokens = upload(np.array([rows[:, _SLOT], last_tokens]), self._backend.device)
        self._last_tokens[slots] = tokens
        self._rows = np.concatenate([self._rows, rows])
        self.sequences = self.sequences + sequences


def _decode_rows(
    cache: PagedKVCache,
    last_tokens: Tensor,
    steering_table: SteeringTable,
    select_tokens: SelectTokens,
    hooks: Hooks,
    rows: Tensor,
) -> Tensor:
    """Run one step. Its tokens stay on the device, in `last_tokens`, so that the next step needs no host round trip."""
    slots, positions, tags, keys = rows[:, : _KEY + 1].T.contiguous()
    hooks = chain_hooks(steering_table.build_hooks(tags), hooks)
    logits = cache.decode(last_tokens[slots], positions, slots, rows[:, _PAGE_TABLE:], hooks)
    if hook := hooks.get(LOGITS):
        hook(logits)
    tokens = select_tokens(logits, keys)
    last_tokens[slots] = tokens.clamp(min=0)
    return tokens
