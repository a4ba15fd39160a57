"""Runs one assignment through the sampler: requests samples, detokenizes and labels them, and requests the next round.

With a `LabelingPool`, the work per finished sample is spread over decode steps and the labels arrive later. Requests
are still added at steps that depend only on the tokens drawn, never on when a label arrives: the composition of a
batch changes rounding, and so could change the samples.
"""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing
from typing import Any, NamedTuple, cast

from ...store.keys import compute_digest, compute_tokens_key
from ...store.views import get_id_prefix
from ..datasets.stop_strings import StopStrings
from ..datasets.tokenizer import Tokenizer
from ..engine import Finished, Model, Request, Sampler, Steering
from ..labeling.labeler import LabelerInput, SampleLabel
from .labeling_pool import LabelingPool
from .sample_planning import SamplingAssignment, get_next_sample_indices

_REPORT_SECONDS = 0.5
_MAX_SAMPLES_IN_FLIGHT = 4096
"""No prompt starts while this many samples are running or await detokenization. It exceeds any GPU's batch size."""
_MAX_PENDING_LABELS = 4096
_DETOKENIZED_TOKENS_PER_STEP = 2048
"""Each decode step detokenizes as many tokens as it drew plus this many, while the GPU runs the next step."""
_LABEL_DELAY_STEPS = 32
"""Decode steps between a round's last sample and the decision whether to request another round."""
_LONG_PROMPT_TOKENS = 512
"""For prompts this long, decoding blocks on a round's labels, which costs less than prefilling the prompt again."""

type _Report = tuple[int, SampleLabel | None]
"""The number of samples completed or skipped, and a new label or None."""


class _PendingLabel(NamedTuple):
    prompt_index: int
    sample_index: int
    future: Future[SampleLabel]


class SamplingLoop:
    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        assignment: SamplingAssignment,
        steerings: Mapping[str, Steering],
        add_sample: Callable[[dict[str, Any]], None],
        labeling_pool: LabelingPool | None,
    ) -> None:
        """`steerings` is keyed by dataset name. `add_sample` receives each finished sample as a row for the store."""
        self._assignment, self._steerings = assignment, steerings
        self._add_sample, self._labeling_pool = add_sample, labeling_pool
        self._params = params = assignment.params
        self._stop_strings = StopStrings(tokenizer, params.stop or ())
        self._sampler = Sampler(
            model,
            temperature=params.temperature,
            top_p=params.top_p,
            max_new_tokens=params.max_new_tokens,
            max_prompt_tokens=max(len(prompt.token_ids) for prompt in assignment.prompts),
            stop_tokens=model.stop_tokens | tokenizer.stop_tokens,
            should_stop=self._stop_strings.should_stop if params.stop else None,
            steerings=list(steerings.values()),
        )
        self._labels = [dict(prompt.labels) for prompt in assignment.prompts]
        self._unstarted_prompts = deque(range(len(assignment.prompts)))
        self._rounds: dict[int, list[int]] = {}
        """Maps the index of each prompt that may need another round to the sample indices of its current round."""
        self._unfinished_counts = [0] * len(assignment.prompts)
        self._running_count = self._step_index = 0
        self._finished: deque[Finished] = deque()
        self._round_ends: set[object] = set()
        """The keys of the samples in `_finished` that were the last of their round."""
        self._pending_labels: deque[_PendingLabel] = deque()
        self._pending_round_decisions: deque[tuple[int, int]] = deque()
        """(step index, prompt index) of each pending decision whether to request another round."""

    def run(self) -> Generator[tuple[int, int, SampleLabel | None]]:
        """Yield reports: the number of samples completed or skipped, the number of new tokens, and a label or None.

        There is a report at least every `_REPORT_SECONDS` of decoding. On an early exit, every finished sample
        is still passed to `add_sample`.
        """
        reported_tokens, reported_at = 0, time.monotonic()
        try:
            with closing(self._draw_samples()) as reports:
                for report in reports:
                    if report or time.monotonic() - reported_at >= _REPORT_SECONDS:
                        completed_count, sample_label = report or (0, None)
                        yield completed_count, self._sampler.tokens_drawn - reported_tokens, sample_label
                        reported_tokens, reported_at = self._sampler.tokens_drawn, time.monotonic()
        finally:
            for pending in self._pending_labels:
                pending.future.cancel()
            for finished in self._finished:
                self._record_sample(finished)

    def _draw_samples(self) -> Generator[_Report | None]:
        for prompt_index, prompt in enumerate(self._assignment.prompts):
            for sample in prompt.unlabeled_inputs:
                sample_label = self._submit_sample(sample).result()
                self._labels[prompt_index][sample.sample] = sample_label.label
                yield 0, sample_label
        yield from self._refill_sampler()
        previous_tokens = 0
        for finished in self._sampler.steps():
            if finished is None:
                self._step_index += 1
                self._detokenize_samples(_DETOKENIZED_TOKENS_PER_STEP + self._sampler.tokens_drawn - previous_tokens)
                previous_tokens = self._sampler.tokens_drawn
                yield from self._decide_rounds(self._step_index)
                yield from self._collect_labels(_MAX_PENDING_LABELS)
                self._start_prompts()
                yield None
                continue
            self._running_count -= 1
            if self._finish_sample(finished):
                yield from self._drain_samples()
            # Refill before `steps` ends, since restarting it would rebuild the KV cache and the CUDA graphs.
            yield from self._refill_sampler()
        yield from self._drain_samples()

    def _refill_sampler(self) -> Iterator[_Report]:
        """If the sampler is empty, drain finished samples and start prompts until it has a request or none remain."""
        while not self._running_count:
            yield from self._drain_samples()
            if not self._unstarted_prompts:
                return
            self._start_prompts()

    def _start_prompts(self) -> None:
        while self._unstarted_prompts and self._running_count + len(self._finished) < _MAX_SAMPLES_IN_FLIGHT:
            self._request_round(self._unstarted_prompts.popleft())

    def _request_round(self, prompt_index: int) -> bool:
        """Add the prompt's next round of samples to the sampler, and return whether the round has any."""
        prompt, max_tokens = self._assignment.prompts[prompt_index], self._params.max_new_tokens
        indices = get_next_sample_indices(self._labels[prompt_index], self._params, self._assignment.labeler.pair)
        if indices and len(self._labels[prompt_index]) + len(indices) < self._params.k:
            self._rounds[prompt_index] = indices
        self._unfinished_counts[prompt_index] = len(indices)
        token_ids, steering = tuple(prompt.token_ids), self._steerings.get(prompt.dataset.name)
        for index in indices:
            prefix = prompt.prefixes[index].completion_ids[:max_tokens] if index in prompt.prefixes else ()
            if len(prefix) == max_tokens:  # max_new_tokens was lowered.
                self._finish_sample(Finished((prompt_index, index), prefix, truncated=True))
            else:
                sample_seed = int(compute_digest(self._params.seed, prompt.prompt_id, index, digits=16), 16)
                self._sampler.add(Request((prompt_index, index), token_ids, sample_seed, prefix, steering))
                self._running_count += 1
        return bool(indices)

    def _finish_sample(self, finished: Finished) -> bool:
        """Queue `finished`, and return whether to label it now, while its prompt is still in the KV cache."""
        prompt_index, _ = _get_indices(finished)
        self._finished.append(finished)
        self._unfinished_counts[prompt_index] -= 1
        ends_round = prompt_index in self._rounds and not self._unfinished_counts[prompt_index]
        is_long = len(self._assignment.prompts[prompt_index].token_ids) >= _LONG_PROMPT_TOKENS
        if ends_round:
            self._round_ends.add(finished.key)
        return self._labeling_pool is None or (ends_round and is_long)

    def _drain_samples(self) -> Iterator[_Report]:
        """Detokenize and label every finished sample, and request the rounds that follow."""
        while self._finished or self._pending_round_decisions or self._pending_labels:
            self._detokenize_samples(max_tokens=1)
            if not (self._finished and self._labeling_pool):
                yield from self._collect_labels(max_pending=0)
                yield from self._decide_rounds(self._step_index + _LABEL_DELAY_STEPS)

    def _detokenize_samples(self, max_tokens: int) -> None:
        while self._finished and max_tokens > 0:
            finished = self._finished.popleft()
            max_tokens -= len(finished.tokens)
            prompt_index, index = _get_indices(finished)
            future = self._submit_sample(self._record_sample(finished))
            self._pending_labels.append(_PendingLabel(prompt_index, index, future))
            if finished.key in self._round_ends:
                self._round_ends.remove(finished.key)
                self._pending_round_decisions.append((self._step_index + _LABEL_DELAY_STEPS, prompt_index))

    def _submit_sample(self, sample: LabelerInput) -> Future[SampleLabel]:
        if self._labeling_pool:
            return self._labeling_pool.submit_sample(self._assignment.labeler, sample)
        future: Future[SampleLabel] = Future()
        future.set_result(self._assignment.labeler.label_sample(sample))
        return future

    def _collect_labels(self, max_pending: int) -> Iterator[_Report]:
        """Yield a report for each completed label, in order. Block while more than `max_pending` labels are queued."""
        pending = self._pending_labels
        while pending and (len(pending) > max_pending or pending[0].future.done()):
            yield self._collect_label()

    def _collect_label(self) -> _Report:
        prompt_index, index, future = self._pending_labels.popleft()
        self._labels[prompt_index][index] = (sample_label := future.result()).label
        return 1, sample_label

    def _decide_rounds(self, step_index: int) -> Iterator[_Report]:
        """For each round that is due by `step_index`, wait for its labels and request the next, if there is one."""
        while self._pending_round_decisions and self._pending_round_decisions[0][0] <= step_index:
            _, prompt_index = self._pending_round_decisions.popleft()
            labels = self._labels[prompt_index]
            for index in self._rounds.pop(prompt_index):
                while index not in labels:
                    yield self._collect_label()
            if not self._request_round(prompt_index):
                yield self._params.k - len(labels), None

    def _record_sample(self, finished: Finished) -> LabelerInput:
        prompt_index, index = _get_indices(finished)
        dataset = (prompt := self._assignment.prompts[prompt_index]).dataset
        completion = self._stop_strings.decode(finished.tokens, finished.truncated)
        tokens_key = compute_tokens_key([*prompt.token_ids, *finished.tokens])
        if dataset.steering:
            tokens_key = dataset.steering.extend_key(tokens_key, len(prompt.token_ids))
        sample_key = compute_digest(prompt.draw_key, index, tokens_key, digits=16)
        self._add_sample(
            {
                "draw_key": prompt.draw_key,
                "sample": index,
                "sample_key": sample_key,
                "parent_key": prompt.prefixes[index].sample_key if index in prompt.prefixes else None,
                "completion_ids": list(finished.tokens),
                "tokens_key": tokens_key,
                **completion.to_columns(),
                "truncated": finished.truncated,
            }
        )
        sequence_id = get_id_prefix(dataset.model, dataset.name) + sample_key
        return LabelerInput(
            sequence_id,
            index,
            prompt.prompt,
            completion.text,
            finished.truncated,
            prompt.gold,
            prompt.gold_text,
            prompt.in_reasoning,
        )


def _get_indices(finished: Finished) -> tuple[int, int]:
    return cast(tuple[int, int], finished.key)
