"""Fitting a layer sweep: a probe at each layer for each method and arm, and the controls."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from .... import probes
from ....cluster import Executor
from ....probes.model_selection.arms import Arm, ArmScores, score_arms, select_best_layer_scores
from ....store import SITES
from ...config.linear_probe import LinearProbeConfig
from ...errors import InputError
from ..base import map_tasks
from ..common.examples import ArmName, Examples
from ..common.features import ExampleFeatures, LayerFeatures
from ..common.result_tables import Scores
from .methods import METHODS, needs_torch

type MethodArm = tuple[str, ArmName]


class FitSpec(NamedTuple):
    """The arms to fit on one feature matrix. `kind` is probe, shuffled-control or length-baseline."""

    kind: str
    layer: int | None
    labels: np.ndarray
    arms: dict[ArmName, Arm]
    validate: bool = False
    """Whether to compute the validation metrics by which each fold selects its layer."""
    lengths: np.ndarray | None = None
    """The features of the length baseline: each example's `n_tokens` and, for token examples, its `position`."""


class Evaluation(NamedTuple):
    """The output of a `FitSpec` for one method and arm. `intervals` is empty unless its `kind` is probe."""

    arm_scores: ArmScores
    scores: Scores
    intervals: dict[str, probes.Interval]


type Evaluations = dict[MethodArm, Evaluation]


class Headline(NamedTuple):
    """An arm's primary result: each test row's score at the layer that its fold's training rows selected."""

    scores: Scores
    layer_indices: np.ndarray
    """[test rows]: indices into the sweep's layers."""
    layer: int | None
    """The most frequently selected layer."""


class FitContext(NamedTuple):
    features: ExampleFeatures
    labels: np.ndarray
    fitters: Mapping[str, probes.Fitter]
    config: LinearProbeConfig

    def map_tasks[Item, Output](
        self, executor: Executor, title: str, function: Callable[[FitContext, Item], Output], items: Sequence[Item]
    ) -> list[Output]:
        return map_tasks(executor, title, function, self, items, prefer_gpu=needs_torch(self.config))


@dataclass(frozen=True)
class Sweep:
    """A fitted sweep. Layer None denotes the next-token probabilities."""

    examples: Examples
    context: FitContext
    arms: dict[ArmName, Arm]
    skipped_arms: dict[ArmName, str]
    """The arms with insufficient data, each with the reason."""
    layers: dict[int | None, Evaluations]
    controls: list[tuple[FitSpec, Evaluations]]

    def get_layer_scores(self, method: str, name: ArmName) -> list[ArmScores]:
        return [evaluations[method, name].arm_scores for evaluations in self.layers.values()]

    def select_headline(self, method: str, name: ArmName) -> Headline:
        arm, layers, layer_scores = self.arms[name], list(self.layers), self.get_layer_scores(method, name)
        if len(layers) > 1:
            values, layer_indices = select_best_layer_scores(arm, layer_scores)
        else:
            values, layer_indices = layer_scores[0].scores, np.zeros(len(arm.test), np.intp)
        scores = Scores.from_arm(arm, self.examples.labels, values)
        return Headline(scores, layer_indices, layers[np.bincount(layer_indices).argmax()])


def run_sweep(
    examples: Examples,
    arm_names: list[ArmName],
    fitters: Mapping[str, probes.Fitter],
    config: LinearProbeConfig,
    executor: Executor,
) -> Sweep:
    """Fit and score every method on every arm at every layer, and the controls.

    Raises:
        InputError: A layer of `config.layers` was not captured.
        InsufficientDataError: No arm has enough data.
    """
    arms, skipped_arms = _plan_arms(examples, arm_names, config, examples.labels)
    if not arms:
        raise probes.InsufficientDataError(skipped_arms[arm_names[0]])
    layers = _resolve_layers(examples.features, config)
    specs = [FitSpec("probe", layer, examples.labels, arms, validate=len(layers) > 1) for layer in layers]
    for labels in examples.shuffle_labels(config.seed):
        shuffled_arms, _ = _plan_arms(examples, list(arms), config, labels)
        specs.append(FitSpec("shuffled-control", layers[len(layers) // 2], labels, shuffled_arms))
    lengths = examples.table.select(["n_tokens", "position"] if examples.features.is_per_token else "n_tokens")
    specs.append(FitSpec("length-baseline", None, examples.labels, arms, lengths=lengths.to_numpy().astype(np.float32)))

    # With a remote store, all specs of a layer run in one task, so that the layer is downloaded once.
    tasks: dict[int | None, list[FitSpec]] = {}
    for index, spec in enumerate(specs):
        tasks.setdefault(spec.layer if examples.features.is_remote else index, []).append(spec)
    context = FitContext(examples.features, examples.labels, fitters, config)
    task_outputs = context.map_tasks(executor, "probing", _run_specs, list(tasks.values()))
    outputs = list(zip(chain(*tasks.values()), chain(*task_outputs), strict=True))
    by_layer = {spec.layer: evaluations for spec, evaluations in outputs if spec.kind == "probe"}
    controls = [(spec, evaluations) for spec, evaluations in outputs if spec.kind != "probe"]
    return Sweep(examples, context, arms, skipped_arms, by_layer, controls)


def _plan_arms(
    examples: Examples, arm_names: list[ArmName], config: LinearProbeConfig, labels: np.ndarray
) -> tuple[dict[ArmName, Arm], dict[ArmName, str]]:
    arms, skipped_arms = {}, {}
    for name in arm_names:
        try:
            arms[name] = examples.plan_arm(name.train, name.test, config.folds, config.seed, labels)
        except probes.InsufficientDataError as error:
            skipped_arms[name] = str(error)
    return arms, skipped_arms


def _resolve_layers(features: ExampleFeatures, config: LinearProbeConfig) -> list[int | None]:
    if config.features == "top-k":
        return [None]
    if not (stored_layers := features.get_layers()):
        sites = [site for site in SITES if features.readers[0].selection.get_layers(site)]
        raise InputError(
            f"no layer of site={config.site} was captured for all selected rows (captured sites: {', '.join(sites)}); "
            f"rerun capture with --sites {config.site} and the same --layers for all datasets"
        )
    if missing_layers := [layer for layer in config.layers or () if layer not in stored_layers]:
        raise InputError(
            f"layers={missing_layers} were not captured at site={config.site} for these rows "
            f"(available: {stored_layers}); rerun capture with them in --layers"
        )
    return list(config.layers or stored_layers)


def _run_specs(context: FitContext, specs: list[FitSpec]) -> list[Evaluations]:
    features = LayerFeatures(context.features, specs[0].layer)
    return [_evaluate_spec(context, spec, features) for spec in specs]


def _evaluate_spec(context: FitContext, spec: FitSpec, layer_features: LayerFeatures) -> Evaluations:
    evaluations, config, fitters = {}, context.config, context.fitters
    if spec.lengths is not None:
        method = "ridge" if config.is_regression else "logistic"
        fitters = {method: METHODS[method].create_fitter(config.seed)}
    for method, fit in fitters.items():
        features = layer_features.get(fit) if spec.lengths is None else spec.lengths
        outputs = score_arms(features, spec.labels, list(spec.arms.values()), fit, spec.validate)
        for (name, arm), arm_scores in zip(spec.arms.items(), outputs, strict=True):
            scores = Scores.from_arm(arm, spec.labels, arm_scores.scores)
            intervals = _compute_intervals(scores, fit, config) if spec.kind == "probe" else {}
            # Keep the fitted probes only for built-in methods, since a user's estimator may store its training rows.
            if not (intervals and method in config.methods):
                arm_scores = replace(arm_scores, probes={})
            evaluations[method, name] = Evaluation(arm_scores, scores, intervals)
    return evaluations


def _compute_intervals(scores: Scores, fit: probes.Fitter, config: LinearProbeConfig) -> dict[str, probes.Interval]:
    intervals, resampling = {scores.metric: scores.compute_interval(config)}, (config.resamples, config.seed)
    if config.is_regression:
        return intervals | {
            "spearman": probes.spearman_interval(scores.labels, scores.values, scores.groups, *resampling),
            "mae": probes.mean_absolute_error_interval(scores.labels, scores.values, scores.groups, *resampling),
        }
    if isinstance(fit, probes.AggregatingFitter):  # No accuracy or F1: the boundary was fitted to single tokens.
        return intervals
    labels, predictions = np.unique(scores.labels, return_inverse=True)[1], probes.scores_to_predictions(scores.values)
    return intervals | {
        "accuracy": probes.accuracy_interval(labels, predictions, scores.groups, *resampling, config.intervals),
        "macro-f1": probes.macro_f1_interval(labels, predictions, scores.groups, *resampling, config.intervals),
    }
