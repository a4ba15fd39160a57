"""Activation patching: continues token sequences greedily while some of their activations are replaced."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import cast

import numpy as np
import torch
from torch import Tensor

from .errors import build_non_finite_error
from .memory import upload
from .model import Model
from .packed_backend import PackedBackend
from .patch_batch import PatchBatch, supports_patch_batch
from .patches import Run, Trial
from .requests import Request, SequenceState
from .sampler import Sampler
from .sites import LOGITS, Hooks, Site


def decode_patched(model: Model, runs: Sequence[Run]) -> Iterator[list[Trial]]:
    """Yield for each run, in order, its unpatched trial and then one trial for each of its patches.

    Raises `ModelError` if the model lacks a patch's site or layer, or cannot take a run's tokens.
    """
    for run in runs:
        model.check_tokens(run.tokens)
        model.check_sites(Site(patch.site, patch.layer) for patch in run.patches)
    if not runs:
        return
    trials = [[Trial(run, patch) for patch in (None, *run.patches)] for run in runs]
    backend = model.get_packed_backend(max(len(run.tokens) + run.max_tokens for run in runs) - 1)
    if backend and supports_patch_batch(backend):
        batch_size = max(model.get_memory_budget() // max(_estimate_run_bytes(model, run) for run in runs), 1)
        for start in range(0, len(trials), batch_size):
            batch = trials[start : start + batch_size]
            _decode_in_lockstep(model, backend, list(chain.from_iterable(batch)))
            yield from batch
        return
    results = _PatchSampler(model, list(chain.from_iterable(trials))).run()
    for run_trials in trials:
        while not all(trial.tokens for trial in run_trials):
            finished = next(results)
            cast(Trial, finished.key).tokens = list(finished.tokens)
        yield run_trials


def _estimate_run_bytes(model: Model, run: Run) -> int:
    token_values, row_count = 2 * model.n_layers * model.width, 2 * (1 + len(run.patches))
    row_values = run.max_tokens * token_values + 32 * model.width + model.vocabulary
    return (len(run.tokens) * token_values + row_count * row_values) * model.dtype.itemsize


@torch.inference_mode()
def _decode_in_lockstep(model: Model, backend: PackedBackend, trials: list[Trial]) -> None:
    batch = PatchBatch(backend, {trial.run for trial in trials})
    while trials:
        logits = batch.compute_next_logits(trials)
        max_logits, tokens = logits.max(1)
        if not max_logits.isfinite().all():
            raise build_non_finite_error()
        for trial, trial_logits, token in zip(trials, logits, tokens.tolist(), strict=True):
            if not trial.tokens:
                trial.logits = trial_logits[list(trial.run.logit_token_ids)].tolist()
            trial.tokens.append(token)
        trials = [trial for trial in trials if not _is_finished(model, trial.run, trial.tokens)]


def _is_finished(model: Model, run: Run, decoded: Sequence[int]) -> bool:
    exceeds_context = model.context is not None and len(run.tokens) + len(decoded) > model.context
    return exceeds_context or len(decoded) >= run.max_tokens or run.finished(decoded)


class _PatchSampler(Sampler):
    """Decodes trials on any device and architecture, as greedy requests. The trials of a run share one prefill."""

    def __init__(self, model: Model, trials: list[Trial]) -> None:
        max_new_tokens = max(trial.run.max_tokens for trial in trials)
        super().__init__(model, 0, 1, max_new_tokens, max(len(trial.run.tokens) for trial in trials), ())
        for trial in trials:
            self._enqueue(Request(trial, tuple(trial.run.tokens), seed=0))

    def _has_stopped(self, sequence: SequenceState) -> bool:
        return _is_finished(self._model, cast(Trial, sequence.request.key).run, sequence.tokens)

    def _build_hooks(self, sequences: list[SequenceState]) -> Hooks:
        edits: defaultdict[Site, list[tuple[int, int, np.ndarray]]] = defaultdict(list)
        for row, sequence in enumerate(sequences):
            if patch := cast(Trial, sequence.request.key).patch:
                site, vectors = Site(patch.site, patch.layer), patch.get_vectors(sequence.tokens)
                edits[site] += [(row, len(sequence.tokens) - step, v) for step, v in enumerate(vectors)]
        hooks = {site: partial(_write_vectors, len(sequences), site_edits) for site, site_edits in edits.items()}
        return hooks | {LOGITS: partial(_record_logits, sequences)}


def _write_vectors(row_count: int, edits: list[tuple[int, int, np.ndarray]], activations: Tensor) -> None:
    """Write each edit (row, distance from the last position, vector), skipping positions that are already cached."""
    activations = activations.view(row_count, -1, activations.shape[-1])
    if edits := [edit for edit in edits if edit[1] < activations.shape[1]]:
        rows, distances, vectors = (upload(np.array(column), activations.device) for column in zip(*edits, strict=True))
        activations[rows, -1 - distances] = vectors.to(activations.dtype)


def _record_logits(sequences: list[SequenceState], logits: Tensor) -> None:
    for row, sequence in enumerate(sequences):
        if not sequence.tokens:
            trial = cast(Trial, sequence.request.key)
            trial.logits = logits[row, torch.tensor(trial.run.logit_token_ids, dtype=torch.long)].tolist()
