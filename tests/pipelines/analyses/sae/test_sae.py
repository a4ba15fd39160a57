"""`layertap sae` on planted pairs, with every metric recomputed from the saved weights."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from safetensors.numpy import load_file
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score

from layertap import pipelines
from layertap.cluster import Executor
from layertap.pipelines import InputError, Progress
from layertap.pipelines.analyses.runner import run_jobs
from layertap.pipelines.analyses.sae import analysis
from layertap.pipelines.analyses.sae.findings import describe_result
from layertap.pipelines.analyses.sae.stream import ActivationStream
from layertap.pipelines.analyses.sae.top_activations import TopActivations
from layertap.pipelines.analyses.sae.worker import SaeWorker
from layertap.pipelines.api.study_analyses import plan_study_jobs
from layertap.pipelines.api.study_files import load_study
from layertap.pipelines.config.sae import SaeConfig
from layertap.probes.paired_features import compare_features
from layertap.store import CaptureSpec, Dataset, ExternalCompletions, Framing, Model, Source, Store, commits
from layertap.store.keys import compute_tokens_key
from layertap.store.unit_writer import Span, UnitWriter
from layertap.store.views import SEQUENCES, get_id_prefix

PAGE = Path(__file__).parents[4] / "docs" / "autoencoders.md"
PAIRS, WIDTH, ATOMS, LAYER = 60, 48, 48, 7
END, ERROR, MASSIVE = 0, 1, 2
"""Tokens, and the first two atoms: one ends every sample, and one occurs mostly in incorrect ones."""
CAPTURE = CaptureSpec(layers=[0, LAYER, 8], top_k=1, samples="pairs", sites=["residual", "mlp_output"])
SMALL = {"features": 64, "k": 4, "resamples": 200}
DICTIONARY = np.random.default_rng(0).standard_normal((ATOMS, WIDTH))
DICTIONARY /= np.linalg.norm(DICTIONARY, axis=1, keepdims=True)


def plant_pairs(path, pairs=PAIRS):
    """Incorrect samples are longer. Layer 7 of 8 has three random atoms per token, and the token's atom."""
    generator, store = np.random.default_rng(1), Store.create(path)
    model = Model("planted", "0", None, "float32", 9, WIDTH, 1000, None, False, "2027-01-01")
    words = ["<end>", "\x1b[31merror", "<huge>", *(f" w{i}" for i in range(3, 1000))]
    commits.add_model(store, model, pl.DataFrame({"token_id": range(1000), "token": words, "is_special": False}))
    rows, writer = [], UnitWriter(store.log, model.weights, "float32", CAPTURE.site_layers)
    for pair, is_incorrect in np.ndindex(pairs, 2):
        body = generator.integers(3, 1000, generator.integers(50, 110) if is_incorrect else generator.integers(30, 80))
        body[generator.random(len(body)) < (0.15 if is_incorrect else 0.02)] = ERROR
        body[5] = MASSIVE
        prompt, completion = [3, 4, 100 + pair], [5, 6, 7 + is_incorrect, *body.tolist(), END]
        ids = np.array(prompt + completion)
        codes = generator.uniform(1, 2, (len(ids), ATOMS))
        codes[:, :2] *= ids[:, None] == [END, ERROR]
        codes[:, 2:] *= generator.random((len(ids), ATOMS - 2)).argsort(axis=1) < 3
        values = 20 * codes @ DICTIONARY + generator.normal(5, 0.1, (len(ids), WIDTH))
        values[(ids == MASSIVE) | (np.arange(len(ids)) == 0)] *= 300
        layers = np.stack([np.ones_like(values), values, values * np.inf, -values, values]).astype(np.float32)
        key, zeros = compute_tokens_key(ids.tolist()), np.zeros(len(ids), np.float32)
        writer.append([Span(key, 0, len(ids))], layers, zeros[:, None].astype(np.int32), zeros[:, None], zeros, zeros)
        rows.append(
            {
                "prompt": f"prompt {pair}", "prompt_id": str(pair), "gold_text": "3", "gold": 3.0, "token_ids": prompt,
                "token_roles": None, "in_reasoning": False, "sample": is_incorrect, "sample_key": key,
                "completion_ids": completion, "tokens_key": key, "text": key, "token_ends": [1], "truncated": False,
                "parent_key": None, "topic": pair // 2,
            }
        )  # fmt: skip
    writer.commit()
    types = dict.fromkeys(("token_ids", "completion_ids", "token_ends"), SEQUENCES["token_ids"])
    table = pl.DataFrame(rows, schema_overrides=types | {"token_roles": SEQUENCES["token_roles"], "parent_key": str})
    dataset = Dataset(
        "planted", "sums", Source(), Framing(source_name="sums"), None, ExternalCompletions({}), CAPTURE, "0"
    )
    commits.add_dataset(store, dataset, table)
    labels = table.select(
        "gold_text",
        sequence_id=get_id_prefix("planted", "sums") + pl.col("sample_key"),
        label=pl.col("sample").replace_strict([0, 1], ["correct", "incorrect"]),
        **dict.fromkeys(("answer", "answer_start", "answer_end", "holds_gold", "answer_text")),
    )
    commits.add_labels(store, dataset, labels, {}, None)
    return store


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """One run on a real actor, whose buffer is too small for the rows, so that they are streamed."""
    store = plant_pairs(tmp_path_factory.mktemp("pairs") / "store")
    results = pipelines.sae(store, **SMALL, buffer_mb=1)
    directory = Path(store.path, results["saved"][0])
    scores = store.details(results["result"][0])
    rows = store.tokens().filter("after_divergence", pl.col("token_id") != MASSIVE).collect()
    rows = rows.join(scores, on="sequence_id", maintain_order="left")
    rows = rows.join(store.samples().collect(), on="sequence_id", maintain_order="left")
    values, weights = store.residuals(rows, LAYER), load_file(directory / "sae_weights.safetensors")
    codes = (values - weights["b_dec"]) @ weights["W_enc"] + weights["b_enc"]
    codes = np.where(codes >= np.sort(codes)[:, [-4]], np.maximum(codes, 0), 0)
    reconstruction = codes @ weights["W_dec"] + weights["b_dec"]
    return SimpleNamespace(**locals())


@pytest.fixture
def in_process_jobs(monkeypatch):
    """Trains without an actor, which is faster. Returns the list of jobs."""
    jobs = []

    def train_in_process(job, executor, title):
        jobs.append(job)
        return list(SaeWorker(1, 0).train(job))[-1]

    monkeypatch.setattr(analysis, "_train_on_actor", train_in_process)
    return jobs


def get_held_out_mask(job):
    return job.ranges["held_out"].to_numpy().repeat((job.ranges["stop"] - job.ranges["first"]).to_numpy())


def get_row(results, arm, metric):
    return results.filter(arm=arm, metric=metric).row(0, named=True)


def test_the_saved_dictionary_matches_the_planted_one(trained):
    assert (DICTIONARY @ trained.weights["W_dec"].T).max(axis=1).mean() > 0.9
    assert (
        json.loads((trained.directory / "cfg.json").read_text())["metadata"]["hook_name"] == "blocks.6.hook_resid_post"
    )
    assert trained.results.select("layer", "massive_rows").unique().rows() == [(LAYER, 2 * PAIRS)]


def test_the_held_out_metrics_follow_from_the_saved_weights(trained):
    held_out, values = trained.rows["held_out"].to_numpy(), trained.values
    assert trained.rows.select("prompt", "held_out").n_unique() == PAIRS
    pca = PCA(4, svd_solver="full").fit(values[~held_out].astype(float))
    reconstruction = {"autoencoder": trained.reconstruction, "pca": pca.inverse_transform(pca.transform(values))}
    for prefix, mask, groups in (("", held_out, 12), ("training-", ~held_out, 48)):
        for arm, prediction in reconstruction.items():
            row = get_row(trained.results, arm, f"{prefix}variance-explained")
            expected = r2_score(values[mask], prediction[mask], multioutput="variance_weighted")
            assert row["low"] < row["value"] == pytest.approx(expected, abs=1e-4) and row["value"] < row["high"]
            assert (row["n"], row["groups"]) == (mask.sum(), groups)
        dead = get_row(trained.results, "autoencoder", f"{prefix}dead-features")["value"]
        assert dead == (~trained.codes[mask].any(axis=0)).mean()
    assert get_row(trained.results, "autoencoder-pca", "variance-explained")["low"] > 0.5


def test_the_planted_difference_is_confirmed_and_the_length_is_not(trained):
    results, cosines = trained.results, DICTIONARY @ trained.weights["W_dec"].T
    confirmed = results.filter("confirmed")
    assert cosines[ERROR].argmax() in confirmed["feature"]
    assert get_row(results, "correct-incorrect", "length-difference")["high"] < -10
    assert cosines[END].max() > 0.9 and cosines[END].argmax() not in confirmed["feature"]

    best = get_row(results, f"feature {cosines[ERROR].argmax()}", "feature-difference")
    rows = trained.rows.with_columns(activation=trained.codes[:, best["feature"]])
    assert rows.filter("held_out")["confirming"].all()
    sides = (
        rows.filter("confirming")
        .group_by("prompt", "label")
        .agg(pl.col("activation").mean(), logarithm=pl.col("n_tokens").first().log(), dilution=1 / pl.len())
        .sort("prompt", "label")[:, 2:]
        .to_numpy()
    )
    gaps = sides[::2] - sides[1::2]
    assert best["value"] == pytest.approx(LinearRegression().fit(gaps[:, 1:], gaps[:, 0]).intercept_, rel=1e-3)
    assert best["n"] == PAIRS // 2 and best["high"] < 0
    assert re.search(rf"Stronger on incorrect runs: [^.]*\b{best['feature']}\b", describe_result(results)[-1])
    assert re.match(r"(One feature was|\d+ features were) confirmed to differ", describe_result(results)[0])

    contexts = trained.store.details(results["result"][0], "contexts").filter(feature=best["feature"])
    peaks = rows.group_by("sequence_id").agg(pl.col("activation").max())["activation"].top_k(5).sort(descending=True)
    assert contexts["activation"].to_list() == pytest.approx(peaks.to_list(), rel=1e-4)
    assert set(contexts["token"]) == {"\x1b[31merror"}


def test_saelens_gives_the_same_features(trained, tmp_path):
    if not (saelens_path := os.environ.get("SAELENS_PATH")):
        pytest.skip("SAELens is no dependency: install it apart and set SAELENS_PATH, as docs/autoencoders.md says")
    np.save(tmp_path / "rows.npy", trained.values)
    shutil.copytree(trained.store.path, tmp_path / "runs" / "concept-probing")
    script = re.search(r"```python\n(.*?)```", PAGE.read_text(), re.S)[1] + (
        "import numpy\n"
        "rows = torch.from_numpy(numpy.load('rows.npy'))\n"
        "numpy.savez('out.npz', codes=sae.encode(rows).detach(), rebuilt=sae(rows).detach())\n"
        "from types import SimpleNamespace\n"
        "from datasets import Dataset\n"
        "from sae_lens import ActivationsStore\n"
        "tokenizer = SimpleNamespace(bos_token_id=1, eos_token_id=2)\n"
        "model = SimpleNamespace(tokenizer=tokenizer, to_tokens=lambda *_, **__: torch.full((1, 500), 7))\n"
        "texts = ActivationsStore.from_sae(model, sae, Dataset.from_dict({'text': ['a']}))\n"
        "tokens = next(texts.iterable_sequences)\n"
        "print(int(tokens[0]), len(tokens), sae.cfg.metadata.hook_name)"
    )
    offline = {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false"}
    python_path = os.pathsep.join([str(Path(saelens_path).absolute()), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | offline | {"PYTHONPATH": python_path}
    command = [sys.executable, "-c", script]
    printed = subprocess.run(command, env=environment, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True)
    max_length = trained.store.sequences().collect()["n_tokens"].max()
    assert printed.stdout.split()[-3:] == ["7", str(max_length), "blocks.6.hook_resid_post"], "no start token is added"
    actual = np.load(tmp_path / "out.npz")
    np.testing.assert_allclose(actual["codes"], trained.codes, atol=1e-3)
    np.testing.assert_allclose(actual["rebuilt"], trained.reconstruction, atol=1e-3)
    means = trained.store.details(trained.results["result"][0], "features")["mean_activation"]
    np.testing.assert_allclose(actual["codes"][~trained.rows["held_out"]].mean(axis=0), means, atol=1e-4)


def test_a_rerun_trains_only_if_the_exported_files_are_missing(trained, in_process_jobs, run_cli, tmp_path):
    store = Store.open(shutil.copytree(trained.store.path, tmp_path / "moved"))
    arguments = ["sae", store.path, "--features", 64, "-k", 4, "--set", "resamples=200", "--set", "buffer_mb=1"]
    printed = run_cli(*arguments)
    assert printed.code == 0 and not in_process_jobs
    assert "«\\x1b[31merror»" in printed.out and f"SAELens in {store.path}/autoencoders/sums-" in printed.out
    assert json.loads(run_cli(*arguments, "--json").out) == trained.results.to_dicts()

    shutil.rmtree(store.path / "autoencoders")
    number = pipelines.sae(store, **SMALL, buffer_mb=1)["result"][0]
    assert len(in_process_jobs) == 1 and store.results().collect()["result"].unique().to_list() == [number]
    assert (store.path / trained.results["saved"][0] / "sae_weights.safetensors").is_file()


def test_out_does_not_modify_the_store_and_shared_prefixes_are_excluded(
    trained, in_process_jobs, run_cli, read_files, tmp_path
):
    before = read_files(trained.store.path)
    options = ["--where", "is_prompt OR NOT is_prompt", "--group", "Topic", "--steps", 5, "--out", tmp_path]
    printed = run_cli("sae", trained.store.path, *options)
    assert printed.code == 0 and "strongest tokens" in printed.out
    assert read_files(trained.store.path) == before
    (directory,) = tmp_path.iterdir()
    assert load_file(directory / "sae_weights.safetensors")["W_enc"].shape == (WIDTH, 16 * WIDTH)
    assert pl.read_parquet(directory / "results.parquet")["grouped_by"][0] == "topic"
    ranges, row_count = in_process_jobs[0].ranges, in_process_jobs[0].selection.size
    assert ranges.filter(pl.col("side").is_not_null())["first"].min() == 5
    assert ranges["first"].min() == 2 and row_count == len(trained.store.tokens().collect()) - 4 * PAIRS
    assert (ranges["group"].n_unique(), ranges.filter("held_out")["group"].n_unique()) == (PAIRS // 2, 10)


def test_held_out_rows_and_confirming_labels_affect_neither_training_nor_selection(trained, in_process_jobs, tmp_path):
    pipelines.sae(trained.store, **SMALL, steps=30, buffer_mb=1, out=tmp_path)
    (job,) = in_process_jobs
    baseline = list(SaeWorker(1, 0).train(job))[-1]

    def iterate_batches(*args, **kwargs):
        factors = np.where(get_held_out_mask(job), np.float32(-2), np.float32(1))[:, None]
        return ((rows, values * factors[rows]) for rows, values in job.selection.iterate_batches(*args, **kwargs))

    confirming = pl.col("group").is_in(baseline.pair_differences.pairs.filter("confirming")["group"].implode())
    ranges = job.ranges.with_columns(side=pl.when(confirming).then(-pl.col("side")).otherwise("side"))
    selection = SimpleNamespace(size=job.selection.size, width=WIDTH, iterate_batches=iterate_batches)
    altered = list(SaeWorker(1, 0).train(replace(job, selection=selection, ranges=ranges)))[-1]

    np.testing.assert_equal(altered.weights, baseline.weights)
    assert altered.scores.filter(held_out=False).equals(baseline.scores.filter(held_out=False))
    assert not altered.scores.equals(baseline.scores)
    (t, first), (same_t, second) = (
        compare_features(run.pair_differences.differences, run.pair_differences.is_confirming, 5, 100, 0)
        for run in (baseline, altered)
    )
    np.testing.assert_equal(t, same_t)
    assert [c.feature for c in first] == [c.feature for c in second] and first != second


@pytest.mark.parametrize("buffer_mb", [1, 1024])
def test_each_epoch_has_every_training_row_once(trained, in_process_jobs, tmp_path, buffer_mb):
    pipelines.sae(trained.store, **SMALL, steps=1, buffer_mb=buffer_mb, out=tmp_path)
    (job,) = in_process_jobs
    values = job.selection.read_residuals(LAYER)[~get_held_out_mask(job)]
    expected = values[np.linalg.norm(values, axis=1) < 1000, 0]
    batches = ActivationStream(job).iter_training_batches(100, seed=0)
    actual = np.concatenate([batch[:, 0] for batch in islice(batches, len(expected) // 50 + 1)])
    epochs = actual[: 2 * len(expected)].reshape(2, -1)
    assert (np.sort(epochs) == np.sort(expected)).all()
    assert (epochs[0] != epochs[1]).mean() > 0.99 and (epochs[0] != expected).mean() > 0.99


def test_a_site_is_trained_on_scattered_rows(trained, in_process_jobs, run_cli, tmp_path):
    options = ["--site", "mlp_output", "--where", "position % 3 > 0", "--steps", 5, "--features", 64, "--out", tmp_path]
    assert "At layer 7 (mlp_output)" in run_cli("sae", trained.store.path, *options).out
    (directory,) = tmp_path.iterdir()
    metadata = json.loads((directory / "cfg.json").read_text())["metadata"]
    assert (metadata["hook_name"], metadata["layertap"]["site"]) == ("blocks.6.hook_mlp_out", "mlp_output")
    results, contexts = (pl.read_parquet(directory / f"{name}.parquet") for name in ("results", "contexts"))
    assert set(results["site"]) == {"mlp_output"}
    assert results.filter(arm="pca")["n"].sum() == len(trained.rows.filter(pl.col("position") % 3 > 0))

    weights, values = load_file(directory / "sae_weights.safetensors"), -trained.store.residuals(contexts, LAYER)
    codes = (values - weights["b_dec"]) @ weights["W_enc"] + weights["b_enc"]
    np.testing.assert_allclose(codes[np.arange(len(codes)), contexts["feature"]], contexts["activation"], rtol=1e-4)
    assert "site" not in SaeConfig().model_dump(), "stored results keep their keys"


def test_the_top_activations_match_a_full_sort():
    generator = np.random.default_rng(0)
    sequences, tracker = np.arange(2000) // 20, TopActivations(30)
    rows, features, activations = np.arange(6000) // 3, generator.geometric(0.3, 6000) % 30, generator.random(6000)
    for part in np.array_split(np.arange(6000), 40):
        tracker.add_activations(rows[part], sequences[rows[part]], features[part], activations[part].astype(np.float32))
    for feature in range(30):
        mask = features == feature
        peaks = sorted(
            (activations[mask & (sequences[rows] == s)].max() for s in set(sequences[rows[mask]])), reverse=True
        )
        assert tracker.to_table().filter(feature=feature)["activation"].to_list() == pytest.approx(peaks[:5])


def test_an_autoencoder_trains_on_plain_texts(add_planted_dataset, in_process_jobs, run_cli, tmp_path):
    values = np.random.default_rng(0).standard_normal((1, 100, 16))
    store = add_planted_dataset(tmp_path / "store", "texts", {"text": [f"text {i:03}" for i in range(100)]}, values)
    results = pipelines.sae(store, steps=20)
    assert set(results["arm"]) == {"autoencoder", "pca", "autoencoder-pca"} and results["value"].null_count() == 0
    assert store.details(results["result"][0], "contexts")["rank"].n_unique() == 8
    assert "20 held-out tokens" in run_cli("sae", store.path, "--steps", 20).out


def test_too_few_groups_give_flags_instead_of_estimates(in_process_jobs, run_cli, tmp_path):
    store = plant_pairs(tmp_path / "store", 16)
    results = pipelines.sae(store, **SMALL, steps=5, where="label = 'correct' OR topic < 3")
    assert "but there are 6" in get_row(results, "pca", "training-variance-explained")["flag"]
    assert get_row(results, "correct-incorrect", "confirmed-features")["value"] is None
    assert "were not compared (not enough data" in describe_result(results)[-1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layer": 3}, r"available: \[0, 7, 8\]"),
        ({"layer": 0}, "all training rows are equal"),
        ({"layer": 8}, "rows of layer 8 are not finite"),
        ({"site": "attention_output"}, "site=attention_output is not captured"),
        ({"site": "mlp_output", "layer": 0}, r"available: \[7, 8\]"),
        ({"k": 48}, "not sparse"),
        ({"features": 10**9}, "could memorize"),
        ({"out": "s3://bucket/prefix"}, "takes a local directory"),
        ({"features": 2}, "lower --k or raise --features"),
        ({"where": "topic < 7"}, "needs 15 groups .* there are 14"),
        ({"where": "position = 0 AND is_prompt"}, "only position 0"),
        ({"group": "answer"}, "plain value in every row"),
        ({"step": 3}, "did you mean 'steps'"),
    ],
)
def test_invalid_settings_are_rejected(trained, in_process_jobs, settings, message):
    with pytest.raises(InputError, match=message):
        pipelines.sae(trained.store, **settings)


def test_a_study_shares_the_commands_result_and_is_checked_before_its_model_runs(trained, in_process_jobs):
    def build_study(**settings):
        return load_study("concept-probing", {"analyses": [{"kind": "sae", **settings}]})

    store, study = trained.store, build_study(**SMALL, buffer_mb=1)
    numbers = run_jobs(plan_study_jobs(study, store, store.list_datasets()), store, Executor(None, Progress()))
    assert store.results(*numbers).collect().equals(trained.results) and not in_process_jobs
    with pytest.raises(InputError, match=r"layers=\[3\] are not captured"):
        plan_study_jobs(build_study(layer=3), store, store.list_datasets())


def test_the_documentation_lists_every_metric_and_column(trained):
    page = PAGE.read_text()
    tables = (trained.store.details(trained.results["result"][0], name) for name in ("features", "contexts", "scores"))
    names = {*trained.results["metric"], *(c for table in tables for c in table.columns)}
    assert not {name for name in names if f"`{name}`" not in page}
