"""Draws the charts that have one labelled row per item: bars with intervals, and histograms."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import MaxNLocator

from ...formatting import list_distinct
from ..charts import BLACK, BLUE, GRAY, LIGHT_GRAY, RED, Bar, BarChart, HistogramChart, Limits
from .layout import AXIS_MARGIN, PADDING, create_axes, measure_text, truncate_text

_PUBLISHED_STYLE: dict[str, Any] = {"facecolor": "white", "edgecolor": GRAY, "hatch": "//////", "linewidth": 0.6}
_BAR_ALPHA, _HISTOGRAM_HEIGHT = 0.75, 54
_MARKERS = ("D", "x", "o")


def draw_bar_chart(chart: BarChart, width: float) -> Figure:
    labels = list_distinct(label for bar in chart.bars for label, x in bar.markers.items() if x is not None)
    marker_styles: dict[str, dict[str, Any]] = {
        label: {"marker": marker, "markersize": 3.4, "color": BLACK, "markerfacecolor": "white", "mew": 0.8}
        for label, marker in zip(labels, _MARKERS, strict=False)
    }
    source_legend = {"this store": Patch(alpha=_BAR_ALPHA, facecolor=BLUE), "published": Patch(**_PUBLISHED_STYLE)}
    legend = {label: Line2D([], [], linestyle="", **style) for label, style in marker_styles.items()}
    legend |= {bar.value_range[0]: Line2D([], [], color=GRAY, linewidth=0.8) for bar in chart.bars if bar.value_range}
    legends = [source_legend, legend] if any(bar.is_published for bar in chart.bars) else [legend]
    row_tops = np.cumsum([0, *(29 if bar.markers or bar.value_range else 24 for bar in chart.bars)])
    figure, axes = _create_row_axes(chart, width, row_tops[-1], chart.limits, *legends)
    for top, bar in zip(row_tops, chart.bars, strict=False):
        value_text = "not enough data" if bar.estimate.value is None else str(bar.estimate)
        _draw_row_label(axes, width, top, bar.label, value_text)
        _draw_bar(axes, chart, top, bar, marker_styles)
    return figure


def _draw_bar(axes: Axes, chart: BarChart, top: float, bar: Bar, marker_styles: dict[str, dict[str, Any]]) -> None:
    value, low, high, *_ = bar.estimate
    axes.add_artist(Rectangle((chart.limits[0], top + 12), np.ptp(chart.limits), 7, facecolor=LIGHT_GRAY, zorder=0))
    if value is not None:
        style: dict[str, Any] = _PUBLISHED_STYLE if bar.is_published else {"facecolor": bar.color, "alpha": _BAR_ALPHA}
        axes.add_artist(Rectangle((chart.origin, top + 12), value - chart.origin, 7, **style))
    lines = [Line2D([chart.origin] * 2, [top + 11, top + 20], color=GRAY, linewidth=0.6)]
    if low is not None and high is not None:
        lines.append(Line2D([low, high], [top + 15.5] * 2, color=BLACK, linewidth=0.9, marker="|", markersize=4))
    if bar.value_range:
        lines.append(Line2D(bar.value_range[1:], [top + 23] * 2, color=GRAY, linewidth=0.8))
    lines += [Line2D([x], [top + 23], **marker_styles[label]) for label, x in bar.markers.items() if x is not None]
    for line in lines:
        axes.add_artist(line).set_clip_on(False)


def draw_histogram_chart(chart: HistogramChart, width: float) -> Figure:
    legend = {"true (up)": Patch(color=BLUE), "false (down)": Patch(color=RED)}
    figure, axes = _create_row_axes(chart, width, _HISTOGRAM_HEIGHT * len(chart.rows), (0, 1), legend)
    edges = np.linspace(0, 1, 26)
    for index, (label, *class_scores) in enumerate(chart.rows):
        top = _HISTOGRAM_HEIGHT * index
        _draw_row_label(axes, width, top, label, f"{sum(map(len, class_scores)):,} statements")
        shares, baseline = [np.histogram(scores, edges)[0] / max(1, len(scores)) for scores in class_scores], top + 31
        for share, height, color in zip(shares, (-19, 19), (BLUE, RED), strict=True):
            axes.stairs(baseline + height * share / np.max(shares), edges, baseline=baseline, fill=True, color=color)
        axes.add_artist(Line2D([0, 1], [baseline] * 2, color=GRAY, linewidth=0.4))
    return figure


def _create_row_axes(
    chart: BarChart | HistogramChart, width: float, height: float, limits: Limits, *legends: dict[str, Any]
) -> tuple[Figure, Axes]:
    """Return axes whose y coordinate is the distance from the top, in points."""
    figure, axes = create_axes(chart, width, height, (PADDING, AXIS_MARGIN, PADDING), *legends)
    axes_width = width - 2 * PADDING
    axes.set(xlim=limits, ylim=(height, 0), xlabel=truncate_text(chart.x_label, axes_width))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter("{x:zg}")

    def fits_in_figure(tick: float) -> bool:
        x = PADDING + axes_width * (tick - limits[0]) / np.ptp(limits)
        return limits[0] <= tick <= limits[1] and measure_text(f"{tick:g}") / 2 < min(x, width - x)

    axes.set_xticks(list(filter(fits_in_figure, axes.get_xticks())))
    axes.yaxis.set_visible(False)
    axes.spines["left"].set_visible(False)
    return figure, axes


def _draw_row_label(axes: Axes, width: float, top: float, label: str, value_text: str) -> None:
    transform, max_width = axes.get_yaxis_transform(), width - 2 * PADDING - 8 - measure_text(value_text)
    axes.text(0, top + 8.5, truncate_text(label, max_width), transform=transform)
    axes.text(1, top + 8.5, value_text, transform=transform, ha="right", color=GRAY)
