"""The `doctor` function, which checks that each node can run a model and reach the store."""

import os
import tempfile
from contextlib import ExitStack

import polars as pl

from ...cluster import Executor
from ...store import Store
from ..datasets.models import resolve_model
from ..dependencies import require_model_libraries
from ..diagnostics.node_checks import CheckResult, NodeChecks, describe_failure, get_versions
from ..diagnostics.storage_throughput import create_scratch_store
from ..progress import Progress
from .stores import PathLike

_SCHEMA = dict.fromkeys(("node", "node_id", *CheckResult._fields), pl.String) | {"value": pl.Float64}


def doctor(
    *,
    model: PathLike | None = None,
    store: PathLike | None = None,
    address: str | None = None,
    progress: Progress | None = None,
) -> pl.DataFrame:
    """Check every node's libraries, devices and engine, and measure its model and storage throughput.

    Args:
        model: A hub id or directory. By default a Llama with random weights, which needs no network.
        store: The directory or s3:// URL to measure, which is left unchanged. By default, the working directory;
            on an existing cluster, storage is measured only if `store` is set.
        address: The Ray cluster. By default, an embedded Ray is started.
        progress: Receives progress and warnings.

    Returns:
        One row for each node and check, with the columns `node`, `node_id`, `check`, `status` (ok, warning, failed
        or skipped), `detail`, `value` and `unit`. A failed check is a row, not an exception.
    """
    require_model_libraries("doctor")
    executor = Executor(address, progress or Progress())
    with executor.progress.stage("checking every node"), ExitStack() as stack:
        uses_gpus = executor.plan_placement().gpus > 0
        model_source = None
        if model is not None:
            draft = Store.draft(stack.enter_context(tempfile.TemporaryDirectory()))
            resolved = resolve_model(draft, os.fspath(model), "auto", lambda: not uses_gpus)
            model_source = resolved.record, resolved.files
        store = store or (None if executor.is_joined else ".")
        scratch_path = stack.enter_context(create_scratch_store(store)) if store else None
        checks = NodeChecks(model_source, scratch_path, uses_gpus, get_versions())
        results = executor.run_on_nodes(lambda node: list(checks.run(node)))
    rows = []
    for node, outcome in results.items():
        node_results = [describe_failure("node", outcome)] if isinstance(outcome, Exception) else outcome
        rows += [(node.address, node.node_id, *result) for result in node_results]
    return pl.DataFrame(rows, _SCHEMA, orient="row")
