"""Starts workers early, so that they import torch and transformers while the driver does. These imports are slow."""

import gc
import sys
from contextlib import suppress
from importlib import import_module

from ...cluster import ClusterError, Executor
from ...store import Store
from ..config.study import StudyConfig


def prestart_workers(store: Store, study: StudyConfig, executor: Executor) -> None:
    """Start the embedded Ray and its actors, if the study is new to `store` and transformers is not imported yet.

    Do nothing on an external cluster: other jobs share its GPUs, so the input must be validated before reserving any.
    """
    if "transformers" in sys.modules or executor.is_joined or not _has_new_dataset(store, study):
        return
    with suppress(ClusterError):  # The error is raised again later if a worker is needed.
        executor.prestart_actors(executor.plan_placement(study.workers, study.gpus_per_worker), _import_engine)


def _has_new_dataset(store: Store, study: StudyConfig) -> bool:
    """Return whether `store` lacks a dataset for some model. Model names are unresolved, so only counts are used."""
    stored = {(dataset.model, dataset.framing.source_name) for dataset in store.list_datasets()}
    names = [name for _, name in stored]
    return any(names.count(dataset.dataset_name) < len(set(study.models)) for dataset in study.datasets)


def _import_engine() -> None:
    # These imports create a million objects that live until the process exits, so garbage collection only wastes time.
    gc.disable()
    try:
        for name in ("..engine", ".worker", "transformers.modeling_layers", "transformers.masking_utils"):
            import_module(name, __package__)
    finally:
        gc.freeze()
        gc.enable()
