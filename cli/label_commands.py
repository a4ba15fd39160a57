"""The commands that label stored samples and tokens without loading a model."""

import shlex
from typing import Annotated

import typer

from .. import pipelines
from ..pipelines.config.study import LabelerConfig
from . import output
from .config_options import Settings, add_config_options, get_fields
from .options import Address, DatasetFilter, Json, ModelFilter, StorePath
from .terminal import TerminalProgress

app = typer.Typer()


@app.command()
@add_config_options(
    get_fields(LabelerConfig),
    show_defaults=False,
    builtin=Annotated[bool | None, typer.Option("--builtin", description="Use the built-in labeler (the default).")],
    labels=Annotated[str | None, typer.Option(metavar="FILE", description="Import labels by sequence_id.")],
    label_column=Annotated[str | None, typer.Option(metavar="COLUMN", description="Column to import. Default: label.")],
    merge=Annotated[bool | None, typer.Option("--merge", description="Keep the labels that --labels omits.")],
    restore=Annotated[int | None, typer.Option(metavar="VERSION", description="Make an earlier version current.")],
    model=ModelFilter,
    dataset=DatasetFilter,
    address=Address,
)
def relabel(store: StorePath, settings: Settings, as_json: Json = False) -> None:
    """Label the stored samples again, without loading a model.

    --answer-type and --tolerance default to those of the current labels.
    """
    with output.reserve_stdout():
        relabeling = pipelines.relabel(store, progress=TerminalProgress(), **settings)
    if as_json:
        output.print_json({"datasets": relabeling.summary, "transitions": relabeling.transitions})
    else:
        output.print_relabeling(relabeling)


@app.command()
def export_samples(
    store: StorePath,
    out: Annotated[str, typer.Argument(metavar="FILE", description="A new .csv, .jsonl or .parquet file.")],
    unlabelled: Annotated[bool, typer.Option("--unlabelled", description="Only the samples without a label.")] = False,
    model: ModelFilter = None,
    dataset: DatasetFilter = None,
    as_json: Json = False,
) -> None:
    """Write the samples to a file, to be labelled outside layertap."""
    sample_count = len(pipelines.export_samples(store, out, model=model, dataset=dataset, unlabelled=unlabelled))
    if as_json:
        output.print_json({"file": out, "samples": sample_count})
    else:
        command = shlex.join(["layertap", "relabel", store, "--labels", out, *(["--merge"] if unlabelled else [])])
        output.print_line(f"Wrote {sample_count:,} samples to {out}. Fill in its `label` column, then: {command}")


@app.command()
def annotate(
    store: StorePath,
    problem: Annotated[
        str | None, typer.Option(metavar="FILE", description="A problem file with new relations.")
    ] = None,
    model: ModelFilter = None,
    dataset: DatasetFilter = None,
    as_json: Json = False,
) -> None:
    """Annotate a problem's stored tokens again, without loading a model."""
    counts = pipelines.annotate(store, problem=problem, model=model, dataset=dataset)
    output.print_json(counts) if as_json else output.print_annotation_counts(counts)
