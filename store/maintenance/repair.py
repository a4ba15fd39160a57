"""Discards damaged data, so that the next run recomputes only that data."""

from typing import NamedTuple

from ..store import Store
from .garbage_collection import GRACE_SECONDS, collect_garbage
from .verification import DamagedFile

_DISCARDED_NOTES = {
    "activations": "its unit was dropped; the next run recomputes it from the stored tokens",
    "labels": "discarded; if these were the current labels, the next run labels the samples with the same labeler",
    "annotation": "discarded; if it was the current annotation, the next run annotates again",
    "result": "the result was dropped; rerun its analysis",
    "direction": "discarded; rerun its command with the --steer or --ablate file",
    "dataset": "discarded; if it was the current version, rerun its command with the same settings",
    "model": "discarded; a later record of the model has an intact vocabulary",
    "samples": "its samples were discarded; the next run draws them again, and they may differ",
    None: "the record was discarded; the next run recomputes its data, and samples or labels may differ",
}
_ACCEPT_LOSS_HINT = "restore it from a backup, or add --accept-loss to discard it"
_KEPT_NOTES = {
    "model": "the model's tokenizer is not available; restore the model and repair again",
    "samples": f"it contains samples, which may differ if drawn again; {_ACCEPT_LOSS_HINT}",
    None: f"the record may reference samples or labels, which may differ if recomputed; {_ACCEPT_LOSS_HINT}",
}
_ACTIVE_WRITER_NOTE = f"its writer may be running; if not, it is deleted once it is {GRACE_SECONDS // 60} minutes old"


class RepairStep(NamedTuple):
    file: str
    outcome: str
    """For a committed file, "dropped" or "damaged" (kept). For an uncommitted one, "cleared" or "spared" (kept)."""
    note: str
    bytes: int = 0
    """The number of bytes freed."""


def repair_store(store: Store, damaged_files: list[DamagedFile], accept_loss: bool) -> list[RepairStep]:
    """Discard `damaged_files` and garbage. `store` must be `Verifier.store`, which skips damaged log records."""
    log = store.log
    vocabulary_paths = {record["name"]: record["vocabulary"]["path"] for record in log.records("model")}.values()
    protected_kinds = () if accept_loss else ("samples", None)
    kept = [d for d in damaged_files if d.name in vocabulary_paths or d.record_kind in protected_kinds]
    discarded = [d for d in damaged_files if d not in kept]
    units = sorted({d.record_number for d in discarded if d.record_kind == "activations"})
    tables = [d.name for d in discarded if d.record_kind not in ("activations", None)]
    records = [d.record_number for d in discarded if d.record_kind is None]
    # Garbage is collected first, because on a full disk that frees the space for the commits.
    garbage = [] if log.damaged_records or not log.records() else collect_garbage(store)
    if units:
        log.commit("drop", units=units)
    if tables or records:
        log.commit("repair", attempts=[], tables=tables, records=records)
    if discarded and log.records() and not log.damaged_records:
        garbage = [entry for entry in garbage if entry.is_deleted] + collect_garbage(store)
    return [
        *(RepairStep(d.name, "damaged", _KEPT_NOTES[d.record_kind]) for d in kept),
        *(RepairStep(d.name, "dropped", _DISCARDED_NOTES[d.record_kind]) for d in discarded),
        *(RepairStep(g.name, "cleared", "no record references it", g.size) for g in garbage if g.is_deleted),
        *(RepairStep(g.name, "spared", _ACTIVE_WRITER_NOTE) for g in garbage if not g.is_deleted),
    ]
