"""Plans the analyses of a study."""

import itertools

from ...store import Dataset, Store
from ..analyses.base import AnalysisJob
from ..analyses.registry import load_analysis
from ..config.base import AnalysisConfig
from ..config.study import StudyConfig

_INHERITED_SETTINGS = {"seed", "workers", "gpus_per_worker"}


def plan_study_jobs(study: StudyConfig, store: Store, datasets: list[Dataset]) -> list[AnalysisJob]:
    """Return the jobs of each analysis on each model and framing. Raises `InputError` if one cannot run."""
    groups: dict[tuple[str, str], dict[str, Dataset]] = {}
    for dataset in datasets:
        # Group by (model, framing suffix). Analysis settings name a dataset without that suffix.
        name = dataset.framing.source_name
        groups.setdefault((dataset.model, dataset.name.removeprefix(name)), {})[name] = dataset
    return [
        job
        for group, config in itertools.product(groups.values(), study.analyses)
        for job in load_analysis(config.kind).plan_jobs(_inherit_settings(config, study), store, group)
    ]


def _inherit_settings(config: AnalysisConfig, study: StudyConfig) -> AnalysisConfig:
    unset_names = (_INHERITED_SETTINGS & set(type(config).model_fields)) - config.model_fields_set
    return config.model_copy(update=study.model_dump(include=unset_names))
