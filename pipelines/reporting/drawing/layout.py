"""The style, title, legends and margins that all charts share. Sizes are in points.

Margins are computed from measured text, because matplotlib's layout engines would draw each chart two more times.
"""

import re
import warnings
from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache

import matplotlib.style
import numpy as np
from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.textpath import text_to_path

from ...formatting import escape_control_characters
from ..charts import BLACK, GRAY, Chart

PADDING, FONT_SIZE, LINE_HEIGHT = 3, 8.5, 12
AXIS_MARGIN = 26
"""The margin below the axes, for the x tick labels and the x label."""
_TITLE_FONT_SIZE, _LEGEND_HANDLE_WIDTH, _MAX_LABEL_LENGTH = 9.5, 2.2 * FONT_SIZE, 200
_FALLBACK_FONTS = ("DejaVu Sans", "Noto Sans CJK SC", "Noto Sans CJK JP", "PingFang SC", "Arial Unicode MS")
_STYLE = {
    "font.sans-serif": ["Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": FONT_SIZE,
    "text.parse_math": False,
    "text.color": BLACK,
    "svg.fonttype": "none",
    "axes.labelpad": 3,
    "lines.linewidth": 1.4,
    **dict.fromkeys(("axes.unicode_minus", "axes.formatter.useoffset", "axes.spines.top", "axes.spines.right"), False),
    **dict.fromkeys(("axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), GRAY),
    **dict.fromkeys(("xtick.major.size", "ytick.major.size", "xtick.major.pad", "ytick.major.pad"), 2.5),
    **dict.fromkeys(("axes.linewidth", "hatch.linewidth", "xtick.major.width", "ytick.major.width"), 0.6),
}


@cache
def _list_font_families() -> list[str]:
    installed_fonts = set(font_manager.get_font_names())
    return ["sans-serif", *(name for name in _FALLBACK_FONTS if name in installed_fonts)]


@contextmanager
def use_chart_style(id_salt: str) -> Generator[None]:
    """Apply `_STYLE` instead of the user's rcParams, which could enable LaTeX. `id_salt` seeds SVG element ids."""
    style = _STYLE | {"font.family": _list_font_families(), "svg.hashsalt": id_salt}
    with matplotlib.style.context(["default", style]), warnings.catch_warnings():
        # SVG text uses the browser's fonts, so a glyph that is missing here is harmless.
        warnings.filterwarnings("ignore", r"Glyph \d+|Matplotlib currently does not support")
        yield


@lru_cache(4096)
def measure_text(text: str, is_title: bool = False) -> float:
    size, weight = (_TITLE_FONT_SIZE, "bold") if is_title else (FONT_SIZE, "normal")
    font = font_manager.FontProperties(size=size, weight=weight)
    return text_to_path.get_text_width_height_descent(text, font, False)[0]


def truncate_text(text: str, max_width: float, is_title: bool = False) -> str:
    """Fit `text` on one line of `max_width` by removing its middle, since names tend to differ at their ends."""
    text = escape_control_characters(re.sub(r"[\t\n]", " ", text))
    truncated, length = text, len(text)
    while length > 2 and (length > _MAX_LABEL_LENGTH or measure_text(truncated, is_title) > max_width):
        if length > _MAX_LABEL_LENGTH:
            length = _MAX_LABEL_LENGTH
        else:
            length = min(length - 1, int(length * max_width / measure_text(truncated, is_title)))
        truncated = f"{text[: length - length // 2]}…{text[len(text) - length // 2 :]}"
    return truncated


def create_axes(
    chart: Chart, width: float, height: float, margins: tuple[float, float, float], *legends: Mapping[str, Artist]
) -> tuple[Figure, Axes]:
    """Return a figure of `width` with the chart's title on top, axes of `height`, and `legends` at the bottom.

    `margins` are the left, bottom and right margins of the axes.
    """
    (left, bottom, right), text_width = margins, width - 2 * PADDING
    figure, legend_offsets, offset = Figure(), {}, 2
    for entries in reversed(list(filter(None, legends))):
        legend, row_count = _add_legend(figure, entries, text_width)
        legend_offsets[legend] = offset
        offset += row_count * LINE_HEIGHT
    bottom += offset + 2
    total_height = bottom + height + 21 + (LINE_HEIGHT if chart.subtitle else 0)
    figure.set_size_inches(width / 72, total_height / 72)
    for legend, offset in legend_offsets.items():
        legend.set_bbox_to_anchor((PADDING / width, offset / total_height))
    title = truncate_text(chart.title, text_width, is_title=True)
    figure.text(PADDING / width, 1 - 10 / total_height, title, size=_TITLE_FONT_SIZE, weight="bold")
    if chart.subtitle:
        figure.text(PADDING / width, 1 - 22 / total_height, truncate_text(chart.subtitle, text_width), color=GRAY)
    axes = figure.add_axes((left / width, bottom / total_height, 1 - (left + right) / width, height / total_height))
    return figure, axes


def _add_legend(figure: Figure, entries: Mapping[str, Artist], max_width: float) -> tuple[Legend, int]:
    """Add a legend with the fewest rows that fit in `max_width`. Return it and its row count."""
    labels = [truncate_text(label, max_width - _LEGEND_HANDLE_WIDTH) for label in entries]
    column_counts = {row_count: -(-len(labels) // row_count) for row_count in range(1, len(labels) + 1)}
    row_count = next((n for n in column_counts if _measure_legend(labels, column_counts[n]) <= max_width), len(labels))
    legend = figure.legend(
        list(entries.values()), ["x"] * len(labels), loc="lower left", ncols=column_counts[row_count], frameon=False,
        borderpad=0, borderaxespad=0, handlelength=1.7, handletextpad=0.5, columnspacing=1, labelspacing=0.35,
    )  # fmt: skip
    # The labels are set afterwards, because `Figure.legend` may drop one that starts with an underscore.
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
    return legend, row_count


def _measure_legend(labels: Sequence[str], column_count: int) -> float:
    """Return the width of a legend. matplotlib distributes the labels over columns as `array_split` does."""
    columns = np.array_split([measure_text(label) for label in labels], column_count)
    return sum(_LEGEND_HANDLE_WIDTH + FONT_SIZE + column.max() for column in columns) - FONT_SIZE
