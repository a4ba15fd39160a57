"""The commands that analyze a store."""

from typing import Annotated, Any

import typer

from .. import pipelines
from ..pipelines.config.base import AnalysisConfig
from ..pipelines.config.linear_probe import LinearProbeConfig, ScoreConfig
from ..pipelines.config.logit_lens import LogitLensConfig
from ..pipelines.config.patching import PatchingConfig
from ..pipelines.config.sae import SaeConfig
from ..pipelines.config.steering import SteeringConfig
from . import output
from .config_options import Settings, add_config_options, get_fields
from .options import Address, DatasetFilter, Details, Json, ModelFilter, StorePath
from .terminal import TerminalProgress

app = typer.Typer()

SavePath = Annotated[str | None, typer.Option(metavar="FILE", description="Save the probe of the best layer.")]
ScorePath = Annotated[str | None, typer.Option(metavar="FILE", description="A .parquet, .csv or .jsonl output file.")]
OutputDirectory = Annotated[
    str | None, typer.Option(metavar="DIRECTORY", description="Write the results here, and leave the store unchanged.")
]


def _add_analysis_command(name: str, config_class: type[AnalysisConfig], description: str, **options: Any) -> None:
    @app.command(name, description=description)
    @add_config_options(get_fields(config_class), model=ModelFilter, **options, address=Address)
    def run_analysis(store: StorePath, settings: Settings, details: Details = False, as_json: Json = False) -> None:
        from ..store import Store

        target_store = Store.open(store)
        if settings.get("out") or not target_store.is_writable:
            target_store = Store.draft(store)  # Keep the results in memory for printing; the store is unchanged.
        with output.reserve_stdout():
            results = getattr(pipelines, name)(target_store, progress=TerminalProgress(), **settings)
        output.print_json(results) if as_json else output.print_results(target_store, results, details)


_add_analysis_command(
    "probe", LinearProbeConfig, "Train and evaluate a probe at each stored layer.", save=SavePath, out=OutputDirectory
)


@app.command()
@add_config_options(get_fields(ScoreConfig), dataset=DatasetFilter, out=ScorePath)
def score(
    store: StorePath,
    probe: Annotated[str, typer.Option(metavar="FILE", description="A probe written by `probe --save`.")],
    settings: Settings,
    as_json: Json = False,
) -> None:
    """Apply a saved probe to stored activations."""
    scores = pipelines.score(store, probe=probe, progress=TerminalProgress(), **settings)
    output.print_json(scores) if as_json else output.print_scores(scores, settings.get("out"))


_add_analysis_command(
    "lens", LogitLensConfig, "Find the layer from which the logit lens prefers a wrong answer.", dataset=DatasetFilter
)
_add_analysis_command(
    "patch", PatchingConfig, "Decode an incorrect answer with a correct sample's activations.", dataset=DatasetFilter
)
_add_analysis_command(
    "sae", SaeConfig, "Train a sparse autoencoder on one stored layer.", dataset=DatasetFilter, out=OutputDirectory
)
_add_analysis_command("steering", SteeringConfig, "Compare the label rates of steered samples by scale.")


@app.command()
def report(
    store: StorePath,
    out: Annotated[
        str | None,
        typer.Option(
            metavar="DIRECTORY|FILE.html", description="Write here instead of the store. With FILE.html, only the page."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Write the store's findings, figures and tables as report.html."""
    with output.reserve_stdout():
        path = pipelines.report(store, out=out, progress=TerminalProgress())
    output.print_json({"report": path}) if as_json else output.print_line(f"Wrote {path}")
