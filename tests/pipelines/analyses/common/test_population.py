"""No sequence is dropped by `probe` or `score` without being counted, and prompts are read at their last token."""

import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from safetensors.numpy import save_file

from layertap import pipelines
from layertap.pipelines.analyses.common.population import PopulationStream, select_population
from layertap.store import Framing, Store, commits
from layertap.store.keys import compute_tokens_key
from layertap.store.unit_writer import Span, UnitWriter
from layertap.store.views import SEQUENCES, get_id_prefix

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

REPLIED = ["user", "user", None, "assistant", "assistant"]
PROMPT_ONLY = ["user", "user", None]
FEW_SHOT = ["user", None, "assistant", "user", None]


@pytest.fixture
def add_chats(add_planted_dataset, tmp_path):
    """Adds conversations with these token roles. A token's residual is its position."""

    def add_dataset(name, roles, captured_count=None, **columns):
        store = add_planted_dataset(tmp_path / "store", "texts", {"text": ["a", "b"]}, np.zeros((1, 2, 1)))
        [texts] = store.list_datasets(dataset="texts")
        token_ids = [[ord(name[0]), i, *range(len(chat) - 2)] for i, chat in enumerate(roles)]
        rows = pl.DataFrame(
            {
                "text": [json.dumps([{"role": "user", "content": f"{name} {i}"}]) for i in range(len(roles))],
                "sequence_id": [f"{get_id_prefix('planted', name)}{i}" for i in range(len(roles))],
                "token_ids": pl.Series(token_ids, dtype=SEQUENCES["token_ids"]),
                "token_roles": pl.Series(roles, dtype=SEQUENCES["token_roles"]),
                "tokens_key": list(map(compute_tokens_key, token_ids)),
                **columns,
            }
        )
        framing = Framing(style="chat", conversations=True, source_name=name)
        dataset = replace(texts, name=name, framing=framing, capture=replace(texts.capture, positions="all"))
        commits.add_dataset(store, dataset, rows)
        writer = UnitWriter(store.log, store.get_model("planted").weights, "float32", [0])
        for ids in token_ids[:captured_count]:
            positions, top = np.arange(len(ids), dtype=np.float32), np.zeros((len(ids), 3), np.float32)
            spans = [Span(compute_tokens_key(ids), 0, len(ids))]
            writer.append(spans, positions[None, :, None], top.astype(np.int32), top, positions, positions)
        writer.commit()
        return store, dataset

    return add_dataset


def save_identity_probe(store, path, where=None):
    """A file in the first release's format, whose score is the mean position of the tokens that are read."""
    metadata = {"model": "planted", "revision": store.get_model("planted").revision, "layer": 0, "top_k": 3}
    metadata |= {"classes": ["0", "1"], "where": where, "pool": "mean", "center": False}
    save_file({"weights": np.ones(1), "bias": np.zeros(())}, path, {"layertap_probe": json.dumps(metadata)})
    return path


def test_conversations_that_do_not_end_in_a_reply_are_read_at_their_last_token(add_chats, tmp_path):
    store, dataset = add_chats("prompts", [PROMPT_ONLY, FEW_SHOT])
    population = select_population(store, dataset, None, None, [], None)
    assert population.examples["position"].to_list() == [2, 4]
    assert (population.pool, population.left_out) == ("last", None)
    user_tokens = pl.concat(PopulationStream(store, dataset, "role = 'user'", None, ["role"], None))
    assert user_tokens["role"].to_list() == ["user"] * 4

    add_chats("mixed", [REPLIED, PROMPT_ONLY, FEW_SHOT])
    scores = pipelines.score(store, probe=save_identity_probe(store, tmp_path / "probe"), dataset="mixed")
    assert scores["score"].to_list() == [3.5, 2, 4]
    assert "the last token of 2 that are prompt-only" in scores["population"][0]


def test_excluded_sequences_are_counted_by_reason(add_chats):
    store, dataset = add_chats("chats", [REPLIED] * 10, 9, label=[None, *[1] * 9], topic=[*"aabbaaaaaa"])
    population = select_population(store, dataset, "topic = 'a'", None, ["label"], "label")
    assert len(population.examples) == 6
    assert population.left_out == "4 of 10 sequences (1 without activations, 2 excluded by --where, 1 with no label)"


def test_probe_prints_its_exclusions_for_new_and_reused_results(add_planted_dataset, tmp_path, run_cli):
    columns = {"text": list(map(str, range(43))), "label": [0, 1] * 20 + [None] * 3}
    add_planted_dataset(tmp_path, "a", columns, np.random.default_rng(0).standard_normal((1, 43, 2)))
    add_planted_dataset(tmp_path, "unlabelled", {"text": ["x", "y"]}, np.zeros((1, 2, 2)))
    for _ in range(2):
        output = run_cli("probe", tmp_path, "--set", "resamples=100")
        assert "Excluded from a on planted: 3 of 43 sequences (3 with no label)" in output.out
        assert "unlabelled on planted: all 2 sequences are excluded, since it has no column label" in output.err
    assert len(Store.open(tmp_path).log.records("result")) == 1


def test_probe_counts_the_exclusions_of_a_training_dataset(add_planted_dataset, tmp_path):
    for name, labels in (("a", [0, 1] * 20 + [None] * 3), ("b", [0, 1] * 20)):
        columns = {"text": [f"{name}{i}" for i in range(len(labels))], "label": labels}
        store = add_planted_dataset(
            tmp_path, name, columns, np.random.default_rng(0).standard_normal((1, len(labels), 2))
        )
    results = pipelines.probe(store, train=["a"], test=["b"], resamples=100)
    expected = "3 of 43 sequences (3 with no label) of the training dataset a"
    assert set(results["left_out"]) == {expected}
    pipelines.report(store)
    assert f"Excluded from b on planted: {expected}." in (tmp_path / "report.html").read_text("utf-8")


def test_score_counts_the_sequences_of_other_models(add_planted_dataset, tmp_path, run_cli):
    add_planted_dataset(tmp_path / "store", "a", {"text": ["x", "y"]}, np.zeros((1, 2, 1)))
    store = add_planted_dataset(tmp_path / "store", "a", {"text": ["x", "y", "z"]}, np.zeros((1, 3, 1)), model="other")
    probe = save_identity_probe(store, tmp_path / "probe")
    output = run_cli("score", store.path, "--probe", probe, "--out", tmp_path / "scores.csv")
    assert "a on other: all 3 sequences are excluded, since the probe was trained on planted" in output.err
    assert "Wrote 2 scores" in output.out


@pytest.mark.parametrize(
    ("trained_where", "where", "expected"),
    [
        ("role = 'user'", None, [0.5, 0.5]),
        ("absent = 'x AND y' and role = 'user' AND position BETWEEN 1 AND 4", None, [1, 1]),
        ("role = 'user' OR topic = 'a' AND position = 2", None, [1, 0.5]),
        ("role = 'user'", "topic = 'a'", [0.5]),
        ("role = 'user'", "is_last", [4, 4]),
        ("topic = 'a'", None, [3.5, 3.5]),
        ("category = 'a'", None, [3.5, 3.5]),
        ("role = 'user'", "category = 'a'", [0.5]),
    ],
)
def test_score_reads_the_tokens_that_the_probe_was_trained_on(add_chats, tmp_path, trained_where, where, expected):
    store, _ = add_chats("chats", [REPLIED] * 2, topic=["a", "b"], category=["a", "b"])
    probe = save_identity_probe(store, tmp_path / "probe", trained_where)
    assert pipelines.score(store, probe=probe, dataset="chats", where=where)["score"].to_list() == expected
