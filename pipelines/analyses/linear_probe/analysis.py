"""Planning and running the jobs of the linear-probe analysis."""

from dataclasses import dataclass
from functools import partial
from typing import Any, override

from ....cluster import Executor
from ....probes import AggregatingFitter, Fitter
from ....probes.estimators.sklearn_adapter import fit_estimator
from ....store import Store
from ...config.linear_probe import LinearProbeConfig
from ...dependencies import require_model_libraries
from ..base import Analysis, AnalysisJob, NamedDatasets, ResultTables, require_layers, require_logits
from ..common.bag_of_words import load_documents, score_baseline
from ..common.conditions import get_column_names, parse_condition
from ..common.examples import ArmName, Examples, load_examples, resolve_columns
from .arm_planning import find_test_model_datasets, plan_arm_sets
from .calibration import calibrate_headlines
from .methods import METHODS, needs_torch
from .refits import refit_transfer_arms
from .section import build_section
from .sweep import run_sweep
from .sweep_tables import build_sweep_tables


@dataclass(frozen=True)
class SweepJob(AnalysisJob[LinearProbeConfig]):
    arm_names: list[ArmName]
    estimator: Any = None
    """A scikit-learn classifier that replaces `config.methods`."""

    def create_fitters(self) -> dict[str, Fitter]:
        """Return the fitter of each method, by the name in the `method` column."""
        fitters = {method: METHODS[method].create_fitter(self.config.seed) for method in self.config.methods}
        if self.estimator is not None:
            fitters = {" ".join(repr(self.estimator).split()): partial(fit_estimator, self.estimator)}
        aggregation = self.config.aggregate
        return {
            method: AggregatingFitter(fit, aggregation) if aggregation and method != "attention" else fit
            for method, fit in fitters.items()
        }

    @override
    def get_settings(self) -> dict[str, Any]:
        settings = self.config.model_dump(exclude={"train", "test"})
        return settings | {"arms": self.arm_names, "methods": list(self.create_fitters())}

    @override
    def can_reuse(self, store: Store, result_number: int) -> bool:
        return self.estimator is None  # Two different estimators can have the same repr, and so the same key.


class LinearProbeAnalysis(Analysis[LinearProbeConfig, SweepJob]):
    spans_datasets = True
    build_section = staticmethod(build_section)

    @override
    def plan_jobs(self, config: LinearProbeConfig, store: Store, datasets: NamedDatasets) -> list[SweepJob]:
        jobs = create_jobs(config, store, datasets)
        for job in jobs:
            if config.features == "top-k":
                require_logits(config, job.datasets)
            else:
                require_layers(config.layers, job.datasets, config.site, store)
            labelled = {name: dataset for name, dataset in job.datasets.items() if name != config.control}
            resolve_columns(store, labelled, config)
            for dataset in labelled.values():
                parse_condition(config.where, get_column_names(store, dataset))
        return jobs

    @override
    def run_job(self, job: SweepJob, store: Store, executor: Executor) -> ResultTables:
        config = job.config
        examples = load_examples(store, job.datasets, config, executor.progress)
        _add_training_exclusions(examples, job)
        sweep = run_sweep(examples, job.arm_names, job.create_fitters(), config, executor)
        documents = load_documents(store, job.datasets, examples, config.where, config.seed)
        [(_, baselines)] = executor.run_tasks(score_baseline, documents, [sweep.arms])
        refits, calibrations = refit_transfer_arms(sweep, executor), calibrate_headlines(sweep, executor)
        return build_sweep_tables(sweep, refits, calibrations, baselines)


def create_jobs(
    config: LinearProbeConfig, store: Store, datasets: NamedDatasets, estimator: Any = None
) -> list[SweepJob]:
    """Return the jobs that train on one model's `datasets`, or no jobs if that model is in `config.test_model`.

    Raises:
        InputError: `config` names a dataset that does not exist, or a test model of another width.
    """
    if next(iter(datasets.values())).model in (config.test_model or ()):
        return []
    if needs_torch(config):
        require_model_libraries(f"methods={config.methods}")
    datasets = {**datasets, **find_test_model_datasets(config, store, datasets)}
    jobs = []
    for arm_names in plan_arm_sets(config, datasets):
        used_names = {config.control, *(name for arm in arm_names for name in (*arm.train, arm.test))}
        used_datasets = {name: dataset for name, dataset in datasets.items() if name in used_names}
        jobs.append(SweepJob(config, used_datasets, arm_names, estimator))
    return jobs


def _add_training_exclusions(examples: Examples, job: SweepJob) -> None:
    """Append the exclusions of the training-only and control datasets to each test dataset's `left_out` metadata."""
    test_names = {arm.test for arm in job.arm_names}
    exclusions = [
        f"{metadata['left_out']} of the training dataset {name}"
        for name, metadata in examples.metadata.items()
        if name not in test_names and metadata["left_out"]
    ]
    if examples.control_set and examples.control_set.left_out:
        exclusions.append(f"{examples.control_set.left_out} of the control dataset {job.config.control}")
    for metadata in (examples.metadata[name] for name in test_names):
        metadata["left_out"] = "; ".join(filter(None, [metadata["left_out"], *exclusions])) or None
