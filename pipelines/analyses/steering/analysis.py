"""The steering analysis: label rates and output degradation at each scale, compared with a random direction."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

import polars as pl

from ....cluster import Executor
from ....probes import merge_groups
from ....store import Dataset, Steering, Store
from ....store.views import RESULTS
from ...config.steering import SteeringConfig
from ...config.study import StudyConfig
from ...datasets.preparation import PreparedDataset
from ...datasets.text_hashes import hash_texts
from ...errors import InputError
from ...labeling.label_files import normalize_class_names
from ...progress import Progress
from ..base import Analysis, AnalysisJob, NamedDatasets, ResultTables
from ..common.grouping import GroupedRows, group_rows
from .logprobs import add_logprobs
from .metrics import DIRECTION, RANDOM, compute_steering_metrics
from .section import build_section
from .sweep import Sweep

_SCHEMA = RESULTS | {"steer_scale": pl.Float64, "label": pl.String, "groups": pl.Int64, "left_out": pl.String}
_SCORE_COLUMNS = ("dataset", "arm", "steer_scale", "sequence_id", "prompt_id", "sample", "group", "label", "truncated")


class SteeringAnalysis(Analysis[SteeringConfig]):
    spans_datasets = True
    build_section = staticmethod(build_section)

    def create_dataset_preparer(self, study: StudyConfig) -> Callable[..., Iterable[PreparedDataset]]:
        return Sweep(study).prepare_datasets

    def plan_jobs(
        self, config: SteeringConfig, store: Store, datasets: NamedDatasets
    ) -> Sequence[AnalysisJob[SteeringConfig]]:
        """Return a job for each sweep: its dataset at scale 0, followed by its other datasets that have samples."""
        if not any(dataset.steering for dataset in datasets.values()):
            raise InputError(f"{', '.join(datasets)}: no samples are steered; run `sample` with --steer or --ablate")
        jobs = []
        for baseline in (dataset for dataset in datasets.values() if dataset.steering and not dataset.steering.scale):
            sweep = [dataset for dataset in store.list_datasets(baseline.model) if _is_same_sweep(dataset, baseline)]
            sweep = [dataset for dataset in sweep if _has_samples(store, dataset)]
            sweep.sort(key=lambda dataset: (_get_steering(dataset).is_control, _get_steering(dataset).scale))
            jobs.append(AnalysisJob(config, {dataset.name: dataset for dataset in (baseline, *sweep)}))
        return jobs

    def run_job(self, job: AnalysisJob[SteeringConfig], store: Store, executor: Executor) -> ResultTables:
        datasets = list(job.datasets.values())
        _check_labelers(store, datasets)
        baseline, prompts = datasets[0], _read_grouped_prompts(store, datasets[0], executor.progress)
        samples = pl.concat(_read_samples(store, dataset) for dataset in datasets)
        if samples["label"].count():  # Label files may spell the same class differently.
            samples = samples.with_columns(label=normalize_class_names(samples["label"], executor.progress))
        samples = samples.join(prompts.select("prompt_id", "group"), on="prompt_id", maintain_order="left")
        samples = add_logprobs(samples, baseline, job.config, store, executor).select(*_SCORE_COLUMNS, "logprob")
        rows = [*compute_steering_metrics(samples, job.config), _count_fitted_prompts(store, baseline, prompts)]
        unlabelled = dict(samples.filter(pl.col("label").is_null())["dataset"].value_counts().iter_rows())
        constants = {"model": baseline.model, "analysis": job.config.kind, "groups": prompts["group"].n_unique()}
        for row in rows:
            row |= constants
            if row.get("label") and (count := unlabelled.get(row["dataset"])):
                row["left_out"] = f"{count:,} samples with no label"
        return {"results": pl.DataFrame(rows, _SCHEMA), "scores": samples}


def _get_steering(dataset: Dataset) -> Steering:
    assert dataset.steering is not None
    return dataset.steering


def _is_same_sweep(dataset: Dataset, baseline: Dataset) -> bool:
    keys = [(d.steering and d.steering.sweep, d.framing, d.source, d.sampling, d.group) for d in (dataset, baseline)]
    return keys[0] == keys[1]


def _has_samples(store: Store, dataset: Dataset) -> bool:
    """Return whether `dataset` has samples. An interrupted run can commit a dataset before its first sample."""
    return not store.samples(dataset.model, dataset.name).select("sample").head(1).collect().is_empty()


def _check_labelers(store: Store, datasets: list[Dataset]) -> None:
    """Raise `InputError` if the labelers differ, which would confound the rates. All label files count as one."""
    records = {dataset.name: labels.labeler for dataset in datasets if (labels := store.get_labels(dataset))}
    labelers = [(name, "file" if "file" in record else record) for name, record in records.items()]
    for (name, labeler), (other_name, other_labeler) in pairwise(labelers):
        if labeler != other_labeler:
            raise InputError(
                f"{name} and {other_name} have different labelers; "
                "run `layertap relabel` on the whole store, and then `layertap steering`"
            )


def _read_grouped_prompts(store: Store, dataset: Dataset, progress: Progress) -> pl.DataFrame:
    prompts = store.read_inputs(dataset)
    grouping = group_rows([GroupedRows(dataset, prompts.with_columns(sequence_id="prompt_id"), None)], progress)
    return prompts.select("prompt_id", "prompt", group=pl.Series(merge_groups(*grouping.keys)))


def _read_samples(store: Store, dataset: Dataset) -> pl.DataFrame:
    """Return the samples that were drawn regardless of labels. Extra `until_pair` samples would bias the rates."""
    steering = _get_steering(dataset)
    samples = store.samples(dataset.model, dataset.name).filter("always_drawn")
    columns = ("dataset", "sequence_id", "prompt_id", "sample", "label", "truncated", "token_ids", "prompt_length")
    arm = pl.lit(RANDOM if steering.is_control else DIRECTION)
    return samples.select(*columns, arm=arm, steer_scale=pl.lit(steering.scale, pl.Float64)).collect()


def _count_fitted_prompts(store: Store, baseline: Dataset, prompts: pl.DataFrame) -> dict[str, object]:
    """Return the result row that counts the `prompts` that are among the direction's training texts."""
    row = {"dataset": baseline.name, "arm": DIRECTION, "metric": "fitted-prompts", "n": len(prompts)}
    if not (training_hashes := set(store.read_direction(_get_steering(baseline).direction)[1])):
        return row | {"flag": "the direction's file does not record its training texts"}
    prompt_hashes = hash_texts(prompts["prompt"], baseline.framing.conversations)
    return row | {"value": sum(not training_hashes.isdisjoint(hashes) for hashes in prompt_hashes)}
