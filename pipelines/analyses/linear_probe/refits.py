"""Repeating a sweep's transfer arms, including the choice of a layer, on halves of their training groups."""

from itertools import chain
from typing import NamedTuple

import numpy as np

from ....cluster import Executor
from ....probes.model_selection import refitting
from ....probes.model_selection.arms import Arm
from ..common.examples import ArmName
from ..common.features import LayerFeatures
from .sweep import FitContext, MethodArm, Sweep


class _Batch(NamedTuple):
    """The refits of one method and training set that selected the same layer."""

    method: str
    arms: dict[ArmName, Arm]
    refit_indices: np.ndarray
    halves: refitting.Halves


def refit_transfer_arms(sweep: Sweep, executor: Executor) -> dict[MethodArm, refitting.Refits]:
    """Refit the arms whose test dataset is not a training dataset.

    Each refit selects a layer from the sweep's validation scores, and is fitted only at that layer.
    """
    arms = {name: arm for name, arm in sweep.arms.items() if name.test not in name.train}
    if not arms:
        return {}
    labels, layers = sweep.examples.labels, list(sweep.layers)
    results: dict[MethodArm, refitting.Refits] = {}
    batches: dict[int | None, list[_Batch]] = {}
    for names in refitting.group_by_training_set(arms):
        shared_arms = {name: arms[name] for name in names}
        halves = refitting.split_halves(arms[names[0]], labels, refitting.SWEEP_REFIT_PAIRS, sweep.context.config.seed)
        for method in sweep.context.fitters:
            layer_scores = sweep.get_layer_scores(method, names[0])
            layer_indices = refitting.select_refit_layers(arms[names[0]], labels, halves, layer_scores)
            refit_layers = [layers[index] for index in layer_indices.tolist()]
            for name in names:
                results[method, name] = refitting.Refits(arms[name], halves, np.empty(len(halves)), refit_layers)
            for layer_index in np.unique(layer_indices).tolist():
                indices = np.flatnonzero(layer_indices == layer_index)
                batches.setdefault(layers[layer_index], []).append(
                    _Batch(method, shared_arms, indices, halves[indices])
                )

    outputs = sweep.context.map_tasks(executor, "refitting", _refit_layer, list(batches.items()))
    for batch, batch_aucs in zip(chain(*batches.values()), chain(*outputs), strict=True):
        for name, aucs in zip(batch.arms, batch_aucs, strict=True):
            results[batch.method, name].aucs[batch.refit_indices] = aucs
    return results


def _refit_layer(context: FitContext, task: tuple[int | None, list[_Batch]]) -> list[np.ndarray]:
    features, aucs = LayerFeatures(context.features, task[0]), []
    for method, arms, _, halves in task[1]:
        fit = context.fitters[method]
        aucs.append(refitting.score_refits(features.get(fit), context.labels, list(arms.values()), halves, fit))
    return aucs
