"""The `sae` analysis: trains an autoencoder on one layer of a dataset, scores it and exports it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ....cluster import ClusterError, Executor
from ....store import Store
from ....store.analysis_versions import ANALYSIS_VERSIONS
from ....store.keys import compute_digest
from ...config.sae import SaeConfig
from ...errors import InputError
from ..base import Analysis, AnalysisJob, NamedDatasets, ResultTables, require_layers
from ..common.conditions import get_column_names, parse_condition
from .hyperparameters import resolve_k
from .job import PROGRESS_STEPS, TrainingJob, TrainingResult
from .rows import get_group_columns, select_rows
from .saelens import CONFIG_FILE, describe_tokenization, serialize_autoencoder
from .section import build_section
from .tables import Row, build_result_tables
from .worker import SaeWorker


@dataclass(frozen=True)
class SaeJob(AnalysisJob[SaeConfig]):
    output_directory: Path | None = None
    """A local directory that receives the SAELens files instead of the store."""

    def can_reuse(self, store: Store, result_number: int) -> bool:
        saved = store.details(result_number, "results")["saved"][0]
        return self.output_directory is None and store.read_derived_file(f"{saved}/{CONFIG_FILE}") is not None

    def save_files(self, store: Store, files: dict[str, bytes]) -> str:
        """Write `files` and return their directory, whose name includes a hash of the dataset's state and settings."""
        version = ANALYSIS_VERSIONS[self.config.kind]
        key = compute_digest(store.get_dataset_state(self.dataset), self.get_settings(), version, digits=12)
        name = f"{re.sub('[^A-Za-z0-9]+', '-', self.dataset.name)[:40]}-{key}"
        if self.output_directory is None:
            for file_name, content in files.items():
                store.write_derived_file(f"autoencoders/{name}/{file_name}", content)
            return f"autoencoders/{name}"
        (self.output_directory / name).mkdir(exist_ok=True)
        for file_name, content in files.items():
            (self.output_directory / name / file_name).write_bytes(content)
        return str(self.output_directory / name)


class SaeAnalysis(Analysis[SaeConfig, SaeJob]):
    build_section = staticmethod(build_section)

    def plan_jobs(self, config: SaeConfig, store: Store, datasets: NamedDatasets) -> Sequence[SaeJob]:
        for dataset in datasets.values():
            resolve_k(config, store.get_model(dataset.model).width)
            parse_condition(config.where, get_column_names(store, dataset))
            get_group_columns(store, dataset, config)
        require_layers(None if config.layer is None else [config.layer], datasets, config.site, store)
        return [SaeJob(config, {dataset.name: dataset}) for dataset in datasets.values()]

    def run_job(self, job: SaeJob, store: Store, executor: Executor) -> ResultTables:
        dataset, config, model = job.dataset, job.config, store.get_model(job.dataset.model)
        rows = select_rows(store, dataset, config, executor.progress)
        selection = store.select_rows(rows.iter_token_rows())
        layer = _select_layer(selection.get_layers(config.site), model.n_layers, config)
        training_job = TrainingJob(selection, rows.ranges, layer, config)
        result = _train_on_actor(training_job, executor, f"{dataset.name}: autoencoder on layer {layer}")

        origin, labels = {"model": dataset.model, "dataset": dataset.name}, store.get_labels(dataset)
        metadata: Row = origin | {"revision": model.revision, "population": rows.description}
        metadata |= result.hyperparameters._asdict() | {"layer": layer, "site": config.site}
        files = serialize_autoencoder(result.weights, metadata, describe_tokenization(store, dataset))
        common: Row = origin | {"population": rows.description, "grouped_by": rows.grouped_by}
        common |= {"left_out": rows.left_out}
        common |= {"saved": job.save_files(store, files), "label_version": labels and labels.version}
        return build_result_tables(store, dataset, training_job, result, common)


def _select_layer(stored_layers: list[int], layer_count: int, config: SaeConfig) -> int:
    """Return `config.layer` or, if None, the stored layer nearest 7/8 of the model's depth."""
    if not stored_layers or config.layer not in (None, *stored_layers):
        raise InputError(f"the rows have layers={stored_layers} at site={config.site}; pass one as --layer, or capture")
    # The default is not the last layer, because that mostly encodes the next token.
    target = 7 / 8 * (layer_count - 1) if config.layer is None else config.layer
    return min(stored_layers, key=lambda layer: abs(layer - target))


def _train_on_actor(job: TrainingJob, executor: Executor, title: str) -> TrainingResult:
    placement, completed = executor.plan_placement(1, 0 if job.config.gpus_per_worker == 0 else None), 0
    pool = executor.create_actor_pool(partial(SaeWorker, placement.threads, placement.gpus), placement)
    with executor.progress.stage(title, PROGRESS_STEPS) as advance, pool:
        for event in pool.run("train", [job]):
            if isinstance(event, TrainingResult):
                advance(PROGRESS_STEPS - completed, 0)
                return event
            advance(max(event - completed, 0), 0)  # A restarted actor counts from 0 again.
            completed = max(completed, event)
    raise ClusterError("the autoencoder's worker exited without a result; run the command again")
