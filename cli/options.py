"""Arguments and options that several commands share."""

from typing import Annotated

import typer

from ..pipelines.config.study import ExecutionConfig
from .config_options import create_option

StorePath = Annotated[
    str, typer.Argument(metavar="STORE", description="The store's directory or s3:// URL.", show_default=False)
]
Json = Annotated[bool, typer.Option("--json", description="Print one JSON value and nothing else.")]
ModelFilter = Annotated[
    str | None, typer.Option("--model", metavar="MODEL", description="Only this model of the store.")
]
DatasetFilter = Annotated[
    str | None, typer.Option("--dataset", metavar="DATASET", description="Only this dataset of the store.")
]
Address = Annotated[str | None, create_option(ExecutionConfig, "address")]
Details = Annotated[bool, typer.Option("--details", description="Print every table, not only the findings.")]
