"""The output of the commands. Names are imported on first use, so that `--help` does not load polars."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .console import format_size, print_json, print_line, print_table, reserve_stdout
    from .results import print_annotation_counts, print_node_checks, print_results, print_scores
    from .status import print_drop_plan, print_estimates, print_relabeling, print_repair_steps, print_status


def __getattr__(name: str) -> object:
    for module_name in (".console", ".results", ".status"):
        if hasattr(module := import_module(module_name, __name__), name):
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
