"""Teacher-forces sequences and yields their activations and top logits, batch by batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from .errors import ModelError, build_non_finite_error, build_out_of_memory_error
from .logits import summarize_logits
from .memory import allocate, is_out_of_memory, start_download, upload
from .model import Model
from .packed_backend import PackedBackend
from .prefix_tree import PrefixTree, count_shared_tokens, split_tags
from .sites import Hooks, Site, chain_hooks, residual_site
from .steering import Steering, SteeringTable

MAX_BATCH_BYTES = 2**29
"""The maximum size of the arrays of a `Captured`. A batch of one sequence may exceed it."""

_BuildHooks = Callable[[np.ndarray, np.ndarray], Hooks]
"""Builds a forward pass's hooks from the token index of each kept position, and the steering tag of every token."""


@dataclass(frozen=True)
class Captured:
    """The results of one batch of sequences, with one row for each kept position."""

    indices: list[int]
    """The sequences' indices, in the order of the rows."""
    residuals: np.ndarray
    """[layers, rows, width] in the model's dtype; bfloat16 as its uint16 bits."""
    top_ids: np.ndarray
    """int32 [rows, top_k], most probable first."""
    top_logits: np.ndarray
    """float32 [rows, top_k]"""
    logsumexp: np.ndarray
    """float32 [rows], over the whole vocabulary. NaN with top_k=0."""
    next_logprob: np.ndarray
    """float32 [rows]: the log-probability of the sequence's next token. NaN at its last position, and with top_k=0."""


@dataclass(frozen=True, eq=False)
class _Sequence:
    index: int
    tokens: tuple[int, ...]
    """The token ids, with a steering tag (see `TAG_SHIFT`) at each steered position."""
    positions: np.ndarray
    """int64 [rows]: the kept positions, ascending."""


def capture(
    model: Model,
    sequences: Sequence[Sequence[int]],
    firsts: Sequence[int | np.ndarray],
    layers: Sequence[int | Site],
    top_k: int,
    steering: Steering | None = None,
    prompt_lengths: Sequence[int] | None = None,
) -> Iterator[Captured]:
    """Teacher-force `sequences`. Each is yielded once, in no fixed order.

    Args:
        firsts: For each sequence, the first position to keep, or an ascending array of all the positions to keep.
        layers: The sites to keep. An int denotes that layer's residual.
        top_k: With 0 no logits are computed, and the pass stops at the deepest of `layers`.
        steering: Applied to every sequence. Residuals are read after it.
        prompt_lengths: The number of prompt tokens in each sequence. Required with `Steering.completion_only`.

    Raises:
        ModelError: The model cannot run a sequence, or lacks a site.
    """
    sites = [layer if isinstance(layer, Site) else residual_site(layer) for layer in layers]
    _check_arguments(model, sites, top_k)
    if steering and steering.completion_only and prompt_lengths is None:
        raise ValueError("steering with completion_only=True needs prompt_lengths")
    steering_table = SteeringTable(model, [steering] if steering else [])
    items_by_path: dict[bool, list[_Sequence]] = {True: [], False: []}
    for index, (tokens, first) in enumerate(zip(sequences, firsts, strict=True)):
        model.check_tokens(tokens)
        positions = first.astype(np.int64) if isinstance(first, np.ndarray) else np.arange(first, len(tokens))
        if not (len(positions) and 0 <= positions[0] <= positions[-1] < len(tokens)):
            raise ValueError(f"sequence {index} has {len(tokens)} tokens, so firsts[{index}]={first} is out of range")
        tagged = steering_table.tag_tokens(tuple(tokens), steering, prompt_lengths[index] if prompt_lengths else 1)
        items_by_path[model.get_packed_backend(len(tokens)) is not None].append(_Sequence(index, tagged, positions))
    pending = [batch for items in items_by_path.values() for batch in _plan_batches(model, items, len(sites), top_k)]
    pending.reverse()
    previous = None
    while pending:
        batch = pending.pop()
        try:
            current = _start_batch(model, batch, sites, top_k, steering_table)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if len(batch) == 1:
                raise build_out_of_memory_error(f"on one sequence of {len(batch[0].tokens)} tokens") from None
            pending += [batch[len(batch) // 2 :], batch[: len(batch) // 2]]
            continue
        # On a GPU, results lag by one batch, so that the GPU computes while the caller handles the previous batch.
        if model.device.type == "cuda":
            current, previous = previous, current
        if current:
            yield current()
    if previous:
        yield previous()


def _check_arguments(model: Model, sites: list[Site], top_k: int) -> None:
    model.check_sites(sites)
    if not 0 <= top_k <= model.vocabulary:
        raise ModelError(f"cannot keep the top {top_k} logits; choose top_k from 0 to {model.vocabulary}")
    if not (sites or top_k):
        raise ModelError("top_k=0 with no layers captures nothing; request at least one layer")


def _plan_batches(model: Model, items: list[_Sequence], layer_count: int, top_k: int) -> list[list[_Sequence]]:
    """Split `items`, which are all on the fast path or all on the plain path, into batches that fit in memory."""
    if not items:
        return []
    is_packed, budget = model.get_packed_backend(len(items[0].tokens)) is not None, model.get_memory_budget()
    row_bytes = layer_count * model.width * model.dtype.itemsize + 8 * top_k + 8
    if top_k and not is_packed:
        row_bytes += 8 * model.vocabulary
    max_rows, max_tokens = min(MAX_BATCH_BYTES, budget // 4) // row_bytes, model.count_tokens_within(budget // 2)
    # `target_tokens` saturates matmul throughput. On a CPU, more would overflow the cache and delay progress reports.
    target_tokens = 8192 if model.device.type == "cuda" else min(max(2 * 10**12 // model.n_parameters, 256), 1024)
    batches: list[list[_Sequence]] = []
    token_count = row_count = 0
    for item in sorted(items, key=lambda item: (item.tokens,) if is_packed else (len(item.tokens), item.positions[0])):
        previous = batches[-1][-1].tokens if batches else ()
        shared_count = count_shared_tokens(previous, item.tokens) if is_packed else 0
        # The plain path computes logits from the first kept position on.
        item_rows = len(item.positions) if is_packed else len(item.tokens) - item.positions[0]
        token_count, row_count = token_count + len(item.tokens) - shared_count, row_count + item_rows
        # A new batch would recompute the shared prefix, so the token limit grows to 4 * `shared_count`.
        is_full = token_count > min(max(target_tokens, 4 * shared_count), max_tokens) or row_count > max_rows
        # The plain path never pads: padding can change what an unknown architecture computes.
        if not batches or is_full or not (is_packed or len(previous) == len(item.tokens)):
            batches.append([])
            token_count, row_count = len(item.tokens), item_rows
        batches[-1].append(item)
    return batches


@torch.inference_mode()
def _start_batch(
    model: Model, batch: list[_Sequence], sites: list[Site], top_k: int, steering_table: SteeringTable
) -> Callable[[], Captured]:
    """Queue a batch on the device, and return a function that waits for it."""
    row_count = sum(len(item.positions) for item in batch)
    last_layer = None if top_k else max(site.layer for site in sites)
    activations = allocate((len(sites), row_count, model.width), model.dtype, model.device)

    def build_hooks(token_indices: np.ndarray, tags: np.ndarray) -> Hooks:
        return chain_hooks(steering_table.build_hooks(tags), _build_read_hooks(sites, activations, token_indices))

    if backend := model.get_packed_backend(len(batch[0].tokens)):
        outputs, sources = _run_packed(backend, batch, build_hooks, last_layer)
        compute_logits = backend.compute_logits
    else:
        (outputs, sources), compute_logits = _run_plain(model, batch, build_hooks, last_layer), torch.nn.Identity()
    next_tokens = np.concatenate([np.array((*item.tokens[1:], -1))[item.positions] for item in batch])
    if last_layer is None:
        summaries = _summarize_outputs(
            model, compute_logits, outputs, sources, split_tags(next_tokens.clip(0))[0], top_k
        )
        # A non-finite residual propagates to the logits, so it suffices to check `logsumexp`.
        is_finite = summaries[2].isfinite().all()
    else:
        empty = torch.empty(row_count, 0, device=model.device)
        summaries = [empty.int(), empty, *empty.new_full((2, row_count), torch.nan)]
        to_check = [index for index, site in enumerate(sites) if site.layer == last_layer or site.name != "residual"]
        is_finite = torch.stack([activations[index].isfinite().all() for index in to_check]).all()
    wait_for_copies = start_download([is_finite, activations, *summaries])

    def finish_batch() -> Captured:
        host_is_finite, *arrays = wait_for_copies()
        if not host_is_finite:
            raise build_non_finite_error()
        captured = Captured([item.index for item in batch], *arrays)
        captured.next_logprob[next_tokens < 0] = np.nan
        return captured

    return finish_batch


def _build_read_hooks(sites: list[Site], activations: Tensor, token_indices: np.ndarray) -> Hooks:
    """Return hooks that fill `activations` [sites, rows, width] with the tokens at `token_indices` [rows]."""
    indices = upload(token_indices, activations.device)

    def gather_rows(site: Site, x: Tensor) -> None:
        for output in (activations[index] for index, other in enumerate(sites) if other == site):
            torch.index_select(x.flatten(0, 1).to(output.device, output.dtype), 0, indices, out=output)

    return {site: partial(gather_rows, site) for site in sites}


def _run_packed(
    backend: PackedBackend, batch: list[_Sequence], build_hooks: _BuildHooks, last_layer: int | None
) -> tuple[Tensor, np.ndarray]:
    """Return the final hidden states of the distinct kept tree nodes, and the index of each kept position in them."""
    tree = PrefixTree.from_sequences([item.tokens for item in batch])
    nodes = tree.paths[np.concatenate([tree.starts[i] + item.positions for i, item in enumerate(batch)])]
    kept_nodes, sources = np.unique(nodes, return_inverse=True)
    hidden_states = backend.forward_tree(tree, build_hooks(nodes, tree.tags), last_layer)
    return hidden_states[upload(kept_nodes, backend.device)] if last_layer is None else hidden_states, sources


def _run_plain(
    model: Model, batch: list[_Sequence], build_hooks: _BuildHooks, last_layer: int | None
) -> tuple[Tensor, np.ndarray]:
    """Return logits that cover the kept positions (empty with `last_layer`), and the index of each kept position."""
    token_ids, tags = split_tags([item.tokens for item in batch])
    tokens, is_kept = upload(token_ids, model.device), np.zeros(token_ids.shape, bool)
    for row, item in enumerate(batch):
        is_kept[row, item.positions] = True
    hooks, first = build_hooks(np.flatnonzero(is_kept), tags), int(min(item.positions[0] for item in batch))
    sources = np.flatnonzero(is_kept[:, first:])
    if last_layer is None:
        return model.plain_backend.forward(tokens, hooks, tokens.shape[1] - first)[0].flatten(0, 1), sources
    model.plain_backend.run_to_layer(tokens, hooks, last_layer)
    return tokens[:0], sources


def _summarize_outputs(
    model: Model,
    compute_logits: Callable[[Tensor], Tensor],
    outputs: Tensor,
    sources: np.ndarray,
    next_tokens: np.ndarray,
    top_k: int,
) -> list[Tensor]:
    """Return `summarize_logits` of the rows `outputs[sources]`, computing logits in slices to bound memory."""
    step = max((2**27 if model.device.type == "cuda" else 2**22) // model.vocabulary // 64, 1) * 64
    order = np.argsort(sources)
    bounds = np.searchsorted(sources[order], np.arange(0, len(outputs) + step, step)).tolist()
    rows, tokens, inverse = upload(np.stack([sources[order] % step, next_tokens[order], order.argsort()]), model.device)
    parts = [
        summarize_logits(compute_logits(part), top_k, rows[start:end], tokens[start:end])
        for part, start, end in zip(outputs.split(step), bounds, bounds[1:], strict=False)
    ]
    return [torch.cat(column)[inverse] for column in zip(*parts, strict=True)]
