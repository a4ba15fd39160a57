"""The correctness probe, which predicts the correct side of a pair from each side's mean residual."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from ....probes import fit_logistic
from ....probes.model_selection.arms import ArmScores, plan_arm, score_arms, select_best_layer_scores
from ....store import Store
from ....store.views import CORRECT
from ...config.concepts import ConceptsConfig
from .curves import CurveKey, Point, Points
from .tokens import pool_tokens


class CorrectnessProbe:
    """A probe with two examples per pair: the correct sample, followed by the incorrect one."""

    def __init__(self, store: Store, tokens: pl.DataFrame, config: ConceptsConfig) -> None:
        self.means, samples = pool_tokens(store, tokens.filter("after_divergence"), "pair", "side")
        self.samples = samples.select("sequence_id", target="side")
        self.labels, rows = (samples["side"] == CORRECT).to_numpy().astype(np.intp), np.arange(len(samples))
        self.arm = plan_arm(rows, rows, self.labels, [samples["pair"].to_numpy()], config.folds, config.seed)
        # A token's log-probability is stored at the previous position.
        previous = tokens.filter(pl.col("position") >= pl.col("diverges_at") - 1, ~pl.col("is_last"))
        previous = previous.with_columns(logprob=store.select_rows(previous).read_next_logprobs())
        logprobs = previous.group_by("pair", "side").agg(pl.col("logprob").mean()).sort("pair", "side")["logprob"]
        self.baselines = {"length": samples["position"].to_numpy(), "log-probability": logprobs.to_numpy()}

    def score_features(self, features: np.ndarray, validate: bool = False) -> ArmScores:
        """Return out-of-fold scores of `features`, after subtracting each pair's mean to remove the prompt's effect."""
        paired = features.reshape(len(features) // 2, 2, -1).astype(np.float32)
        centered = (paired - paired.mean(axis=1, keepdims=True)).reshape(len(features), -1)
        return score_arms(centered, self.labels, [self.arm], fit_logistic, validate)[0]

    def build_points(self, layer_scores: Mapping[int, ArmScores], weights: np.ndarray) -> dict[int | None, Points]:
        """Return the within-pair AUCs by layer. The baselines have no layer, so their key is None."""

        def measure_auc(arm: str, scores: np.ndarray) -> Points:
            aucs, count = (1 + np.sign(scores[::2] - scores[1::2])) / 2, len(scores) // 2
            table = self.samples.with_columns(score=pl.Series(scores, dtype=pl.Float32))
            point = Point(weights @ aucs / count, count, frozenset(range(count)), scores=table, effective_groups=count)
            return {CurveKey("correctness-probe", arm, "paired-auc"): point}

        points: dict[int | None, Points] = {i: measure_auc("residuals", s.scores) for i, s in layer_scores.items()}
        best_scores, selected_indices = select_best_layer_scores(self.arm, list(layer_scores.values()))
        points[list(layer_scores)[np.bincount(selected_indices).argmax()]] |= measure_auc("best-layer", best_scores)
        points[None] = {}
        for name, values in self.baselines.items():
            points[None] |= measure_auc(name, self.score_features(values).scores)
        return points
