"""Charts that overlay the layer curves of several models."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ....store import Store
from ...formatting import list_distinct
from ...reporting.charts import COLORS, Chart, CurveChart, add_series, share_y_limits
from ...reporting.names import get_model_names
from ...reporting.section import Figure
from ..base import Result

type Rows = Sequence[Mapping[str, Any]]


def overlay_models(chart: CurveChart, series: Mapping[str, tuple[Result, Rows]], store: Store) -> Chart:
    """Add one curve for each label in `series`. If the models' depths differ, the x axis is the relative depth."""
    depths = {label: store.get_model(result.datasets[0].model).n_layers - 1 for label, (result, _) in series.items()}
    curves = {label: rows for label, (_, rows) in series.items()}
    if len(set(depths.values())) > 1 and len(series) <= len(COLORS):
        chart = replace(chart, x_label="relative depth (layer / last layer)")
        curves = {
            label: [{**row, "layer": row["layer"] and row["layer"] / depths[label]} for row in rows]
            for label, rows in curves.items()
        }
    return add_series(chart, curves)


def build_overlay_figure(
    results: Sequence[Result], store: Store, metrics: Mapping[str, Callable[[Result], Rows]], caption: str
) -> Figure:
    """Return a chart for each of `metrics` (by y label) and each dataset that has results for several models."""
    model_names, charts = get_model_names(store), []
    for dataset in list_distinct(result.datasets[0].name for result in results):
        by_model = {model_names[r.datasets[0].model]: r for r in results if r.datasets[0].name == dataset}
        for y_label, get_rows in metrics.items():
            series = {name: (result, get_rows(result)) for name, result in by_model.items()}
            if sum(any(row["value"] is not None for row in rows) for _, rows in series.values()) > 1:
                chart = overlay_models(CurveChart(dataset, [], y_label), series, store)
                charts += share_y_limits([chart]) if isinstance(chart, CurveChart) else [chart]
    return Figure("models", "Models compared", charts, caption)
