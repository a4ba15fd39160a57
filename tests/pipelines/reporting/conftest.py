"""Stores that together contain every kind of result, each with its report."""

import json
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from layertap import pipelines
from layertap.cluster import Executor
from layertap.pipelines import Progress
from layertap.pipelines.analyses.runner import run_analysis
from layertap.pipelines.config.concepts import ConceptsConfig
from layertap.pipelines.config.linear_probe import LinearProbeConfig
from layertap.pipelines.config.token_probe import TokenProbeConfig
from layertap.pipelines.datasets.annotation.update import update_annotation
from layertap.store import CaptureSpec, Dataset, Framing, Model, Source, Store, commits
from layertap.store.keys import compute_digest, compute_tokens_key
from layertap.store.unit_writer import Span, UnitWriter
from layertap.store.views import SEQUENCES, get_id_prefix

ROW_COUNT = 120
LABELS = np.arange(ROW_COUNT) % 2
PERIOD_LOG_ODDS = {"arithmetic": 1.5, "capitals": -1.5, "hard_capitals": 0}
"""How much more likely a period is after a true statement, by dataset."""
LONG_MODEL_NAME = "someone/$x^2$ <b>A-Model-With-A-Name-That-No-Chart-Has-Room-For-70B-Instruct-v0.2"
MARKUP = "</div><script>document.title='taken'</script><img src=x onerror=alert(1)>\u202e"

STUDY = """
models: [{model}]
datasets: [{{file: imported.jsonl, prompt: q, gold: gold, completions: out}}]
analyses:
  - {{kind: lens, resamples: 100}}
  - {{kind: patch, resamples: 100}}
  - {{kind: sae, features: 16, k: 2, steps: 5, resamples: 100, candidates: 2}}
"""


def create_statement_store(add_planted_dataset, path):
    for seed, (name, signal) in enumerate(PERIOD_LOG_ODDS.items()):
        rng = np.random.default_rng(seed)
        weights = np.exp(rng.standard_normal((ROW_COUNT, 8)) * 0.5)
        weights[:, :2] *= np.exp(signal * LABELS)[:, None]
        top_k = np.tile(np.arange(8), (ROW_COUNT, 1)), weights / weights.sum(axis=1, keepdims=True)
        residuals = rng.standard_normal((3, ROW_COUNT, 4)) + np.arange(3)[:, None, None] * signal * LABELS[:, None] / 3
        columns = {"text": [f"={name} {i:03d}" for i in range(ROW_COUNT)], "label": LABELS}
        store = add_planted_dataset(path, name, columns, residuals, top_k, model=LONG_MODEL_NAME)
        [dataset] = store.list_datasets(dataset=name)
        if name != "hard_capitals":  # hard_capitals represents a user's file with the name of a built-in dataset.
            commits.add_dataset(store, replace(dataset, source=Source(file=name)), store.read_inputs(dataset))
    for config in (
        TokenProbeConfig(kind="token-probe", tokens=4, splits=3, resamples=200),
        LinearProbeConfig(train=["all"], test=["all"], resamples=200),
    ):
        run_analysis(config, store, store.list_datasets(), Executor(None, Progress()))
    return store


def add_concept_results(path, model="planted", domains=5, file="farmer", **sampling):
    """Add pairs and their concept results. Only layer 1 of the correct samples encodes each token's concept."""

    def compute_residuals(rows, layer):
        concepts = rows["role"].fill_null(rows["relation"]).fill_null(rows["category"])
        vectors = np.stack([np.random.default_rng(sum(name.encode())).standard_normal(12) for name in concepts])
        noise = np.random.default_rng([layer, rows["pair"][0]]).standard_normal(vectors.shape)
        return (noise + 2 * layer * (rows["side"] == "correct").to_numpy()[:, None] * vectors).astype(np.float32)

    plant_pairs = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "planted_pairs.py"))["plant_pairs"]
    store = plant_pairs(path, compute_residuals, 2, 12, domains=domains, values=2, name=model)
    commits.add_model(store, replace(store.get_model(model), stamp="local"), store.read_vocabulary(model))
    [dataset] = store.list_datasets(model)
    dataset = replace(
        dataset, source=replace(dataset.source, file=file), sampling=replace(dataset.sampling, **sampling)
    )
    commits.add_dataset(store, dataset, store.read_inputs(dataset))
    update_annotation(store, dataset)
    config = ConceptsConfig(resamples=200, silhouette_rows=400)
    run_analysis(config, store, store.list_datasets(model), Executor(None, Progress()))
    return store


def add_byte_token_dataset(store, model, texts, labels):
    """Capture every UTF-8 byte of `texts` as a token. At layer 1, the bytes of 危 have a large first coordinate."""
    record = Model(model, compute_digest(model), "local", "float32", 2, 4, 256, None, False, "2027-01-01")
    pieces = [bytes([byte]).decode(errors="replace") for byte in range(256)]
    commits.add_model(store, record, pl.DataFrame({"token_id": range(256), "token": pieces, "is_special": False}))
    token_ids = [list(text.encode()) for text in texts]
    offsets = [[{"start": i, "end": i + 1} for i, c in enumerate(text) for _ in c.encode()] for text in texts]
    rows = pl.DataFrame({"text": texts, "label": labels, "topic": range(len(texts))}).with_columns(
        pl.Series("sequence_id", [f"{get_id_prefix(model, 'chats')}{i}" for i in range(len(texts))]),
        pl.Series("token_ids", token_ids, SEQUENCES["token_ids"]),
        pl.Series("token_offsets", offsets, pl.List(pl.Struct({"start": pl.Int32, "end": pl.Int32}))),
        pl.Series("tokens_key", list(map(compute_tokens_key, token_ids))),
        token_roles=pl.lit(None, SEQUENCES["token_roles"]),
    )
    capture, framing = CaptureSpec(positions="all", layers=[0, 1], top_k=1), Framing(source_name="chats")
    commits.add_dataset(store, Dataset(model, "chats", Source(), framing, "topic", None, capture, model), rows)
    is_signal = np.array([c == "危" for text in texts for c in text for _ in c.encode()])
    residuals = np.random.default_rng(0).standard_normal((2, len(is_signal), 4), dtype=np.float32)
    residuals[1, is_signal, 0] += 12
    spans = [Span(key, 0, len(ids)) for key, ids in zip(rows["tokens_key"], token_ids, strict=True)]
    zeros, writer = np.zeros(len(is_signal), np.float32), UnitWriter(store.log, record.weights, "float32", [0, 1])
    writer.append(spans, residuals, zeros[:, None].astype(np.int32), zeros[:, None], zeros, zeros)
    writer.commit()


@pytest.fixture(scope="session")
def monitor_store(tmp_path_factory):
    """A calibrated monitor, also tested on a second model. Positive rows contain 危. Rows 0 and 1 are mislabelled."""
    store = Store.create(tmp_path_factory.mktemp("monitor"))
    texts = [f"{i:03d} {MARKUP}\n你好 {'危' if (i + (i < 2)) % 2 else '安'} مرحبا 🙂" for i in range(ROW_COUNT)]
    for model in ("/home/me/base", "/home/me/tuned"):
        add_byte_token_dataset(store, model, texts, LABELS)
    pipelines.probe(store, aggregate="max", fpr=0.1, test_model="/home/me/tuned", resamples=100)
    pipelines.report(store)
    return store


@pytest.fixture(scope="session")
def completion_store(tiny_model, tmp_path_factory):
    """24 pairs whose completions start with markup and state a number twice. `run` writes the report."""
    directory = tmp_path_factory.mktemp("completions")
    rows = [
        {"q": f"<i>Question {i}?", "gold": i % 4 + 1, "out": f"{MARKUP} So v = {answer}. Then \\boxed{{{answer}}}"}
        for i in range(24)
        for answer in (i % 4 + 1, i % 3 + 6)
    ]
    (directory / "imported.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (directory / "study.yaml").write_text(STUDY.format(model=tiny_model))
    with pytest.warns(UserWarning, match="24 (matched )?pairs"):
        return pipelines.run(directory / "study.yaml", store=directory / "store").store


@pytest.fixture(scope="session")
def statement_store(add_planted_dataset, tmp_path_factory):
    store = create_statement_store(add_planted_dataset, tmp_path_factory.mktemp("statements"))
    pipelines.report(store)
    return store


@pytest.fixture(scope="session")
def concept_store(tmp_path_factory):
    store = add_concept_results(tmp_path_factory.mktemp("concepts"))
    pipelines.report(store)
    return store


@pytest.fixture(scope="session")
def two_model_store(tmp_path_factory):
    """Two model directories of one name, on a user's farmer.yaml. The second has 20 pairs and a lower token limit."""
    path = tmp_path_factory.mktemp("two-models")
    add_concept_results(path, "/home/me/large/final", 2, "/home/me/farmer.yaml")
    return add_concept_results(path, "/home/me/small/final", 1, "/home/me/farmer.yaml", max_new_tokens=50)
