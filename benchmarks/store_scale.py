"""Measures reads and commands on a large store of narrow synthetic activations.

    python benchmarks/store_scale.py DIRECTORY [--tokens 100_000_000] [reads] [status] [probe] [score] [sae]

The store is built in DIRECTORY on the first run, and takes about 20 bytes a token. Reads come from the page cache.
A command's memory is the peak resident size of its largest process, Ray's included. Commands run on a
hard-linked copy, so that no run reuses the results of another. They use the default grouping, folds and resamples;
`sae` trains for 200 steps, since its memory does not depend on their number.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import polars as pl
from comparison import measure_seconds
from peak_memory import track_child_memory

from layertap.store import CaptureSpec, Dataset, Framing, Model, Source, SpooledTable, Store, commits
from layertap.store.keys import compute_digest, compute_tokens_key
from layertap.store.unit_writer import UnitWriter
from layertap.store.units import Span
from layertap.store.views import SEQUENCES, get_id_prefix

SEQUENCE_LENGTH, WIDTH, VOCABULARY_SIZE, LAYER = 100, 8, 20_000, 1
MODEL = Model("synthetic", compute_digest(0), None, "bfloat16", 2, WIDTH, VOCABULARY_SIZE, None, False, "2027-01-01")
WORDS = pl.Series([f" w{index}" for index in range(VOCABULARY_SIZE)])
SECTIONS = ["reads", "status", "probe", "score", "sae"]


def generate_parts(store: Store, sequence_count: int, sequences_per_unit: int) -> Iterator[pl.DataFrame]:
    """Yield the table in parts, and commit a unit for each. The label shifts the first coordinate by one sigma."""
    rng = np.random.default_rng(0)
    for start in range(0, sequence_count, sequences_per_unit):
        count = min(sequences_per_unit, sequence_count - start)
        ids, labels = (
            rng.integers(VOCABULARY_SIZE, size=(count, SEQUENCE_LENGTH), dtype=np.int32),
            rng.integers(2, size=count),
        )
        keys, values = list(map(compute_tokens_key, ids)), rng.standard_normal((1, ids.size, WIDTH), np.float32)
        values[0, :, 0] += labels.repeat(SEQUENCE_LENGTH)
        writer, no_logits = UnitWriter(store.log, MODEL.weights, MODEL.dtype, [LAYER]), np.empty((ids.size, 0))
        bits = (values.view(np.uint32) >> 16).astype(np.uint16)
        writer.append([Span(key, 0, SEQUENCE_LENGTH) for key in keys], bits, *[no_logits] * 4)
        writer.commit()
        yield pl.DataFrame({"label": labels, "token_ids": ids, "tokens_key": keys}).with_columns(
            pl.col("token_ids").arr.to_list(),
            text=WORDS[ids.ravel()].reshape(ids.shape).arr.join(""),
            token_roles=pl.lit(None, SEQUENCES["token_roles"]),
            sequence_id=get_id_prefix(MODEL.name, "texts") + pl.col("tokens_key").str.head(16),
        )


def build_store(path: Path, token_count: int, unit_tokens: int) -> None:
    store = Store.create(path)
    commits.add_model(store, MODEL, pl.DataFrame({"token": WORDS, "is_special": False}).with_row_index("token_id"))
    table = SpooledTable(generate_parts(store, token_count // SEQUENCE_LENGTH, unit_tokens // SEQUENCE_LENGTH))
    framing, capture = Framing(source_name="texts"), CaptureSpec("all", [LAYER])
    dataset = Dataset(MODEL.name, "texts", Source(), framing, None, None, capture, compute_digest(token_count))
    commits.add_dataset(store, dataset, table)


def measure_reads(path: Path) -> None:
    store = Store.open(path)
    seconds, ids = measure_seconds(lambda: store.sequences().filter("captured").select("sequence_id").collect())
    print(f"open and list {len(ids):,} sequences of {SEQUENCE_LENGTH} tokens: {seconds:.1f} s")
    ids = ids.to_series().sample(200, seed=0)
    all_rows = {id: store.tokens().filter(sequence_id=id).collect() for id in ids}
    readers = {
        "residuals(collected rows)": lambda id: store.residuals(all_rows[id], LAYER),
        "residuals(tokens().filter(...))": lambda id: store.residuals(store.tokens().filter(sequence_id=id), LAYER),
        "tokens().filter(...).collect() alone": lambda id: store.tokens().filter(sequence_id=id).collect(),
    }
    for name, read in readers.items():  # Not interleaved, since polars' threads keep running after a collect.
        timing = []
        for id in ids:
            seconds, values = measure_seconds(partial(read, id))
            assert len(values) == SEQUENCE_LENGTH
            timing.append(1000 * seconds)
        print(
            f"one sequence, {name}: median {median(timing):.1f} ms, 95th percentile {np.percentile(timing, 95):.1f} ms"
        )


def measure_command(*arguments: object) -> None:
    command = [sys.executable, "-m", "layertap.cli", *map(str, arguments)]
    with track_child_memory() as get_peak_gigabytes:
        seconds, _ = measure_seconds(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))
        print(f"{arguments[0]}: {seconds:.0f} s, {get_peak_gigabytes():.2f} GB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("sections", nargs="*", choices=SECTIONS, help="by default, all; score includes probe")
    parser.add_argument("--tokens", type=int, default=100_000_000)
    parser.add_argument("--unit-tokens", type=int, default=250_000)
    options = parser.parse_intermixed_args()
    sections = options.sections or SECTIONS
    if not Store.exists(options.directory):
        build_store(options.directory, options.tokens, options.unit_tokens)
    if "reads" in sections:
        measure_reads(options.directory)
    with tempfile.TemporaryDirectory(dir=options.directory.parent) as scratch:
        store = shutil.copytree(options.directory, Path(scratch, "store"), copy_function=os.link)
        probe = Path(scratch, "probe.safetensors")
        if "status" in sections:
            measure_command("status", store)
        if "probe" in sections or "score" in sections:
            measure_command("probe", store, "--save", probe)
        if "score" in sections:
            measure_command("score", store, "--probe", probe, "--out", Path(scratch, "scores.parquet"))
        if "sae" in sections:
            measure_command("sae", store, "--steps", 200)


if __name__ == "__main__":
    main()
