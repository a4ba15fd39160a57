"""The store compared with zarr.

Reads come from the page cache. layertap returns float32 and syncs what it writes; zarr does neither.
"""

import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import zarr
from comparison import format_row, measure_rates, measure_seconds

from layertap.store import Store
from layertap.store.activations import ActivationIndex
from layertap.store.unit_writer import UnitWriter
from layertap.store.units import SPANS, Span

READS_PER_REPEAT = 15
"""One read takes only milliseconds."""


def measure_store_rows(values: np.ndarray, repeats: int) -> Iterator[str]:
    """values: residuals [layers, rows, width], bfloat16 as uint16 bits."""
    layer_count, row_count, width = values.shape
    with tempfile.TemporaryDirectory() as directory:
        store, zeros = Store.create(Path(directory, "layertap")), np.zeros((row_count, 1), np.float32)
        # All writers and arrays are kept, because deleting their files would be timed too.
        writers: list[UnitWriter] = []
        arrays: list[zarr.Array] = []

        def append_unit() -> UnitWriter:
            writers.append(writer := UnitWriter(store.log, "weights", "bfloat16", range(layer_count)))
            writer.append([Span("key", 0, row_count)], values, zeros.astype(np.int32), zeros, zeros[:, 0], zeros[:, 0])
            return writer

        def write_zarr() -> None:
            arrays.append(zarr.create_array(Path(directory, f"zarr{len(arrays)}"), data=values))

        def write_plain_file() -> None:
            with tempfile.NamedTemporaryFile(dir=directory, delete=False) as file:
                file.write(values.reshape(-1).view(np.uint8)[: store.list_units()[0]["bytes"]])
                file.flush()
                os.fsync(file.fileno())

        operations = lambda: append_unit().commit(), write_zarr, append_unit, write_plain_file
        rate, zarr_rate, unsynced_rate, disk_rate = _measure_megabytes_per_second(
            values.nbytes, 3 * repeats, *operations, setup=os.sync
        )
        ratios = np.divide([store.list_units()[0]["bytes"], arrays[0].nbytes_stored()], values.nbytes)
        remarks = (
            f"{unsynced_rate:,.0f} MB/s before the sync, and {disk_rate:,.0f} for one plain file with a sync",
            "stored at {:.2f} of the raw size, and by zarr at {:.2f}".format(*ratios),
        )
        yield format_row(f"Store: write {values.nbytes / 1e6:,.0f} MB", "MB/s", rate, {"zarr": zarr_rate}, *remarks)
        yield from _compare_reads(
            values, ActivationIndex(store.backend, store.list_units()[:1], width), arrays[0], repeats
        )


def _compare_reads(values: np.ndarray, index: ActivationIndex, array: zarr.Array, repeats: int) -> Iterator[str]:
    layer, row_count = len(values) // 2, values.shape[1]
    sample = np.sort(np.random.default_rng(0).choice(row_count, row_count // 50, replace=False))
    gathers = {"zarr, whole layer": lambda: array[layer][sample], "zarr, `oindex`": lambda: array.oindex[layer, sample]}
    selection = index.select_spans(pl.DataFrame([Span("key", 0, row_count)], SPANS, orient="row"))
    for title, rows, peers in (
        ("read a layer", np.arange(row_count), {"zarr": lambda: array[layer]}),
        ("gather 2% of it", sample, gathers),
    ):
        read = partial(selection.take_rows(rows).read_residuals, layer)
        for peer in peers.values():
            np.testing.assert_array_equal(read().view(np.uint32) >> 16, peer())
        rate, *peer_rates = _measure_megabytes_per_second(
            values[layer, rows].nbytes, READS_PER_REPEAT * repeats, read, *peers.values()
        )
        yield format_row(f"Store: {title}", "MB/s", rate, dict(zip(peers, peer_rates, strict=True)))


def _measure_megabytes_per_second(
    byte_count: int, round_count: int, *operations: Callable[[], object], setup: Callable[[], None] = lambda: None
) -> list[float]:
    """Return the median rate of each operation. They run in alternation."""

    def measure_rate(operation: Callable[[], object]) -> float:
        setup()
        return byte_count / 1e6 / measure_seconds(operation)[0]

    return np.median([list(map(measure_rate, operations)) for _ in range(round_count)], axis=0).tolist()


def measure_shuffle_rows(repeats: int, row_count: int = 2**17, width: int = 4096) -> Iterator[str]:
    """Compare shuffled batches of a 1 GB layer with sequential ones, and with random rows of the same array in zarr."""
    rng = np.random.default_rng(0)
    bits = (rng.standard_normal((1, 4096, width), np.float32).view(np.uint32) >> 16).astype(np.uint16)
    with tempfile.TemporaryDirectory() as directory:
        writer = UnitWriter((store := Store.create(directory)).log, "weights", "bfloat16", [0])
        for index in range(row_count // 4096):
            writer.append([Span(f"{index}-{i}", 0, 128) for i in range(32)], bits, *[np.empty((4096, 0))] * 4)
        writer.commit()
        index = ActivationIndex(store.backend, store.list_units(), width)
        selection = index.select_spans(index.spans)
        array = zarr.open_array(store.path / store.list_units()[0]["path"] / "residuals", mode="r")

        def read_epoch(size: int, shuffle: bool) -> int:
            return sum(len(batch) for _, batch in selection.iterate_batches(0, size, shuffle=shuffle))

        def read_with_zarr(size: int) -> int:
            batches = np.sort(rng.permutation(row_count)[:4096].reshape(-1, size))
            return sum(len(array.oindex[0, rows]) for rows in batches)

        for size in (256, 4096):
            epochs = {"sequential": partial(read_epoch, size, False)}
            rate, epoch_rates = measure_rates(partial(read_epoch, size, True), epochs, repeats)
            sequential_rate, (seconds, zarr_row_count) = (
                epoch_rates["sequential"],
                measure_seconds(partial(read_with_zarr, size)),
            )
            peer_rates = {"zarr, random rows": zarr_row_count / seconds}
            remark = f"{rate / sequential_rate:.0%} of the sequential {sequential_rate:,.0f}"
            yield format_row(
                f"Store: shuffled batches of {size:,}, width {width:,}", "rows/s", rate, peer_rates, remark
            )


if __name__ == "__main__":
    print(*measure_shuffle_rows(repeats=3), sep="\n")
