"""Patched decoding on a CPU, which skips the computation that a patch cannot affect.

In the layers before its patch, a `Trial` equals the unpatched pass over the same tokens. That pass, the baseline, is
computed once, and each trial copies its hidden states up to the first block that the patch affects. The trials of a
`Run` also share the keys and values of its tokens, which are projected from stored residuals if those are available.
"""

from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .attention_spec import AttentionSpec
from .errors import UnsupportedModelError
from .forward_context import PassThroughCache
from .packed_backend import PackedBackend
from .patches import Run, Trial
from .prefix_tree import PrefixTree
from .recurrent import build_stateless_recur
from .sites import Hooks, Site
from .torch_attention import build_tree_attention, compute_masked_attention

_KeysAndValues = tuple[Tensor, Tensor]
_NO_RECURRENCE = build_stateless_recur([], np.zeros(0), [0])


class _StopBlock(BaseException):
    """Raised to exit a block early, once its keys and values are recorded."""


def supports_patch_batch(backend: PackedBackend) -> bool:
    """Return whether each block has one attention call, and passes only its hidden states to later blocks."""
    if backend.device.type != "cpu" or backend.recurrent_layers:
        return False
    if len(backend.attention_specs) != len(backend.plain.blocks):
        return False
    tree = PrefixTree.from_sequences([(0,) * 5])
    positions = torch.from_numpy(tree.positions)
    try:
        with _wrap_blocks(backend.plain.blocks, lambda _, *call: _run_block(*call, positions, len(positions))):
            backend.forward_tree(tree, {}, last_layer=1)
    except UnsupportedModelError:
        return False
    return True


class PatchBatch:
    """Decodes trials in lockstep. The rows are the baselines, and then the trials sorted by `_get_first_block`."""

    def __init__(self, backend: PackedBackend, runs: Iterable[Run]) -> None:
        self._backend = backend
        self._prefixes = {run: _compute_prefix(backend, run) for run in runs}
        self._histories: dict[int, _KeysAndValues] = {}
        """For each block, the keys and values [rows, steps, heads, dim] of the rows that it ran in the last step."""
        self._previous_rows: dict[Hashable, int] = {}

    def compute_next_logits(self, trials: Sequence[Trial]) -> Tensor:
        """Return the logits [trials, vocabulary]. Each trial must have one token per earlier call of this method."""
        backend, step, block_count = self._backend, len(trials[0].tokens), len(self._backend.plain.blocks)
        ordered = sorted(trials, key=partial(_get_first_block, block_count))
        baselines = list(dict.fromkeys((trial.run, tuple(trial.tokens)) for trial in ordered))
        rows: dict[Hashable, int] = {key: row for row, key in enumerate([*baselines, *ordered])}
        inputs = baselines + [(trial.run, tuple(trial.tokens)) for trial in ordered]
        baseline_rows = torch.tensor([rows[key] for key in inputs])
        tokens = torch.tensor([(decoded or run.tokens)[-1] for run, decoded in inputs])
        positions = torch.tensor([len(run.tokens) - 1 + step for run, _ in inputs])
        first_blocks = [0] * len(baselines) + [_get_first_block(block_count, trial) for trial in ordered]
        parents = [*((run, decoded[:-1]) for run, decoded in baselines), *ordered] if step else []
        parent_rows, self._previous_rows = [self._previous_rows[key] for key in parents], rows
        run_rows = {run: torch.tensor([i for i, key in enumerate(inputs) if key[0] is run]) for run, _ in baselines}

        def run_affected_rows(index: int, *call: Any) -> Tensor:
            row_count = int(np.searchsorted(first_blocks, index, "right"))
            output = _run_block(*call, positions, row_count)
            return torch.cat([output, output[:, baseline_rows[row_count:]]], dim=1)

        attend = partial(self._attend, run_rows, torch.tensor(parent_rows, dtype=torch.long))
        with _wrap_blocks(backend.plain.blocks, run_affected_rows):
            hidden_states = backend.forward(tokens, positions, attend, _NO_RECURRENCE, _build_hooks(trials, rows))
        return backend.compute_logits(hidden_states[[rows[trial] for trial in trials]])

    def _attend(
        self, run_rows: dict[Run, Tensor], parent_rows: Tensor, index: int, spec: AttentionSpec, *qkv: Tensor
    ) -> Tensor:
        query, keys, values = qkv[0], qkv[1][:, None], qkv[2][:, None]
        if len(parent_rows):
            past_keys, past_values = (x[parent_rows[: len(query)]] for x in self._histories[index])
            keys, values = torch.cat([past_keys, keys], dim=1), torch.cat([past_values, values], dim=1)
        self._histories[index] = keys, values
        output = query.new_empty(len(query), spec.num_heads, spec.value_dim)
        for run, rows in run_rows.items():
            rows = rows[rows < len(query)]
            output[rows] = _attend_in_run(spec, query[rows], self._prefixes[run][index], (keys[rows], values[rows]))
        return output


def _attend_in_run(spec: AttentionSpec, query: Tensor, prefix: _KeysAndValues, history: _KeysAndValues) -> Tensor:
    """Each row of query [rows, heads, dim] attends to the shared prefix and to its own row of the history."""
    prefix_length, length = len(prefix[0]), len(prefix[0]) + history[0].shape[1]
    is_in_window = spec.mask.is_visible(length - 1, torch.arange(length))[None]
    is_row_history = torch.kron(torch.eye(len(query), dtype=torch.bool), is_in_window[:, prefix_length:])
    is_visible = torch.cat([is_in_window[:, :prefix_length].expand(len(query), -1), is_row_history], dim=1)
    keys, values = (torch.cat([shared, private.flatten(0, 1)]) for shared, private in zip(prefix, history, strict=True))
    return compute_masked_attention(spec, query, keys, values, is_visible)


def _get_first_block(block_count: int, trial: Trial) -> int:
    """Return the index, from 0, of the first block that has a different output than in the trial's baseline."""
    if trial.patch is None:
        return block_count
    return trial.patch.layer if trial.patch.site == "residual" else trial.patch.layer - 1


def _build_hooks(trials: Sequence[Trial], rows: dict[Hashable, int]) -> Hooks:
    edits: defaultdict[Site, dict[int, np.ndarray]] = defaultdict(dict)
    for trial in trials:
        if trial.patch and len(vectors := trial.patch.get_vectors(trial.tokens)) > len(trial.tokens):
            edits[Site(trial.patch.site, trial.patch.layer)][rows[trial]] = vectors[-1]

    def write_rows(vectors: dict[int, np.ndarray], activations: Tensor) -> None:
        activations[0, list(vectors)] = torch.from_numpy(np.stack(list(vectors.values()))).to(activations.dtype)

    return {site: partial(write_rows, vectors) for site, vectors in edits.items()}


def _compute_prefix(backend: PackedBackend, run: Run) -> list[_KeysAndValues]:
    """Return each block's keys and values [tokens, heads, dim] of all but the last token of `run`."""
    tree, blocks, prefix = PrefixTree.from_sequences([tuple(run.tokens)]), backend.plain.blocks, []
    attend_in_tree = build_tree_attention(tree)
    # With LongRoPE, ignore stored residuals: they come from a longer sequence, which may have used other frequencies.
    read_residuals = run.read_residuals if backend.plain.rope_switch_length is None else None

    def attend(index: int, spec: AttentionSpec, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        prefix.append((key[:-1].clone(), value[:-1].clone()))
        if read_residuals or index == len(blocks) - 1:
            raise _StopBlock
        return attend_in_tree(index, spec, query, key, value)

    def run_block(index: int, forward: Callable[..., Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        with suppress(_StopBlock):
            return forward(*args, **kwargs)
        if index == len(blocks) - 1:
            return torch.empty(0)
        assert read_residuals
        return torch.from_numpy(read_residuals(index + 1))[None].to(prefix[0][0].dtype)

    tokens, positions = torch.from_numpy(tree.tokens), torch.from_numpy(tree.positions)
    with _wrap_blocks(blocks, run_block):
        backend.forward(tokens, positions, attend, _NO_RECURRENCE, {}, last_layer=len(blocks))
    return prefix


@contextmanager
def _wrap_blocks(blocks: nn.ModuleList, wrapper: Callable[..., Tensor]) -> Generator[None]:
    """Replace each block's `forward` by `wrapper(index, forward, args, kwargs)`."""
    forwards = [block.forward for block in blocks]
    try:
        for index, block in enumerate(blocks):
            block.forward = lambda *args, _index=index, **kwargs: wrapper(_index, forwards[_index], args, kwargs)
        yield
    finally:
        for block, forward in zip(blocks, forwards, strict=True):
            block.forward = forward


def _run_block(
    forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], positions: Tensor, row_count: int
) -> Tensor:
    """Run a block on the first `row_count` tokens. Raises `UnsupportedModelError` if it cannot be sliced by token."""

    def slice_argument(argument: Any) -> Any:
        if argument is None or isinstance(argument, int):
            return argument
        if isinstance(argument, tuple):
            return tuple(map(slice_argument, argument))
        if isinstance(argument, PassThroughCache):
            return PassThroughCache(positions[:row_count])
        if isinstance(argument, Tensor):
            # The token axis follows the batch axis, whose size is 1, if there is one.
            axis = argument.shape.index(1) + 1 if 1 in argument.shape else 0
            if argument.shape[axis : axis + 1] == positions.shape:
                return argument.narrow(axis, 0, row_count)
        raise UnsupportedModelError(f"a block takes a {type(argument).__name__} that has no token axis")

    output = forward(*slice_argument(args), **{name: slice_argument(value) for name, value in kwargs.items()})
    if not isinstance(output, Tensor) or output.shape[:-1] != (1, row_count):
        raise UnsupportedModelError("a block returns more than its hidden states")
    return output
