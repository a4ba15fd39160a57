"""Draws a heat map, with the values in the cells or, if the cells are narrow or are layers, with a color bar."""

import numpy as np
from matplotlib.figure import Figure

from ..charts import BLACK, GRAY, HeatMap
from .layout import AXIS_MARGIN, LINE_HEIGHT, create_axes, measure_text, truncate_text

_COLOR_BAR_MARGIN = 26


def draw_heat_map(chart: HeatMap, width: float) -> Figure:
    by_layer = chart.has_layer_columns
    rows = [truncate_text(row, width * (0.44 if by_layer else 0.31)) for row in chart.rows]
    columns = [truncate_text(column, max(80, 0.6 * width / len(chart.columns))) for column in chart.columns]
    left_margin = max(map(measure_text, rows)) + 19
    cell_width, label_width = (width - left_margin - 2) / len(columns), max(map(measure_text, columns))
    has_values, is_rotated = cell_width >= 22 and not by_layer, label_width > cell_width - 3 and not by_layer
    tick_step = int(np.ceil((LINE_HEIGHT if is_rotated else 24) / cell_width)) if is_rotated or by_layer else 1
    bottom = (label_width + 17 if is_rotated else AXIS_MARGIN) + (0 if has_values else _COLOR_BAR_MARGIN)
    height = max(len(rows) * (24 if has_values else LINE_HEIGHT), measure_text(chart.y_label))
    figure, axes = create_axes(chart, width, height, (left_margin, bottom, 7 if by_layer else 2))
    values, (low, high) = np.array(chart.values, dtype=float), chart.limits
    image = axes.imshow(values, aspect="auto", interpolation="none", cmap="RdBu", vmin=low, vmax=high)
    if np.isnan(values).any():  # White is the midpoint of the color scale, so empty cells are hatched.
        axes.patch.set(hatch="xxxx", edgecolor=GRAY, linewidth=0)
    axes.set_yticks(range(len(rows)), rows, color=BLACK)
    rotation = 90 if is_rotated else 0
    axes.set_xticks(range(0, len(columns), tick_step), columns[::tick_step], rotation=rotation, color=BLACK)
    axes.set(ylabel=chart.y_label, xlabel=chart.x_label)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    if not has_values:
        total_height = figure.get_figheight() * 72
        bar_axes = figure.add_axes((0.6, 16 / total_height, 0.36, 5 / total_height))
        figure.colorbar(image, bar_axes, orientation="horizontal", ticks=np.linspace(low, high, 3), format="{x:g}")
        return figure
    for (row, column), value in np.ndenumerate(values):
        color = "white" if abs(value - (low + high) / 2) > 0.32 * (high - low) else BLACK
        axes.text(column, row, "" if np.isnan(value) else f"{value:z.2f}", ha="center", va="center", color=color)
    return figure
