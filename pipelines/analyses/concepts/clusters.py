"""The paper's probes P1 and P1b: silhouettes of tokens, labeled by their variable's role and by their category."""

import numpy as np
import polars as pl

from ....probes.metrics.clustering import compute_pairwise_distances, compute_silhouettes, fit_kmeans
from ....store import Store
from ...config.concepts import ConceptsConfig
from .curves import CurveKey, LayerContext, Point, Points
from .tokens import LabeledTokens, select_labeled_tokens


class RoleClusters:
    analysis, arm, column = "role-clusters", "roles", "variable_role"

    def __init__(self, store: Store, tokens: pl.DataFrame, config: ConceptsConfig) -> None:
        self.sides = select_labeled_tokens(store, tokens, self.column, config.silhouette_rows, config.seed)
        self.seed = config.seed

    def measure_layer(self, context: LayerContext) -> Points:
        points = {}
        for side, tokens in self.sides.items():
            for scaling, features in context.iter_scalings(tokens.selection.read_residuals(context.layer)):
                metrics = self._compute_metrics(tokens, compute_pairwise_distances(features), context.weights)
                points |= {CurveKey(self.analysis, *key, side, scaling): point for key, point in metrics.items()}
        return points

    def _compute_metrics(
        self, tokens: LabeledTokens, distances: np.ndarray, weights: np.ndarray
    ) -> dict[tuple[str, str], Point]:
        labels, pairs = tokens.labels, tokens.pairs
        metadata = len(tokens.rows), frozenset(pairs.tolist()), tokens.classes
        draws, silhouettes = compute_silhouettes(distances, labels, pairs, weights)
        scores = tokens.rows.select("sequence_id", "position", "target", score=pl.Series(silhouettes, dtype=pl.Float32))
        shuffled = np.random.RandomState(self.seed).permutation(labels)
        shuffled_draws, _ = compute_silhouettes(distances, shuffled, pairs, weights[:1])
        points = {(self.arm, "silhouette"): Point(draws, *metadata, scores)}
        points["shuffled", "silhouette"] = Point(shuffled_draws, *metadata)
        if self.arm == "roles":
            from sklearn.metrics import adjusted_rand_score  # Imported lazily: it takes almost a second.

            clusters = fit_kmeans(distances, len(tokens.classes), self.seed)
            draws, _ = compute_silhouettes(distances, clusters, pairs, weights)
            points["k-means", "silhouette"] = Point(draws, *metadata)
            points["k-means", "ari"] = Point(np.array([adjusted_rand_score(labels, clusters)]), *metadata)
        return points


class CategoryClusters(RoleClusters):
    analysis, arm, column = "category-clusters", "categories", "category"
