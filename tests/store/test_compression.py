"""Compression in subprocesses."""

import gc
import itertools
import subprocess
import sys

import numpy as np
import psutil
import pytest
import zarr

from layertap.store import Store, UnavailableError
from layertap.store.compression import Compressor
from layertap.store.unit_writer import Span, UnitWriter

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def write_unit(store, residuals, compressor, row_bounds):
    writer = UnitWriter(store.log, "w", "bfloat16", range(len(residuals)), compressor)
    for start, stop in itertools.pairwise(row_bounds):
        ones = np.ones((stop - start, 1), np.float32)
        spans = [Span(str(start), 0, stop - start)]
        writer.append(spans, residuals[:, start:stop], ones.astype(np.int32), ones, ones[:, 0], ones[:, 0])
    writer.commit()
    return store.path / store.list_units()[-1]["path"]


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_subprocesses_write_the_same_bytes_as_one_thread_and_replace_one_that_is_killed(tmp_path):
    # One layer is incompressible, and batches end within chunks and span several blocks.
    residuals = np.random.default_rng(0).integers(2**16, size=(2, 9001, 577), dtype=np.uint16)
    residuals[1] &= 0x0F0F
    store, earlier_children = Store.create(tmp_path), set(psutil.Process().children())
    compressor = Compressor(thread_count=4, process_count=2)
    (set(psutil.Process().children()) - earlier_children).pop().kill()
    with pytest.raises(UnavailableError, match="exited with code -9"):
        write_unit(store, residuals, compressor, [0, 9001])
    gc.collect()  # Finalizes the objects that the traceback referenced.
    assert list((tmp_path / "units").iterdir()) == []

    unit = write_unit(store, residuals, compressor, [0, 3, 8000, 8001, 9001])
    np.testing.assert_array_equal(zarr.open_group(unit, mode="r")["residuals"][:], residuals)
    expected_unit = write_unit(store, residuals, Compressor(thread_count=1), [0, 9001])
    for shard in ("residuals/c.0.0.0", "residuals/c.1.0.0"):
        assert (unit / shard).read_bytes() == (expected_unit / shard).read_bytes()


def test_a_subprocess_exits_when_its_parent_is_killed():
    script = (
        "import os; from layertap.store.process_pool import ProcessPool\n"
        "pool = ProcessPool(2); pool.call_function(os.getpid); os.kill(os.getpid(), 9)"
    )
    # The subprocesses inherit stdout, so it closes only when they have all exited.
    assert subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, timeout=60).returncode == -9
