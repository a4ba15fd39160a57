"""Samples completions of many prompts in one running batch."""

import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

import numpy as np
import torch

from .draw import draw_tokens
from .errors import build_non_finite_error, build_out_of_memory_error
from .memory import is_out_of_memory, release_cached_memory
from .model import Model
from .paged_batch import PagedBatch
from .plain_batch import PlainBatch
from .requests import Finished, Request, SequenceState, SharedPrefix
from .sites import Hooks
from .steering import Steering, SteeringTable

_Batch = PagedBatch | PlainBatch
_PendingStep = tuple[list[SequenceState], Callable[[], list[np.ndarray]]]


class Sampler:
    """Samples with continuous batching, greedily at temperature 0. The checkpoint's generation config is ignored.

    `should_stop` receives a sample's completion after each new token, and ends the sample by returning True.
    `steerings` lists the allowed values of `Request.steering`. Requests with different values share a batch.
    """

    def __init__(
        self,
        model: Model,
        temperature: float,
        top_p: float,
        max_new_tokens: int,
        max_prompt_tokens: int,
        stop_tokens: Collection[int],
        should_stop: Callable[[Sequence[int]], bool] | None = None,
        steerings: Sequence[Steering] = (),
    ) -> None:
        if not (temperature >= 0 and 0 < top_p <= 1 and max_new_tokens >= 1):
            raise ValueError("sampling needs temperature >= 0, 0 < top_p <= 1 and max_new_tokens >= 1")
        self._model, self._steering_table = model, SteeringTable(model, steerings)
        self._temperature, self._top_p = float(temperature), float(top_p)
        self._max_new_tokens, self._max_prompt_tokens = max_new_tokens, max_prompt_tokens
        self._stop_tokens, self._should_stop = frozenset(stop_tokens), should_stop
        self._prefixes: dict[tuple[int, ...], SharedPrefix] = {}
        self._queue: deque[SharedPrefix] = deque()
        self._unfinished: dict[SequenceState, None] = {}  # An ordered set, in request order.
        self._max_num_seqs = sys.maxsize
        self.tokens_drawn = 0

    def add(self, request: Request) -> None:
        """Queue a sample. It reuses the prefill of an equal prompt that is running or that `run` has just yielded."""
        if len(request.prompt) > self._max_prompt_tokens or len(request.prefix) >= self._max_new_tokens:
            raise ValueError("a request needs len(prompt) <= max_prompt_tokens and len(prefix) < max_new_tokens")
        self._model.check_tokens((*request.prompt, *request.prefix), self._max_new_tokens - len(request.prefix))
        self._enqueue(request)

    def run(self) -> Iterator[Finished]:
        """Yield samples as they finish, until none is left. Closing the iterator drops the unfinished ones."""
        return (finished for finished in self.steps() if finished)

    def steps(self) -> Iterator[Finished | None]:
        """Like `run`, but also yield None after each step, so that the caller can work while the GPU runs the next."""
        try:
            while self._unfinished:
                try:
                    yield from self._run_batch()
                    break
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
                    if self._max_num_seqs == 1:
                        raise build_out_of_memory_error("while sampling") from None
                # Restart outside `except`, because the traceback keeps the failed batch's memory allocated.
                self._restart_with_half_the_sequences()
        finally:
            self._clear_requests()

    def _build_hooks(self, sequences: list[SequenceState]) -> Hooks:
        """Return the next step's hooks; subclasses override this. A step with hooks ends before the next is queued."""
        return {}

    def _has_stopped(self, sequence: SequenceState) -> bool:
        tokens = sequence.tokens
        return tokens[-1] in self._stop_tokens or (self._should_stop is not None and self._should_stop(tokens))

    def _enqueue(self, request: Request) -> None:
        tokens = (*request.prompt, *request.prefix)
        tokens = self._steering_table.tag_tokens(tokens, request.steering, len(request.prompt))
        prefix = self._prefixes.setdefault(tokens, SharedPrefix(tokens))
        if not prefix.waiting:
            # A prefilled prefix occupies cache pages, so it is scheduled first.
            (self._queue.append if prefix.pages is None else self._queue.appendleft)(prefix)
        prefix.waiting.append(sequence := SequenceState(request, prefix, list(request.prefix)))
        prefix.unfinished_count += 1
        self._unfinished[sequence] = None

    def _run_batch(self) -> Iterator[Finished | None]:
        batch = self._create_batch()
        self._max_num_seqs = batch.max_num_seqs
        pending: deque[_PendingStep] = deque()
        while self._unfinished:
            if self._start_step(batch, pending) and len(pending) == 1:
                continue
            for sequence, truncated in self._finish_step(batch, *pending.popleft()):
                yield Finished(sequence.request.key, tuple(sequence.tokens), truncated)
                sequence.prefix.unfinished_count -= 1
                if not sequence.prefix.unfinished_count:
                    batch.release(self._prefixes.pop(sequence.prefix.tokens))
            yield None

    @torch.inference_mode()
    def _create_batch(self) -> _Batch:
        model, max_length = self._model, self._max_prompt_tokens + self._max_new_tokens
        backend = model.get_packed_backend(max_length - 1)
        draw = backend.kernels.draw_tokens if backend and backend.kernels else draw_tokens
        select_tokens = partial(draw, temperature=self._temperature, top_p=self._top_p)
        arguments = (model, self._steering_table, select_tokens, max_length, self._max_num_seqs)
        return PagedBatch(*arguments, backend, self._max_new_tokens) if backend else PlainBatch(*arguments)

    @torch.inference_mode()
    def _start_step(self, batch: _Batch, pending: deque[_PendingStep]) -> bool:
        """Fill free rows and queue a step. Return whether another may be queued before its tokens are read."""
        batch.admit(self._queue)
        if not (sequences := batch.sequences):
            return False
        hooks = self._build_hooks(sequences)
        pending.append((sequences, batch.start_step(hooks)))
        return batch.can_run_ahead and not hooks

    @torch.inference_mode()
    def _finish_step(
        self, batch: _Batch, sequences: list[SequenceState], wait: Callable[[], list[np.ndarray]]
    ) -> list[tuple[SequenceState, bool]]:
        """Append a step's tokens. Return the sequences that it finished, and whether each was truncated."""
        finished = {}
        for sequence, token in zip(sequences, wait()[0].tolist(), strict=True):
            if sequence not in self._unfinished:  # It stopped after this step had been queued.
                continue
            if token < 0:
                raise build_non_finite_error()
            sequence.tokens.append(token)
            self.tokens_drawn += 1
            if (has_stopped := self._has_stopped(sequence)) or len(sequence.tokens) == self._max_new_tokens:
                finished[sequence] = not has_stopped
        batch.retire(finished)
        for sequence in finished:
            del self._unfinished[sequence]
        return list(finished.items())

    def _restart_with_half_the_sequences(self) -> None:
        """Queue the unfinished requests again. Their seeds are unchanged, so they draw the same tokens."""
        requests = [sequence.request for sequence in self._unfinished]
        self._max_num_seqs = max(1, min(self._max_num_seqs, len(requests)) // 2)
        self._clear_requests()
        release_cached_memory()
        for request in requests:
            self._enqueue(request)

    def _clear_requests(self) -> None:
        self._prefixes.clear()
        self._queue.clear()
        self._unfinished.clear()
