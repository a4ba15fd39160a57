"""Validates the datasets and runs the token probe of the error-awareness study."""

from collections.abc import Sequence

import polars as pl

from ....cluster import Executor
from ....probes import InsufficientDataError, require_groups
from ....store import Dataset, Store
from ...config.linear_probe import LinearProbeConfig
from ...config.token_probe import TokenProbeConfig
from ...errors import InputError
from ..base import Analysis, AnalysisJob, NamedDatasets, ResultTables, map_tasks, require_logits
from ..common.bag_of_words import load_documents
from ..common.examples import load_examples, resolve_columns
from .section import build_section
from .tables import build_tables
from .training import train_on_dataset

_TRUTH_VALUES = ({"0", "1"}, {"incorrect", "correct"})


class TokenProbeAnalysis(Analysis[TokenProbeConfig]):
    spans_datasets = True
    build_section = staticmethod(build_section)

    def plan_jobs(self, config: TokenProbeConfig, store: Store, datasets: NamedDatasets) -> Sequence[AnalysisJob]:
        require_logits(config, datasets)
        resolve_columns(store, datasets, LinearProbeConfig())
        for dataset in datasets.values():
            if not dataset.sampling:
                _check_labels(store, dataset)
        return super().plan_jobs(config, store, datasets)

    def run_job(self, job: AnalysisJob[TokenProbeConfig], store: Store, executor: Executor) -> ResultTables:
        config, names = job.config, list(job.datasets)
        example_config = LinearProbeConfig(pool="last", seed=config.seed)
        examples = load_examples(store, job.datasets, example_config, executor.progress)
        if len(examples.classes or ()) != 2:
            raise InputError(f"the token probe needs the same two labels in every dataset, not {examples.classes}")
        documents = load_documents(store, job.datasets, examples, None, config.seed)
        outputs = map_tasks(executor, "token probe", train_on_dataset, (examples, documents, config), names)
        model = job.datasets[names[0]].model
        tables = build_tables(examples, dict(zip(names, outputs, strict=True)), store.read_vocabulary(model), config)
        texts = store.sequences(model).select("sequence_id", "text")
        worst = tables["worst"].lazy().join(texts, on="sequence_id", maintain_order="left")
        return tables | {"worst": worst.collect()}


def _check_labels(store: Store, dataset: Dataset) -> None:
    """Raise `InputError` unless the labels are a pair in `_TRUTH_VALUES` and each occurs in enough groups."""
    rows = store.sequences(dataset.model, dataset.name).drop_nulls("label")
    labels, groups = rows.select("label", group=pl.col(dataset.group or "text").cast(pl.String).fill_null("")).collect()
    labels = labels.cast(pl.Int64) if labels.dtype == pl.Boolean else labels
    classes = labels.unique().sort().cast(pl.String)
    if len(classes) != 2 or set(classes.str.to_lowercase()) not in _TRUTH_VALUES:
        raise InputError(
            f"{dataset.name}: the token probe needs the labels 1 (true) and 0 (false), not {classes.to_list()[:9]}"
        )
    try:
        require_groups(labels, groups)
    except InsufficientDataError as error:
        raise InputError(f"{dataset.name}: {error}") from None
