"""A curve is one metric over the layers. This module turns curves into result rows, with bands and verdicts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from ....probes.metrics.bands import Band, compute_simultaneous_band, compute_wilson_band, widen_difference_band
from ....store.views import CORRECT, INCORRECT

MIN_PAIRS_FOR_VERDICT = 30


class CurveKey(NamedTuple):
    analysis: str
    arm: str
    metric: str
    side: str | None = None
    scaling: str | None = None


HYPOTHESES = {
    "binding-failure": CurveKey("role-clusters", "roles", "silhouette", "gap"),
    "concept-regression": CurveKey("invariance", "rename", "cosine", "gap"),
    "relation-collapse": CurveKey("relation-probe", "relations", "macro-f1", "gap"),
}
"""The paper's hypotheses, with the curve that tests each. All predict a lower metric on the incorrect side."""


@dataclass(frozen=True)
class Point:
    """One metric at one layer."""

    draws: np.ndarray
    """The value on the data, followed by its value on each bootstrap resample if the metric has an interval."""
    n: int
    pairs: frozenset[int]
    """The indices of the pairs that contribute to the metric."""
    classes: list[str] | None = None
    scores: pl.DataFrame | None = None
    """The per-example values that the metric aggregates."""
    effective_groups: float | None = None
    """The effective sample size for Wilson bounds. None unless the metric is an AUC or a macro-F1."""

    def __sub__(self, other: Point) -> Point:
        draws, pairs = self.draws - other.draws, self.pairs & other.pairs
        return replace(self, draws=draws, n=self.n + other.n, pairs=pairs, scores=None)


Points = dict[CurveKey, Point]
Curves = dict[CurveKey, dict[int | None, Point]]


@dataclass(frozen=True)
class LayerContext:
    layer: int
    weights: np.ndarray
    """Bootstrap weights [1 + resamples, pairs], shared by all layers and both sides. Row 0 is all ones."""
    mean: np.ndarray
    std: np.ndarray

    def iter_scalings(self, raw: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        yield "raw", raw
        yield "standardized", (raw - self.mean) / self.std


def build_curves(points_by_layer: Mapping[int | None, Points]) -> Curves:
    """Group points by curve, and add a `gap` curve (correct minus incorrect) for each metric with an interval."""
    curves: Curves = {}
    for layer, points in points_by_layer.items():
        for key, point in points.items():
            curves.setdefault(key, {})[layer] = point
            incorrect_point = points.get(key._replace(side=INCORRECT))
            if key.side == CORRECT and incorrect_point and len(point.draws) > 1:
                curves.setdefault(key._replace(side="gap"), {})[layer] = point - incorrect_point
    return curves


def _compute_band(key: CurveKey, points: Sequence[Point]) -> Band:
    band = compute_simultaneous_band(np.stack([point.draws for point in points]))
    if (effective_groups := points[0].effective_groups) is None:
        return band
    if key.side == "gap":
        return widen_difference_band(band, len(points[0].pairs))
    return compute_wilson_band(band, effective_groups)


def build_metric_rows(key: CurveKey, curve: Mapping[int | None, Point]) -> list[dict[str, Any]]:
    points = list(curve.values())
    band = _compute_band(key, points) if len(points[0].draws) > 1 else None
    max_magnitude = 2 if key.side == "gap" or "-minus-" in key.arm else 1
    rows = []
    for i, (layer, point) in enumerate(curve.items()):
        row = {**key._asdict(), "layer": layer, "value": float(point.draws[0]), "n": point.n}
        row |= {"groups": len(point.pairs), "classes": point.classes}
        if band:
            low, high = np.clip([band.low[i], band.high[i]], -max_magnitude, max_magnitude).tolist()
            row |= {"low": low, "high": high, "flag": "degenerate" if low == high else None}
        rows.append(row)
    return rows


def get_no_verdict_reason(pair_count: int) -> str | None:
    is_too_small = pair_count < MIN_PAIRS_FOR_VERDICT
    return f"no verdict: {pair_count} pairs, fewer than {MIN_PAIRS_FOR_VERDICT}" if is_too_small else None


def build_verdict_rows(curves: Curves, margin: float, skip_reasons: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    """Yield the verdict and the largest gap of each hypothesis and scaling."""
    for name, tested_key in HYPOTHESES.items():
        row = {"analysis": "hypothesis", "arm": name, "metric": "largest-gap", "side": "gap", "margin": margin}
        gap_curves = {key: curve for key, curve in curves.items() if key._replace(scaling=None) == tested_key}
        if not gap_curves:
            yield row | {"flag": skip_reasons.get(tested_key.analysis, f"not enough data: no {tested_key.arm} metric")}
        for key, curve in gap_curves.items():
            largest_gap = max(build_metric_rows(key, curve), key=lambda metric: metric["value"])
            if reason := get_no_verdict_reason(largest_gap["groups"]):
                yield largest_gap | row | {"flag": reason}
            else:
                yield largest_gap | row | {"verdict": _compute_band(key, list(curve.values())).get_verdict(margin)}
