"""The result tables of a fitted sweep."""

import itertools
from collections.abc import Mapping

import numpy as np

from .... import probes
from ....probes import Interval, LinearProbe
from ....probes.model_selection.arms import FULL_TRAINING_SET
from ....probes.model_selection.refitting import Refits
from ..base import ResultTables
from ..common.examples import ArmName
from ..common.result_tables import ResultTableBuilder, RowKey, Scores
from .calibration import Calibration
from .methods import METHODS
from .sweep import MethodArm, Sweep
from .transcripts import build_transcript_table


def build_sweep_tables(
    sweep: Sweep,
    refits: Mapping[MethodArm, Refits],
    calibrations: Mapping[MethodArm, list[Calibration] | str],
    baselines: Mapping[ArmName, Scores | str],
) -> ResultTables:
    """Return the `results`, `scores` and `refits` tables, and `transcripts` if a probe has token scores."""
    builder, layers = ResultTableBuilder(sweep.examples, sweep.context.config), list(sweep.layers)
    headlines = {key: sweep.select_headline(*key) for key in sweep.layers[layers[0]]}
    for layer, evaluations in sweep.layers.items():
        for (method, name), evaluation in evaluations.items():
            key = _build_key(_get_analysis_name(method, layer), name, layer, method)
            # With one layer there is no `best-layer` row, so this row gets the interval that includes refitting.
            arm_refits = refits.get((method, name)) if len(layers) == 1 else None
            _add_scores(builder, key, evaluation.scores, evaluation.intervals, arm_refits)
    for (method, name), (scores, _, layer) in headlines.items() if len(layers) > 1 else ():
        key, interval = _build_key("best-layer", name, layer, method), scores.compute_interval(builder.config)
        _add_scores(builder, key, scores, {scores.metric: interval}, refits.get((method, name)))
    for (method, name), parts in calibrations.items():
        _add_calibration(builder, _build_key("calibrated-probe", name, headlines[method, name].layer, method), parts)
    _add_controls(builder, sweep)
    for name, baseline in baselines.items():
        by_method = {method: (h.layer, h.scores) for (method, arm_name), h in headlines.items() if arm_name == name}
        builder.add_baseline(RowKey(name.test, {"arm": str(name)}), baseline, by_method)
    for layer in layers:
        _add_cosines(builder, sweep, layer)
    for (name, reason), method in itertools.product(sweep.skipped_arms.items(), sweep.context.fitters):
        key = _build_key(_get_analysis_name(method, layers[0]), name, None, method)
        builder.add_metric(key, "r2" if sweep.context.config.is_regression else "auc", None, flag=reason)
    transcripts = build_transcript_table(sweep, calibrations)
    return builder.build() | ({} if transcripts is None else {"transcripts": transcripts})


def _build_key(analysis: str, name: ArmName, layer: int | None, method: str) -> RowKey:
    return RowKey(name.test, {"analysis": analysis, "arm": str(name), "layer": layer, "method": method})


def _get_analysis_name(method: str, layer: int | None) -> str:
    if layer is None:
        return "top-k-probe"
    return METHODS[method].analysis if method in METHODS else "estimator-probe"


def _add_scores(
    builder: ResultTableBuilder, key: RowKey, scores: Scores, intervals: dict[str, Interval], refits: Refits | None
) -> None:
    """Add `scores` and `intervals`. With `refits`, add their AUC or R², and prefix the original with `single-fit-`."""
    if refits:
        builder.add_refit_metric(key, [scores], refits)
        intervals = {
            f"single-fit-{name}" if name == scores.metric else name: value for name, value in intervals.items()
        }
    builder.add_scores(key, scores, intervals)


def _add_calibration(builder: ResultTableBuilder, key: RowKey, parts: list[Calibration] | str) -> None:
    metrics = {"recall": probes.recall_interval, "false-positive-rate": probes.false_positive_rate_interval}
    if isinstance(parts, str):
        for metric in metrics:
            builder.add_metric(key, metric, None, flag=parts)
        return
    scores = Scores.concatenate([part.scores for part in parts])
    threshold = probes.Threshold(*np.concatenate([part.threshold for part in parts], axis=1))
    intervals = {
        name: compute(scores.labels, scores.values, threshold, scores.groups) for name, compute in metrics.items()
    }
    builder.add_scores(key, scores, intervals, threshold=threshold.value)


def _add_controls(builder: ResultTableBuilder, sweep: Sweep) -> None:
    """Add the shuffled-label and length controls. The scores of all shuffles of an arm are pooled into one metric."""
    parts: dict[tuple[str, ArmName, int | None, str], list[Scores]] = {}
    for spec, evaluations in sweep.controls:
        for (method, name), evaluation in evaluations.items():
            parts.setdefault((spec.kind, name, spec.layer, method), []).append(evaluation.scores)
    for key, scores in zip(parts, map(Scores.concatenate, parts.values()), strict=True):
        builder.add_scores(_build_key(*key), scores, {scores.metric: scores.compute_interval(builder.config)})


def _add_cosines(builder: ResultTableBuilder, sweep: Sweep, layer: int | None) -> None:
    directions = {
        (method, name.train[0]): probe.direction
        for (method, name), evaluation in sweep.layers[layer].items()
        if isinstance(probe := evaluation.arm_scores.probes.get(FULL_TRAINING_SET), LinearProbe)
        and len(name.train) == probe.weights.ndim == 1
        and probe.weights.any()
    }
    for (method, first), (other_method, second) in itertools.combinations(directions, 2):
        if method == other_method:
            columns = {"analysis": "direction-cosine", "arm": f"{first}~{second}", "layer": layer, "method": method}
            cosine = float(directions[method, first] @ directions[method, second])
            flag = "shared groups" if sweep.examples.has_shared_group(first, second) else None
            builder.add_metric(RowKey(second, columns), "cosine", cosine, flag=flag)
