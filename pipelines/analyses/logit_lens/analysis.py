"""The `lens` analysis of one dataset's matched pairs."""

from collections.abc import Iterator, Sequence

import polars as pl

from ....cluster import Executor
from ....store import Store
from ....store.views import CORRECT, INCORRECT
from ...config.logit_lens import LogitLensConfig
from ...datasets.models import resolve_stored_model
from ...errors import InputError
from ..answer_pairs.estimates import Row, build_results_table
from ..answer_pairs.selection import Pair, check_pairs, find_pairs, get_occurrences, require_pairs
from ..base import Analysis, AnalysisJob, NamedDatasets, ResultTables, map_tasks, require_layers, require_logits
from .metrics import ARM_SUFFIXES, compute_lens_metrics
from .scoring import LogitLens
from .section import build_section

_PROJECTIONS_PER_TASK = 4096
"""The number of full-vocabulary projections per task: enough to amortize loading the unembedding."""


class LogitLensAnalysis(Analysis[LogitLensConfig]):
    build_section = staticmethod(build_section)

    def plan_jobs(self, config: LogitLensConfig, store: Store, datasets: NamedDatasets) -> Sequence[AnalysisJob]:
        require_logits(config, datasets)
        require_layers(None if config.layers == "all" else config.layers, datasets)
        for dataset in datasets.values():
            check_pairs(store, dataset, config)
            if (last_layer := store.get_model(dataset.model).n_layers - 1) not in dataset.capture.layers:
                raise InputError(f"the lens needs the last layer, {last_layer}; capture it for {dataset.name}")
        return super().plan_jobs(config, store, datasets)

    def run_job(self, job: AnalysisJob[LogitLensConfig], store: Store, executor: Executor) -> ResultTables:
        dataset, config, model = job.dataset, job.config, resolve_stored_model(store, job.dataset)
        selected = {name: find_pairs(store, dataset, model, name, config) for name in get_occurrences(store, dataset)}
        require_pairs(*selected["final"])
        runs = pl.DataFrame([run for name, (pairs, _) in selected.items() for run in _build_runs(pairs, name)])
        stored_layers, last_layer = sorted(dataset.capture.layers), model.record.n_layers - 1
        ranked_layers = stored_layers if config.layers == "all" else config.layers or stored_layers[-4:]
        lens = LogitLens(model.files, model.record, stored_layers, ranked_layers)
        batch_size = max(_PROJECTIONS_PER_TASK // len(ranked_layers), 1)
        batches = [(rows, store.select_rows(rows)) for rows in runs.with_row_index("run").iter_slices(batch_size)]
        outputs = map_tasks(executor, f"lens on {dataset.name}", LogitLens.score_batch, lens, batches)
        frames, logit_errors = zip(*outputs, strict=True)
        scores, logit_error = pl.concat(frames).sort("run", "layer").drop("run"), max(logit_errors)

        rows = compute_lens_metrics(scores, config)
        counts = {"n": runs["prompt_id"].n_unique(), "groups": runs["group"].n_unique()}
        rows.append(counts | {"arm": "check", "metric": "logit-error", "layer": last_layer, "value": logit_error})
        results = build_results_table(store, dataset, "lens", config.seed, rows)
        return {"results": results, "scores": scores, "left_out": pl.concat(table for _, table in selected.values())}


def _build_runs(pairs: list[Pair], occurrence: str) -> Iterator[Row]:
    for pair in pairs:
        for label, side in ((INCORRECT, pair.incorrect), (CORRECT, pair.correct)):
            tokens = side.emitted_token, side.counterpart_token
            gold_token, wrong_token = tokens if label == CORRECT else reversed(tokens)
            run: Row = {"prompt_id": pair.prompt_id, "group": pair.group, "sequence_id": side.sequence_id}
            run |= {"arm": label + ARM_SUFFIXES[occurrence], "position": side.position, "number": side.number}
            yield run | {"repeated": side.repeated, "gold_token": gold_token, "wrong_token": wrong_token}
