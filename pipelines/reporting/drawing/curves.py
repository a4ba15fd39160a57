"""Draws curves with their interval bands."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from ..charts import BLACK, LIGHT_GRAY, SOLID, Curve, CurveChart, Limits
from .layout import AXIS_MARGIN, create_axes, truncate_text

_LEVEL_STYLE: dict[str, Any] = {"color": BLACK, "linestyle": ":", "linewidth": 0.7}
_LEFT_MARGIN, _RIGHT_MARGIN = 37, 8


def draw_curve_chart(chart: CurveChart, width: float) -> Figure:
    curves, axes_width = chart.visible_curves, width - _LEFT_MARGIN - _RIGHT_MARGIN
    height, margins = 70 + 0.16 * width, (_LEFT_MARGIN, AXIS_MARGIN, _RIGHT_MARGIN)
    figure, axes = create_axes(chart, width, height, margins, *_build_legends(chart))
    x_values = sorted({row[chart.x_column] for curve in curves for row in curve.rows} - {None}) or [0]
    is_integer = all(isinstance(x, int) for x in x_values)
    padding = 0.5 if is_integer or len(x_values) == 1 else 0.03 * (x_values[-1] - x_values[0])
    x_limits = (x_values[0] - padding, x_values[-1] + padding)
    for curve in reversed(curves):  # The first curve is drawn last, on top.
        _draw_curve(axes, curve, chart.x_column, x_limits)
    for level in chart.levels.values():
        axes.plot(x_limits, [level] * 2, zorder=1.5, **_LEVEL_STYLE)
    for layer in chart.shaded_layers.values():
        axes.axvspan(layer - 0.5, layer + 0.5, color=LIGHT_GRAY, zorder=0)
    if chart.has_rank_axis:
        axes.set_yscale("log")
        axes.yaxis.set(major_locator=LogLocator(numticks=7), minor_locator=NullLocator())
        axes.yaxis.set_major_formatter(lambda y, _: f"{y / 1000:g}k" if y >= 1000 else f"{y:g}")
    else:
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter("{x:z.3g}")
    x_label, y_label = truncate_text(chart.x_label, axes_width), truncate_text(chart.y_label, height + 16)
    axes.set(xlim=x_limits, ylim=chart.limits, xlabel=x_label, ylabel=y_label)
    axes.xaxis.set_major_locator(
        MaxNLocator(int(axes_width / 30), integer=is_integer, min_n_ticks=1, steps=[1, 2, 4, 5, 10])
    )
    axes.xaxis.set_major_formatter("{x:zg}")
    axes.yaxis.set_label_coords(-27 / axes_width, 0.5)
    axes.grid(axis="y", color=LIGHT_GRAY, linewidth=0.6)
    axes.set_axisbelow(True)
    return figure


def _build_legends(chart: CurveChart) -> list[dict[str, Any]]:
    colors = {c.label: Line2D([], [], color=c.color, ls=c.line_style) for c in chart.visible_curves if c.label}
    styles = {
        **{label: Line2D([], [], color=BLACK, lw=0.9, ls=style) for label, style in chart.line_styles.items()},
        **{label: Line2D([], [], **_LEVEL_STYLE) for label in chart.levels},
        **{label: Patch(color=LIGHT_GRAY) for label in chart.shaded_layers},
    }
    return [colors, styles] if chart.line_styles else [colors | styles]


def _draw_curve(axes: Axes, curve: Curve, x_column: str, x_limits: Limits) -> None:
    rows = [row for row in curve.rows if row[x_column] is not None]
    if is_constant := not rows:
        rows = [{**curve.rows[0], x_column: x} for x in x_limits]
    points = [[row[column] for column in (x_column, "value", "low", "high")] for row in rows]
    x, y, low, high = np.array(sorted(points, key=lambda point: point[0]), float).T
    marker = "o" if not is_constant and (len(x) <= 8 or np.isnan(y).any()) else ""
    line_width = 1.4 if curve.line_style == SOLID else 1.1
    axes.plot(x, y, color=curve.color, linestyle=curve.line_style, linewidth=line_width, marker=marker, markersize=2.5)
    if curve.has_band and len(x) == 1:
        axes.vlines(x, low, high, color=curve.color, linewidth=4, alpha=0.3)
    elif curve.has_band:
        axes.fill_between(x, low, high, color=curve.color, alpha=0.14, linewidth=0)
