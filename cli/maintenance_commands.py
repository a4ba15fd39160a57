"""The commands that inspect and maintain a store or a cluster."""

import shlex
import sys
from contextlib import nullcontext
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .. import pipelines
from . import output
from .options import Address, DatasetFilter, Json, ModelFilter, StorePath
from .terminal import TerminalProgress

if TYPE_CHECKING:
    import polars as pl

app = typer.Typer()


@app.command()
def status(store: StorePath, as_json: Json = False) -> None:
    """Show what is stored and what is missing, for each model and dataset."""
    table = pipelines.status(store)
    output.print_json(table) if as_json else output.print_status(store, table)
    if not as_json and (unused_bytes := table["store_unused_bytes"].first()):
        output.print_line(
            f"Another {output.format_size(unused_bytes)} is unused (replaced datasets, duplicates or interrupted "
            f"jobs). Free it with: layertap drop {shlex.quote(store)} --unused"
        )
    for warning in table["warnings"].explode().drop_nulls():
        TerminalProgress().warn(warning)


@app.command()
def verify(
    store: StorePath,
    repair: Annotated[
        bool, typer.Option("--repair", description="Drop damaged data, for the next run to recompute.")
    ] = False,
    accept_loss: Annotated[
        bool, typer.Option("--accept-loss", description="With --repair, also drop damaged samples and log records.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Check every committed file, and list the damaged ones."""
    if repair:
        steps = pipelines.repair(store, accept_loss=accept_loss, progress=TerminalProgress())
        output.print_json(steps) if as_json else output.print_repair_steps(store, steps)
        raise typer.Exit(1 if "damaged" in steps["outcome"] else 0)
    if accept_loss:
        raise pipelines.InputError("--accept-loss requires --repair")
    messages = pipelines.verify(store, progress=TerminalProgress())
    if as_json:
        output.print_json(messages)
    else:
        for message in messages or [f"{store} is intact."]:
            output.print_line(message)
    raise typer.Exit(1 if messages else 0)


@app.command()
def drop(
    store: StorePath,
    model: ModelFilter = None,
    dataset: DatasetFilter = None,
    unused: Annotated[
        bool, typer.Option("--unused", description="Only replaced datasets, duplicates and uncommitted files.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", description="Do not ask for confirmation.")] = False,
    as_json: Json = False,
) -> None:
    """Delete the activations of a model or dataset, or unused ones. Samples, labels and results are kept."""

    def confirm_plan(plan: pl.DataFrame) -> bool:
        with output.reserve_stdout() if as_json else nullcontext():
            output.print_drop_plan(plan)
        if yes or not plan["bytes"].sum():
            return True
        if not sys.stdin.isatty():
            raise pipelines.InputError("nothing was deleted, since confirmation requires a terminal; add --yes")
        return typer.confirm("Delete them?", abort=True, err=True)

    freed = pipelines.drop(store, model=model, dataset=dataset, unused=unused, confirm=confirm_plan)
    output.print_json(freed) if as_json else output.print_line(f"Freed {output.format_size(freed['bytes'].sum())}.")


@app.command()
def export(
    store: StorePath,
    output_path: Annotated[
        str, typer.Argument(metavar="OUTPUT", description="A new or empty directory. A store may be an s3:// URL.")
    ],
    model: Annotated[
        list[str] | None, typer.Option("--model", metavar="MODEL", description="Only this model. Repeatable.")
    ] = None,
    dataset: Annotated[
        list[str] | None, typer.Option("--dataset", metavar="DATASET", description="Only this dataset. Repeatable.")
    ] = None,
    layers: Annotated[
        str | None, typer.Option("--layers", metavar="LAYERS", description="Only these layers, such as 0,12 or 4-8.")
    ] = None,
    sites: Annotated[
        str | None, typer.Option("--sites", metavar="SITES", description="Only these sites, separated by commas.")
    ] = None,
    where: Annotated[
        str | None, typer.Option(metavar="SQL", description="Only the rows that meet this polars SQL condition.")
    ] = None,
    output_format: Annotated[
        str,
        typer.Option(
            "--format",
            metavar="store|safetensors",
            description="A store (the default), or arrays with a Parquet table.",
            show_default=False,
        ),
    ] = "store",
    as_json: Json = False,
) -> None:
    """Copy selected activations and their rows into a smaller, self-contained store, or into plain arrays."""
    selection: dict[str, Any] = {"model": model, "dataset": dataset, "layers": layers, "sites": sites, "where": where}
    table = pipelines.export(store, output_path, format=output_format, progress=TerminalProgress(), **selection)
    if as_json:
        output.print_json(table)
    else:
        output.print_table(table.columns, table.rows(), text_column_count=2)
        output.print_line(f"Wrote {output_path}")


@app.command()
def doctor(
    model: Annotated[
        str | None,
        typer.Option("--model", metavar="MODEL", description="A hub id or directory. Default: random weights."),
    ] = None,
    store: Annotated[
        str | None, typer.Option(metavar="PATH", description="The directory or s3:// URL to measure, left unchanged.")
    ] = None,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Check each node's devices and engine, and measure model and storage throughput."""
    progress = TerminalProgress()
    with output.reserve_stdout():
        results = pipelines.doctor(model=model, store=store, address=address, progress=progress)
    output.print_json(results) if as_json else output.print_node_checks(results)
    failures = results.filter(status="failed")
    for node, check, detail in failures.select("node", "check", "detail").unique(maintain_order=True).iter_rows():
        progress.print_error(f"the {check} check failed on {node}: {detail}")
    raise typer.Exit(1 if len(failures) else 0)
