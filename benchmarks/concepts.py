"""Times the concept probes, with their intervals, on a synthetic store the size of a 14B model's pairs of one problem.

python benchmarks/concepts.py DIRECTORY [--layers 49] [--width 5120]

The store is written to DIRECTORY unless it exists. By default it takes 8 GB.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import polars as pl
import psutil
from peak_memory import track_child_memory
from planted_pairs import Residuals, plant_pairs

from layertap.cluster import Executor
from layertap.pipelines import Progress
from layertap.pipelines.analyses.runner import run_analysis
from layertap.pipelines.config.concepts import ConceptsConfig
from layertap.pipelines.datasets.annotation.update import update_annotation
from layertap.store import Store


def build_synthetic_residuals(width: int) -> Residuals:
    """A word's vector and, past layer 0, its role's and relation's, in noise with a few strong directions."""
    generator = np.random.default_rng(0)
    vectors = generator.standard_normal((64, width), np.float32)
    dominant_directions = (
        generator.standard_normal((64, width), np.float32) / np.arange(1, 65, dtype=np.float32)[:, None] ** 0.5
    )
    noise = (
        generator.standard_normal((8192, width), np.float32)
        + generator.standard_normal((8192, 64), np.float32) @ dominant_directions
    )

    def generate_residuals(rows: pl.DataFrame, layer: int) -> np.ndarray:
        values = vectors[rows["word_id"].to_numpy()]
        if layer:
            concept = rows.select(pl.coalesce("role", "relation", "category").hash() % 32).to_series().to_numpy()
            values += 0.1 * vectors[32 + concept]
            values += noise[generator.permutation(len(noise))[: len(rows)]]
            values += np.roll(noise[generator.permutation(len(noise))[: len(rows)]], layer, axis=1)
        return values

    return generate_residuals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--layers", type=int, default=49)
    parser.add_argument("--width", type=int, default=5120)
    options = parser.parse_args()
    if not Store.exists(options.directory):
        plant_pairs(options.directory, build_synthetic_residuals(options.width), options.layers, options.width)

    with track_child_memory("ray::") as peak:
        start, store = time.perf_counter(), Store.draft(options.directory)  # A draft caches no result.
        [dataset] = store.list_datasets()
        update_annotation(store, dataset)
        results = store.results(*run_analysis(ConceptsConfig(), store, [dataset], Executor(None, Progress()))).collect()
        seconds = time.perf_counter() - start

    model, rows = store.list_models()[0], len(store.tokens().collect())
    print(f"{results['pairs'][0]} pairs, {rows // 2:,} rows a side, {model.n_layers} layers of width {model.width:,}")
    print(f"{seconds:.0f} s on {psutil.cpu_count()} cores; the largest task took {peak():.2f} GB")
    print(results.filter(side="correct", layer=1).group_by("analysis").agg(pl.col("n").max()).sort("analysis").rows())


if __name__ == "__main__":
    main()
