"""Frees stored token ranges (spans) by dropping or rewriting units. Works beside other jobs, and on a full disk."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import polars as pl

from ..activations import ActivationIndex
from ..copying import copy_spans
from ..errors import DiskFullError
from ..records import Record
from ..store import Store
from ..unit_writer import UnitWriter
from ..units import Unit
from .relocation import relocate_unit

_MAX_COPY_BYTES = 2**32
"""Once this many bytes have been copied, the originals are deleted before the next copy starts."""
_INDEPENDENT_KINDS = ("activations", "labels", "annotation", "result", "study", "direction")
"""A concurrent commit of these kinds cannot make a dataset need an unused span, so it does not invalidate a plan."""


class _CompactionPlan(NamedTuple):
    log_number: int
    """The number of the last log record that was read for the plan."""
    unused: list[Record]
    """The units that have no span to keep."""
    partly_used: list[tuple[Record, pl.DataFrame]]
    """Each unit that has spans both to free and to keep, with those to keep. Sorted by ascending kept bytes."""


def list_spans(store: Store, weights: str) -> pl.DataFrame:
    """Return `ActivationIndex.spans` of these weights, with the columns `unit_number` and `is_duplicate`."""
    # A copy has its original's `rank` (read precedence). Sorting it first makes the original's spans the duplicates.
    units = sorted(store.list_units(weights=weights), key=lambda u: (u["rank"] or u["number"], -u["number"]))
    index, unit_numbers = ActivationIndex(store.backend, units, width=0), [unit["number"] for unit in units]
    return index.spans.with_columns(
        unit_number=pl.Series(unit_numbers, dtype=pl.Int64)[index.spans["unit"]], is_duplicate=index.duplicate_mask
    )


def free_spans(
    store: Store,
    weights: str,
    unit_numbers: Collection[int],
    get_dropped_keys: Callable[[], pl.Series],
    *,
    rewrite: bool = True,
) -> None:
    """Free the duplicate spans of these units, and those whose `tokens_key` is in `get_dropped_keys()`.

    That function is called again whenever another job's commit may have changed its result. A unit that also contains
    spans to keep is replaced by a copy of those, or is skipped if `rewrite` is false.
    """

    def drop_unused_units() -> _CompactionPlan:
        while not _drop_units(store, plan := _plan_compaction(store, weights, unit_numbers, get_dropped_keys)):
            pass
        return plan

    while (partly_used := drop_unused_units().partly_used) and rewrite:
        try:
            _copy_units(store, partly_used)
        except DiskFullError:
            with relocate_unit(store, partly_used[0][0]):
                _copy_unit(store, *partly_used[0])
                drop_unused_units()


def _plan_compaction(
    store: Store, weights: str, unit_numbers: Collection[int], get_dropped_keys: Callable[[], pl.Series]
) -> _CompactionPlan:
    with store.log.snapshot():
        records, spans = {record["number"]: record for record in store.list_units()}, list_spans(store, weights)
        log_number, dropped_keys = store.log.refresh(), get_dropped_keys()
    spans = spans.filter(pl.col("unit_number").is_in(unit_numbers)).with_columns(
        is_kept=~pl.col("is_duplicate") & ~pl.col("tokens_key").is_in(dropped_keys.implode())
    )
    unused, partly_used = [], []
    for (number,), unit_spans in spans.group_by("unit_number", maintain_order=True):
        if not unit_spans["is_kept"].any():
            unused.append(records[number])
        elif not unit_spans["is_kept"].all():
            partly_used.append((records[number], unit_spans.filter("is_kept")))
    return _CompactionPlan(log_number, unused, sorted(partly_used, key=lambda entry: entry[1]["bytes"].sum()))


def _drop_units(store: Store, plan: _CompactionPlan) -> bool:
    """Drop the unused units and return True, or return False if a commit since the plan may need one of them."""
    if numbers := [record["number"] for record in plan.unused]:
        try:
            if not store.log.commit_unless_superseded(plan.log_number, _INDEPENDENT_KINDS, "drop", units=numbers):
                return False
        except DiskFullError:
            # Delete the files first, to make space for the record. No other job can commit to a full disk meanwhile.
            for record in plan.unused:
                store.backend.remove_directory(record["path"])
            store.log.commit("drop", units=numbers)
    # Delete the directory of every dropped unit, including any that an interrupted drop left behind.
    with store.log.snapshot():
        dropped = {r["path"] for r in store.log.records("activations")} - {r["path"] for r in store.list_units()}
    present = dropped & {f"units/{name}" for name in store.backend.list_names("units")}
    list(store.backend.map(store.backend.remove_directory, sorted(present)))
    return True


def _copy_units(store: Store, partly_used: list[tuple[Record, pl.DataFrame]]) -> None:
    """Copy the kept spans of each unit until the disk is full or _MAX_COPY_BYTES is reached. Raises if none fits."""
    copied_bytes = 0
    for record, kept_spans in partly_used:
        try:
            _copy_unit(store, record, kept_spans)
        except DiskFullError:
            if not copied_bytes:
                raise
            return
        if (copied_bytes := copied_bytes + record["bytes"]) >= _MAX_COPY_BYTES:
            return


def _copy_unit(store: Store, record: Record, kept_spans: pl.DataFrame) -> None:
    unit = Unit.from_record(store.backend, record)
    writer = UnitWriter(store.log, record["weights"], record["dtype"], unit.site_layers)
    source = ActivationIndex(store.backend, [record], unit.activation_layout.width)
    copy_spans(source, writer, kept_spans, unit.site_layers, unit.top_k)
    writer.commit(rank=record["rank"] or record["number"])
