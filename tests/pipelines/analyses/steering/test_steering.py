import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import torch
import transformers
from safetensors.numpy import save_file

from layertap import pipelines
from layertap.pipelines import InputError
from layertap.store import Store

WIDTH = 512


@pytest.fixture(scope="module")
def planted(tiny_model, tmp_path_factory):
    """A model that writes one boxed answer: 3 or 4, by the sign of the residual along one direction."""
    directory, tokenizer = tmp_path_factory.mktemp("steering"), transformers.AutoTokenizer.from_pretrained(tiny_model)
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(tiny_model, hidden_size=WIDTH, initializer_range=0.005)
    module = transformers.PhiForCausalLM(config).requires_grad_(False)
    _, direction, stop_direction = torch.linalg.qr(torch.cat([torch.ones(WIDTH, 1), torch.randn(WIDTH, 2)], 1)).Q.T
    three, four, stop = tokenizer.convert_tokens_to_ids([" \\boxed{3}", " \\boxed{4}", "</s>"])
    embeddings, head = module.get_input_embeddings().weight.normal_(), module.lm_head
    embeddings -= (embeddings @ direction - 0.3)[:, None] * direction
    embeddings[[three, four]] += 20 * stop_direction
    head.weight.zero_()
    head.weight[three], head.weight[four], head.weight[stop] = direction, -direction, 10 * stop_direction
    head.bias.fill_(-60)
    head.bias[[three, four]] = 0
    module.save_pretrained(directory / "model")
    tokenizer.save_pretrained(directory / "model")
    save_file({"direction": direction.contiguous().numpy()}, directory / "planted.safetensors")
    return SimpleNamespace(directory=directory, module=module.eval(), direction=direction)


@pytest.fixture(scope="module")
def sample(planted, questions_file):
    def run(store, **settings):
        settings = {"k": 3, "max_new_tokens": 4, "temperature": 1, "capture": "all", "top_k": 2} | settings
        model = planted.directory / "model"
        return pipelines.sample(questions_file, prompt="question", gold="answer", model=model, store=store, **settings)

    return run


@pytest.fixture(scope="module")
def steering_settings(planted):
    return {"steer": planted.directory / "planted.safetensors", "steer_layer": 1, "steer_scale": "-2,2"}


@pytest.fixture(scope="module")
def outcome(planted, sample, steering_settings):
    return sample(planted.directory / "store", **steering_settings)


@pytest.fixture
def store_copy(outcome, tmp_path):
    return shutil.copytree(outcome.store.path, tmp_path / "store")


def get_row(results, metric, scale, arm="direction", label="correct"):
    rows = results.filter(pl.col("label").eq_missing(label), metric=metric, steer_scale=scale, arm=arm)
    return SimpleNamespace(**rows.row(by_predicate=pl.lit(True), named=True))


def test_finds_the_planted_effect_and_none_for_the_control(outcome):
    results, samples = outcome.results, outcome.store.samples().collect()
    assert sorted(samples["steer_scale"].drop_nulls().value_counts().rows()) == [(-2, 120), (0, 120), (2, 120)]
    for metric in ("rate-change", "rate-over-random"):
        assert get_row(results, metric, 2).low > 0 > get_row(results, metric, -2).high
    for scale in (-2, 2):
        control = get_row(results, "rate-change", scale, "random")
        assert control.low < 0 < control.high
        for arm, column in (("direction", "steer_scale"), ("random", "control_scale")):
            labels = samples.filter(pl.col(column) == scale)["label"]
            assert get_row(results, "rate", scale, arm).value == pytest.approx((labels == "correct").mean())
        assert get_row(results, "truncation-rate", scale, label=None).value == 0


def test_the_control_has_the_same_norm_and_the_same_random_streams(outcome):
    store = outcome.store
    keys = {dataset.steering.direction for dataset in store.list_datasets()}
    first, second = (store.read_direction(key)[0] for key in keys)
    assert np.linalg.norm(first) == pytest.approx(np.linalg.norm(second)) and abs(first @ second) < 0.2
    samples = store.samples().collect()
    pairs = samples.filter(steer_scale=0).join(samples.filter(control_scale=2), on=["prompt_id", "sample"])
    assert (pairs["text"] == pairs["text_right"]).mean() > 0.85  # Independent streams would agree about half the time.


def test_activations_and_logprobs_match_transformers(outcome, planted):
    store, module = outcome.store, planted.module
    samples = store.samples().collect().filter(pl.col("steer_scale").is_not_null())
    scores = store.details(outcome.results["result"][0])
    # Equal tokens at different scales must not share activations.
    samples = samples.filter(pl.col("steer_scale").n_unique().over("token_ids") > 1).sort("token_ids")
    samples = samples.unique("steer_scale", keep="first")
    assert len(samples) == 3
    for row in samples.iter_rows(named=True):
        tokens, offset = torch.tensor([row["token_ids"]]), row["steer_scale"] * planted.direction
        with module.model.layers[0].register_forward_hook(lambda _, __, x, offset=offset: x + offset, prepend=True):
            expected = module(tokens, output_hidden_states=True).hidden_states[1][0]
        actual = store.residuals(store.tokens().filter(sequence_id=row["sequence_id"]), 1)
        np.testing.assert_allclose(actual, expected, atol=1e-4)
        logprobs = module(tokens).logits[0, :-1].log_softmax(1).gather(1, tokens[0, 1:, None])
        expected_logprob = logprobs[row["prompt_length"] - 1 :].mean().item()
        assert scores.filter(sequence_id=row["sequence_id"])["logprob"].item() == pytest.approx(
            expected_logprob, abs=1e-4
        )


def test_scale_zero_equals_no_steering(outcome, sample, tmp_path):
    columns = "prompt_id", "sample", "token_ids"
    unsteered = sample(tmp_path / "store").store.samples().select(columns).collect()
    assert outcome.store.samples().filter(steer_scale=0).select(columns).collect().equals(unsteered)


def test_a_rerun_and_a_relabel_load_no_model(outcome, sample, steering_settings, store_copy, monkeypatch):
    monkeypatch.setattr("layertap.cluster.Executor.create_actor_pool", lambda *_: pytest.fail("a model was loaded"))
    record_count = len(list((store_copy / "log").iterdir()))
    assert sample(store_copy, **steering_settings).results.equals(outcome.results)
    assert len(list((store_copy / "log").iterdir())) == record_count
    pipelines.relabel(store_copy, tolerance=0.5)
    assert Store.open(store_copy).results().collect()["stale"].all()
    assert get_row(pipelines.steering(store_copy), "rate", -2).value == 1
    pipelines.relabel(store_copy, dataset="questions.planted.layer1=2", tolerance=0.1)
    with pytest.raises(InputError, match="have different labelers"):
        pipelines.steering(store_copy)


def test_truncated_samples_are_continued_under_their_steering(outcome, sample, steering_settings, tmp_path):
    settings = steering_settings | {"steer_scale": 2, "steer_control": False}
    truncated = sample(tmp_path / "store", **settings, max_new_tokens=1)
    assert get_row(truncated.results, "truncation-rate", 2, label=None).value == 1
    stores = sample(tmp_path / "store", **settings).store, outcome.store
    continued, expected = (store.samples().filter(steer_scale=2).select("token_ids").collect() for store in stores)
    assert continued.equals(expected)


def test_the_terminal_prints_the_verdict_and_the_report_shows_each_scale(outcome, store_copy, run_cli):
    output = " ".join(run_cli("steering", store_copy).out.split())
    assert "Yes, at scale -2 and 2." in output and "overlap with the direction's training prompts is unknown" in output
    page = (outcome.store.path / "report.html").read_text()
    assert "Steering by scale" in page and "Completions by scale" in page and "scale -2: incorrect" in page


def test_a_study_ablates_a_saved_probe_and_reports_the_overlap(outcome, planted, questions_file, store_copy, tmp_path):
    settings = {"train": "questions.planted.layer1=0", "where": "answer_offset = 0", "methods": "mass-mean"}
    pipelines.probe(store_copy, layers=2, save=tmp_path / "probe.safetensors", **settings)
    lines = questions_file.read_text().splitlines()
    (tmp_path / "test.csv").write_text("\n".join([*lines[:5], *(f"Other {i}?,3,t" for i in range(8))]))
    (tmp_path / "study.yaml").write_text(
        f"{{models: {planted.directory / 'model'}, datasets: [{{file: test.csv, prompt: question, gold: answer}}],"
        " ablate: probe.safetensors, steer_positions: completion, k: 1, max_new_tokens: 4, capture: all}"
    )
    ablated = pipelines.run(tmp_path / "study.yaml", store=tmp_path / "ablated")
    assert ablated.results.filter(metric="fitted-prompts").select("value", "n").rows() == [(4, 12)]
    store = ablated.store
    [dataset] = store.list_datasets(dataset="test.probe.ablate.completion=1")
    direction, rows = store.read_direction(dataset.steering.direction)[0], store.tokens(dataset=dataset.name).collect()
    is_ablated = rows.select(~pl.col("is_prompt").shift(-1).over("sequence_id").fill_null(False)).to_series().to_numpy()
    for layer in range(3):
        projections = abs(store.residuals(rows, layer) @ direction) / np.linalg.norm(direction)
        assert projections[is_ablated].max() < 1e-4 < np.median(projections[~is_ablated])


def test_the_scales_of_an_interrupted_run_are_ignored(outcome, sample, steering_settings, store_copy, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("layertap.cluster.Executor.create_actor_pool", interrupt)
        sample(store_copy, **steering_settings | {"steer_scale": 5})
    assert pipelines.steering(store_copy).equals(outcome.results)


def test_classes_are_matched_across_label_files(store_copy, tmp_path):
    samples = Store.open(store_copy).samples().select("sequence_id", "steer_scale").collect()
    for name, is_selected in (("refuse", pl.col("steer_scale") == 2), ("Refuse", pl.col("steer_scale").ne_missing(2))):
        samples.filter(is_selected).select("sequence_id", label=pl.lit(name)).write_csv(tmp_path / "labels.csv")
        pipelines.relabel(store_copy, labels=tmp_path / "labels.csv")
    assert set(pipelines.steering(store_copy).filter(metric="rate-change")["value"]) == {0}


def test_too_few_prompts_still_show_their_completions(planted, steering_settings, tmp_path):
    (tmp_path / "two.csv").write_text("question,answer\nA?,3\nB?,3\n")
    options = {"prompt": "question", "gold": "answer", "model": planted.directory / "model", "max_new_tokens": 4}
    outcome = pipelines.sample(tmp_path / "two.csv", store=tmp_path / "store", k=1, **options, **steering_settings)
    page = Path(outcome.report).read_text()
    assert "Not enough data." in page and "Completions by scale" in page


def test_near_copies_of_a_prompt_form_one_group(planted, steering_settings, tmp_path):
    rng = np.random.default_rng(0)
    stems = [" ".join("".join(rng.choice(list("abcdefgh"), 5)) for _ in range(16)) for _ in range(12)]
    questions = [stem + ending for stem in stems for ending in (" one?", " two?")]
    pl.DataFrame({"question": questions, "answer": 3}).write_csv(tmp_path / "copies.csv")
    options = {"prompt": "question", "gold": "answer", "model": planted.directory / "model", "max_new_tokens": 4}
    outcome = pipelines.sample(tmp_path / "copies.csv", store=tmp_path / "store", k=1, **options, **steering_settings)
    assert set(outcome.results["groups"]) == {12}


def test_another_direction_with_a_stored_dataset_name_is_rejected(sample, steering_settings, store_copy, tmp_path):
    save_file({"direction": np.ones(WIDTH, np.float32)}, tmp_path / "planted.safetensors")
    with pytest.raises(InputError, match="with another direction"):
        sample(store_copy, **steering_settings | {"steer": tmp_path / "planted.safetensors"})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"steer_layer": None}, "names no layer"),
        ({"steer_layer": 3}, "has layers 0 to 2"),
        ({"steer": None}, "`steer_scale` needs `steer`"),
        ({"steer_scale": "1,nan"}, "steer_scale.1: Input should be a finite number"),
        ({"ablate": "other.safetensors"}, "separate experiments"),
        ({"steer": "missing.safetensors"}, "cannot read a direction from missing.safetensors"),
    ],
)
def test_invalid_settings_write_nothing(settings, message, sample, steering_settings, tmp_path):
    with pytest.raises(InputError, match=message):
        sample(tmp_path / "store", **steering_settings | settings)
    assert not (tmp_path / "store").exists()
