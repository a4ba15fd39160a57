"""The training actor. It imports torch only when it starts, so that the driver can import this module."""

from collections.abc import Iterator

from ...errors import InputError
from ...stages.devices import check_gpus
from .job import TrainingJob, TrainingResult


class SaeWorker:
    def __init__(self, threads: int, gpus: int) -> None:
        import torch

        check_gpus(gpus)
        torch.set_num_threads(threads)
        self._device = torch.device("cuda" if gpus else "cpu")

    def train(self, job: TrainingJob) -> Iterator[int | TrainingResult]:
        """Yield the progress, from 0 to `PROGRESS_STEPS`, and then the result."""
        import torch

        from .training import train_autoencoder

        try:
            yield from train_autoencoder(job, self._device)
        except torch.OutOfMemoryError:
            raise InputError("the autoencoder does not fit in GPU memory; lower --features or --batch") from None
