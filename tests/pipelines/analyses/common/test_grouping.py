"""Shared prompts and near copies stay on one side of a split, and templates do not merge their rows."""

import itertools
import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from layertap import probes
from layertap.pipelines import Progress
from layertap.pipelines.analyses.common import text_similarity
from layertap.pipelines.analyses.common.examples import load_examples
from layertap.pipelines.analyses.common.grouping import GroupedRows, group_rows
from layertap.pipelines.config.linear_probe import LinearProbeConfig
from layertap.pipelines.datasets.statements import build_statements
from layertap.probes.model_selection.arms import score_arms
from layertap.store import CaptureSpec, Dataset, Framing, Source, commits

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

LATIN, CYRILLIC, HAN = "abcdefghijklmnopqrstuvwxyz", "абвгдежзиклмнопрстуфхцчшэюя", [*map(chr, range(0x4E00, 0x5600))]


def make_words(count, seed=0, alphabet=LATIN, length=7):
    return ["".join(word) for word in np.random.default_rng(seed).choice(list(alphabet), (count, length))]


def make_conversation(*turns, system=None):
    messages = [{"role": ("user", "assistant")[i % 2], "content": turn} for i, turn in enumerate(turns)]
    return json.dumps([{"role": "system", "content": system}, *messages] if system else messages)


def get_groups(*datasets, group=None):
    """Each dataset's group codes, and the descriptions. A dataset is a list of texts or a dictionary of columns."""
    parts = []
    for i, columns in enumerate(datasets):
        rows = pl.DataFrame(columns if isinstance(columns, dict) else {"text": columns}).with_row_index("sequence_id")
        framing = Framing(conversations=rows["text"][0].startswith("[{"))
        dataset = Dataset("model", str(i), Source(), framing, None, None, CaptureSpec(), "")
        parts.append(GroupedRows(dataset, rows, group, "label" if "label" in rows else None))
    keys, descriptions = group_rows(parts, Progress())
    return np.split(probes.merge_groups(*keys), np.cumsum([len(part.rows) for part in parts])[:-1]), descriptions


def assert_contains(groups, expected, min_group_count):
    """No expected group is split, and the groups are neither too few nor too large."""
    assert len(set(zip(groups, expected, strict=True))) == len(set(expected))
    assert len(set(groups)) >= min_group_count
    assert np.bincount(groups).max() <= len(groups) / 10


def make_statement_pairs(template, alphabet=LATIN, length=7, count=300):
    """Two statements about each subject, with two of 40 objects."""
    subjects, objects = make_words(count, 1, alphabet, length), make_words(40, 2, alphabet, length)
    random = np.random.default_rng(0)
    return [template.format(subject, other) for subject in subjects for other in random.choice(objects, 2, False)]


@pytest.mark.parametrize(
    ("template", "alphabet", "length"),
    [
        ("The city of {} is in {}.", LATIN, 7),
        ("In {1}, as everyone who has been there will tell you, lies the city of {0}.", LATIN, 7),
        (" ".join(make_words(500, 3)) + " Is {} in {}?", LATIN, 7),
        ("Город {} находится в {}.", CYRILLIC, 7),
        ("{}是{}的一座城市。", HAN, 2),
    ],
    ids=["statement", "subject last", "long preamble", "cyrillic", "han"],
)
def test_statement_pairs_are_grouped_in_any_order(template, alphabet, length):
    texts = make_statement_pairs(template, alphabet, length)
    [groups], descriptions = get_groups(texts)
    assert_contains(groups, np.arange(600) // 2, 600 // 8)
    assert descriptions == ["text and near copies"]
    order = np.random.default_rng(0).permutation(600)
    [shuffled], _ = get_groups([texts[i] for i in order])
    assert len(set(zip(shuffled, groups[order], strict=True))) == len(set(groups)) == len(set(shuffled))


def test_a_corpus_that_is_too_large_for_all_its_features_is_grouped_from_a_sample(monkeypatch):
    originals = [make_words(120, seed) for seed in range(300)]
    texts = [" ".join(words[:60] + replacement + words[62:]) for words in originals for replacement in ([], ["other"])]
    [expected], _ = get_groups(texts)
    monkeypatch.setattr(text_similarity, "_BATCH_BYTES", 2**15)
    assert get_groups(texts)[0][0].tolist() == expected.tolist() == (np.arange(600) // 2).tolist()
    monkeypatch.setattr(text_similarity, "_MAX_UNSAMPLED_BYTES", 2**17)
    assert text_similarity.extract_features(pl.Series(texts), 30).stride == 8
    (large, small), _ = get_groups(texts, [" ".join(words[5:]) for words in originals[:50]])
    assert (large.tolist(), small.tolist()) == (expected.tolist(), list(range(50)))


def test_near_copies_are_grouped_across_datasets_and_unrelated_datasets_are_not():
    positive, negated = (make_statement_pairs(f"The city of {{}} {verb} in {{}}.") for verb in ("is", "is not"))
    sums = [f"{a} + {b} = {a + b}" for a, b in np.random.default_rng(0).integers(100, size=(300, 2))]
    (first, second, third), _ = get_groups(positive, negated, sums)
    assert_contains(np.concatenate([first, second]), np.tile(np.arange(600) // 2, 2), 100)
    assert not np.isin(third, first).any()
    [pooled], _ = get_groups(positive + negated)
    assert_contains(pooled, np.tile(np.arange(600) // 2, 2), 100)


def test_a_grid_of_comparisons_is_not_merged_into_few_groups():
    pairs = list(itertools.permutations(range(50, 90), 2))
    groups, _ = get_groups(*([f"{a} is {word} than {b}." for a, b in pairs] for word in ("larger", "smaller")))
    assert_contains(np.concatenate(groups), [frozenset(pair) for pair in pairs] * 2, len(pairs) // 8)


@pytest.mark.parametrize("limit", [12, 40])
def test_correct_and_incorrect_sums_are_grouped(limit):
    pairs = list(itertools.product(range(limit), repeat=2))
    [groups], _ = get_groups([f"{a} + {b} = {a + b + error}" for a, b in pairs for error in (0, 3)])
    assert_contains(groups, np.arange(2 * len(pairs)) // 2, len(pairs) // 5)


def test_texts_that_continue_one_prompt_are_grouped():
    prompts = [" ".join(make_words(10, seed)) for seed in range(40)]
    texts = [f"Question: {prompts[i // 12]} Answer: {' '.join(make_words(80, 100 + i))}" for i in range(480)]
    [groups], _ = get_groups(texts)
    assert groups.tolist() == (np.arange(480) // 12).tolist()


def test_unrelated_texts_and_the_builtin_arithmetic_are_not_merged():
    for texts in ([f"The word is {word}." for word in make_words(200)], build_statements("arithmetic")["statement"]):
        [groups], descriptions = get_groups(list(texts))
        assert (len(set(groups)), descriptions) == (len(texts), ["text"])


@pytest.mark.parametrize("texts", [["one"], ["", " "], ["same"] * 30, ["?", "!", "a", "b"]])
def test_degenerate_texts_are_grouped_by_equality(texts):
    assert len(set(get_groups(texts)[0][0])) == len(set(texts))


def test_a_group_column_replaces_the_near_copies():
    [groups], descriptions = get_groups({"text": make_statement_pairs("{} is in {}."), "row": range(600)}, group="row")
    assert (len(set(groups)), descriptions) == (600, ["row"])


def test_group_values_match_across_batches_and_nulls_match_nothing():
    indices = range(6000)
    cities = [*(f"City {i}" for i in indices), *(f"city {i} " for i in indices), None, None]
    [groups], _ = get_groups({"text": [f"text {i}" for i in range(len(cities))], "city": cities}, group="city")
    assert groups.tolist() == [*indices, *indices, 6000, 6001]


QUESTIONS, REPLIES, SYSTEM = make_words(80, 1), make_words(480, 2), " ".join(make_words(400, 3))


@pytest.mark.parametrize(
    "build",
    [
        lambda question, i: make_conversation(question, REPLIES[i], system=SYSTEM),
        lambda question, i: make_conversation(question, REPLIES[i], system=f"{SYSTEM} {REPLIES[i - 1]}"),
        lambda question, i: make_conversation("Go on.", REPLIES[i], system=question),
        lambda question, i: make_conversation(question, REPLIES[i], "Are you sure?", "Yes."),
        lambda question, i: make_conversation("An example?", "An example.", question, REPLIES[i]),
    ],
    ids=["shared system prompt", "other system prompts", "prompt in system turn", "multi-turn", "few-shot"],
)
def test_conversations_are_grouped_by_prompt(build):
    [groups], descriptions = get_groups([build(QUESTIONS[i // 6], i) for i in range(480)])
    assert (groups.tolist(), descriptions) == ((np.arange(480) // 6).tolist(), ["prompt"])


def test_a_prompt_is_one_group_across_datasets_of_any_kind():
    replied = [make_conversation(question, reply) for question, reply in zip(QUESTIONS, REPLIES, strict=False)]
    prompt_only = [make_conversation(question, system=SYSTEM) for question in QUESTIONS]
    groups, _ = get_groups(replied, prompt_only, QUESTIONS)
    assert [codes.tolist() for codes in groups] == [list(range(80))] * 3


def test_a_prompt_that_most_rows_share_is_not_a_group_key():
    statements = make_statement_pairs("The city of {} is in {}.")
    [groups], _ = get_groups([make_conversation("Tell me a fact.", statement) for statement in statements])
    assert_contains(groups, np.arange(600) // 2, 100)
    texts = [make_conversation(QUESTIONS[i % 3], text) for i, text in enumerate(statements)]
    [groups], _ = get_groups({"text": texts, "label": np.arange(600) % 2})
    assert_contains(groups, np.arange(600) // 2, 100)


@pytest.mark.parametrize(
    "build",
    [
        lambda question, i: make_conversation(question, REPLIES[i]),
        lambda question, i: make_conversation(question, REPLIES[i], system=REPLIES[i - 1]),
        lambda question, i: make_conversation(question, REPLIES[i], "Are you sure?", "Yes."),
    ],
    ids=["single turn", "other system prompts", "multi-turn"],
)
def test_a_label_for_each_of_a_few_prompts_needs_a_group_column(build):
    columns = {"text": [build(QUESTIONS[i // 60], i) for i in range(480)], "label": np.arange(480) // 60 % 2}
    with pytest.raises(probes.InsufficientDataError, match=r"label depends on 8 prompts.*--group text"):
        get_groups(columns)
    with pytest.warns(UserWarning, match="label depends on 8 prompts"):
        [groups], _ = get_groups(columns, group="text")
    assert len(set(groups)) == 480
    get_groups(columns | {"label": np.random.default_rng(0).integers(2, size=480)})


def compute_auc(store, train, test, **options):
    datasets = {dataset.name: dataset for dataset in store.list_datasets()}
    examples = load_examples(store, datasets, LinearProbeConfig(**options), Progress())
    arm = examples.plan_arm(train, test, 5, 42)
    [arm_scores] = score_arms(examples.features.read(0), examples.labels, [arm], probes.fit_logistic)
    return probes.roc_auc_score(examples.labels[arm.test], arm_scores.scores)


def test_a_random_label_for_each_prompt_gives_an_auc_at_chance(add_planted_dataset, tmp_path):
    random = np.random.default_rng(0)
    fingerprints, labels = random.standard_normal((1, 80, 200)).repeat(6, axis=1), (np.arange(80) % 2).repeat(6)
    for name in ("a", "b"):
        texts = [make_conversation(QUESTIONS[i // 6], name + REPLIES[i]) for i in range(480)]
        residuals = fingerprints + random.standard_normal(fingerprints.shape)
        store = add_planted_dataset(tmp_path, name, {"text": texts, "label": labels}, residuals)
    assert compute_auc(store, ["a"], "a", group="text") > 0.8
    for dataset in store.list_datasets():
        framing = replace(dataset.framing, conversations=True)
        commits.add_dataset(store, replace(dataset, framing=framing), store.read_inputs(dataset))
    for train, test in ((["a"], "a"), (["a"], "b"), (["a", "b"], "b")):
        assert compute_auc(store, train, test) == pytest.approx(0.5, abs=0.15)


def test_statement_pairs_with_opposite_labels_give_the_auc_of_their_true_groups(add_planted_dataset, tmp_path):
    random, labels = np.random.default_rng(0), np.arange(600) % 2
    residuals = random.standard_normal((1, 300, 250)).repeat(2, axis=1) + 0.1 * random.standard_normal((1, 600, 250))
    residuals[0, :, 0] += 0.3 * labels
    columns = {"text": make_statement_pairs("The city of {} is in {}."), "label": labels, "city": np.arange(600) // 2}
    store = add_planted_dataset(tmp_path, "a", columns, residuals)
    assert compute_auc(store, ["a"], "a", group="text") < 0.3
    assert compute_auc(store, ["a"], "a") == pytest.approx(compute_auc(store, ["a"], "a", group="city"), abs=0.05)
