"""The paper's probe P2: the cosine between a variable's mean residuals in two prompts that differ in one of `AXES`."""

from dataclasses import replace

import numpy as np
import polars as pl

from ....probes import InsufficientDataError
from ....probes.groups import MIN_GROUPS
from ....probes.metrics.contrasts import compute_pair_cosines, compute_pair_means
from ....store import Store
from ....store.views import CORRECT
from ...config.concepts import ConceptsConfig
from ...datasets.problems import AXES
from .curves import CurveKey, LayerContext, Point, Points
from .tokens import SIDES, pool_tokens

_ARMS = {
    "rename": ("names", True, False),
    "role-swap": ("order", False, True),
    "domain-swap": ("domain", True, True),
    "unrelated": ("names", False, False),
}
"""Maps an arm to the `axis`, `same_role` and `same_name` arguments of `_find_comparisons`."""


class Invariance:
    analysis = "invariance"

    def __init__(self, store: Store, tokens: pl.DataFrame, config: ConceptsConfig) -> None:
        # Keep the variables that both sides mention, so that both sides average over the same comparisons.
        is_on_both_sides = pl.col("side").n_unique().over("pair", "variable_role") == 2
        mentions = tokens.drop_nulls("variable_role").filter(is_on_both_sides)
        if mentions.is_empty():
            raise InsufficientDataError("not enough data: no variable is mentioned on both sides of a pair")
        self.means, self.variables = {}, {}  # By side, with one row for each variable of each sample.
        for side in SIDES:
            self.means[side], rows = pool_tokens(store, mentions.filter(side=side), "pair", "variable_role")
            self.variables[side] = rows.select("sequence_id", "pair", "variable_role", "variable", *AXES)
        pairs = self.variables[CORRECT]["pair"].to_numpy()
        candidates = {arm: _find_comparisons(self.variables[CORRECT], *rule) for arm, rule in _ARMS.items()}
        self.comparisons = {arm: rows for arm, rows in candidates.items() if len(np.unique(pairs[rows])) >= MIN_GROUPS}
        if not self.comparisons:
            raise InsufficientDataError(f"not enough data: need {MIN_GROUPS} pairs whose prompts differ on one axis")

    def measure_layer(self, context: LayerContext) -> Points:
        points = {}
        for side, means in self.means.items():
            for scaling, vectors in context.iter_scalings(means.read(context.layer)):
                cosines, arms = {}, {}
                for arm, indices in self.comparisons.items():
                    cosines[arm] = compute_pair_cosines(vectors, indices)
                    arms[arm] = self._build_point(side, indices, cosines[arm], context.weights)
                for control in ("role-swap", "unrelated"):
                    if "rename" in arms and control in arms:
                        arms[f"rename-minus-{control}"] = arms["rename"] - arms[control]
                points |= {CurveKey(self.analysis, arm, "cosine", side, scaling): point for arm, point in arms.items()}
                if side == CORRECT and "rename" in arms:
                    points |= self._measure_name_variants(cosines["rename"], scaling, context.weights)
        return points

    def _build_point(self, side: str, indices: np.ndarray, cosines: np.ndarray, weights: np.ndarray) -> Point:
        variables, score = self.variables[side], pl.Series(cosines, dtype=pl.Float32)
        pairs, other_id = variables["pair"].to_numpy()[indices], variables["sequence_id"][indices[:, 1]]
        scores = variables[indices[:, 0]].select("sequence_id", target="variable_role", score=score, other_id=other_id)
        draws = compute_pair_means(cosines, pairs, weights)
        return Point(draws, len(indices), frozenset(pairs.ravel().tolist()), scores=scores)

    def _measure_name_variants(self, cosines: np.ndarray, scaling: str, weights: np.ndarray) -> Points:
        """Return, for each value of the `names` column, the mean of the rename `cosines` that involve that value."""
        indices, points = self.comparisons["rename"], {}
        names, pairs = (self.variables[CORRECT][column].to_numpy()[indices] for column in ("names", "pair"))
        for variant in np.unique(names):
            if len(np.unique(pairs[names == variant])) >= MIN_GROUPS:
                has_variant = (names == variant).any(axis=1)
                point = self._build_point(CORRECT, indices[has_variant], cosines[has_variant], weights)
                points[CurveKey("name-bias", variant, "rename-cosine", CORRECT, scaling)] = replace(point, scores=None)
        return points


def _find_comparisons(variables: pl.DataFrame, axis: str, same_role: bool, same_name: bool) -> np.ndarray:
    """Return int [comparisons, 2]: row indices of two `variables` whose prompts differ only in the column `axis`."""
    rows = variables.with_row_index()
    joined = rows.join(rows, on=[other for other in AXES if other != axis]).filter(
        pl.col(axis) < pl.col(f"{axis}_right"),
        (pl.col("variable_role") == pl.col("variable_role_right")) == same_role,
        (pl.col("variable") == pl.col("variable_right")) == same_name,
    )
    return joined.select("index", "index_right").sort(pl.all()).to_numpy().astype(np.intp)
