"""Runs the pipelines of a study's models, concurrently if there are GPUs to share and otherwise sequentially."""

from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from functools import partial

from ...cluster import Executor
from ...store import Dataset, Store
from ..config.study import StudyConfig
from ..datasets.models import ResolvedModel
from ..labeling.labeler import Labeler
from .estimates import report_forecast
from .model_pipeline import ModelPipeline
from .sample_planning import find_unfinished_prompts
from .storage import check_free_space

type ModelDatasets = Sequence[tuple[ResolvedModel, list[Dataset]]]


def run_model_pipelines(
    store: Store, model_datasets: ModelDatasets, study: StudyConfig, labeler: Labeler, executor: Executor
) -> list[str]:
    """Sample, label and capture the work that is missing from `store`. Return one message per failed input."""
    # A Store object is not thread-safe, so each pipeline opens a new one.
    pipelines = [
        ModelPipeline(Store.open(store.path), model, datasets, study, labeler, executor)
        for model, datasets in model_datasets
    ]
    unfinished = [entry for _, group in model_datasets for entry in group if find_unfinished_prompts(store, entry)]
    if unfinished or len(pipelines) > 1:  # Fail early: a pipeline's own check can come after hours of other work.
        check_free_space(store, sum(pipeline.measure_missing_captures().bytes for pipeline in pipelines))
    plan_placement = partial(executor.plan_placement, study.workers, study.gpus_per_worker)
    if unfinished:
        report_forecast(store, unfinished, plan_placement(), executor.progress)
    can_share = len(pipelines) > 1 and study.workers is None
    pool_count = sum(pipeline.has_work() for pipeline in pipelines) if can_share else 1
    if pool_count > 1 and (placement := plan_placement()).gpus and placement.workers > 1:
        _run_concurrently(pipelines, pool_count)
    else:
        for pipeline in pipelines:
            pipeline.run()
    return [message for pipeline in pipelines for message in pipeline.skipped_inputs]


def _run_concurrently(pipelines: list[ModelPipeline], pool_count: int) -> None:
    with ThreadPoolExecutor(len(pipelines)) as threads:
        try:
            futures = [threads.submit(pipeline.run, pool_count) for pipeline in pipelines]
            for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                future.result()
        finally:
            for pipeline in pipelines:
                pipeline.stop_event.set()
