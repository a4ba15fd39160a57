"""The interface that every analysis implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import polars as pl

from ...cluster import Executor
from ...store import Dataset, Store
from ..config.base import AnalysisConfig
from ..config.study import StudyConfig
from ..errors import InputError
from ..formatting import Estimate, list_distinct
from ..reporting.section import Section

type NamedDatasets = Mapping[str, Dataset]
"""Datasets of one model, by the names that the `train` and `test` settings use."""
type ResultTables = dict[str, pl.DataFrame]
"""`results` is appended to the store's results table. The other tables are read with `store.details`."""


@dataclass(frozen=True)
class AnalysisJob[C: AnalysisConfig]:
    """The computation of one stored result. An analysis that needs more fields subclasses it."""

    config: C
    datasets: NamedDatasets

    @property
    def dataset(self) -> Dataset:
        """The dataset of a job that has exactly one."""
        [dataset] = self.datasets.values()
        return dataset

    def get_settings(self) -> dict[str, Any]:
        """Return the settings that are stored with the result and hashed into its key."""
        return self.config.model_dump()

    def can_reuse(self, store: Store, result_number: int) -> bool:
        """Return whether the up-to-date result `result_number`, which has this job's key, makes the job unnecessary."""
        return True


@dataclass(frozen=True)
class Result[C: AnalysisConfig]:
    """A stored result, with its rows of the results table."""

    number: int
    config: C
    settings: dict[str, Any]
    """The job's `get_settings()`, for grouping and display."""
    datasets: list[Dataset]
    rows: pl.DataFrame
    name: str = ""
    """The label in a legend, unique within a section."""
    subject: str = ""
    """The legend label before it was made unique. All results of one model have the same `subject`."""

    def select_rows(self, **columns: Any) -> pl.DataFrame:
        """Return the rows that match the values in `columns`. None matches null."""
        return self.rows.filter(pl.col(name).eq_missing(value) for name, value in columns.items())

    def get_curve(self, **columns: Any) -> list[dict[str, Any]]:
        """Return `select_rows(**columns)` as dictionaries."""
        return self.select_rows(**columns).to_dicts()

    def get_estimate(self, analysis: str, arm: str, metric: str = "auc", **columns: Any) -> Estimate:
        """Return the matching row, or an empty estimate if there is none. Raise LookupError if several match."""
        rows = self.get_curve(analysis=analysis, arm=arm, metric=metric, **columns)
        if len(rows) > 1:
            raise LookupError(f"result {self.number} has {len(rows)} rows with {analysis=}, {arm=}, {metric=}")
        return Estimate.from_row(rows[0]) if rows else Estimate()


def list_exclusions(results: Iterable[Result]) -> list[str]:
    """Return a sentence for each dataset from which `results` excluded sequences."""
    return list_distinct(
        f"Excluded from {dataset} on {result.subject}: {reasons}."
        for result in results
        for dataset, reasons in result.rows.select("dataset", "left_out").drop_nulls().rows()
    )


def list_builtin_datasets(results: Iterable[Result]) -> list[str]:
    """Return the names of the built-in datasets in `results`. Omit a name if a user's file in `results` has it too."""
    sources = {(d.framing.source_name, d.source.file) for result in results for d in result.datasets}
    return sorted({name for name, _ in sources} - {name for name, file in sources if file != name})


class Analysis[C: AnalysisConfig, J: AnalysisJob = AnalysisJob[C]](ABC):
    """A stateless analysis with the config class `C` and the job class `J`. The runner caches and commits its jobs."""

    spans_datasets: ClassVar[bool] = False
    """Whether one result covers several datasets."""
    includes_other_models: ClassVar[bool] = False
    """Whether the terminal also shows the other current results of the store that have the same settings."""

    def plan_jobs(self, config: C, store: Store, datasets: NamedDatasets) -> Sequence[J]:
        """Return the jobs for one model's datasets: one for each dataset, or one in total if `spans_datasets`.

        An override raises `InputError` if `config` does not fit `datasets`. It must not write or need activations,
        because a study also calls it on a draft store before any weights load.
        """
        groups = [datasets] if self.spans_datasets else [{dataset.name: dataset} for dataset in datasets.values()]
        return cast(Sequence[J], [AnalysisJob(config, group) for group in groups])

    def create_dataset_preparer(self, study: StudyConfig) -> Callable[..., Iterable[Any]] | None:
        """If `study` triggers this analysis, optionally return a function that yields variants of each dataset.

        The function replaces `prepare_dataset`, and takes its arguments except `study`.
        """
        return None

    @abstractmethod
    def run_job(self, job: J, store: Store, executor: Executor) -> ResultTables:
        """Compute the tables of `job`. Raises `probes.InsufficientDataError` if its datasets are too small."""

    @abstractmethod
    def build_section(self, results: Sequence[Result[C]], store: Store) -> Section:
        """Return the section that shows `results`, which share their settings, in the terminal and the report."""


def map_tasks[Context, Item, Output](
    executor: Executor,
    title: str,
    function: Callable[[Context, Item], Output],
    context: Context,
    items: Sequence[Item],
    prefer_gpu: bool = False,
) -> list[Output]:
    """Return `function(context, item)` for each of `items`, computed in tasks under the progress stage `title`."""
    outputs = {}
    with executor.progress.stage(title, len(items)) as advance:
        for index, output in executor.run_tasks(function, context, items, prefer_gpu=prefer_gpu):
            outputs[index] = output
            advance(1, 0)
    return [outputs[index] for index in range(len(items))]


def require_logits(config: AnalysisConfig, datasets: NamedDatasets) -> None:
    """Raise `InputError` unless all `datasets` store top-k logits."""
    for dataset in datasets.values():
        if not dataset.capture.top_k:
            raise InputError(
                f"the {config.kind} analysis reads logits, and dataset {dataset.name!r} has top_k=0; increase top_k"
            )


def require_layers(
    layers: Iterable[int] | None, datasets: NamedDatasets, site: str = "residual", store: Store | None = None
) -> None:
    """Raise `InputError` unless the last capture of each of `datasets` requested `site` and its `layers`.

    With `store`, layers of the model's earlier captures are accepted too, so the caller must check that its rows exist.
    """
    for dataset in datasets.values():
        available = set(dataset.capture.get_layers(site))
        for record in store.list_units(weights=store.get_model(dataset.model).weights) if store else ():
            available.update(record["layers"] if site == "residual" else record.get("sites", {}).get(site, ()))
        if not available:
            raise InputError(f"site={site} is not captured for dataset {dataset.name!r}; capture with --sites {site}")
        if missing_layers := sorted(set(layers or ()) - available):
            raise InputError(
                f"layers={missing_layers} are not captured for dataset {dataset.name!r} at site={site} "
                f"(available: {sorted(available)}); add them to the `layers` of the capture"
            )
