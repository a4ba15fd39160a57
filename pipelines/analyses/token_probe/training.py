"""Fits the token probe on one dataset, with its repeated splits, refits and controls. Runs in a Ray task."""

from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from .... import probes
from ....probes.model_selection import refitting
from ....probes.model_selection.arms import FULL_TRAINING_SET, Arm, plan_arm, score_arms
from ...config.token_probe import TokenProbeConfig
from ..common.bag_of_words import Documents, score_baseline
from ..common.examples import Examples
from ..common.result_tables import Scores


class TrainingOutput(NamedTuple):
    """The output of training on one dataset. Scores are P(true). Dictionary keys name test datasets, unless noted."""

    splits: list[dict[str, Scores]]
    arms: dict[str, Arm]
    refits: dict[str, refitting.Refits]
    baselines: dict[str, Scores | str]
    """The scores of the bag-of-words baseline on the first split, or the reason why there are none."""
    controls: dict[str, Scores]
    """The scores of each control, by analysis name."""
    tokens: pl.DataFrame
    """The tokens that the first split selected. Columns: `train` (dataset name), `token_id` and `d` (Cohen's d)."""


def train_on_dataset(context: tuple[Examples, Documents, TokenProbeConfig], name: str) -> TrainingOutput:
    """Fit on the dataset `name`, and score every dataset of the examples."""
    examples, documents, config = context
    labels, token_ids = examples.labels, examples.features.find_token_ids()
    features = examples.features.read(None, token_ids)
    fit = partial(probes.fit_token_probe, n_tokens=config.tokens)

    def run_split(seed: int) -> tuple[dict[str, Scores], probes.TokenProbe, dict[str, Arm], dict[str, Arm]]:
        arms = {test: examples.plan_arm([name], test, config.folds, seed) for test in examples.metadata}
        split_arms = _split_arms(arms, name, labels, config.test_share, seed)
        probe = fit(features[split_arms[name].train], labels[split_arms[name].train])
        scores = {
            test: _cross_fit(features, labels, arm, fit)
            if arm.is_cross_fitted
            else Scores.from_arm(arm, labels, probe.predict_proba(features[arm.test]))
            for test, arm in split_arms.items()
        }
        return scores, probe, arms, split_arms

    splits = [run_split(seed) for seed in range(config.seed, config.seed + config.splits)]
    _, probe, arms, split_arms = splits[0]
    baselines = {test: score_baseline(documents, {test: arm})[test] for test, arm in split_arms.items()}
    refits = {}
    for tests in refitting.group_by_training_set(arms):
        halves = refitting.split_halves(arms[tests[0]], labels, refitting.TOKEN_REFIT_PAIRS, config.seed)
        aucs = refitting.score_refits(features, labels, [arms[test] for test in tests], halves, fit)
        refits |= {test: refitting.Refits(arms[test], halves, aucs[index]) for index, test in enumerate(tests)}
    tokens = pl.DataFrame({"train": name, "token_id": token_ids[probe.columns], "d": probe.d})
    controls = _run_controls(examples, features, name, config)
    return TrainingOutput([split[0] for split in splits], arms, refits, baselines, controls, tokens)


def _split_arms(arms: dict[str, Arm], name: str, labels: np.ndarray, test_share: float, seed: int) -> dict[str, Arm]:
    """Return `arms` restricted to a train/test split of dataset `name`, by group if any group has several rows.

    As in the paper, one probe is fitted on the training split, and scores the test split and the other datasets. A
    dataset that shares groups with `name` would leak into that probe, so its arm stays cross-fitted.
    """
    arm, train_labels = arms[name], labels[arms[name].train]
    if len(np.unique(arm.test_groups)) == len(train_labels):
        train, test = probes.split_holdout(train_labels, seed, test_share)
    else:
        test_fold_count, fold_count = Fraction(test_share).limit_denominator(20).as_integer_ratio()
        is_test = probes.assign_group_folds(train_labels, arm.test_groups, fold_count, seed) < test_fold_count
        train, test = np.flatnonzero(~is_test), np.flatnonzero(is_test)
    holdout_arm = arm.select_test_rows(np.isin(np.arange(len(train_labels)), test))
    arms = arms | {name: replace(holdout_arm, test_folds=np.full(len(test), FULL_TRAINING_SET))}
    for test_name, arm in arms.items():
        if not arm.is_cross_fitted:
            folds, groups = arm.train_folds[train], arm.train_groups[train]
            arms[test_name] = replace(arm, train=arm.train[train], train_folds=folds, train_groups=groups)
    return arms


def _cross_fit(features: np.ndarray, labels: np.ndarray, arm: Arm, fit: probes.Fitter) -> Scores:
    [arm_scores] = score_arms(features, labels, [arm], fit)
    return Scores.from_arm(arm, labels, probes.scores_to_probabilities(arm_scores.scores))


def _run_controls(examples: Examples, features: np.ndarray, name: str, config: TokenProbeConfig) -> dict[str, Scores]:
    fit = partial(probes.fit_token_probe, n_tokens=config.tokens)
    rows, labels = examples.get_row_indices([name]), examples.labels
    grouped_arm = examples.plan_arm([name], name, config.folds, config.seed)
    # The paper selects tokens on all rows and then cross-validates without groups, which inflates the AUC.
    selected_features = features[:, fit(features[rows], labels[rows]).columns]
    ungrouped_arm = plan_arm(rows, rows, labels, examples.group_keys[:1], config.folds, config.seed)
    ungrouped_arm = replace(ungrouped_arm, test_groups=grouped_arm.test_groups)
    shuffled_scores = []
    for shuffled_labels in examples.shuffle_labels(config.seed):
        with suppress(probes.InsufficientDataError):  # A shuffle may leave a class in too few groups.
            arm = examples.plan_arm([name], name, config.folds, config.seed, shuffled_labels)
            shuffled_scores.append(_cross_fit(features, shuffled_labels, arm, fit))
    return {
        "within-format": _cross_fit(features, labels, grouped_arm, fit),
        "paper-ceiling": _cross_fit(selected_features, labels, ungrouped_arm, probes.fit_logistic),
    } | ({"shuffled-control": Scores.concatenate(shuffled_scores)} if shuffled_scores else {})
