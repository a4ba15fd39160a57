"""The `concept-probes` analysis of one model on one problem: one task per layer, then bands and verdicts."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from ....cluster import Executor
from ....probes import InsufficientDataError
from ....probes.metrics.bands import draw_group_weights
from ....probes.model_selection.arms import ArmScores
from ....store import Store
from ....store.views import RESULTS
from ...config.concepts import ConceptsConfig
from ...errors import InputError
from ...labeling.versions import check_default_pair
from ..base import Analysis, AnalysisJob, NamedDatasets, ResultTables, map_tasks, require_layers, require_logits
from .clusters import CategoryClusters, RoleClusters
from .correctness import CorrectnessProbe
from .curves import Curves, LayerContext, Points, build_curves, build_metric_rows, build_verdict_rows
from .invariance import Invariance
from .name_bias import measure_name_bias
from .relation_probe import RelationProbe
from .results import MetricRow
from .section import build_section
from .tokens import read_pair_tokens, sample_rows

_EXTRA_COLUMNS = {
    **dict.fromkeys(("side", "scaling", "verdict", "tokens"), pl.String),
    "margin": pl.Float64,
    **dict.fromkeys(("pairs", "groups", "seed", "label_version"), pl.Int64),
    "classes": pl.List(pl.String),
}


class ProbeSuite:
    """All concept probes of one dataset. It is pickled for each layer's task, so it stores no activations."""

    def __init__(self, store: Store, tokens: pl.DataFrame, config: ConceptsConfig) -> None:
        # Exclude position 0, whose norm is about 100 times the usual one, and by default the sides' shared prefix.
        selected = tokens.filter(pl.col("position") > 0, pl.col("after_divergence") | (config.tokens == "all"))
        self.probes: list[RoleClusters | Invariance | RelationProbe] = []
        self.skip_reasons: dict[str, str] = {}
        for probe_class in (RoleClusters, CategoryClusters, Invariance, RelationProbe):
            try:
                self.probes.append(probe_class(store, selected, config))
            except InsufficientDataError as error:
                self.skip_reasons[probe_class.analysis] = str(error)
        # Each layer is standardized with the mean and standard deviation of this sample of both sides' tokens.
        self.reference = store.select_rows(sample_rows(selected, config.silhouette_rows, config.seed))
        self.weights = draw_group_weights(tokens["pair"].n_unique(), config.resamples, config.seed)
        self.correctness = CorrectnessProbe(store, tokens, config)

    def measure_layer(self, layer: int) -> tuple[Points, ArmScores]:
        reference = self.reference.read_residuals(layer)
        std = reference.std(axis=0, dtype=np.float64).astype(np.float32)
        context = LayerContext(layer, self.weights, reference.mean(axis=0), np.where(std > 0, std, np.float32(np.inf)))
        points = {key: point for probe in self.probes for key, point in probe.measure_layer(context).items()}
        return points, self.correctness.score_features(self.correctness.means.read(layer), validate=True)

    def merge_layers(self, measurements: dict[int, tuple[Points, ArmScores]]) -> Curves:
        layer_scores = {layer: scores for layer, (_, scores) in measurements.items()}
        points_by_layer = self.correctness.build_points(layer_scores, self.weights)
        for layer, (points, _) in measurements.items():
            points_by_layer[layer] = points | points_by_layer[layer]
        for probe in self.probes:
            if isinstance(probe, RelationProbe):
                points_by_layer[None] |= probe.measure_baseline(self.weights)
        return build_curves(points_by_layer)


class ConceptsAnalysis(Analysis[ConceptsConfig]):
    includes_other_models = True
    build_section = staticmethod(build_section)

    def plan_jobs(self, config: ConceptsConfig, store: Store, datasets: NamedDatasets) -> Sequence[AnalysisJob]:
        require_logits(config, datasets)
        for dataset in datasets.values():
            if not dataset.problem:
                raise InputError(f"the concept probes need a `problem` dataset; move {dataset.name} to another study")
            check_default_pair(store, dataset, config.kind)
            if (positions := dataset.capture.positions) != "all":
                raise InputError(f"the concept probes need every token, but {positions=}; set positions to all")
        require_layers(config.layers, datasets)
        return super().plan_jobs(config, store, datasets)

    def run_job(self, job: AnalysisJob[ConceptsConfig], store: Store, executor: Executor) -> ResultTables:
        dataset, config = job.dataset, job.config
        tokens = read_pair_tokens(store, dataset)
        suite, layers = ProbeSuite(store, tokens, config), config.layers or dataset.capture.layers
        measurements = map_tasks(executor, f"concept probes on {dataset.name}", ProbeSuite.measure_layer, suite, layers)
        curves = suite.merge_layers(dict(zip(layers, measurements, strict=True)))

        rows = list(build_verdict_rows(curves, config.margin, suite.skip_reasons))
        rows += measure_name_bias(store, dataset, config)
        rows += [row for key, curve in curves.items() for row in build_metric_rows(key, curve)]
        rows += [{"analysis": name, "arm": "all", "flag": reason} for name, reason in suite.skip_reasons.items()]
        labels = store.get_labels(dataset)
        common: MetricRow = {"model": dataset.model, "dataset": dataset.name, "pairs": tokens["pair"].n_unique()}
        common |= {"tokens": config.tokens, "seed": config.seed, "label_version": labels and labels.version}
        results = pl.DataFrame([common | row for row in rows], {**RESULTS, **_EXTRA_COLUMNS})
        return {"results": results, "scores": _concat_scores(curves)}


def _concat_scores(curves: Curves) -> pl.DataFrame:
    frames = [
        point.scores.with_columns(
            pl.lit(layer, pl.Int64).alias("layer"),
            *(pl.lit(value, pl.String).alias(name) for name, value in key._asdict().items()),
        )
        for key, curve in curves.items()
        for layer, point in curve.items()
        if point.scores is not None
    ]
    return pl.concat(frames, how="diagonal")
