"""Loads a model on an actor's devices, and translates the engine's exceptions."""

from collections.abc import Generator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ... import cluster
from ...store import Model
from ..datasets.models import ModelFiles
from ..errors import InputError
from .devices import check_gpus

if TYPE_CHECKING:
    from .. import engine


class InsufficientMemoryError(InputError):
    """The model does not fit on a worker's devices."""


def load_model_on_devices(record: Model, files: ModelFiles, placement: cluster.Placement) -> engine.Model:
    """Load the model. Engine errors become `InputError`, which the driver can unpickle without importing torch."""
    files.verify_revision(record)
    check_gpus(placement.gpus)
    import torch

    from .. import engine

    torch.set_num_threads(min(placement.threads, cluster.count_available_cores()))
    try:
        return engine.load_model(
            files.source,
            revision=files.revision,
            base=files.base,
            dtype=record.dtype,
            device={0: "cpu", 1: None}.get(placement.gpus, "auto"),
            memory_share=placement.memory_share,
        )
    except engine.ModelError as error:
        error_type = InsufficientMemoryError if isinstance(error, engine.ModelTooLargeError) else InputError
        raise error_type(str(error)) from None


@contextmanager
def translate_engine_errors() -> Generator[None]:
    """Convert engine exceptions to `AssignmentError`, so that the driver isolates the failing input."""
    import torch

    from ..engine import ModelError

    try:
        yield
    except ModelError as error:
        raise cluster.AssignmentError(str(error)) from None
    except (RuntimeError, IndexError) as error:
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        # After a CUDA error, every later CUDA call of the process fails.
        is_cuda_error = isinstance(error, torch.AcceleratorError) or "CUDA error" in cause
        raise (cluster.BrokenWorkerError if is_cuda_error else cluster.AssignmentError)(cause) from error
