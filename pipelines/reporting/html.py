"""The HTML renderer of sections: one self-contained page, and the figure and table files that accompany it."""

import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from importlib import metadata, resources
from typing import Any

import jinja2
import polars as pl
from markupsafe import Markup

from ...store import Store
from ..formatting import Estimate, escape_control_characters, format_value, list_footnotes, protect_intervals
from ..progress import Progress
from ..table_files import encode_csv
from .drawing import render_chart
from .names import get_base_name, get_model_names, get_public_model_names, replace_model_names
from .section import Figure, Section, Table, TokenContext
from .text_blocks import MAX_CHARACTERS, Transcripts

_WIDE_PANEL_WIDTHS = {1: 822, 2: 400}
"""Chart widths in points, by charts per row. They keep the font size equal to that in a row of three charts."""


def index_figures(sections: Sequence[Section]) -> dict[str, Figure]:
    """Return the figures of `sections` by element id, which is also the prefix of their file names."""
    return {f"{s.name}-{block.name}": block for s in sections for block in s.blocks if isinstance(block, Figure)}


def render_html(
    store: Store, rows: pl.DataFrame, notices: list[str], sections: list[Section], progress: Progress, with_png: bool
) -> tuple[bytes, dict[str, bytes]]:
    """Return the page, and the SVG, CSV and (if `with_png`) PNG files by relative path.

    `rows` are exported as results.csv. The names of `sections` must be unique, and their blocks must not be empty.
    """
    figures, models = index_figures(sections), list(get_model_names(store).values())
    files, panels = _render_charts(figures, progress, ("svg", "png") if with_png else ("svg",))
    tables = {f"tables/{section.name}-{table.name}.csv": table for section in sections for table in section.tables}
    files |= {path: encode_csv(table.to_frame()) for path, table in tables.items()}
    if len(rows):
        files["tables/results.csv"] = encode_csv(replace_model_names(rows, get_public_model_names(store)))
    answers = [answer for section in sections for finding in section.findings for answer in finding.answers]
    cells = (cell for table in tables.values() for row in table.rows for cell in row.values())
    estimates = [cell for cell in cells if isinstance(cell, Estimate)]
    page = _load_template().render(
        title=get_base_name(store.path),
        models=models,
        notices=notices,
        version=metadata.version("layertap"),
        time=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        record_count=len(store.log.records()),
        sections=sections,
        show_subjects=len(models) > 1 or any(answer.subject not in models for answer in answers),
        footnotes=list_footnotes(" ".join([*map(" ".join, answers), *map(str, estimates)])),
        figure_numbers={name: number for number, name in enumerate(figures, 1)},
        panels=panels,
        max_characters=MAX_CHARACTERS,
    )
    return page.encode(), files


def _render_charts(
    figures: Mapping[str, Figure], progress: Progress, formats: Sequence[str]
) -> tuple[dict[str, bytes], dict[str, list[dict[str, Markup]]]]:
    """Return the image files by path, and for each figure id its charts' inline SVG by CSS class.

    Scaling an SVG would scale its text, so a chart in a row of one or two is drawn again at that width.
    """
    files, panels = {}, {figure_id: [] for figure_id in figures}
    with progress.stage("drawing the report", sum(len(figure.charts) for figure in figures.values())) as advance:
        for figure_id, figure in figures.items():
            for number, chart in enumerate(figure.charts, 1):
                slug = "-".join(re.findall("[a-z0-9]+", f"{chart.title} {chart.subtitle}".lower()))[:80]
                path = f"figures/{figure_id}-{number}-{slug}".rstrip("-")
                images = render_chart(chart, path, formats)
                files |= {f"{path}.{suffix}": image for suffix, image in images.items()}
                variants = {"narrow": images["svg"]}
                if width := _WIDE_PANEL_WIDTHS.get(figure.column_count):
                    variants["wide"] = render_chart(chart, f"{path}-wide", ["svg"], width)["svg"]
                panels[figure_id].append({css_class: _inline_svg(svg) for css_class, svg in variants.items()})
                advance(1, 0)
    return files, panels


def _inline_svg(svg: bytes) -> Markup:
    """Strip the XML header and the group ids, which would repeat across panels. matplotlib has escaped all text."""
    text = svg.decode()
    return Markup(re.sub(r'<g id="[^"]*"', "<g", text[text.index("<svg") :]))


def _finalize_value(value: Any) -> Any:
    """Convert a template expression to text, before Jinja escapes it."""
    return value if isinstance(value, Markup) else escape_control_characters(format_value(value), keep="\t\n")


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: resources.files().joinpath(name).read_text("utf-8")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_finalize_value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["protect_intervals"] = protect_intervals
    block_types = {"figure": Figure, "table": Table, "transcripts": Transcripts, "token_context": TokenContext}
    for name, block_type in block_types.items():
        environment.tests[name] = lambda value, block_type=block_type: isinstance(value, block_type)
    return environment.get_template("report.html")
