"""Renders charts to SVG and PNG with matplotlib."""

import io
from collections.abc import Callable, Iterable
from typing import Any

from matplotlib.figure import Figure

from ..charts import BarChart, Chart, CurveChart, HeatMap, HistogramChart
from .bars import draw_bar_chart, draw_histogram_chart
from .curves import draw_curve_chart
from .heat_map import draw_heat_map
from .layout import use_chart_style

PANEL_WIDTH = 260
"""The default width of a chart, in points."""
_DRAW_FUNCTIONS: dict[type[Chart], Callable[[Any, float], Figure]] = {
    BarChart: draw_bar_chart,
    CurveChart: draw_curve_chart,
    HeatMap: draw_heat_map,
    HistogramChart: draw_histogram_chart,
}
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "svg": {"metadata": dict.fromkeys(("Creator", "Date", "Format", "Type"))},
    "png": {"dpi": 240, "pil_kwargs": {"compress_level": 3}},
}


def draw_chart(chart: Chart, width: float = PANEL_WIDTH) -> Figure:
    """Return `chart` as a matplotlib figure of `width` points. Call it inside `use_chart_style`."""
    return _DRAW_FUNCTIONS[type(chart)](chart, width)


def render_chart(chart: Chart, id_salt: str, formats: Iterable[str], width: float = PANEL_WIDTH) -> dict[str, bytes]:
    """Return the image of `chart` in each of `formats`. Charts on one page need different values of `id_salt`."""
    images = {}
    with use_chart_style(id_salt):
        figure = draw_chart(chart, width)
        for image_format in formats:
            figure.savefig(buffer := io.BytesIO(), format=image_format, **_SAVE_OPTIONS[image_format])
            images[image_format] = buffer.getvalue()
    return images
