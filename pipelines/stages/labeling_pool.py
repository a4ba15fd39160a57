"""Labels samples in subprocesses, so that labeling does not block the thread that launches GPU kernels."""

from concurrent.futures import Future, ThreadPoolExecutor

from ...cluster import BrokenWorkerError
from ...store.process_pool import ProcessDiedError, ProcessPool
from ..labeling.labeler import Labeler, LabelerInput, NullLabeler, SampleLabel


class LabelingPool:
    def __init__(self, process_count: int) -> None:
        self._process_count = process_count
        self._processes = ProcessPool(process_count)
        self._executor = ThreadPoolExecutor(process_count, "label")

    def preload_labeler(self, labeler: Labeler | NullLabeler) -> None:
        """Load `labeler` in the subprocesses in the background. Errors surface later, in `submit_sample`'s future."""
        for _ in range(self._process_count):
            self._executor.submit(self._processes.call_function, labeler.validate)

    def submit_sample(self, labeler: Labeler | NullLabeler, sample: LabelerInput) -> Future[SampleLabel]:
        return self._executor.submit(self._label_sample, labeler, sample)

    def _label_sample(self, labeler: Labeler | NullLabeler, sample: LabelerInput) -> SampleLabel:
        try:
            return self._processes.call_function(labeler.label_sample, sample)
        except ProcessDiedError as error:
            # The driver handles this as an actor failure, and splits the assignment to find the failing prompt.
            raise BrokenWorkerError(f"the labeler crashed or hung on {sample}: {error}") from None
