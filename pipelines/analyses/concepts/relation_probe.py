"""The paper's probe P3: a linear probe for the relation of an operator token, with a token-identity baseline."""

import numpy as np
import polars as pl

from ....probes import assign_group_folds, cross_val_predict, scores_to_predictions
from ....probes.metrics.means import build_macro_f1_statistic
from ....probes.metrics.wilson import count_effective_groups
from ....store import Store
from ...config.concepts import ConceptsConfig
from .curves import CurveKey, LayerContext, Point, Points
from .tokens import LabeledTokens, select_labeled_tokens


class RelationProbe:
    analysis = "relation-probe"

    def __init__(self, store: Store, tokens: pl.DataFrame, config: ConceptsConfig) -> None:
        self.sides = select_labeled_tokens(store, tokens, "relation", None, config.seed)
        pairs = np.concatenate([side.pairs for side in self.sides.values()])
        labels = np.concatenate([side.labels for side in self.sides.values()])
        self.pair_folds = np.zeros(pairs.max() + 1, np.intp)  # Both sides of a pair are in the same fold.
        self.pair_folds[pairs] = assign_group_folds(labels, pairs, config.folds, config.seed)
        self.control_labels = _draw_control_labels(list(self.sides.values()), self.pair_folds, config.seed)

    def measure_layer(self, context: LayerContext) -> Points:
        points = {}
        for side, tokens in self.sides.items():
            features, tasks = tokens.selection.read_residuals(context.layer), {"relations": tokens.labels}
            if self.control_labels:
                tasks["control-task"] = _map_token_ids(tokens, self.control_labels)
            for arm, labels in tasks.items():
                predictions = scores_to_predictions(cross_val_predict(features, labels, self.pair_folds[tokens.pairs]))
                point = _measure_f1(tokens, labels, predictions, context.weights)
                points[CurveKey(self.analysis, arm, "macro-f1", side)] = point
        return points

    def measure_baseline(self, weights: np.ndarray) -> Points:
        """Return the macro-F1 of predicting, for each token id, its most frequent relation in the training folds."""
        points = {}
        for side, tokens in self.sides.items():
            labels, folds = tokens.labels, self.pair_folds[tokens.pairs]
            token_codes = np.unique(tokens.rows["token_id"].to_numpy(), return_inverse=True)[1]
            counts = np.zeros((folds.max() + 1, token_codes.max() + 1, len(tokens.classes)))
            np.add.at(counts, (folds, token_codes, labels), 1)
            train_counts = counts.sum(axis=0) - counts
            # Break ties by the overall frequency of the relations.
            train_counts += train_counts.sum(axis=1, keepdims=True) / (1 + len(labels))
            point = _measure_f1(tokens, labels, train_counts.argmax(axis=2)[folds, token_codes], weights)
            points[CurveKey(self.analysis, "token-identity", "macro-f1", side)] = point
        return points


def _measure_f1(tokens: LabeledTokens, labels: np.ndarray, predictions: np.ndarray, weights: np.ndarray) -> Point:
    classes = pl.Series(tokens.classes)
    scores = tokens.rows.select("sequence_id", "position", target=classes[labels], predicted=classes[predictions])
    draws = build_macro_f1_statistic(labels, predictions, tokens.pairs, weights.shape[1])(weights)
    effective_groups = count_effective_groups(tokens.pairs, labels)
    return Point(draws, len(labels), frozenset(tokens.pairs.tolist()), tokens.classes, scores, effective_groups)


def _map_token_ids(tokens: LabeledTokens, control_labels: dict[int, int]) -> np.ndarray:
    return tokens.rows["token_id"].replace_strict(control_labels).to_numpy().astype(np.intp)


def _draw_control_labels(sides: list[LabeledTokens], pair_folds: np.ndarray, seed: int) -> dict[int, int] | None:
    """Return a random class for each token id (the control task), or None if a side has a class in under 2 folds."""
    class_count, generator = len(sides[0].classes), np.random.RandomState(seed)
    rows = pl.concat([side.rows for side in sides])
    tokens = rows.group_by("token_id").agg(pl.col("pair").n_unique()).sort("pair", "token_id", descending=True)
    # Token ids are sorted by their pair count, so consecutive permutations spread the frequent ids over all classes.
    classes = np.concatenate([generator.permutation(class_count) for _ in range(0, len(tokens), class_count)])
    control_labels = dict(zip(tokens["token_id"], classes.tolist(), strict=False))
    for side in sides:
        labels, folds = _map_token_ids(side, control_labels), pair_folds[side.pairs]
        if any(len(np.unique(folds[labels == label])) < 2 for label in range(class_count)):
            return None
    return control_labels
