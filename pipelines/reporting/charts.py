"""Chart specifications as plain data. The `drawing` package renders them with matplotlib."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ...store.views import CORRECT, INCORRECT
from ..formatting import Estimate, list_distinct

# The Okabe-Ito palette, which stays distinguishable under the common kinds of color blindness.
BLUE, RED, GREEN, PURPLE, ORANGE, SKY_BLUE, BLACK = COLORS = (
    "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#1c2127",
)  # fmt: skip
GRAY, LIGHT_GRAY = "#6b737d", "#eef0f2"
LABEL_COLORS = {CORRECT: BLUE, INCORRECT: RED}
SOLID, DASHED, DASH_DOT = "-", "--", "-."

type Limits = tuple[float, float]

UNIT_LIMITS = (-0.02, 1.02)
"""Axis limits for values from 0 to 1, padded so that a curve at either end stays visible."""


@dataclass(frozen=True)
class Chart:
    title: str
    subtitle: str = field(default="", kw_only=True)


class Bar(NamedTuple):
    label: str
    estimate: Estimate
    color: str = BLUE
    is_published: bool = False
    """Whether the value is quoted from a paper. Such a bar is hatched."""
    markers: Mapping[str, float | None] = {}
    """The x values of markers below the bar, by legend label."""
    value_range: tuple[str, float, float] | None = None
    """The legend label, minimum and maximum of a line below the bar."""


@dataclass(frozen=True)
class BarChart(Chart):
    """Horizontal bars from `origin`, with their intervals."""

    bars: Sequence[Bar]
    x_label: str
    limits: Limits = (0, 1)
    origin: float = 0


@dataclass(frozen=True)
class HistogramChart(Chart):
    """One mirrored histogram for each (label, scores of true examples, scores of false ones). Scores are in [0, 1]."""

    rows: Sequence[tuple[str, np.ndarray, np.ndarray]]
    x_label: str


@dataclass(frozen=True)
class HeatMap(Chart):
    """`values` [rows, columns]: blue above the midpoint of `limits`, red below it, and hatched where None."""

    rows: Sequence[str]
    columns: Sequence[str]
    values: Sequence[Sequence[float | None]]
    y_label: str = "trained on"
    x_label: str = "tested on"
    limits: Limits = (0, 1)
    has_layer_columns: bool = False


class Curve(NamedTuple):
    label: str | None
    rows: Sequence[Mapping[str, Any]]
    """Points with the keys `value`, `low`, `high` and `CurveChart.x_column`. If every x is None, the curve is flat."""
    color: str
    line_style: str = SOLID
    has_band: bool = True


@dataclass(frozen=True)
class CurveChart(Chart):
    """Curves over a numeric x axis, with their intervals as bands."""

    curves: Sequence[Curve]
    y_label: str
    limits: Limits = UNIT_LIMITS
    levels: Mapping[str, float] = field(default_factory=dict)
    """Horizontal reference lines, such as chance, by legend label."""
    line_styles: Mapping[str, str] = field(default_factory=dict)
    """Line styles by label, for a second legend when color and line style encode different variables."""
    shaded_layers: Mapping[str, int] = field(default_factory=dict)
    """Layers that get a gray background, by legend label."""
    has_rank_axis: bool = False
    """Whether the y axis is logarithmic, with 1 at the top."""
    x_column: str = "layer"
    x_label: str = "layer"

    @property
    def visible_curves(self) -> list[Curve]:
        return [curve for curve in self.curves if any(row["value"] is not None for row in curve.rows)]


def compute_limits(values: Iterable[float | None], min_span: float = 0.1) -> Limits:
    """Return padded axis limits that contain zero and the finite `values`, and span at least `min_span`."""
    points = [0.0, *(value for value in values if value is not None and math.isfinite(value))]
    span = max(points) - min(points)
    padding = max(0.05 * span, (min_span - span) / 2)
    return min(points) - padding, max(points) + padding


def compute_bar_limits(bars: Iterable[Bar]) -> Limits:
    """Return the limits (0, 1), with a lower minimum if an interval bound or a marker is negative."""
    minimum = min(x or 0 for bar in bars for x in (bar.estimate.low, *bar.markers.values()))
    return compute_limits([minimum])[0] if minimum < 0 else 0, 1


def add_series(chart: CurveChart, series: Mapping[str, Sequence[Mapping[str, Any]]]) -> Chart:
    """Add a curve over layers for each of `series` (rows by label). With more series than colors, return a heat map."""
    if len(series) <= len(COLORS):
        curves = [Curve(label, rows, color) for (label, rows), color in zip(series.items(), COLORS, strict=False)]
        return replace(chart, curves=[*curves, *chart.curves])
    series_values = [{row["layer"]: row["value"] for row in rows} for rows in series.values()]
    layers = sorted(list_distinct(layer for values in series_values for layer in values))
    midpoint = next(iter(chart.levels.values()), 0)
    return HeatMap(
        chart.title, list(series), list(map(str, layers)), [list(map(values.get, layers)) for values in series_values],
        y_label="", x_label="layer", limits=(2 * midpoint - 1, 1), has_layer_columns=True,
        subtitle=", ".join(filter(None, (chart.y_label, chart.subtitle))),
    )  # fmt: skip


def share_y_limits(charts: Iterable[CurveChart]) -> list[CurveChart]:
    """Return the non-empty `charts`, with common y limits that contain all their curves, bands and levels."""
    charts = [chart for chart in charts if chart.visible_curves]
    values = [level for chart in charts for level in chart.levels.values()]
    for curve in (curve for chart in charts for curve in chart.visible_curves):
        columns = ("value", "low", "high") if curve.has_band else ("value",)
        values += [row[column] for row in curve.rows for column in columns if row[column] is not None]
    return [
        replace(chart, limits=(max(10, *values) * 1.3, 0.8) if chart.has_rank_axis else compute_limits(values))
        for chart in charts
    ]
