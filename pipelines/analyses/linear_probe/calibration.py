"""Calibrates the threshold of each arm's probes, at their selected layers, to a false-positive rate."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .... import probes
from ....cluster import Executor
from ....probes.model_selection.arms import Arm
from ..common.features import LayerFeatures
from ..common.result_tables import Scores
from .sweep import FitContext, MethodArm, Sweep


class Calibration(NamedTuple):
    """A subset of an arm's test rows, scored at one layer by calibrated probes."""

    layer: int | None
    scores: Scores
    threshold: probes.Threshold
    """Each field is an array [rows], since each row has the threshold of the probe that scored it."""
    fold_probes: Mapping[int, probes.Probe]


def calibrate_headlines(sweep: Sweep, executor: Executor) -> dict[MethodArm, list[Calibration] | str]:
    """Return, for each method and arm, a calibration for each layer that its folds selected.

    With too few negatives for `config.fpr`, the value is an error message. Without `config.fpr` the result is empty.
    """
    if not sweep.context.config.fpr:
        return {}
    layers, arms_by_layer = list(sweep.layers), {}
    for method, name in sweep.layers[layers[0]]:
        layer_indices = sweep.select_headline(method, name).layer_indices
        for index in np.unique(layer_indices).tolist():
            arm = sweep.arms[name].select_test_rows(layer_indices == index)
            arms_by_layer.setdefault(layers[index], {})[method, name] = arm
    features, controls, _ = sweep.examples.control_set or (sweep.examples.features, None, None)
    tasks = [(layer, arms, controls) for layer, arms in arms_by_layer.items()]
    outputs = sweep.context._replace(features=features).map_tasks(executor, "calibrating", _calibrate_layer, tasks)
    parts = {key: [output[key] for output in outputs if key in output] for key in sweep.layers[layers[0]]}
    return {key: next((part for part in parts[key] if isinstance(part, str)), parts[key]) for key in parts}


def _calibrate_layer(
    context: FitContext, task: tuple[int | None, dict[MethodArm, Arm], probes.Controls | None]
) -> dict[MethodArm, Any]:
    """Return a `Calibration` or an error message for each arm of `task`, at its layer."""
    (layer, arms, controls), config, results = task, context.config, {}
    features = LayerFeatures(context.features, layer)
    for (method, name), arm in arms.items():
        fit = context.fitters[method]
        try:
            values, threshold, fold_probes = probes.calibrate_arm(
                features.get(fit), context.labels, arm, fit, config.fpr or 0, controls, config.seed
            )
        except probes.InsufficientDataError as error:
            results[method, name] = str(error)
        else:
            scores = Scores.from_arm(arm, context.labels, values)
            results[method, name] = Calibration(layer, scores, threshold, fold_probes)
    return results
