"""The commands that run a model (`run`, `capture` and `sample`), and `init`, which writes a study file."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from .. import pipelines
from ..pipelines.api.study_files import list_builtin_studies
from ..pipelines.config.steering import InterventionConfig
from ..pipelines.config.study import (
    CaptureConfig,
    DatasetConfig,
    ExecutionConfig,
    LabelerConfig,
    SamplingConfig,
    StudyConfig,
)
from . import output
from .config_options import Settings, add_config_options, create_option, get_fields
from .options import Details, Json
from .terminal import TerminalProgress

if TYPE_CHECKING:
    from ..pipelines.api.study_runner import StudyOutcome

app = typer.Typer()

_BUILTIN_STUDIES = ", ".join(list_builtin_studies())
_CAPTURE_FIELDS = (
    get_fields(DatasetConfig, "group", "split", "subset") | get_fields(CaptureConfig) | get_fields(ExecutionConfig)
)
_SAMPLE_FIELDS = (
    get_fields(DatasetConfig, "gold", "completions")
    | get_fields(SamplingConfig)
    | get_fields(InterventionConfig)
    | get_fields(LabelerConfig)
)

Files = Annotated[
    list[str],
    typer.Argument(metavar="FILE", description="A file, directory, quoted glob or dataset id. Each becomes a dataset."),
]
TextColumn = Annotated[str, create_option(DatasetConfig, "text")]
PromptColumn = Annotated[str, create_option(DatasetConfig, "prompt")]
Models = Annotated[list[str], create_option(StudyConfig, "models")]
DatasetName = Annotated[str | None, create_option(DatasetConfig, "name", "--dataset")]
OutputStore = Annotated[
    str | None, typer.Option(metavar="PATH", description="The store's directory or s3:// URL. Default: runs/NAME.")
]
DryRun = Annotated[bool | None, typer.Option("--dry-run", description="Only estimate the work; load no weights.")]


@app.command()
@add_config_options(
    get_fields(StudyConfig, "models", "dtype") | get_fields(ExecutionConfig),
    show_defaults=False,
    store=OutputStore,
    dry_run=DryRun,
)
def run(
    study: Annotated[str, typer.Argument(metavar="STUDY", description=f"A YAML file, or one of {_BUILTIN_STUDIES}.")],
    settings: Settings,
    details: Details = False,
    as_json: Json = False,
) -> None:
    """Run the steps of a study that are not stored yet, and print its results."""
    _run_study(partial(pipelines.run, study), settings, as_json, details)


@app.command()
def init(
    study: Annotated[str, typer.Argument(metavar="STUDY", description=f"One of {_BUILTIN_STUDIES}.")],
    out: Annotated[str | None, typer.Option(metavar="FILE", description="Output file. Default: STUDY.yaml.")] = None,
    as_json: Json = False,
) -> None:
    """Write a built-in study as a commented YAML file to edit."""
    path = pipelines.init(study, out)
    if as_json:
        output.print_json({"file": str(path)})
    else:
        output.print_line(f"Wrote {path}. Edit it, then: layertap run {path}")


@app.command()
@add_config_options(_CAPTURE_FIELDS, store=OutputStore, dataset=DatasetName, dry_run=DryRun)
def capture(files: Files, text: TextColumn, model: Models, settings: Settings, as_json: Json = False) -> None:
    """Teacher-force texts, and store their activations and top logits."""
    _run_study(partial(pipelines.capture, files, text=text, model=model), settings, as_json)


@app.command()
@add_config_options(_SAMPLE_FIELDS | _CAPTURE_FIELDS, store=OutputStore, dataset=DatasetName, dry_run=DryRun)
def sample(files: Files, prompt: PromptColumn, model: Models, settings: Settings, as_json: Json = False) -> None:
    """Sample completions, label them, and capture the matched pairs.

    Without --gold and --labeler, the samples are unlabelled and all are captured.
    """
    _run_study(partial(pipelines.sample, files, prompt=prompt, model=model), settings, as_json)


def _run_study(function: Callable[..., StudyOutcome], settings: Settings, as_json: bool, details: bool = False) -> None:
    def print_outcome(outcome: StudyOutcome) -> None:
        if as_json:
            output.print_json(outcome.results if len(outcome.results) else outcome.status)
        elif settings.get("dry_run"):
            output.print_estimates(outcome.status)
        else:
            output.print_status(outcome.store.path, outcome.status)
            output.print_results(outcome.store, outcome.results, details)
            if outcome.report:
                output.print_line(f"Report: {outcome.report}")

    try:
        with output.reserve_stdout():
            outcome = function(progress=TerminalProgress(), **settings)
    except pipelines.SetAsideError as error:
        print_outcome(error.outcome)
        raise
    print_outcome(outcome)
