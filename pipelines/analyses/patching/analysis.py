"""The `patch` analysis of one dataset's matched pairs: model actors decode each answer under every arm and layer."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import batched
from typing import Any

import numpy as np
import polars as pl

from ....cluster import Executor
from ....store import Store
from ....store.keys import compute_digest
from ...config.patching import PatchingConfig
from ...datasets.models import resolve_stored_model
from ...errors import InputError
from ...stages.model_loading import translate_engine_errors
from ...stages.worker import ModelWorker
from ...stages.worker_group import WorkerGroup
from ..answer_pairs.estimates import build_results_table
from ..answer_pairs.selection import Pair, check_pairs, find_pairs, get_occurrences, require_pairs
from ..base import Analysis, AnalysisJob, NamedDatasets, ResultTables, require_layers
from .metrics import compute_patching_metrics
from .runs import Case, Patcher
from .section import build_section

_CASES_PER_ASSIGNMENT = 4
_NULLABLE_COLUMNS = {"donor_id": pl.String, "layer": pl.Int64, "number": pl.Float64}


class PatchWorker(ModelWorker):
    def patch(self, assignment: tuple[AnalysisJob[PatchingConfig], Sequence[Case]]) -> Iterator[pl.DataFrame]:
        """Yield the scores of each case. The worker reads the donors' activations from the store."""
        from ...engine.patching import decode_patched

        job, cases = assignment
        patcher = Patcher(self._store, job.dataset, job.config)
        with translate_engine_errors():
            trials = decode_patched(self._model, [run for case in cases for run in patcher.build_runs(case)])
            for case in cases:
                rows = list(patcher.score_trials(case, next(trials), next(trials)))
                yield pl.DataFrame(rows, schema_overrides=_NULLABLE_COLUMNS)


class PatchingAnalysis(Analysis[PatchingConfig]):
    build_section = staticmethod(build_section)

    def plan_jobs(self, config: PatchingConfig, store: Store, datasets: NamedDatasets) -> Sequence[AnalysisJob]:
        for dataset in datasets.values():
            check_pairs(store, dataset, config)
            if dataset.steering:
                raise InputError(f"{dataset.name} is steered, and patching decodes unsteered; choose another --dataset")
            if config.occurrence not in get_occurrences(store, dataset):
                raise InputError(f"{dataset.name} is multiple choice, which has no site=first; use --site final")
        require_layers(config.layers, datasets, config.activation_site)
        return super().plan_jobs(config, store, datasets)

    def run_job(self, job: AnalysisJob[PatchingConfig], store: Store, executor: Executor) -> ResultTables:
        dataset, config = job.dataset, job.config
        model, labels = resolve_stored_model(store, dataset), store.get_labels(dataset)
        pairs, exclusions = find_pairs(store, dataset, model, config.occurrence, config)
        require_pairs(pairs, exclusions)
        assert labels is not None
        tolerance = 0 if pairs[0].correct.is_choice else labels.labeler["tolerance"]
        cases = select_cases(pairs, tolerance, config)

        create_worker = partial(PatchWorker, store.path, model.record, model.files)
        workers = WorkerGroup(store, create_worker, executor, config.workers, config.gpus_per_worker)
        scores = workers.run_with_retries(partial(_decode_cases, job, cases, workers, executor))
        scores = _grade_trials(scores, pairs, tolerance)

        rows = compute_patching_metrics(scores, model.record.n_layers - 1, config)
        if same_prefix_count := sum(case.pair.correct.tokens == case.pair.incorrect.tokens for case in cases):
            counts = {"value": same_prefix_count, "n": len(cases)}
            rows.append({"site": config.occurrence, "arm": "unpatched", "metric": "same-prefix-pairs", **counts})
        results = build_results_table(store, dataset, "patch", config.seed, rows)
        results = results.with_columns(activation_site=pl.lit(config.activation_site))
        return {"results": results, "scores": scores, "left_out": exclusions}


def select_cases(pairs: list[Pair], tolerance: float, config: PatchingConfig) -> list[Case]:
    """Draw up to `config.pairs` pairs, each with a control donor. A higher `config.pairs` selects a superset."""
    groups, golds = np.array([pair.group for pair in pairs]), np.array([pair.gold for pair in pairs])
    cases = []
    for pair in sorted(pairs, key=lambda pair: compute_digest(config.seed, pair.prompt_id))[: config.pairs]:
        # A donor with the same gold answer could correct the answer too, so it would not be a control.
        candidates = np.flatnonzero((groups != pair.group) & ~_is_close(golds, pair.gold, 2 * tolerance))
        # If possible, exclude donors whose gold letter is the run's wrong letter: they could not change its answer.
        if pair.correct.is_choice and len(distinct := candidates[golds[candidates] != pair.incorrect.number]):
            candidates = distinct
        draw = int(compute_digest(config.seed, pair.prompt_id, "other"), 16)
        cases.append(Case(pair, pairs[candidates[draw % len(candidates)]].correct if len(candidates) else None))
    return sorted(cases, key=lambda case: case.pair.prompt_id)


def _is_close(number: Any, target: Any, tolerance: float) -> Any:
    """Apply the labeler's relative tolerance to NumPy arrays or polars expressions."""
    return abs(number - target) <= (tolerance + 1e-14) * abs(target)


def _decode_cases(job: AnalysisJob, cases: list[Case], workers: WorkerGroup, executor: Executor) -> pl.DataFrame:
    assignments, scores = [(job, batch) for batch in batched(cases, _CASES_PER_ASSIGNMENT, strict=False)], {}
    with executor.progress.stage(f"patching {job.dataset.name}", len(cases)) as advance:
        for case_scores in workers.get_pool().run("patch", assignments):
            # The assignment of a failed actor is rerun from its start, so a case may arrive twice.
            prompt_id = case_scores["prompt_id"][0]
            advance(int(prompt_id not in scores), 0)
            scores[prompt_id] = case_scores
    return pl.concat([scores[prompt_id] for prompt_id in sorted(scores)])


def _grade_trials(scores: pl.DataFrame, pairs: list[Pair], tolerance: float) -> pl.DataFrame:
    """Add `sampled`, the run's original number, and `hit`, whether it now decodes the other side's answer."""
    rows = [(pair.prompt_id, pair.gold, pair.correct.number, pair.incorrect.number) for pair in pairs]
    answers = pl.DataFrame(rows, ["prompt_id", "gold", "correct", "incorrect"], orient="row")
    is_reverse, number = pl.col("arm").str.ends_with("reverse"), pl.col("number")
    # Also accept the correct side's own number, which may differ from `gold`: "50%" is parsed as 50, not 0.5.
    is_correct = _is_close(number, pl.col("gold"), tolerance) | (number == pl.col("correct"))
    is_incorrect = _is_close(number, pl.col("incorrect"), tolerance) & ~is_correct
    graded = scores.join(answers, on="prompt_id", maintain_order="left").with_columns(
        sampled=pl.when(is_reverse).then("correct").otherwise("incorrect"),
        hit=pl.when(is_reverse).then(is_incorrect).otherwise(is_correct).fill_null(False),
    )
    return graded.drop("gold", "correct", "incorrect")
