"""Runs the missing sampling, labeling, pairing and capture of one model's datasets."""

import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import polars as pl

from ...cluster import Executor
from ...store import Dataset, Store
from ..config.study import StudyConfig
from ..datasets.models import ResolvedModel
from ..errors import InputError
from ..labeling.labeler import Labeler, LabelerInput, NullLabeler, SampleLabel
from ..labeling.versions import get_active_labeler, label_on_tasks, update_labels
from .capture_planning import (
    CaptureAssignment,
    CaptureSize,
    exclude_committed,
    iterate_capture_windows,
    measure_missing_captures,
    split_captures,
    sum_sizes,
)
from .recovery import FailureRecovery, SkippedInputs
from .sample_planning import PromptState, SamplingAssignment, find_prompts_to_sample, find_unfinished_prompts
from .storage import check_free_space
from .worker import ModelWorker, WorkerEvent
from .worker_group import WorkerGroup

_MAX_PASSES = 5


class ModelPipeline:
    """The stages of one model. It connects to Ray and loads the model only if work is missing from the store."""

    def __init__(
        self,
        store: Store,
        model: ResolvedModel,
        datasets: list[Dataset],
        study: StudyConfig,
        labeler: Labeler,
        executor: Executor,
    ) -> None:
        self._store, self._model, self._datasets, self._labeler = store, model.record, datasets, labeler
        self._executor, self._progress = executor, executor.progress
        self._shown_notes: set[str] = set()
        self._worker_labels: dict[str, SampleLabel] = {}
        """The uncommitted labels that workers have reported, by sequence_id."""
        self._skipped: dict[str | None, SkippedInputs] = {}
        """The inputs skipped in sampling, by the name of each group's first dataset, and in capture, under None."""
        create_worker = partial(ModelWorker, store.path, model.record, model.files, commit_seconds=study.commit_seconds)
        self._worker_group = WorkerGroup(store, create_worker, executor, study.workers, study.gpus_per_worker)
        self.stop_event = threading.Event()

    @property
    def skipped_inputs(self) -> list[str]:
        return [message for skipped in self._skipped.values() for message in skipped.messages.values()]

    def has_work(self) -> bool:
        needs_samples = any(find_unfinished_prompts(self._store, dataset) for dataset in self._datasets)
        return needs_samples or self.measure_missing_captures().bytes > 0

    def measure_missing_captures(self, skipped_keys: Collection[str] = ()) -> CaptureSize:
        return sum_sizes(measure_missing_captures(self._store, self._datasets, skipped_keys).values())

    def run(self, pool_count: int = 1) -> None:
        """Run all stages, on a cluster that `pool_count` pipelines share."""
        self._worker_group.pool_count = pool_count
        self._worker_group.run_with_retries(self._run_stages)

    def _run_stages(self) -> None:
        groups: dict[tuple[str, str], list[Dataset]] = {}
        for dataset in (dataset for dataset in self._datasets if dataset.sampling):
            name = dataset.steering.sweep if dataset.steering else dataset.name
            groups.setdefault((name, dataset.framing.style), []).append(dataset)
        for (name, _), datasets in groups.items():
            self._sample_datasets(name, datasets)
        self._capture_datasets()

    def _check_not_replaced(self) -> None:
        """Raise if another job has replaced the model or a dataset, since work for the old version is never read."""
        if self._store.get_model(self._model.name).weights != self._model.weights:
            raise InputError(
                f"another job has written to {self._store.path} with another dtype or revision of {self._model.name}; "
                "use another --store"
            )
        for dataset in self._datasets:
            self._store.check_current(dataset.model, dataset.name, dataset.content)

    def _sample_datasets(self, name: str, datasets: list[Dataset]) -> None:
        """Draw and label the missing samples of the dataset `name`, or of all scales of the steering sweep `name`."""
        skipped = SkippedInputs(sum(map(self._store.count_inputs, datasets)), self._progress)
        skipped = self._skipped.setdefault(datasets[0].name, skipped)
        recovery = FailureRecovery(self._exclude_sampled, self._identify_prompt, skipped)
        # The first pass samples and the second commits the labels. More are needed if another writer committed first.
        for _ in range(_MAX_PASSES):
            self._check_not_replaced()
            self._commit_labels(datasets)
            if missing := self._find_missing_samples(datasets, skipped.messages):
                worker_count = self._worker_group.get_pool().worker_count
                assignments = [part for assignment in missing for part in assignment.split_among_workers(worker_count)]
                total = sum(assignment.remaining_work for assignment in missing)
                for event in self._run_stage("sample", assignments, recovery, f"sampling {name}", total):
                    if event.sample_label:
                        self._worker_labels[event.sample_label.sequence_id] = event.sample_label
            elif not any(map(self._has_pending_labels, datasets)):
                return
        raise InputError(f"another job is modifying {name} in {self._store.path}; rerun after it ends")

    def _commit_labels(self, datasets: list[Dataset]) -> None:
        for dataset in datasets:
            update_labels(self._store, dataset, self._labeler, self._worker_labels, self._label_samples, self._progress)
        self._worker_labels.clear()

    def _find_missing_samples(self, datasets: list[Dataset], skipped_keys: Collection[str]) -> list[SamplingAssignment]:
        """Return one assignment for each distinct labeler."""
        prompts_by_labeler: dict[Labeler | NullLabeler, list[PromptState]] = {}
        for dataset in datasets:
            prompts = [p for p in find_prompts_to_sample(self._store, dataset, {}) if p.draw_key not in skipped_keys]
            if prompts:  # Skip finished datasets, because loading their labeler could fail.
                labeler = get_active_labeler(self._store, dataset, self._labeler)
                prompts_by_labeler.setdefault(labeler, []).extend(prompts)
        return [SamplingAssignment(labeler, prompts) for labeler, prompts in prompts_by_labeler.items()]

    def _has_pending_labels(self, dataset: Dataset) -> bool:
        if not self._store.samples(dataset.model, dataset.name).select("label").collect()["label"].has_nulls():
            return False
        return not isinstance(get_active_labeler(self._store, dataset, self._labeler), NullLabeler)

    def _exclude_sampled(self, assignment: SamplingAssignment) -> SamplingAssignment:
        remaining = []
        for _, group in groupby(assignment.prompts, lambda prompt: prompt.dataset.name):
            prompts = list(group)
            prompt_ids = [prompt.prompt_id for prompt in prompts]
            remaining += find_prompts_to_sample(self._store, prompts[0].dataset, self._worker_labels, prompt_ids)
        return replace(assignment, prompts=remaining)

    def _identify_prompt(self, assignment: SamplingAssignment) -> tuple[str, str]:
        [prompt] = assignment.prompts
        location = f"{prompt.dataset.name} on {self._model.name} (prompt_id {prompt.prompt_id})"
        return prompt.draw_key, f"the prompt {prompt.prompt[:40]!r} of {location}"

    def _label_samples(self, labeler: Labeler, samples: Sequence[LabelerInput]) -> list[SampleLabel]:
        self._worker_group.release_cores()
        return label_on_tasks(labeler, samples, self._executor)

    def _capture_datasets(self) -> None:
        self._check_not_replaced()
        missing = self.measure_missing_captures()
        input_count = max(missing.sequences, sum(map(self._store.count_inputs, self._datasets)))
        skipped = self._skipped[None] = SkippedInputs(input_count, self._progress)
        recovery = FailureRecovery(partial(exclude_committed, self._store, self._model), self._identify_text, skipped)
        # Capture again while activations are missing, such as after a concurrent `verify --repair` dropped some.
        for _ in range(_MAX_PASSES):
            if not missing.sequences:
                return
            check_free_space(self._store, missing.bytes)
            windows = iterate_capture_windows(self._store, self._datasets, skipped.messages)
            assignments = split_captures(windows, missing.tokens, self._worker_group.get_pool().worker_count)
            for _ in self._run_stage("capture", assignments, recovery, "capturing", missing.tokens):
                pass
            self._check_not_replaced()
            missing = self.measure_missing_captures(skipped.messages)
        raise InputError(f"another job is modifying {self._store.path}; rerun after it ends")

    def _identify_text(self, assignment: CaptureAssignment) -> tuple[str, str]:
        tokens_key = assignment.sequences["tokens_key"].item()
        is_in_study = pl.col("dataset").is_in([dataset.name for dataset in self._datasets])
        rows = self._store.sequences(self._model.name).filter(is_in_study, tokens_key=tokens_key)
        text, dataset, sequence_id = rows.select("text", "dataset", "sequence_id").head(1).collect().row(0)
        return tokens_key, f"the text {text[:40]!r} of {dataset} on {self._model.name} (sequence_id {sequence_id})"

    def _run_stage(
        self, method: str, assignments: Iterable[Any], recovery: FailureRecovery[Any], title: str, total: int
    ) -> Iterator[WorkerEvent]:
        with self._progress.stage(f"{self._model.name.rpartition('/')[2]}: {title}", total) as advance:
            for event in self._worker_group.get_pool().run(method, assignments, self.stop_event, recovery):
                if event.note and event.note not in self._shown_notes:
                    self._shown_notes.add(event.note)
                    self._progress.note(event.note)
                advance(event.steps, event.tokens)
                yield event
