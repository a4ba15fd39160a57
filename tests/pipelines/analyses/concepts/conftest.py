import runpy
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from layertap.cluster import Executor
from layertap.pipelines import Progress
from layertap.pipelines.analyses.runner import run_analysis
from layertap.pipelines.config.concepts import ConceptsConfig
from layertap.pipelines.datasets.annotation.update import update_annotation

WIDTH = 24
NAMES, NOISE, CONCEPTS, BROKEN = range(4)


def build_residuals(rows, layer):
    """Return word vectors at layer 0, noise at 1, concept vectors at 2, and at 3 those for the correct side only."""

    def embed_words(column):
        seeds = [sum(word.encode()) * 7 + len(word) + ord(word[0]) ** 2 for word in rows.select(column).to_series()]
        return np.stack([np.random.default_rng(seed).standard_normal(WIDTH) for seed in seeds])

    values = np.random.default_rng([layer, rows["pair"][0]]).standard_normal((len(rows), WIDTH))
    if layer == NAMES:
        values = embed_words("word")
    elif layer != NOISE:
        has_concepts = (rows["side"] == "correct").to_numpy() | (layer == CONCEPTS)
        values += (
            has_concepts[:, None]
            * 2
            * (embed_words(pl.coalesce("role", "relation", "category")) + embed_words("category"))
        )
    values[rows["position"] == 0] = 1e4
    return values.astype(np.float32)


@pytest.fixture(scope="session")
def plant_pairs():
    """Adds 10 pairs for each domain and value of the farmer problem, with the four layers of `build_residuals`."""
    plant = runpy.run_path(str(Path(__file__).parents[4] / "benchmarks" / "planted_pairs.py"))["plant_pairs"]
    return lambda path, domains=3, values=2, **options: plant(
        path, build_residuals, 4, WIDTH, domains, values, **options
    )


@pytest.fixture(scope="session")
def probe_concepts():
    def run_probes(store, model="planted", **settings):
        [dataset] = store.list_datasets(model)
        update_annotation(store, dataset)
        config = ConceptsConfig(resamples=300, **settings)
        return store.results(*run_analysis(config, store, [dataset], Executor(None, Progress()))).collect()

    return run_probes


@pytest.fixture(scope="session")
def planted_results(plant_pairs, probe_concepts, tmp_path_factory):
    """A store of 60 pairs, and its results. Tests must not modify it."""
    store = plant_pairs(tmp_path_factory.mktemp("planted-pairs"))
    return store, probe_concepts(store)
