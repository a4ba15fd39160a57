"""The worker of a model actor: it samples, labels and captures, and writes directly to the store."""

import warnings
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...cluster import Placement, count_available_cores
from ...store import Model, Steering, StorageError, Store
from ...store.compression import Compressor
from ...store.records import split_site_layer
from ...store.unit_writer import UnitWriter
from ..datasets.models import ModelFiles
from ..errors import InputError
from ..labeling.labeler import SampleLabel
from .capture_planning import CaptureAssignment
from .labeling_pool import LabelingPool
from .model_loading import load_model_on_devices, translate_engine_errors
from .sample_planning import SamplingAssignment
from .storage import retry_storage_generator
from .writers import ActivationWriter, SampleWriter, WritePipeline

if TYPE_CHECKING:
    from .. import engine
    from ..datasets.tokenizer import Tokenizer
    from ..engine import Captured

_MAX_COMPRESSION_PROCESSES = 16
_MAX_LABELING_PROCESSES = 8


class WorkerEvent(NamedTuple):
    """A worker's progress report. Arrays are never sent to the driver."""

    steps: int = 0
    """The increment of the progress bar: samples when sampling, and tokens when capturing."""
    tokens: int = 0
    sample_label: SampleLabel | None = None
    note: str | None = None


def _create_note(message: str) -> WorkerEvent:
    return WorkerEvent(note=message)


def _count_idle_cores(placement: Placement) -> int:
    """Return the number of cores available for subprocesses. It is 0 on CPUs, where the model uses every core."""
    return min(placement.threads, count_available_cores()) - 1 if placement.gpus else 0


def create_compressor(placement: Placement) -> Compressor:
    process_count = min(_count_idle_cores(placement), _MAX_COMPRESSION_PROCESSES)
    # Two threads for each subprocess: one copies or writes while the other's block is compressed.
    return Compressor(2 * process_count or min(placement.threads, count_available_cores(), 4), process_count)


class ModelWorker:
    """Runs assignments on one model. It commits finished work even if an assignment raises or is interrupted."""

    def __init__(
        self, store: Path | str, model: Model, files: ModelFiles, placement: Placement, commit_seconds: float = 0
    ) -> None:
        self._store = Store.open(store)
        self._record, self._files, self._commit_seconds = model, files, commit_seconds
        self._placement, self._idle_cores = placement, _count_idle_cores(placement)
        self._write_pipeline = WritePipeline()
        self.load_model(placement)

    def load_model(self, placement: Placement) -> None:
        self._model = model = load_model_on_devices(self._record, self._files, placement)
        if not model.fast:
            warnings.warn(f"{self._record.name} runs on the plain, slower path: {model.why_plain}", stacklevel=1)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return self._files.load_tokenizer(self._record.date)

    @cached_property
    def _compressor(self) -> Compressor:
        return create_compressor(self._placement)

    @cached_property
    def _labeling_pool(self) -> LabelingPool | None:
        return LabelingPool(min(self._idle_cores, _MAX_LABELING_PROCESSES)) if self._idle_cores else None

    def _load_steering(self, record: Steering | None) -> engine.Steering | None:
        from .. import engine

        if record is None or not record.scale:
            return None
        direction, _ = self._store.read_direction(record.direction)
        return engine.Steering(direction, record.layer, record.scale, record.positions == "completion")

    def sample(self, assignment: SamplingAssignment) -> Iterator[WorkerEvent]:
        """Generate the missing samples. `WorkerEvent.steps` also counts the samples that `until_pair` skips."""
        from .sampling_loop import SamplingLoop

        if self._labeling_pool:
            self._labeling_pool.preload_labeler(assignment.labeler)
        writer = SampleWriter(self._store, self._record.weights, self._commit_seconds)
        records = {prompt.dataset.name: prompt.dataset.steering for prompt in assignment.prompts}
        steerings = {name: steering for name, record in records.items() if (steering := self._load_steering(record))}
        loop = SamplingLoop(self._model, self._tokenizer, assignment, steerings, writer.add_sample, self._labeling_pool)
        try:
            with translate_engine_errors(), closing(loop.run()) as reports:
                for steps, tokens, sample_label in reports:
                    yield WorkerEvent(steps, tokens, sample_label)
                    if writer.is_due:
                        writer.start_commit()
                    if writer.has_failed:
                        yield from retry_storage_generator(writer.flush, _create_note)
            yield from retry_storage_generator(writer.flush, _create_note)
        except StorageError:
            raise  # Skip the flush below: if it failed, the driver would see a new outage and retry the stage.
        except BaseException:
            with suppress(StorageError):  # If the pending commit fails, `flush` commits its samples again.
                writer.wait_for_commit()
            writer.flush()
            raise

    def capture(self, assignment: CaptureAssignment) -> Iterator[WorkerEvent | Future[None]]:
        """Teacher-force the sequences. Yield progress events, then a future that resolves after the last commit."""
        committed_keys: set[str] = set()
        yield from retry_storage_generator(
            lambda: self._capture_once(assignment.exclude_keys(committed_keys), committed_keys), _create_note
        )

    def _capture_once(self, assignment: CaptureAssignment, committed: set[str]) -> Iterator[WorkerEvent | Future[None]]:
        record, spans, lengths = self._record, assignment.get_spans(), assignment.get_lengths()
        open_unit = partial(
            UnitWriter, self._store.log, record.weights, record.dtype, assignment.site_layers, self._compressor
        )
        writer = ActivationWriter(self._write_pipeline, open_unit, self._commit_seconds, committed)
        try:
            for batch in self.capture_batches(assignment):
                writer.append_batch([span for index in batch.indices for span in spans[index]], batch)
                token_count = int(lengths[batch.indices].sum())
                yield WorkerEvent(token_count, token_count)
            yield writer.close()
        finally:
            writer.close().result()

    def capture_batches(self, assignment: CaptureAssignment) -> Iterator[Captured]:
        from ..engine import ModelError, Site, capture

        sites = [Site(*split_site_layer(site_layer)) for site_layer in assignment.site_layers]
        try:
            self._model.check_sites(sites)
        except ModelError as error:  # No input is the cause, so the assignment must not be split and retried.
            raise InputError(f"{self._record.name}: {error}; remove it with --sites or --layers") from None
        positions = [
            np.concatenate([np.arange(span.first, span.stop) for span in spans]) for spans in assignment.get_spans()
        ]
        sequences, steering = assignment.sequences["token_ids"].to_list(), self._load_steering(assignment.steering)
        prompt_lengths = assignment.sequences["prompt_length"].to_list() if steering else None
        with translate_engine_errors():
            yield from capture(self._model, sequences, positions, sites, assignment.top_k, steering, prompt_lengths)
